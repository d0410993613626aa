"""What the journal keeps in order to notice a rollback, and to recover from one.

docs/internals/recovery.md defines the words. A field that is added later must have a default.
"""

from typing import Literal

from gpubus.messages.hosts import Inventory
from gpubus.messages.records import Finite, Natural, Record
from gpubus.messages.recovery import RecoveryReport

KEPT_RUNS = 500

Gap = Literal["too old", "forgetful"]


class Mark(Record, frozen=True, kw_only=True):
    """How far a journal has come. Every commit writes one."""

    run: str = ""  # Names the run of the scheduler that made the commit.
    commits: Natural = 0
    last_job_id: Natural = 0  # No higher id had been given out.
    submitted: Natural = 0  # How many ids had been given out, which leaves out the skipped ones.
    roster_version: Natural = 0
    rolled_back_at: Finite | None = None  # When the latest rollback was noticed.


class Lineage(Record, frozen=True, kw_only=True):
    """The earlier runs that the journal accounts for, each with its last commit.

    A count of commits alone would not do, since a journal that was rolled back counts on.
    """

    runs: tuple[tuple[str, Natural], ...] = ()  # The latest last.
    dropped_through: Natural = 0  # The last commit of the runs that are no longer listed.

    def has(self, mark: Mark) -> bool:
        return mark.commits <= dict(self.runs).get(mark.run, self.dropped_through)

    def plus(self, mark: Mark) -> "Lineage":
        """Return the lineage that accounts for the mark's run as far as that mark."""
        if self.has(mark):
            return self
        runs = [*(each for each in self.runs if each[0] != mark.run), (mark.run, mark.commits)]
        dropped = [commits for _, commits in runs[:-KEPT_RUNS]]
        return Lineage(
            runs=tuple(runs[-KEPT_RUNS:]), dropped_through=max([self.dropped_through, *dropped])
        )


class Suspect(Record, frozen=True, kw_only=True):
    """A host that may have run jobs of which the journal does not know."""

    name: str
    # These three are as the journal had them when the rollback was noticed.
    inventory: Inventory | None = None  # None if the journal had not heard of the host.
    last_lease: Natural = 0
    open_leases: tuple[Natural, ...] = ()
    gap: Gap | None = None  # Set once the host has answered, if it could not tell everything.
    # It was unreached after an earlier rollback, and has been forgotten since. Nobody waits for it,
    # and it raises no new doubt. But if it does come back, its history ends the old doubts.
    is_gone: bool = False


class RecoveryRecord(Record, frozen=True, kw_only=True):
    """How the recovery from the latest rollback stands."""

    report: RecoveryReport  # Less the lists of hosts and the count of held jobs.
    suspects: tuple[Suspect, ...] = ()
    journal: Mark = Mark()  # How far the journal had come when the rollback was noticed.
    # The most that any mark or history has shown of these two fields of a Mark.
    highest_id: Natural = 0
    submitted: Natural = 0
    # The lost history's last commit, if the witness has seen it. `highest_id` is then exact.
    witnessed_commits: Natural | None = None
    epoch: Natural = 0  # The number of the head's epoch when the rollback was noticed.
    found: Natural = 0  # How many jobs the histories have added to the journal.
    # The hosts that have run jobs which the journal lacks, and have no origins for them. Nobody
    # knows those jobs' idempotency keys, so any resent request may be one of them.
    keyless: tuple[str, ...] = ()
    unused_ids: Natural = 0  # How many of the ids below the last were never given out.
    revoked: tuple[str, ...] = ()  # The names that a newer roster has taken out.
    # Leases, each as its host and number, that run rightly and yet could not be adopted.
    spared: tuple[tuple[str, Natural], ...] = ()

    def unreached(self) -> dict[str, Suspect]:
        return {each.name: each for each in self.suspects if each.gap is None}

    def lost(self) -> int:
        """Return how many jobs are known to have been submitted, and are in no history."""
        return max(self.submitted - self.journal.submitted - self.found, 0)

    def has_found_every_job(self) -> bool:
        """Whether every job that the lost history accepted is known to be back in the journal."""
        # After a jump of the ids, not even the witness knows how many jobs were accepted.
        is_count_exact = self.witnessed_commits is not None and not self.unused_ids
        return is_count_exact and not self.lost()

    def with_report(self, **changes: object) -> "RecoveryRecord":
        return self._replace(report=self.report._replace(**changes))
