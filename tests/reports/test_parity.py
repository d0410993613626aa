import pytest

from gpubus.reports.parity import compare, ks_distance
from gpubus.reports.study import study_row
from gpubus.reports.summary import summarize
from support.runs import events_of, example, history_of, host, job, play, simulated

HEAVY = example("queue-heavy")


def verdicts(a, b):
    return {result.check: result.verdict for result in compare(a, b)}


def not_passed(a, b):
    return {check: verdict for check, verdict in verdicts(a, b).items() if verdict != "PASS"}


def test_a_run_agrees_with_itself_and_another_seed_does_not():
    first, second = simulated(HEAVY), simulated(HEAVY, seed=2)
    assert list(verdicts(first, first).values()) == ["PASS"] * 9
    assert "FAIL" in verdicts(first, second).values()


def test_another_order_or_placement_fails_its_own_checks():
    shortest_first = not_passed(simulated(HEAVY), simulated(HEAVY, scheduler={"queue": "sjf"}))
    assert (shortest_first["order"], shortest_first["outcome"]) == ("FAIL", "FAIL")
    text = host("a") + host("b", 2) + "".join(job(2 * n + 1, 1) for n in range(12))
    elsewhere = simulated(text, scheduler={"placement": "first-fit"})
    assert not_passed(simulated(text), elsewhere) == {"selection": "FAIL", "participation": "WARN"}


def test_an_overloaded_run_fails_contention():
    overloaded = simulated(example("overloaded"))
    assert not_passed(overloaded, overloaded) == {"contention": "FAIL"}


def test_a_run_that_lacks_a_field_skips_its_check():
    events = events_of(play(HEAVY))
    older = [{k: v for k, v in event.items() if k != "training_budget_s"} for event in events]
    assert not_passed(history_of(events), history_of(older)) == {"contention": "SKIP"}


@pytest.mark.parametrize("fault", ["unstamped", "late"])
def test_a_bad_stamp_fails_the_clock(fault):
    events = events_of(play(HEAVY))
    good, sent = history_of(events), next(e for e in events if e["event"] == "task_sent")
    events.remove(sent) if fault == "unstamped" else sent.update(t=999.0)
    assert verdicts(good, history_of(events))["clock"] == "FAIL"


def test_close_times_are_equal_in_the_ks_distance():
    assert ks_distance([0.0] * 4, [0.01, 0.02, 0.05, 0.09]) == 0
    assert ks_distance([1, 2, 3, 4], [3, 4, 5, 6]) == 0.5


def test_a_study_gives_students_interval():
    runs = [summarize(simulated(host() + job(1, seconds))) for seconds in range(1, 11)]
    seeds, _, _, _, _, mean_s, half_width_s, *_ = study_row(runs)
    assert (seeds, mean_s, half_width_s) == pytest.approx((10, 5.5, 2.262 * 0.9574), abs=0.002)
