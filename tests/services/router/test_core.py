import pytest

from gpubus.bus.roles import MAY_SEND
from gpubus.messages import asking, frames, runs
from gpubus.messages.frames import Frame
from gpubus.messages.jobs import Selection
from gpubus.messages.joining import RosterHeld
from gpubus.messages.members import Member, Roster
from gpubus.messages.specs import JobSpec
from gpubus.messages.streams import OpenTunnel, Packet
from gpubus.model.errors import InputError
from gpubus.model.router_rules import NEVER_DENIED, TRAFFIC, parse_rule
from gpubus.services.router.core import MAX_HOPS, RouterCore

HOSTS = [Member(name=f"on{vlan}", role="host", vlans=(vlan,)) for vlan in (10, 20, 30, 40)]
ANN = Member(name="ann", role="user", vlans=(10,))


def router_of(vlans, *others, deny=()):
    routers = [
        Member(name=f"r{n}", role="router", vlans=legs) for n, legs in enumerate((vlans, *others))
    ]
    return RouterCore(
        routers[0], Roster(version=1, members=(*HOSTS, ANN, *routers)), [*map(parse_rule, deny)]
    )


def carried(router, dst, path):
    frame = Frame(src="scheduler", role="scheduler", dst=dst, body=frames.RollCall(), path=path)
    return [frame.path for frame in router.step([frame], 0).act]


def test_a_frame_crosses_only_to_its_addressees_vlan():
    router = router_of((10, 20, 30))
    assert carried(router, "on20", (10,)) == [(10, 20)]
    assert carried(router, "on10", (10,)) == carried(router, "nobody", (10,)) == []
    assert router.meter.counts == {("forwarded", "10->20"): 1}


def test_a_users_address_says_which_of_their_vlans_it_is_on():
    router = router_of((10, 20, 30))
    assert carried(router, "ann/port_30", (10,)) == [(10, 30)]
    assert carried(router, "ann/port", (20,)) == [(20, 10)]


def test_a_broadcast_takes_every_leg_and_a_far_frame_only_those_that_lead_there():
    router = router_of((10, 20, 30), (30, 40))
    assert carried(router, "*", (10,)) == [(10, 20), (10, 30)]
    assert carried(router, "on40", (10,)) == [(10, 30)]


def test_a_loop_and_a_long_path_are_refused_and_counted():
    router = router_of((10, 20))
    assert carried(router, "*", (10, 20)) == []
    assert carried(router, "on20", (*range(100, 100 + MAX_HOPS), 10)) == []
    assert router.meter.counts == {("refused", "20->10"): 1, ("refused", "10->20"): 1}


def test_a_rule_stops_its_traffic_in_its_direction_and_answers_why():
    router = router_of((10, 20), deny=["Submit  from 20"])
    request = frames.JobRequest(key="key", spec=JobSpec(argv=(b"x",)))

    def crossing(body, source, dst):
        (frame,) = router.step(
            [Frame(src="ann/1", role="user", dst=dst, body=body, path=(source,), ref=7)], 0
        ).act
        return frame

    refusal = crossing(request, 20, "on10")
    assert (refusal.dst, refusal.ref, refusal.path) == ("ann/1", 7, (20,))
    assert 'deny = ["submit from 20"]' in refusal.body.message
    assert crossing(request, 10, "on20").path == (10, 20)
    assert crossing(asking.ListHosts(), 20, "on10").path == (20, 10)


@pytest.mark.parametrize("kind", MAY_SEND["admin"], ids=lambda kind: kind.__name__)
def test_each_frame_that_a_person_may_send_is_in_exactly_one_class(kind):
    assert set(MAY_SEND["user"]) <= set(MAY_SEND["admin"])
    assert sum(kind in kinds for kinds in (*TRAFFIC.values(), NEVER_DENIED)) == 1


@pytest.mark.parametrize(
    ("rule", "body"),
    [
        ("cancel", asking.UpdateJobs(selection=Selection(), held=True)),
        ("submit", runs.OpenRun(key="key", jobs=((1, 2),))),
    ],
)
def test_a_rule_stops_updates_and_the_opening_of_a_run(rule, body):
    request = Frame(src="ann/1", role="user", dst="on10", body=body, path=(20,))
    (answer,) = router_of((10, 20), deny=[rule]).step([request], 0).act
    assert f'deny = ["{rule}"]' in answer.body.message


def test_a_rule_stops_a_clients_streams_and_not_a_hosts_answers_to_another_client():
    router = router_of((10, 20), deny=["streams from 20"])
    packet = Frame(src="ann/1", role="user", dst="on10", body=Packet(stamp_us=1), path=(20,))
    opening = packet._replace(body=OpenTunnel(job_id=1, number=1))
    from_a_host = packet._replace(src="on20", role="host")
    *refusals, carried = router.step([packet, opening, from_a_host], 0).act
    assert all('deny = ["streams from 20"]' in each.body.message for each in refusals)
    assert carried.path == (20, 10)


@pytest.mark.parametrize("text", ["beacons", "submit 20", "submit to 20 from 10", 5, ""])
def test_a_bad_rule_lists_the_kinds(text):
    with pytest.raises(InputError, match="submit, cancel, logs"):
        parse_rule(text)


def test_it_keeps_only_a_newer_roster_and_says_which_it_has():
    router = router_of((10, 20))

    def push(roster):
        effects = router.step(
            [Frame(src="scheduler", role="scheduler", dst="r0", body=roster, path=(10,))], 0
        )
        return effects.persist, effects.act[0].body

    newer = Roster(version=5, members=(Member(name="new", role="host", vlans=(20,)),))
    assert push(newer) == ([newer], RosterHeld(version=5))
    assert push(Roster(version=4)) == ([], RosterHeld(version=5, roster=newer))
    assert carried(router, "new", (10,)) == [(10, 20)]
