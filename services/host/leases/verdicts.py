"""Corrects a keeper's outcome where the host knows better why the job ended.

A verdict is the host's own reason for stopping a job. The keeper sees only a cancel, so the verdict
is kept in the lease's record, and replaces the cause once the job has ended.
"""

from gpubus.messages.outcomes import Outcome, Usage
from gpubus.services.host.records import LeaseRecord

KEEPER_MARGIN_S = 1.0  # How far from a time limit a keeper may be, and still count as applying it.
_NOT_RAISED = "its time limit could not be raised: it was too late, or an older release started it"


def is_overdue(lease: LeaseRecord, running_s: float) -> bool:
    """Return whether the job has outrun a changed time limit, which its keeper has not applied.

    A keeper of release 0.2 knows only the limit that it started with.
    """
    if not lease.amended or not lease.time_s:
        return False
    return running_s > lease.time_s + KEEPER_MARGIN_S


def final_outcome(lease: LeaseRecord, outcome: Outcome, boot: str, closing: bool) -> Outcome:
    """Return the outcome to report. `boot` and `closing` describe the host as it is now."""
    verdict = lease.verdict
    if verdict and verdict.took_too_much_memory:  # The detail has the job's final peak already.
        return outcome if outcome.is_success() else outcome._replace(cause=verdict.cause)
    if verdict and (verdict.cause == "fault" or outcome.cause == "cancelled"):
        is_hopeless = outcome.is_hopeless or verdict.is_hopeless
        return outcome._replace(cause=verdict.cause, detail=verdict.detail, is_hopeless=is_hopeless)
    if outcome.cause == "time_limit" and _ended_before_new_limit(lease, outcome):
        usage = outcome.usage or Usage()
        return outcome._replace(usage=usage._replace(warning=_NOT_RAISED))
    # A job with failover is `fenced` if its host went down under it, so that it can run elsewhere.
    if lease.term_s and outcome.cause == "fault" and lease.boot != boot:
        return outcome._replace(cause="fenced")
    if lease.term_s and outcome.cause == "cancelled" and closing:
        return outcome._replace(cause="fenced", detail="its host shut down")
    return outcome


def _ended_before_new_limit(lease: LeaseRecord, outcome: Outcome) -> bool:
    if not lease.amended or not lease.time_s:
        return False
    return (outcome.run_s or 0) + KEEPER_MARGIN_S < lease.time_s
