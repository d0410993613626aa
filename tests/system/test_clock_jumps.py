"""A real head whose clock jumps by a year, and is put right. Nothing is erased by that."""

import sqlite3
import time
from contextlib import closing
from typing import NamedTuple

import pytest

from support.clocks import YEAR_S, FakeClock, has_run_for
from support.waiting import until

pytestmark = pytest.mark.system

SETTINGS = """
[scheduler]
keep_jobs = "30d"
queue = "fair"

[store]
keep_snapshots = "1h"

[[host]]
name = "box"
emulate_gpus = 1
keep_logs = "1h"
"""
# The services look for old things every second here, and not every ten minutes.
HASTE = """
import sys

if "serve" in sys.orig_argv:
    from gpubus.services.host import service
    from gpubus.services.host.workshop import workshop
    from gpubus.services.store import cleanup

    service.ERASE_EVERY_S = workshop.EXPIRE_EVERY_S = cleanup.CLEAN_EVERY_S = 1.0
"""


class SnapshotJob(NamedTuple):
    id: int
    nth: int  # Also the row of its snapshot in the Store.


def all_that_is_kept(cluster, job):
    """Return what the journal, the Store and the host still have of a job, by where it is."""
    job_id = job.id

    def rows(path, query):
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            return db.execute(query).fetchone()[0]

    home, box = cluster.home, cluster.home.hosts / "box"
    env = f"SELECT count(*) FROM jobs JOIN environments ON digest = jobs.env WHERE id = {job_id}"
    return {
        "record and variables": rows(home.journal, env),
        "snapshot": rows(
            home.shelf, f"SELECT count(*) FROM snapshots WHERE state = 'sealed' AND id = {job.nth}"
        ),
        "copy of the log": rows(home.shelf, f"SELECT count(*) FROM logs WHERE job = {job_id}"),
        "command": rows(
            box / "ledger.db",
            f"SELECT count(*) FROM history WHERE instr(spec, CAST('said-{job.nth}' AS BLOB))",
        ),
        "log": len(list(box.glob(f"jobs/*/{job_id}.*"))),
        "fetched outputs": len(list(box.glob(f"work/*/{job_id}.*"))),
    }


def is_dated(cluster, shift_s):
    """Run a job, and return whether all its times are those of a clock that is so far ahead."""
    job = cluster.wait(cluster.submit("--", "true"))
    times = [job[name] for name in ("submitted_at", "started_at", "finished_at")]
    return all(abs(at - time.time() - shift_s) < 60 for at in times)


@pytest.mark.parametrize("jump_s", [YEAR_S, -YEAR_S], ids=["ahead", "behind"])
@pytest.mark.parametrize("with_restarts", [True, False], ids=["between runs", "while running"])
def test_a_jump_erases_nothing_and_times_are_right_once_the_clock_is(blank, jump_s, with_restarts):
    cluster, home = blank, blank.home
    clock = FakeClock(cluster, also=HASTE)
    cluster.configure(SETTINGS)
    box = home.hosts / "box"
    for path in (
        *map(home.clock_log, ("scheduler", "store")),
        box / "clock.json",
        box / "ledger-clock.json",
    ):
        has_run_for(path, 2 * YEAR_S)
    cluster.up()

    def run_a_job(nth):
        (cluster.work / "code").write_text(f"version {nth}")
        job_id = cluster.shell(
            f"echo said-{nth}; echo made > made", "--snapshot", "--env", f"A={nth}"
        )
        cluster.ok("wait", job_id)
        cluster.ok("fetch", job_id, cluster.work.parent / f"fetched{job_id}")
        job = SnapshotJob(job_id, nth)
        until(lambda: all(all_that_is_kept(cluster, job).values()))
        return job

    def set_the_clock(shift_s):
        clock.shift(shift_s)
        if with_restarts:
            cluster.ok("restart")
        assert is_dated(cluster, shift_s)
        time.sleep(4)  # Nothing shows that the services have looked, and found nothing old.
        cluster.ok("prune", "--history", "--older-than", "1h")

    before = run_a_job(1)
    held = cluster.submit("--in-place", "--wait-for-host", "--host", "future", "--", "true")
    set_the_clock(jump_s)
    assert all((kept := all_that_is_kept(cluster, before)).values()), kept
    meanwhile = run_a_job(2)
    waiting = cluster.submit("--in-place", "--wait-for-host", "--host", "future", "--", "true")
    set_the_clock(0)
    for job in (before, meanwhile):
        assert all((kept := all_that_is_kept(cluster, job)).values()), kept
    cluster.ok("wait", int(cluster.ok("rerun", before.id).stdout))
    cluster.ok("cancel", held, waiting)
    assert abs(cluster.show(waiting)["finished_at"] - time.time()) < 60

    cluster.ok("prune", "--history", "--unfetched")
    assert cluster.json("jobs", "--all") == []
    assert not any((kept := all_that_is_kept(cluster, meanwhile)).values()), kept
