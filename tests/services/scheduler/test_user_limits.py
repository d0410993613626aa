"""One user's sweep leaves room for the others, with limits set and with none."""

import pytest

from gpubus.home.settings import UserSettings
from gpubus.messages import asking, frames
from gpubus.messages.job_keys import JobAddress
from gpubus.messages.jobs import Selection
from gpubus.messages.members import Member, Roster
from gpubus.model.choices import QUEUE_ORDERS
from support.bench import FAILURE, bodies, from_user


def with_users(bench, *names, cpu_jobs=4):
    members = [Member(name=name, role="user", vlans=(10,)) for name in names]
    members.append(Member(name="box", role="host", vlans=(10,)))
    bench.journal.commit([Roster(members=tuple(members))])
    bench.restart()
    bench.beacon("box", 1, cpu_jobs=cpu_jobs)
    return bench


def refusal(bench, user="ann", **spec):
    return bench.answer(bench.request(user, **spec)).message


def test_one_user_may_fill_the_queue_and_others_may_still_submit(new_bench):
    bench = new_bench(max_queued=20)
    assert len(bench.sweep(30, wait_for_host=True)) == 20
    assert "its limit is 20 waiting jobs, and ann has 20" in refusal(bench, wait_for_host=True)
    bench.restart()
    assert len(bench.sweep(30, "bob", wait_for_host=True)) == 2
    accepted = [len(bench.sweep(3, f"user{n}", wait_for_host=True)) for n in range(10)]
    assert accepted == [2] * 9 + [0]


def test_a_users_own_limit_on_waiting_jobs_goes_before_everyones(new_bench):
    bench = new_bench(max_queued_per_user=2, user=(UserSettings(name="bob", max_queued=3),))
    assert len(bench.sweep(5, wait_for_host=True)) == 2
    assert len(bench.sweep(5, "bob", wait_for_host=True)) == 3
    assert refusal(bench) == (
        "ann may have 2 jobs waiting at most, and has 2.\n"
        "Wait, cancel some, or have the admin raise max_queued_per_user in gpubus.toml."
    )
    assert "raise bob's max_queued" in refusal(bench, "bob")
    bench.cancel(1)
    assert bench.submit(wait_for_host=True) == 6


def test_a_batch_of_siblings_does_not_pass_the_limit(new_bench):
    bench = new_bench(max_queued_per_user=3)
    request = bench.request(wait_for_host=True)
    siblings = tuple(frames.Sibling(key=key, argv=(b"x",), name="x") for key in "abc")
    answer = bench.answer(request._replace(body=request.body._replace(siblings=siblings)))
    assert answer == asking.Accepted(job_id=1)


def test_a_retry_and_a_notice_are_not_lost_to_the_limits(new_bench):
    bench = with_users(new_bench(max_queued_per_user=1, max_cpu_jobs_per_user=0), "ann", "bob")
    job = bench.submit(retries=1, notify=True)
    waiting = bench.submit()
    bench.update(waiting, held=True)
    bench.done(job, FAILURE)
    bench.step(after_s=5.0)
    bench.done(job)
    bench.step()
    assert bench.show(job).attempts == 2
    assert [bench.show(n).spec.name for n in bench.running()] == [f"notify-{job}"]


def test_a_priority_above_the_limit_is_refused_at_submit(new_bench):
    bench = new_bench(max_priority_per_user=0, user=(UserSettings(name="bob", max_priority=5),))
    assert refusal(bench, priority=1) == (
        "ann may give a priority of 0 at most, and not 1.\n"
        "Give a lower one, or have the admin raise max_priority_per_user in gpubus.toml."
    )
    assert bench.submit(priority=-1, wait_for_host=True) == 1
    assert bench.submit(user="bob", priority=5, wait_for_host=True) == 2


