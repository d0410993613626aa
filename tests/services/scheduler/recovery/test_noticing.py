"""How a scheduler finds out that its journal is an older copy, and where its ids go on."""

import pytest

from gpubus.messages import asking, frames
from gpubus.messages.joining import Revoke, RosterHeld
from gpubus.messages.members import SCHEDULER, BusAddress, Member, Roster
from gpubus.messages.recovery import AskHistory, KeepMark
from gpubus.services.host.records import KeptForHead
from support.bench import SUCCESS, from_host
from support.rollback_bench import SILENT_AFTER_S, RollbackBench, only


def member(name, role, joined=True):
    return Member(name=name, role=role, vlans=(10,), key=name.ljust(40, "k"), joined=joined)


ROSTER = Roster(
    version=1,
    members=(
        member(SCHEDULER, "scheduler", joined=False),
        member("box", "host"),
        member("ann", "user"),
        member("bob", "user"),
    ),
)


def sent(head, kind):
    return [send.body for send in head.sent if isinstance(send.body, kind)]


def test_an_ordinary_restart_waits_for_nobody(head):
    head.add_host("away").is_cut_off = True
    head.restart()
    assert head.states(head.submit(host="box")) == ["running"]
    assert head.report() is None and not sent(head, AskHistory)


def test_the_witness_shows_a_rollback_and_vouches_for_the_last_id(head):
    backup = head.journal.copy()
    running, queued = head.submit(), head.submit()
    head.roll_back(backup, notice=None)
    assert (head.report().rollback.cause, head.report().lost) == ("copied back", 1)
    assert head.states(running) == ["running"]
    assert "lost when the head was rolled back" in head.show(queued).message
    assert "Submit it again" in head.answer(asking.WatchJobs(job_ids=(queued,))).message
    assert head.submit() == queued + 1


def test_a_mark_shows_a_rollback_in_which_nothing_was_granted(head):
    head.submit()
    backup = head.journal.copy()
    head.submit()
    head.run(2)
    head.roll_back(backup, notice=None, keeps_witness=False)
    assert head.report().skipped == ((2, 999_999),)
    assert head.submit() == 1_000_000


def test_a_second_rollback_to_the_same_copy_skips_the_ids_of_the_first_recovery(head):
    backup = head.journal.copy()
    head.roll_back(backup, keeps_witness=False)
    head.drops = lambda send: isinstance(send.body, KeepMark)
    assert head.submit(host="future", wait_for_host=True) == 1_000_000
    head.roll_back(backup, keeps_witness=False)
    assert head.submit() == 2_000_000
    assert head.report().lost == 0


def test_a_recovery_is_not_taken_for_another_rollback_after_a_reboot(head):
    backup = head.journal.copy()
    head.submit()
    head.run(2)
    head.drops = lambda send: isinstance(send.body, KeepMark)
    head.roll_back(backup)
    report = head.report()
    head.boot = "the next"
    head.restart()
    assert head.report() == report


def test_a_mark_that_a_host_made_up_shows_nothing(head):
    head.run(2)
    box = head.hosts["box"]
    forged = box.ledger.sealed("mark")._replace(version=10**9)
    box.ledger.commit([KeptForHead(kind="mark", sealed=forged)])
    box.start_with(box.ledger)
    head.restart()
    assert head.report() is None


def test_lease_numbers_show_a_rollback_to_a_host_of_release_0_3():
    head = RollbackBench()
    head.add_host("old", is_old=True)
    head.end(head.submit())
    backup = head.journal.copy()
    running = head.submit()
    head.roll_back(backup, notice=None, keeps_witness=False)
    assert head.report().adopted == 1 and not sent(head, KeepMark)
    head.end(running)
    assert (head.states(running), head.stops) == (["succeeded"], [])


