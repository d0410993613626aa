"""Says whether a running job would gain enough by a move, and so whether it may make one.

A move must pass three tests:

1. The new model is `LEAST_SPEEDUP` times as fast for the job, and is probably faster even allowing
   for what is not known of the speeds.
2. The time that the job is expected to save is `GAIN_PER_COST` times the cost of its restart.
3. The job has not moved away from that model before. So it never goes back and forth, however
   much the estimates of its speeds may swing.
"""

from math import hypot, log
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.granting.preemption import can_come_back
from gpubus.services.scheduler.speeds.knowledge import Estimate
from gpubus.services.scheduler.state.cluster import ClusterState

LEAST_SPEEDUP = 1.3
GAIN_PER_COST = 3.0
CAUTION = 0.5  # In standard deviations: the doubt that a speedup must outweigh.
MOST_MOVES = 6  # Of one job, the failed ones included.
MOST_FAILED_MOVES = 2
AGE_AT_NEXT_LOOK = 1.5  # A job that outlasts its expected end may have much longer to go.


class Gain(NamedTuple):
    """What a move would save a job, and what it would cost."""

    saved_s: float
    cost_s: float
    run_s: float  # How long the job would then run on its new GPUs.

    def is_worthwhile(self) -> bool:
        return self.saved_s >= GAIN_PER_COST * self.cost_s


def faster_models(job: Job, estimate: Estimate) -> dict[str, float]:
    """Return the models that a running job may move to, each with its speedup."""
    if job.starts_over() or (job.moves and _has_moved_enough(job)):
        return {}
    if not job.gpu_models or any(model not in estimate.speeds for model in job.gpu_models):
        return {}
    present = slowest_model(job, estimate)
    left_behind = {move.from_model for move in job.moves if not move.failure}
    faster = {}
    for model, speed in estimate.speeds.items():
        speedup = speed / estimate.speeds[present]
        if speedup < LEAST_SPEEDUP:
            break
        doubt = hypot(log(estimate.uncertainties[model]), log(estimate.uncertainties[present]))
        if model not in left_behind and log(speedup) >= CAUTION * doubt:
            faster[model] = speedup
    return faster


def slowest_model(job: Job, estimate: Estimate) -> str:
    """Return the model that sets a running job's pace."""
    return min(job.gpu_models, key=lambda model: estimate.speeds.get(model, 1.0))


def _has_moved_enough(job: Job) -> bool:
    failed = [move for move in job.moves if move.failure]
    has_crashed = any(move.has_crashed for move in failed)
    return has_crashed or len(failed) >= MOST_FAILED_MOVES or len(job.moves) >= MOST_MOVES


def may_be_stopped(state: ClusterState, job: Job) -> bool:
    """Whether the job runs undisturbed on hosts that are heard from, and could be started again."""
    if job.state != "running" or job.must_stop() or job.done_on or job.is_gathering():
        return False
    if job.lacks_environment or job.doubt:  # A rollback has lost what another attempt needs.
        return False
    are_heard = all(state.hosts[lease.host].is_live() for lease in job.leases)
    return are_heard and can_come_back(state, job)


def settled_at_s(state: ClusterState, job: Job, now_s: float) -> float:
    """Return when the job will have run for long enough to be moved.

    A job that reports its total has begun its work, and says how much is left. Of any other, only
    a guess is known. It must first run for as long as a restart takes, so that a job which turns
    out to be short is at worst made twice as long.
    """
    times = state.config.move_times
    started_s = now_s if job.started_at is None else job.started_at
    if job.moves and job.moves[-1].failure:
        return max(job.moves[-1].at, started_s) + times.rest_after_failure_s
    if state.predictor.reported_end_s(job) is not None:
        return started_s
    if job.spec.estimate_s is not None:
        return started_s + times.least_run_s
    return started_s + max(state.restarts.cost_s(job, now_s), times.least_run_s)


def gain_of(state: ClusterState, job: Job, speedup: float, now_s: float) -> Gain:
    """Return the gain of a move that needs no copy of the job's folder."""
    age_s = job.attempt_s(now_s)
    left_s = max(state.predictor.expect_s(job, age_s, now_s) - age_s, 0.0)
    run_s = left_s / speedup
    return Gain(saved_s=left_s - run_s, cost_s=state.restarts.cost_s(job, now_s), run_s=run_s)


def next_look_s(state: ClusterState, job: Job, now_s: float) -> float:
    """Return when a job that should stay for now may have become worth moving."""
    wait_s = (AGE_AT_NEXT_LOOK - 1) * job.attempt_s(now_s)
    return now_s + max(wait_s, state.config.move_times.least_run_s)
