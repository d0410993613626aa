"""Ports and input from a laptop that reaches its jobs' hosts only through a router."""

import json
import shlex

import pytest

from support.five_machines import FAR, five_machines
from support.machines import finish
from support.ports import local_port_in, server
from support.waiting import until

pytestmark = pytest.mark.system

TRAINING = """
from tensorboard.summary import Writer

writer = Writer("runs/first")
for step in range(3):
    writer.add_scalar("the_loss", 1 / (step + 1), step)
writer.close()
"""
SCALARS = "data/plugin/scalars/scalars?run=first&tag=the_loss"
GET = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())"
BROWSER = """
import shutil, sys
from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.goto(sys.argv[1], timeout=60_000)
    page.get_by_text("the_loss").first.wait_for(timeout=60_000)
    print(page.title())
"""
# It prints the server's greeting, and then waits until the connection is closed.
HOLD = """
import socket, sys
connection = socket.create_connection(("localhost", int(sys.argv[1])))
print(connection.recv(20).decode(), flush=True)
connection.recv(1)
"""


@pytest.fixture(scope="module")
def lab():
    with five_machines() as lab:
        yield lab


def get(account, port, path=""):
    result = account.run("python", "-c", GET, f"http://localhost:{port}/{path}")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_tensorboard_opens_on_the_laptop_and_again_after_its_hosts_restart(lab):
    ada = lab.ada
    direct = f"import socket; socket.create_connection(('{lab.gpu1.addresses[FAR]}', 6006))"
    assert "Network is unreachable" in ada.run("python", "-c", direct).stderr
    ada.write("train.py", TRAINING)
    line = "python train.py && python -m tensorboard.main --logdir runs"
    run = ada.start("run", "--host", "gpu1", "--port", 6006, "--no-fetch", "--shell", "--", line)
    assert local_port_in(run.stderr) == 6006
    assert any("http://localhost:6006/" in line for line in run.stderr)

    until(lambda: "first" in get(ada, 6006, "data/runs"))
    browser = ada.run("python", "-c", BROWSER, "http://localhost:6006/")
    assert browser.stdout == "TensorBoard\n", browser.stderr

    lab.gpu1.root.ok("restart")
    assert [step for _, step, _ in json.loads(get(ada, 6006, SCALARS))] == [0, 1, 2]
    (job,) = ada.json("jobs")
    assert (job["ports"], job["confined"]) == ([6006], True)
    ada.ok("cancel", job["id"])
    finish(run)
    assert "Connection refused" in ada.run("python", "-c", GET, "http://localhost:6006/").stderr


def test_input_arrives_whole_through_a_cut_of_the_laptops_link(lab):
    ada = lab.ada
    ada.sh("head -c 3000000 /dev/urandom >../input")
    job = "head -c 1000000 >/dev/null; echo begun; sha256sum"
    run = ada.spawn(
        *("sh", "-c"),
        "(head -c 1000000 ../input; until [ -e ../go ]; do sleep 0.1; done; cat ../input) | "
        f"python -m gpubus run --stdin --host gpu2 --shell -- {shlex.quote(job)}",
    )
    assert run.stdout.readline() == "begun\n"
    with lab.site.cut(lab.laptop, lab.head) as dropped:
        ada.sh("touch ../go")
        until(lambda: dropped() > 10)
    result = finish(run)
    assert (result.returncode, result.stdout) == (0, ada.sh("sha256sum <../input")), result.stderr


def test_only_the_owner_forwards_and_a_revocation_closes_their_ports(lab):
    bob = lab.laptop.add_account("bob")
    bob.ok("join", lab.admin.invite("--user", "bob"))
    job_id = bob.submit("--host", "gpu2", "--port", 8000, *server(8000))
    for other in (lab.ada, lab.admin):
        assert "only its owner may connect" in other.refused("forward", job_id, 8000)

    forward = bob.start("forward", job_id, "--json")
    assert json.loads(forward.stdout.readline()) == [{"local": 8000, "port": 8000}]
    held = bob.spawn("python", "-c", HOLD, 8000)
    assert held.stdout.readline().split()[0] == str(job_id)
    lab.admin.ok("revoke", "bob")
    finish(held)
    result = finish(forward)
    assert result.returncode == 1 and "revoked" in result.stderr, result.stderr
    assert "Connection refused" in bob.run("python", "-c", HOLD, 8000).stderr
