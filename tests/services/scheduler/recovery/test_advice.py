"""What the owner of a held or a lost job is told to do."""

import pytest

from gpubus.messages.asking import ForgetHost
from gpubus.messages.joining import Revoke
from gpubus.messages.members import SCHEDULER, Member, Roster
from gpubus.messages.speeds import ListSpeeds, SpeedPage
from support.rollback_bench import SILENT_AFTER_S

ROLES = {SCHEDULER: "scheduler", "box": "host", "ann": "user"}
MEMBERS = tuple(
    Member(name=name, role=role, vlans=(10,), key=name.ljust(40, "k"), joined=name != SCHEDULER)
    for name, role in ROLES.items()
)


@pytest.mark.parametrize("giving_up", [Revoke(name="box"), ForgetHost(name="box")])
def test_nobody_is_told_to_wait_for_a_host_that_the_admin_has_given_up_on(head, giving_up):
    head.journal.commit([Roster(version=1, members=MEMBERS)])
    head.restart()
    head.submit()
    held = head.submit()
    backup = head.journal.copy()
    lost = head.submit()
    head.hosts["box"].is_cut_off = True
    head.roll_back(backup)
    head.run(SILENT_AFTER_S + 1)
    assert "wait for that host" in head.show(held).reason
    assert "unless it ran on box" in head.show(lost).message

    head.ask(giving_up, role="admin")

    assert head.show(held).reason == (
        "held after a rollback: it may have run on box, which the admin has given up on; "
        f"to run it all the same: gpubus release {held}"
    )
    assert head.show(lost).message.endswith("Submit it again.")
    assert (head.report().unreached, head.report().held) == ((), 1)


def test_the_doctors_question_about_speeds_is_answered_while_the_hosts_are_asked(head):
    head.submit()
    head.hosts["box"].is_cut_off = True
    head.roll_back(head.journal.copy())
    assert head.report().is_asking
    assert isinstance(head.answer(ListSpeeds()), SpeedPage)
