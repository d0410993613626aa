"""A little of `make fuzz`, and the inputs on which it has found a fault."""

import random

import pytest

from fuzz import judge
from fuzz.judge import fault_in
from fuzz.targets import TARGETS, TRACES, Target, zipped


def zip_with(offset, value):
    """With one byte of its directory's entry changed."""
    data = bytearray(zipped(TRACES[0]))
    data[data.rindex(b"PK\x01\x02") + offset] = value
    return bytes(data)


HARD_TRACES = {
    "a long run of signs": b"submit" + b"!" * 100_000 + b"\n",
    "a long number that is none": b"submit,duration\n" + b"1" * 100_000 + b"x,5\n",
    "a long rule that is none": b"submit duration\n" + b"-" * 100_000 + b"x\n",
    "minutes of forty digits": b"submit,duration\n13/02/2024 1:" + b"9" * 40 + b",5\n",
    "too many hours for a float": b"submit_h;duration (min)\n1e308;0,5\n",
    "an estimate of too many days": b"submit,duration,estimate_days\n0,5,1e308\n",
    "a zip of a later version": zip_with(6, 99),
    "a zip with a password": zip_with(8, 1),
    "a zip of an unknown method": zip_with(10, 9),
}


@pytest.mark.parametrize("name", HARD_TRACES)
def test_a_hard_trace_is_refused_cleanly(name):
    assert fault_in(TARGETS["trace"], HARD_TRACES[name]) is None


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_taken_or_refused_cleanly(name):
    target, dice = TARGETS[name], random.Random(0)
    for data in (target.make(dice) for _ in range(200)):
        assert fault_in(target, data) is None, data[:1000]


def test_an_unclean_error_and_a_hang_are_faults(monkeypatch):
    def spin(_):
        while True:
            pass

    monkeypatch.setattr(judge, "CPU_LIMIT_S", 0.05)
    assert "ValueError" in fault_in(Target(bytes, int), b"x")
    assert "Hang" in fault_in(Target(bytes, spin), b"")
