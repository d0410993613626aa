"""The Unix socket on which a host waits for a user's own runner to connect."""

import asyncio
import socket
from collections.abc import Callable

from gpubus.services.host import unix_sockets


class RunnerSocket:
    """Accepts one connection, from one uid, and then closes.

    Each offer of a runner gets a socket of its own. With a shared socket, one user could offer
    another's uid, and so take over that user's runner.
    """

    def __init__(self, uid: int, on_connect: Callable[[socket.socket], None]) -> None:
        self.address = unix_sockets.new_address()
        self._uid = uid
        self._on_connect = on_connect
        self._listener = unix_sockets.bind(self.address)
        self._listener.setblocking(False)
        self._listener.listen()
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        peer = unix_sockets.peer_of(connection)
        if peer.uid == self._uid and not unix_sockets.is_a_confined_job(peer):
            self.close()
            self._on_connect(connection)
        else:
            connection.close()