@pytest.mark.parametrize("restarts", [False, True])
def test_an_end_that_only_the_lost_history_heard_is_noticed_in_time(restarts):
    head = RollbackBench()
    head.add_host("old", is_old=True)
    job_id = head.submit()
    backup = head.journal.copy()
    head.end(job_id)
    head.roll_back(backup, notice=None, keeps_witness=False)
    if restarts:  # The witness now vouches for the copy.
        head.run(5)
        head.restart()
    head.run(40)
    assert head.states(job_id) == ["lost"]


def test_an_end_that_comes_in_one_batch_with_many_beacons_shows_no_rollback(head):
    job_id = head.submit()
    box = head.hosts["box"]
    box.is_cut_off = True
    head.end(job_id)
    head.restart()
    backlog = [send for second in range(40) for send in box.core.step((), head.now_s + second).send]
    head.post(SCHEDULER, *(from_host("box", send.body) for send in backlog))
    assert (head.states(job_id), head.report()) == (["succeeded"], None)


def test_a_grant_that_is_long_delayed_and_then_overtaken_shows_no_rollback():
    head = RollbackBench()
    head.add_host("box", gpus=2)
    head.drops = lambda send: isinstance(send.body, frames.LeaseGrant) and send.body.job_id == 1
    delayed = head.submit()
    head.restart()
    head.run(40)
    head.submit()
    head.run(2)
    head.drops = lambda send: False
    head.run(2)
    assert delayed in head.starts and head.report() is None


def test_a_start_with_no_witness_defers_jobs_until_each_host_has_been_heard(head):
    away = head.add_host("away")
    away.is_cut_off = True
    head.boot = "the next"
    head.restart()
    head.run(1)
    head.restart()  # It must not trust the journal now, either.
    ref = head.ask(head.request())
    assert head.answer_to(ref) is None
    away.is_cut_off = False
    head.run(1.5)
    assert (head.answer_to(ref).job_id, head.starts, head.report()) == (1, [1], None)


def test_a_start_with_no_witness_gives_up_on_a_silent_host(head):
    running, queued = head.submit(), head.submit(host="box")
    head.add_host("away").is_cut_off = True
    head.boot = "the next"
    head.restart()
    head.end(running)
    assert "waits a moment to hear from its hosts" in head.show(queued).reason
    head.run(SILENT_AFTER_S + 1)
    assert head.states(running, queued) == ["succeeded", "running"]


def test_a_host_is_told_nothing_before_its_first_beacon_has_been_judged(head):
    head.submit()
    head.roll_back(head.journal.copy(), notice=None, keeps_witness=False, run=False)
    head.sent.clear()
    done = frames.JobDone(job_id=2, user="ann", number=2, outcome=SUCCESS)
    head.post(SCHEDULER, from_host("box", done))
    head.ask(asking.CancelJobs(selection=only(1)))
    assert head.sent == []


@pytest.mark.parametrize("keeper", ["witness", "host"])
def test_a_revocation_outlasts_a_rollback_and_cancels_the_users_jobs(head, keeper):
    head.journal.commit([ROSTER])
    head.restart()
    running, queued = head.submit(), head.submit(user="bob")
    backup = head.journal.copy()
    head.ask(Revoke(name="bob"), role="admin")
    head.run(3)
    head.roll_back(backup, notice=None, keeps_witness=keeper == "witness")
    assert not head.core.state.roster.named("bob")
    assert head.states(running, queued) == ["running", "cancelled"]


def test_a_buss_newer_roster_shows_a_rollback_and_names_a_host_that_joined_later(head):
    bus = BusAddress(vlan=10, endpoint="", publish_endpoint="", key="")
    head.journal.commit([ROSTER._replace(buses=(bus,))])
    head.restart()
    head.submit()
    queued = head.submit()
    newer = ROSTER._replace(version=5, members=(*ROSTER.members, member("late", "host")))
    held = from_host("bus10", RosterHeld(version=5, roster=newer))._replace(role="bus")
    head.post(SCHEDULER, held)
    head.run(SILENT_AFTER_S + 1)
    assert head.report().unreached == ("late",)
    assert "may have run on late" in head.show(queued).reason
