"""How long the journal keeps jobs that have ended, and their environments."""

from dataclasses import dataclass
from math import inf

from gpubus.messages.files import Fetched, Prune, Pruned
from gpubus.messages.frames import Ack, Frame
from gpubus.model.ages import Ages
from gpubus.model.effects import Effects, answer
from gpubus.model.ownership import refusal_for
from gpubus.services.scheduler.journal.changes import EnvironmentsExpired, JobsPruned
from gpubus.services.scheduler.state.cluster import ClusterState

EXPIRE_EVERY_S = 3600.0
SLICE_IDS = 2000  # How many jobs one step of a prune looks at.


@dataclass
class _Prune:
    """A prune that is under way."""

    frame: Frame | None  # That of a `gpubus prune`, or None for the expiry by `keep_jobs`.
    which: JobsPruned  # The jobs of all its slices.
    next_id: int = 0
    jobs: int = 0  # How many it has erased.


class Retention:
    """Erases old jobs and environments, on a timer and for `gpubus prune`.

    A job stays for as long as an unfinished one needs its files.
    """

    def __init__(self, state: ClusterState, now_s: float, ages: Ages) -> None:
        self._state = state
        # By sender and reference. The expiry's key is None.
        self._prunes: dict[tuple[str, int] | None, _Prune] = {}
        self._ages = ages
        self._expire_at_s = now_s
        # Whether the journal may have what only pruned jobs used. A restart can cut a prune short.
        self._has_leftovers = True

    def expire(self, now_s: float) -> Effects:
        """If it is time to look, erase by `keep_env`, and begin a prune by `keep_jobs`."""
        config = self._state.config
        effects = Effects()
        if now_s >= self._expire_at_s:
            keep_s = min(config.keep_env_s, config.keep_jobs_s)
            every_s = min(EXPIRE_EVERY_S, max(keep_s, 1)) if keep_s < inf else inf
            self._expire_at_s = now_s + every_s
            ended_before = self._ages.expiry_cutoff(config.keep_env_s, now_s)
            effects.persist.append(EnvironmentsExpired(ended_before))
            if config.keep_jobs_s < inf:
                cutoff = self._ages.expiry_cutoff(config.keep_jobs_s, now_s)
                which = JobsPruned(user=None, ended_before=cutoff, unfetched=False, now=now_s)
                self._prunes.setdefault(None, _Prune(frame=None, which=which))
        effects.wake_at_s = self._expire_at_s
        return effects

    def prune(self, frame: Frame, request: Prune, now_s: float) -> Effects:
        if refusal := refusal_for(frame, request.user, "that history", "prune it"):
            return answer(frame, refusal)
        if not request.history:
            return answer(frame, Pruned())
        which = JobsPruned(
            user=request.user,
            ended_before=self._ages.prune_cutoff(request.older_than_s, now_s),
            unfetched=request.unfetched,
            now=now_s,
            spare=request.spare,
        )
        self._prunes.setdefault((frame.src, frame.ref), _Prune(frame=frame, which=which))
        return Effects()

    def is_pruning(self) -> bool:
        return bool(self._prunes)

    def prune_a_slice(self, now_s: float) -> Effects:
        """Go on with the first prune. After a restart, its client or the timer begins it anew."""
        key, task = next(iter(self._prunes.items()))
        low_id = task.next_id
        task.next_id += SLICE_IDS
        is_last = task.next_id > self._state.last_job_id
        pruning = task.which._replace(
            now=now_s,
            spare=(*task.which.spare, *self._state.files.needed),
            ids=(low_id, task.next_id - 1),
            is_last=is_last,
        )
        count = self._state.archive.count(pruning)
        task.jobs += count
        if count:
            self._has_leftovers = True
        # Clearing up reads the whole table of jobs, so an expiry does it only if it must.
        clears_up = is_last and (self._has_leftovers or task.frame is not None)
        effects = Effects(persist=[pruning] if count or clears_up else [])
        if is_last:
            self._has_leftovers = False
            del self._prunes[key]
            if task.frame:
                effects += answer(task.frame, Pruned(jobs=task.jobs))
        if self._prunes:
            effects.wake_at_s = now_s
        return effects

    def on_fetched(self, frame: Frame, fetched: Fetched) -> Effects:
        """Record that a finished job's outputs have been fetched, so that it may be pruned."""
        effects = answer(frame, Ack())
        job = self._state.job(fetched.job_id)
        if job and job.finished_at is not None and job.attempts == fetched.attempt:
            if refusal := refusal_for(frame, job.user, f"job {job.id}", "fetch its files"):
                return answer(frame, refusal)
            effects += self._state.change_ended(job._replace(fetched=True))
        return effects
