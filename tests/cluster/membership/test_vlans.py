"""VLANs that were added to a live cluster, and routers that joined it."""

from collections import Counter

import pytest

from support.waiting import until
from support.wire import published_until

pytestmark = pytest.mark.system


def test_a_ring_repeats_no_frame_and_outlives_any_one_router(lab, wire_to):
    first = lab.start().router("first")
    first.ok("vlan", "add", 20)
    second = lab.router("second", "--vlan", 20)
    second.ok("vlan", "add", 30)
    lab.host("far", "--vlan", 30)
    assert lab.head.ok("run", "--", "echo", "chain").stdout == b"chain\n"

    third = lab.router("third", "--vlan", 30, "--vlan", 10)
    subscriber = wire_to(lab.head).subscriber("vlan.")
    subscriber.recv_multipart()
    assert lab.head.ok("run", "--", "echo", "ring").stdout == b"ring\n"
    beacons = iter(range(15))
    frames = [f for _, f, _ in published_until(subscriber, lambda _: next(beacons, None) is None)]
    assert max(Counter((f["src"], f["serial"]) for f in frames).values()) == 1
    assert "job_done" in {frame["kind"] for frame in frames}

    third.ok("down")
    assert lab.head.ok("run", "--", "echo", "left").stdout == b"left\n"
    third.up(), first.ok("down")
    assert lab.head.ok("run", "--", "echo", "right").stdout == b"right\n"


def test_a_routers_rules_say_what_may_cross(lab):
    gateway = lab.start().router("gateway")
    gateway.ok("vlan", "add", 20)
    lab.host("box")
    guest = lab.user("guest", "--vlan", 20)
    text = gateway.home.settings.read_text()
    gateway.configure(
        text.replace('name = "gateway"', 'name = "gateway"\ndeny = ["submit from 20"]')
    )
    gateway.ok("restart")

    refused = guest.gpubus("run", "--", "true")

    assert (refused.returncode, "gateway does not let this cross" in refused.stderr) == (1, True)
    assert guest.json("jobs", "--all") == []


def test_a_vlan_on_the_head_and_a_revocation_while_it_is_cut_off(lab):
    lab.start().head.ok("vlan", "add", 20)
    port = lab.head.json("status")["buses"][0]["endpoint"].rpartition(":")[2]
    assert (
        "another port" in lab.head.gpubus("vlan", "add", 50, "--listen", f"127.0.0.2:{port}").stderr
    )
    gateway = lab.router("gateway", "--vlan", 20)
    gateway.ok("vlan", "add", 30)
    assert "has its bus on gateway" in lab.head.gpubus("vlan", "add", 30).stderr
    far = lab.host("far", "--vlan", 30)
    assert "neither" in far.gpubus("vlan", "add", 40).stderr
    job = lab.head.shell(lab.held("job"))
    lab.starts("job")

    with gateway.paused("gateway"):
        assert "not yet told" in lab.head.ok("revoke", "far").stderr
        assert far.gpubus("status").returncode == 0
    until(lambda: "revoked" in far.gpubus("status").stderr)
    assert (lab.head.show(job)["state"], lab.head.json("hosts")) == ("lost", [])
