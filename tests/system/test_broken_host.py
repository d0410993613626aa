"""Real hosts that are broken: an unwritable folder, a lost Python, a full disk, a moved home."""

import subprocess
from types import SimpleNamespace

import pytest

from support.machines import RECORDS, on_a_small_disk
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(400)]

DISK_BYTES = 48 * 2**20
FILLS_THE_DISK = "cat /dev/zero >filler"


@pytest.fixture
def lab(site):
    """A head with a host of its own, and the host `box`, which runs from a Python of its own."""
    head = site.add_machine("head", 1).add_account("lab")
    head.ok("up", "--listen", head.machine.addresses[1], "--emulate-gpus", 1)
    box = on_a_small_disk(site.add_machine("box", 1), DISK_BYTES)
    python, box.machine.python = box.machine.python, f"{box.home}/venv/bin/python"
    box.sh(f"{python} -m venv --without-pip ../venv")
    folders = box.sh(f"{python} -c 'import sys; print(*filter(None, sys.path), sep=\":\")'")
    box.env["PYTHONPATH"] = folders.strip()
    box.ok("join", head.invite("--host", "box"), "--emulate-gpus", 2)
    until(lambda: head.host_states() == {"head": "up", "box": "up"})
    return SimpleNamespace(head=head, box=box)


def host(user, name="box"):
    return next(each for each in user.json("hosts") if each["name"] == name)


def runs_on(user, name):
    until(lambda: host(user, name)["state"] == "up")
    assert user.ok("run", "--snapshot", "--host", name, "--", "echo", "fine") == "fine\n"


FOLDER = ".local/state/gpubus/hosts/box"


@pytest.mark.parametrize(
    ("breaking", "mending", "reason"),
    [
        (f"chmod a-w {FOLDER}/work", f"chmod u+w {FOLDER}/work", "cannot write in its folder"),
        (f"chmod 0 {FOLDER}/jobs/*", f"chmod 700 {FOLDER}/jobs/*", "Permission denied"),
        ("mv venv gone", "mv gone venv", "has lost /home/lab/venv/bin/python"),
    ],
    ids=["work folder", "one user's folder", "virtual environment"],
)
def test_a_broken_host_fails_no_job_and_comes_back_when_mended(lab, breaking, mending, reason):
    head, box = lab.head, lab.box
    runs_on(head, "box")
    box.sh(f"cd; {breaking}")
    line = f"echo {{index}} >>{RECORDS}/ran"
    sweep = head.ok("submit", "--snapshot", "--array", "1-30", "--shell", "--", line).split()
    jobs = head.wait(*sweep)
    assert [(job["state"], job["attempts"]) for job in jobs] == [("succeeded", 1)] * 30
    # Until `box` looks, it can still make folders inside the user's own, and so run some jobs.
    ran = head.machine.record("ran") + box.machine.record("ran")
    assert sorted(map(int, ran)) == list(range(1, 31))
    until(lambda: host(head)["set_aside"])
    assert reason in host(head)["reason"]

    waiting = head.submit("--snapshot", "--host", "box", "--", "true")
    box.sh(f"cd; {mending}")
    assert head.wait(waiting)[0]["state"] == "succeeded"
    until(lambda: not host(head)["set_aside"])


@pytest.fixture(params=["a host's", "the head's own"])
def small(request, site):
    """The admin, in a cluster whose host `box` has a small disk."""
    if request.param == "a host's":
        return request.getfixturevalue("lab").head
    owner = on_a_small_disk(site.add_machine("box"), DISK_BYTES)
    owner.ok("up", "--emulate-gpus", 2)
    return owner


def test_a_job_that_fills_the_disk_ends_and_prune_frees_the_space(small):
    def fill(line):
        return small.submit("--snapshot", "--host", "box", "--shell", "--", line)

    runs_on(small, "box")
    filler = fill(FILLS_THE_DISK)
    (job,) = small.wait(filler)
    assert job["state"] == "failed" and "while the disk of box was full" in job["reason"]
    until(lambda: host(small)["reason"] == "its disk is full")
    kept = small.gpubus("prune")
    assert kept.returncode == 0 and "prune --unfetched" in kept.stderr, kept.stderr
    assert small.json("prune", "--unfetched")["freed_bytes"] > DISK_BYTES / 2
    runs_on(small, "box")

    stubborn = fill("while :; do cat /dev/zero >>filler; sleep 0.05; done")
    until(lambda: host(small)["reason"] == "its disk is full")
    small.ok("cancel", stubborn)
    assert small.wait(stubborn)[0]["state"] == "cancelled"
    small.ok("prune", "--unfetched")
    runs_on(small, "box")


def test_the_in_place_job_of_a_head_that_has_moved_says_why_it_waits(site):
    old, new = (site.add_machine(name).add_account("lab") for name in ("old", "new"))
    old.ok("up", "--emulate-gpus", 1)
    blocker = old.submit("--", "sleep", 600)
    job_id = old.submit("--", "true")
    old.ok("hold", job_id)
    old.ok("cancel", blocker)
    old.wait(blocker)
    old.ok("down")
    folders = [old.machine.path(f"{old.home}/{name}") for name in (".local", ".config")]
    subprocess.run(["cp", "-a", *folders, new.machine.path(new.home)], check=True)

    new.ok("up")
    new.ok("release", job_id)
    new.until_reason(job_id, "it runs in place, and no host")
    assert new.ok("run", "--", "echo", "fine") == "fine\n"
