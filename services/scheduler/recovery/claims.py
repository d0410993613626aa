"""Sorts the leases in the hosts' histories by job, and finds each job's latest attempt."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.messages.recovery import PastLease
from gpubus.messages.specs import JobSpec
from gpubus.services.scheduler.journal.seals import Seals
from gpubus.services.scheduler.recovery.histories import HostHistory
from gpubus.services.scheduler.state.origins import Origin, opened_origin

UNKNOWN_SPEC = JobSpec(argv=(b"(not known)",), name="adopted")


class Claim(NamedTuple):
    """A host's word that it had a lease of a job. With an origin, the scheduler's seal backs it."""

    history: HostHistory
    past: PastLease
    origin: Origin | None

    def job_id(self) -> int:
        return self.origin.job.id if self.origin else self.past.job_id

    def may_matter(self) -> bool:
        """Whether the lease is open, or may have run."""
        return self.past.outcome is None or may_have_run(self.past)


class Attempt(NamedTuple):
    """The latest attempt of a job that any history shows."""

    job: Job  # As the scheduler had it when it last sent one of the attempt's grants.
    key: str
    commits: int
    may_have_run: bool


def has_started(past: PastLease) -> bool:
    return bool(past.start or (past.outcome and past.outcome.start))


def may_have_run(past: PastLease) -> bool:
    """Whether a lease has started, or has ended in a way that does not show that it never did."""
    ended_otherwise = past.outcome and past.outcome.cause not in ("returned", "cancelled")
    return has_started(past) or bool(ended_otherwise)


def claims_in(histories: Iterable[HostHistory], seals: Seals | None) -> Iterator[Claim]:
    for history in histories:
        host = history.suspect.name
        for number, past in sorted(history.leases.items()):
            if past.lease.is_build:  # It says nothing of whether its job ran.
                continue
            origin = opened_origin(seals, host, number, past.origin) if seals else None
            yield Claim(history, past._replace(lease=past.lease._replace(host=host)), origin)


def latest_attempts(claims: Iterable[Claim]) -> list[Attempt]:
    """Return one attempt for each job that has a sealed claim, in the order of their grants."""
    # These two are by id and key, since a rollback that was noticed late may have reused an id.
    latest: dict[tuple[int, str], Attempt] = {}
    specs: dict[tuple[int, str], JobSpec] = {}
    started: set[tuple[str, int]] = set()  # Attempts, each by its first lease.
    sealed = [(claim.past, claim.origin) for claim in claims if claim.origin]
    for past, origin in sealed:
        if may_have_run(past) and not past.lease.is_rendezvous:
            started.add(first_lease_of(origin.job))
        if past.spec and not past.lease.is_rendezvous:  # A rendezvous has a command of its own.
            specs[origin.job.id, origin.key] = past.spec
    for _, origin in sealed:
        which = (origin.job.id, origin.key)
        job = origin.job._replace(spec=specs.get(which, UNKNOWN_SPEC))
        attempt = Attempt(job, origin.key, origin.commits, first_lease_of(job) in started)
        latest[which] = max(latest.get(which, attempt), attempt, key=_lateness)
    return sorted(latest.values(), key=lambda each: (each.commits, each.job.leases[0].number))


def first_lease_of(job: Job) -> tuple[str, int]:
    """Return what tells an attempt from every other. Its number does not, if it never began."""
    return job.leases[0].host, job.leases[0].number


def _lateness(attempt: Attempt) -> tuple[int, bool, int, int]:
    job = attempt.job
    return job.attempts, attempt.may_have_run, attempt.commits, len(job.leases)
