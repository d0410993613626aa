"""Plays the part of every host in a replay: runs the jobs that are granted, and reports on them.

A job's **work** is its duration in the trace. An attempt gets through that work at the job's speed
on the slowest of its GPUs. An attempt that is stopped ends at once, and the next one goes on with
the work that is left, after it has held its GPUs for the cost of a restart.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import NamedTuple
from zlib import crc32

from gpubus.messages.frames import Beacon, Frame, JobDone, LeaseGrant, StopLease
from gpubus.messages.hosts import HeldLease
from gpubus.messages.members import SCHEDULER
from gpubus.messages.outcomes import Metrics, Outcome, Start
from gpubus.sim.replay.cluster import VLAN, Cluster, models_of
from gpubus.sim.replay.speeds import TrueSpeeds
from gpubus.sim.traces.trace import Trace, TraceJob

PACE_KNOWN_AFTER_S = 5.0  # From an attempt's first step to the beacon that gives its pace.
_PORT = 29500  # A gang starts once each of its hosts has given some port.
_START = Start()


class Behaviour(NamedTuple):
    """How the jobs of a replay behave, beyond what their trace says."""

    speeds: TrueSpeeds = TrueSpeeds()
    is_preemptible: bool = False  # Every job is.
    restart_cost_s: float | None = None  # By default, a job's own overhead if it is known, or 0.

    def may_stop_some(self, trace: Trace) -> bool:
        """Whether any job of the trace is preemptible."""
        return self.is_preemptible or any(j.live and j.live.spec.preemptible for j in trace.jobs)


@dataclass(slots=True)
class _Attempt:
    grants: Sequence[LeaseGrant]  # One for each host.
    started_s: float
    # How long it holds its GPUs before its first step. A trace file does not say how much of a
    # duration that is, so its jobs' first attempts have None.
    overhead_s: float | None
    steps_per_s: float | None  # None if it has no pace to report.
    speed: float
    work_s: float  # What was left when the attempt started.
    is_stopped: bool = False
    is_over: bool = False

    def first_step_at_s(self) -> float:
        return self.started_s + (self.overhead_s or 0.0)

    def whole_run_s(self) -> float:
        return (self.overhead_s or 0.0) + self.work_s / self.speed

    def work_left_s(self, now_s: float) -> float:
        return max(self.work_s - self.speed * max(now_s - self.first_step_at_s(), 0.0), 0.0)

    def metrics(self) -> Metrics | None:
        """Return the attempt's pace. It has no total, which would give its duration away."""
        if self.steps_per_s is None:
            return None
        return Metrics(steps_per_s=self.steps_per_s, first_step_s=self.overhead_s)


def _step_s(name: str) -> float:
    """Return the work of one step. It is arbitrary, so that only ratios of paces tell anything."""
    return 0.01 + crc32(name.encode(errors="backslashreplace")) / 2**32


class _Due(NamedTuple):
    at_s: float
    serial: int  # What is due at one instant comes in the order in which it was planned.
    attempt: _Attempt
    is_end: bool  # If not, its hosts' beacons have news of the attempt.


