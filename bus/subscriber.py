"""A subscription to what a member's own bus publishes, which follows the head when that moves."""

import zmq

from gpubus.bus.port import Port
from gpubus.bus.sockets import Socket, new_socket, readable, use_keys
from gpubus.home.machine import now_s
from gpubus.home.network import Credentials
from gpubus.messages.members import BusAddress


class Subscriber:
    """Subscribes wherever a port of its own is linked, since only a port can learn the epoch."""

    def __init__(self, credentials: Credentials, prefix: str) -> None:
        self.port = Port(credentials, for_a_command=True)
        self._keys = credentials.keys
        self._prefix = prefix
        self._socket: Socket | None = None
        self._subscribed_at: BusAddress | None = None
        self._check_at_s = now_s()

    def close(self) -> None:
        self._subscribe_at(None)
        self.port.close()

    def receive(self, timeout_s: float) -> tuple[bytes, bytes] | None:
        """Return the next topic and its encoded frame, or None if none comes in time."""
        deadline_s = now_s() + timeout_s
        while True:
            self._follow()
            if self._socket and readable(self._socket):
                topic, data = self._socket.recv_multipart()
                return topic, data
            if now_s() >= deadline_s:
                return None
            wait_s = min(deadline_s, self._check_at_s) - now_s()
            if self._socket:
                self._socket.poll(max(int(wait_s * 1000) + 1, 0))
            else:
                self.port.wait(wait_s)

    def _follow(self) -> None:
        self.port.receive()
        if now_s() >= self._check_at_s:
            if self.port.gone_quiet(now_s()):
                self.port.reopen()
            self.port.take_notes()
            self._check_at_s = now_s() + self.port.check_every_s()
        self._subscribe_at(self.port.bus if self.port.linked else None)

    def _subscribe_at(self, bus: BusAddress | None) -> None:
        if bus == self._subscribed_at:
            return
        if self._socket:
            self._socket.close()
        self._socket = None
        self._subscribed_at = bus
        if bus:
            self._socket = new_socket(zmq.Context.instance(), zmq.SUB)
            use_keys(self._socket, self._keys, bus.key)
            self._socket.ipv6 = "[" in bus.publish_endpoint
            self._socket.subscribe(self._prefix)
            self._socket.connect(bus.publish_endpoint)
