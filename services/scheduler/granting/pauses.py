"""Pauses: stops long preemptible jobs for a short one of their own priority.

This is the setting `pause_long_jobs`. The idea is from Tiresias (Gu et al., NSDI 2019): nobody
knows a job's length, but one that has run for long is likely to run for long yet. So a short job
saves far more time by going first than the long job loses.

A waiting job that does not fit may pause others in two cases:

- Each of them is predicted to have `LONGER_BY` times its length left.
- It has waited for so long that `auto` puts it ahead of shorter jobs, which could pause nobody
  while it stood in their way. That includes a job whose pause is over, which is how it goes on.

In the first case the job first waits for as long as the restart would cost, since a GPU may well
come free by then. `pausable.py` says which jobs may be paused at all.

A pause is an eviction (`preemption.py`) whose victims have a `Pause` in their records. They then
wait in the queue, as `queue/orders/pausing.py` describes.
"""

import heapq
from collections.abc import Iterator
from functools import partial
from math import inf

from gpubus.messages.jobs import Job, Pause
from gpubus.model.effects import Effects
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.granting.pausable import PausableJobs, length_of
from gpubus.services.scheduler.granting.preemption import (
    PAUSABLE,
    Evictions,
    Leaver,
    Plan,
    leavers_for,
    plan_among,
    unreserved_capacity,
)
from gpubus.services.scheduler.granting.reservations import Reservation
from gpubus.services.scheduler.queue.lanes import Lane
from gpubus.services.scheduler.queue.orders.pausing import AutoWithPauses
from gpubus.services.scheduler.state.cluster import ClusterState

LONGER_BY = 1.5

# Minus the length of the shortest job that a host must pause for one rank, and the host.
_Bid = tuple[float, str, Host]


