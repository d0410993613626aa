"""What is set aside for the jobs that are moving to faster GPUs, and which jobs might move.

A job's record says which move is under way, in `Job.move`. All else here follows from that record,
so a restart of the scheduler finds every move as it was.

A moving job has a **booking** on its new GPUs, which takes capacity as a lease does. Once the job
has been told to stop, it has one on its old GPUs too, so that it can go back there if the move
fails. Between its two attempts it still counts against its user's limit.
"""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import NamedTuple

from gpubus.messages.jobs import Job, Lease
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Constraints
from gpubus.services.scheduler.queue.quotas import Quotas


class _SetAside(NamedTuple):
    hosts: list[Host]
    gpus_charged: float


class MovingJobs:
    """`ClusterState` reports here each change to a job that has a move, and each attempt."""

    def __init__(self, hosts: Mapping[str, Host], quotas: Quotas) -> None:
        self._hosts = hosts
        self._quotas = quotas
        self._set_aside: dict[int, _SetAside] = {}
        self.job_ids: Collection[int] = self._set_aside  # Those with a move under way.
        self._newly_running: dict[int, None] = {}
        self._paths: dict[int, tuple[bytes, ...]] = {}
        # By each running job that might move: the paths that its next host must have, if any.
        self.paths: Mapping[int, tuple[bytes, ...]] = self._paths

    def on_job_changed(self, job: Job) -> None:
        """Bring the bookings and the user's quota into line with the job's record."""
        if before := self._set_aside.pop(job.id, None):
            for host in before.hosts:
                host.drop_bookings(job.id)
            self._quotas.charge(job.user, -before.gpus_charged)
        if job.move is None:
            return
        bookings = [lease for lease in _bookings_of(job) if lease.host in self._hosts]
        for lease in bookings:
            self._hosts[lease.host].add_booking(job.id, lease)
        gpus_charged = job.gpus_held() if job.state == "queued" else 0.0
        self._quotas.charge(job.user, gpus_charged)
        hosts = [self._hosts[lease.host] for lease in bookings]
        self._set_aside[job.id] = _SetAside(hosts, gpus_charged)

    def on_attempt_begun(self, job: Job) -> None:
        if job.spec.preemptible and job.spec.gpus and not job.elastic:
            self._newly_running[job.id] = None
            if job.spec.needs or job.spec.shared:
                self._paths[job.id] = Constraints(
                    shared=job.spec.shared, needs=job.spec.needs
                ).paths()

    def on_attempt_over(self, job: Job) -> None:
        self._newly_running.pop(job.id, None)
        self._paths.pop(job.id, None)

    def has_newly_running(self) -> bool:
        return bool(self._newly_running)

    def take_newly_running(self, most: int) -> list[int]:
        """Return the ids of some running jobs that might move, each once for each attempt."""
        job_ids = list(islice(self._newly_running, most))
        for job_id in job_ids:
            del self._newly_running[job_id]
        return job_ids


def _bookings_of(job: Job) -> tuple[Lease, ...]:
    assert job.move
    if job.state == "queued" or job.preemption_cause == "move":
        return (*job.move.bookings, *job.leases_of(job.move.attempt))
    return job.move.bookings
