"""Deploying, with a real sshd, cron and systemd-analyze. It needs root and a package index."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import gpubus
from gpubus.cluster.boot.entry import new_entry, save_entry
from gpubus.cluster.boot.units import unit_of
from gpubus.cluster.deploy.wheel import pack
from gpubus.home.paths import Home
from gpubus.home.presence import all_running, running
from support.cluster import ROOT, Cluster, held_until_released
from support.sshd import Server
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

ODD = """a b%h$HOME'"\\%\\\\"""
LAB = f"""
[head]
ssh = "box0"
listen = "127.0.0.1"
host = false

[[router]]
name = "gate"
ssh = "gate"
home = "~/gate"
at_boot = false

[[vlan]]
id = 20
router = "gate"
listen = "127.0.0.2"

[[host]]
name = "near"
ssh = "near"
venv = "~/own venv"
home = {json.dumps(f"~/{ODD}")}
emulate_gpus = 1

[[host]]
name = "far"
ssh = "far"
home = "~/far"
vlan = 20
emulate_gpus = 2
at_boot = false
env = ["GPUBUS_MACHINE_ID=far"]

[[user]]
name = "user1"
ssh = "laptop"
home = "~/user1"
"""
BROKEN = """
[[router]]
name = "broken"
ssh = "no-such-account@broken"

[[vlan]]
id = 30
router = "broken"
listen = "127.0.0.3"

[[host]]
name = "behind"
ssh = "behind"
vlan = 30
"""


