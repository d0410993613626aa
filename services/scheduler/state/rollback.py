"""How the recovery from the latest rollback stands: who is awaited, and what is held meanwhile.

A rollback is a restart from an older copy of the journal. recovery/ notices one and reconciles the
journal with the hosts' histories. The rest of the scheduler reads the outcome here.
"""

from collections.abc import Callable, Set

from gpubus.messages.jobs import Job
from gpubus.model.effects import Effects
from gpubus.services.scheduler.journal.recovery_records import RecoveryRecord


class RollbackState:
    """Holds the journal's `RecoveryRecord`, and what follows from it."""

    def __init__(self, is_gone: Callable[[str], bool]) -> None:
        """`is_gone` says whether the admin has given up on the host of that name."""
        self._is_gone = is_gone
        self.record: RecoveryRecord | None = None  # None if there has been no rollback.
        self.unreached: Set[str] = frozenset()  # The hosts that have yet to tell their histories.
        self.last_skipped_id = 0  # No new job gets an id up to this one.
        # The waiting jobs that are held because they may have run before the rollback.
        self._held_in_doubt: set[int] = set()
        self.held_in_doubt: Set[int] = self._held_in_doubt

    def store(self, record: RecoveryRecord) -> Effects:
        """Store and journal how the recovery stands."""
        self.record = record
        self.unreached = frozenset(record.unreached())
        for _, high in record.report.skipped:
            self.last_skipped_id = max(self.last_skipped_id, high)
        return Effects(persist=[record])

    def on_job_changed(self, job: Job) -> None:
        if job.doubt and job.state == "queued":
            self._held_in_doubt.add(job.id)
        else:
            self._held_in_doubt.discard(job.id)

    def awaited_hosts(self) -> tuple[str, ...]:
        """Return the hosts that have yet to tell their histories, and may still do so."""
        return tuple(sorted(name for name in self.unreached if not self._is_gone(name)))

    def was_skipped(self, job_id: int) -> bool:
        """Whether a rollback has left that id to the lost history."""
        skipped = self.record.report.skipped if self.record else ()
        return any(low <= job_id <= high for low, high in skipped)
