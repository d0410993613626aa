"""Large cancels and updates go in slices, are finished whatever happens, and are done once."""

from contextlib import closing

import pytest

from gpubus.messages import asking
from gpubus.messages.asking import CancelJobs, Cancelled, UnderWay, Updated, UpdateJobs
from gpubus.messages.files import Prune, Pruned
from gpubus.messages.frames import Frame, Refused
from gpubus.messages.jobs import Selection
from gpubus.messages.joining import Revoke
from gpubus.messages.members import SCHEDULER, Member, Roster
from gpubus.model.errors import Unreachable
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore
from gpubus.services.host import records
from gpubus.services.scheduler.disk_full import FullDiskCore
from gpubus.services.scheduler.journal import sqlite
from gpubus.services.scheduler.journal.changes import JobChanged
from gpubus.services.scheduler.journal.sqlite import Journal
from gpubus.services.scheduler.lifecycle import command_queue, retention
from gpubus.services.scheduler.queue import backlog
from gpubus.services.scheduler.state import cluster
from support.bench import FAILURE, STOPPED, bodies, from_user
from support.rollback_bench import RESTORED, RollbackBench

SLICE = 3
ANNS = Selection(user="ann")
HOLD = UpdateJobs(selection=ANNS, held=True)
RELEASE = UpdateJobs(selection=ANNS, held=False)
CANCEL = CancelJobs(selection=ANNS)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    for module in (command_queue, backlog, cluster):
        monkeypatch.setattr(module, "SLICE_JOBS", SLICE)


@pytest.fixture
def bench(bench):
    bench.beacon("box", 1)
    return bench


def changed(effects):
    return {change.job.id for change in effects.persist if isinstance(change, JobChanged)}


def finish(bench):
    """Step for as long as the core asks to go on at once, and return all the effects."""
    effects = last = bench.step()
    while last.wake_at_s <= bench.now_s:
        last = bench.step()
        effects += last
    return effects


def held(bench):
    return [job.id for job in bench.core.state.jobs.values() if job.held]


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        (HOLD, Updated(queued=11, running=1)),
        (UpdateJobs(selection=ANNS, priority=5, time_s=60), Updated(queued=11, running=1)),
        (CANCEL, Cancelled(total=12, stopping=(1,))),
    ],
)
def test_others_are_served_between_slices_and_the_answer_follows_the_last(bench, command, answer):
    bench.sweep(12)
    steps = [bench.step(from_user(command))]
    steps += [bench.step(bench.request("bob")) for _ in range(3)]

    assert all(len(changed(effects)) <= SLICE for effects in steps)
    assert all(bodies(effects, asking.Accepted) for effects in steps[1:])
    assert [bodies(effects, type(answer)) for effects in steps] == [[], [], [], [answer]]
    assert not changed(finish(bench))


@pytest.mark.parametrize("restarts", [False, True])
def test_a_resend_changes_nothing_during_a_command_or_after_it(bench, restarts):
    bench.sweep(10)
    cancel = from_user(CANCEL)
    bench.step(cancel, cancel)
    if restarts:
        bench.restart()
    newer = bench.submit()
    assert not bodies(bench.step(cancel), UnderWay | Cancelled)  # As a client of 0.3 expects.
    (answer,) = bodies(finish(bench), Cancelled)
    if restarts:
        bench.restart()

    assert bench.answer(cancel) == answer == Cancelled(total=10, stopping=(1,))
    assert bench.show(newer).state == "queued"


def test_a_late_resend_of_a_small_hold_does_not_undo_a_release(bench):
    bench.sweep(2)
    hold = from_user(HOLD)
    answer = bench.answer(hold)
    bench.answer(from_user(RELEASE))
    bench.restart()
    assert bench.answer(hold) == answer and held(bench) == []


def test_a_refused_command_changes_nothing_and_its_resend_is_refused_too(bench):
    bench.submit(user="bob")
    bobs = bench.submit(user="bob")
    bench.sweep(10)
    cancel = from_user(CancelJobs(selection=Selection(ranges=((bobs, 12),))))
    refusal = bench.answer(cancel)
    bench.cancel(bobs, user="bob")
    assert "Nothing was cancelled" in refusal.message and bench.answer(cancel) == refusal
    assert len(bench.core.state.backlog) == 10