@pytest.fixture
def server(blank):
    if os.geteuid():
        pytest.skip("its private mounts need root")
    with tempfile.TemporaryDirectory() as folder:  # The account cannot enter pytest's.
        server = Server(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.close()
            for run in list(server.home.rglob("run/supervisor.pid")):
                remote = Cluster(Path(tempfile.mkdtemp(dir=folder)))
                remote.home = Home.locate(run.parents[1])
                remote.destroy()


def deploy(blank, server, text, **options):
    (blank.work / "lab.toml").write_text(server.defaults() + text)
    result = blank.gpubus("deploy", "lab.toml", "--json", **options)
    machines = json.loads(result.stdout)["machines"]
    return result, {each["name"]: each["state"] for each in machines}


def services(server):
    homes = [Home.locate(run.parents[1]) for run in server.home.rglob("run/supervisor.pid")]
    return {(each.name, each.pid, each.version) for home in homes for each in all_running(home)}


def next_release(folder):
    """The environment of a gpubus with a later version."""
    package = shutil.copytree(Path(gpubus.__file__).parent, folder / "src/gpubus")
    shutil.copy(ROOT / "pyproject.toml", folder)
    top = package / "__init__.py"
    top.write_text(top.read_text().replace(f'"{gpubus.__version__}"', '"99.0"'))
    return {"PYTHONPATH": str(folder / "src")}


def test_a_lab_is_deployed_left_alone_upgraded_under_a_job_and_back_after_a_boot(
    blank, server, tmp_path
):
    names = ("head", "gate", "near", "far", "user1")
    assert server.shell("echo '@yearly true' | crontab -").returncode == 0
    result, states = deploy(blank, server, LAB + BROKEN)
    assert states == {
        **dict.fromkeys(names, "installed"),
        "broken": "failed",
        "behind": "skipped",
    }, result.stderr
    assert result.returncode == 1 and "Permission denied" in result.stderr
    assert server.gpubus("run", "--host", "near", "--", "printenv", "GPUBUS_HOST") == "near\n"
    repack = "from gpubus.cluster.deploy.wheel import pack; print(pack().needs)"
    assert server.shell(f"'own venv/bin/python' -c '{repack}'").stdout == f"{pack().needs}\n"
    crontab = server.shell("crontab -l").stdout
    assert crontab.startswith("@yearly true\n") and crontab.count("@reboot") == 2

    line, user = f"cd; {held_until_released('long')}", server.home / "user1"
    assert server.shell("mkdir empty").returncode == 0
    submit = (
        f"cd empty; GPUBUS_HOME={user} ~/.local/bin/gpubus submit --host far --shell -- '{line}'"
    )
    job = int(server.shell(submit).stdout)
    (started,) = until(lambda: list(server.home.glob("far/hosts/far/homes/user1/long.started")))
    before, members = services(server), server.gpubus("members", "--json")

    result, states = deploy(blank, server, LAB)
    assert (result.returncode, set(states.values())) == (0, {"unchanged"}), result.stderr
    assert services(server) == before

    newer = next_release(tmp_path / "next")
    result, states = deploy(blank, server, LAB, env=newer)
    assert result.returncode == 0 and states["near"] == states["far"] == "upgraded", result.stderr
    assert [each[2] for each in services(server)] == ["99.0"] * len(before)
    started.with_name("long.go").touch()
    (ended,) = json.loads(server.gpubus("wait", job, "--json"))
    assert (ended["state"], ended["attempts"], ended["user"]) == ("succeeded", 1, "user1")
    assert server.gpubus("members", "--json") == members
    assert server.shell("crontab -l").stdout == crontab

    server.gpubus("revoke", "user1")
    edited = LAB.replace('ID=far"', 'ID=far", "CUDA_VISIBLE_DEVICES=3"')
    result, states = deploy(blank, server, edited, env=newer)
    assert states["user1"] == "failed" and "user1 was revoked" in result.stderr
    assert (states["near"], states["far"]) == ("unchanged", "reconfigured"), result.stderr
    far = running(Home.locate(server.home / "far"), "far")
    assert "CUDA_VISIBLE_DEVICES=3" in Path(f"/proc/{far.pid}/environ").read_text()

    server.gpubus("down", home=server.home / ODD)
    server.gpubus("down")
    server.boot()
    for home, name in ((ODD, "near"), (".local/state/gpubus", "scheduler")):
        at = Home.locate(server.home / home)
        until(lambda at=at, name=name: (up := running(at, name)) and up.stage == "ready")
    assert server.gpubus("run", "--host", "near", "--", "echo", "back") == "back\n"


@pytest.mark.parametrize("way", ["user", "system"])
def test_systemd_accepts_the_units(way, tmp_path):
    home = Home.locate(tmp_path / ODD)
    save_entry(home, entry := new_entry(home, way))
    (tmp_path / "written.service").write_text(unit_of(entry))
    shipped = (ROOT / "deploy/systemd" / way / "gpubus.service").read_text()
    program = shipped.split("ExecStart=")[1].split()[0]  # It must exist, and is not installed.
    (tmp_path / "shipped.service").write_text(shipped.replace(program, "/bin/true"))

    def verify(name, **env):
        command = ["systemd-analyze", f"--{way}", "--man=no", "verify", tmp_path / name]
        env = {**os.environ, "XDG_RUNTIME_DIR": str(tmp_path), **env}
        result = subprocess.run(command, capture_output=True, text=True, env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    for name in ("shipped.service", "written.service"):
        complaints = [line for line in verify(name).splitlines() if name in line]
        assert all("DelegateSubgroup" in line for line in complaints)  # It is new in systemd 254.
    as_read = verify("written.service", SYSTEMD_LOG_LEVEL="debug")
    assert f"ConditionPathExists: {entry.script} " in as_read


@pytest.fixture
def container(tmp_path):
    """The entry script's side of a container, with a folder for its volume."""
    (tmp_path / "volume").mkdir()
    host, started = Cluster(tmp_path / "volume"), []

    def start(*arguments, **env):
        command = ["/bin/sh", ROOT / "deploy/container/entry.sh", *arguments]
        with open(tmp_path / "container.log", "w") as log:
            started.append(subprocess.Popen(command, env={**host.env, **env}, stderr=log))
        return started[-1]

    host.start, host.log = start, tmp_path / "container.log"
    yield host
    for process in started:
        process.terminate()
        process.wait()
    host.destroy()


@pytest.mark.parametrize("variable", ["GPUBUS_TOKEN", "GPUBUS_TOKEN_FILE"])
def test_the_entry_script_joins_once_and_serves_in_the_foreground(blank, container, variable):
    blank.up("--no-host")
    token = blank.ok("invite", "--host", "box").stdout.decode()
    (file := container.work / "token").write_text(token)
    given = {variable: token if variable == "GPUBUS_TOKEN" else str(file)}
    ids = []
    for _ in range(2):
        process = container.start("--emulate-gpus", "2", **given)
        until(lambda p=process: container.pid("supervisor") == p.pid)
        assert blank.ok("run", "--gpus", 2, "--", "printenv", "GPUBUS_HOST").stdout == b"box\n"
        environment = Path(f"/proc/{container.pid('box')}/environ").read_text()
        assert f"{variable}=" not in environment
        ids.append(environment.split("GPUBUS_MACHINE_ID=")[1].split("\0")[0])
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0 and not all_running(container.home)
    assert ids[0] == ids[1] and len(ids[0]) == 32


def test_the_entry_script_says_what_it_lacks(container):
    assert container.start().wait() == 2 and "given no token" in container.log.read_text()
    assert container.start(GPUBUS_TOKEN_FILE=str(container.work / "none")).wait() == 2
    assert "cannot read" in container.log.read_text()
