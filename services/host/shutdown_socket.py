"""The socket on which `gpubus down` has a host or a runner wind down, with no need of the bus.

Each request is a command on one line, and each answer is a `Workload` as a line of JSON.

    look     only report the workload
    close    take no more jobs
    cancel   take no more jobs, and stop those that are running

A `close` or a `cancel` lasts as long as its connection, so the service takes jobs again if the
client dies.
"""

import json
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from gpubus.messages.records import Natural, Record, from_plain, to_plain
from gpubus.services.host import unix_sockets

if TYPE_CHECKING:  # The client is a command, which importing asyncio would slow down.
    import asyncio

Command = Literal["look", "close", "cancel"]


class Workload(Record, frozen=True, kw_only=True):
    """What a service still has to do before it can stop."""

    jobs: tuple[Natural, ...]
    unsent: Natural  # How many outcomes, logs and files are on their way to or from the head.
    taken: Natural = 0  # How many leases it has had, which shows whether it was idle between looks.


class ShutdownServer:
    """The service's end of the socket. It listens to root and its own account, but no confined job.

    `on_command` is given each `close` and `cancel`, and then `look` once all the connections that
    sent those have ended.
    """

    def __init__(
        self, on_command: Callable[[Command], None], workload: Callable[[], Workload]
    ) -> None:
        self._on_command = on_command
        self._workload = workload
        self._closers: set[asyncio.StreamWriter] = set()

    async def start(self) -> str:
        """Start listening, and return the socket's address."""
        import asyncio

        address = unix_sockets.new_address()
        self._server = await asyncio.start_unix_server(self._serve, sock=unix_sockets.bind(address))
        return address

    def close(self) -> None:
        self._on_command = lambda command: None
        self._server.close()

    async def _serve(self, reader: "asyncio.StreamReader", writer: "asyncio.StreamWriter") -> None:
        import asyncio

        try:
            is_trusted = _is_trusted(writer)
            while is_trusted and (command := (await reader.readline()).strip()):
                if command in (b"close", b"cancel"):
                    self._closers.add(writer)
                    self._on_command("close" if command == b"close" else "cancel")
                    await asyncio.sleep(0)  # Let the core take the command in before answering.
                writer.write(json.dumps(to_plain(self._workload())).encode() + b"\n")
        except (OSError, ValueError, asyncio.CancelledError):
            pass
        writer.close()
        if writer in self._closers:
            self._closers.remove(writer)
            if not self._closers:
                self._on_command("look")


def _is_trusted(client: "asyncio.StreamWriter") -> bool:
    peer = unix_sockets.peer_of(client.get_extra_info("socket"))
    return peer.uid in (0, os.getuid()) and not unix_sockets.is_a_confined_job(peer)


class ShutdownClient:
    """The client's end of the socket. It raises OSError once the service is gone."""

    def __init__(self, address: str, timeout_s: float = 10.0) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout_s)
        self._socket.connect(f"\0{address}")
        self._answers = self._socket.makefile("rb")

    def close(self) -> None:
        self._answers.close()
        self._socket.close()

    def ask(self, command: Command) -> Workload:
        self._socket.sendall(command.encode() + b"\n")
        if not (line := self._answers.readline()):
            raise ConnectionResetError
        return from_plain(Workload, json.loads(line))
