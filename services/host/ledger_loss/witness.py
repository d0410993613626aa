"""A copy of a ledger's open leases, kept outside the home and rewritten after every commit.

The copy is written before the commit's jobs start, so it normally has every job that is running.
It is not synced, and nothing depends on its being complete: a job that it lacks is killed.
"""

from pathlib import Path

from gpubus.home.witness import Witness
from gpubus.messages.records import Record, Signed
from gpubus.messages.recovery import Sealed
from gpubus.services.host.ledger import Essentials


class LargeEssentials(Record, frozen=True, kw_only=True):
    """The fields of `Essentials` that are too large to write each time, and seldom change."""

    shared_specs: tuple[tuple[Signed, bytes], ...] = ()
    roster: Sealed | None = None


class LedgerWitness:
    """The witness of the ledger at `path`. A home that is made anew has another `identity`."""

    def __init__(self, path: Path, identity: str) -> None:
        self._small = Witness(path, identity, Essentials)
        self._large = Witness(path, identity, LargeEssentials)
        self._written: LargeEssentials | None = None

    def read(self) -> Essentials | None:
        small = self._small.read()
        large = self._large.read() or LargeEssentials()
        return small and small._replace(shared_specs=large.shared_specs, roster=large.roster)

    def write(self, essentials: Essentials) -> None:
        large = LargeEssentials(shared_specs=essentials.shared_specs, roster=essentials.roster)
        if large != self._written:
            self._large.write(large)
            self._written = large
        self._small.write(essentials._replace(shared_specs=(), roster=None))

    def close(self) -> None:
        self._small.close()
        self._large.close()
