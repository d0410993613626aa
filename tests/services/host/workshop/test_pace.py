"""A pace must be the same however an attempt began and ended."""

import time

import pytest
from pytest import approx

from gpubus.services.host.workshop.progress import pace as paces
from gpubus.services.host.workshop.progress import write_clock
from gpubus.services.host.workshop.progress.pace import Pace
from gpubus.services.host.workshop.progress.write_clock import WriteClock


def pace_of(*stretches, first_step=0, start_s=10.0):
    """Return the pace of a job that goes through stretches of (samples, steps, seconds) each."""
    step, age_s = first_step, start_s
    pace = Pace(first_step=step).with_step(step, age_s)
    for samples, steps, seconds in stretches:
        for _ in range(samples):
            step += steps
            age_s += seconds
            pace = pace.with_step(step, age_s)
    return pace


STEADY = (10, 5, 1)


@pytest.mark.parametrize(
    ("pace", "lost_s"),
    [
        pytest.param(pace_of(STEADY), 10, id="plain"),
        pytest.param(pace_of(STEADY, first_step=5000), 10, id="resumed"),
        pytest.param(pace_of((1, 5, 31), (2, 5, 2), STEADY), 42, id="compiled"),
        pytest.param(pace_of((1, 5000, 2), STEADY), 12, id="jumped"),
        pytest.param(pace_of((30, 200, 1), (3, 5, 1)), 40, id="fast-forwarded"),
        pytest.param(pace_of(STEADY, (1, 2, 60)), 10, id="flushed at its exit"),
        pytest.param(pace_of((9, 100, 20), first_step=100, start_s=30), 10, id="rarely printed"),
    ],
)
def test_start_up_is_left_out_of_the_pace_and_is_the_time_to_the_first_step(pace, lost_s):
    assert (pace.steps_per_s(), pace.first_step_s()) == (approx(5), approx(lost_s))


def test_there_is_no_pace_until_two_intervals_agree():
    for stretches in ([], [(1, 5, 1)], [(1, 1, 30), (1, 5, 1)], [(1, 5000, 1), (1, 5, 1)]):
        assert pace_of(*stretches).steps_per_s() is None
    assert pace_of((2, 1, 0.25)).steps_per_s() == 4


def test_the_pace_of_a_fast_forward_is_withdrawn_when_the_job_slows_down():
    assert pace_of((30, 200, 1), (2, 5, 1)).steps_per_s() is None


def test_a_long_job_keeps_few_samples_and_its_pauses_count():
    pace = pace_of((1, 5000, 1), *[(9, 10, 1), (1, 10, 11)] * 100)
    assert len(pace.samples) == paces.MOST_SAMPLES
    assert pace.steps_per_s() == approx(5, rel=0.02)
    assert pace.time_for_s(1000) == approx(200, rel=0.15)


def test_the_time_to_the_next_step_counts_down_and_then_stops():
    pace = pace_of((3, 1, 60), start_s=0)
    assert [pace.time_towards_next_s(age_s) for age_s in (180, 200, 999)] == [0, 20, 60]


@pytest.mark.parametrize("wall_step_s", [-3600, 3600])
def test_a_date_is_not_believed_across_a_step_of_the_wall_clock(monkeypatch, wall_step_s):
    def age_of_write(*, found_at_s, ago_s):
        monkeypatch.setattr(write_clock, "uptime_s", lambda: found_at_s)
        return clock.on_write(time.time() - ago_s)

    clock = WriteClock()
    assert age_of_write(found_at_s=100, ago_s=0) is None
    clock.on_started(age_s=0)
    assert age_of_write(found_at_s=110, ago_s=4) == approx(6, abs=0.5)
    assert age_of_write(found_at_s=111, ago_s=wall_step_s) == 11
    assert age_of_write(found_at_s=200, ago_s=wall_step_s) is None
