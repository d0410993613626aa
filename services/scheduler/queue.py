"""The jobs that could start now, in order. A decision looks only at the fronts of the lanes."""

import heapq
from bisect import bisect_left
from collections.abc import Hashable, Iterable
from itertools import count, islice
from math import inf
from operator import attrgetter
from typing import Any

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.lanes import Entry, Lane, Line
from gpubus.services.scheduler.policies.orders import QueueOrder
from gpubus.services.scheduler.shapes import Shape

MAX_LANES = 32  # Of one line. Jobs of any further kind share one more.
BACKFILL_DEPTH = 1000  # In lanes of one shape.
_TURN = attrgetter("turn")


class Queue:
    def __init__(self, order: QueueOrder) -> None:
        self.order = order
        self.shapes: dict[Shape, list[Lane]] = {}  # Each sorted by turn, as of the last `rank`.
        self.aside: dict[int, Job] = {}  # Those for which room is being made.
        self.needs_paths = False  # Set as such a job comes, for whoever asks the hosts.
        self.version = 0
        self._lines: dict[str, dict[Line, dict[Hashable, Lane]]] = {}  # By user.
        self._entries: dict[int, Entry] = {}
        self._unranked: dict[Lane, None] = {}
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries) + len(self.aside)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._entries or job_id in self.aside

    def add(self, job: Job) -> None:
        self.version += 1
        self.needs_paths |= bool(job.spec.needs or job.spec.shared)
        line, kind = Line(job.user, Shape.of(job), job.spec.priority), self.order.kind(job)
        lanes = self._lines.setdefault(job.user, {}).setdefault(line, {})
        if kind not in lanes and len(lanes) >= MAX_LANES:
            kind = None
        lane = lanes.get(kind) or lanes.setdefault(kind, Lane(line, kind, lanes))
        entry = Entry(self.order.place(job), job.id, next(self._serials), job, lane)
        self._entries[job.id] = entry
        heapq.heappush(lane.heap, entry)
        if lane.heap[0] is entry:
            self._unranked[lane] = None
        self.order.on_joined(lane, job)

    def remove(self, job: Job) -> None:
        self.version += 1
        if self.aside.pop(job.id, None):
            return
        lane = self._entries.pop(job.id).lane
        heap = lane.heap
        while heap and self._entries.get(heap[0].job_id) is not heap[0]:
            heapq.heappop(heap)
            self._unranked[lane] = None
        if not heap:
            self._close(lane)
        self.order.on_left(lane, job)

    def set_aside(self, job: Job) -> None:
        self.remove(job)
        self.aside[job.id] = job

    def put_back(self, job_id: int) -> None:
        self.add(self.aside.pop(job_id))

    def shapes_in_turn(self) -> list[Shape]:
        return sorted(self.shapes, key=lambda shape: _TURN(self.shapes[shape][0]))

    def rank(self, now_s: float) -> None:
        """Ranks the lanes that have a new head, and those whose rank may have fallen."""
        for user in self.order.shaken(self._lines, now_s):
            for lanes in self._lines.get(user, {}).values():
                self._unranked.update(dict.fromkeys(lanes.values()))
        for lane in self._unranked:
            self.rank_again(lane, now_s)
        self._unranked.clear()

    def rank_again(self, lane: Lane, now_s: float) -> bool:
        """True if its turn has changed."""
        head, lane.ranked_at_s = lane.head, now_s
        turn = (-lane.line.priority, self.order.rank(lane, now_s), head.id)
        lane.run_s = self.order.run_s(head)
        if turn == lane.turn:
            return False
        lanes = self.shapes.setdefault(lane.line.shape, [])
        if lane.turn:
            del lanes[bisect_left(lanes, lane.turn, key=_TURN)]
        lane.turn = turn
        lanes.insert(bisect_left(lanes, turn, key=_TURN), lane)
        return True

    def _close(self, lane: Lane) -> None:
        user, shape, _ = lane.line
        del self._unranked[lane], lane.siblings[lane.kind]
        if not lane.siblings:
            del self._lines[user][lane.line]
            if not self._lines[user]:
                del self._lines[user]
        if lane.turn:
            lanes = self.shapes[shape]
            del lanes[bisect_left(lanes, lane.turn, key=_TURN)]
            if not lanes:
                del self.shapes[shape]


class Walk:
    """Yields the first lane of each shape, in order, and later ones only when asked to go on."""

    def __init__(self, queue: Queue, shapes: Iterable[list[Lane]], now_s: float) -> None:
        self._queue, self._now_s = queue, now_s
        self._fronts: list[tuple[Any, int, list[Lane]]] = [(s[0].turn, 0, s) for s in shapes]
        heapq.heapify(self._fronts)

    def next_lane(self) -> Lane | None:
        queue, now_s = self._queue, self._now_s
        while self._fronts:
            _, position, lanes = self._last = heapq.heappop(self._fronts)
            lane = lanes[position]
            # A rank rises by itself as running jobs age, so the kept one is a lower bound.
            is_stale = queue.order.drifts and lane.ranked_at_s != now_s
            if not is_stale or not queue.rank_again(lane, now_s):
                return lane
            heapq.heappush(self._fronts, (lanes[position].turn, position, lanes))
        return None

    def go_on(self, within_s: float = inf) -> None:
        """Also considers the last lane's shape's next one, of those that run no longer than so."""
        _, last, lanes = self._last
        for position, lane in enumerate(islice(lanes, last + 1, last + BACKFILL_DEPTH), last + 1):
            if lane.run_s <= within_s:
                heapq.heappush(self._fronts, (lane.turn, position, lanes))
                return