class ReplayedHosts:
    """All the hosts. They send only the frames that tell the scheduler something new."""

    def __init__(self, trace: Trace, cluster: Cluster, behaviour: Behaviour) -> None:
        self._behaviour = behaviour
        self._handover_s = trace.handover_s
        self._inventories = cluster.inventories()
        self._models = {
            name: {gpu.index: gpu.model_name() for gpu in gpus}
            for name, gpus in cluster.hosts.items()
        }
        # A pace is of use only to a scheduler that has a choice of models, or may stop a job.
        self._is_pace_of_use = behaviour.may_stop_some(trace) or len(models_of([cluster])) > 1
        self._attempts: dict[int, _Attempt] = {}  # The running ones, by job id.
        self._held: dict[str, dict[int, LeaseGrant]] = {name: {} for name in cluster.hosts}
        self._work_left_s: dict[int, float] = {}  # Of the jobs that were stopped, by id.
        self._due: list[_Due] = []  # A heap.
        self._serials = count()

    def first_beacons(self) -> list[Frame]:
        return [self._beacon(name, now_s=0.0) for name in self._inventories]

    def start(self, job: TraceJob, grants: Sequence[LeaseGrant], now_s: float) -> None:
        """Begin an attempt on all of its leases."""
        job_id = grants[0].job_id
        models: set[str] = set()
        for grant in grants:
            lease = grant.lease
            self._held[lease.host][lease.number] = grant
            models.update(map(self._models[lease.host].__getitem__, lease.gpus))
        speed = min(self._behaviour.speeds.of(job, model) for model in models)
        attempt = self._attempts[job_id] = _Attempt(
            grants=grants,
            started_s=now_s,
            overhead_s=self._overhead_s(job, is_restart=job_id in self._work_left_s),
            steps_per_s=self._steps_per_s(job, speed) if self._is_pace_of_use else None,
            speed=speed,
            work_s=self._work_left_s.pop(job_id, job.duration_s),
        )
        if grants[0].rank:
            self._plan(attempt, now_s, is_end=False)
        self._plan(attempt, now_s + attempt.whole_run_s() + self._handover_s, is_end=True)
        if attempt.steps_per_s:
            self._plan(attempt, attempt.first_step_at_s() + PACE_KNOWN_AFTER_S, is_end=False)

    def is_running(self, job_id: int) -> bool:
        return job_id in self._attempts

    def _overhead_s(self, job: TraceJob, *, is_restart: bool) -> float | None:
        if is_restart and self._behaviour.restart_cost_s is not None:
            return self._behaviour.restart_cost_s
        if job.live:
            return job.live.launch_s + job.live.startup_s
        return 0.0 if is_restart else None

    def _steps_per_s(self, job: TraceJob, speed: float) -> float | None:
        """Return the job's pace at that speed. A live job has one only if it reported one."""
        if not job.live:
            return speed / _step_s(job.name)
        if not job.live.steps_per_s:
            return None
        return job.live.steps_per_s * speed / self._behaviour.speeds.of(job, job.ran_on)

    def stop(self, stop: StopLease, now_s: float) -> None:
        """End a job's attempt now, unless it is about to finish anyway."""
        attempt = self._attempts.get(stop.job_id)
        if attempt and not attempt.is_stopped and attempt.work_left_s(now_s) > 0:
            attempt.is_stopped = True
            self._plan(attempt, now_s, is_end=True)

    def next_report_s(self) -> float:
        """Return when a host next has something to say, or infinity if no job is running."""
        due = self._due
        while due and due[0].attempt.is_over:
            heapq.heappop(due)
        return due[0].at_s if due else inf

    def take_reports(self, now_s: float) -> list[Frame]:
        """Return the frames that are due: the attempts' ends, and then the beacons."""
        reports: list[Frame] = []
        with_news: set[str] = set()
        while self.next_report_s() <= now_s:
            due = heapq.heappop(self._due)
            if due.is_end:
                reports += self._end(due.attempt, now_s)
            else:
                with_news.update(grant.lease.host for grant in due.attempt.grants)
        return reports + [self._beacon(name, now_s) for name in sorted(with_news)]

    def _plan(self, attempt: _Attempt, at_s: float, *, is_end: bool) -> None:
        heapq.heappush(self._due, _Due(at_s, next(self._serials), attempt, is_end))

    def _end(self, attempt: _Attempt, now_s: float) -> Iterable[Frame]:
        job_id = attempt.grants[0].job_id
        attempt.is_over = True
        del self._attempts[job_id]
        metrics = attempt.metrics() if now_s > attempt.first_step_at_s() else None
        age_s = 0.0 if attempt.is_stopped else self._handover_s
        if attempt.is_stopped:
            self._work_left_s[job_id] = attempt.work_left_s(now_s)
            run_s = now_s - attempt.started_s
            outcome = Outcome(cause="cancelled", start=_START, run_s=run_s, metrics=metrics)
        else:
            run_s = attempt.whole_run_s()
            outcome = Outcome(
                cause="exited", exit_code=0, start=_START, run_s=run_s, metrics=metrics
            )
        reports = []
        for grant in attempt.grants:
            lease = grant.lease
            del self._held[lease.host][lease.number]
            done = JobDone(
                job_id=job_id, user=grant.user, number=lease.number, outcome=outcome, age_s=age_s
            )
            reports.append(_from_host(lease.host, done))
        return reports

    def _beacon(self, name: str, now_s: float) -> Frame:
        leases = tuple(self._as_held(grant, now_s) for grant in self._held[name].values())
        return _from_host(name, Beacon(inventory=self._inventories[name], leases=leases))

    def _as_held(self, grant: LeaseGrant, now_s: float) -> HeldLease:
        attempt = self._attempts[grant.job_id]
        has_pace = now_s >= attempt.first_step_at_s() + PACE_KNOWN_AFTER_S
        return HeldLease(
            number=grant.lease.number,
            job_id=grant.job_id,
            user=grant.user,
            gpus=grant.lease.gpus,
            gpu_memory_bytes=grant.lease.gpu_memory_bytes,
            start=_START,
            port=_PORT if grant.rank else 0,
            running_s=now_s - attempt.started_s,
            time_s=grant.spec.time_s,
            metrics=attempt.metrics() if has_pace else None,
        )


def _from_host(name: str, body: Beacon | JobDone) -> Frame:
    return Frame(src=name, role="host", dst=SCHEDULER, body=body, path=(VLAN,))
