"""The work of one step does not grow with a sweep, or with the history that the journal holds."""

from contextlib import closing
from random import Random

import pytest

from gpubus.messages.asking import CancelJobs
from gpubus.messages.files import Prune
from gpubus.messages.frames import Beacon
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.specs import JobSpec
from gpubus.services.scheduler.journal import models, sqlite
from gpubus.services.scheduler.journal.changes import JobAdded, JobsPruned
from gpubus.services.scheduler.lifecycle import retention
from gpubus.services.scheduler.queue.job_queue import JobQueue
from support.bench import FAILURE, SchedulerBench, from_host, from_user, inventory

PRUNE = Prune(user="ann", older_than_s=0, history=True)


def calls_of(monkeypatch, owner, name):
    """Return a list that gets the arguments of each later call of the method."""
    calls = []
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *values: calls.append(values) or method(*values))
    return calls


def cancel_all(bench):
    bench.step(from_user(CancelJobs(selection=Selection(user="ann"))))


def run_twelve(bench, failing=()):
    bench.beacon("box", 12)
    job_ids = bench.sweep(12)
    bench.step(*(bench.done_frame(n, FAILURE) for n in failing))
    bench.step(*(bench.done_frame(n) for n in job_ids if n not in failing))


def test_waiting_for_ended_jobs_reads_none_of_their_records(bench, monkeypatch):
    run_twelve(bench, failing=(7, 9))
    reads = calls_of(monkeypatch, models.Models, "whole")
    requests = [
        bench.request(after=((1, 6),)),
        bench.request(after_any=((1, 12),)),
        bench.request(after=((1, 12),)),
    ]
    effects = bench.core.step(requests, bench.now_s)
    assert not reads

    bench.journal.commit(effects.persist)
    assert bench.running() == [13, 14]
    assert bench.show(15).reason == "never started: job 7, which it waited for, failed"


@pytest.mark.parametrize("pruned_id", [1, 6, 7, 12])
def test_the_first_pruned_job_among_those_awaited_is_named(bench, pruned_id):
    run_twelve(bench)
    spared = tuple(n for n in range(1, 12) if n != pruned_id)
    bench.step(from_user(PRUNE._replace(spare=spared)))
    job = bench.show(bench.submit(after=((1, 12),)))
    assert f"job {pruned_id}, which it waited for, has been pruned" in job.reason


def test_jobs_that_ended_under_an_older_format_are_judged_by_their_records(bench):
    run_twelve(bench, failing=(7,))
    with bench.journal.connection as db:
        db.execute("UPDATE jobs SET state = NULL WHERE id < 9")
    assert bench.show(bench.submit(after=((1, 6), (8, 12)))).state == "running"
    assert "job 7, which it waited for, failed" in bench.show(bench.submit(after=((1, 12),))).reason


def test_a_large_prune_leaves_no_stray_copy_of_an_erased_value(bench, tmp_path):
    """SQLite leaves such copies as it moves rows between pages, unless the file is rewritten."""
    random = Random(600)
    added = []
    for job_id in range(1, 3001):
        user, text = ("bob", b"public") if random.random() < 0.3 else ("ann", b"SECRET")
        spec = JobSpec(argv=(text,))
        job = Job(id=job_id, user=user, spec=spec, submitted_at=1, state="failed", finished_at=2)
        added.append(JobAdded(job, str(job_id), (text + b"%d" % job_id) * random.randint(30, 60)))
    bench.journal.commit(added)
    bench.restart()

    effects = bench.step(from_user(PRUNE))
    while effects.wake_at_s <= bench.now_s:
        effects = bench.step()
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("journal.db*"))


def test_the_expiry_of_old_jobs_goes_in_slices(monkeypatch, tmp_path):
    monkeypatch.setattr(retention, "SLICE_IDS", 4)
    bench = SchedulerBench(tmp_path / "journal.db", keep_jobs=60)
    with closing(bench.journal):
        bench.beacon("box", 1)
        bench.submit(user="bob")
        bench.sweep(10, env=b"SECRET=1")
        cancel_all(bench)

        left = []
        for after_s in (61, 0, 0):
            effects = bench.step(after_s=after_s)
            ended = list(bench.journal.finished(Selection(), 0))
            left.append((len(ended), effects.wake_at_s <= bench.now_s))
        assert left == [(8, True), (4, True), (0, False)]
        assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("journal.db*"))

        steps = [bench.step(after_s=after_s) for after_s in (61, 0, 0)]  # Nothing is left to erase.
        assert not any(isinstance(each, JobsPruned) for step in steps for each in step.persist)


def test_the_keys_of_pruned_jobs_are_forgotten_a_few_at_a_time(bench, monkeypatch):
    monkeypatch.setattr(sqlite, "KEYS_IN_A_SLICE", 5)
    run_twelve(bench)
    kept = []
    for after_s in (0, sqlite.KEEP_KEYS_S + 1, 0, 0):
        bench.step(from_user(PRUNE), after_s=after_s)
        kept += bench.journal.connection.execute("SELECT count(*) FROM pruned").fetchone()
    assert kept == [12, 7, 2, 0]


@pytest.mark.parametrize("order", ["fifo", "auto", "fair"])
def test_a_runner_that_stops_and_starts_queues_no_job_again(order, monkeypatch, tmp_path):
    bench = SchedulerBench(tmp_path / "journal.db", queue=order)
    with closing(bench.journal):
        bench.beacon("box", 1)
        bench.submit(user="bob")
        job_ids = bench.sweep(30) + bench.sweep(2, host="box")
        additions = calls_of(monkeypatch, JobQueue, "add")

        bench.step(from_host("box", Beacon(inventory=inventory(1), away=("ann",))))
        bench.done(1)
        assert not bench.running()
        bench.step(from_host("box", Beacon(inventory=inventory(1))))
        assert bench.running() == job_ids[:1]
        assert not additions

        cancel_all(bench)
        assert not bench.core.state.queue.shapes


def test_a_runner_that_stops_merges_no_two_lanes(bench):
    bench.beacon("box", 1)
    bench.submit(user="bob")
    unconstrained = bench.core.state.job(bench.submit())
    with_a_snapshot = unconstrained._replace(
        id=99, spec=unconstrained.spec._replace(snapshot=bytes(32))
    )
    queue = bench.core.state.queue
    queue.add(with_a_snapshot)

    bench.step(from_host("box", Beacon(inventory=inventory(1), away=("ann",))))

    assert queue.shape_of(unconstrained) != queue.shape_of(with_a_snapshot)
    queue.remove(with_a_snapshot)
    bench.cancel(unconstrained.id)
    assert not queue.shapes
