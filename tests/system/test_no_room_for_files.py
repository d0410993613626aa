"""Data sets, inputs and checkpoints meet a full disk or a quota, and go on when there is room.

The head and the host `small` each keep their state on a small disk. The host `big` has room.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support.machines import Site, on_a_small_disk
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

MIB = 2**20
DISK_BYTES = 160 * MIB
QUOTA = "70M"
SAVES_X = ("--checkpoint", "x", "--checkpoint-every", "1s")


@pytest.fixture
def lab():
    with Site() as site:
        machines = {name: site.add_machine(name, 1) for name in ("head", "small", "big", "laptop")}
        head = on_a_small_disk(machines["head"], DISK_BYTES)
        small = on_a_small_disk(machines["small"], DISK_BYTES)
        head.configure(f'[store]\nquota = "{QUOTA}"\n')
        head.ok("up", "--listen", head.machine.addresses[1], "--no-host")
        for owner in (small, machines["big"].add_account("lab")):
            owner.ok("join", head.invite("--host", owner.machine.name), "--emulate-gpus", 1)
        ada = machines["laptop"].add_account("ada")
        ada.ok("join", head.invite("--user", "ada"))
        until(lambda: ada.host_states() == {"small": "up", "big": "up"})
        yield SimpleNamespace(head=head, small=small, ada=ada)


@contextmanager
def only_free(owner, mib):
    filler = f"{owner.state}/filler"
    free_bytes = int(owner.sh(f"df --output=avail -B1 {owner.state} | tail -1"))
    owner.sh(f"fallocate --length {free_bytes - mib * MIB} {filler}")
    yield
    owner.sh(f"rm {filler}")


def writes(mib):
    return f"head -c {mib}M /dev/urandom >x; sha256sum x >sum"


def run(lab, host, line, *options):
    return lab.ada.submit("--host", host, *options, "--shell", "--", line)


def succeeds(lab, job_id):
    (job,) = lab.ada.wait(job_id)
    assert job["state"] == "succeeded", job["reason"]


def test_a_host_with_no_room_for_a_data_set_or_an_input_says_so_and_takes_other_jobs(lab):
    ada = lab.ada
    ada.push("set", os.urandom(20 * MIB))
    maker = run(lab, "big", writes(40))

    with only_free(lab.small, 16):
        with_data = run(lab, "small", "[ $(wc -c <set/x) = 20971520 ]", "--data", "set")
        with_input = run(lab, "small", "sha256sum --check sum", "--inputs", maker)
        assert "no room for data set set" in ada.until_reason(with_data, "small could not get")
        assert "Free some space" in ada.until_reason(with_input, "small could not get")
        succeeds(lab, run(lab, "small", "true"))

    succeeds(lab, with_data)
    succeeds(lab, with_input)


def test_an_input_that_cannot_be_unpacked_fails_its_job_and_stays_whole(lab):
    maker = run(lab, "small", writes(20))
    succeeds(lab, maker)

    with only_free(lab.small, 8):
        reader = run(lab, "small", "sha256sum --check sum", "--inputs", maker)
        (job,) = lab.ada.wait(reader)
        assert job["state"] == "failed" and "the disk of small is full" in job["reason"]
        succeeds(lab, run(lab, "small", "true"))

    succeeds(lab, int(lab.ada.ok("rerun", reader)))


def test_a_checkpoint_is_copied_from_a_host_that_has_no_room_for_a_spool(lab):
    line = f"mkdir new; cd new; {writes(20)}; cd ..; mv new ckpt; sleep 600"
    with only_free(lab.small, 28):
        job_id = run(lab, "small", line, "--checkpoint", "ckpt", "--checkpoint-every", "1s")
        until(lambda: "2 files (20 MiB), copied" in lab.ada.ok("show", job_id))


def test_a_full_store_holds_up_a_push_an_input_and_a_checkpoint_until_there_is_room(lab):
    ada, data = lab.ada, os.urandom(20 * MIB)
    assert ada.push("set", b"the first version").returncode == 0
    maker = run(lab, "big", writes(20))
    succeeds(lab, maker)

    with only_free(lab.head, 12):
        refusal = ada.push("set", data)
        assert refusal.returncode == 1 and "disk" in refusal.stderr, refusal.stderr
        assert [each["version"] for each in ada.json("data", "list")] == [1]
        reader = run(lab, "small", "sha256sum --check sum", "--inputs", maker)
        saver = run(lab, "big", f"{writes(20)}; sleep 600", *SAVES_X)
        assert "disk" in ada.until_reason(reader, "could not be copied from big")
        until(lambda: "disk" in ada.ok("logs", saver, "--stderr"))

    succeeds(lab, reader)
    until(lambda: "1 file (20 MiB), copied" in ada.ok("show", saver))
    assert ada.push("set", data).returncode == 0


def test_an_input_past_the_quota_waits_until_its_owner_frees_some(lab):
    ada = lab.ada
    assert ada.push("set", os.urandom(50 * MIB)).returncode == 0
    reader = run(lab, "small", "sha256sum --check sum", "--inputs", run(lab, "big", writes(30)))

    assert "quota" in ada.until_reason(reader, "could not be copied from big")
    ada.ok("data", "remove", "set")
    ada.ok("prune")

    succeeds(lab, reader)
