"""Naming a standby, the roster that it holds, and the wait of a head that has just started."""

import pytest

from gpubus.messages.codec import encode
from gpubus.messages.frames import Beacon, Frame, Refused
from gpubus.messages.joining import MemberList, Revoke, RosterHeld
from gpubus.messages.members import BusAddress, Listen, Member, Roster, Standby
from gpubus.messages.standby import (
    AppointStandby,
    AskStandby,
    CopyDeleted,
    DeleteCopy,
    DismissStandby,
    StandbyReport,
)
from gpubus.services.client.standby import why_stale
from gpubus.services.scheduler.members.membership import MAX_MEMBERS
from gpubus.services.scheduler.members.roster_changes import MAX_REVOKED, merged, with_revoked
from support.bench import bodies, from_host, from_user

PILOT = "pilot-abcdef-123456"


def bus(vlan, host, **fields):
    endpoint = f"tcp://{host}:74{vlan}"
    return BusAddress(vlan=vlan, endpoint=endpoint, publish_endpoint="", key="k", **fields)


def member(name, role="host", vlan=10, joined=True):
    return Member(name=name, role=role, vlans=(vlan,), key=f"key of {name}", joined=joined)


ROSTER = Roster(
    version=5,
    members=(
        member("scheduler", "scheduler", joined=False),
        member("own", joined=False),
        member("ann", "user"),
        member("gate", "router"),
        member("far", vlan=30),
        *map(member, ("box", "b", "c", "old", "away", PILOT)),
    ),
    buses=(bus(10, "10.0.1.1"), bus(30, "10.0.3.1", router="gate")),
)
AT_BOX = (bus(10, "10.0.1.2"),)


def start(bench, roster, hosts=("own", "box", "b", "c")):
    bench.journal.commit([roster])
    bench.restart()
    for name in hosts:
        bench.beacon(name, 1, machine=name)


@pytest.fixture
def bench(bench):
    start(bench, ROSTER)
    return bench


def from_admin(body):
    return from_user(body, "root", "admin")


def from_holder(name, held):
    role = "bus" if name.startswith("bus") else "router"
    return Frame(src=name, role=role, dst="scheduler", body=held, path=(10,))


def status(bench, request=None):
    return bench.answer(from_admin(request or AskStandby()))


def appoint(bench, **report):
    since = status(bench, AppointStandby(host="box")).standby.since
    bench.step(from_host("box", StandbyReport(since=since, buses=AT_BOX, **report)))
    return since


@pytest.mark.parametrize(
    ("host", "why"),
    [
        ("nobody", "no host is named nobody"),
        ("ann", "no host is named ann"),
        ("away", "away is silent"),
        ("own", "in the head's own home"),
        ("old", "older than gpubus 0.4"),
        (PILOT, "is a pilot"),
        ("far", "behind a router"),
    ],
)
def test_a_host_that_could_not_take_over_is_refused(bench, host, why):
    bench.beacon("old", 1, level=1)
    bench.beacon(PILOT, 1, machine=PILOT)
    bench.beacon("far", 1, vlan=30)
    refusal = status(bench, AppointStandby(host=host))
    assert isinstance(refusal, Refused)
    assert why in refusal.message
    assert bench.core.state.roster.standby is None


def test_a_vlan_on_another_network_needs_an_address_from_the_admin(bench):
    start(bench, ROSTER._replace(buses=(*ROSTER.buses, bus(20, "10.0.2.1"))))
    assert "--listen 20=ADDR" in status(bench, AppointStandby(host="box")).message
    listen = (Listen(address="10.0.2.2", vlan=20),)
    assert status(bench, AppointStandby(host="box", listen=listen)).standby.listen == listen
    assert "box is the standby already" in status(bench, AppointStandby(host="b")).message


def test_the_standbys_addresses_are_journalled_and_its_reports_are_not(bench):
    since = appoint(bench)
    assert bench.journal.recover().roster.standby.buses == AT_BOX
    assert "has no copy yet" in why_stale(status(bench))
    report = StandbyReport(since=since, buses=AT_BOX, age_s=3.0)
    assert bench.step(from_host("box", report)).persist == []
    assert why_stale(status(bench)) is None
    bench.step(after_s=120)
    assert "is 2m03s old, and box has stopped reporting" in why_stale(status(bench))


def test_only_the_admin_sees_the_names_of_the_data_sets_that_the_copy_lacks(bench):
    appoint(bench, lacks=("the data set bo/secret",))
    assert status(bench).report.lacks == ("the data set bo/secret",)
    assert bench.answer(from_user(AskStandby())).report.lacks == ("some of the Store's files",)


