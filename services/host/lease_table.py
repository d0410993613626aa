"""The leases that a host is running, and every change that one of them can go through."""

from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from gpubus.messages.outcomes import Outcome, Start, Usage
from gpubus.services.host.records import JobProgressed, JobStarted, LeaseRecord


class StartedJob(NamedTuple):
    start: Start
    started_s: float
    keeper_pid: int


class LeaseTable:
    """The leases that have been handed to a workshop, and have not ended.

    Others read the public fields, which are live and read-only views, and make changes only
    through the `on_` methods. A method that changes a lease's record returns the new record, and
    its caller must persist that.
    """

    def __init__(self, running: Iterable[LeaseRecord]) -> None:
        self._running = {lease.number: lease for lease in running}
        self._started: dict[int, StartedJob] = {}
        self._progress: dict[int, JobProgressed] = {}
        self._cancelled: set[int] = set()
        self._last_held_s: dict[int, float] = {}

        # By lease number. A lease counts as running while its workshop is still preparing it.
        self.running: Mapping[int, LeaseRecord] = self._running
        # The running leases whose jobs are known to have started.
        self.started: Mapping[int, StartedJob] = self._started
        # What the running leases' workshops last said of their metrics and checkpoints.
        self.progress: Mapping[int, JobProgressed] = self._progress
        # The running leases that the scheduler has asked to stop.
        self.cancelled: Set[int] = self._cancelled
        # By GPU index: when a job last let go of that GPU.
        self.last_held_s: Mapping[int, float] = self._last_held_s

    def on_handed_to_workshop(self, lease: LeaseRecord) -> None:
        self._running[lease.number] = lease

    def on_job_started(self, event: JobStarted, now_s: float) -> LeaseRecord | None:
        """Note the start. Return the lease's record if that has changed, and otherwise None.

        The keeper's pid is stored only for a runner's job, since the runner may be away when the
        next daemon needs the pid.
        """
        lease = self._running[event.number]
        self._started[event.number] = StartedJob(event.start, now_s - event.age_s, event.keeper)
        if lease.place and lease.keeper != event.keeper:
            return self._change(event.number, keeper=event.keeper)
        return None

    def on_job_progressed(self, event: JobProgressed) -> None:
        if event.number in self._running:
            self._progress[event.number] = event

    def on_usage_measured(self, number: int, usage: Usage, samples: int) -> LeaseRecord:
        return self._change(number, usage=usage, samples=samples)

    def on_time_limit_changed(self, number: int, time_s: float | None) -> LeaseRecord:
        return self._change(number, time_s=time_s, amended=True)

    def on_cancel(self, number: int) -> None:
        self._cancelled.add(number)

    def on_out_of_time(self, number: int) -> LeaseRecord:
        """Record that the host is stopping the job, because its keeper has missed a new limit."""
        return self._change(number, verdict=Outcome(cause="time_limit"))

    def on_idle_too_long(self, number: int, detail: str) -> LeaseRecord:
        """Record that the host is stopping the job at its idle limit. No retry should follow."""
        verdict = Outcome(cause="time_limit", detail=detail, is_hopeless=True)
        return self._change(number, verdict=verdict)

    def on_overuse(
        self, number: int, detail: str, longest_grace_s: float, *, of_ram: bool = False
    ) -> LeaseRecord:
        """Record that the host is stopping the job for using too much of a GPU's memory or RAM."""
        return self._change(
            number,
            verdict=Outcome(cause="fault", detail=detail, took_too_much_memory=of_ram),
            grace_s=min(self._running[number].grace_s, longest_grace_s),
            amended=True,
        )

    def on_peak_memory(self, number: int, peak_bytes: int) -> LeaseRecord:
        return self._change(number, peak_memory_bytes=peak_bytes)

    def on_job_exited(self, number: int, now_s: float) -> LeaseRecord:
        """Remove the lease, which frees its GPUs, and return its last record."""
        lease = self._running.pop(number)
        self._started.pop(number, None)
        self._progress.pop(number, None)
        self._cancelled.discard(number)
        for gpu in lease.gpus:
            self._last_held_s[gpu] = now_s
        return lease

    def _change(self, number: int, **fields: object) -> LeaseRecord:
        lease = self._running[number]._replace(**fields)
        self._running[number] = lease
        return lease
