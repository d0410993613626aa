"""Grants very short jobs ahead of their turn, so that a GPU never waits for the scheduler.

A lease that is **granted ahead** waits on its host, and starts the moment that the lease before it
on the same GPUs ends. This is done only while all the queued jobs have one user, shape and
priority, which leaves a queue order nothing to choose. A host hands back a lease whose turn is slow
to come, so a wrong prediction costs little.
"""

from gpubus.messages.jobs import Job, Lease
from gpubus.model.effects import Effects
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.queue.lanes import LaneKey
from gpubus.services.scheduler.state.cluster import ClusterState

MOST_GRANTED_AHEAD = 16  # On the same GPUs.
PATIENCE = 5  # A lease waits on its host for this many times `grant_ahead` at most.


def grant_ahead(state: ClusterState, now_s: float) -> Effects:
    """Grant ahead on the GPUs where a job has just run to its end.

    Those GPUs get one job each in turn, so that the jobs start in about the queue's order.
    """
    effects = Effects()
    key = state.queue.only_key()
    if key is None or not key.shape.gpus or key.shape.resources.gpu_memory_bytes:
        return effects
    tails = [
        (host, last)
        for host, gpus in state.just_freed
        if (last := _lease_to_follow(state, host, gpus, key))
    ]
    while tails and state.queue:
        host, last = tails.pop(0)
        state.queue.rescore(now_s)
        job = state.queue.shapes[key.shape][0].head
        has_room = host.count_granted_ahead(last.gpus) < _depth(state, job)
        if has_room and state.health.steering.may_line_up(job, host, last.gpus):
            lease = host.next_lease(last.gpus, key.shape)._replace(
                after=last.number, patience_s=PATIENCE * state.config.grant_ahead_s
            )
            effects += state.grant_ahead(job, lease, now_s)
            tails.append((host, lease))
    return effects


def _lease_to_follow(
    state: ClusterState, host: Host, gpus: tuple[int, ...], key: LaneKey
) -> Lease | None:
    """Return the last lease on those GPUs, if a queued job may be granted to follow it."""
    if not (host.inventory.lines_up and host.is_open() and host.suits(key.shape)):
        return None
    on_those_gpus = [entry for entry in host.leases.values() if entry.lease.gpus == gpus]
    if not on_those_gpus:
        return None
    last = on_those_gpus[-1]
    job = state.jobs[last.job_id]
    if not _depth(state, job) or job.must_stop():
        return None
    is_alike = key == LaneKey(job.user, state.queue.shape_of(job), job.spec.priority)
    return last.lease if is_alike and host.would_free(gpus) else None


def _depth(state: ClusterState, job: Job) -> int:
    """Return how many jobs like this one may wait on a host for the same GPUs."""
    spec = job.spec
    if spec.gang or spec.nodes > 1 or spec.failover or spec.preemptible:
        return 0
    run_s = max(state.predictor.measured_s(job), spec.estimate_s or 0)
    if not run_s:
        return MOST_GRANTED_AHEAD
    return int(min(state.config.grant_ahead_s / run_s, MOST_GRANTED_AHEAD))