@pytest.mark.parametrize("queue", QUEUE_ORDERS)
def test_a_sweep_leaves_the_last_slot_to_other_users_and_to_notices(new_bench, queue):
    bench = with_users(new_bench(queue=queue), "ann", "bob")
    sweep = bench.sweep(10, gpus=0)
    assert bench.running() == sweep[:3]
    assert "keeps the last slot for other users" in bench.show(sweep[5]).reason
    bench.restart()
    bench.beacon("box")
    other = bench.submit(user="bob", gpus=0)
    assert bench.running() == [*sweep[:3], other]
    bench.done(other)
    bench.done(bench.submit(user="bob", notify=True))
    bench.step()
    assert bench.show(bench.running()[-1]).spec.name.startswith("notify")
    bench.done(bench.running()[-1])
    bench.done(sweep[0])
    assert bench.running() == sweep[1:4]


@pytest.mark.parametrize(("users", "cpu_jobs"), [(["ann"], 4), (["ann", "bob"], 1)])
def test_no_slot_is_kept_for_nobody_or_on_a_host_that_has_one(new_bench, users, cpu_jobs):
    bench = with_users(new_bench(), *users, cpu_jobs=cpu_jobs)
    sweep = bench.sweep(10, gpus=0)
    assert bench.running() == sweep[:cpu_jobs]


@pytest.mark.parametrize("queue", QUEUE_ORDERS)
def test_the_kept_slot_does_not_leave_a_parent_waiting_for_its_children(new_bench, queue):
    def submit_a_child():
        request = bench.request(gpus=0)
        return bench.answer(request._replace(body=request.body._replace(parent=parent))).job_id

    bench = with_users(new_bench(queue=queue), "ann", "bob", cpu_jobs=2)
    parent = bench.submit(gpus=0)
    first, second = submit_a_child(), submit_a_child()
    assert bench.running() == [parent, first]
    bench.done(first)
    assert bench.running() == [parent, second]

    bench.beacon("box", 1, cpu_jobs=3)
    submit_a_child()
    assert bench.running() == [parent, second]  # One running child is enough to make progress.


def test_the_kept_slot_does_not_make_a_job_wait_for_one_that_it_could_preempt(new_bench):
    bench = with_users(new_bench(), "ann", "bob")
    bench.sweep(3, gpus=0, preemptible=True, priority=-1)
    assert bench.submit(gpus=0) in bench.running()


@pytest.mark.parametrize("queue", QUEUE_ORDERS)
def test_a_user_at_their_limit_on_slots_holds_up_nobody(new_bench, queue):
    bench = with_users(new_bench(queue=queue, max_cpu_jobs_per_user=2), "ann", "bob", cpu_jobs=9)
    sweep = bench.sweep(5, gpus=0)
    others = [bench.submit(user="bob", gpus=0), bench.submit(gpus=1)]
    assert bench.running() == [*sweep[:2], *others]
    assert bench.show(sweep[2]).reason == (
        "waiting within its owner's limit of 2 jobs without a GPU; "
        "the admin can raise max_cpu_jobs_per_user"
    )
    bench.done(sweep[0])
    assert bench.running() == [*sweep[1:3], *others]
    assert "this one counts as 3" in refusal(bench, gpus=0, nodes=3, gang="ranks")


def test_only_the_admin_may_update_a_job_to_a_priority_above_the_limit(new_bench):
    bench = new_bench(max_priority_per_user=2)
    job = bench.submit(wait_for_host=True)
    assert "priority of 2 at most, and not 3" in bench.update(job, priority=3).message
    assert bench.update(job, priority=2).queued == 1
    boost = asking.UpdateJobs(selection=Selection(user="ann"), priority=9)
    assert not bodies(bench.step(from_user(boost, "root", "admin")), frames.Refused)
    assert bench.update(job, held=True).queued == 1
    assert bench.show(job).spec.priority == 9


def test_a_child_job_is_held_to_its_owners_limits(new_bench):
    bench = with_users(new_bench(max_queued_per_user=1, max_priority_per_user=0), "ann")
    parent = bench.submit(machine="machine")
    key = JobAddress("ann", "box", bench.core.state.jobs[parent].leases[0].number, "port")

    def child(**spec):
        request = bench.request(machine="machine", **spec)
        return bench.answer(request._replace(src=key.as_text(), role="job"))

    assert "priority of 0 at most" in child(priority=1).message
    assert child().job_id == 2
    assert "1 job waiting at most" in child().message
