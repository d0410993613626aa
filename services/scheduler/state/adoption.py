"""Takes in the jobs and the ranks that hosts are found to be running, after a rollback."""

from collections.abc import Iterable, Sequence

from gpubus.messages.jobs import Job, Lease
from gpubus.model import job_notes
from gpubus.model.effects import Effects
from gpubus.services.scheduler.journal.changes import LeaseCounted
from gpubus.services.scheduler.state.cluster import ClusterState


def adopt(state: ClusterState, job: Job, key: str, now_s: float) -> Effects:
    """Take a running job from a host's history, as a new job or in the place of a waiting one.

    `key` is for a new job. The caller must go on to call `state.put_jobs_in_order`.
    """
    counted = _reclaim(state, job.open_leases())
    effects = state.add_adopted(job, key, now_s)
    effects += counted
    if not job.is_behind():
        effects.notes += [job_notes.granted(job, lease) for lease in job.leases]
    return effects


def adopt_ranks(state: ClusterState, job: Job, leases: Sequence[Lease], now_s: float) -> Effects:
    """Add the ranks that an elastic gang gained in the lost history."""
    effects = _reclaim(state, leases)
    for lease in leases:
        state.hosts[lease.host].add_lease(job.id, lease)
    gpu_count = job.gpus_held() + sum(map(state.gpus_of, leases))
    grown = job._replace(leases=(*job.leases, *leases), gpu_count=gpu_count)
    effects += state.resize(grown, now_s)
    return effects


def _reclaim(state: ClusterState, leases: Iterable[Lease]) -> Effects:
    """Make ready to add leases that the journal has not counted, and that may be strays."""
    effects = Effects()
    for lease in sorted(leases, key=lambda each: each.number):
        host = state.hosts[lease.host]
        if lease.number in host.strays:
            host.release(lease.number)
        if lease.number > host.last_lease:
            effects.persist.append(LeaseCounted(lease.host, lease.number))
    return effects
