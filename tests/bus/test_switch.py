import pytest

from gpubus.bus.link import Link, LinkModel
from gpubus.bus.switch import Switch
from gpubus.messages import asking, frames
from gpubus.messages.codec import decode, encode
from gpubus.messages.frames import Frame
from gpubus.messages.jobs import Lease
from gpubus.messages.members import Member, Roster
from gpubus.messages.specs import JobSpec
from gpubus.messages.streams import Packet, Part

MEMBERS = [
    Member(name="scheduler", role="scheduler", vlans=(10,), key="scheduler"),
    Member(name="near", role="host", vlans=(10,), key="near"),
    Member(name="far", role="host", vlans=(20,), key="far"),
    Member(name="ann", role="user", vlans=(10,), key="ann"),
    Member(name="router0", role="router", vlans=(10, 20), key="router0"),
]
ROLES = {member.name: member.role for member in MEMBERS}


def grant(host):
    return frames.LeaseGrant(
        job_id=1,
        user="ann",
        lease=Lease(host=host, vlan=10, number=1, gpus=(0,)),
        spec=JobSpec(argv=(b"x",)),
        env=b"SECRET=1",
    )


def send(switch, key, dst, body, **envelope):
    frame = Frame(src=key, role=ROLES[key], dst=dst, body=body, path=(10,))._replace(**envelope)
    return switch.on_message(key.encode(), key, [encode(frame)], 0)[0]


@pytest.fixture
def switch():
    switch = Switch(10, Roster(version=0, members=tuple(MEMBERS)))
    switch.subscriptions.add(b"")
    for name in ("scheduler", "near", "ann", "router0"):
        send(switch, name, "bus", frames.Hello())
    return switch


def receivers(verdict):
    return [connection.decode() for connection, _, _ in verdict.deliveries]


def test_only_the_addressee_gets_the_private_part(switch):
    verdict = send(switch, "scheduler", "near", grant("near"))
    ((connection, _, data),) = verdict.deliveries
    topic, published = verdict.publication
    assert (connection, decode(data).body.env) == (b"near", b"SECRET=1")
    assert (topic, decode(published).body.env) == (b"vlan.10.lease_grant.scheduler.", b"")


def test_a_streams_bytes_are_neither_published_nor_flooded(switch):
    switch._link = Link(LinkModel(rate_bps=1e9, delay_s=0, jitter_s=0, loss=0, flood=True), "1")
    packet = Packet(stamp_us=1, number=1, parts=(Part(stream=1, kind="data", data=b"SECRET"),))
    verdict = send(switch, "ann", "near", packet)
    assert verdict.publication is None and len(verdict.deliveries) == 3
    assert [each.connection for each in verdict.deliveries if b"SECRET" in each.data] == [b"near"]


def test_only_a_jobs_own_host_may_send_its_frames_and_only_a_jobs_kinds(switch):
    as_a_job = {"src": "ann/port@1@near", "role": "job"}
    assert receivers(send(switch, "near", "scheduler", asking.ListHosts(), **as_a_job)) == [
        "scheduler"
    ]
    send(switch, "ann", "scheduler", asking.ListHosts(), **as_a_job)
    send(switch, "near", "scheduler", asking.ListHosts(), src="ann/port@1@far", role="job")
    send(switch, "near", "scheduler", asking.ListHosts(), src="ann/port", role="job")
    send(switch, "near", "scheduler", asking.ListEnded(since_at=0.0), **as_a_job)
    assert switch.refused == {"forged": 3, "role": 1}


def test_an_answer_to_a_job_goes_to_its_host_even_from_that_host(switch):
    assert receivers(send(switch, "near", "ann/port@1@near", frames.Ack())) == ["near"]
    assert receivers(send(switch, "scheduler", "ann/port@1@far", frames.Ack())) == ["router0"]


def test_a_frame_for_another_vlan_goes_to_the_router(switch):
    assert receivers(send(switch, "scheduler", "far", grant("far"))) == ["router0"]


def test_control_frames_are_never_published(switch):
    assert (
        send(switch, "near", "ann", frames.LogChunk(offset=0, data=b"private", size=7)).publication
        is None
    )


def test_a_roll_call_reaches_every_other_port(switch):
    assert receivers(send(switch, "scheduler", "*", frames.RollCall())) == [
        "near",
        "ann",
        "router0",
    ]


@pytest.mark.parametrize(
    ("key", "body", "envelope", "cause"),
    [
        ("ann", grant("near"), {}, "role"),
        ("ann", asking.DrainHost(name="near", draining=True), {}, "role"),
        ("near", frames.StopLease(job_id=1, user="ann", number=1), {}, "role"),
        ("router0", grant("near"), {}, "role"),
        ("ann", asking.ListHosts(), {"dst": "*"}, "role"),
        ("ann", grant("near"), {"src": "scheduler", "role": "scheduler"}, "forged"),
        (
            "ann",
            grant("near"),
            {"src": "scheduler", "role": "scheduler", "path": (20, 10)},
            "forged",
        ),
        ("ann", asking.ListHosts(), {"role": "admin"}, "forged"),
        ("ann", asking.ListHosts(), {"path": ()}, "forged"),
        ("near", frames.Hello(), {"src": "near/twin"}, "forged"),
        ("far", frames.Hello(), {}, "stranger"),
    ],
)
def test_a_frame_beyond_its_key_is_refused_and_counted(switch, key, body, envelope, cause):
    verdict = send(switch, key, **{"dst": "near", "body": body, **envelope})
    assert (receivers(verdict), verdict.publication, switch.refused) == ([key], None, {cause: 1})
    assert isinstance(decode(verdict.deliveries[0].data).body, frames.Refused)


def test_a_forged_frame_does_not_take_over_a_port(switch):
    send(switch, "ann", "bus", frames.Hello(), src="near", role="host")
    assert receivers(send(switch, "scheduler", "near", grant("near"))) == ["near"]


def test_quiet_ports_are_forgotten(switch):
    switch.forget_quiet_ports(now_s=3600)
    assert receivers(send(switch, "scheduler", "*", frames.RollCall())) == []
