"""Cutoffs for deleting by age, under a clock that jumps."""

from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from gpubus.model.ages import ClockHistory

DAY_S = 86400.0
WEEK_S = 7 * DAY_S
YEAR_S = 365 * DAY_S
NOW = 50 * YEAR_S


def steady_for(seconds):
    return ClockHistory([(NOW - seconds, NOW)])


def test_a_steady_clock_gives_the_usual_cutoffs():
    history = steady_for(30 * DAY_S)
    assert history.expiry_cutoff(WEEK_S, NOW) == history.prune_cutoff(WEEK_S, NOW) == NOW - WEEK_S
    assert history.expiry_cutoff(0, NOW) == history.prune_cutoff(0, NOW) == NOW
    assert history.expiry_cutoff(inf, NOW) == -inf


def test_dates_from_before_the_history_are_trusted_only_when_a_user_asks():
    history = steady_for(DAY_S)
    assert history.expiry_cutoff(WEEK_S, NOW) == -inf
    assert history.prune_cutoff(WEEK_S, NOW) == NOW - WEEK_S


def test_a_jump_forwards_takes_effect_only_once_it_is_itself_old():
    history = steady_for(30 * DAY_S)
    history.add(ahead := NOW + YEAR_S, elapsed_s=None)
    history.add(ahead + DAY_S, DAY_S)
    assert history.expiry_cutoff(WEEK_S, ahead + DAY_S) == NOW - 6 * DAY_S
    assert history.prune_cutoff(60 * DAY_S, ahead + DAY_S) == NOW - 59 * DAY_S
    history.add(ahead + 8 * DAY_S, WEEK_S)
    assert history.expiry_cutoff(WEEK_S, ahead + 8 * DAY_S) == ahead + DAY_S


def test_a_prune_of_every_age_reaches_what_was_dated_in_the_future():
    history = steady_for(DAY_S)
    history.add(NOW + YEAR_S, 0)
    history.add(NOW, 0)
    assert history.prune_cutoff(0, NOW) > NOW + YEAR_S


STEPS = st.tuples(
    st.sampled_from([0, 60, DAY_S, 3 * DAY_S, 10 * DAY_S]),
    st.sampled_from([0, 0, 3600, -3600, YEAR_S, -YEAR_S]),
    st.booleans(),
)


@settings(max_examples=150)
@given(st.lists(STEPS, max_size=20))
def test_nothing_young_is_ever_before_the_cutoff_and_all_expires_in_the_end(steps):
    history = steady_for(30 * DAY_S)
    true_s, reading = 0.0, NOW
    dated = [(true_s, reading)]
    for elapsed_s, jump_s, is_a_reboot in steps:
        true_s += elapsed_s
        reading += elapsed_s + jump_s
        history.add(reading, None if is_a_reboot else elapsed_s)
        dated.append((true_s, reading))
        young = [date for made_s, date in dated if true_s - made_s < WEEK_S]
        assert history.expiry_cutoff(WEEK_S, reading) <= min(young)
        assert history.prune_cutoff(WEEK_S, reading) <= min(young)
    history.add(reading + 8 * DAY_S, 8 * DAY_S)
    assert history.expiry_cutoff(WEEK_S, reading + 8 * DAY_S) == reading + DAY_S
