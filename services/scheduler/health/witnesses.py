"""The jobs that can speak for a host: those that run there, or lately ran well there."""

from collections.abc import Iterator, Mapping

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Spot
from gpubus.services.scheduler.health.evidence import (
    is_on,
)

WORKED_LATELY_S = 600.0


class Witnesses:
    """Knows which running jobs have been counted as good runs, and whom each host has served."""

    def __init__(self, hosts: Mapping[str, Host], jobs: Mapping[int, Job]) -> None:
        self._hosts = hosts
        self._jobs = jobs
        self._seen_well: set[tuple[int, int]] = set()  # Running jobs, each with its attempt.
        self._worked_for: dict[str, dict[str, float]] = {}  # By host and user: the last good end.

    def on_seen_well(self, job: Job) -> None:
        self._seen_well.add((job.id, job.attempts))

    def on_good_end(self, job: Job, host: str, now_s: float) -> None:
        self._worked_for.setdefault(host, {})[job.user] = now_s

    def forget(self, job: Job) -> None:
        self._seen_well.discard((job.id, job.attempts))

    def forget_ended_jobs(self) -> None:
        self._seen_well = {each for each in self._seen_well if each[0] in self._jobs}

    def is_seen_well(self, job: Job) -> bool:
        return (job.id, job.attempts) in self._seen_well

    def running_on(self, spot: Spot) -> Iterator[Job]:
        host = self._hosts.get(spot.host)
        for job_id, lease in host.leases.values() if host else ():
            if is_on(lease, spot) and not lease.after:
                yield self._jobs[job_id]

    def users_served_by(self, host: str, well_after_s: float, now_s: float) -> set[str]:
        """Return the users with a job that has just ended well there, or has run for that long."""
        ends = self._worked_for.get(host, {})
        users = {user for user, at_s in ends.items() if now_s < at_s + WORKED_LATELY_S}
        for job in self.running_on(Spot(host)):
            if job.started_at is not None and now_s - job.started_at >= well_after_s:
                users.add(job.user)
        return users
