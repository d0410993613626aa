"""Ranks that die, freeze, leave and join."""

import json
import os
import signal
import time

import pytest

from gpubus.model.elastic import EXCLUDED_CODE
from support import toys
from support.waiting import until

pytestmark = pytest.mark.system

POLICIES = ("cadence", "async", "sync")
EVEN = {"max_batch_diff": 0, "max_anchor": 10}  # So that each rank comes to the step that is meant.


def struck(victims, name, step=15, **settings):
    """A script in which those ranks get that signal in the middle of the first epoch."""

    def script(rank):
        each_step = toys.at_step(step, toys.signalled(name)) if rank in victims else None
        return toys.count_samples(rank, each_step, **EVEN, **settings)

    return script


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("victim", [0, 2])
def test_after_kill_9_of_any_rank_each_sample_still_counts_once(gang, policy, victim):
    ends = gang(struck([victim], "SIGKILL", policy=policy), 3, is_elastic=True).ends()
    assert ends.pop(victim).code == -signal.SIGKILL
    assert [(each.code, each.error) for each in ends] == [(0, None)] * 2
    counted = ends[0].value
    assert toys.each_counts_once(counted) and (counted == ends[1].value).all()
    assert counted[0, victim].any() and not counted[1, victim].any()


@pytest.mark.parametrize("policy", POLICIES)
def test_the_last_rank_finishes_alone_and_takes_over_the_files(gang, tmp_path, policy):
    files = {"save_path": "saved", "record_log": "log", "dashboard": "page.html"}
    last = gang(struck([0, 1], "SIGKILL", policy=policy, **files), 3, is_elastic=True).wait(2)
    assert toys.each_counts_once(last.value)
    assert json.loads(max(tmp_path.glob("saved/*/sidecar.json")).read_text())["epoch"] == 2
    assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["state"] == "finished"
    assert "(finished)" in (tmp_path / "page.html").read_text()


def test_a_frozen_leader_is_dropped_and_exits_when_it_wakes_with_nothing_written(gang, tmp_path):
    def script(rank):
        settings = {"heartbeat_timeout": "2s", "save_path": f"saved{rank}"}
        return struck([0], "SIGSTOP", **settings)(rank)

    ranks = gang(script, 3, is_elastic=True)
    assert toys.each_counts_once(ranks.wait(1).value)
    os.kill(ranks.ranks[0].pid, signal.SIGCONT)
    assert ranks.wait(0).code == EXCLUDED_CODE
    assert not os.listdir(tmp_path / "saved0") and os.listdir(tmp_path / "saved1")


@pytest.mark.parametrize("policy", POLICIES)
def test_on_sigterm_a_rank_hands_in_its_steps_and_leaves(gang, policy):
    script = struck([0], "SIGTERM", policy=policy, max_failure=0)
    gone, *others = gang(script, 3, is_elastic=True).ends()
    assert (gone.code, others[0].error) == (128 + signal.SIGTERM, None)
    assert toys.each_counts_once(others[0].value) and others[0].value[0, 0].sum() == 16 * 4


def slow_until(path):
    """Keeps a run going until a newcomer has taken a step."""
    return lambda run, number: path.exists() or time.sleep(0.15)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_new_rank_joins_a_running_job_and_can_outlive_its_founder(gang, tmp_path, policy):
    def founder(rank):
        def each_step(run, number):
            (tmp_path / "begun").touch()
            slow_until(tmp_path / "joined")(run, number)
            if (tmp_path / "joined").exists():
                toys.signalled("SIGKILL")(run)

        return toys.count_samples(rank, each_step, policy=policy, anchor=2)

    def newcomer(rank):
        joined = lambda *_: (tmp_path / "joined").touch()  # noqa: E731
        return toys.count_samples(rank, joined, policy=policy, anchor=2)

    ranks = gang(founder, 1, is_elastic=True)
    until((tmp_path / "begun").exists)
    counted = ranks.start(newcomer, 5).wait(5).value
    assert toys.each_counts_once(counted) and counted[0, 0].any() and counted[0, 5].any()


def test_a_newcomer_with_another_model_fails_alone(gang, tmp_path):
    def each_step(run, number):
        (tmp_path / "begun").touch()
        slow_until(tmp_path / "refused")(run, number)

    ranks = gang(lambda _: toys.train(None, each_step, anchor=2)[1].epoch, 1, is_elastic=True)
    until((tmp_path / "begun").exists)
    ranks.start(lambda _: toys.train(toys.network(width=9), anchor=2), 1)
    assert "the ranks differ: 0.weight is [9, 8] float32 on rank 1" in ranks.wait(1).error
    (tmp_path / "refused").touch()
    assert ranks.wait(0).value == 2


def test_a_rank_that_comes_after_the_end_exits_quietly(gang):
    ranks = gang(toys.count_samples, 1, is_elastic=True)
    ranks.wait(0)
    assert ranks.start(toys.count_samples, 1).wait(1)[:3] == (0, None, None)


def test_more_than_max_failure_ends_the_run_with_a_checkpoint(gang):
    script = struck([0], "SIGKILL", max_failure=0, save_path="saved")
    for each in gang(script, 3, is_elastic=True).ends()[1:]:
        assert "has lost 1 of its ranks, and max_failure is 0" in each.error
    (counted,) = gang(lambda _: toys.count_samples(7, resume_from="saved"), 1).values()
    assert toys.each_counts_once(counted) and counted[0, 1].any()


def test_a_fixed_gang_ends_when_a_rank_does(gang):
    assert "A fixed gang ends when a rank does" in gang(struck([1], "SIGKILL"), 2).wait(0).error


def test_without_its_rendezvous_a_gang_goes_on_while_no_rank_goes(gang, tmp_path):
    def each_step(run, number):
        (tmp_path / "begun").touch()
        slow_until(tmp_path / "killed")(run, number)

    ranks = gang(lambda rank: toys.count_samples(rank, each_step), 2, is_elastic=True)
    until((tmp_path / "begun").exists)
    ranks.rendezvous.kill()
    (tmp_path / "killed").touch()
    assert toys.each_counts_once(ranks.values()[0])