def test_only_the_latest_commands_are_kept(bench, monkeypatch):
    for module in (command_queue, sqlite):
        monkeypatch.setattr(module, "KEPT_COMMANDS", 2)
    bench.sweep(30)
    bench.step(from_user(HOLD))
    for _ in range(4):
        bench.answer(from_user(CancelJobs(selection=Selection(user="bob")), "bob"))
    assert [command.number for command in bench.journal.recover().commands] == [1, 4, 5]


def test_a_job_that_starts_or_ends_before_its_slice_is_taken_as_it_is(bench):
    bench.sweep(12)
    bench.step(from_user(HOLD))
    bench.done(1)
    assert bodies(finish(bench), Updated) == [Updated(queued=10, running=1)]
    assert (bench.running(), held(bench)) == ([2], list(range(3, 13)))


def test_a_job_that_starts_on_a_host_too_old_for_the_change_is_named(bench):
    bench.submit(user="bob")
    bench.sweep(12)
    bench.step(from_user(UpdateJobs(selection=ANNS, time_s=60)))
    bench.beacon("old", 12, level=0)
    (refusal,) = bodies(finish(bench), Refused)
    assert "runs on old" in refusal.message and "The other jobs were changed" in refusal.message
    assert [bench.show(job_id).spec.time_s for job_id in (2, 13)] == [60, None]


def test_commands_on_the_same_jobs_take_effect_in_their_order(bench):
    bench.sweep(12)
    second = Selection(ranges=((2, 2),))
    bench.step(from_user(HOLD), from_user(RELEASE._replace(selection=second)))
    assert bodies(bench.cancel(3), Cancelled)  # A small cancel never waits.
    assert len(bodies(finish(bench), Updated)) == 2
    assert held(bench) == list(range(4, 13))


@pytest.mark.parametrize(
    ("first", "second"), [(HOLD, RELEASE), (None, HOLD._replace(held=None, priority=-1))]
)
def test_jobs_start_in_their_order_while_a_command_goes_on(bench, first, second):
    bench.sweep(12)
    if first:
        bench.step(from_user(first))
        finish(bench)
    bench.step(from_user(second), bench.done_frame(1))
    assert bench.running() == [2]


def test_a_new_limit_reaches_the_whole_sweep_across_a_restart(bench):
    bench.sweep(12, max_parallel=1)
    bench.step(from_user(UpdateJobs(selection=Selection(ranges=((1, 1),)), max_parallel=8)))
    bench.restart()
    assert bodies(finish(bench), Updated) == [Updated(queued=0, running=1)]
    assert {job.spec.max_parallel for job in bench.core.state.jobs.values()} == {8}
    assert len(bench.core.state.queue) == 7


@pytest.mark.parametrize("waits", ["after", "after_any"])
def test_a_cancel_neither_fails_nor_starts_the_dependants_that_it_selects(bench, waits):
    bench.submit(user="bob")
    first = bench.submit()
    for job_id in range(first, first + 10):
        bench.submit(gpus=0, **{waits: ((job_id, job_id),)})
    bench.step(from_user(CANCEL))
    assert bodies(finish(bench), Cancelled) == [Cancelled(total=11, stopping=())]
    assert {job.state for job in bench.journal.finished(ANNS, 0)} == {"cancelled"}


def test_a_cancel_takes_the_children_that_its_jobs_submit_meanwhile(bench):
    bench.sweep(12)
    bench.step(from_user(CANCEL))
    request = bench.request()
    child = bench.answer(request._replace(body=request.body._replace(parent=1))).job_id
    finish(bench)
    assert bench.show(child).state == "cancelled"


def test_a_cancel_takes_the_child_of_a_job_that_has_stopped_before_the_last_slice(bench):
    bench.sweep(9, host="absent", wait_for_host=True)
    parent = bench.submit()
    bench.sweep(SLICE)
    bench.step(from_user(CancelJobs(selection=ANNS._replace(unfinished=True))))
    request = bench.request(host="absent", wait_for_host=True)
    child = bench.answer(request._replace(body=request.body._replace(parent=parent))).job_id
    bench.done(parent, STOPPED)
    finish(bench)
    assert bench.show(child).state == "cancelled"


