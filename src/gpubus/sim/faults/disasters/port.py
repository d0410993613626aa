"""A member's port, which follows the head from one machine to another."""

from collections.abc import Callable, Mapping

from gpubus.bus.follower import Follower
from gpubus.messages.epochs import Epoch, Whereabouts
from gpubus.messages.frames import Hello
from gpubus.messages.members import BusAddress, Member
from gpubus.sim.faults.disasters.head import VLAN, Head
from gpubus.sim.network import Bus, Node


class Port:
    """Plugs a node into whichever head's bus the real `Follower` accepts.

    `heads` are by their endpoints. What the follower knows is on the member's disk, and so outlasts
    the node's crashes.
    """

    def __init__(
        self, node: Node, member: Member, heads: Mapping[str, Head], joined_at: BusAddress
    ) -> None:
        self.node = node
        self.follower = Follower(joined_at, Whereabouts())
        self.head: Head | None = None  # The one that it is linked to.
        self.on_linked: Callable[[str, Head], None] = lambda name, head: None
        self._member = member
        self._heads = heads
        self._bus: Bus | None = None

    def look(self) -> None:
        """Unless the bus answers, try each address at which the head may be."""
        if self.head and (self.head.bus is not self._bus or self.node.core is None):
            self.node.unplug()
            self.head = None
        if self.node.core is None or (self.head and self._reaches(self.head)):
            return
        for address in self.follower.addresses():
            head = self._heads[address.endpoint]
            if head.bus and self._reaches(head):
                hello = Hello(bundles=True, epoch=self.follower.epoch_to_show(), only_asks=True)
                answer = head.bus.ask(self._member, hello)
                if answer and self.follower.accepts(answer, address):
                    self.follower.learn(answer, address)
                    self._link_to(head, head.bus)
                    return

    def move_to(self, epoch: Epoch) -> None:
        """Take up an epoch that the head in the member's own home has begun, or has heard of."""
        self.follower.recall(Whereabouts(epoch=epoch))
        self.node.unplug()
        self.head = None

    def _reaches(self, head: Head) -> bool:
        return not (head.storm.raging and (self.node.name, VLAN) in head.storm.cut)

    def _link_to(self, head: Head, bus: Bus) -> None:
        self.on_linked(self.node.name, head)
        self.head = head
        self._bus = bus
        self.node.unplug()
        self.node.plug_into(bus)
