"""What a lease's outcome means for its job: the final state, and the sentence that says why."""

from gpubus.messages.jobs import Job, Outcome, State
from gpubus.model.units import format_duration

_LIKELY_CAUSE = {
    "SIGKILL": " (often the kernel, when the machine is out of memory)",
    "SIGSEGV": " (a segmentation fault)",
}


def ending(job: Job, outcome: Outcome) -> tuple[State, str | None]:
    if outcome.is_success():
        return "succeeded", None
    if outcome.cause == "exited" and outcome.signal:
        return "failed", f"killed by {outcome.signal}{_LIKELY_CAUSE.get(outcome.signal, '')}"
    if outcome.cause == "exited":
        return "failed", outcome.detail or f"exited with code {outcome.exit_code}"
    how = f"; it ended on {outcome.signal}" if outcome.signal else ""
    if outcome.cause == "time_limit":
        return "failed", f"reached its time limit of {format_duration(job.spec.time_s or 0)}{how}"
    if outcome.cause == "fault" or (outcome.cause == "returned" and not job.cancelled_by):
        return "failed", outcome.detail
    return "cancelled", f"cancelled by {job.cancelled_by or 'its host, which shut down'}{how}"