class Pauses:
    """Begins the evictions that pause jobs, and keeps their timers."""

    def __init__(self, state: ClusterState, order: AutoWithPauses, evictions: Evictions) -> None:
        self._state = state
        self._order = order
        self._evictions = evictions
        self._pausable = PausableJobs(state)
        # The jobs that could pause others, but that first wait for a GPU to come free: until when.
        self._patient: dict[int, float] = {}
        self._patience_ends: list[tuple[float, int]] = []  # The same, as a heap.

    def run_timers(self, now_s: float) -> None:
        """Do what the passing of time calls for. Whatever changes makes the cycle look again."""
        self._follow_attempts()
        self._pausable.review_a_slice(now_s)
        while self._patience_ends and self._patience_ends[0][0] <= now_s:
            _, job_id = heapq.heappop(self._patience_ends)
            del self._patient[job_id]
            if job_id in self._state.queue:
                self._state.pool.on_bars_changed()
        if self._order.next_end_s() <= now_s:
            self._state.queue.rescore(now_s)

    def next_timer_s(self, now_s: float) -> float:
        """Return when the passing of time may next let a waiting job start."""
        self._follow_attempts()
        patience_s = self._patience_ends[0][0] if self._patience_ends else inf
        return max(min(patience_s, self._pausable.next_review_s(), self._order.next_end_s()), now_s)

    def _follow_attempts(self) -> None:
        for job_id in self._order.take_started_and_stopped():
            self._pausable.on_changed(job_id)
        for job_id in self._state.restarts.take_newly_timed():
            self._pausable.on_changed(job_id)

    def begin(
        self, lane: Lane, shape: Shape, ahead: list[Reservation], now_s: float
    ) -> Effects | None:
        """Pause jobs for the lane's head. Return None if it must wait."""
        state, job = self._state, lane.head
        if not self._pausable.has_any_of(0.0):
            return None
        has_waited_long = self._order.has_waited_long(lane)
        if job.id in self._patient and not has_waited_long:
            return None
        work_s = state.predictor.predict_s(job, now_s)
        least_length = 0.0 if has_waited_long else LONGER_BY * length_of(job, work_s)
        if not self._pausable.has_any_of(least_length):
            return None
        ahead = [each for each in ahead if not self._may_borrow(job, work_s, each)]
        if not (plan := self._plan(job, shape, ahead, least_length)):
            return None

        paused = [state.jobs[job_id] for job_id in plan.paused]
        if not self._are_still_long(paused, least_length, now_s):
            return Effects()  # Begin again, with their new lengths.
        if not has_waited_long and self._waits_a_little(job, paused, now_s):
            return None
        pauses = {}
        for each in paused:
            ends_at = now_s + self._pausable.pause_s(each, now_s)
            pauses[each.id] = Pause(attempt=each.attempts, for_id=job.id, at=now_s, ends_at=ends_at)
        return self._evictions.carry_out(job, plan, now_s, pauses)

    def _may_borrow(self, job: Job, work_s: float, reservation: Reservation) -> bool:
        is_short = reservation.max_loan_s is not None and work_s <= reservation.max_loan_s
        return is_short and job.spec.priority >= self._state.jobs[reservation.job_id].spec.priority

    def _are_still_long(self, jobs: list[Job], least_length: float, now_s: float) -> bool:
        """Review the jobs, since their last reviews may be old."""
        for job in jobs:
            self._pausable.review(job, now_s)
        lengths = [self._pausable.length(job.id) for job in jobs]
        return all(length is not None and length >= least_length for length in lengths)

    def _waits_a_little(self, job: Job, paused: list[Job], now_s: float) -> bool:
        """Whether the job has waited for less than a restart costs. If so, set a timer."""
        if not paused:
            return False
        since_s = job.pause.at if job.pause else job.submitted_at
        until_s = since_s + max(self._pausable.restart_s(each, now_s) for each in paused)
        if until_s <= now_s:
            return False
        self._patient[job.id] = until_s
        heapq.heappush(self._patience_ends, (until_s, job.id))
        return True

    # Choosing whom to pause.

    def _plan(
        self, job: Job, shape: Shape, ahead: list[Reservation], least_length: float
    ) -> Plan | None:
        """Make room on the hosts with the longest jobs, and look at no more hosts than needed."""
        leavers_on: dict[Host, list[Leaver]] = {}
        ranks = 0
        enough = shape.nodes
        for host in self._best_hosts(job, shape, ahead, least_length):
            leavers = self._leavers(job, host, least_length, spared=job.ancestors)
            free = unreserved_capacity(host, ahead)
            ends = free.ends_needed(shape, (each.lease for each in leavers)) if free else []
            is_kept_from_the_job = shape.nodes == 1 and ends == [0]  # It has room, as it is.
            if not ends or is_kept_from_the_job:
                continue
            leavers_on[host] = leavers
            ranks += len(ends)
            if ranks >= enough:
                if plan := plan_among(self._state, job, shape, ahead, None, leavers_on):
                    return plan
                enough *= 2  # Those hosts cannot all reach each other.
        if ranks < shape.nodes:
            return None
        return plan_among(self._state, job, shape, ahead, None, leavers_on)

    def _best_hosts(
        self, job: Job, shape: Shape, ahead: list[Reservation], least_length: float
    ) -> Iterator[Host]:
        """Yield the hosts where such long jobs are in the way. Reserved hosts come last."""
        question = f"pauses for {job.spec.priority}"
        reserved = {host for each in ahead for host in each.hosts}
        put_off = []
        for minus_length, _, host in self._state.pool.ask_all(
            question, shape, partial(self._bid, job)
        ).sorted:
            if -minus_length < least_length:
                break
            if host in reserved:
                put_off.append(host)
            else:
                yield host
        yield from put_off

    def _bid(self, job: Job, host: Host, shape: Shape) -> _Bid | None:
        """Return the host's bid, which is the same for all jobs of the shape and priority."""
        if not host.ranks_if_idle(shape):
            return None
        leavers = self._leavers(job, host, least_length=0.0, spared=())
        future = host.free.copy()
        minus_length = -inf
        for leaver in leavers:
            if future.ranks(shape):
                break
            future.give_back(leaver.lease)
            if leaver.tier == PAUSABLE:
                minus_length = leaver.seniority
        return (minus_length, host.name, host) if future.ranks(shape) else None

    def _leavers(
        self, job: Job, host: Host, least_length: float, spared: tuple[int, ...]
    ) -> list[Leaver]:
        """Return the leases that any eviction could stop, and then those of the longest jobs."""
        state, priority = self._state, job.spec.priority
        leavers = leavers_for(state, host, job)
        leaving = {leaver.lease.number for leaver in leavers}
        pausable = []
        for number, entry in host.leases.items():
            length = self._pausable.length(entry.job_id)
            if length is None or length < least_length or number in leaving:
                continue
            if entry.job_id not in spared and state.jobs[entry.job_id].spec.priority == priority:
                pausable.append(Leaver(PAUSABLE, priority, -length, entry.job_id, entry.lease))
        return leavers + sorted(pausable, key=lambda each: (each.seniority, each.job_id))
