"""What the end of a lease means for its job: whether it goes on, runs again or ends, and why.

A host reports how each lease ended in an `Outcome`. `end_lease` takes it through three steps:

1. If the job provably never ran, it goes back in the queue and the attempt does not count. That is
   so when a host hands a lease back, or fences a rank of a gang that was still gathering. Only a
   job that hosts keep returning as their own fault fails in the end (`health/monitor.py`).
2. The outcome is recorded in the job. A gang keeps its first failure, which makes the scheduler
   stop the other ranks. An elastic gang may go on without the rank instead (`finishers.py`).
3. Once no rank is left, the attempt is over. The job is queued again if it was fenced or preempted,
   if it failed as it started after a move, or if it failed and has retries left. Otherwise it ends,
   with a sentence that gives the reason.

So a job never runs again before every process of its last attempt is dead.
"""

from typing import NamedTuple

from gpubus.messages.jobs import Job, Lease, State
from gpubus.messages.outcomes import Outcome, Outputs
from gpubus.messages.records import MAX_NATURAL
from gpubus.model.effects import Effects
from gpubus.model.units import format_duration
from gpubus.services.scheduler.lifecycle import elastic, finishers
from gpubus.services.scheduler.lifecycle.metrics import with_metrics
from gpubus.services.scheduler.speeds.restarts import measure_stop
from gpubus.services.scheduler.state.attempts import after_an_attempt, unstarted
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.doubts import CANCELLED_OR_NOT, CANCELLER, STOPPED, with_doubt

MAX_ATTEMPTS = 10  # A job that takes its machine down must not go round the lab for ever.
START_AFTER_A_MOVE_S = 600.0  # For so long, a job that reports no steps counts as starting.
_GIVEN_BACK = "it was given back for another job while it led the gang"
_LIKELY_CAUSE = {
    "SIGKILL": " (often the kernel, when the machine is out of memory)",
    "SIGSEGV": " (a segmentation fault)",
}


class _Ending(NamedTuple):
    state: State
    reason: str | None


def end_lease(
    state: ClusterState, job: Job, lease: Lease, outcome: Outcome, at_s: float, now_s: float
) -> Effects:
    """Handle the end, at `at_s`, of one of the job's leases."""
    was_given_back = bool(job.elastic) and lease in job.leases and lease not in job.staying()
    was_gathering = job.is_gathering() and lease in job.founders()
    job = state.close_lease(job, lease)
    never_ran = _never_ran(job, outcome, was_gathering)
    if outcome.cause == "returned" and outcome.is_hosts_fault:
        hopeless = state.health.on_returned(job, lease, outcome, now_s)
        if hopeless and never_ran:
            outcome = Outcome(cause="fault", detail=hopeless, is_hopeless=True)
            never_ran = False
    elif not never_ran and not lease.is_rendezvous:
        why = "" if outcome.is_success() else _ending(job, outcome).reason
        state.health.on_end(job, lease, outcome, why or "", now_s)
    if never_ran:
        return state.requeue(job, unstarted(job), outcome.detail, now_s)

    effects = Effects()
    was_stopping = job.must_stop()
    if outcome.metrics:
        job = with_metrics(job, lease, outcome.metrics)
        outcome = outcome._replace(metrics=None)  # The job's record has them once.
    job = finishers.with_finishers(_with_outputs_and_usage(job, outcome), outcome)
    if lease.is_rendezvous:
        job = _without_its_rendezvous(job, outcome)
    elif was_given_back:
        job = _with_a_rank_given_back(job, lease, outcome, at_s)
        effects += elastic.go_on_without(state, job, lease, None, now_s)
        job = state.jobs[job.id]
    elif job.elastic and outcome.is_success():
        job = _with_outcome(_with_a_rank_finished(job), lease, outcome)
    elif not was_gathering and finishers.can_go_on_without(job, lease, outcome):
        loss = None
        if outcome.cause != "returned":
            loss = _ending(job, outcome).reason
            job = finishers.with_departure(job, lease, outcome, at_s)
        effects += elastic.go_on_without(state, job, lease, loss, now_s)
        job = state.jobs[job.id]
    else:
        job = _with_outcome(job, lease, outcome)

    if was_gathering or not job.open_ranks():
        effects += _end_attempt(state, job, at_s, now_s)
    elif job.must_stop() != was_stopping:
        effects += state.update_and_tell(job)
    else:
        effects += state.update(job)
    return effects


