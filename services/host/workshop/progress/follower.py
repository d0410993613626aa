"""Looks at each running job's metrics file and logs in turn, and reports what has changed.

A job that writes its steps to `GPUBUS_METRICS` is taken at its word, and its log is not read. For
any other job, the log may give the pace and the total.

A look that finds nothing new only asks for the files' sizes. Reading is done in a thread, one job
at a time, and the follower rests in proportion to what it costs.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable

from gpubus.messages.outcomes import Metrics, Outcome
from gpubus.services.host.keeper.folder import uptime_s
from gpubus.services.host.keeper.logfiles import size_of
from gpubus.services.host.workshop.progress.log_reader import LogReader
from gpubus.services.host.workshop.progress.metrics_file import MetricsReader
from gpubus.services.host.workshop.progress.pace import Estimates
from gpubus.services.host.workshop.progress.write_clock import WriteClock

STREAMS = ("stdout", "stderr")
LOOK_EVERY_S = 1.0
EAGERLY_EVERY_S = 0.2
EAGER_FOR_S = 5.0  # Looks are eager for this long after a job's start, and after its first step.
JOBS_REST_FACTOR = 100  # A job's next look waits so many times the CPU time of its last.
FIRST_READS = 20  # These wait less, so that a short job has a pace even if it floods its log.
FIRST_REST_FACTOR = 10
LONGEST_JOBS_REST_S = 5.0
REST_FACTOR = 10  # After a slow round of all jobs, the follower rests so many times as long.


class FollowedJob:
    """What one lease's files say of its progress. Only `read` and `read_last` block."""

    def __init__(self, lease_folder: str) -> None:
        self.look_at_s = 0.0  # By the uptime.
        self._folder = lease_folder
        self._started_s: float | None = None  # It stays unknown after a reboot.
        self._clocks = {name: WriteClock() for name in ("metrics", *STREAMS)}
        self._file = MetricsReader(lease_folder, self._clocks["metrics"])
        self._log: LogReader | None = None
        self._log_sizes = dict.fromkeys(STREAMS, 0)
        self._is_log_needed = True
        self._is_adopted = False
        self._reads = 0
        self._estimates: Estimates | None = None
        self._lock = threading.Lock()  # A job may end while its files are being read.

    def on_adopted(self) -> None:
        self._is_adopted = True

    def on_started(self, age_s: float) -> None:
        self._started_s = uptime_s() - age_s
        self.look_at_s = self._started_s + EAGERLY_EVERY_S
        for clock in self._clocks.values():
            clock.on_started(age_s)

    def has_news(self) -> bool:
        """Return whether any file has changed, and put off the next look."""
        self.look_at_s = uptime_s() + (EAGERLY_EVERY_S if self._is_young() else LOOK_EVERY_S)
        changed = {"metrics": self._file.has_news()}
        if self._is_log_needed:
            changed |= {stream: self._has_grown(stream) for stream in STREAMS}
        for name, has_changed in changed.items():
            if not has_changed:
                self._clocks[name].on_no_news()
        return any(changed.values())

    def read(self) -> None:
        began_s = time.thread_time()
        self._read(has_ended=False)
        self._reads += 1
        factor = FIRST_REST_FACTOR if self._reads <= FIRST_READS else JOBS_REST_FACTOR
        rest_s = min(factor * (time.thread_time() - began_s), LONGEST_JOBS_REST_S)
        every_s = LOOK_EVERY_S if self._has_a_settled_pace() else EAGERLY_EVERY_S
        self.look_at_s = uptime_s() + max(every_s, rest_s)

    def metrics(self) -> Metrics | None:
        """Return what to report of the job while it runs."""
        if self._estimates is None:
            return None
        metrics, pace = self._estimates
        if self._is_log_needed and metrics.total and metrics.step == metrics.total:
            # The job outlives its counter, so that was not all of its work.
            metrics = metrics._replace(step=None, total=None, left_s=None)
        if metrics.left_s and self._started_s is not None:
            # The time left goes down between two steps too. Whole seconds keep reports few.
            passed_s = math.floor(pace.time_towards_next_s(uptime_s() - self._started_s))
            metrics = metrics._replace(left_s=max(metrics.left_s - passed_s, 0.0))
        return _unless_empty(metrics)

    def is_worth_a_last_read(self, outcome: Outcome) -> bool:
        """Return whether the ended job may have any metrics. One look at a log gives no pace."""
        if self._log is not None:
            return self._log.has_counters() or self._file.exists()
        has_output = bool(outcome.stdout_bytes or outcome.stderr_bytes)
        return (self._is_adopted and has_output) or self._file.exists()

    def read_last(self, outcome: Outcome) -> Metrics | None:
        """Return the metrics for the job's outcome."""
        self._read(has_ended=True)
        if self._estimates is None:
            return None
        metrics = self._estimates.metrics._replace(left_s=None)
        if self._is_log_needed and outcome.is_success() and metrics.step != metrics.total:
            # A job need not print its last step, and "90%" would be untrue of one that is done.
            metrics = metrics._replace(step=None, total=None)
        return _unless_empty(metrics)

    def _is_young(self) -> bool:
        return self._started_s is not None and uptime_s() - self._started_s < EAGER_FOR_S

    def _has_a_settled_pace(self) -> bool:
        if self._estimates is None or self._estimates.metrics.steps_per_s is None:
            return False
        return self._estimates.pace.span_s() >= EAGER_FOR_S

    def _has_grown(self, stream: str) -> bool:
        before = self._log_sizes[stream]
        with contextlib.suppress(OSError):
            self._log_sizes[stream] = size_of(self._folder, stream)
        return self._log_sizes[stream] != before

    def _read(self, *, has_ended: bool) -> None:
        with self._lock:
            reported = self._file.read(has_ended=has_ended)
            if reported and (reported.metrics.step, reported.metrics.total) != (None, None):
                self._is_log_needed = False
            logged = self._read_log(has_ended) if self._is_log_needed else None
            if reported and logged:
                both = logged.metrics._replace(values=reported.metrics.values, is_from_log=False)
                logged = logged._replace(metrics=both)
            self._estimates = logged or reported

    def _read_log(self, has_ended: bool) -> Estimates | None:
        if self._log is None:
            if not any(self._log_sizes.values()) and not self._is_adopted:
                return None
            self._log = LogReader(self._folder, self._clocks)
        return self._log.read(has_ended=has_ended)


