import pytest

from gpubus.messages import asking, frames
from gpubus.messages.files import Prune
from gpubus.messages.hosts import HeldLease
from gpubus.messages.jobs import Selection
from gpubus.messages.outcomes import Outcome
from gpubus.messages.specs import unpack_env
from support.bench import FAILURE, STOPPED, bodies, from_user


@pytest.fixture
def box(bench):
    bench.beacon("box", 4)
    return bench


def test_a_job_starts_once_all_that_it_waits_for_have_succeeded(box):
    first, second = box.submit(), box.submit()
    last, other = box.submit(after=((first, second),)), box.submit()
    box.done(first)
    box.restart()
    box.beacon("box")
    assert box.running() == [second, other]
    assert box.show(last).reason == f"waiting for job {second} to end"
    box.done(second)
    assert last in box.running()


def test_a_failure_ends_a_long_chain_of_dependants_each_naming_its_own(box):
    slow, failing = box.submit(), box.submit()
    box.step(*(box.request(after=((n, n), (slow, slow))) for n in range(failing, 1500)))
    anyway = box.submit(after_any=((1500, 1500),))
    effects = box.done(failing, FAILURE)
    while effects.wake_at_s <= box.now_s:  # The chain is failed in slices.
        effects = box.step()
    assert box.running() == [slow, anyway]
    assert box.show(3).reason == "never started: job 2, which it waited for, failed"
    assert (box.show(1500).state, box.show(1500).attempts) == ("failed", 0)
    assert box.show(box.submit(after=((failing, failing),))).state == "failed"


def test_a_lost_job_is_not_retried_and_releases_no_dependant(new_bench):
    bench = new_bench(lost_after=5)
    bench.beacon("box", 1)
    lost = bench.submit(retries=3)
    dependant = bench.submit(after_any=((lost, lost),))
    bench.step(after_s=20), bench.step(after_s=20)
    assert bench.show(lost).state == "lost"
    assert bench.show(dependant).reason.endswith("job 1, which it waited for, was lost")


def test_no_job_waits_for_a_later_one_or_trusts_a_pruned_one(box):
    box.done(box.submit())
    assert "there is no job 2" in box.answer(box.request(after=((1, 2),))).message
    box.step(from_user(Prune(user="ann", history=True)))
    assert "has been pruned" in box.show(box.submit(after=((1, 1),))).reason


def test_retries_are_counted_and_a_dependant_waits_through_them(box):
    flaky = box.submit(retries=2)
    dependant = box.submit(after_any=((flaky, flaky),))
    box.done(flaky, FAILURE)
    box.restart()
    box.beacon("box")
    box.done(flaky, Outcome(cause="fault", detail="its host rebooted while it ran"))
    assert (box.running(), box.grants[-1].attempt) == ([flaky], 3)
    box.done(flaky, FAILURE)
    assert (box.show(flaky).state, box.running()) == ("failed", [dependant])


def test_a_cancelled_job_is_not_retried(box):
    for outcome in (STOPPED, FAILURE):
        box.cancel(job := box.submit(retries=5))
        box.done(job, outcome)
    assert box.running() == []


def test_a_sweep_runs_so_many_at_once_and_that_can_be_changed(box):
    jobs, other = box.sweep(6, max_parallel=2), box.submit()
    box.restart()
    box.beacon("box")
    assert box.running() == [*jobs[:2], other]
    assert box.show(jobs[2]).reason == "waiting for its turn: its sweep runs 2 jobs at once"
    box.update(jobs[5], max_parallel=1)
    box.done(jobs[0])
    assert box.running() == [jobs[1], other]
    box.update(jobs[1], max_parallel=0)
    assert box.running() == [*jobs[1:4], other]
    listed = box.answer(from_user(asking.ListJobs(selection=Selection(sweep=jobs[0])))).jobs
    assert [job.id for job in listed] == jobs


def test_an_array_job_is_told_its_index(box):
    box.submit(array_index=0, env=b"GPUBUS_ARRAY_INDEX=9")
    assert unpack_env(box.grants[0].env) == {b"GPUBUS_ARRAY_INDEX": b"0"}


def test_a_held_job_keeps_its_place_and_holds_up_nobody(box):
    blocker, held, later = (box.submit(gpus=4) for _ in range(3))
    assert box.update(blocker, held, held=True) == asking.Updated(queued=1, running=1)
    box.restart()
    box.beacon("box")
    box.done(blocker)
    last = box.submit(gpus=4)
    assert box.running() == [later]
    box.update(held, held=False)
    box.done(later)
    assert (box.running(), box.show(last).state) == ([held], "queued")


def test_an_update_is_the_owners_and_is_all_or_nothing(box):
    mine, theirs = box.submit(gpus=4), box.submit(user="bob")
    assert "belongs to bob" in box.update(mine, theirs, priority=3).message
    assert "in no sweep" in box.update(mine, priority=3, max_parallel=2).message
    assert "a priority is from" in box.update(mine, priority=10**9).message
    assert box.show(mine).spec.priority == 0


def test_a_new_time_limit_is_sent_until_the_host_has_it(box):
    job = box.submit(time_s=10)
    box.update(job, time_s=99)
    for limit_s, resends in ((10, 1), (99, 0)):
        held = HeldLease(number=1, job_id=job, user="ann", gpus=(0,), time_s=limit_s)
        grants = bodies(box.beacon("box", leases=(held,)), frames.LeaseGrant)
        assert [grant.spec.time_s for grant in grants] == [99] * resends


def with_siblings(bench, keys, argv=(b"next",)):
    request = bench.request(key="first", gpus=4)
    siblings = tuple(frames.Sibling(key=key, argv=argv, name="n") for key in keys)
    return request._replace(body=request.body._replace(siblings=siblings))


def test_siblings_are_accepted_together_and_once(box):
    request = with_siblings(box, "abc")
    assert (
        bodies(box.step(request, request), asking.Accepted)
        == [asking.Accepted(job_id=1, left_out=(), siblings=3)] * 2
    )
    box.restart()
    assert box.answer(request) == asking.Accepted(job_id=1, left_out=(), siblings=3)
    assert (box.submit(key="b"), box.show(4).spec.argv, box.submit()) == (3, (b"next",), 5)


@pytest.mark.parametrize(
    ("keys", "argv"),
    [("aa", (b"x",)), (["first"], (b"x",)), (["old"], (b"x",)), ("abcd", (b"x",)), ("a", (b"\0",))],
)
def test_siblings_that_may_be_refused_are_left_to_come_alone(new_bench, keys, argv):
    bench = new_bench(max_queued=4)
    bench.beacon("box", 4)
    bench.submit(key="old")
    assert bench.answer(with_siblings(bench, keys, argv)) == asking.Accepted(job_id=2)
    assert bench.core.state.last_job_id == 2
