"""A head's side of epochs: it proves its own, and judges one that it is shown.

See messages/epochs.py. This code is pure, so the simulator runs it too.
"""

import hmac

from gpubus.messages.epochs import Epoch
from gpubus.messages.members import BusAddress
from gpubus.messages.records import pack

PREDECESSORS_KEPT = 8


def proven(epoch: Epoch, secret: str) -> Epoch:
    """Return the epoch with its proof. `secret` is the scheduler's key, which only heads have."""
    buses = [(bus.vlan, bus.endpoint, bus.publish_endpoint, bus.key) for bus in epoch.buses]
    claim = pack(("epoch", epoch.number, float(epoch.began_at), epoch.moves, epoch.place, buses))
    return epoch._replace(proof=hmac.digest(secret.encode(), claim, "sha256").hex())


def is_genuine(epoch: Epoch, secret: str) -> bool:
    return hmac.compare_digest(epoch.proof.encode(), proven(epoch, secret).proof.encode())


class Headship:
    """A home's claim to be the head, which lasts until it hears of a newer epoch elsewhere.

    `address` is that of the bus of the scheduler's VLAN. `predecessors` are the addresses of that
    bus under earlier heads, the latest first, which must be told that they are fenced.
    """

    def __init__(
        self,
        epoch: Epoch,
        address: BusAddress,
        secret: str,
        predecessors: tuple[BusAddress, ...] = (),
    ) -> None:
        self.epoch = epoch
        self.predecessors = predecessors
        self.successor: Epoch | None = None  # Once this is set, the head is fenced.
        self._address = address
        self._secret = secret

    def hear(self, shown: Epoch) -> bool:
        """Take in an epoch that someone has shown. Return whether it was genuine, and news."""
        if self.epoch.is_newer_than(shown):
            self._note_a_predecessor(shown)
        if not shown.is_newer_than(self.successor or self.epoch):
            return False
        if not is_genuine(shown, self._secret):
            return False
        if self.successor is None and self._is_our_own(shown):
            self.epoch = shown
        else:
            self.successor = shown
        return True

    def _note_a_predecessor(self, older: Epoch) -> None:
        """Remember where an older head was. A restored head's backup may be older than that one."""
        known = {bus.endpoint for bus in (self._address, *self.predecessors)}
        for bus in older.buses:
            is_unknown = bus.vlan == self._address.vlan and bus.endpoint not in known
            if is_unknown and is_genuine(older, self._secret):
                self.predecessors = (bus, *self.predecessors)[:PREDECESSORS_KEPT]

    def _is_our_own(self, newer: Epoch) -> bool:
        """Return whether this head made the newer epoch, and has had older files copied back."""
        ours = self._address
        if any((bus.vlan, bus.endpoint) == (ours.vlan, ours.endpoint) for bus in newer.buses):
            return True
        # Two cloned machines have one `place`, so it is no evidence about a takeover.
        has_only_moved = (newer.number, newer.began_at) == (self.epoch.number, self.epoch.began_at)
        return has_only_moved and newer.place == self.epoch.place
