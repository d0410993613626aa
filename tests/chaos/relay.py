"""A wire that can be cut: a TCP relay on loopback."""

import asyncio
from contextlib import asynccontextmanager, suppress

from gpubus.home.addresses import LOOPBACK

CUTS = ("stall", "drop", "reset")


class Relay:
    def __init__(self, port):
        self._port, self._cut = port, None
        self._flowing, self._writers = asyncio.Event(), set()
        self._flowing.set()

    async def open(self):
        """Returns the port that leads to the other."""
        self._server = await asyncio.start_server(self._connect, LOOPBACK, 0)
        return self._server.sockets[0].getsockname()[1]

    def close(self):
        self._server.close()
        self._hang_up()

    @asynccontextmanager
    async def cut(self, how):
        """`stall` delivers late, `drop` loses bytes in silence, and `reset` hangs up on all."""
        self._cut = how
        if how == "stall":
            self._flowing.clear()
        elif how == "reset":
            self._hang_up()
        try:
            yield
        finally:
            if how == "drop":  # TCP delivers no stream with a hole in it.
                self._hang_up()
            self._cut = None
            self._flowing.set()

    def _hang_up(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            if self._cut != "reset":
                far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self._port)
                await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        writer.close()

    async def _copy(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError):
            while data := await reader.read(2**16):
                await self._flowing.wait()
                if self._cut is None and not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
        self._writers.discard(writer)
        writer.close()
