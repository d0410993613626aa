"""Goes through the queue in order: the first job of each shape, and others only when asked."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.queue.job_queue import JobQueue
from gpubus.services.scheduler.queue.lanes import Lane, SortKey

BACKFILL_LANES = 200  # How many lanes of one shape are searched for a job to backfill.
BORROWING_HEADS = 20  # The same for an order that predicts, where each costs a prediction.


class Stop(NamedTuple):
    """A job for the granting cycle to try."""

    sort_key: SortKey
    job: Job
    lane: Lane
    lanes: list[Lane]  # All those of its shape.
    position: int | None  # The lane's index in `lanes`. None for a job that may only backfill.


class Walk:
    """Merges the shapes' lanes in a heap, which starts with each shape's first lane.

    If that lane's head does not fit, no other job of its shape will. So the others are visited
    only when the head was skipped for its user's limit, when it is barred from some host, or when
    a shorter job could backfill.
    """

    def __init__(self, queue: JobQueue, shapes: Iterable[list[Lane]], now_s: float) -> None:
        self._queue = queue
        self._now_s = now_s
        self._stops = [_stop_at(lanes, 0) for lanes in shapes]
        heapq.heapify(self._stops)

    def next_stop(self) -> Stop | None:
        """Return the next job to try, or None once the walk is over."""
        while self._stops:
            stop = heapq.heappop(self._stops)
            if stop.position is None or self._now_s <= stop.lane.stale_at_s:
                return stop
            # A score rises by itself as running jobs age, so a stale one is only a lower bound.
            if not self._queue.rescore_lane(stop.lane, self._now_s):
                return stop
            heapq.heappush(self._stops, _stop_at(stop.lanes, stop.position))
        return None

    def add_next_lane(self, stop: Stop) -> None:
        """Also visit the lane that follows this stop's, among those of its shape."""
        if stop.position is not None and stop.position + 1 < len(stop.lanes):
            heapq.heappush(self._stops, _stop_at(stop.lanes, stop.position + 1))

    def add_job(self, stop: Stop, job: Job) -> None:
        """Also visit a later job of this stop's lane, which may start but reserves nothing."""
        lane = stop.lane
        sort_key = (-lane.key.priority, lane.score, job.id)
        heapq.heappush(self._stops, Stop(sort_key, job, lane, lanes=stop.lanes, position=None))

    def add_backfill(self, stop: Stop, run_s: float) -> None:
        """Also visit, in each remaining lane of the shape, the first job stated to end in `run_s`.

        An order that goes by predictions has only its lanes' heads to offer.
        """
        assert stop.position is not None
        if not self._queue.order.backfills:
            if stop.position < BORROWING_HEADS:
                self.add_next_lane(stop)
            return
        for lane in stop.lanes[stop.position : stop.position + BACKFILL_LANES]:
            if job := lane.first_within(run_s):
                sort_key = (-lane.key.priority, lane.score, job.id)
                backfill = Stop(sort_key, job, lane, lanes=stop.lanes, position=None)
                heapq.heappush(self._stops, backfill)


def _stop_at(lanes: list[Lane], position: int) -> Stop:
    lane = lanes[position]
    assert lane.sort_key is not None
    return Stop(lane.sort_key, lane.head, lane, lanes=lanes, position=position)
