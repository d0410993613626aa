"""Which machine is the head, and how its members keep track of that.

An **epoch** is one machine's time as the head. A person begins a new one, with `gpubus takeover` or
`gpubus restore`; nothing is elected. Every head has the same keys, so only addresses change.

A head's bus answers each hello with its epoch and with its standby's addresses. A member keeps them
on disk, tries the other addresses when its bus is silent, and has nothing to do with a bus of an
older epoch. It shows that bus the newer epoch instead, which **fences** the old head: it stops for
good. The old head can believe this, since an epoch carries a proof that only a head can make.
"""

from gpubus.messages.members import BusAddress
from gpubus.messages.records import Finite, Natural, Record


class Epoch(Record, frozen=True, kw_only=True):
    """One machine's time as the head. The defaults are those of a cluster's first epoch."""

    number: Natural = 0
    began_at: Finite = 0.0  # Only orders two epochs that were given the same number.
    # How often the head has changed its address since. That never outranks a takeover.
    moves: Natural = 0
    buses: tuple[BusAddress, ...] = ()  # The head's own.
    place: str = ""  # A digest of the head's machine and folder.
    proof: str = ""  # Of the other fields. See bus/headship.py.

    def rank(self) -> tuple[int, float, int]:
        return self.number, self.began_at, self.moves

    def is_newer_than(self, other: "Epoch") -> bool:
        return self.rank() > other.rank()

    def is_first(self) -> bool:
        """Return whether the head has never moved, so that no bus can be of an older epoch."""
        return self.number == 0 and self.moves == 0


class Whereabouts(Record, frozen=True, kw_only=True):
    """All that a member has heard of where its head is, and of where it may be next."""

    epoch: Epoch = Epoch()
    standby: tuple[BusAddress, ...] = ()
    # Where this epoch's buses have answered, if that is not where the member would look first.
    reached: tuple[BusAddress, ...] = ()

    def address_of(self, joined_at: BusAddress) -> BusAddress:
        """Return where to look first for the bus that the member joined at."""
        if joined_at.router:  # It runs beside a router, and stays there when the head moves.
            return joined_at
        moved_to = () if self.epoch.is_first() else self.epoch.buses
        known = (bus for bus in (*self.reached, *moved_to) if bus.vlan == joined_at.vlan)
        return next(known, joined_at)
