"""A laptop that has no route to the hosts runs a uv project there. No machine has an index."""

from types import SimpleNamespace

import pytest

from support.machines import RECORDS, Site
from support.projects import project_files
from support.waiting import until
from support.wheels import make_wheel

pytestmark = pytest.mark.system

HELD = """
import importlib.metadata, os, sys, time
open(f"{sys.argv[1]}.started", "w").write("up\\n")
while not os.path.exists(f"{sys.argv[1]}.go"):
    time.sleep(0.05)
import mine, tiny
print(mine.NAME, tiny.VERSION, importlib.metadata.version("mine"), flush=True)
os.execvp("say-name", ["say-name"])
"""


@pytest.fixture(scope="module")
def lab():
    """Jobs are confined on `plain`. On `sealed`, their account can reach none of gpubus's files."""
    with Site() as site:
        head, laptop = site.add_machine("head", 1), site.add_machine("laptop", 1)
        gateway = site.add_machine("gateway", 1, 2)
        hosts = {
            "plain": site.add_machine("plain", 2),
            "sealed": site.add_machine("sealed", 2, sealed=True),
        }
        admin, ada = head.add_account("admin"), laptop.add_account("ada")
        admin.ok("up", "--listen", head.addresses[1], "--no-host")
        janitor = gateway.add_account("lab")
        janitor.ok("join", admin.invite("--router", "gw"))
        janitor.ok("vlan", "add", 20, "--listen", gateway.addresses[2])
        for owner in (hosts["plain"].add_account("lab"), hosts["sealed"].root):
            token = admin.invite("--host", owner.machine.name, "--vlan", 20)
            owner.ok("join", token, "--emulate-gpus", 2)
        ada.ok("join", admin.invite("--user", "ada"))
        until(lambda: ada.host_states() == {"plain": "up", "sealed": "up"})
        ada.sh("mkdir -p wheels src/mine")
        make_wheel(ada.work / "wheels", 1)
        ada.write("held.py", HELD)
        write_project(ada, "any")
        ada.sh("uv lock --quiet")
        yield SimpleNamespace(ada=ada, hosts=hosts)


def write_project(account, name):
    """Its build backend is the one that is built into uv."""
    settings = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
    for path, text in project_files(name, ["tiny"], more=settings).items():
        text = text.replace("setuptools.build_meta", "uv_build").replace("setuptools", "uv_build")
        account.write(path, text)


@pytest.mark.parametrize("host", ["plain", "sealed"])
def test_two_jobs_of_one_project_run_at_once_and_each_sees_its_own_code(lab, host):
    ada, machine = lab.ada, lab.hosts[host]
    jobs = {}
    for name in ("first", "second"):
        write_project(ada, name)
        command = ("python", "held.py", f"{RECORDS}/{name}")
        jobs[name] = ada.submit("--host", host, "--requirements", "uv.lock", "--", *command)
    until(lambda: all(machine.record(f"{name}.started") for name in jobs))
    for name, job in jobs.items():
        machine.release(name)
        ada.ok("wait", job)
        assert ada.ok("logs", job) == f"{name} 1 1.0\n{name}\n"


def test_a_job_that_names_no_file_gets_a_hint_unless_it_has_a_way(lab):
    hint = "the job will not have the packages of uv.lock; add --requirements uv.lock."
    for options in ((), ("--snapshot",)):
        assert hint in lab.ada.gpubus("run", *options, "--", "true").stderr
    assert hint not in lab.ada.gpubus("run", "--setup", "true", "--", "true").stderr
    assert hint not in lab.ada.gpubus("run", "--", "echo", "uv", "run", "train.py").stderr
