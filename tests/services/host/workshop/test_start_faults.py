"""Whose fault it is when a job cannot start, and how a job ends on a full disk."""

import errno
import os
import shutil
import sys

import pytest

from gpubus.messages.levels import LEVEL_OF_0_3
from gpubus.services.host.keeper.folder import LeaseFolder
from gpubus.services.host.workshop import self_check
from gpubus.services.host.workshop.files.workspace import Workspace
from support.workshopbench import WorkshopBench

# A keeper in which one function fails with one errno.
BROKEN_KEEPER = """
import sys
sys.path.insert(0, {parent!r})
from keeper import cold, folder

def fail(*_):
    raise OSError({code}, "it will not work")

{target} = fail
cold.main(sys.argv[2])
"""


@pytest.fixture
async def shop(tmp_path):
    bench = WorkshopBench(tmp_path / "box")
    yield bench
    await bench.close()


def break_keepers(shop, target, code):
    parent = os.path.dirname(os.path.dirname(self_check.BOOT_SCRIPT))
    script = shop.folder.with_name("boot.py")
    script.write_text(BROKEN_KEEPER.format(parent=parent, target=target, code=code))
    shop.pool._boot_script = str(script)


def is_handed_back(outcome):
    return (outcome.cause, outcome.is_hosts_fault, outcome.start) == ("returned", True, None)


@pytest.mark.parametrize("folder", ["jobs", "work", "cache", "keepers"])
async def test_a_job_is_handed_back_while_a_folder_of_its_hosts_is_unusable(shop, tmp_path, folder):
    line = f"echo ran >>{tmp_path}/runs"
    shutil.rmtree(shop.folder / folder, ignore_errors=True)
    (shop.folder / folder).touch()  # Root could write in a folder of any mode.
    assert is_handed_back(await shop.run(1, line))
    assert self_check.problem_with(shop.folder).endswith(f"in its folder {shop.folder / folder}")

    (shop.folder / folder).unlink()
    assert self_check.problem_with(shop.folder) is None
    assert (await shop.run(1, line)).is_success()
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.parametrize("lost", [(sys, "executable"), (self_check, "BOOT_SCRIPT")])
def test_a_host_notices_that_its_installation_is_gone(tmp_path, monkeypatch, lost):
    monkeypatch.setattr(*lost, f"{tmp_path}/gone")
    assert self_check.problem_with(tmp_path).endswith(f"has lost {tmp_path}/gone")


async def test_a_job_is_handed_back_if_keepers_die_as_they_start(shop):
    shop.pool._boot_script = "/no/such/boot.py"
    assert is_handed_back(await shop.run(1, "true"))


async def test_an_older_scheduler_is_told_that_the_job_failed(shop):
    shop.schedulers_level = LEVEL_OF_0_3
    (shop.folder / "work").touch()
    outcome = await shop.run(1, "true")
    assert outcome.cause == "fault" and outcome.detail.startswith("it could not start: ")


@pytest.mark.parametrize(
    ("code", "path", "spec", "is_hosts_fault"),
    [
        (errno.EROFS, b"file", {}, True),
        (errno.EACCES, b"/host/work/ann", {"host": "box"}, True),
        (errno.ENOSPC, None, {}, True),
        (errno.ENOSPC, None, {"host": "box"}, False),
        (errno.EACCES, b"closed/by/the/job", {}, False),
        (errno.ENAMETOOLONG, b"/host/work/ann/1.1/files/long", {}, False),
    ],
)
async def test_an_error_in_making_a_jobs_folder_is_sorted_by_its_kind(
    shop, monkeypatch, code, path, spec, is_hosts_fault
):
    def fail(*_, **__):
        raise OSError(code, "the same words", path)

    monkeypatch.setattr(Workspace, "build", fail)
    outcome = await shop.run(1, "true", **spec)
    assert is_handed_back(outcome) if is_hosts_fault else outcome.cause == "fault"


async def test_a_machine_that_can_make_no_process_hands_the_job_back_unstarted(shop):
    break_keepers(shop, "cold.Spawner.launch", errno.EAGAIN)
    assert is_handed_back(await shop.run(1, "true"))
    assert [type(event).__name__ for event in shop.events] == ["JobExited"]


async def test_a_missing_command_is_the_jobs_fault(shop):
    break_keepers(shop, "cold.Spawner.launch", errno.ENOENT)
    outcome = await shop.run(1, "true")
    assert (outcome.cause, outcome.exit_code, outcome.is_hosts_fault) == ("exited", 127, False)


async def test_a_job_ends_with_the_reason_though_its_outcome_cannot_be_written(shop, monkeypatch):
    break_keepers(shop, "folder.LeaseFolder.write_outcome", errno.ENOSPC)
    monkeypatch.setattr(self_check, "is_full", lambda folder: True)
    try:
        for job_id in (1, 2):  # The second must not be given to the keeper that is still trying.
            outcome = await shop.run(job_id, "exit 3")
            assert outcome.detail.startswith("exited with code 3 while the disk of box was full")
    finally:
        for keeper in shop.pool.children.children:
            keeper.kill()


def test_an_outcome_is_written_in_the_room_that_was_kept_for_it(tmp_path):
    folder = LeaseFolder(str(tmp_path))
    folder.keep_room_for_outcome()
    (room,) = [path.stat() for path in tmp_path.iterdir()]
    assert room.st_size and folder.read_outcome() is None
    folder.write_outcome({"cause": "exited"})
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == [room.st_ino]
    assert folder.read_outcome()["cause"] == "exited"
