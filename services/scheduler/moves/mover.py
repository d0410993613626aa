"""Decides which running jobs move to which idle GPUs. It runs after the granting cycle.

A **search** takes the groups of `candidates.py` whose model has a free GPU, the best first, and
tries the best job of each. It is made only after something has changed, and tries a few jobs at
each step.
"""

import heapq
from itertools import count
from typing import NamedTuple

from gpubus.messages.jobs import Job, Move
from gpubus.model.effects import Effects
from gpubus.services.scheduler.capacity.placement import Place
from gpubus.services.scheduler.files.logistics import Logistics
from gpubus.services.scheduler.lifecycle.metrics import with_latest_usage
from gpubus.services.scheduler.moves import gains
from gpubus.services.scheduler.moves.candidates import Candidate, Candidates, Group
from gpubus.services.scheduler.moves.destinations import Destinations
from gpubus.services.scheduler.moves.under_way import MovesUnderWay
from gpubus.services.scheduler.state.cluster import ClusterState

RATED_IN_A_STEP = 8
RATED_IN_A_BUSY_STEP = 2  # While no GPU is idle.
TRIED_IN_A_STEP = 4
MOST_UNDER_WAY = 32


class _Pending(NamedTuple):
    """A group that the search has yet to try."""

    best: Candidate  # As it was when the group was last looked at.
    serial: int  # Groups do not sort, so this settles ties.
    group: Group


class Mover:
    """Begins the moves, and sees them through."""

    def __init__(self, state: ClusterState, logistics: Logistics) -> None:
        self._state = state
        self._candidates = Candidates(state)
        self._under_way = MovesUnderWay(state, logistics)
        self._pending: list[_Pending] = []  # A heap.
        self._serials = count()
        self._searched_at: tuple[int, int, int] | None = None  # The versions that the last one saw.

    def before_granting(self, now_s: float) -> Effects:
        """Start the jobs whose moves are over, so that the cycle can hand out their old GPUs."""
        return self._under_way.advance_the_stopped(now_s)

    def after_granting(self, now_s: float) -> Effects:
        """Begin moves to the GPUs that the cycle has left idle."""
        state = self._state
        destinations = Destinations(state)
        effects = Effects()
        if state.may_move_jobs():
            if destinations.may_have_any():
                self._candidates.rate_a_few(RATED_IN_A_STEP, now_s)
                effects += self._search_a_little(destinations, now_s)
            else:
                self._candidates.rate_a_few(RATED_IN_A_BUSY_STEP, now_s)
        if state.moving.job_ids:
            effects += self._under_way.advance_the_running(destinations, now_s)
        return effects

    def _search_a_little(self, destinations: Destinations, now_s: float) -> Effects:
        state, candidates = self._state, self._candidates
        effects = Effects()
        if not self._pending and self._searched_at != self._versions():
            self._searched_at = self._versions()
            for group in candidates.groups_for(sorted(state.pool.free_models())):
                self._add_pending(group)
        for _ in range(TRIED_IN_A_STEP):
            if len(state.moving.job_ids) >= MOST_UNDER_WAY:
                return effects  # The end of one of them brings another step.
            if self._pending:
                effects += self._try(heapq.heappop(self._pending).group, destinations, now_s)
        has_more = self._pending or self._searched_at != self._versions()
        effects.wake_at_s = now_s if has_more else max(candidates.next_look_s(), now_s)
        return effects

    def _versions(self) -> tuple[int, int, int]:
        return self._state.queue.version, self._state.pool.version, self._candidates.version

    def _add_pending(self, group: Group) -> None:
        if best := self._candidates.best_in(group):
            heapq.heappush(self._pending, _Pending(best, next(self._serials), group))

    def _try(self, group: Group, destinations: Destinations, now_s: float) -> Effects:
        """Try a group's best job. Its next is tried later, unless the group has no idle GPU."""
        state, candidates = self._state, self._candidates
        effects = Effects()
        best = candidates.best_in(group)
        if best is None or group.model not in state.pool.free_models():
            return effects
        candidates.rate_if_stale(best, now_s)
        if best == candidates.best_in(group):
            job = state.jobs[best.job_id]
            offers = destinations.idle_offers(job, group.model)
            if sum(offer.ranks for offer in offers) < job.spec.nodes:
                return effects
            with_usage = with_latest_usage(state, job)
            places = destinations.places_among(with_usage, group.model, offers)
            if move := self._plan(with_usage, group.model, best.speedup, places, now_s):
                effects += self._under_way.begin(job, move)
                candidates.rate(job.id, now_s)
            else:
                candidates.put_off(job.id, group, self._look_at_s(job, now_s))
        self._add_pending(group)
        return effects

    def _plan(
        self, job: Job, model: str, speedup: float, places: list[Place], now_s: float
    ) -> Move | None:
        """Return the job's move to those places, or None if the job should stay for now."""
        state = self._state
        if not places or job.move or job.started_at is None or not gains.may_be_stopped(state, job):
            return None
        gain = gains.gain_of(state, job, speedup, now_s)
        if job.spec.snapshot and [each.host.name for each in places] != _hosts_of(job):
            gain = gain._replace(cost_s=gain.cost_s + state.restarts.copy_s(job))
        if not gain.is_worthwhile() or now_s < self._settled_at_s(job, now_s):
            return None
        present = [Place(state.hosts[lease.host], lease.gpus) for lease in job.leases]
        if any(not each.host.free.gpus.keys() >= {*each.gpus} for each in present):
            return None  # The job's host has lost one of its GPUs.
        if state.large_gpus.why_kept(
            places, present, run_s=gain.run_s, slowdown=speedup, now_s=now_s
        ):
            return None
        shape = state.queue.shape_of(job)
        bookings = tuple(
            each.host.next_lease(each.gpus, shape)._replace(number=0) for each in places
        )
        more_gpus = sum(map(state.gpus_of, bookings)) - job.gpus_held()  # A share's part may grow.
        if not state.quotas.may_have(job.user, more_gpus):
            return None
        from_model = gains.slowest_model(job, state.speeds.of(job))
        return Move(
            attempt=job.attempts,
            at=now_s,
            from_model=from_model,
            other_old_models=tuple(each for each in job.gpu_models if each != from_model),
            to_model=model,
            speedup=speedup,
            saved_s=gain.saved_s,
            cost_s=gain.cost_s,
            bookings=bookings,
        )

    def _settled_at_s(self, job: Job, now_s: float) -> float:
        settled_at_s = gains.settled_at_s(self._state, job, now_s)
        return max(settled_at_s, self._under_way.rests_until_s(job))

    def _look_at_s(self, job: Job, now_s: float) -> float:
        if (settled_at_s := self._settled_at_s(job, now_s)) > now_s:
            return settled_at_s
        return gains.next_look_s(self._state, job, now_s)


def _hosts_of(job: Job) -> list[str]:
    return [lease.host for lease in job.leases]
