"""Keeps the running jobs that would be faster on another model, the best to move first.

Thousands of jobs may be preemptible, so a GPU that falls idle cannot be tried against them all.
Instead each job is **rated** when it starts: it is listed under every model that is faster for it,
with the other jobs of its shape. The speeds go on being learnt, so the jobs are rated again in
rotation, a few at each step.

A job that should stay for now is **put off**. It leaves the lists until its next rating.
"""

import heapq
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.moves.gains import faster_models
from gpubus.services.scheduler.state.cluster import ClusterState

RATING_LASTS_S = 1.0


class Group(NamedTuple):
    """The jobs of one shape for which one model is faster. They all fit in the same places."""

    model: str
    shape: Shape


class Candidate(NamedTuple):
    """One job in a group. The least is the best to move."""

    minus_worth: float  # Its worth is the time that it saves in each second on each faster GPU.
    job_id: int
    attempt: int
    speedup: float


class _Rating(NamedTuple):
    at_s: float
    listings: dict[Group, Candidate]


class Candidates:
    """The lists, and the rotation that keeps them fresh."""

    def __init__(self, state: ClusterState) -> None:
        self.version = 0  # Goes up whenever a job is newly listed, or listed otherwise.
        self._state = state
        self._lists: dict[str, dict[Shape, list[Candidate]]] = {}  # By model.
        self._ratings: OrderedDict[int, _Rating] = OrderedDict()  # By job, the oldest first.
        self._looks: list[tuple[float, int]] = []  # A heap: when to rate the jobs that are put off.
        self._look_at_s: dict[int, float] = {}  # The same by job. The heap's other entries are old.

    def rate_a_few(self, most: int, now_s: float) -> None:
        """Rate the jobs that have started or are due a look, and then those rated longest ago."""
        job_ids = self._state.moving.take_newly_running(most)
        while self._looks and self._looks[0][0] <= now_s and len(job_ids) < most:
            at_s, job_id = heapq.heappop(self._looks)
            if self._look_at_s.get(job_id) == at_s:
                del self._look_at_s[job_id]
                job_ids.append(job_id)
        for job_id, rating in self._ratings.items():
            if len(job_ids) >= most or now_s < rating.at_s + RATING_LASTS_S:
                break
            job_ids.append(job_id)
        for job_id in job_ids:
            self.rate(job_id, now_s)

    def rate(self, job_id: int, now_s: float) -> None:
        """List a job as it now deserves, or forget it if it no longer runs."""
        before = self._ratings.pop(job_id, None)
        listings = {}
        job = self._state.jobs.get(job_id)
        if job and job.state == "running":
            if not job.move and (faster := faster_models(job, self._state.speeds.of(job))):
                shape = Shape.asked_by(job.spec, job.own_vlan)
                for model, speedup in faster.items():
                    worth = (speedup - 1) / shape.total_gpus()
                    listings[Group(model, shape)] = Candidate(-worth, job_id, job.attempts, speedup)
            self._ratings[job_id] = _Rating(now_s, listings)
        else:
            self._look_at_s.pop(job_id, None)
        if before and before.listings == listings:
            return
        if before:
            self._unlist(before.listings)
        for (model, shape), candidate in listings.items():
            insort(self._lists.setdefault(model, {}).setdefault(shape, []), candidate)
            self.version += 1

    def rate_if_stale(self, candidate: Candidate, now_s: float) -> None:
        """Rate a listed job again, unless its rating is fresh and is of its present attempt."""
        job = self._state.jobs.get(candidate.job_id)
        is_current = job and job.state == "running" and job.attempts == candidate.attempt
        if not is_current or now_s >= self._ratings[candidate.job_id].at_s + RATING_LASTS_S:
            self.rate(candidate.job_id, now_s)

    def put_off(self, job_id: int, group: Group, look_at_s: float) -> None:
        """Take a job out of one group, and rate it again by `look_at_s` at the latest."""
        self._unlist({group: self._ratings[job_id].listings.pop(group)})
        if look_at_s < self._look_at_s.get(job_id, inf):
            self._look_at_s[job_id] = look_at_s
            heapq.heappush(self._looks, (look_at_s, job_id))

    def next_look_s(self) -> float:
        """Return when a job must next be rated. The rotation never needs a step of its own."""
        if self._state.moving.has_newly_running():
            return -inf
        while self._looks and self._look_at_s.get(self._looks[0][1]) != self._looks[0][0]:
            heapq.heappop(self._looks)
        return self._looks[0][0] if self._looks else inf

    def groups_for(self, models: Iterable[str]) -> Iterator[Group]:
        return (Group(model, shape) for model in models for shape in self._lists.get(model, ()))

    def best_in(self, group: Group) -> Candidate | None:
        candidates = self._lists.get(group.model, {}).get(group.shape)
        return candidates[0] if candidates else None

    def _unlist(self, listings: dict[Group, Candidate]) -> None:
        for (model, shape), candidate in listings.items():
            candidates = self._lists[model][shape]
            del candidates[bisect_left(candidates, candidate)]
            if not candidates:
                del self._lists[model][shape]
