"""Frees the retried and preempted jobs that are tied to their folders' hosts.

A tied job may run on its own hosts at any moment, and most do at once. One that goes on waiting has
its folder copied, after which it may run anywhere. If the folder is out of reach for good, the job
starts from its checkpoint, or afresh.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import islice

from gpubus.messages.copies import CopyFolder
from gpubus.messages.jobs import Job
from gpubus.model.effects import Effects, warning
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.files.folder_copies import FolderCopies
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.job_folders import folders_of, without_its_folder
from gpubus.services.scheduler.state.sources import copy_of

PATIENCE_S = 0.5  # So long may a job wait for its own host before its folder is copied.
LOOKED_AT_ON_A_HOST = 200
# A user's jobs get no more copies while so many of them have one and still wait. With more GPUs
# than this, it is one for each GPU. That bounds both the Store's load and the queue's shapes.
COPIED_AND_WAITING = 32


class GoingOn:
    """Decides which tied jobs' folders are copied, and which are given up."""

    def __init__(self, state: ClusterState, copies: FolderCopies) -> None:
        self._state = state
        self._copies = copies
        self._since_s: dict[tuple[int, int], float] = {}  # By job and attempt: when first seen.

    def drop_served_copies(self) -> Effects:
        """Drop the copies of the jobs that have started in their new folders."""
        state = self._state
        effects = Effects()
        for job_id in sorted(state.files.with_copies):
            if (job := state.jobs[job_id]).started_at is not None:
                effects += state.change_files(job._replace(copies=()))
        return effects

    def give_up_lost_folders(self, now_s: float) -> Effects:
        state = self._state
        effects = Effects()
        for name, job_ids in list(state.files.folders_on.items()):
            host = state.hosts.get(name)
            is_away = host is None or host.is_silent()
            for job in self._tied(job_ids, None if is_away else LOOKED_AT_ON_A_HOST):
                if why := self._why_lost(job, name, now_s):
                    setback = f"{job.setback}, and then {why}"
                    effects += state.amend(without_its_folder(job)._replace(setback=setback))
                    effects.notes.append(warning("folder_lost", job=job.id, detail=why))
        return effects

    def wanted_copies(self, now_s: float) -> list[CopyFolder]:
        """Return the folders to copy. On a host that is about to leave, that is all of them.

        The folder of a job that is moving is copied at once too.
        """
        state = self._state
        most = max(COPIED_AND_WAITING, state.pool.total_gpus)
        copied = (state.jobs[job_id] for job_id in state.files.with_copies if job_id in state.queue)
        counts = Counter(job.user for job in copied if job.can_move())
        could_move = cache(self._could_run_elsewhere)
        since_s = {}
        wanted: dict[int, Job] = {}
        for name, job_ids in state.files.folders_on.items():
            is_leaving = name in state.hosts and state.hosts[name].is_emptying()
            for job in self._tied(job_ids, LOOKED_AT_ON_A_HOST):
                attempt = (job.id, job.attempts)
                since_s[attempt] = self._since_s.get(attempt, now_s)
                has_waited = job.id in state.queue and now_s >= since_s[attempt] + PATIENCE_S
                is_due = has_waited and counts[job.user] < most and job.id not in wanted
                if is_leaving or job.move or (is_due and could_move(state.queue.shape_of(job))):
                    counts[job.user] += 1
                    wanted[job.id] = job
        self._since_s = since_s
        return [request for job in wanted.values() for request in self._requests_for(job)]

    def _tied(self, job_ids: Iterable[int], most: int | None) -> list[Job]:
        jobs = (self._state.jobs[job_id] for job_id in job_ids)
        return list(islice((job for job in jobs if job.is_tied()), most))

    def _requests_for(self, job: Job) -> list[CopyFolder]:
        """Return the job's folders that have no copy, or none if a host is too old to make one."""
        requests = uncopied_folders(job)
        hosts = [self._state.hosts.get(request.folder.host) for request in requests]
        return requests if all(host and host.moves_files() for host in hosts) else []

    def _could_run_elsewhere(self, shape: Shape) -> bool:
        """Whether a copy would give a tied job of this shape any place that it lacks now."""
        assert shape.constraints
        pool = self._state.pool
        free_shape = shape.with_files_anywhere()
        if not pool.is_worth_waiting_for(free_shape):
            return False
        return not pool.is_worth_waiting_for(shape) or any(
            prospect.ranks > shape.constraints.resumes_on.count(host.name)
            for host, prospect in pool.prospects(free_shape).items()
        )

    def _why_lost(self, job: Job, name: str, now_s: float) -> str | None:
        """Return why the job should give up its folder on that host, or None."""
        for request in uncopied_folders(job):
            if request.folder.host != name:
                continue
            if (copying := self._copies.progress(request)) and copying.is_gone:
                return f"its folder was pruned on {name}"
            host = self._state.hosts.get(name)
            if (
                host is None
                or is_given_up(self._state, host, now_s)
                or (job.spec.failover and host.is_silent() and self._has_another_place(job))
            ):
                return f"{name} went silent with its folder"
            if self._is_stuck(job, host, request, now_s):
                return f"its folder could not leave {name}, which is set aside"
            if not host.moves_files() and _has_outgrown_its_hosts(job, host):
                return f"its folder could not leave {name}"
        return None

    def _is_stuck(self, job: Job, host: Host, request: CopyFolder, now_s: float) -> bool:
        """Whether the folder cannot be copied from a host that the job is kept from."""
        if not self._state.health.steering.is_kept_from(job, host):
            return False
        copying = self._copies.progress(request)
        if host.moves_files() and not (copying and copying.error):
            return False
        waited_s = now_s - self._since_s.get((job.id, job.attempts), now_s)
        # The wait is for the host to be mended, and is not worth more than the work that it saves.
        return waited_s >= job.earlier_s and self._has_another_place(job)

    def _has_another_place(self, job: Job) -> bool:
        """Whether the hosts that are serving could run the job, if it gave up its folder."""
        free_shape = self._state.queue.shape_of(job).with_files_anywhere()
        return self._state.pool.is_worth_waiting_for(free_shape)


def _has_outgrown_its_hosts(job: Job, host: Host) -> bool:
    """Whether an elastic gang could never start again on the hosts that its core ranks had.

    It may have lost too many. Or it may have grown by putting two ranks on one GPU of this host,
    which a new start does not do.
    """
    hosts = job.earlier_hosts()
    if len(hosts) < job.spec.nodes:
        return True
    return bool(job.core_hosts) and host.ranks_ever(Shape.asked_by(job.spec)) < hosts.count(
        host.name
    )


def uncopied_folders(job: Job) -> list[CopyFolder]:
    """Return the folders that keep a tied job on its hosts."""
    return [request for request in folders_of(job, job.attempts) if not copy_of(job, request)]


def is_given_up(state: ClusterState, host: Host, now_s: float) -> bool:
    """Whether the host was forgotten, or has been silent for so long that its jobs are lost."""
    if host.is_forgotten():
        return True
    since_s = host.silent_since_s
    return since_s is not None and now_s >= since_s + state.config.lost_after_s
