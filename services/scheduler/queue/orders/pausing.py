"""The `auto` order as it is under `pause_long_jobs`: it also queues the jobs that are paused.

A paused job waits like any other, by the work that it is predicted to have left. Once its pause is
over, it goes ahead of all the jobs of its priority, and gets a reservation that nobody may borrow.

`granting/pauses.py` decides which jobs are paused.
"""

import heapq
from collections.abc import Hashable, Iterable
from math import inf
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.journal.changes import Change, Recovered
from gpubus.services.scheduler.queue.lanes import Lane, Score
from gpubus.services.scheduler.queue.orders.auto import LATE, OVERDUE, Auto
from gpubus.services.scheduler.queue.orders.base import JobGroup, OrderInputs

_PAUSED = "paused"  # The kind of every paused job.


class _PauseEnd(NamedTuple):
    at_s: float
    job_id: int
    group: JobGroup


class AutoWithPauses(Auto):
    def __init__(self, inputs: OrderInputs, recovered: Recovered, now_s: float) -> None:
        super().__init__(inputs, recovered, now_s)
        self._ends: list[_PauseEnd] = []  # A heap. Some of its jobs have left the queue since.
        self._changed: dict[int, None] = {}

    def take_started_and_stopped(self) -> Iterable[int]:
        """Return the preemptible jobs whose attempts have begun or ended since the last call."""
        changed = self._changed
        self._changed = {}
        return changed

    def next_end_s(self) -> float:
        """Return when the next pause is over, which changes the order with no other event."""
        return self._ends[0].at_s if self._ends else inf

    def has_waited_long(self, lane: Lane) -> bool:
        """Whether the lane's head goes ahead of shorter jobs, because of how long it has waited."""
        tier = lane.score[0]
        return tier in (OVERDUE, LATE)

    def kind(self, job: Job) -> Hashable:
        return _PAUSED if job.paused_until() is not None else super().kind(job)

    def key_in_lane(self, job: Job) -> float:
        """Put first the job whose pause ends first, even in a lane that many kinds must share."""
        until_s = job.paused_until()
        return inf if until_s is None else until_s

    def score(self, lane: Lane, now_s: float) -> Score:
        if (until_s := lane.entries[0].key_in_lane) <= now_s:
            return (OVERDUE, -inf, until_s)
        return super().score(lane, now_s)

    def needs_rescoring(self, waiting_users: Iterable[str], now_s: float) -> Iterable[JobGroup]:
        groups = super().needs_rescoring(waiting_users, now_s)
        while self.next_end_s() <= now_s:
            groups = [*groups, heapq.heappop(self._ends).group]
            # The granting cycle looks again only once the queue's jobs or the pool have changed.
            self._inputs.pool.on_bars_changed()
        return groups

    def on_joined(self, lane: Lane, job: Job) -> None:
        super().on_joined(lane, job)
        if job.pause and job.paused_until() is not None:
            group = (job.user, lane.key.shape.total_gpus())
            heapq.heappush(self._ends, _PauseEnd(job.pause.ends_at, job.id, group))
            self._inputs.predictor.on_paused(job, job.pause.at)

    def on_left(self, lane: Lane, job: Job) -> None:
        super().on_left(lane, job)
        if job.paused_until() is not None:
            self._inputs.predictor.on_stop(job)
            self.on_prediction_changed(job)

    def on_start(self, job: Job, now_s: float) -> None:
        super().on_start(job, now_s)
        if job.spec.preemptible:
            self._changed[job.id] = None

    def on_stop(self, job: Job, now_s: float) -> list[Change]:
        # A job that is adopted with no environment ceases to be preemptible while it runs.
        if job.spec.preemptible or job.lacks_environment:
            self._changed[job.id] = None
        return super().on_stop(job, now_s)
