"""A second rollback, which comes before the first has been fully made good."""

from gpubus.messages.joining import Revoke
from gpubus.messages.members import SCHEDULER, Member, Roster
from gpubus.messages.recovery import AskHistory
from support.rollback_bench import SILENT_AFTER_S, RollbackBench


def roll_back_without(head, backup, host, **options):
    host.is_cut_off = True
    head.roll_back(backup, **options)
    head.run(SILENT_AFTER_S + 1)


def test_a_restore_in_a_later_epoch_skips_the_ids_of_an_earlier_one_that_no_host_tells_of(head):
    backup = head.journal.copy()
    ids = []
    for head.epoch in (1, 2):
        roll_back_without(head, backup, head.hosts["box"], keeps_witness=False)
        ids.append(head.submit())
    assert ids == [1_000_000, 2_000_000]


def test_a_host_that_the_copy_has_as_unreached_can_show_that_it_is_a_copy(head):
    box = head.hosts["box"]
    roll_back_without(head, head.journal.copy(), box)
    backup = head.journal.copy()
    box.is_cut_off = False
    head.run(2)
    lost = head.submit(host="future", wait_for_host=True)
    head.run(2)
    head.roll_back(backup, notice=None, keeps_witness=False)
    head.run(2)
    assert head.report().rollback.cause == "copied back"
    assert head.submit() > lost


def test_a_copy_that_was_made_while_the_head_asked_does_not_vouch_for_the_last_id(head):
    head.drops = lambda send: isinstance(send.body, AskHistory)
    head.roll_back(head.journal.copy())
    backup = head.journal.copy()
    head.hosts["box"].is_cut_off = True
    head.run(SILENT_AFTER_S + 1)
    lost = head.submit()
    roll_back_without(head, backup, head.hosts["box"], notice=None, keeps_witness=False)
    assert head.submit() > lost


def test_a_revocation_that_only_an_unreached_host_knows_of_outlasts_two_rollbacks():
    roles = {SCHEDULER: "scheduler", "box": "host", "bob": "user", "eve": "user"}
    members = tuple(
        Member(name=name, role=role, vlans=(10,), key=name, joined=name != SCHEDULER)
        for name, role in roles.items()
    )
    head = RollbackBench()
    head.journal.commit([Roster(version=1, members=members)])
    head.restart()
    box = head.add_host("box")
    backup = head.journal.copy()
    head.ask(Revoke(name="eve"), role="admin")
    head.run(2)
    roll_back_without(head, backup, box, keeps_witness=False)
    head.ask(Revoke(name="bob"), role="admin")  # This roster has the lost one's version.
    roll_back_without(head, head.journal.copy(), box)
    box.is_cut_off = False
    head.run(2)
    assert [member.name for member in head.core.state.roster.members] == [SCHEDULER, "box"]


def test_a_witness_that_began_after_the_first_rollback_does_not_vouch_for_a_resend(head):
    box = head.hosts["box"]
    backup = head.journal.copy()
    head.submit(key="resent")
    roll_back_without(head, backup, box, keeps_witness=False)
    roll_back_without(head, backup, box)
    assert head.states(head.submit(key="resent", age_s=60.0)) == ["held"]
