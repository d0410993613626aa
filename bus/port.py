"""A node's port: the one connection to its VLAN's bus. It never blocks, and may lose frames.

A port follows the head when that moves (messages/epochs.py). Once the head has ever moved, a bus
could be an old head's. Each connection is then **linked** only when the bus has answered the port's
hello with an epoch that is new enough, and until then nothing else goes out or comes in.
"""

import os
from collections.abc import Iterable
from itertools import count

import zmq

from gpubus.bus.directory import INSTANCE_BYTES
from gpubus.bus.head_search import HeadSearch
from gpubus.bus.sockets import new_socket, readable, use_keys
from gpubus.home.network import Credentials
from gpubus.messages.bundles import bundled, frames_in
from gpubus.messages.codec import BadFrame, decode, encode
from gpubus.messages.epochs import Whereabouts
from gpubus.messages.frames import Frame, Hello, Refused
from gpubus.messages.job_keys import JobAddress
from gpubus.messages.members import BUS, MANY_PORTS, BusAddress, Role
from gpubus.model.effects import LinkUp, Note, Send, note, warning

BATCH = 512
CHECK_EVERY_S = 1.0
SEARCH_EVERY_S = 0.1
HELLO_EVERY_S = 5.0
QUIET_AFTER_S = 5.0  # With no answer to a hello for this long, the socket is rebuilt.
# The scheduler and the Store are the head, and a job's port leads to its own host.
_NEVER_FOLLOW: tuple[Role, ...] = ("scheduler", "store", "job")
_IF_MOVED = "If the head has moved, point this home at it: gpubus join --head ADDRESS:PORT"
_DONTWAIT = int(zmq.DONTWAIT)