@pytest.mark.parametrize("standby_answers", [True, False])
def test_a_revocation_waits_for_the_standby_or_says_that_it_is_behind(bench, standby_answers):
    appoint(bench)
    sent = bench.step(from_admin(Revoke(name="ann"))).send
    (roster,) = [send.body for send in sent if send.dst == "box" and isinstance(send.body, Roster)]
    assert (roster.revoked, roster.standby.host) == (("key of ann",), "box")
    held = RosterHeld(version=roster.version)
    others = [from_holder(name, held) for name in ("bus10", "bus30", "gate")]
    assert bodies(bench.step(*others), MemberList) == []
    effects = bench.step(from_host("box", held)) if standby_answers else bench.step(after_s=3)
    (listing,) = bodies(effects, MemberList)
    assert listing.behind == (() if standby_answers else ("box",))


def test_revoking_the_standby_ends_its_role(bench):
    since = appoint(bench)
    bench.step(from_admin(Revoke(name="box")))
    roster = bench.journal.recover().roster
    assert (roster.standby, roster.standby_ended) == (None, since)


def test_a_dismissed_standby_is_told_to_delete_its_copy_whenever_it_comes_back(bench):
    since = appoint(bench)
    assert status(bench, DismissStandby()).undeleted == ("box",)
    bench.step(from_host("box", CopyDeleted()))
    assert status(bench).undeleted == ()
    bench.restart()
    effects = bench.step(from_host("box", StandbyReport(since=since)))
    assert bodies(effects, DeleteCopy) == [DeleteCopy(ended=since)]


def test_a_head_that_was_rolled_back_and_forgot_its_standby_does_not_have_the_copy_deleted(bench):
    assert bodies(bench.step(from_host("box", StandbyReport(since=9))), DeleteCopy) == []


def test_a_holders_newer_roster_is_taken_and_an_ordinary_hosts_is_not(bench):
    members = (*(each for each in ROSTER.members if each.name != "ann"), member("bo", "user"))
    newer = ROSTER._replace(version=9, members=members, revoked=("key of ann",))
    held = RosterHeld(version=9, roster=newer)
    bench.step(from_host("b", held))
    assert bench.core.state.roster == ROSTER
    bench.step(from_holder("bus10", held))
    roster = bench.journal.recover().roster
    assert roster.version > 9
    assert (roster.named("ann"), roster.named("bo")) == ([], [member("bo", "user")])


def test_a_roster_from_before_a_takeover_does_not_undo_it():
    before = ROSTER._replace(version=9, standby=Standby(host="box", buses=AT_BOX))
    swapped = {"box": member("box", joined=False), "own": member("own")}
    after = ROSTER._replace(
        members=tuple(swapped.get(each.name, each) for each in ROSTER.members),
        buses=(*AT_BOX, ROSTER.buses[1]),
    )
    roster = merged(after, before)
    assert sorted(roster.members, key=str) == sorted(after.members, key=str)
    assert (roster.buses, roster.standby) == (after.buses, None)


def test_the_largest_roster_fits_in_a_frame_however_many_were_revoked():
    one = Member(name="n" * 64, role="user", vlans=(10,), key="k" * 40, account="a" * 32)
    keys = [f"{number:040}" for number in range(2 * MAX_REVOKED)]
    roster = with_revoked(Roster(members=(one,) * MAX_MEMBERS), keys)
    assert roster.revoked == tuple(keys[MAX_REVOKED:])
    assert encode(from_holder("bus10", RosterHeld(version=1, roster=roster)))


@pytest.mark.parametrize("sign", ["the standby", "most hosts", "the admin"])
def test_a_head_that_may_have_been_replaced_grants_nothing_until_a_sign_that_it_was_not(
    bench, sign
):
    bench.beacon("old", 0, level=1, machine="old")
    appoint(bench)
    bench.restart()
    for name in ("own", "old", "b"):  # The first two would be heard after a takeover too.
        bench.beacon(name)
    job_id = bench.submit()
    for _ in range(30):
        bench.step(after_s=1)
        bench.beacon("own")
    assert bench.grants == []
    assert "has not heard from its standby box" in bench.show(job_id).reason
    if sign == "the admin":
        status(bench, DismissStandby())
    else:
        bench.beacon("box" if sign == "the standby" else "c")
    assert bench.running() == [job_id]


def test_a_head_that_wakes_from_a_suspend_waits_for_such_a_sign_too(bench):
    appoint(bench)
    running, waiting = bench.submit(host="own"), bench.submit(host="own")
    from_before = from_host("box", Beacon(inventory=bench.core.state.hosts["box"].inventory))
    bench.step(from_before, bench.done_frame(running), after_s=3600)
    bench.beacon("own")
    assert bench.running() == []
    bench.beacon("box")
    assert bench.running() == [waiting]


def test_a_standby_that_has_become_the_head_is_the_standby_no_longer(bench):
    start(bench, ROSTER._replace(buses=AT_BOX, standby=Standby(host="box", buses=AT_BOX)), ["b"])
    assert (status(bench).standby, status(bench).waiting) == (None, None)
