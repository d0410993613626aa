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
SLICE_IDS = 4000  # How many jobs one step of `gpubus prune` looks at.


@dataclass
class _Prune:
    """A `gpubus prune` that is under way."""

    frame: Frame
    request: Prune
    ended_before: float
    next_id: int = 0
    jobs: int = 0  # How many it has erased.


class Retention:
    """Erases old jobs and environments, on a timer and for `gpubus prune`.

    A job stays for as long as an unfinished one needs its files.
    """

    def __init__(self, state: ClusterState, now_s: float, ages: Ages) -> None:
        self._state = state
        self._prunes: dict[tuple[str, int], _Prune] = {}  # By sender and reference.
        self._ages = ages
        self._expire_at_s = now_s

    def expire(self, now_s: float) -> Effects:
        """Erase what is older than `keep_env` or `keep_jobs`, if it is time to look."""
        config = self._state.config
        effects = Effects()
        if now_s >= self._expire_at_s:
            keep_s = min(config.keep_env_s, config.keep_jobs_s)
            self._expire_at_s = now_s + min(EXPIRE_EVERY_S, max(keep_s, 1))
            ended_before = self._ages.expiry_cutoff(config.keep_env_s, now_s)
            effects.persist.append(EnvironmentsExpired(ended_before))
            if config.keep_jobs_s < inf:
                pruning = JobsPruned(
                    user=None,
                    ended_before=self._ages.expiry_cutoff(config.keep_jobs_s, now_s),
                    unfetched=False,
                    now=now_s,
                    spare=tuple(self._state.files.needed),
                )
                effects.persist.append(pruning)
        effects.wake_at_s = self._expire_at_s
        return effects

    def prune(self, frame: Frame, request: Prune, now_s: float) -> Effects:
        if refusal := refusal_for(frame, request.user, "that history", "prune it"):
            return answer(frame, refusal)
        if not request.history:
            return answer(frame, Pruned())
        ended_before = self._ages.prune_cutoff(request.older_than_s, now_s)
        self._prunes.setdefault((frame.src, frame.ref), _Prune(frame, request, ended_before))
        return Effects()

    def is_pruning(self) -> bool:
        return bool(self._prunes)

    def prune_a_slice(self, now_s: float) -> Effects:
        """Go on with the first prune. One that a restart cuts short is resent by its client."""
        key, task = next(iter(self._prunes.items()))
        request = task.request
        low_id = task.next_id
        task.next_id += SLICE_IDS
        is_last = task.next_id > self._state.last_job_id
        pruning = JobsPruned(
            user=request.user,
            ended_before=task.ended_before,
            unfetched=request.unfetched,
            now=now_s,
            spare=(*request.spare, *self._state.files.needed),
            ids=(low_id, task.next_id - 1),
            is_last=is_last,
        )
        count = self._state.archive.count(pruning)
        task.jobs += count
        # The last slice also clears up after any earlier prune that a restart has cut short.
        effects = Effects(persist=[pruning] if count or is_last else [])
        if is_last:
            del self._prunes[key]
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
