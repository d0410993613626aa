"""Asks Linux about this machine's TCP sockets, through the netlink interface that `ss` uses.

`man 7 sock_diag` has the formats. Reading /proc/net/tcp instead would walk the kernel's whole table
of connections, which takes many milliseconds on a large server.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_ERROR, _DONE = 2, 3  # The kinds of message that end an answer.
_REQUEST, _DUMP = 0x1, 0x300
_LISTEN = 10
_OPEN_STATES = (1, 3)  # Established, and still in its handshake.
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8

_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, kind, flags, sequence number and sender.
_QUERY = struct.Struct("=BBxxI")  # inet_diag_req_v2, before the socket's id.
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # Both ports, both addresses and a cookie.
_ANSWER = struct.Struct("=BB2x48s16xI")  # inet_diag_msg: family, state, id and inode.

IpAddress = IPv4Address | IPv6Address


class TcpSocket(NamedTuple):
    address: IpAddress  # Its own. An IPv4 address in IPv6's form is given as the former.
    inode: int  # Of a connection, 0 until it is accepted and again once it is closed.
    is_open: bool


def listeners_on(port: int) -> list[TcpSocket]:
    socket_id = _SOCKET_ID.pack(port, 0, b"", b"", _NO_COOKIE)
    return [
        listener
        for family in (socket.AF_INET, socket.AF_INET6)
        for listener in _ask(family, 1 << _LISTEN, socket_id, _DUMP)
    ]


def other_end_of(connection: socket.socket, address: IpAddress, port: int) -> TcpSocket | None:
    """Return the server's end of a connection to this machine's `address`, if it has one."""
    own_host, own_port, *_ = connection.getsockname()
    socket_id = _SOCKET_ID.pack(
        port, own_port, address.packed, ip_address(own_host).packed, _NO_COOKIE
    )
    return next(iter(_ask(connection.family, _ALL_STATES, socket_id, flags=0)), None)


def _ask(family: int, states: int, socket_id: bytes, flags: int) -> list[TcpSocket]:
    query = _QUERY.pack(family, socket.IPPROTO_TCP, states) + socket_id
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST | flags, 0, 0)
    found: list[TcpSocket] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        for kind, body in _messages_from(kernel):
            if kind in (_ERROR, _DONE):
                number = -struct.unpack_from("=i", body)[0]
                if number not in (0, errno.ENOENT):
                    raise OSError(number, f"cannot list TCP sockets: {os.strerror(number)}")
                break
            if each := _socket_in(body, wants_listeners=flags == _DUMP):
                found.append(each)
            if flags != _DUMP:
                break
    return found


def _messages_from(kernel: socket.socket) -> Iterator[tuple[int, bytes]]:
    while True:
        data = kernel.recv(2**16)
        while data:
            length, kind, *_ = _HEADER.unpack_from(data)
            yield kind, data[_HEADER.size : length]
            data = data[length:]


def _socket_in(body: bytes, *, wants_listeners: bool) -> TcpSocket | None:
    family, state, socket_id, inode = _ANSWER.unpack_from(body)
    if (
        state == _LISTEN and not wants_listeners
    ):  # The kernel gives it for a connection that is gone.
        return None
    _, _, packed, _, _ = _SOCKET_ID.unpack(socket_id)
    address: IpAddress
    if family == socket.AF_INET:
        address = IPv4Address(packed[:4])
    else:
        address = IPv6Address(packed).ipv4_mapped or IPv6Address(packed)
    return TcpSocket(address=address, inode=inode, is_open=state in _OPEN_STATES)
