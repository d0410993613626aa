from gpubus.messages.frames import Frame, RollCall
from gpubus.messages.members import Member
from gpubus.services.router.core import MAX_HOPS, RouterCore

MEMBERS = [Member(f"on{vlan}", "host", (vlan,)) for vlan in (10, 20, 30, 40)]


def carried(router, dst, path):
    frame = Frame("scheduler", "scheduler", dst, RollCall(), path)
    return [frame.path for frame in router.step([frame], 0).act]


def test_a_frame_crosses_only_to_its_addressees_vlan():
    router = RouterCore((10, 20, 30), MEMBERS)
    assert carried(router, "on20", (10,)) == [(10, 20)]
    assert carried(router, "on10", (10,)) == carried(router, "nobody", (10,)) == []
    assert router.meter.counts == {("forwarded", "10->20"): 1}


def test_a_broadcast_or_a_far_addressee_goes_on_every_other_leg():
    router = RouterCore((10, 20, 30), MEMBERS)
    assert carried(router, "*", (10,)) == carried(router, "on40", (10,)) == [(10, 20), (10, 30)]


def test_a_loop_and_a_long_path_are_refused_and_counted():
    router = RouterCore((10, 20), MEMBERS)
    assert carried(router, "*", (10, 20)) == []
    assert carried(router, "on20", (*range(100, 100 + MAX_HOPS), 10)) == []
    assert router.meter.counts == {("refused", "20->10"): 1, ("refused", "10->20"): 1}
