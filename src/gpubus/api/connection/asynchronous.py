"""A client's connection to the bus, driven by an asyncio event loop."""

import asyncio
from typing import TypeVar

from gpubus.api.connection.blocking import explained, new_core
from gpubus.api.connection.locate import find_cluster
from gpubus.api.connection.tunnels import Tunnels
from gpubus.bus.calls import Operation
from gpubus.bus.port import Port
from gpubus.home.paths import Home
from gpubus.messages.jobs import Lease
from gpubus.messages.streams import Ending, Target
from gpubus.model.effects import Note, Send
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.runtime.driver import Driver
from gpubus.runtime.shell import Shell
from gpubus.runtime.streams import Stream

T = TypeVar("T")


class AsyncSession:
    """Drives any number of operations at once over one port, which it opens on first use."""

    def __init__(self, home: Home, *, start: bool = True, quiet: bool = True) -> None:
        """With `start`, opening the session starts the local cluster if that is not running."""
        self.core = new_core(quiet=quiet)
        self.home = home
        self.user = ""  # Known once the session is open.
        self._start = start
        self._shell: Shell | None = None
        self._opening = asyncio.Lock()
        self._closed = False
        self._driver = Driver(self._wake)
        self._tunnels = Tunnels(self.core, self.run, self._send)

    async def open(self) -> Shell:
        async with self._opening:
            if self._shell is None and not self._closed:
                mine = await asyncio.to_thread(find_cluster, self.home, start=self._start)
                self._port = Port(mine)
                self.user = mine.member.name
                self._shell = Shell(
                    self._tunnels,
                    [self._port],
                    note=self._on_note,
                    after_step=self._driver.after_step,
                )
        if self._shell is None:
            raise GpubusError("this client is closed.")
        return self._shell

    async def close(self) -> None:
        await self._tunnels.close()
        async with self._opening:
            shell = self._shell
            self._shell = None
            self._closed = True
        if shell:
            shell.close()
        self._driver.fail_all(GpubusError("this client is closed."))

    async def run(self, operation: Operation[T], timeout_s: float | None = None) -> T:
        """Run an operation, and return its value. Raise TimeoutError after `timeout_s`."""
        try:
            await self.open()
            async with asyncio.timeout(timeout_s):
                return await self._driver.run(operation)
        except Unreachable as error:
            raise (explained(error, self._port) if self._shell else error) from None
        finally:
            operation.close()

    async def open_stream(self, job_id: int, lease: Lease, target: Target) -> Stream:
        """Return a stream to a socket of one's own running job, or raise StreamError."""
        return await self._tunnels.open_stream(job_id, lease, target)

    def _send(self, send: Send) -> None:
        if self._shell:
            self._port.send(send)
            if self._port.readable():  # A send can swallow the signal that frames have come.
                self._shell.wake()

    def _wake(self) -> None:
        if self._shell is None:
            raise GpubusError("this client is closed.")
        self._shell.wake()

    def _on_note(self, *notes: Note) -> None:
        if any(note.event == "key_refused" for note in notes):
            message = "this user's key was turned away."
            self._driver.fail_all(Unreachable(message))
            self._tunnels.end_all(Ending(cause="denied", message=self._port.trouble or message))
