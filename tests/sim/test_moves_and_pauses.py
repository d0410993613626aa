"""The fault simulation's mixed trials, in which jobs are moved and paused."""

from collections import Counter

import pytest

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.lifecycle import outcomes
from gpubus.services.scheduler.moves.under_way import MovesUnderWay
from gpubus.sim.faults.seeds import KINDS, kind_of, try_seed
from gpubus.sim.faults.violations import Violation


def play(kind, seeds):
    return +sum((try_seed(seed, kind) for seed in seeds), Counter())


def test_no_fault_breaks_a_promise_of_moves_and_pauses():
    seen = play("mixed", range(4)).keys()
    assert seen >= {"moves", "moves to another host", "pauses", "went on with their files"}
    assert seen >= {"ambushes", "crashes", "cuts"}


def test_no_disaster_breaks_a_promise_of_moves_and_pauses():
    seen = play("mixed-disasters", range(10)).keys()
    assert seen >= {"moves", "pauses", "ambushes", "found in a history", "takeovers"}


def test_a_run_of_seeds_plays_every_kind_of_trial():
    assert {kind_of(seed) for seed in range(10)} == KINDS.keys()


def plant_holds_are_never_dropped(patch):
    patch(Host, "drop_holds", lambda self, job_id: None)


def plant_a_move_does_not_wait_for_the_folder(patch):
    patch(MovesUnderWay, "_has_its_files", lambda self, job, move: True)


def plant_a_crash_after_a_move_fails_the_job(patch):
    patch(outcomes, "_has_failed_for_its_move", lambda job, outcome, at_s: False)


def plant_a_pause_never_ends(patch):
    patch(Job, "paused_until", lambda self: None)


# Each bug, with the kind of trial and the seed that show it, and how. The cores may change, so
# later seeds are tried.
PLANTS = {
    plant_holds_are_never_dropped: ("mixed-disasters", 7, "never settled"),
    plant_a_move_does_not_wait_for_the_folder: ("mixed", 0, "far from its folder|its files"),
    plant_a_crash_after_a_move_fails_the_job: ("mixed-disasters", 25, "cannot use"),
    plant_a_pause_never_ends: ("mixed", 70, "whose pause is over"),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_bug_is_found_and_its_seed_named(plant, monkeypatch):
    kind, first, how = PLANTS[plant]
    plant(monkeypatch.setattr)
    with pytest.raises(Violation, match=rf"seed \d+ .*({how})") as found:
        for seed in range(first, first + 400):
            try_seed(seed, kind)
    print(found.value)
