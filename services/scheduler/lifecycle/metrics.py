"""Which numbers are shown as a job's metrics. A gang's are those of its lowest rank that has any.

A running job's metrics come with every beacon. They are kept with its hosts and added to listings,
and are journalled only when an attempt ends. What a host has only read in a log never takes the
place of what the job has reported, on any rank or in an earlier attempt.
"""

from gpubus.messages.jobs import Job, Lease
from gpubus.messages.outcomes import Metrics
from gpubus.services.scheduler.state.cluster import ClusterState


def with_metrics(job: Job, lease: Lease, metrics: Metrics) -> Job:
    """Record the last metrics of a lease that has ended, unless a lower rank's are recorded."""
    if lease.is_rendezvous:
        return job
    rank = job.leases.index(lease)
    if job.metrics and job.metrics.is_from_log != metrics.is_from_log:
        if metrics.is_from_log:
            return job
    elif job.metrics_rank is not None and job.metrics_rank < rank:
        return job
    return job._replace(metrics=metrics._replace(left_s=None), metrics_rank=rank)


def with_latest_metrics(state: ClusterState, job: Job) -> Job:
    """Return a running job with the metrics of its hosts' last beacons."""
    found: list[Metrics] = []  # The lowest rank's first, and an earlier attempt's last.
    for rank, lease in enumerate(job.leases):
        host = state.hosts.get(lease.host)
        if job.metrics and rank == job.metrics_rank and lease in job.members():
            found.append(job.metrics)
        elif host and rank not in job.done_on and (metrics := host.metrics.get(lease.number)):
            found.append(metrics)
    if not found:
        return job
    if job.metrics:
        found.append(job.metrics)
    return job._replace(metrics=min(found, key=lambda metrics: metrics.is_from_log))


def with_latest_usage(state: ClusterState, job: Job) -> Job:
    """Return a running job with the use of GPUs and memory that its hosts' last beacons give."""
    for lease in job.open_leases():
        if usage := state.hosts[lease.host].usage.get(lease.number):
            job = job._replace(usage=usage.merged(job.usage))
    return job
