"""The short cuts for large sweeps give what the long way round does."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubus.messages import asking
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.records import unpack
from gpubus.messages.specs import JobSpec
from gpubus.services.client import reruns, sweep_listing
from gpubus.services.scheduler.journal.records import pack_jobs, unpack_jobs
from gpubus.services.scheduler.queries import pages
from support.bench import FAILURE, SUCCESS, SchedulerBench, from_user

some = st.sampled_from
SPECS = st.builds(
    lambda argv, **rest: JobSpec(argv=argv, **rest),
    some([(b"a",), (b"b", b"\xff")]),
    name=some(["", "x"]),
    array_index=some([None, 0, 7]),
    max_parallel=some([0, 0, 0, 2]),
    gpus=some([1, 1, 1, 2]),
)
JOBS = st.builds(
    lambda **fields: Job(**fields),
    id=st.integers(1, 99),
    user=some(["ann"] * 5 + ["bob"]),
    spec=SPECS,
    submitted_at=some([1.0] * 5 + [2.0]),
)


@given(st.lists(JOBS, max_size=12))
def test_each_stored_record_is_whole_whatever_its_neighbours(jobs):
    records = list(pack_jobs(jobs))
    assert [unpack(Job, record) for record in records] == list(unpack_jobs(records)) == jobs


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """A sweep of 40 that is half done, with failures, reruns and holds; and one other job."""
    bench = SchedulerBench(tmp_path / "journal.db")
    bench.beacon("box", 2)
    bench.sweep(40, time_s=60)
    bench.submit()
    for job_id in range(1, 21):
        bench.done(job_id, SUCCESS if job_id % 3 else FAILURE)
    for job_id in (3, 6):
        request = bench.request()
        bench.step(request._replace(body=request.body._replace(env_of=job_id)))
    bench.update(30, 31, 35, held=True)
    bench.cancel(33)

    def call(core, to, query, kind):
        yield
        effects = bench.step(from_user(query))
        while not (answers := [send.body for send in effects.send if send.ref]):
            effects = bench.step()
        return answers[0]

    monkeypatch.setattr(sweep_listing, "call", call)
    return bench


def result_of(operation):
    with pytest.raises(StopIteration) as end:
        while True:
            next(operation)
    return end.value.value


@pytest.mark.parametrize("unfinished", [False, True])
@pytest.mark.parametrize("page_jobs", [3, 1000])
@pytest.mark.parametrize("limit", ["PAGE_JOBS", "PAGE_FOLDED_JOBS"])
def test_a_folded_sweep_counts_as_its_jobs_do(bench, monkeypatch, unfinished, page_jobs, limit):
    every = bench.answer(from_user(asking.ListJobs(selection=Selection(sweep=1)))).jobs
    monkeypatch.setattr(pages, limit, page_jobs)

    sweep, other = result_of(sweep_listing.list_groups(None, Selection(unfinished=unfinished)))

    counted = Counter()
    for job, count in sweep.standing():
        counted[job.state, job.held] += count
    assert counted == Counter((job.state, job.held) for job in reruns.newest(every))
    assert (sweep.ids, other.is_one_job()) == (((1, 40), (42, 43)), True)
    assert any(fold.job.expected_start_at for fold in sweep.folds)
    assert other.first.expected_start_at
    assert len(sweep.folds) <= (9 if page_jobs == 1000 else 40)
