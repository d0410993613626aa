"""What a host remembers for its head: the newest mark and roster, and the history of its leases.

`messages/recovery.py` says why a head needs them. A mark changes all the time, so it is saved with
the next commit that happens anyway, and gets a commit of its own only on a quiet host. A roster is
saved at once, since it may revoke a key.

A request for the history is answered in the step after the one in which it came. By then the ledger
has every change that the core made before, so the answer misses no lease.
"""

from collections.abc import Collection, Iterator
from typing import Protocol

from gpubus.messages.frames import Frame
from gpubus.messages.hosts import Inventory
from gpubus.messages.records import pack
from gpubus.messages.recovery import AskHistory, History, KeepMark, PastLease, Sealed
from gpubus.model.effects import Effects, answer
from gpubus.services.host.lease_table import LeaseTable
from gpubus.services.host.leases.deferred_writes import DeferredWrites
from gpubus.services.host.leases.reporting import Reporter
from gpubus.services.host.records import KeptForHead, SealedKind

# A page has at least one lease, and the largest job takes little more than half a frame.
PAGE_BYTES = 256 * 2**10
PAGE_LEASES = 500


class LedgerArchive(Protocol):
    """The part of the ledger that a host's core may read."""

    def sealed(self, kind: SealedKind) -> Sealed | None: ...

    def forgotten_through(self) -> int: ...

    def past_leases(
        self, after: int, numbers: Collection[int], now_s: float
    ) -> Iterator[PastLease]:
        """Yield the leases above `after` and those in `numbers`, in the order of their numbers."""


class HeadMemory:
    """Keeps what the scheduler sends in a KeepMark, and answers its AskHistory.

    A host with no `archive` starts with no mark, and says that it has forgotten all its leases.
    """

    def __init__(
        self,
        archive: LedgerArchive | None,
        *,
        leases: LeaseTable,
        reporter: Reporter,
        deferred_writes: DeferredWrites,
    ) -> None:
        self.mark = archive.sealed("mark") if archive else None
        self._roster = archive.sealed("roster") if archive else None
        self._archive = archive
        self._leases = leases
        self._reporter = reporter
        self._deferred_writes = deferred_writes
        self._requests: list[tuple[Frame, AskHistory]] = []

    def roster_version(self) -> int:
        return self._roster.version if self._roster else 0

    def has_requests(self) -> bool:
        return bool(self._requests)

    def on_keep_mark(self, keep: KeepMark, now_s: float) -> Effects:
        if _is_newer(keep.mark, self.mark):
            self.mark = keep.mark
            self._deferred_writes.add_mark(keep.mark, now_s)
        if keep.roster and _is_newer(keep.roster, self._roster):
            self._roster = keep.roster
            return Effects(persist=[KeptForHead("roster", keep.roster)])
        return Effects()

    def on_ask_history(self, frame: Frame, ask: AskHistory) -> None:
        self._requests.append((frame, ask))

    def answer_requests(
        self, host: str, inventory: Inventory, highest: int, now_s: float
    ) -> Effects:
        """Answer the last step's requests. `highest` is the highest number that has been spent."""
        effects = Effects()
        for frame, ask in self._requests:
            leases: list[PastLease] = []
            more = False
            size_bytes = 0
            stored = (
                self._archive.past_leases(ask.after, ask.numbers, now_s) if self._archive else ()
            )
            for past in stored:
                lease = past.lease._replace(host=host, vlan=inventory.vlan)
                past = self._up_to_date(past._replace(lease=lease), now_s)
                size_bytes += len(pack(past))
                more = bool(leases) and (size_bytes > PAGE_BYTES or len(leases) == PAGE_LEASES)
                if more:
                    break
                leases.append(past)
            history = History(
                ledger=inventory.ledger,
                leases=tuple(leases),
                more=more,
                forgotten_through=self._archive.forgotten_through() if self._archive else highest,
                roster=self._roster if ask.with_roster else None,
            )
            effects += answer(frame, history)
        self._requests = []
        return effects

    def _up_to_date(self, past: PastLease, now_s: float) -> PastLease:
        """Add the start or the end of a lease that the scheduler has yet to settle."""
        number = past.lease.number
        if started := self._leases.started.get(number):
            return past._replace(start=started.start)
        ended = self._reporter.unacknowledged(number)
        if ended and ended.outcome:
            ended_ago_s = max(now_s - ended.ended_s, 0)
            return past._replace(
                start=ended.outcome.start, outcome=ended.outcome, ended_ago_s=ended_ago_s
            )
        return past


def _is_newer(offered: Sealed, kept: Sealed | None) -> bool:
    return kept is None or offered.version > kept.version
