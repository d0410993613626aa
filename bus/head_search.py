"""Keeps a port with the head: saves what its bus says, and looks elsewhere when that is silent.

The port stays connected to its own address all the while, so a bus that has only restarted is found
as quickly as ever. Each other address gets a scout, and the port moves once one has an answer.
"""

from typing import TYPE_CHECKING

from gpubus.bus.follower import Follower
from gpubus.home.network import Credentials
from gpubus.messages.epochs import Whereabouts
from gpubus.messages.frames import Hello
from gpubus.messages.members import BusAddress

if TYPE_CHECKING:
    from gpubus.bus.scout import Scout

SEARCH_AFTER_S = 0.25
EAGER_FOR_S = 3.0


class HeadSearch:
    """The disk and the sockets around one port's Follower."""

    def __init__(self, credentials: Credentials, vlan: int) -> None:
        self._credentials = credentials
        self._file = credentials.epoch_file
        network = credentials.joined or credentials.network
        self._saved = credentials.whereabouts
        self.follower = Follower(network.bus(vlan), self._saved)
        self._scouts: dict[str, Scout] = {}  # By endpoint.
        self._silent_since_s: float | None = None
        self._silent_for_s = 0.0

    def on_answer(self, answer: Hello, address: BusAddress) -> bool:
        """Take in a bus's answer to a hello, and return whether the port may talk to that bus."""
        if not self.follower.accepts(answer, address):
            return False
        if self.follower.learn(answer, address) and self._file:
            self._file.keep(self.follower.known)
        self.close()
        self._silent_since_s = None
        self._silent_for_s = 0.0
        return True

    def is_eager(self) -> bool:
        """Return whether a silent port should be checked often, since someone may be waiting."""
        return self._silent_for_s < EAGER_FOR_S and len(self.follower.addresses()) > 1

    def newer_in_the_home(self) -> BusAddress | None:
        """Return the bus's address, if another process has saved a newer epoch."""
        saved = self._file.read() if self._file else Whereabouts()
        if saved == self._saved:
            return None
        self._saved = saved
        return self.follower.first_address() if self.follower.recall(saved) else None

    def look(self, current: BusAddress, now_s: float, *, is_linked: bool) -> BusAddress | None:
        """Return an address to move to, if one is found. Call it while the bus is silent."""
        if self._silent_since_s is None:
            self._silent_since_s = now_s
        self._silent_for_s = now_s - self._silent_since_s
        if self._silent_for_s < SEARCH_AFTER_S:
            return None
        if address := self.newer_in_the_home():
            return address
        for address in self.follower.addresses():
            if address.endpoint != current.endpoint:
                scout = self._scouts.get(address.endpoint) or self._send_scout(address)
                if scout.has_found_a_bus() and self._is_worth_a_move(scout, is_linked=is_linked):
                    if scout.answer:
                        self.on_answer(scout.answer, address)
                    return address
        return None

    def close(self) -> None:
        """Call back the scouts. The next `look` sends out new ones."""
        for scout in self._scouts.values():
            scout.close()
        self._scouts.clear()

    def _send_scout(self, address: BusAddress) -> "Scout":
        from gpubus.bus.scout import Scout  # Most commands never need it.

        mine = self._credentials
        scout = Scout(address, mine.member, mine.keys, self.follower.epoch_to_show())
        self._scouts[address.endpoint] = scout
        return scout

    def _is_worth_a_move(self, scout: "Scout", *, is_linked: bool) -> bool:
        if scout.answer is None:
            # A standby listens only once it is the head, so its refusal of the key is the news.
            return scout.address in self.follower.known.standby
        if is_linked:  # The bus may only be slow, and this may be another of its addresses.
            return self.follower.is_news(scout.answer)
        return self.follower.accepts(scout.answer, scout.address)
