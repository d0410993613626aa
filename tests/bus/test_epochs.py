"""The pure parts of epochs: a head's switch, and a port's Follower."""

import pytest

from gpubus.bus.follower import Follower
from gpubus.bus.headship import Headship, proven
from gpubus.bus.switch import Switch
from gpubus.messages.codec import encode
from gpubus.messages.epochs import Epoch, Whereabouts
from gpubus.messages.frames import Ack, Frame, Hello
from gpubus.messages.joining import RosterHeld
from gpubus.messages.members import BusAddress, Member, Roster, Standby

SECRET = "the scheduler's secret key"


def at(host, vlan=10):
    return BusAddress(vlan=vlan, endpoint=f"tcp://{host}:1", publish_endpoint="", key="bus")


def epoch(number, host, **fields):
    return proven(Epoch(number=number, buses=(at(host),), **{"place": host, **fields}), SECRET)


ROSTER = Roster(
    version=3,
    members=(
        Member(name="scheduler", role="scheduler", vlans=(10,), key="scheduler"),
        Member(name="box", role="host", vlans=(10,), key="box"),
    ),
    standby=Standby(host="box", buses=(at("b"),)),
)


def send(switch, name, dst, body, connection=None):
    (member,) = ROSTER.named(name)
    frame = Frame(src=name, role=member.role, dst=dst, body=body, path=(10,))
    return switch.on_message(connection or name.encode(), name, [encode(frame)], 0)[0]


def show(switch, shown):
    return send(switch, "box", "bus", Hello(bundles=True, epoch=shown))


def answers(verdict):
    return [delivery.frame.body for delivery in verdict.deliveries]


def is_switching(switch):
    return answers(send(switch, "box", "scheduler", Ack())) == [Ack()]


@pytest.fixture
def switch():
    switch = Switch(10, ROSTER, headship=Headship(epoch(1, "a"), at("a"), SECRET))
    send(switch, "scheduler", "bus", Hello())
    return switch


def test_a_heads_bus_tells_its_epoch_and_its_standbys_addresses(switch):
    told = Hello(bundles=True, epoch=epoch(1, "a"), standby=(at("b"),))
    assert answers(show(switch, None)) == answers(show(switch, epoch(0, "z"))) == [told]
    assert is_switching(switch)


def test_every_port_hears_of_a_new_standby_at_once(switch):
    def told_to_box(roster):
        verdict = send(switch, "scheduler", "bus10", roster)
        return [each.frame.body.standby for each in verdict.deliveries if each.connection == b"box"]

    show(switch, None)
    assert told_to_box(ROSTER._replace(version=4)) == []
    moved = Standby(host="box", buses=(at("c"),))
    assert told_to_box(ROSTER._replace(version=5, standby=moved)) == [(at("c"),)]


def test_a_newer_epoch_elsewhere_fences_the_bus_for_good(switch):
    verdict = show(switch, epoch(2, "b"))
    assert (verdict.epoch, answers(verdict)) == (epoch(2, "b"), [])
    assert not is_switching(switch)
    assert answers(show(switch, epoch(3, "a"))) == []


@pytest.mark.parametrize(
    "made_up",
    [
        Epoch(number=2, buses=(at("b"),)),
        proven(Epoch(number=2, buses=(at("b"),)), "a member's own key"),
        epoch(1, "b")._replace(number=2),
        epoch(1, "b")._replace(moves=1),
        epoch(1, "b")._replace(began_at=5.0),
        epoch(2, "b")._replace(buses=(at("c"),)),
        epoch(2, "b")._replace(proof="é"),
    ],
)
def test_no_member_can_make_up_an_epoch(switch, made_up):
    assert show(switch, made_up).epoch is None
    assert is_switching(switch)


@pytest.mark.parametrize("own", [epoch(4, "a"), epoch(1, "its-next-address", moves=1, place="a")])
def test_a_head_whose_files_were_copied_back_adopts_its_own_newer_epoch(switch, own):
    verdict = show(switch, own)
    assert verdict.epoch == answers(verdict)[0].epoch == own
    assert is_switching(switch)


def test_a_head_learns_from_members_where_older_heads_were(switch):
    for shown in (epoch(0, "a"), epoch(0, "z"), epoch(0, "z"), Epoch(buses=(at("made-up"),))):
        show(switch, shown)
    assert switch.headship.predecessors == (at("z"),)


def test_a_takeover_by_a_clone_of_the_heads_machine_still_fences(switch):
    show(switch, epoch(2, "b", place="a"))
    assert not is_switching(switch)


def test_an_old_head_that_changes_its_address_does_not_outrank_a_takeover():
    assert epoch(1, "b", began_at=1.0).is_newer_than(epoch(0, "a", moves=9))
    assert epoch(1, "c", began_at=2.0).is_newer_than(epoch(1, "b", began_at=1.0, moves=9))


def test_a_key_that_only_asks_leaves_its_daemons_port_alone(switch):
    show(switch, None)
    verdict = send(switch, "box", "bus", Hello(only_asks=True), connection=b"another process")
    assert answers(verdict)[0].epoch == epoch(1, "a")
    (delivery,) = send(switch, "scheduler", "box", ROSTER).deliveries
    assert delivery.connection == b"box"


def test_a_bus_returns_its_roster_to_a_scheduler_that_was_rolled_back(switch):
    def held(roster):
        return answers(send(switch, "scheduler", "bus10", roster))

    switch = Switch(10, ROSTER._replace(buses=(at("a"),)))
    own = switch.roster
    send(switch, "scheduler", "bus", Hello())
    assert held(own) == [RosterHeld(version=3)]
    assert held(own._replace(version=2)) == [RosterHeld(version=3, roster=own)]
    assert held(own._replace(standby=None)) == [RosterHeld(version=3, roster=own)]


def test_a_member_of_a_head_that_stays_put_has_nothing_to_save_or_wait_for():
    follower = Follower(at("a"), Whereabouts())
    assert not follower.learn(Hello(epoch=epoch(0, "a")), at("a"))
    assert not follower.is_wary()
    assert follower.accepts(Hello(), at("a"))


def test_a_member_follows_a_takeover_and_then_refuses_the_old_head():
    follower = Follower(at("a"), Whereabouts())
    old_head = Hello(epoch=epoch(0, "a"), standby=(at("b"), at("b", vlan=20)))
    assert follower.learn(old_head, at("a"))
    assert not follower.learn(old_head, at("a"))
    assert follower.addresses() == [at("a"), at("b")]

    assert follower.learn(Hello(epoch=epoch(1, "b")), at("b"))

    assert follower.addresses() == [at("b"), at("a")]
    assert follower.epoch_to_show() == epoch(1, "b")
    assert not follower.accepts(old_head, at("a"))
    assert not follower.accepts(Hello(), at("a"))  # As a bus of release 0.3 answers.
    assert follower.accepts(Hello(), at("b"))
    assert not follower.recall(Whereabouts())
    assert follower.first_address() == at("b")


def test_a_member_keeps_its_own_way_to_the_head_until_the_head_moves():
    follower = Follower(at("a"), Whereabouts())
    follower.learn(Hello(epoch=epoch(1, "b")), at("tunnel"))
    assert follower.first_address() == at("tunnel")
    follower.learn(Hello(epoch=epoch(2, "c")), at("c"))
    assert follower.addresses() == [at("c"), at("a")]


def test_a_bus_beside_a_router_does_not_move_with_the_head():
    beside_a_router = at("r")._replace(router="r")
    assert Whereabouts(epoch=epoch(1, "b")).address_of(beside_a_router) == beside_a_router
