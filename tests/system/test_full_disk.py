"""A cluster whose state is on a small disk, which something else fills to the last byte."""

import os
from contextlib import contextmanager

import pytest

from support.machines import Site
from support.waiting import until

pytestmark = pytest.mark.system

DISK_BYTES = 32 * 2**20


@pytest.fixture
def ada():
    with Site() as site:
        ada = site.add_machine("box").add_account("ada")
        ada.sh(f"mkdir -p {ada.state}")
        ada.machine.sh(f"mount -t tmpfs -o size={DISK_BYTES},mode=700,uid=ada disk {ada.state}")
        ada.configure('[scheduler]\nfailover_term = "3s"\n')
        ada.ok("up", "--emulate-gpus", 2)
        yield ada


@contextmanager
def full_disk(user, spare_bytes=0):
    filler = f"{user.state}/filler"
    assert "No space left" in user.run("cp", "/dev/zero", filler).stderr
    user.sh(f"truncate --size=-{spare_bytes} {filler}")
    yield
    user.sh(f"rm {filler}")


def running(user, name, exit_code, *options):
    job_id = user.submit_recording(name, *options, exit_code=exit_code)
    until(lambda: user.show(job_id)["state"] == "running" and user.show(job_id)["started_at"])
    return job_id


def accepted(user, *arguments):
    return int(until(lambda: user.gpubus("submit", *arguments).stdout))


def test_a_full_disk_refuses_new_jobs_and_loses_no_old_one(ada):
    box = ada.machine
    ends = running(ada, "ends", 7)
    lasts = running(ada, "lasts", 3, "--failover")  # It lives only while its lease is renewed.
    queued = ada.submit_recording("queued", "--gpus", 2)

    with full_disk(ada):
        refusal = ada.refused("submit", "--", "touch", "refused")
        assert "disk" in refusal and "Free some space" in refusal
        box.release("ends")
        until(lambda: box.record("ends.ends"))
        lines = len(box.record("lasts.said"))
        until(lambda: len(box.record("lasts.said")) > lines + 15)  # Longer than its term.
        assert [job["id"] for job in ada.json("jobs")] == [lasts, queued]
        ada.run("sh", "-c", f"cat /dev/zero >>{ada.state}/filler")  # That end has freed some room.
        assert "disk" in ada.refused("submit", "--", "touch", "refused")

    fresh = accepted(ada, "--", "true")
    box.release("lasts")
    box.release("queued")
    jobs = ada.wait(ends, lasts, queued, fresh)
    assert [(job["exit_code"], job["attempts"]) for job in jobs] == [(7, 1), (3, 1), (0, 1), (0, 1)]
    assert [len(box.record(f"{name}.starts")) for name in ("ends", "lasts", "queued")] == [1, 1, 1]
    assert len(ada.json("jobs", "--all")) == 4 and not (ada.work / "refused").exists()


def crash(user):
    pids = [
        service["pid"] for service in user.json("status")["services"] if service["role"] != "keeper"
    ]
    user.sh(f"kill -9 {' '.join(map(str, pids))}")
    until(lambda: not any(map(user.machine.is_running, pids)))


@pytest.mark.parametrize("stop", [crash, lambda user: user.ok("restart")], ids=["crash", "restart"])
def test_the_services_start_again_on_a_full_disk(ada, stop):
    job_id = running(ada, "job", 7)

    with full_disk(ada):
        stop(ada)
        ada.ok("up")
        assert [job["id"] for job in ada.json("jobs")] == [job_id]
        ada.machine.release("job")
        until(lambda: ada.machine.record("job.ends"))

    until(lambda: not ada.json("jobs"))
    assert ada.show(job_id)["exit_code"] == 7
    assert ada.ok("run", "--snapshot", "--", "echo", "back") == "back\n"


@pytest.mark.parametrize("spare_bytes", [0, DISK_BYTES // 6], ids=["at once", "midway"])
def test_a_full_store_refuses_a_snapshot_and_takes_it_when_there_is_room(ada, spare_bytes):
    (ada.work / "data").write_bytes(os.urandom(DISK_BYTES // 6))
    command = ("--snapshot", "--", "sha256sum", "data")

    with full_disk(ada, spare_bytes):
        refusal = ada.refused("submit", *command)
        assert "disk" in refusal and "Free some" in refusal
        assert ada.json("jobs", "--all") == []

    job_id = accepted(ada, *command)
    assert ada.wait(job_id)[0]["state"] == "succeeded"
    assert ada.ok("logs", job_id) == ada.sh("sha256sum data")


def test_a_prune_that_the_full_disk_refuses_says_so_and_does_not_hang():
    with Site() as site:
        ada, box = (site.add_machine(name, 1).add_account("ada") for name in ("head", "box"))
        ada.sh(f"mkdir -p {ada.state}")
        ada.machine.sh(f"mount -t tmpfs -o size={DISK_BYTES},mode=700,uid=ada disk {ada.state}")
        ada.ok("up", "--listen", ada.machine.addresses[1], "--no-host")
        box.ok("join", ada.invite("--host", "box"), "--emulate-gpus", 1)
        ada.ok("run", "--", "true")

        with full_disk(ada):
            refusal = ada.gpubus("prune")
            assert refusal.returncode == 1 and "Store cannot write to its disk" in refusal.stderr

        until(lambda: ada.gpubus("prune").returncode == 0)