def end_despite_silence(state: ClusterState, job: Job, now_s: float) -> Effects:
    """End an elastic gang whose result is settled, if its only ranks left are on silent hosts."""
    assert job.elastic
    has_failed = job.outcome is not None and not job.outcome.is_success()
    has_stopped = job.must_stop() and has_failed and len(job.members()) > len(job.staying())
    if job.elastic.succeeded < job.spec.nodes and not has_stopped:
        return Effects()
    if not has_stopped and finishers.final_leader(job) in job.open_ranks():
        return Effects()  # Only the leader's own end can show that the model was saved.
    effects = Effects()
    hosts = sorted({lease.host for lease in job.open_ranks()})
    if all(state.hosts[host].is_silent() for host in hosts):
        for host in hosts:
            effects += elastic.abandon_ranks(state, state.jobs[job.id], host, "went silent", now_s)
        effects += _end_attempt(state, state.jobs[job.id], now_s, now_s)
    return effects


def hold_as_stopped(state: ClusterState, job: Job, at_s: float, now_s: float) -> Effects:
    """Queue a job that a lost history may have preempted, but hold it, in case it was cancelled."""
    again = after_an_attempt(job, STOPPED, at_s, same_folder=job.spec.preemptible)
    again = with_doubt(again, CANCELLED_OR_NOT)._replace(held=False)
    return state.requeue(job, again, STOPPED, now_s)


def _was_stopped_by_a_lost_history(state: ClusterState, job: Job, outcome: Outcome) -> bool:
    """Whether the job obeyed a stop that neither this journal nor a closing host has asked for."""
    record = state.rollback.record
    if not record or outcome.cause != "cancelled" or job.cancelled_by or job.preempted_for:
        return False
    # The date alone would not do: it may be from the clock of a head that has been replaced.
    is_new = job.submitted_at > record.report.noticed_at and job.id > record.highest_id
    if is_new and not job.lacks_environment:
        return False  # The lost history never knew this job.
    hosts = (state.hosts.get(lease.host) for lease in job.leases)
    return not any(host and host.phase == "closing" for host in hosts)


def _never_ran(job: Job, outcome: Outcome, was_gathering: bool) -> bool:
    """Whether the outcome proves that nothing of this attempt ran, and the job is still wanted."""
    if outcome.cause == "fenced":
        return was_gathering
    if outcome.cause != "returned" or job.started_at is not None or job.cancelled_by:
        return False
    return was_gathering or (len(job.leases) == 1 and not job.elastic)


def _end_attempt(state: ClusterState, job: Job, at_s: float, now_s: float) -> Effects:
    """Queue the job for another attempt if it is due one, and otherwise end it."""
    assert job.outcome is not None
    outcome = job.outcome
    if job.elastic and outcome.is_success() and (fatal := finishers.fatal_departure(job, at_s)):
        outcome = fatal.outcome
        job = job._replace(outcome=outcome, blamed=fatal.rank)
    if _was_stopped_by_a_lost_history(state, job, outcome):
        # An adopted job is no longer preemptible, whatever it was when it was stopped.
        if job.spec.preemptible or job.spec.failover or job.lacks_environment:
            return hold_as_stopped(state, job, at_s, now_s)
        job = job._replace(cancelled_by=CANCELLER)
    ending = _ending(job, outcome)
    why = ending.reason
    if why and ending.state == "failed" and outcome.cause != "time_limit":
        why = job.culprit() + why
    if why and not job.cancelled_by and (again := _next_attempt(job, outcome, why, at_s)):
        return state.requeue(job, again, again.setback, now_s)
    if job.elastic and job.started_at:
        job = job._replace(outcome=outcome._replace(run_s=max(at_s - job.started_at, 0.0)))
    return state.finish(job, ending.state, why, at_s, now_s)


def _with_a_rank_given_back(job: Job, lease: Lease, outcome: Outcome, at_s: float) -> Job:
    """Record the rank only if the stop cut short its work as the final leader."""
    if lease != finishers.final_leader(job) or outcome.is_success():
        return job
    stopped = outcome._replace(cause="fault", detail=_GIVEN_BACK)
    return finishers.with_departure(job, lease, stopped, at_s)


def _with_a_rank_finished(job: Job) -> Job:
    """Count one more rank of an elastic gang as having succeeded.

    If they all have, an earlier end of the rendezvous did no harm, and its outcome is dropped.
    """
    assert job.elastic
    gang = job.elastic._replace(succeeded=job.elastic.succeeded + 1)
    have_all = gang.succeeded >= max(len(job.leases) - len(gang.out), job.spec.nodes)
    return job._replace(elastic=gang, outcome=None if have_all else job.outcome)


def _without_its_rendezvous(job: Job, outcome: Outcome) -> Job:
    """Return the gang as failed by the end of its rendezvous, unless it was finishing anyway."""
    assert job.elastic
    if job.must_stop() or (job.elastic.succeeded and outcome.cause != "time_limit"):
        return job
    if outcome.cause in ("time_limit", "cancelled"):
        return job._replace(outcome=Outcome(cause=outcome.cause))
    why = _ending(job, outcome).reason or "it exited"
    return job._replace(
        outcome=Outcome(cause="fault", detail=f"its gang's rendezvous ended: {why}")
    )


