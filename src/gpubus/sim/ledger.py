"""A host's ledger in memory. It outlives a core, as the file outlives a process."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from gpubus.messages.recovery import PastLease, Sealed
from gpubus.services.host import records


class _Entry(NamedTuple):
    past: PastLease
    granted_s: float
    ended_s: float = 0.0


class MemoryLedger:
    """Stands in for a host's ledger. Its history has no limit, and is never erased."""

    def __init__(self) -> None:
        self.spent = records.Spent()
        self.leases: dict[int, records.LeaseRecord] = {}
        self._history: dict[int, _Entry] = {}
        self._sealed: dict[records.SealedKind, Sealed] = {}

    def commit(self, batch: list[records.Change]) -> None:
        for change in batch:
            match change:
                case records.Granted(grant=grant, at_s=at_s):
                    past = change.facts()._replace(spec=grant.spec, origin=grant.origin)
                    self._history[grant.lease.number] = _Entry(past, at_s)
                case records.LeaseRecord(number=number):
                    self.leases[number] = change
                    if number not in self._history:
                        self._history[number] = _Entry(change.facts(), change.ended_s)
                case records.Spent():
                    self.spent = change
                case records.Ended(lease=lease) if lease.outcome:
                    entry = self._history[lease.number]
                    past = entry.past._replace(start=lease.outcome.start, outcome=lease.outcome)
                    self._history[lease.number] = _Entry(past, entry.granted_s, lease.ended_s)
                case records.Settled(numbers):
                    for number in numbers:
                        self.leases.pop(number, None)
                case records.KeptForHead(kind=kind, sealed=sealed):
                    self._sealed[kind] = sealed

    def sealed(self, kind: records.SealedKind) -> Sealed | None:
        return self._sealed.get(kind)

    def forgotten_through(self) -> int:
        return 0

    def past_leases(
        self, after: int, numbers: Collection[int], now_s: float
    ) -> Iterator[PastLease]:
        named = set(numbers)
        for number in sorted(each for each in self._history if each > after or each in named):
            past, granted_s, ended_s = self._history[number]
            yield past._replace(
                granted_ago_s=max(now_s - granted_s, 0),
                ended_ago_s=max(now_s - ended_s, 0) if past.outcome else 0.0,
            )
