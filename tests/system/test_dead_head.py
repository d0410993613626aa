"""The head's machine loses its power under load, and its standby takes over: in namespaces."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support.machines import RECORDS, finish
from support.release_0_3 import install_this_release, with_0_3
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

SUBNET = 1
SWEEP_SIZE = 60

# `sh short.sh NAME` notes that it ran, and leaves a file to fetch. The last third of the sweep
# waits for `rest.go`, so that some of it is surely queued when the head dies.
SHORT_JOB = f"""\
echo "$1" >>{RECORDS}/short
case $1 in sweep[45]?) until [ -e {RECORDS}/rest.go ]; do sleep 0.1; done;; esac
sleep 0.2
echo "$1" >"$1.out"
"""


def owner_of(site, name):
    return site.add_machine(name, SUBNET).add_account("lab")


def join_as_host(admin, owner, gpus):
    owner.ok("join", admin.invite("--host", owner.machine.name), "--emulate-gpus", gpus)
    return owner


@contextmanager
def submitting_all_the_while(user):
    """Yield the ids that `submit` has printed so far, by name. The last may wait for a new head."""
    accepted = {}
    enough = threading.Event()

    def submit_one_after_another():
        while not enough.is_set():
            name = f"stream{len(accepted)}"
            accepted[name] = user.submit("--name", name, "--", "sh", "short.sh", name)

    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(submit_one_after_another)
        try:
            yield SimpleNamespace(accepted=accepted, stop=enough.set)
        finally:
            enough.set()
            stream.result()


def test_the_head_is_destroyed_under_load_and_nothing_runs_twice(site):
    admin = owner_of(site, "head")
    head = admin.machine
    admin.ok("up", "--listen", head.addresses[SUBNET], "--emulate-gpus", 2)
    heir = join_as_host(admin, owner_of(site, "box1"), gpus=2)
    box1, box2 = heir.machine, join_as_host(admin, owner_of(site, "box2"), gpus=3).machine
    laptop = site.add_machine("laptop", SUBNET)
    ada, eve = laptop.add_account("ada"), laptop.add_account("eve")
    ada.ok("join", admin.invite("--user", "ada"))
    eve.ok("join", admin.invite("--user", "eve"))
    ada.write("short.sh", SHORT_JOB)
    long_jobs = {
        host: ada.submit_recording(f"on-{host.name}", "--host", host.name)
        for host in (head, box1, box2)
    }
    until(lambda: all(host.record(f"on-{host.name}.starts") for host in long_jobs))
    followed = ada.start(
        *("run", "--host", "box2", "--shell", "--", "sh job.sh followed 0; echo w >model; exit 7")
    )
    until(lambda: box2.record("followed.said"))
    gate = ada.submit_recording("gate", "--host", "box2")
    array = ("--array", f"0-{SWEEP_SIZE - 1}", "--after", gate)
    sweep = ada.ok("submit", *array, "--", "sh", "short.sh", "sweep{index}")
    sweep = [int(job_id) for job_id in sweep.split()]
    admin.ok("standby", "box1")
    for user in (ada, eve):
        user.ok("jobs")  # A laptop learns of the standby when it next connects.
    assert "the head still answers" in heir.refused("takeover")

    # The standby's copy has the whole sweep as queued. It may have none of what follows.
    with submitting_all_the_while(ada) as stream:
        revoked = admin.gpubus("revoke", "eve")
        box2.release("gate")
        until(lambda: head.record("short") and len(stream.accepted) > 1)
        until(lambda: sum(len(host.record("short")) for host in long_jobs) > 20)
        site.power_off(head)
        stream.stop()
        said_so_far = len(box2.record("followed.said"))
        until(lambda: len(box2.record("followed.said")) > said_so_far + 3)
        box1.release("on-box1")  # It ends while there is no head.
        until(lambda: box1.record("on-box1.ends"))

        takeover = heir.gpubus("takeover")

    assert takeover.returncode == 0 and "this machine is the head" in takeover.stderr
    assert "Not heard from yet: head." in takeover.stderr

    # Running jobs finish and report, and `run` has followed its job throughout.
    box2.release("followed")
    result = finish(followed)
    assert result.returncode == 7, result.stderr
    assert result.stdout.splitlines() == box2.record("followed.said")
    assert ada.sh("cat model") == "w\n"
    box2.release("on-box2")
    for host in (box1, box2):
        assert ada.wait(long_jobs[host])[0]["state"] == "succeeded"
        assert ada.ok("logs", long_jobs[host]).splitlines() == host.record(f"on-{host.name}.said")
    assert ada.show(long_jobs[head])["state"] == "unknown"

    # Users go on with the homes that they have, but for the one who was revoked.
    for host in (box1, box2):
        host.release("rest")
    ada.sh("echo edited >since")
    assert ada.ok("run", "--", "cat", "since") == "edited\n"
    if "does not have this revocation" not in revoked.stderr:  # A busy machine may be too slow.
        assert "turned away" in eve.gpubus("jobs").stderr
    held = [job for job in ada.json("jobs") if job["id"] in sweep and job["state"] == "queued"]
    assert held and all("it may have run on head" in job["reason"] for job in held)

    # The old head boots with its own journal, in which the rest of the sweep is still to be run.
    site.power_on(head)
    head.release("rest")
    assert "no longer the head" in admin.gpubus("up").stderr
    ended = ada.wait(long_jobs[head], *sweep)
    until(lambda: not ada.json("jobs"))

    runs = Counter(name for host in long_jobs for name in host.record("short"))
    assert set(runs.values()) == {1}
    for name in ("on-head", "on-box1", "on-box2", "followed", "gate"):
        assert sum(len(host.record(f"{name}.starts")) for host in long_jobs) == 1
    # Only the jobs that had the head's two GPUs died with it.
    killed = [job for job in ended if job["state"] != "succeeded"]
    assert killed[0]["id"] == long_jobs[head] and len(killed) <= 2
    for job in killed:
        assert job["placement"][0]["host"] == "head" and "rebooted" in job["reason"]
    assert all(job["argv"][-1] in runs for job in ended[1:] if job not in killed)
    # A job that no copy had is either known by its id, or never ran and is said to be lost.
    for name, job_id in stream.accepted.items():
        shown = ada.gpubus("show", job_id)
        is_lost = "lost when the head was rolled back" in shown.stderr
        assert name not in runs if is_lost else name in shown.stdout
    assert admin.ok("run", "--host", "head", "--", "hostname") == "head\n"


def test_a_host_of_release_0_3_is_named_and_follows_once_it_is_upgraded(site):
    admin = owner_of(site, "head")
    admin.ok("up", "--listen", admin.machine.addresses[SUBNET], "--no-host")
    heir = join_as_host(admin, owner_of(site, "box"), gpus=1)
    old = join_as_host(admin, with_0_3(owner_of(site, "old")), gpus=1)
    first, second, third = (
        admin.submit_recording(name, "--host", "old") for name in ("first", "second", "third")
    )
    until(lambda: old.machine.record("first.starts"))
    assert "older than gpubus 0.4" in admin.gpubus("standby", "old").stderr
    assert "would not follow a takeover: old." in admin.gpubus("standby", "box").stderr
    old.machine.release("first")
    until(lambda: old.machine.record("second.starts"))

    site.power_off(admin.machine)
    said = heir.gpubus("takeover").stderr

    assert "too old to follow this head, or to refuse the old one: old." in said
    assert "it may have run on old" in heir.show(third)["reason"]
    address = said.rpartition("gpubus join --head ")[2].split()[0]
    install_this_release(old.machine)
    old.ok("join", "--head", address)
    until(lambda: heir.host_states()["old"] == "up")
    until(lambda: heir.show(second)["state"] == "running")
    for name in ("second", "third"):
        old.machine.release(name)
    assert [job["state"] for job in heir.wait(second, third)] == ["succeeded"] * 2
    assert "old no longer knows how it ended" in heir.show(first)["reason"]
    for name in ("first", "second", "third"):
        assert len(old.machine.record(f"{name}.starts")) == 1
