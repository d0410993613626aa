"""Asks at one address whether the cluster's bus is there, and of which epoch it is.

A scout has a socket of its own, and takes no place on the bus. So any member's key can ask, even
while a daemon is using that key.
"""

import os

import zmq

from gpubus.bus.sockets import new_socket, readable, use_keys
from gpubus.home.keys import KeyPair
from gpubus.home.machine import now_s
from gpubus.messages.codec import BadFrame, decode, encode
from gpubus.messages.epochs import Epoch
from gpubus.messages.frames import Ack, Frame, Hello
from gpubus.messages.members import BUS, BusAddress, Member


class Scout:
    """Shows `epoch` to the bus at `address`. It never blocks, and keeps trying until closed."""

    def __init__(
        self, address: BusAddress, member: Member, keys: KeyPair, epoch: Epoch | None
    ) -> None:
        self.address = address
        self.answer: Hello | None = None
        self.is_refused = False  # The cluster's bus is there, but it does not admit this key.
        hello = Hello(epoch=epoch, only_asks=True)
        self._question = encode(
            Frame(src=member.name, role=member.role, dst=BUS, body=hello, path=(address.vlan,))
        )
        self._socket = new_socket(zmq.Context.instance(), zmq.DEALER)
        use_keys(self._socket, keys, address.key)
        self._socket.routing_id = b"s" + os.urandom(19)
        self._socket.reconnect_ivl_max = 500
        self._refusals = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_FAILED_AUTH, f"inproc://refusals-{os.urandom(8).hex()}"
        )
        self._socket.ipv6 = "[" in address.endpoint
        self._socket.connect(address.endpoint)
        self._ask()  # ZeroMQ holds it until there is a connection.

    def close(self) -> None:
        self._socket.disable_monitor()
        self._refusals.close(linger=0)
        self._socket.close()

    def has_found_a_bus(self) -> bool:
        """Read what has come, and return whether a bus has answered or refused."""
        while readable(self._socket):
            if message := self._socket.recv():
                self._on_answer(message)
            else:  # The greeting of a new connection, which may be too late for the first question.
                self._ask()
        if readable(self._refusals):
            self.is_refused = True
        return self.answer is not None or self.is_refused

    def wait(self, timeout_s: float) -> bool:
        """Block until a bus has answered or refused. Return False if none does in time."""
        deadline_s = now_s() + timeout_s
        while not self.has_found_a_bus():
            if now_s() >= deadline_s:
                return False
            self._socket.poll(50)
        return True

    def _ask(self) -> None:
        if self._socket.poll(0, zmq.POLLOUT):
            self._socket.send(self._question, zmq.DONTWAIT)

    def _on_answer(self, message: bytes) -> None:
        try:
            body = decode(message).body
        except BadFrame:
            return
        if isinstance(body, Hello):
            self.answer = body
        elif isinstance(body, Ack):  # A bus of release 0.3, which knows no epoch.
            self.answer = Hello()
        else:
            self.is_refused = True
