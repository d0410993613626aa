"""Where a retry goes, and the hosts that a job excludes or cannot use."""

import pytest

from gpubus.messages.frames import Refused
from gpubus.messages.hosts import Health
from support.bench import from_host
from support.files_bench import WROTE_AND_FAILED, FilesBench
from support.health_bench import HealthBench, crash, success


def places_of(bench, job_id):
    return [(each.host, *each.gpus) for each in bench.attempts if each.job_id == job_id]


@pytest.mark.parametrize("after_s", [0.05, 3600])
def test_a_retry_prefers_another_host(after_s):
    bench = HealthBench(lambda attempt: crash(after_s), hosts="ab", gpus=2)
    job_id = bench.submit(retries=1)
    bench.run()
    assert places_of(bench, job_id) == [("a", 0), ("b", 0)]


def test_with_no_other_host_free_a_retry_starts_at_once_on_another_card():
    bench = HealthBench(lambda a: crash() if a.host == "a" else success(99), hosts="ab", gpus=2)
    bench.submit("bob", host="b", gpus=2)
    job_id = bench.submit(retries=1)
    bench.run(1)
    assert places_of(bench, job_id) == [("a", 0), ("a", 1)]


def test_the_last_retry_waits_for_a_host_on_which_its_like_run():
    bench = HealthBench(lambda a: crash() if a.host == "b" else success(300), hosts="ab")
    _, job_id = bench.sweep(2, retries=2)
    bench.run(100)
    assert "waiting for another host" in bench.show(job_id).reason
    bench.run()
    assert places_of(bench, job_id) == [("b", 0), ("b", 0), ("a", 0)] and not bench.failed()


@pytest.fixture
def files(tmp_path):
    bench = FilesBench(tmp_path / "journal.db")
    bench.add_host("a")
    bench.add_host("b")
    return bench


def test_a_snapshot_job_that_fails_at_once_goes_on_elsewhere_in_a_copy_of_its_folder(files):
    job_id = files.submit(retries=1)
    files.end(job_id, WROTE_AND_FAILED)
    files.run(3)
    assert files.hosts_of(job_id) == ["b"] and files.job(job_id).moved == (2,)


def test_a_snapshot_job_that_fails_after_long_work_stays_with_its_folder(files):
    job_id = files.submit(retries=1)
    files.end(job_id, WROTE_AND_FAILED._replace(run_s=3600.0))
    assert files.hosts_of(job_id) == ["a"]


@pytest.mark.parametrize("error", [None, "No space left on device"])
def test_a_retry_is_not_tied_to_a_host_that_is_set_aside(files, error):
    job_id = files.submit(retries=1)
    files.run(1)
    beacons = files._beacons

    def with_a_problem():
        for frame in beacons():
            health = Health(problem="its disk is full") if frame.src == "a" else None
            yield from_host(frame.src, frame.body._replace(health=health))

    files._beacons = with_a_problem
    files.hosts["a"].error = error
    files.run(1)
    files.end(job_id, WROTE_AND_FAILED)
    files.run(10)
    job = files.job(job_id)
    assert files.hosts_of(job_id) == ["b"]
    assert job.moved == (2,) if error is None else "could not leave a" in job.setback


def test_a_job_never_runs_on_a_host_that_it_excludes(bench):
    for name in ("box1", "box2"):
        bench.beacon(name, 1)
    first, second = (bench.submit(exclude=("box1",)) for _ in range(2))
    assert bench.show(first).leases[0].host == "box2"
    assert bench.show(second).reason == "waiting for 1 GPU: 0 of 1 free on box2"
    assert bench.show(bench.submit()).leases[0].host == "box1"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"exclude": ("bxo1",)}, "there is no host named bxo1. Did you mean box1?"),
        ({"exclude": ("box1", "box2")}, "it rules out box1, box2"),
        ({"exclude": ("box1",), "gang": "nodes", "nodes": 2}, "leaves too few hosts"),
        ({"exclude": ("box1",), "host": "box1"}, "--exclude rules it out"),
        ({"exclude": ("box1",), "gpus": 2}, "The largest has 1 GPU"),
        ({"exclude": tuple(map(str, range(257)))}, "256 hosts at most"),
    ],
)
def test_a_typo_or_too_many_exclusions_are_refused(bench, spec, message):
    for name in ("box1", "box2"):
        bench.beacon(name, 1)
    refusal = bench.answer(bench.request(**spec))
    assert isinstance(refusal, Refused) and message in refusal.message


def test_the_in_place_jobs_of_a_home_that_was_moved_give_the_true_reason(bench):
    bench.beacon("box", 1, machine="old")
    job_id = bench.submit(machine="old")
    waiting_id = bench.submit(machine="old")
    bench.cancel(job_id)
    bench.update(waiting_id, held=True)
    bench.done(job_id)
    bench.restart()
    bench.beacon("box", 1, machine="new")
    bench.update(waiting_id, held=False)
    reason = bench.show(waiting_id).reason
    assert "it runs in place, and no host is on that machine" in reason
    assert "submit it again" in reason


def test_an_in_place_job_says_why_the_new_heads_free_gpus_are_no_use_to_it(bench):
    bench.beacon("old", 1, machine="old")
    bench.submit(machine="old")
    waiting_id = bench.submit(machine="old")
    bench.restart()
    bench.now_s += 600
    bench.beacon("new", 1, machine="new")
    assert bench.show(waiting_id).reason == (
        "waiting for old, which is silent: it runs in place, and no host that is serving has its "
        "folder"
    )


def test_a_retry_takes_the_host_that_the_retry_before_it_is_kept_from():
    def fate(attempt):
        is_first = sum(each.job_id == attempt.job_id for each in bench.attempts) <= 1
        return crash() if attempt.user == "ann" and is_first else success(999)

    bench = HealthBench(fate, hosts="ab")
    bench.sweep(2, retries=2)
    bench.submit("bob", host="b", priority=1)
    bench.run(5)

    assert places_of(bench, 1) == [("a", 0)]
    assert places_of(bench, 2) == [("b", 0), ("a", 0)]
