"""What a lease's end means for its job: the next move, and the sentence that says why."""

from gpubus.messages.jobs import Job, Lease, Outcome, Outputs, State
from gpubus.model.effects import Effects
from gpubus.model.units import format_duration
from gpubus.services.scheduler.state import ClusterState

MAX_ATTEMPTS = 10  # A job that takes its machine down must not go round the lab for ever.
_LIKELY_CAUSE = {
    "SIGKILL": " (often the kernel, when the machine is out of memory)",
    "SIGSEGV": " (a segmentation fault)",
}


def end_lease(
    state: ClusterState, job: Job, lease: Lease, outcome: Outcome, at_s: float
) -> Effects:
    job = state.close_lease(job, lease)
    unstarted = (job.is_gathering() or len(job.leases) == 1) and job.started_at is None
    if outcome.cause == "returned" and unstarted and not job.cancelled_by:
        return state.requeue(job, outcome.detail)
    if job.is_gathering() and outcome.cause == "fenced":
        return state.requeue(job, outcome.detail)
    stopping = job.must_stop()
    job = _with_outcome(job, lease, outcome)
    assert job.outcome is not None
    if job.open_leases() and not job.is_gathering():
        return state.change(job) if stopping == job.must_stop() else state.change_and_tell(job)
    if job.outcome.cause == "fenced" and not job.cancelled_by and job.attempts < MAX_ATTEMPTS:
        return state.requeue(job, job.outcome.detail, it_ran=True)
    return state.finish(job, *_ending(job, job.outcome), at_s)


def _with_outcome(job: Job, lease: Lease, outcome: Outcome) -> Job:
    """A gang's first failure counts, unless a rank is fenced: that makes the others fail."""
    if outcome.outputs:
        before = job.outputs or Outputs(0, 0)
        job = job._replace(outputs=Outputs(*map(sum, zip(before, outcome.outputs, strict=True))))
    if job.outcome and not job.outcome.is_success() and outcome.cause != "fenced":
        return job
    return job._replace(outcome=outcome, blamed=job.leases.index(lease))


def _ending(job: Job, outcome: Outcome) -> tuple[State, str | None]:
    if outcome.is_success():
        return "succeeded", None
    how = f"; it ended on {outcome.signal}" if outcome.signal else ""
    if outcome.cause == "time_limit":
        return "failed", f"reached its time limit of {format_duration(job.spec.time_s or 0)}{how}"
    if outcome.cause == "cancelled" or (job.cancelled_by and outcome.cause != "exited"):
        return "cancelled", f"cancelled by {job.cancelled_by or 'its host, which shut down'}{how}"
    why = outcome.detail or f"exited with code {outcome.exit_code}"
    if outcome.cause == "exited" and outcome.signal:
        why = f"killed by {outcome.signal}{_LIKELY_CAUSE.get(outcome.signal, '')}"
    elif outcome.cause == "fenced":
        why += f", and it has had its {MAX_ATTEMPTS} attempts"
    return "failed", job.culprit() + why
