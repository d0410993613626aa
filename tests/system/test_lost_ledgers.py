"""A host's ledger is deleted while jobs run. They are adopted or killed before a GPU is offered."""

import os
import shutil

import pytest

from gpubus.home.paths import WITNESS_VARIABLE
from support.cluster import held_until_released
from support.machines import Site
from support.waiting import alive, until

pytestmark = pytest.mark.system

# A host asks for its disk's usage every second. This makes that fail, once the file exists.
RAISES_ONCE = """
import os, shutil, sys

def disk_usage(folder, true_usage=shutil.disk_usage):
    if os.path.exists({path!r}):
        os.unlink({path!r})
        raise OSError("the disk does not answer")
    return true_usage(folder)

if "host" in sys.orig_argv:
    shutil.disk_usage = disk_usage
"""


@pytest.fixture
def box(blank, tmp_path):
    blank.env[WITNESS_VARIABLE] = str(tmp_path / "witnesses")
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 1\n')
    blank.up()
    return blank


@pytest.mark.parametrize("is_noticed_before_the_crash", [False, True])
def test_a_job_outlives_its_hosts_ledger_and_keeps_its_gpu(box, is_noticed_before_the_crash):
    running = box.shell(f"echo before; {held_until_released('job')}; echo after; exit 7")
    pid = int(box.until_file("job.started"))
    queued = box.shell(f"! kill -0 {pid}")
    ledger = box.home.hosts / "box" / "ledger.db"

    if is_noticed_before_the_crash:
        ledger.unlink()
        until(lambda: "ledger_rewritten" in box.log_text())
        box.crash("box")
    else:
        box.stop_services()
        ledger.unlink()
        box.up()
        until(lambda: "ledger_lost" in box.log_text())

    until(lambda: box.show(running)["state"] == "running")
    assert (box.show(queued)["state"], alive(pid)) == ("queued", True)
    box.release("job")
    job = box.wait(running)
    assert (job["exit_code"], job["attempts"]) == (7, 1)
    assert box.ok("logs", running).stdout == b"before\nafter\n"
    assert box.wait(queued)["state"] == "succeeded"


def test_with_no_witness_either_the_job_is_killed_before_its_gpu_is_given_out(box, tmp_path):
    running = box.shell(f"trap '' TERM; {held_until_released('job')}", "--grace", "2")
    pid = int(box.until_file("job.started"))
    queued = box.shell(f"! kill -0 {pid}")

    box.stop_services()
    (box.home.hosts / "box" / "ledger.db").unlink()
    shutil.rmtree(tmp_path / "witnesses")
    box.up()

    assert (box.wait(running)["state"], box.wait(queued)["state"]) == ("lost", "succeeded")


@pytest.mark.parametrize("owner", ["root", "carol"])
def test_a_runners_job_is_adopted_or_else_killed(owner):
    with Site() as site:
        machine = site.add_machine("server")
        admin = machine.root if owner == "root" else machine.add_account(owner)
        witnesses = admin.env[WITNESS_VARIABLE] = f"{admin.home}/witnesses"
        admin.ok("up", "--emulate-gpus", 1)
        alice = machine.add_account("alice")
        account = ("--account", "alice") if owner == "root" else ()
        alice.ok("join", admin.invite("--user", "alice", *account))

        def lose_ledger_under(name, *other_files):
            job_id = alice.submit_recording(name, exit_code=7)
            until(lambda: machine.record(f"{name}.said"))
            until(lambda: alice.show(job_id)["state"] == "running")
            host = admin.pid_of("host")
            files = " ".join([f"{admin.state}/hosts/*/ledger.db", *other_files])
            admin.sh(f"kill -STOP {host}; rm -r {files}; kill -9 {host}")
            until(lambda: admin.pid_of("host") != host)
            return job_id

        adopted = lose_ledger_under("adopted")
        machine.release("adopted")
        assert alice.wait(adopted)[0]["exit_code"] == 7

        killed = lose_ledger_under("killed", witnesses)
        alice.ok("run", "--shell", "--", "! grep -sq 'job[.]sh' /proc/[0-9]*/cmdline")
        assert alice.show(killed)["state"] == "lost"
        assert alice.ok("logs", adopted).splitlines() == machine.record("adopted.said")


def test_a_job_is_not_reported_as_cancelled_when_its_hosts_daemon_raises(blank, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RAISES_ONCE.format(path=str(tmp_path / "raise")))
    paths = [str(tmp_path), *filter(None, [blank.env.get("PYTHONPATH")])]
    blank.env["PYTHONPATH"] = os.pathsep.join(paths)
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 1\n')
    blank.up()
    running = blank.shell(f"{held_until_released('job')}; exit 7")
    pid = int(blank.until_file("job.started"))
    (tmp_path / "raise").touch()
    until(lambda: "service_died" in blank.log_text())

    assert blank.show(running)["state"] != "cancelled" and alive(pid)
    blank.release("job")
    assert blank.wait(running)["exit_code"] == 7
