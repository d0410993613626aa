"""What becomes of a host whose beacons stop, and of its jobs.

After `silent_after` the host is silent, and gets no new job. Its jobs may well be running, so they
are not started elsewhere. After `lost_after` more, they end as lost.

A job with `--failover` is the exception. Its lease has a term, and its keeper kills it unless the
lease is renewed. So after `fence_s` of silence the job is certainly dead, and can run again.
That is not so on a host that has been unreached since a rollback. The job may have ended there, or
another head may still be renewing it, so it is treated like any other.
"""

from collections.abc import Container
from math import inf

from gpubus.messages.jobs import Job
from gpubus.messages.outcomes import Outcome
from gpubus.model.effects import Effects, warning
from gpubus.model.units import format_duration
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.lifecycle import elastic
from gpubus.services.scheduler.lifecycle.metrics import with_latest_metrics
from gpubus.services.scheduler.lifecycle.outcomes import end_despite_silence, end_lease
from gpubus.services.scheduler.state.attempts import unstarted
from gpubus.services.scheduler.state.cluster import ClusterState

MISSED_BEACONS = 3
FENCE_MARGIN_S = 2.0  # For a keeper to wake, and for the kernel to end what it kills.
CLOCK_DRIFT = 1.1


class Liveness:
    """Looks at the hosts whenever one of their deadlines may have passed."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._config = state.config
        self._check_at_s = -inf

    def check(self, now_s: float) -> Effects:
        effects = Effects()
        if now_s >= self._check_at_s:
            self._check_at_s = now_s + min(self._config.silent_after_s, self._config.lost_after_s)
            for host in list(self._state.hosts.values()):
                effects += self._check_silence(host, now_s)
                effects += self._fail_over(host, now_s)
                self._state.retire_if_forgotten(host)
        effects.wake_at_s = self._check_at_s
        return effects

    def _is_due(self, at_s: float, now_s: float) -> bool:
        """Whether a deadline has passed. If not, the next check will be no later than it."""
        if now_s < at_s:
            self._check_at_s = min(self._check_at_s, at_s)
        return now_s >= at_s

    def _check_silence(self, host: Host, now_s: float) -> Effects:
        silent_after_s, lost_after_s = self._config.silent_after_s, self._config.lost_after_s
        if host.silent_since_s is None:
            patience_s = max(silent_after_s, MISSED_BEACONS * host.inventory.beacon_s)
            if self._is_due(host.heard_s + patience_s, now_s):
                return fall_silent(host, now_s)
        elif self._is_due(host.silent_since_s + lost_after_s, now_s):
            why = f"its host {host.name} was silent for {format_duration(lost_after_s)}"
            return lose_jobs(self._state, host, why, now_s)
        return Effects()

    def _fail_over(self, host: Host, now_s: float) -> Effects:
        """End the host's leases whose terms have certainly run out.

        No renewal can be later than `heard_s`, because each one answered a beacon, and `heard_s`
        starts afresh with the scheduler.
        """
        effects = Effects()
        if host.name in self._state.rollback.unreached:
            return effects
        for entry in list(host.leases.values()):
            job, lease = self._state.jobs.get(entry.job_id), entry.lease
            if not job or not job.term_s or lease.number not in host.leases:
                continue
            if self._is_due(host.heard_s + fence_s(job), now_s):
                effects += fall_silent(host, now_s)
                fenced = Outcome(
                    cause="fenced",
                    detail=f"its host {host.name} went silent",
                    unseen=True,
                    metrics=host.metrics.get(lease.number),
                )
                effects += end_lease(self._state, job, lease, fenced, now_s, now_s)
        return effects


def fence_s(job: Job) -> float:
    """Return how long after its host's last beacon a job with failover is certainly dead."""
    return ((job.term_s or 0) + job.spec.grace_s) * CLOCK_DRIFT + FENCE_MARGIN_S


def fall_silent(host: Host, now_s: float) -> Effects:
    if host.is_silent():
        return Effects()
    host.on_silence(now_s)
    return Effects(notes=[warning("host_silent", host=host.name)])


def lose_jobs(
    state: ClusterState,
    host: Host,
    why: str,
    now_s: float,
    *,
    even_with_failover: bool = False,
    among: Container[int] | None = None,
) -> Effects:
    """Give up on a host's jobs, or on those `among` some. One with failover waits out its term."""
    effects = Effects()
    even_with_failover = even_with_failover or host.name in state.rollback.unreached
    for job_id in host.job_ids():
        if among is not None and job_id not in among:
            continue
        job = state.jobs[job_id]  # Read late, since one job's end may promote the next.
        if job.is_gathering():
            effects += state.requeue(job, unstarted(job), why, now_s)
        elif _can_do_without(job, host):
            effects += elastic.abandon_ranks(state, job, host.name, why, now_s)
            effects += end_despite_silence(state, state.jobs[job.id], now_s)
        elif even_with_failover or not job.term_s:
            effects += state.finish(with_latest_metrics(state, job), "lost", why, now_s, now_s)
    return effects


def _can_do_without(job: Job, host: Host) -> bool:
    """Whether the job is an elastic gang that would have enough ranks without the host's."""
    if not job.elastic or job.elastic.rendezvous.host == host.name or job.must_stop():
        return False
    others = sum(lease.host != host.name for lease in job.staying())
    return others + job.elastic.succeeded >= job.spec.nodes