class Port:
    """A member's socket on one VLAN, which is the member's first unless `vlan` is given.

    A member that may have many ports gives each an address of its own, from `part` or at random. A
    router does so only `for_a_command`.
    """

    def __init__(
        self,
        credentials: Credentials,
        vlan: int | None = None,
        *,
        for_a_command: bool = False,
        part: str = "",
    ) -> None:
        member = credentials.member
        self.vlan = vlan or member.vlans[0]
        self.address = member.name
        if credentials.lease:
            host, number = credentials.lease
            self.address = JobAddress(member.name, host, number, os.urandom(8).hex()).as_text()
        elif member.role in MANY_PORTS and (for_a_command or member.role != "router"):
            self.address += f"/{part or os.urandom(8).hex()}_{self.vlan}"
        self.linked = False
        self.trouble: str | None = None  # The best guess at why nothing gets through.
        self.trouble_cause: str | None = None  # "key_refused", "old_head", or a BadFrame's cause.
        self.dropped = 0
        self._role = member.role
        self._keys = credentials.keys
        self.bus = credentials.network.bus(self.vlan)  # It changes when the head moves.
        follows = member.role not in _NEVER_FOLLOW and not self.bus.router
        self._search = HeadSearch(credentials, self.vlan) if follows else None
        self._head_is_elsewhere = bool(credentials.network.cluster)
        self._notes: list[Note] = []
        self._serials = count(int.from_bytes(os.urandom(4)) + 1)
        self._instance = os.urandom(INSTANCE_BYTES - 1)
        self._open()

    def _open(self) -> None:
        self._socket = new_socket(zmq.Context.instance(), zmq.DEALER)
        use_keys(self._socket, self._keys, self.bus.key)
        # Another member could claim an automatic id; nobody can guess this one.
        self._socket.routing_id = b"p" + self._instance + os.urandom(8)
        self._socket.immediate = True  # Nothing stale piles up while the bus is away.
        self._socket.reconnect_ivl = 20
        self._socket.reconnect_ivl_max = 250
        # A refused key looks just like silence, except here.
        self._refusals = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_FAILED_AUTH, f"inproc://refusals-{os.urandom(8).hex()}"
        )
        self._socket.ipv6 = "[" in self.bus.endpoint
        self._socket.connect(self.bus.endpoint)
        self.fd = self._socket.fileno()
        self._hello_at_s: float | None = None
        self._answered = True  # The bus has sent something since the last hello.
        self._heard = False  # The bus has sent something on this socket.
        self._bus_takes_bundles = False
        self._is_barred = self._is_wary()  # The bus may be an old head's.

    def _is_wary(self) -> bool:
        return self._search is not None and self._search.follower.is_wary()

    def whereabouts(self) -> Whereabouts:
        """Return what the port has heard of the head and its standby."""
        return self._search.follower.known if self._search else Whereabouts()

    def close(self) -> None:
        if self._search:
            self._search.close()
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._refusals.close(linger=0)
            self._socket.close()

    def reopen(self) -> None:
        self.close()
        self.linked = False
        self._open()

    def send(self, *sends: Send) -> None:
        """Send frames of this port's own."""
        self.carry(self._framed(sends))

    def _say_hello(self) -> None:
        epoch = self._search.follower.epoch_to_show() if self._search else None
        self._write(self._framed([Send(BUS, Hello(bundles=True, epoch=epoch))]))

    def _framed(self, sends: Iterable[Send]) -> Iterable[Frame]:
        path = (self.vlan,)
        serials = self._serials
        return (
            Frame(
                src=self.address,
                role=self._role,
                dst=send.dst,
                body=send.body,
                path=path,
                ref=send.ref,
                serial=next(serials),
            )
            for send in sends
        )

    def carry(self, frames: Iterable[Frame]) -> None:
        """Send frames as they are, whoever made them."""
        if not self._is_barred:  # Whatever must arrive is sent again at the LinkUp.
            self._write(frames)

    def _write(self, frames: Iterable[Frame]) -> None:
        encoded = []
        for frame in frames:
            try:
                encoded.append(encode(frame))
            except BadFrame as error:
                self._drop(error)
        try:
            for message in bundled(encoded) if self._bus_takes_bundles else encoded:
                self._socket.send(message, _DONTWAIT)
        except zmq.Again:
            pass  # The link is down or full. Whatever must arrive is sent again.

    def readable(self) -> bool:
        return readable(self._socket)

    def wait(self, timeout_s: float) -> None:
        self._socket.poll(max(int(timeout_s * 1000) + 1, 0))

    def receive(self) -> list[Frame | LinkUp]:
        """Return the frames that have come, up to a batch, and a LinkUp for each new connection."""
        events: list[Frame | LinkUp] = []
        frames_read = 0
        while frames_read < BATCH and readable(self._socket):
            message = self._socket.recv()
            self._answered = self._heard = True
            if not message:  # The bus greets each new connection with an empty message.
                self._is_barred = self._is_wary()
                self.linked = not self._is_barred
                self.trouble = None
                self.trouble_cause = None
                self._bus_takes_bundles = False
                self._say_hello()
                if self.linked:
                    events.append(LinkUp(self.vlan))
                continue
            try:
                frames = frames_in(message)
            except BadFrame as error:
                self._drop(error)
                frames = []
            events += filter(None, map(self._for_core, frames))
            frames_read += len(frames) or 1
        return events

    def check_every_s(self) -> float:
        """Return how soon `gone_quiet` should be called again."""
        is_silent = not (self.linked and self._answered)
        is_searching = is_silent and self._search is not None and self._search.is_eager()
        return SEARCH_EVERY_S if is_searching else CHECK_EVERY_S

    def gone_quiet(self, now_s: float) -> bool:
        """Keep the link alive, and return whether to `reopen`, perhaps at another address."""
        if self.key_refused():
            self._notes.append(warning("key_refused", vlan=self.vlan))
        if self._hello_at_s is None:
            self._hello_at_s = now_s
        if self._search and (address := self._better_address(self._search, now_s)):
            self._notes.append(note("head_moved", vlan=self.vlan, to=address.endpoint))
            self.bus = address
            self._is_barred = True
            return True
        if not self._answered and not self.readable():
            return now_s - self._hello_at_s > QUIET_AFTER_S
        if now_s - self._hello_at_s >= HELLO_EVERY_S:
            self._hello_at_s = now_s
            self._answered = False
            self._say_hello()
        return False

    def _better_address(self, search: HeadSearch, now_s: float) -> BusAddress | None:
        if not (self.linked and self._answered) and not self.readable():
            return search.look(self.bus, now_s, is_linked=self.linked)
        is_hello_due = now_s - (self._hello_at_s or now_s) >= HELLO_EVERY_S
        return search.newer_in_the_home() if is_hello_due else None

    def diagnosis(self) -> str | None:
        """Return why frames may not be getting through, if the port can tell."""
        if self.trouble or self._heard:
            return self.trouble
        if self._role == "job":
            return "the daemon of this job's host cannot be reached."
        fact = f"the bus at {self.bus.endpoint} cannot be reached."
        return f"{fact}\n{_IF_MOVED}" if self._head_is_elsewhere else fact

    def key_refused(self) -> bool:
        """Return True once for each time that the bus has turned this port's key away."""
        if not readable(self._refusals):
            return False
        self._refusals.recv_multipart()
        self.trouble_cause = "key_refused"
        self.trouble = (
            f"the bus at {self.bus.endpoint} refused this key: it is not a member's.\n"
            "If it was revoked, ask the admin for a new invitation."
        )
        return True

    def take_notes(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes

    def _for_core(self, data: bytes) -> Frame | LinkUp | None:
        """Decode a frame, and return it unless it is bad, another port's, or for the port alone."""
        try:
            frame = decode(data)
        except BadFrame as error:
            self._drop(error)
            return None
        if frame.src == BUS and not frame.ref:  # It answers no request of the core's.
            if isinstance(frame.body, Refused):
                self._drop(BadFrame("refused", frame.body.message))
                return None
            return self._on_hello(frame.body if isinstance(frame.body, Hello) else Hello())
        return frame if not self._is_barred and frame.is_for(self.address, self._role) else None

    def _on_hello(self, answer: Hello) -> LinkUp | None:
        """Take in the bus's answer to a hello. Return a LinkUp if the port was waiting for it."""
        if self._search and not self._search.on_answer(answer, self.bus):
            self._is_barred = True
            self.linked = False
            self.trouble_cause = "old_head"
            self.trouble = f"the bus at {self.bus.endpoint} is an old head's.\n{_IF_MOVED}"
            return None
        self.trouble = None
        self.trouble_cause = None
        self._bus_takes_bundles = self._bus_takes_bundles or answer.bundles
        if not self._is_barred:
            return None
        self._is_barred = False
        self.linked = True
        return LinkUp(self.vlan)

    def _drop(self, error: BadFrame) -> None:
        self.dropped += 1
        self.trouble = str(error)
        self.trouble_cause = error.cause
        if self.dropped.bit_count() == 1:  # The 1st, 2nd, 4th...: a flood cannot fill the log.
            self._notes.append(warning("frame_dropped", detail=str(error), count=self.dropped))