def _next_attempt(job: Job, outcome: Outcome, why: str, at_s: float) -> Job | None:
    """Return the job as queued for a failover, a preemption or a retry. None if it is due none."""
    if outcome.cause == "fenced":
        has_more = job.attempts - job.failures - job.preemptions < MAX_ATTEMPTS
        if not has_more:
            return None
        again = after_an_attempt(job, outcome.detail or why, at_s)
        return again._replace(fenced=(*job.fenced, job.attempts))
    # A rank may fail for want of a peer that was told to stop a moment sooner.
    was_stopped = outcome.cause == "cancelled" or (job.spec.gang and outcome.cause != "time_limit")
    if job.preempted_for and was_stopped:
        return _after_a_preemption(job, at_s)
    if _has_failed_for_its_move(job, outcome, at_s):
        return _after_a_bad_move(job, why, at_s)
    if outcome.cause != "cancelled" and job.failures < job.spec.retries and not outcome.is_hopeless:
        same_folder = job.keeps_folder or job.attempts in job.resumed
        again = after_an_attempt(job, why, at_s, same_folder=same_folder)
        return again._replace(failures=job.failures + 1)
    return None


def _after_a_preemption(job: Job, at_s: float) -> Job:
    again = after_an_attempt(job, job.why_preempted(), at_s, same_folder=True)
    if job.preemption_cause == "pause":
        again = again._replace(pauses=job.pauses + 1)
    elif job.preemption_cause == "move" and job.move:
        again = again._replace(move=job.move._replace(stopped_at=at_s))
    return again._replace(preemptions=job.preemptions + 1, restart=measure_stop(job, at_s))


def _has_failed_for_its_move(job: Job, outcome: Outcome, at_s: float) -> bool:
    """Whether the job failed as it started on the GPUs that it was moved to, which may be why."""
    move = job.move_into(job.attempts)
    if move is None or move.failure or outcome.cause not in ("exited", "fault"):
        return False
    has_stepped = job.restart is not None and job.restart.start_s is not None
    return not has_stepped and at_s - (job.started_at or at_s) <= START_AFTER_A_MOVE_S


def _after_a_bad_move(job: Job, why: str, at_s: float) -> Job:
    """Return the job as queued to go back to its old model. That uses up no retry."""
    move = job.moves[-1]._replace(failure=f"it failed there as it started: {why}", has_crashed=True)
    setback = f"{why}, just after its move to {move.to_model}; it goes back to {move.from_model}"
    again = after_an_attempt(job, setback, at_s, same_folder=True)
    return again._replace(moves=(*job.moves[:-1], move))


def _with_outputs_and_usage(job: Job, outcome: Outcome) -> Job:
    """Add one lease's output files and use of resources to the job's totals."""
    if outcome.outputs:
        before = job.outputs or Outputs(files=0, size_bytes=0)
        total = Outputs(
            files=min(before.files + outcome.outputs.files, MAX_NATURAL),
            size_bytes=min(before.size_bytes + outcome.outputs.size_bytes, MAX_NATURAL),
        )
        job = job._replace(outputs=total)
    return job._replace(usage=outcome.usage.merged(job.usage)) if outcome.usage else job


def _with_outcome(job: Job, lease: Lease, outcome: Outcome) -> Job:
    """Record the outcome, unless an earlier rank's failure stands.

    A fenced rank overrides that failure, because fencing one rank is what makes the others fail.
    """
    if job.outcome and not job.outcome.is_success() and outcome.cause != "fenced":
        return job
    return job._replace(outcome=outcome, blamed=job.leases.index(lease))


def _ending(job: Job, outcome: Outcome) -> _Ending:
    """Return the state in which this outcome would end the job, and the reason to show."""
    if outcome.is_success():
        return _Ending("succeeded", None)
    how = f"; it ended on {outcome.signal}" if outcome.signal else ""
    if outcome.cause == "time_limit":
        limit = format_duration(job.spec.time_s or 0)
        why = outcome.detail or f"reached its time limit of {limit}"  # An idle limit has a detail.
        return _Ending("failed", why + how)
    if outcome.cause == "cancelled" or (job.cancelled_by and outcome.cause != "exited"):
        by = job.cancelled_by or "its host, which shut down"
        return _Ending("cancelled", f"cancelled by {by}{how}")
    why = outcome.detail or f"exited with code {outcome.exit_code}"
    if outcome.cause == "exited" and outcome.signal:
        why = f"killed by {outcome.signal}{_LIKELY_CAUSE.get(outcome.signal, '')}"
    elif outcome.cause == "fenced":
        why += f", and it has had its {MAX_ATTEMPTS} attempts"
    return _Ending("failed", why)
