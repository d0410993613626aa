"""Connects to a TCP port of a job, and never to a listener that is not the job's own.

The kernel says which listeners a connection to the port could reach, and /proc says whether the
job's processes hold them all. But a listener can change hands between that check and the
connection. So there is a second check afterwards, before any byte is passed on:

- If the listeners are still the same sockets, and do not share their port (SO_REUSEPORT), the
  kernel has let no other socket listen there meanwhile.
- Otherwise the connection itself is traced. If it has been accepted, the job must hold the accepted
  socket. If it has not, it waits in the queue of a listener that is still there, and the job must
  hold all of those.
"""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address

from gpubus.services.host.workshop.streams import tcp_table
from gpubus.services.host.workshop.streams.socket_holders import SocketHolders
from gpubus.services.host.workshop.streams.tcp_table import IpAddress, TcpSocket

_LOOPBACKS = (IPv4Address("127.0.0.1"), IPv6Address("::1"))
_ANY_IPV4 = IPv4Address("0.0.0.0")
_ANY_IPV6 = IPv6Address("::")


class NotTheJobs(Exception):
    """Something listens on the port, and it is not the job."""


class OwnListeners:
    """Connects to the listeners of one workshop's jobs. A job is named by its keeper's pid."""

    def __init__(self) -> None:
        self._holders = SocketHolders()

    async def connect(self, keeper: int, port: int) -> socket.socket | None:
        """Return a connection to the job, or None if nothing listens. This may raise NotTheJobs."""
        listeners = tcp_table.listeners_on(port)
        named = [each.address for each in listeners if not each.address.is_unspecified]
        has_met_a_stranger = False
        for address in dict.fromkeys([*_LOOPBACKS, *named]):
            receivers = _receivers(listeners, address)
            if not receivers:
                continue
            if await self._holders.are_held_under(keeper, receivers):
                if connection := await self._connect_at(keeper, address, port, receivers):
                    return connection
            elif _receivers(tcp_table.listeners_on(port), address) == receivers:
                has_met_a_stranger = True  # If they had changed, the job may have closed its own.
        if has_met_a_stranger:
            raise NotTheJobs
        return None

    async def _connect_at(
        self, keeper: int, address: IpAddress, port: int, receivers: set[int]
    ) -> socket.socket | None:
        """Return a connection to the address, if it has reached the job that has `receivers`."""
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(_socket_for(address))
            connection.setblocking(False)
            try:
                await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
            except OSError:  # The listener has closed, or this machine's loopback has no IPv6.
                return None
            if not await self._leads_to_job(keeper, connection, address, port, receivers):
                return None
            undo.pop_all()
        return connection

    async def _leads_to_job(
        self,
        keeper: int,
        connection: socket.socket,
        address: IpAddress,
        port: int,
        before: set[int],
    ) -> bool:
        now = _receivers(tcp_table.listeners_on(port), address)
        if now == before and not _is_shared(address, port):
            return True
        server = tcp_table.other_end_of(connection, address, port)
        if server and server.inode:
            if await self._holders.are_held_under(keeper, [server.inode]):
                return True
            server = tcp_table.other_end_of(connection, address, port)
            if server and server.inode:
                return False
        # A server may answer and close at once, its listener too. Nothing can be sent to it then.
        is_queued = server is not None and server.is_open
        if is_queued and now.isdisjoint(before):
            return False
        return await self._holders.are_held_under(keeper, now - before)


def _receivers(listeners: Sequence[TcpSocket], address: IpAddress) -> set[int]:
    """Return the inodes of the listeners among which Linux picks for a connection to `address`."""
    wildcards = (_ANY_IPV4, _ANY_IPV6) if address.version == 4 else (_ANY_IPV6,)
    for wanted in (address, *wildcards):
        if inodes := {each.inode for each in listeners if each.address == wanted}:
            return inodes
    return set()


def _is_shared(address: IpAddress, port: int) -> bool:
    """Return whether another socket of this account could listen there too."""
    with _socket_for(address) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            probe.bind((str(address), port))  # It does not listen, so it gets no connection.
        except OSError as error:
            return error.errno != errno.EADDRINUSE
    return True


def _socket_for(address: IpAddress) -> socket.socket:
    return socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
