"""The fault simulation's mixed trials, in which jobs are moved and paused."""

from collections import Counter

import pytest

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.granting import pausable
from gpubus.services.scheduler.lifecycle import outcomes
from gpubus.services.scheduler.moves import candidates, gains
from gpubus.services.scheduler.moves.under_way import MovesUnderWay
from gpubus.services.scheduler.state.moving import MovingJobs
from gpubus.sim.faults.seeds import KINDS, kind_of, try_seed
from gpubus.sim.faults.violations import Violation


def play(kind, seeds):
    return +sum((try_seed(seed, kind) for seed in seeds), Counter())


def test_no_fault_breaks_a_promise_of_moves_and_pauses():
    seen = play("mixed", (0, 1, 2, 3, 11)).keys()
    assert seen >= {"moves", "moves to another host", "pauses", "went on with their files"}
    assert seen >= {"ambushes", "crashes", "cuts"}


def test_no_disaster_breaks_a_promise_of_moves_and_pauses():
    seen = play("mixed-disasters", range(10)).keys()
    assert seen >= {"moves", "pauses", "ambushes", "found in a history", "takeovers"}


def test_a_job_that_was_stopped_for_a_move_survives_two_rollbacks():
    assert play("mixed-disasters", [296])["stopped for a move"]


def test_a_run_of_seeds_plays_every_kind_of_trial():
    assert {kind_of(seed) for seed in range(10)} == KINDS.keys()


def swung(job, estimate):
    """Return an estimate by which every model is far faster than the job's present ones."""
    speeds = {model: 1.0 for model in estimate.speeds if model not in job.gpu_models}
    speeds |= dict.fromkeys(job.gpu_models, 0.1)
    return estimate._replace(speeds=speeds, uncertainties=dict.fromkeys(speeds, 1.0))


def test_no_job_goes_back_and_forth_however_its_estimates_swing(monkeypatch):
    def by_swung_speeds(job, estimate):
        return gains.faster_models(job, swung(job, estimate))

    monkeypatch.setattr(candidates, "faster_models", by_swung_speeds)
    assert play("mixed", [0])["moves"]


def plant_a_job_forgets_the_models_that_it_left(patch):
    def forgetful(job, estimate):
        return gains.faster_models(job._replace(moves=()), swung(job, estimate))

    patch(candidates, "faster_models", forgetful)


def plant_any_job_may_be_moved(patch):
    noting = MovingJobs.on_attempt_begun

    def as_preemptible(self, job):
        noting(self, job._replace(spec=job.spec._replace(preemptible=True)))

    patch(MovingJobs, "on_attempt_begun", as_preemptible)
    patch(gains, "can_come_back", lambda state, job: True)


def plant_bookings_are_never_dropped(patch):
    patch(Host, "drop_bookings", lambda self, job_id: None)


def plant_a_move_does_not_wait_for_the_folder(patch):
    patch(MovesUnderWay, "_has_its_files", lambda self, job, move: True)


def plant_a_crash_after_a_move_fails_the_job(patch):
    patch(outcomes, "_has_failed_for_its_move", lambda job, outcome, at_s: False)


def plant_pauses_are_not_counted(patch):
    counting = outcomes._after_a_preemption
    patch(outcomes, "_after_a_preemption", lambda job, at_s: counting(job, at_s)._replace(pauses=0))


def plant_a_pause_never_ends(patch):
    patch(Job, "paused_until", lambda self: None)


def plant_earlier_waits_are_not_counted(patch):
    patch(pausable.PausableJobs, "pause_s", lambda self, job, now_s: self._limits.longest_pause_s)


# Each bug, with the kind of trial and the seed that show it, and how. The cores may change, so
# later seeds are tried.
PLANTS = {
    plant_a_job_forgets_the_models_that_it_left: ("mixed", 0, "is moved back"),
    plant_any_job_may_be_moved: ("mixed-disasters", 43, "is not preemptible"),
    plant_bookings_are_never_dropped: ("mixed-disasters", 7, "never settled"),
    plant_a_move_does_not_wait_for_the_folder: ("mixed", 0, "far from its folder|its files"),
    plant_a_crash_after_a_move_fails_the_job: ("mixed-disasters", 69, "cannot use"),
    plant_pauses_are_not_counted: ("mixed-disasters", 76, "paused too often"),
    plant_a_pause_never_ends: ("mixed", 70, "whose pause is over"),
    plant_earlier_waits_are_not_counted: ("mixed", 325, "waited for too long"),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_bug_is_found_and_its_seed_named(plant, monkeypatch):
    kind, first, how = PLANTS[plant]
    plant(monkeypatch.setattr)
    with pytest.raises(Violation, match=rf"seed \d+ .*({how})") as found:
        for seed in range(first, first + 400):
            try_seed(seed, kind)
    print(found.value)
