"""ZeroMQ sockets, set up the way that every part of gpubus needs them."""

import zmq

from gpubus.home.keys import KeyPair

Socket = zmq.Socket[bytes]
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # Enum arithmetic is slow on the hot path.
# Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise each chunk
# of a transfer is new memory from the kernel, which doubles the cost of passing it on.
bytes(8 * 2**20)


def new_socket(context: "zmq.Context[Socket]", kind: int) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.sndhwm = socket.rcvhwm = 4096
    # Not ZeroMQ's own heartbeats, which abort the process when a receive queue fills.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 30
    return socket


def use_keys(socket: Socket, keys: KeyPair, bus_key: str) -> None:
    socket.curve_serverkey = bus_key.encode()
    socket.curve_publickey = keys.public.encode()
    socket.curve_secretkey = keys.secret.encode()


def readable(socket: Socket) -> bool:
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]
