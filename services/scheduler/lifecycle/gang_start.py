"""Gathers a gang's ranks, so that all start or none does.

Rank 0's host picks a port. Each other host fetches its files and tries that port. Only when all
are ready is `go` journalled, so until then the gang can go back in the queue with nothing run.
"""

from math import inf

from gpubus.messages.jobs import Job, Lease
from gpubus.model.effects import Effects
from gpubus.model.units import format_duration
from gpubus.services.scheduler.state.attempts import unstarted
from gpubus.services.scheduler.state.cluster import ClusterState


class GangStart:
    """Follows the gangs that are gathering."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._ready: dict[int, set[Lease]] = {}  # By job.

    def on_ready(self, job: Job, lease: Lease, port: int) -> Effects:
        """Note that one rank is ready, and let all start if it was the last."""
        meeting = job.meeting
        assert meeting is not None
        ready = self._ready.setdefault(job.id, set())
        ready.add(lease)
        meeting = meeting._replace(port=meeting.port or port, go=ready.issuperset(job.founders()))
        if meeting == job.meeting:
            return Effects()
        return self._state.on_meeting_changed(job, meeting)

    def check_deadlines(self, now_s: float) -> Effects:
        """Queue again each gang that has a silent host, and fail each that has taken too long."""
        state = self._state
        effects = Effects()
        self._ready = {
            job_id: ready for job_id, ready in self._ready.items() if job_id in state.gathering
        }
        within_s = state.config.gang_start_s
        for job_id, since_s in list(state.gathering.items()):
            job = state.jobs[job_id]
            hosts = (lease.host for lease in job.founders())
            if silent := [name for name in hosts if state.hosts[name].is_silent()]:
                why = f"{silent[0]} went silent before the gang started"
                effects += state.requeue(job, unstarted(job), why, now_s)
            elif now_s >= since_s + within_s:
                ready = self._ready.get(job_id, ())
                late = next((lease for lease in job.leases if lease not in ready), job.leases[0])
                reason = (
                    f"no rank was started: rank {job.leases.index(late)} on {late.host} "
                    f"was not ready within {format_duration(within_s)}"
                )
                effects += state.finish(job, "failed", reason, now_s, now_s)
        effects.wake_at_s = min(state.gathering.values(), default=inf) + within_s
        return effects
