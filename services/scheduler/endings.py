"""What a lease's end means for its job: the next move, and the sentence that says why."""

from gpubus.messages.jobs import Job, Lease, Outcome, Outputs, State
from gpubus.model.effects import Effects
from gpubus.model.units import format_duration
from gpubus.services.scheduler.attempts import after_an_attempt, unstarted
from gpubus.services.scheduler.state import ClusterState

MAX_ATTEMPTS = 10  # A job that takes its machine down must not go round the lab for ever.
_LIKELY_CAUSE = {
    "SIGKILL": " (often the kernel, when the machine is out of memory)",
    "SIGSEGV": " (a segmentation fault)",
}


def end_lease(
    state: ClusterState, job: Job, lease: Lease, outcome: Outcome, at_s: float, now_s: float
) -> Effects:
    job = state.close_lease(job, lease)
    has_not_run = (job.is_gathering() or len(job.leases) == 1) and job.started_at is None
    if outcome.cause == "returned" and has_not_run and not job.cancelled_by:
        return state.requeue(job, unstarted(job), outcome.detail, now_s)
    if job.is_gathering() and outcome.cause == "fenced":
        return state.requeue(job, unstarted(job), outcome.detail, now_s)
    stopping = job.must_stop()
    job = _with_outcome(job, lease, outcome)
    assert job.outcome is not None
    if job.open_leases() and not job.is_gathering():
        return state.change(job) if stopping == job.must_stop() else state.change_and_tell(job)
    ending, why = _ending(job, job.outcome)
    if why and not job.cancelled_by and (again := _next_attempt(job, job.outcome, why, at_s)):
        return state.requeue(job, again, again.setback, now_s)
    return state.finish(job, ending, why, at_s, now_s)


def _next_attempt(job: Job, outcome: Outcome, why: str, at_s: float) -> Job | None:
    if outcome.cause == "fenced":
        has_more = job.attempts - job.failures - job.preemptions < MAX_ATTEMPTS
        return after_an_attempt(job, outcome.detail or why, at_s) if has_more else None
    # A rank may fail for want of a peer that was told to stop a moment sooner.
    was_stopped = outcome.cause == "cancelled" or (job.spec.gang and outcome.cause != "time_limit")
    if job.preempted_for and was_stopped:
        setback = f"preempted for job {job.preempted_for}"
        again = after_an_attempt(job, setback, at_s, same_folder=True)
        return again._replace(preemptions=job.preemptions + 1)
    if outcome.cause != "cancelled" and job.failures < job.spec.retries:
        again = after_an_attempt(job, why, at_s, same_folder=job.attempts in job.resumed)
        return again._replace(failures=job.failures + 1)
    return None


def _with_outcome(job: Job, lease: Lease, outcome: Outcome) -> Job:
    """A gang's first failure counts, unless a rank is fenced: that makes the others fail."""
    if outcome.outputs:
        before = job.outputs or Outputs(0, 0)
        job = job._replace(outputs=Outputs(*map(sum, zip(before, outcome.outputs, strict=True))))
    if outcome.usage:
        job = job._replace(usage=outcome.usage.merged(job.usage))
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
