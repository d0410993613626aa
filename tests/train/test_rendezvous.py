"""The rendezvous's core, with no socket."""

import pytest

from gpubus.train.rendezvous.core import FIRST_WAIT_S, PROTOCOL, Rendezvous


def hello(core, rank, now_s=0, protocol=PROTOCOL):
    core.on_message(rank, {"say": "hello", "protocol": protocol, "timeout_s": 30}, now_s)


def ready(core, rank, now_s=0, **said):
    facts = {"is_done": False, "has_failed": False, "has_stalled": False, **said}
    core.on_message(rank, {"say": "ready", **facts}, now_s)


def heard(core, what):
    found = {rank: message for rank, message in core.outbox if message["say"] == what}
    core.outbox[:] = [each for each in core.outbox if each[1]["say"] != what]
    return found


def met(size):
    core = Rendezvous(size)
    for rank in range(size):
        hello(core, rank)
    assert heard(core, "members")[0]["ranks"] == list(range(size))
    return core


def test_the_first_membership_does_not_wait_long_for_a_rank_that_never_comes():
    hello(core := Rendezvous(2), 1)
    core.keep_time(FIRST_WAIT_S - 1)
    assert not heard(core, "members")
    core.keep_time(FIRST_WAIT_S)
    assert heard(core, "members")[1]["ranks"] == [1]


def test_a_silent_rank_is_excluded_and_its_membership_is_no_longer_current():
    core = met(2)
    core.on_message(1, {"say": "beat"}, 20)
    core.keep_time(30)
    assert (list(heard(core, "excluded")), list(heard(core, "broken"))) == ([0], [1])
    ready(core, 1, 30, has_failed=True)
    assert heard(core, "members") == {
        1: {"say": "members", "ranks": [1], "dropped": 1, "number": 2}
    }
    for number in (1, 2):
        core.on_message(1, {"say": "ask", "number": number}, 30)
        assert heard(core, "current")[1]["yes"] is (number == 2)


@pytest.mark.parametrize(("has_stalled", "within_s"), [(True, 30), (False, 1830)])
def test_a_rank_that_beats_and_never_comes_to_an_averaging_is_excluded(has_stalled, within_s):
    core = met(2)
    ready(core, 0, has_failed=True, has_stalled=has_stalled)
    for now_s in range(10, within_s + 1, 10):
        assert not heard(core, "excluded")
        for rank in (0, 1):
            core.on_message(rank, {"say": "beat"}, now_s)
    assert list(heard(core, "excluded")) == [1]
    assert heard(core, "members")[0]["ranks"] == [0]


def test_a_newcomer_waits_until_the_members_are_ready():
    hello(core := met(1), 5)
    assert (list(heard(core, "wanted")), heard(core, "members")) == ([0], {})
    ready(core, 0)
    assert heard(core, "members")[5]["ranks"] == [0, 5]


def test_a_newcomer_hears_that_the_run_is_over_or_that_the_model_has_gone():
    ready(done := met(1), 0, is_done=True)
    (orphaned := met(1)).on_gone(0, 0)
    for core, ranks in ((done, [0]), (orphaned, [])):
        hello(core, 1)
        assert heard(core, "over")[1]["ranks"] == ranks


def test_a_rank_of_another_protocol_is_turned_away():
    hello(core := met(1), 1, protocol=PROTOCOL + 1)
    assert "different releases" in heard(core, "excluded")[1]["why"]
