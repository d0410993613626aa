"""Tells the scheduler of starts and ends, and of each end again until it is acknowledged."""

from collections.abc import Iterable
from math import inf

from gpubus.messages.frames import JobDone, JobStart
from gpubus.messages.members import SCHEDULER
from gpubus.model.effects import Send
from gpubus.services.host.leases.deferred_writes import DeferredWrites
from gpubus.services.host.records import LeaseRecord

RESEND_S = 1.0
BATCH_S = 0.02  # How long a report that can wait is kept, so that several go out together.


class Reporter:
    """The reports that are waiting to be sent, and the ends that the scheduler has to acknowledge.

    A start is sent only once, since every beacon repeats it.
    """

    def __init__(self, ended: Iterable[LeaseRecord], deferred_writes: DeferredWrites) -> None:
        self._unacknowledged = {lease.number: lease for lease in ended}
        self._deferred_writes = deferred_writes
        self._pending: list[JobStart | LeaseRecord] = []  # A record here stands for its end.
        self._unsaved: list[LeaseRecord] = []
        self._pending_due_s = inf
        self._resend_at_s = -inf

    def unacknowledged_ends(self) -> int:
        return len(self._unacknowledged)

    def unacknowledged(self, number: int) -> LeaseRecord | None:
        return self._unacknowledged.get(number)

    def due_s(self) -> float:
        return min(self._pending_due_s, self._resend_at_s if self._unacknowledged else inf)

    def add_start(self, start: JobStart, now_s: float, *, can_wait: bool) -> None:
        self._add(start, now_s, can_wait)

    def add_end(self, lease: LeaseRecord, now_s: float, *, can_wait: bool, is_saved: bool) -> None:
        """Queue the report of an end. `is_saved` says that the caller is persisting the outcome."""
        if not self._unacknowledged:
            self._resend_at_s = now_s + RESEND_S
        self._unacknowledged[lease.number] = lease
        if not is_saved:
            self._unsaved.append(lease)
        self._add(lease, now_s, can_wait)

    def was_returned(self, number: int) -> bool:
        """Return whether the lease was handed back, and the scheduler may not know that yet."""
        lease = self._unacknowledged.get(number)
        return bool(lease and lease.outcome and lease.outcome.cause == "returned")

    def on_acknowledged(self, number: int, now_s: float) -> None:
        if lease := self._unacknowledged.pop(number, None):
            self._deferred_writes.add_settled(lease, now_s)

    def resend_now(self) -> None:
        self._resend_at_s = -inf

    def take(self, now_s: float) -> list[Send]:
        """Return the resends that are due, followed by all the pending reports, due or not."""
        reports = self._pending
        self._pending = []
        self._pending_due_s = inf
        if self._unacknowledged and now_s >= self._resend_at_s:
            self._resend_at_s = now_s + RESEND_S
            resends = [lease for lease in self._unacknowledged.values() if lease not in reports]
            reports = resends + reports
        for lease in self._unsaved:
            if lease.number in self._unacknowledged:
                self._deferred_writes.add_outcome(lease, now_s)
        self._unsaved = []
        return [
            Send(SCHEDULER, each if isinstance(each, JobStart) else _job_done(each, now_s))
            for each in reports
        ]

    def _add(self, report: JobStart | LeaseRecord, now_s: float, can_wait: bool) -> None:
        self._pending.append(report)
        due_s = now_s + BATCH_S if can_wait else now_s
        self._pending_due_s = min(self._pending_due_s, due_s)


def _job_done(lease: LeaseRecord, now_s: float) -> JobDone:
    assert lease.outcome is not None
    age_s = max(now_s - lease.ended_s, 0)
    return JobDone(
        job_id=lease.job_id,
        user=lease.user,
        number=lease.number,
        outcome=lease.outcome,
        age_s=age_s,
    )
