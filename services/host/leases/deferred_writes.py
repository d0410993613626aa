"""The ledger's writes that need not hold up a job. Each joins another commit if one comes soon.

A job's end can be reported before it is in the ledger, since its keeper has put the outcome in the
lease's folder. Nearly always the scheduler acknowledges the end a moment later, and the outcome is
then never written to the ledger at all. A lease is **settled** once its end is so acknowledged.

The scheduler's mark waits longest, since a new one may come with every beacon.
"""

from math import inf

from gpubus.messages.recovery import Sealed
from gpubus.services.host.records import Change, Ended, KeptForHead, LeaseRecord, Settled

OUTCOME_WITHIN_S = 0.01
SETTLED_WITHIN_S = 0.2
MARK_WITHIN_S = 2.0


class DeferredWrites:
    """The outcomes, the settled leases and the mark that have yet to be committed."""

    def __init__(self) -> None:
        self._outcomes: dict[int, LeaseRecord] = {}
        self._settled: list[LeaseRecord] = []
        self._mark: Sealed | None = None
        self._mark_due_s = inf
        self._outcomes_due_s = inf
        self._settled_due_s = inf

    def due_s(self) -> float:
        """Return the time by which the writes must have a commit of their own."""
        outcomes_due_s = self._outcomes_due_s if self._outcomes else inf
        return min(outcomes_due_s, self._settled_due_s, self._mark_due_s)

    def add_outcome(self, lease: LeaseRecord, now_s: float) -> None:
        if not self._outcomes:
            self._outcomes_due_s = now_s + OUTCOME_WITHIN_S
        self._outcomes[lease.number] = lease

    def add_settled(self, lease: LeaseRecord, now_s: float) -> None:
        self._outcomes.pop(lease.number, None)
        self._settled.append(lease)
        self._settled_due_s = min(self._settled_due_s, now_s + SETTLED_WITHIN_S)

    def add_mark(self, mark: Sealed, now_s: float) -> None:
        self._mark = mark
        self._mark_due_s = min(self._mark_due_s, now_s + MARK_WITHIN_S)

    def take(self) -> list[Change]:
        changes: list[Change] = [*self._outcomes.values()]
        if self._settled:
            changes += map(Ended, self._settled)
            changes.append(Settled(tuple(lease.number for lease in self._settled)))
        if self._mark:
            changes.append(KeptForHead("mark", self._mark))
        self._mark = None
        self._mark_due_s = inf
        self._outcomes = {}
        self._settled = []
        self._settled_due_s = inf
        return changes
