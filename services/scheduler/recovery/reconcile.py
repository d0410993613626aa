"""Puts into the journal what some hosts' histories say that it lacks.

The steps are the same for the hosts that answer at once, and for one that comes back a day later:

1. A running job of which a history shows a later attempt goes back in the queue.
2. The leases that the journal has open are replayed: each runs still, or has ended.
3. Each job's latest attempt is **adopted** from its origin, and then replayed in the same way.
4. A lease with no origin, as on a host of release 0.3, is adopted if it is a job's only one.

A lease that is left over is a stray, and its host is told to stop it. That is right for a job that
has ended or that runs elsewhere. Any other is **spared**: it keeps its GPUs until it ends.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpubus.messages.jobs import Doubt, Job, Lease
from gpubus.model.effects import Effects, warning
from gpubus.services.scheduler.admission.admit import MAX_KEY_CHARS
from gpubus.services.scheduler.recovery.claims import (
    UNKNOWN_SPEC,
    Attempt,
    Claim,
    first_lease_of,
    may_have_run,
)
from gpubus.services.scheduler.recovery.histories import HostHistory
from gpubus.services.scheduler.recovery.replay import Replay
from gpubus.services.scheduler.state.adoption import adopt, adopt_ranks
from gpubus.services.scheduler.state.attempts import unstarted
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.doubts import Suspects, with_doubt


class Reconciliation:
    """One pass through the steps. Its public fields then say what it found."""

    def __init__(
        self, state: ClusterState, histories: Mapping[str, HostHistory], now_s: float
    ) -> None:
        assert state.rollback.record
        self.changed: set[int] = set()  # The ids of the jobs whose attempts were adopted or ended.
        self.found = 0  # How many jobs were new to the journal.
        self.spared: list[tuple[str, int]] = []
        self._state = state
        self._histories = histories
        self._now_s = now_s
        self._replay = Replay(state, histories, now_s)
        self._suspects = Suspects(state.rollback.record.suspects)
        self._displaced: set[str] = set()  # The keys of the jobs whose ids now mean other jobs.

    def run(self, attempts: Sequence[Attempt], claims: Sequence[Claim]) -> Effects:
        state = self._state
        effects = Effects()
        grown: dict[int, list[Lease]] = {}
        for attempt in attempts:
            job = state.jobs.get(attempt.job.id)
            if job and job.state == "running" and self._is_the_same_job(attempt):
                if ranks := _ranks_added(job, attempt.job):
                    grown[job.id] = ranks
                    effects += adopt_ranks(state, job, ranks, self._now_s)
                elif self._is_later(attempt, job):
                    effects += state.take_back(job, unstarted(job), self._now_s)
        for job_id in self._running_on_these_hosts():
            if (job := state.jobs.get(job_id)) and job.state == "running":
                effects += self._replay.bring_up_to_date(job, grown.get(job_id, []))
                if job_id not in state.jobs:
                    self.changed.add(job_id)
        for attempt in attempts:
            if self._is_the_same_job(attempt):
                effects += self._adopt_if_new(attempt)
            else:
                self._displaced.add(attempt.key)
        effects += self._take_the_rest(claims)
        state.put_jobs_in_order()
        return effects

    def _is_the_same_job(self, attempt: Attempt) -> bool:
        """Whether the id still means that job. It may not, if the rollback was noticed late."""
        job = self._state.job(attempt.job.id)
        if job is None:
            return True
        keys = (attempt.key, _own_key(job.id))
        return job.user == attempt.job.user and self._state.key_of(job.id) in keys

    def _is_later(self, attempt: Attempt, job: Job) -> bool:
        """Whether the attempt came after the one that the journal has as running."""
        assert self._state.rollback.record
        if first_lease_of(attempt.job) == first_lease_of(job):
            return False
        if not (self._state.rollback.record.report.is_asking or job.doubt):
            return False  # It has been seen running, or was released, since the rollback.
        if attempt.job.attempts != job.attempts:
            return attempt.job.attempts > job.attempts
        # Of two attempts with one number, the earlier was given up before it began.
        told = [self._replay.told(job, lease) for lease in job.leases]
        if job.started_at or any(past and may_have_run(past) for past in told):
            return False
        return attempt.may_have_run or (attempt.job.granted_at or 0) > (job.granted_at or 0)

    def _running_on_these_hosts(self) -> list[int]:
        """Return the jobs by their leases' numbers, so that each is after any that it waits for."""
        hosts = (self._state.hosts[name] for name in self._histories)
        held = (entry for host in hosts for _, entry in sorted(host.leases.items()))
        return list(dict.fromkeys(entry.job_id for entry in held))

    def _adopt_if_new(self, attempt: Attempt) -> Effects:
        known = self._state.job(attempt.job.id)
        if known and (known.state != "queued" or known.attempts >= attempt.job.attempts):
            return Effects()
        return self._adopt(attempt.job, known, attempt.key)

    def _adopt(self, job: Job, known: Job | None, key: str) -> Effects:
        """Take a running job in the place of `known`, or as a new one, and replay its leases."""
        state, now_s = self._state, self._now_s
        effects = Effects()
        if known:
            job = job._replace(
                spec=known.spec,
                doubt=known.doubt._replace(was_held=False) if known.doubt else None,
                cancelled_by=job.cancelled_by or known.cancelled_by,
                lacks_environment=known.lacks_environment,
            )
        else:
            self.found += 1
            job = job._replace(spec=job.spec._replace(notify=False), lacks_environment=True)
            job = with_doubt(job, self._suspects.doubt_about(job.spec))
            if (twin_id := state.job_id_of(job.user, key)) is not None:
                effects += self._end_twin(twin_id, job)
                key = _own_key(job.id)
        job = job._replace(
            leases=tuple(self._as_it_stands(job, lease) for lease in job.leases),
            granted_at=min(job.granted_at or now_s, now_s),
            held=False,
        )
        self.changed.add(job.id)
        effects += adopt(state, job, key, now_s)
        effects += self._replay.bring_up_to_date(job, job.open_leases())
        return effects

    def _end_twin(self, twin_id: int, job: Job) -> Effects:
        """End the job that a resent request made, now that the request's first job is found."""
        twin = self._state.jobs.get(twin_id)
        if twin is None or twin.state != "queued":
            return Effects()
        why = f"the same request was accepted before a rollback, as job {job.id}"
        return self._state.finish(twin, "cancelled", why, self._now_s, self._now_s)

    def _as_it_stands(self, job: Job, lease: Lease) -> Lease:
        """Return the lease as an ordinary one, unless it still waits for another on its GPUs."""
        if not lease.after:
            return lease
        past = self._replay.told(job, lease)
        others = self._state.hosts[lease.host].leases.values()
        has_one_ahead = any(each.lease.gpus == lease.gpus for each in others)
        if has_one_ahead and not (past and may_have_run(past)):
            return lease
        return lease._replace(after=0, patience_s=0.0)

    def _take_the_rest(self, claims: Sequence[Claim]) -> Effects:
        """Adopt or spare the leases that have no origin, and spare those whose ids were reused."""
        effects = Effects()
        rest = [claim for claim in claims if self._is_left_over(claim)]
        open_leases = Counter(claim.job_id() for claim in rest if not claim.past.outcome)
        for claim in rest:
            job = self._state.job(claim.job_id())
            is_another_job = bool(claim.origin or (job and job.user != claim.past.user))
            if job and job.id not in self._state.jobs and not is_another_job:
                continue  # The job has ended, so the lease is rightly a stray.
            is_its_only_lease = not is_another_job and open_leases[claim.job_id()] < 2
            if is_its_only_lease and self._can_adopt(claim, job):
                effects += self._adopt(self._job_from(claim, job), job, _own_key(claim.job_id()))
                continue
            host, number = claim.past.lease.host, claim.past.lease.number
            if job and not is_another_job:
                why = f"it has run on {host}, which cannot tell how that went"
                effects += self._state.amend(with_doubt(job, Doubt(why=why)))
            if claim.past.outcome is None and claim.past.start and not _may_never_end(claim):
                self.spared.append((host, number))
                effects.notes.append(warning("lease_spared", job=claim.job_id(), host=host))
        return effects

    def _is_left_over(self, claim: Claim) -> bool:
        """Whether the lease may have run, and neither the journal nor an origin accounts for it."""
        lease = claim.past.lease
        if not claim.may_matter():
            return False
        if claim.origin:
            return claim.origin.key in self._displaced
        job = self._state.job(claim.job_id())
        if job is None:
            return True
        leases = [*job.leases, *(each for attempt in job.earlier for each in attempt)]
        if job.elastic:
            leases.append(job.elastic.rendezvous)
        return not any((each.host, each.number) == (lease.host, lease.number) for each in leases)

    def _can_adopt(self, claim: Claim, job: Job | None) -> bool:
        """Whether to take a host's bare word. It is taken only for a job that it could have had."""
        if job is None:  # One that has yet to start may be a rank, and wait for its gang for ever.
            has_begun = bool(claim.past.start or claim.past.outcome)
            return has_begun and self._state.rollback.was_skipped(claim.job_id())
        host = claim.history.suspect._replace(inventory=claim.history.beacon.inventory)
        could_run = Suspects([host]).doubt_about(job.spec) is not None
        return could_run and job.state == "queued" and not job.spec.gang

    def _job_from(self, claim: Claim, known: Job | None) -> Job:
        past = claim.past
        granted_at = claim.history.heard_s - max(past.granted_ago_s, past.ended_ago_s)
        if past.outcome and past.outcome.run_s and not past.granted_ago_s:
            granted_at -= past.outcome.run_s
        spec = past.spec or UNKNOWN_SPEC._replace(gpus=len(past.lease.gpus))
        if held := claim.history.held(past.lease.number):
            spec = spec._replace(time_s=held.time_s)
        job = known or Job(
            id=past.job_id,
            user=past.user,
            spec=spec._replace(gang=None, nodes=1, max_nodes=0, after=(), after_any=(), inputs=()),
            submitted_at=granted_at,
        )
        return job._replace(
            state="running",
            attempts=max(job.attempts + 1, min(past.attempt, job.attempts + job.spec.retries + 1)),
            leases=(past.lease._replace(is_rendezvous=False),),
            granted_at=max(granted_at, job.submitted_at),
            term_s=self._state.config.failover_term_s if job.spec.failover else None,
        )


def _ranks_added(job: Job, later: Job) -> list[Lease]:
    """Return the ranks that an elastic gang has gained since the journal's record of it."""
    if job.elastic and later.leases[: len(job.leases)] == job.leases:
        return list(later.leases[len(job.leases) :])
    return []


def _may_never_end(claim: Claim) -> bool:
    """Whether the lease may be a rendezvous, which runs until it is stopped. Its ranks go on."""
    lease = claim.past.lease
    return lease.is_rendezvous or (claim.origin is None and not lease.gpus)


def _own_key(job_id: int) -> str:
    """Return a key for a job whose own is unknown or taken. It is too long to be a client's."""
    return f"adopted {job_id}".ljust(MAX_KEY_CHARS + 1)
