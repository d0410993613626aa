"""A member's side of epochs: which addresses its port may try, and which bus it may talk to.

See messages/epochs.py. This code is pure, so the simulator runs it too.
"""

from gpubus.messages.epochs import Epoch, Whereabouts
from gpubus.messages.frames import Hello
from gpubus.messages.members import BusAddress


class Follower:
    """What one port knows of where its bus is. `joined_at` is the address in its home's files."""

    def __init__(self, joined_at: BusAddress, known: Whereabouts) -> None:
        self.known = known
        self._joined_at = joined_at

    def is_wary(self) -> bool:
        """Return whether a bus could be of an older epoch, and so must answer a hello first."""
        return not self.known.epoch.is_first()

    def epoch_to_show(self) -> Epoch | None:
        return self.known.epoch if self.is_wary() else None

    def first_address(self) -> BusAddress:
        return self.known.address_of(self._joined_at)

    def addresses(self) -> list[BusAddress]:
        """Return every address at which the bus may be, the likeliest first."""
        known = self.known
        by_endpoint: dict[str, BusAddress] = {}
        for bus in (self.first_address(), *known.epoch.buses, *known.standby, self._joined_at):
            if bus.vlan == self._joined_at.vlan:
                by_endpoint.setdefault(bus.endpoint, bus)
        return list(by_endpoint.values())

    def accepts(self, answer: Hello, address: BusAddress) -> bool:
        """Return whether the port may talk to the bus that gave this answer at `address`."""
        if answer.epoch is None:  # The bus is of release 0.3, so only its address speaks for it.
            return not self.is_wary() or address.endpoint == self.first_address().endpoint
        return not self.known.epoch.is_newer_than(answer.epoch)

    def is_news(self, answer: Hello) -> bool:
        return answer.epoch is not None and answer.epoch.is_newer_than(self.known.epoch)

    def learn(self, answer: Hello, address: BusAddress) -> bool:
        """Take in the answer of a bus that `accepts` allowed. Return whether anything changed."""
        before = self.known
        epoch = answer.epoch or before.epoch
        if epoch.is_first() and not answer.standby:
            epoch = Epoch()  # So that members of a head that stays put have nothing to save.
        vlan = self._joined_at.vlan
        reached = () if self.is_news(answer) else before.reached
        elsewhere = tuple(bus for bus in reached if bus.vlan != vlan)
        known = Whereabouts(epoch=epoch, standby=answer.standby, reached=elsewhere)
        if known.address_of(self._joined_at).endpoint != address.endpoint:
            in_order = sorted((*elsewhere, address), key=lambda bus: bus.vlan)
            known = known._replace(reached=tuple(in_order))
        self.known = known
        return known != before

    def recall(self, saved: Whereabouts) -> bool:
        """Take in what the home's other processes have saved. Return whether its epoch is newer."""
        is_newer = saved.epoch.is_newer_than(self.known.epoch)
        if not self.known.epoch.is_newer_than(saved.epoch):
            self.known = saved
        return is_newer