class ProgressFollower:
    """Follows a workshop's running jobs, and calls `on_metrics` with each lease's number."""

    def __init__(self, on_metrics: Callable[[int, Metrics | None], None]) -> None:
        self._on_metrics = on_metrics
        self._jobs: dict[int, FollowedJob] = {}
        self._has_jobs = asyncio.Event()

    def follow(self, number: int, lease_folder: str) -> FollowedJob:
        if number not in self._jobs:
            self._jobs[number] = FollowedJob(lease_folder)
            self._has_jobs.set()
        return self._jobs[number]

    def release(self, number: int, outcome: Outcome) -> FollowedJob | None:
        """Stop following a lease. Return its job, if a last read may find any metrics."""
        job = self._jobs.pop(number, None)
        return job if job and job.is_worth_a_last_read(outcome) else None

    async def run(self) -> None:
        rest_s = 0.0
        while True:
            if not self._jobs:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            await asyncio.sleep(max(EAGERLY_EVERY_S, rest_s))
            began_s = time.process_time()
            await self._look_at_jobs()
            rest_s = min(REST_FACTOR * (time.process_time() - began_s), LONGEST_JOBS_REST_S)

    async def _look_at_jobs(self) -> None:
        for number, job in list(self._jobs.items()):
            if number not in self._jobs or uptime_s() < job.look_at_s:
                continue
            if job.has_news():
                await asyncio.to_thread(job.read)
            if number in self._jobs:
                self._on_metrics(number, job.metrics())


def _unless_empty(metrics: Metrics) -> Metrics | None:
    return None if metrics._replace(is_from_log=False) == Metrics() else metrics