def test_a_cancel_spares_the_notice_of_a_child_that_it_has_stopped(bench):
    bench.beacon("other", 1, cpu_jobs=1)
    parent = bench.submit()
    bench.sweep(9, host="absent", wait_for_host=True)
    request = bench.request(notify=True)
    child = bench.answer(request._replace(body=request.body._replace(parent=parent))).job_id
    bench.step(from_user(CANCEL))
    bench.done(child, STOPPED)
    finish(bench)
    notice = bench.show(child + 1)
    assert (notice.spec.name, notice.cancelled_by) == (f"notify-{child}", None)


def test_a_job_that_comes_after_a_restart_amid_the_failures_does_not_start_either(bench):
    bench.submit()
    bench.sweep(10, after=((1, 1),))
    bench.done(1, FAILURE)
    bench.restart()
    bench.beacon("box")
    late = bench.submit(after=((1, 1),))
    finish(bench)
    assert bench.show(late).state == "failed"


@pytest.mark.parametrize("restarts", [False, True])
def test_a_failure_fails_many_dependants_in_slices_and_none_of_them_starts(bench, restarts):
    bench.submit()
    dependants = bench.sweep(10, after=((1, 1),))
    last = bench.submit(after=((2, 2),))
    assert len(changed(bench.done(1, FAILURE))) == 1 + SLICE
    if restarts:
        bench.restart()
        bench.beacon("box")
    bench.update(2, priority=9)
    finish(bench)
    assert {bench.show(job_id).state for job_id in (*dependants, last)} == {"failed"}
    assert len(bench.grants) == 1 and not list(bench.journal.recover().dooms)


def test_a_success_lets_many_dependants_into_the_queue_in_slices(bench):
    bench.submit()
    bench.sweep(10, after=((1, 1),))
    bench.done(1)
    assert (bench.running(), len(bench.core.state.queue)) == ([2], SLICE - 1)
    assert "entering the queue" in bench.show(11).reason
    finish(bench)
    assert len(bench.core.state.queue) == 9


def test_a_revoked_users_jobs_are_cancelled_in_slices_and_none_starts_meanwhile(bench):
    roles = {"box": "host", "ann": "user", "bob": "user"}
    members = [Member(name=n, role=r, vlans=(10,), key=n, joined=True) for n, r in roles.items()]
    bench.journal.commit([Roster(version=1, members=tuple(members))])
    bench.restart()
    bench.beacon("box")
    bench.sweep(12)
    bobs = bench.submit(user="bob")

    effects = bench.step(from_user(Revoke(name="ann"), "root", "admin"))
    assert changed(effects) == {1, 10, 11, 12}
    bench.done(1, STOPPED)
    assert bench.running() == []
    finish(bench)
    assert list(bench.core.state.jobs) == bench.running() == [bobs]


def test_a_prune_goes_in_slices_and_its_resend_is_not_another(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(retention, "SLICE_IDS", SLICE)
    bench.submit(user="bob")
    bench.sweep(10, env=b"SECRET=1")
    bench.step(from_user(CANCEL))
    finish(bench)
    bench.step(*(bench.request("bob") for _ in range(SLICE)))  # The last slice erases no job.
    prune = from_user(Prune(user="ann", older_than_s=0, history=True))

    bench.step(prune, prune)
    assert len(list(bench.journal.finished(ANNS, 0))) == 9
    assert bodies(finish(bench), Pruned) == [Pruned(jobs=10)]
    assert not list(bench.journal.finished(ANNS, 0))
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("journal.db*"))


def test_a_prune_that_a_restart_cuts_short_erases_the_rest_when_resent(
    bench, monkeypatch, tmp_path
):
    monkeypatch.setattr(retention, "SLICE_IDS", SLICE)
    bench.cancel(bench.submit(env=b"SECRET=1", wait_for_host=True, host="absent"))
    bench.sweep(10, "bob")
    prune = from_user(Prune(user="ann", older_than_s=0, history=True))
    bench.step(prune)
    bench.restart()
    bench.step(prune)
    assert bodies(finish(bench), Pruned)
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("journal.db*"))


