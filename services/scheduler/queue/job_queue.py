"""The queue: the jobs that could start now if there were room, in order.

The queue may hold 100,000 jobs, and their order can change with every start. Sorting them all each
time would be far too slow. So the jobs are kept in **lanes**. A lane's jobs have one user, shape
and priority, and their order among themselves never changes. The queue order gives a **score** only
to each lane's head, and each shape's lanes are kept sorted by priority and then by score.

Jobs of one shape fit in the same places. So the granting cycle looks at the first lane of each
shape, and seldom at any other (`walk.py`). Its cost grows with the number of shapes, and hardly at
all with the number of jobs.

Scores are worked out lazily. A score that may have fallen is worked out again in `rescore`, and the
queue order says which those are. A score that may merely have risen with time is left as a lower
bound, until a walk reaches its lane.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Hashable, Iterator
from math import inf
from operator import attrgetter

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.shape import Constraints, Shape
from gpubus.services.scheduler.journal.siblings import asks_the_same
from gpubus.services.scheduler.queue.lanes import Entry, Lane, LaneKey
from gpubus.services.scheduler.queue.orders.base import QueueOrder

MAX_LANES = 16  # Of one key. Jobs of any further kind share one more.
_SORT_KEY = attrgetter("sort_key")


class JobQueue:
    """Keeps the lanes. Jobs come and go through the `Backlog`."""

    def __init__(self, order: QueueOrder, users_away: Container[str]) -> None:
        self.order = order
        self.shapes: dict[Shape, list[Lane]] = {}  # Each list is sorted, as of the last `rescore`.
        self.aside: dict[int, Job] = {}  # Jobs in no lane, for which others are being preempted.
        self.version = 0  # Goes up whenever a job comes or goes.
        self._users_away = users_away
        self._lanes: dict[str, dict[LaneKey, dict[Hashable, Lane]]] = {}  # By user, key and kind.
        self._lane_of: dict[int, Lane] = {}
        self._unscored: dict[Lane, None] = {}
        self._has_new_paths = False

    def __len__(self) -> int:
        return len(self._lane_of) + len(self.aside)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._lane_of or job_id in self.aside

    def shape_of(self, job: Job) -> Shape:
        is_away = job.user in self._users_away
        shape = Shape.of(job, is_away=is_away)
        if is_away and shape.constraints is None:
            # A host hands back every job of a user whose runner is away, even an unconstrained one.
            return shape._replace(constraints=Constraints(away=job.user, is_only_for_away=True))
        return shape

    def add(self, job: Job) -> None:
        self.version += 1
        self.note_paths_of(job)
        order = self.order
        lane = self._lane_of_its_sweep(job) or self._lane_for(job)
        # Keywords here would measurably slow the submission of a large sweep.
        entry = Entry(order.key_in_lane(job), job.id, order.run_s(job), job)
        if lane.entries and lane.entries[-1] < entry:
            lane.entries.append(entry)
        else:
            insort(lane.entries, entry)
            if lane.head is job:
                self._unscored[lane] = None
        self._lane_of[job.id] = lane
        lane.shortest_s = -inf
        order.on_joined(lane, job)

    def remove(self, job: Job) -> None:
        self.version += 1
        if self.aside.pop(job.id, None):
            return
        lane = self._lane_of.pop(job.id)
        del lane.entries[bisect_left(lane.entries, (self.order.key_in_lane(job), job.id))]
        self._unscored[lane] = None
        lane.shortest_s = -inf
        if not lane.entries:
            self._close(lane)
        self.order.on_left(lane, job)

    def set_aside(self, job: Job) -> None:
        """Take a job out of its lane while others are preempted for it. It stays in the queue."""
        self.remove(job)
        self.aside[job.id] = job

    def put_back(self, job_id: int) -> None:
        self.add(self.aside.pop(job_id))

    def reshape(self, user: str) -> None:
        """Give the user's lanes their new shapes, which change as their runners stop or start.

        Two jobs have one shape afterwards exactly if they had one before, so every job stays in
        its lane.
        """
        if user not in self._lanes:
            return
        self.version += 1
        reshaped = {}
        for old_key, lanes in self._lanes[user].items():
            head = next(iter(lanes.values())).head
            key = old_key._replace(shape=self.shape_of(head))
            reshaped[key] = lanes
            for lane in lanes.values():
                self._leave_its_shape(lane)
                lane.key = key
                self._unscored[lane] = None
            self.order.on_reshaped(old_key, key)
        self._lanes[user] = reshaped

    def note_paths_of(self, job: Job) -> None:
        """Remember that the hosts must be asked about the job's paths, if it has any."""
        if job.spec.needs or job.spec.shared:
            self._has_new_paths = True

    def take_new_paths(self) -> bool:
        """Return whether a job with paths has been noted since the last call."""
        has_new_paths = self._has_new_paths
        self._has_new_paths = False
        return has_new_paths

    def only_key(self) -> LaneKey | None:
        """Return the key that every queued job has, if they all have the same."""
        if len(self._lanes) != 1 or self.aside:
            return None
        (keys,) = self._lanes.values()
        return next(iter(keys)) if len(keys) == 1 else None

    def shapes_in_order(self) -> list[Shape]:
        """Return the shapes in the order of their first jobs."""
        return sorted(self.shapes, key=lambda shape: _SORT_KEY(self.shapes[shape][0]))

    def rescore(self, now_s: float) -> None:
        """Score the lanes that have a new head, and those whose score may have fallen."""
        for job in self.order.take_changed_kinds():
            self._change_lane(job)
        for user, gpus in self.order.needs_rescoring(self._lanes, now_s):
            self._unscored.update(dict.fromkeys(self._lanes_of(user, gpus)))
        for job in self.order.take_new_evidence():
            for lane in self._lanes_of(job.user, job.spec.total_gpus()):
                if self.order.is_predicted_by(lane, job):
                    self._unscored[lane] = None
        for lane in self._unscored:
            self.rescore_lane(lane, now_s)
        self._unscored.clear()

    def rescore_lane(self, lane: Lane, now_s: float) -> bool:
        """Score one lane and sort it among its shape's. Return whether its sort key changed."""
        lane.stale_at_s = now_s + self.order.fresh_for_s(lane)
        lane.score = self.order.score(lane, now_s)
        sort_key = (-lane.key.priority, lane.score, lane.entries[0].job_id)
        if sort_key == lane.sort_key:
            return False
        lanes = self.shapes.setdefault(lane.key.shape, [])
        if lane.sort_key:
            del lanes[bisect_left(lanes, lane.sort_key, key=_SORT_KEY)]
        lane.sort_key = sort_key
        insort(lanes, lane, key=_SORT_KEY)
        return True

    def _lanes_of(self, user: str, gpus: int | None) -> Iterator[Lane]:
        """Yield the user's lanes of so many GPUs in all, or with None all their lanes."""
        for key, lanes in self._lanes.get(user, {}).items():
            if gpus is None or gpus == key.shape.total_gpus():
                yield from lanes.values()

    def _change_lane(self, job: Job) -> None:
        """Move a job to the lane of its present kind. To the queue order, it never left."""
        old = self._lane_of[job.id]
        new = self._lane_of[job.id] = self._lane_in(old.siblings, old.key, job)
        entry = old.entries.pop(bisect_left(old.entries, (self.order.key_in_lane(job), job.id)))
        insort(new.entries, entry)
        for lane in (old, new):
            self._unscored[lane] = None
            lane.shortest_s = -inf
        if not old.entries:
            self._close(old)

    def _lane_of_its_sweep(self, job: Job) -> Lane | None:
        """Return the previous job's lane, if this one asks the same. It is only a short cut."""
        if job.sweep and (lane := self._lane_of.get(job.id - 1)):
            other = lane.entries[-1].job
            if (
                not (job.attempts or other.attempts)
                and job.sweep == other.sweep
                and job.own_vlan == other.own_vlan
                and job.user == other.user
                and job.environment_key == other.environment_key
                and asks_the_same(job.spec, other.spec)
            ):
                return lane
        return None

    def _lane_for(self, job: Job) -> Lane:
        key = LaneKey(job.user, self.shape_of(job), job.spec.priority)
        return self._lane_in(self._lanes.setdefault(job.user, {}).setdefault(key, {}), key, job)

    def _lane_in(self, lanes: dict[Hashable, Lane], key: LaneKey, job: Job) -> Lane:
        """Return the lane for the job's kind among the lanes of its key, and open it if need be."""
        kind = self.order.kind(job)
        if kind not in lanes and len(lanes) >= MAX_LANES:
            kind = None
        if kind not in lanes:
            lanes[kind] = Lane(key, kind, lanes)
        return lanes[kind]

    def _close(self, lane: Lane) -> None:
        """Remove an empty lane."""
        key = lane.key
        del self._unscored[lane]
        del lane.siblings[lane.kind]
        if not lane.siblings:
            del self._lanes[key.user][key]
            if not self._lanes[key.user]:
                del self._lanes[key.user]
        self._leave_its_shape(lane)

    def _leave_its_shape(self, lane: Lane) -> None:
        """Take a lane out of its shape's sorted list, if it is there."""
        if lane.sort_key:
            lanes = self.shapes[lane.key.shape]
            del lanes[bisect_left(lanes, lane.sort_key, key=_SORT_KEY)]
            if not lanes:
                del self.shapes[lane.key.shape]
            lane.sort_key = None
