"""The VlanBus: the sockets around a Switch."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple

import zmq
from zmq.utils import z85

from gpubus.bus.sockets import Socket, new_socket, readable
from gpubus.bus.switch import FORGET_PORT_AFTER_S, Switch, Verdict
from gpubus.home.keys import KeyPair
from gpubus.home.machine import now_s
from gpubus.messages.bundles import bundled
from gpubus.messages.codec import BadFrame
from gpubus.messages.epochs import Epoch
from gpubus.messages.members import Roster
from gpubus.model.effects import Note
from gpubus.model.errors import GpubusError

BATCH = 256
TIMER_GRAIN_S = 0.001
_MORE, _LAST = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT)
# Far above the frame limit, so that an oversized frame arrives, to be counted and answered.
# Past this ZeroMQ hangs up on the sender instead of filling our memory.
HANG_UP_BYTES = 64 * 2**20
REBIND_AFTER_S = 0.05
_SUBSCRIBERS = b"subscribers"


class Binding(NamedTuple):
    """The endpoints on which a bus listens, and its keys."""

    ports: Sequence[str]
    subscribers: Sequence[str]
    keys: KeyPair


class VlanBus:
    """Serves three sockets on the running loop, and carries out the switch's verdicts.

    Ports connect to a ROUTER, subscribers to an XPUB, and ZeroMQ asks on a third socket whether to
    admit each key. `keep` saves a new roster, and `keep_epoch` a newer epoch.
    """

    def __init__(
        self,
        switch: Switch,
        binding: Binding,
        note: Callable[[Note], None],
        keep: Callable[[Roster], None],
        keep_epoch: Callable[[Epoch], None] = lambda epoch: None,
    ) -> None:
        self._switch = switch
        self._binding = binding
        self._note = note
        self._keep = keep
        self._keep_epoch = keep_epoch
        switch.reaches = lambda delivery: self._send(delivery.connection, delivery.data)
        self._outboxes: dict[bytes, list[bytes]] = {}  # By connection.
        self._rebinder: asyncio.Handle | None = None
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._soon: asyncio.Handle | None = None
        self._held: deque[Verdict] = deque()
        self._releaser: asyncio.Handle | None = None
        # First, because CURVE admits any key while no ZAP handler is bound.
        self._zap = new_socket(self._context, zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._ports = new_socket(self._context, zmq.ROUTER)
        self._ports.router_mandatory = True  # A slow reader loses its frames, and stalls no other.
        self._ports.probe_router = True  # Tells each port, with an empty message, that it is in.
        self._ports.maxmsgsize = HANG_UP_BYTES
        self._publisher = new_socket(self._context, zmq.XPUB)
        self._publisher.maxmsgsize = 4096  # Subscribers send only topics.
        self._publisher.zap_domain = _SUBSCRIBERS
        self._listen(self._ports, binding.ports)
        self._published_on = self._listen(self._publisher, binding.subscribers)
        self._sockets = (self._zap, self._publisher, self._ports)
        for socket in self._sockets:
            serve = self._serve_ports if socket is self._ports else self._serve
            self._loop.add_reader(socket.fileno(), serve)
        self._tidy()
        self._serve()

    def close(self) -> None:
        self._log(self._switch.flush(now_s()))
        for handle in (self._tidier, self._soon, self._releaser, self._rebinder):
            if handle:
                handle.cancel()
        for socket in self._sockets:
            self._loop.remove_reader(socket.fileno())
        self._context.destroy()

    def _listen(self, socket: Socket, endpoints: Sequence[str]) -> list[str]:
        socket.curve_server = True
        socket.curve_secretkey = self._binding.keys.secret.encode()
        socket.backlog = 1024
        try:
            return [_bind(socket, endpoint) for endpoint in endpoints]
        except zmq.ZMQError as error:
            self._context.destroy()
            advice = (
                "Stop the program that has that port, or choose another"
                if error.errno == zmq.EADDRINUSE
                else "Choose an address that this machine has"
            )
            raise GpubusError(
                f"the bus cannot listen on {' and '.join(endpoints)}: "
                f"{zmq.strerror(error.errno or 0)}.\n"
                f"{advice}: gpubus vlan add {self._switch.vlan} --listen ADDRESS:PORT"
            ) from None

    def _drop_subscribers(self) -> None:
        """Make all subscribers connect again, since their keys are checked only as they do."""
        for endpoint in self._published_on:
            self._publisher.unbind(endpoint)
        self._published_on = []
        if self._rebinder is None:
            self._rebinder = self._loop.call_later(REBIND_AFTER_S, self._rebind)

    def _rebind(self) -> None:
        self._rebinder = None
        try:
            for endpoint in self._binding.subscribers[len(self._published_on) :]:
                self._published_on.append(_bind(self._publisher, endpoint))
        except zmq.ZMQError:  # ZeroMQ lets go of a port in its own time.
            self._rebinder = self._loop.call_later(REBIND_AFTER_S, self._rebind)
        self._serve()

    def _serve(self) -> None:
        if readable(self._zap):
            self._check_key()
        if readable(self._publisher):
            self._track_subscription()
        self._serve_ports()
        if readable(self._zap) or readable(self._publisher):
            self._serve_soon()

    def _serve_ports(self) -> None:
        count = 0
        while count < BATCH and readable(self._ports):
            count += self._switch_message()
        self._empty_outboxes()
        if count and readable(self._ports):  # A send can swallow the signal that frames have come.
            self._serve_soon()

    def _serve_soon(self) -> None:
        if self._soon is None:
            self._soon = self._loop.call_soon(self._serve_again)

    def _serve_again(self) -> None:
        self._soon = None
        self._serve()

    def _check_key(self) -> None:
        """Answer one request of ZeroMQ's authentication protocol, ZAP (RFC 27)."""
        version, request, domain, peer, _, _, raw_key = self._zap.recv_multipart()
        key = z85.encode(raw_key).decode()
        admitted = self._switch.admits(key, to_subscribe=domain == _SUBSCRIBERS)
        status = b"200" if admitted else b"400"
        self._zap.send_multipart([version, request, status, b"", key.encode(), b""])
        if not admitted:
            refusal = BadFrame("stranger", f"the key from {peer.decode()} is not a member's")
            self._log(self._switch.refuse(refusal))

    def _track_subscription(self) -> None:
        """Take one XPUB message: the byte 1 to subscribe or 0 to unsubscribe, and then a topic."""
        message = self._publisher.recv()
        if message[:1] == b"\x01":
            self._switch.subscriptions.add(message[1:])
        elif message[:1] == b"\x00":
            self._switch.subscriptions.discard(message[1:])

    def _switch_message(self) -> int:
        """Switch one message from a port, and return how many frames it held."""
        connection = self._ports.recv()
        part = self._ports.recv(copy=False)  # Only this form says whose key sent it.
        key = str(part.get("User-Id"))
        parts = [part.bytes]
        if part.more:
            parts += self._ports.recv_multipart()
        verdicts = self._switch.on_message(connection, key, parts, now_s())
        for verdict in verdicts:
            self._carry_out(verdict)
        return len(verdicts)

    def _carry_out(self, verdict: Verdict) -> None:
        if verdict.notes:
            self._log(verdict.notes)
        if verdict.evicts:
            self._drop_subscribers()
            self._serve_soon()
        if verdict.roster:
            self._keep(verdict.roster)
        if verdict.epoch:
            self._keep_epoch(verdict.epoch)
        if verdict.at_s == -inf:
            self._deliver(verdict)
        else:
            self._held.append(verdict)
            if len(self._held) == 1:
                self._release()

    def _release(self) -> None:
        """Deliver, in order, what an emulated link has held for long enough."""
        while self._held and self._held[0].at_s <= now_s() + TIMER_GRAIN_S / 2:
            self._deliver(self._held.popleft())
        if self._held:
            delay_s = max(self._held[0].at_s - now_s(), TIMER_GRAIN_S)
            self._releaser = self._loop.call_later(delay_s, self._release_and_serve)

    def _release_and_serve(self) -> None:
        self._release()
        self._empty_outboxes()
        self._serve()

    def _deliver(self, verdict: Verdict) -> None:
        for delivery in verdict.deliveries:
            self._outboxes.setdefault(delivery.connection, []).append(delivery.data)
        if verdict.publication:
            self._publisher.send_multipart(verdict.publication)
            self._serve_soon()

    def _empty_outboxes(self) -> None:
        for connection, frames in self._outboxes.items():
            messages = bundled(frames) if connection in self._switch.takes_bundles else frames
            for message in messages:
                if not self._send(connection, message):
                    break
        self._outboxes.clear()

    def _send(self, connection: bytes, message: bytes) -> bool:
        """Send, and return False if the connection is gone. A source resends what must arrive."""
        try:
            self._ports.send(connection, _MORE)
            self._ports.send(message, _LAST)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:
                self._switch.forget(connection)
                return False
            if error.errno != zmq.EAGAIN:  # EAGAIN only means that the port is not reading.
                raise
        return True

    def _log(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._note(note)

    def _tidy(self) -> None:
        self._switch.forget_quiet_ports(now_s())
        self._tidier = self._loop.call_later(FORGET_PORT_AFTER_S, self._tidy)


def _bind(socket: Socket, endpoint: str) -> str:
    socket.ipv6 = "[" in endpoint
    socket.bind(endpoint)
    return socket.get_string(zmq.LAST_ENDPOINT)