def test_a_full_disk_says_how_far_a_command_came(bench):
    bench.sweep(10)
    hold = from_user(HOLD)
    bench.step(hold)
    bench.restart()
    effects = FullDiskCore(bench.core, "no room.").step([hold, from_user(HOLD)], bench.now_s)
    resend, new = (refusal.message for refusal in bodies(effects, Refused))
    assert "had reached 3 jobs" in resend and "nothing was done" in new


def test_a_release_from_before_a_rollback_is_not_finished(tmp_path):
    bench = RollbackBench()
    with closing(Journal(tmp_path / "journal.db")) as bench.journal:
        bench.restart()
        for _ in range(12):
            bench.submit(wait_for_host=True)
        bench.ask(HOLD)
        bench.run(3)
        ref = bench.ask(RELEASE)
        bench.restart(RESTORED)
        bench.run(3)
        assert "give the command again" in bench.answer_to(ref).message
        assert bench.states(12) == ["held"]


class SlowBench(RollbackBench):
    """A cluster whose scheduler takes a second to change each job."""

    def __init__(self):
        self.term_ends_s = None
        self.was_fenced = False
        super().__init__()

    def _step_scheduler(self, events):
        commit = self.journal.commit
        self.journal.commit = self._commit_slowly
        super()._step_scheduler(events)
        self.journal.commit = commit

    def _commit_slowly(self, changes):
        type(self.journal).commit(self.journal, changes)
        self.now_s += sum(isinstance(change, JobChanged) for change in changes)
        if self.term_ends_s and self.now_s > self.term_ends_s:
            self.was_fenced = True

    def _act(self, host, action):
        if isinstance(action, records.RenewTerm):
            self.term_ends_s = action.until_s
        return super()._act(host, action)

    def carry_out(self, client, operation):
        """Run a client's operation to its end, and return its result."""
        heard = len(self.sent)
        try:
            while True:
                is_ready = next(operation)
                while not is_ready():
                    mail = [send for send in self.sent[heard:] if send.dst == "ann/2"]
                    heard = len(self.sent)
                    sends = client.step(list(map(_to_the_client, mail)), self.now_s).send
                    frames = [from_user(s.body)._replace(src="ann/2", ref=s.ref) for s in sends]
                    self.now_s += 0.1
                    for name in self.hosts:
                        self.post(name)
                    self.post(SCHEDULER, *frames)
        except StopIteration as end:
            return end.value


def _to_the_client(send):
    return Frame(
        src=SCHEDULER, role="scheduler", dst=send.dst, body=send.body, path=(10,), ref=send.ref
    )


@pytest.fixture
def slow():
    bench = SlowBench()
    bench.add_host("box")
    bench.submit("bob", failover=True)
    bench.run(1)
    bench.post(SCHEDULER, *(from_user(bench.request()) for _ in range(150)))
    return bench


@pytest.mark.parametrize(("slice_jobs", "is_fenced"), [(SLICE, False), (150, True)])
def test_a_job_with_failover_outlives_a_long_update_thanks_to_slices(
    slow, monkeypatch, slice_jobs, is_fenced
):
    monkeypatch.setattr(command_queue, "SLICE_JOBS", slice_jobs)
    client = ClientCore("nonce", patience_s=30)
    began_s = slow.now_s
    update = operations.update(client, UpdateJobs(selection=ANNS, priority=5))

    assert slow.carry_out(client, update) == Updated(queued=150, running=0)
    assert slow.now_s - began_s > 4 * client.patience_s
    assert slow.term_ends_s and slow.was_fenced == is_fenced


def test_a_client_gives_up_once_the_scheduler_stops_telling_of_progress():
    client = ClientCore("nonce", patience_s=30)
    cancel = operations.cancel(client, ANNS)
    is_over = next(cancel)
    (request,) = client.step([], 0).send
    client.step([_to_the_client(request._replace(body=UnderWay(ref=request.ref), ref=0))], 20)
    client.step([], 49)
    assert not is_over()
    client.step([], 50)
    with pytest.raises(Unreachable):
        next(cancel)
