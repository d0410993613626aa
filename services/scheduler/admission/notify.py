"""`--notify`. A notice is a small job, queued in the commit that ends the job that it tells of.

So it is never lost or sent twice, it has its owner's account, and the scheduler runs nothing.

A notice starts out tied to its job's place, which may never come or may go away. When no host
serves that place, the notice gives up as little as lets it run: first the job's `--host` and
`--vlan`, and then the job's folder and variables.
"""

from math import inf

from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import Effects
from gpubus.services.scheduler.admission.admit import MAX_KEY_CHARS
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.state import notice_specs
from gpubus.services.scheduler.state.cluster import ClusterState

CHECK_EVERY_S = 2.0
WAIT_FOR_FOLDER_S = 300.0  # For a host that has the job's folder, and may only be rebooting.


class Notices:
    """Queues the notices of jobs that have ended, and moves those that no host would run."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._unfinished = [j.id for j in state.jobs.values() if notice_specs.is_a_notice(j.spec)]
        self._check_at_s = -inf if self._unfinished else inf

    def is_due(self, now_s: float) -> bool:
        return bool(self._state.pending_notices) or now_s >= self._check_at_s

    def due_s(self) -> float:
        return self._check_at_s

    def queue_and_move(self, now_s: float) -> Effects:
        state = self._state
        effects = Effects()
        places = _Places(state, now_s)
        if now_s >= self._check_at_s:
            self._check_at_s = inf
            effects += self._move_the_stranded(places)
        effects += self._queue_new(places, now_s)
        if self._unfinished:
            self._check_at_s = min(self._check_at_s, now_s + CHECK_EVERY_S)
        if effects.persist:
            state.queue.rescore(now_s)
            effects.wake_at_s = now_s  # The next granting cycle may start them.
        return effects

    def _queue_new(self, places: "_Places", now_s: float) -> Effects:
        state = self._state
        effects = Effects()
        for job in state.take_pending_notices():
            if job.sweep and not job.was_tried():  # A cancelled sweep may have thousands of these.
                continue
            if state.is_an_outsider(job.user):  # The user has been revoked.
                continue
            key = f"notice of {job.id}".ljust(MAX_KEY_CHARS + 1)  # Too long to be a client's.
            if state.rollback.record and state.job_id_of(
                job.user, key
            ):  # It was sent before a rollback.
                continue
            spec, env = notice_specs.notice_of(job, state.env_of(job.id) or b"")
            notice = Job(
                id=state.last_job_id + 1,
                user=job.user,
                spec=_confined(places.best_for(spec, queued_at=now_s), job),
                submitted_at=now_s,
                own_vlan=job.own_vlan,
                ancestors=job.ancestors,  # Or a notice would be a way round the cap on depth.
            )
            effects += state.accept([(key, notice)], env, now_s)
            self._unfinished.append(notice.id)
        return effects

    def _move_the_stranded(self, places: "_Places") -> Effects:
        state = self._state
        effects = Effects()
        self._unfinished = [job_id for job_id in self._unfinished if job_id in state.jobs]
        for job_id in self._unfinished:
            notice = state.jobs[job_id]
            if notice.state == "queued":
                spec = _confined(
                    places.best_for(notice.spec, queued_at=notice.submitted_at), notice
                )
                if spec != notice.spec:
                    effects += state.amend(notice._replace(spec=spec))
        return effects


def _confined(spec: JobSpec, job: Job) -> JobSpec:
    """Keep a child's notice on the child's hosts, or it would be a way for a job to leave them."""
    if not job.ancestors:
        return spec
    return spec._replace(host=job.spec.host, vlan=job.spec.vlan, exclude=job.spec.exclude)


class _Places:
    """Says where notices can run at one instant. A sweep's notices share the answers."""

    def __init__(self, state: ClusterState, now_s: float) -> None:
        self._state = state
        self._now_s = now_s
        self._served: dict[Shape, bool] = {}

    def best_for(self, spec: JobSpec, *, queued_at: float) -> JobSpec:
        """Return the notice's spec for the best place that is served, or unchanged if none is."""
        if self._is_served(spec):
            return spec
        on_any_host = notice_specs.on_any_host(spec)
        if self._is_served(on_any_host):
            return on_any_host
        anywhere = notice_specs.without_its_folder(spec)
        if not self._is_served(anywhere):
            return spec
        shape = Shape.asked_by(on_any_host)
        hosts = self._state.hosts.values()
        may_come_back = any(host.ranks_ever(shape) for host in hosts if not host.is_forgotten())
        if may_come_back and self._now_s < queued_at + WAIT_FOR_FOLDER_S:
            return spec
        return anywhere

    def _is_served(self, spec: JobSpec) -> bool:
        shape = Shape.asked_by(spec)
        if shape not in self._served:
            hosts = self._state.hosts.values()
            self._served[shape] = any(_takes_jobs(h) and h.ranks_ever(shape) for h in hosts)
        return self._served[shape]


def _takes_jobs(host: Host) -> bool:
    """Whether the host is serving, or is expected to once a new scheduler has heard from it."""
    return host.is_open() or (host.phase == "awaited" and not host.is_drained)
