"""Brings one running job up to date with what the hosts have told of its leases.

Each end goes through `end_lease`, just as if its JobDone had come now. So retries, gangs and
dependants follow the usual rules. What the histories cannot say is why the lost history stopped a
lease, and the rules here choose whichever reading cannot make a job run twice.
"""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from gpubus.messages import levels
from gpubus.messages.jobs import Job, Lease
from gpubus.messages.outcomes import Outcome
from gpubus.messages.recovery import PastLease
from gpubus.model.effects import Effects
from gpubus.services.scheduler.lifecycle import elastic
from gpubus.services.scheduler.lifecycle.beacons import end_as_reported
from gpubus.services.scheduler.lifecycle.outcomes import hold_as_stopped
from gpubus.services.scheduler.recovery.claims import has_started, may_have_run
from gpubus.services.scheduler.recovery.histories import HostHistory
from gpubus.services.scheduler.state.attempts import unstarted
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.doubts import CANCELLER

_NEVER_STARTED = Outcome(
    cause="returned", detail="it had not started when the head was rolled back"
)


class _End(NamedTuple):
    lease: Lease
    outcome: Outcome
    at_s: float


class Replay:
    """Applies some hosts' histories to one job after another."""

    def __init__(
        self, state: ClusterState, histories: Mapping[str, HostHistory], now_s: float
    ) -> None:
        self._state = state
        self._histories = histories
        self._now_s = now_s

    def told(self, job: Job, lease: Lease) -> PastLease | None:
        """Return what the lease's host has told of it, if it has."""
        history = self._histories.get(lease.host)
        past = history.leases.get(lease.number) if history else None
        return past if past and past.job_id == job.id else None

    def bring_up_to_date(self, job: Job, adopted: list[Lease]) -> Effects:
        """Replay the job's open leases. `adopted` are those that the journal did not have."""
        state, now_s = self._state, self._now_s
        effects = self._record_progress(job)
        job = state.jobs[job.id]
        ends = []
        for lease in job.open_leases():
            history, past = self._histories.get(lease.host), self.told(job, lease)
            if history and past:
                if past.outcome:
                    ends.append(_End(lease, past.outcome, history.heard_s - past.ended_ago_s))
            elif not history and (lease.host in state.rollback.unreached or lease not in adopted):
                continue  # Its host will report it.
            elif job.is_gathering() or (history and history.never_had(lease.number)):
                ends.append(_End(lease, _NEVER_STARTED, now_s))
            else:
                why = f"the head was rolled back, and {lease.host} no longer knows how it ended"
                if not job.elastic or lease.is_rendezvous:
                    effects += state.finish(job, "lost", why, now_s, now_s)
                    return effects
                ends.append(_End(lease, Outcome(cause="fault", detail=why, unseen=True), now_s))
        effects += self._apply(job, ends)
        if job.id in state.jobs and state.jobs[job.id].state == "running":
            effects += self._confirm(state.jobs[job.id])
        return effects

    def _record_progress(self, job: Job) -> Effects:
        """Take up the job's start, its gang's go, and any longer time limit that its hosts have."""
        state = self._state
        effects = Effects()
        for lease in job.open_ranks():
            history, past = self._histories.get(lease.host), self.told(job, lease)
            if not (history and past):
                continue
            held = history.held(lease.number)
            if job.meeting and held and held.port and not job.meeting.port:
                job = job._replace(meeting=job.meeting._replace(port=held.port))
            may_have_gone = may_have_run(past) and not self._has_an_unready_founder(job)
            if job.meeting and job.is_gathering() and (has_started(past) or may_have_gone):
                effects += state.on_meeting_changed(job, job.meeting._replace(go=True))
                job = state.jobs[job.id]
            if start := past.start or (past.outcome and past.outcome.start):
                ago_s = held.running_s if held and held.start else past.granted_ago_s
                job = state.on_started(job, start, history.heard_s - ago_s)
            can_retime = levels.JOB_UPDATES.is_known_at(history.beacon.inventory.level)
            if held and can_retime and (held.time_s or inf) > (job.spec.time_s or inf):
                job = job._replace(spec=job.spec._replace(time_s=held.time_s))
        effects += state.update(job)
        return effects

    def _has_an_unready_founder(self, job: Job) -> bool:
        """Whether a rank has yet to reach its gang's port, so that none was ever told to go."""
        for lease in job.founders():
            history = self._histories.get(lease.host)
            held = history.held(lease.number) if history else None
            if held and not (held.start or held.port):
                return True
        return False

    def _apply(self, job: Job, ends: list[_End]) -> Effects:
        state, now_s = self._state, self._now_s
        if job.is_gathering() or (job.term_s and not job.started_at):
            # Such a lease is also stopped when its job goes back in the queue.
            ends = [_as_never_started(end) for end in ends]
        effects = Effects()
        if given_back := _ranks_given_back(job, ends):
            effects += elastic.give_back(state, job, given_back, now_s)
            job = state.jobs[job.id]
        staying = [end for end in ends if end.lease not in given_back]
        outcomes = [end.outcome for end in staying if not end.lease.is_rendezvous]
        failures = [outcome for outcome in outcomes if not outcome.is_success()]
        stops = [outcome for outcome in failures if outcome.cause == "cancelled"]
        is_over = not set(job.open_ranks()).difference(end.lease for end in ends)
        gave_ranks_back = bool(job.elastic) and len(failures) < len(outcomes)
        if stops and is_over and not job.must_stop() and not gave_ranks_back:
            if job.spec.failover or self._was_preemptible(job):
                effects += self._hold_as_stopped(job, ends)
                return effects
            if len(stops) == len(failures):
                effects += state.update(job._replace(cancelled_by=CANCELLER))
        for end in sorted(ends, key=lambda end: (end in staying, _cause_before_effect(end))):
            held = state.hosts[end.lease.host].leases.get(end.lease.number)
            if held and held.job_id == job.id:
                job = state.jobs[job.id]
                effects += end_as_reported(state, job, held.lease, end.outcome, end.at_s, now_s)
        return effects

    def _was_preemptible(self, job: Job) -> bool:
        """Whether the job was preemptible when it was granted.

        An earlier recovery may have adopted the job, which is then no longer preemptible.
        """
        told = (self.told(job, lease) for lease in job.open_leases())
        specs = [job.spec, *(past.spec for past in told if past and past.spec)]
        return any(spec.preemptible for spec in specs)

    def _hold_as_stopped(self, job: Job, ends: list[_End]) -> Effects:
        for end in ends:
            job = self._state.close_lease(job, end.lease)
        return hold_as_stopped(self._state, job, max(end.at_s for end in ends), self._now_s)

    def _confirm(self, job: Job) -> Effects:
        """Decide whether a job that still has leases may have had a later attempt elsewhere."""
        state, now_s = self._state, self._now_s
        leases = job.open_leases()
        waits_to_start = job.is_gathering() or (job.term_s and not job.started_at)
        is_told = any(self.told(job, lease) for lease in leases)
        if job.doubt and waits_to_start and is_told and not job.cancelled_by:
            # The lost history may have given up on these leases, which must not start now.
            return state.requeue(job, unstarted(job), _NEVER_STARTED.detail, now_s)
        if not any(lease.host in state.rollback.unreached for lease in leases):
            job = job._replace(doubt=None)
        if job.lacks_environment:  # Preempting it would end it for good.
            job = job._replace(spec=job.spec._replace(preemptible=False))
        return state.amend(job) if job != state.jobs[job.id] else Effects()


def _ranks_given_back(job: Job, ends: list[_End]) -> list[Lease]:
    """Return the spare ranks of an elastic gang that were stopped while another rank went on."""
    if not job.elastic or job.must_stop():
        return []
    ranks = [end for end in ends if not end.lease.is_rendezvous]
    own_ends_s = [end.at_s for end in ranks if end.outcome.cause != "cancelled"]
    went_on_until_s = inf if job.elastic.succeeded else max(own_ends_s, default=-inf)
    spare = job.leases[job.spec.nodes :]
    return [
        end.lease
        for end in ranks
        if end.outcome.cause == "cancelled" and end.lease in spare and end.at_s < went_on_until_s
    ]


def _cause_before_effect(end: _End) -> tuple[bool, bool, float]:
    """Put last the leases that were stopped, since that follows from the other ranks' ends."""
    was_stopped = end.outcome.cause == "cancelled"
    return was_stopped, was_stopped and end.lease.is_rendezvous, end.at_s


def _as_never_started(end: _End) -> _End:
    return end._replace(outcome=_NEVER_STARTED) if end.outcome.cause == "cancelled" else end
