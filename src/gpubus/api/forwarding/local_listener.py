"""Listens on a port of this machine's loopback."""

import asyncio
import errno
import socket
from collections.abc import Callable
from functools import partial

from gpubus.messages.specs import ANY_PORT

PAUSE_S = 0.1
TRIES_FOR_A_FREE_PORT = 20


class LocalListener:
    """Takes connections on both addresses of `localhost`, since a program may try either first."""

    def __init__(self, port: int) -> None:
        """Raise OSError if the port cannot be had. Connections are queued until `serve`."""
        self._sockets = _listen_on_any() if port == ANY_PORT else _listen_on(port)
        self._tasks: list[asyncio.Task[None]] = []
        self.port: int = self._sockets[0].getsockname()[1]

    def serve(self, on_connection: Callable[[socket.socket], None]) -> None:
        for listener in self._sockets:
            task = asyncio.create_task(_accept(listener, on_connection))
            # The loop must have stopped watching a socket before it is closed.
            task.add_done_callback(partial(_close, listener))
            self._tasks.append(task)
        self._sockets = []

    def close(self) -> None:
        for listener in self._sockets:
            listener.close()
        for task in self._tasks:
            task.cancel()


async def _accept(listener: socket.socket, on_connection: Callable[[socket.socket], None]) -> None:
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # There are too many open files, until some other connection ends.
            await asyncio.sleep(PAUSE_S)
        else:
            on_connection(connection)


def _close(listener: socket.socket, _: object) -> None:
    listener.close()


def _listen_on(port: int) -> list[socket.socket]:
    ipv4 = socket.create_server(("127.0.0.1", port))
    try:
        return [ipv4, socket.create_server(("::1", ipv4.getsockname()[1]), family=socket.AF_INET6)]
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            ipv4.close()
            raise
        return [ipv4]  # This machine's loopback has no IPv6.


def _listen_on_any() -> list[socket.socket]:
    for _ in range(TRIES_FOR_A_FREE_PORT - 1):
        try:
            return _listen_on(ANY_PORT)
        except OSError as error:  # The port that was free for IPv4 is not for IPv6.
            if error.errno != errno.EADDRINUSE:
                raise
    return _listen_on(ANY_PORT)
