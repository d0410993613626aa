"""Runs one end of a tunnel under asyncio, and gives each of its streams the methods of a socket."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Self

from gpubus.bus.streams.tunnel import StreamState, Tunnel
from gpubus.home.machine import now_s
from gpubus.messages.files import CHUNK_BYTES
from gpubus.messages.streams import Ending, Packet, Target
from gpubus.model.errors import GpubusError

MOST_UNSENT_BYTES = 2 * CHUNK_BYTES  # With this much queued, a stream's writer waits.
LAST_BYTES_S = 1.0  # How long a socket has to take what came before its stream was cut short.
CLOSED = Ending(cause="closed", message="the stream was closed.")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, with a time of 0.


class StreamError(GpubusError):
    """A stream could not be opened, or has ended early. `cause` says whether to try another."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.message)
        self.ending = ending
        self.cause = ending.cause


class LiveTunnel:
    """A `Tunnel` with a clock. Its owner brings it packets, and is told once when it has ended."""

    def __init__(
        self, core: Tunnel, send: Callable[[Packet], None], on_end: Callable[[Ending], None]
    ) -> None:
        self.core = core
        self._heard = asyncio.Event()  # It is set by every packet, and by the tunnel's end.
        self._send = send
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, Stream] = {}  # By number, until each has its ending.
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = inf
        self._has_ended = False
        self.flush_soon()

    async def open(self, target: Target) -> "Stream":
        """Return a stream to the target, or raise StreamError. This is for the client's end."""
        stream = self._add(self.core.open(target))
        self.flush_soon()
        try:
            await stream.wait_until_opened()
        except BaseException:
            stream.abort()
            raise
        return stream

    def on_packet(self, packet: Packet) -> list["Stream"]:
        """Take a packet, and return the streams that it asks the host's end to open."""
        self.core.on_packet(packet, now_s())
        requests = [self._add(state) for state in self.core.take_requests()]
        self._heard.set()
        self._wake_streams()
        self.flush_soon()
        return requests

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Return once a packet has made the condition true, or the tunnel has ended."""
        while not (condition() or self.core.ending):
            self._heard.clear()
            await self._heard.wait()

    async def wait_until_ended(self) -> None:
        await self.wait_until(lambda: False)

    def end(self, ending: Ending) -> None:
        self.core.end(ending)
        self._flush()

    def flush_soon(self) -> None:
        """Send whatever the core has, once the tasks that are ready have had their turn."""
        if self._soon is None:
            self._soon = self._loop.call_soon(self._flush)

    def _add(self, state: StreamState) -> "Stream":
        stream = Stream(self, state)
        if not state.ending:
            self._streams[state.number] = stream
        return stream

    def _flush(self) -> None:
        self._soon = None
        for packet in self.core.take_packets(now_s()):
            self._send(packet)
        self._wake_streams()
        if self.core.ending is None:
            self._set_timer(self.core.due_s())
        elif not self._has_ended:
            self._has_ended = True
            if self._timer:
                self._timer.cancel()
            self._heard.set()
            self._on_end(self.core.ending)

    def _wake_streams(self) -> None:
        for number in self.core.take_changed():
            if stream := self._streams.get(number):
                stream.on_change()
                if stream.ending:
                    del self._streams[number]

    def _set_timer(self, at_s: float) -> None:
        if at_s < self._timer_at_s:
            if self._timer:
                self._timer.cancel()
            self._timer_at_s = at_s
            # uvloop rounds to milliseconds; never wake before the time has come.
            self._timer = self._loop.call_later(max(at_s - now_s(), 0) + 0.001, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_at_s = inf
        self._flush()


class Stream:
    """A reliable, ordered, two-way pipe of bytes. One task may read while another writes.

    As a context manager, the stream is closed at the end of the block, or aborted by an exception.
    """

    def __init__(self, tunnel: LiveTunnel, state: StreamState) -> None:
        self.target = state.target
        self._tunnel = tunnel
        self._core = tunnel.core
        self._state = state
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.abort()
        else:
            await self.close()

    @property
    def ending(self) -> Ending | None:
        """Why the stream has ended, if it has. What arrived before then can still be read."""
        return self._state.ending

    @property
    def has_eof(self) -> bool:
        """Whether all that the other end meant to write has arrived."""
        return self._state.has_eof

    async def read(self, most_bytes: int = CHUNK_BYTES) -> bytes:
        """Return the next bytes, or b"" once the other end has written all.

        Raise StreamError, after the last bytes that did arrive, if the stream was cut short.
        """
        state = self._state
        while not state.unread and not state.has_eof:
            await self._wait_for_a_change()
        data = self._core.read(state, most_bytes)
        if self._core.has_notices():
            self._tunnel.flush_soon()
        return data

    async def read_exactly(self, size_bytes: int) -> bytes:
        """Return that many bytes. Raise EOFError if the other end stops writing before then."""
        data = bytearray()
        while len(data) < size_bytes:
            if not (more := await self.read(size_bytes - len(data))):
                raise EOFError
            data += more
        return bytes(data)

    async def write(self, data: bytes) -> None:
        """Queue the data, and wait while too much is queued. Raise StreamError if it has ended."""
        state = self._state
        if state.ending or state.has_written_all:
            raise StreamError(state.ending or CLOSED)
        # All is queued at once, so that the writes of two tasks never mix.
        for start in range(0, len(data), CHUNK_BYTES):
            self._core.write(state, data[start : start + CHUNK_BYTES])
        self._tunnel.flush_soon()
        while len(state.unsent) >= MOST_UNSENT_BYTES:
            await self._wait_for_a_change()

    async def write_eof(self) -> None:
        """Tell the other end that all has been written. This end can go on reading."""
        self._core.write_eof(self._state)
        self._tunnel.flush_soon()

    async def close(self, ending: Ending | None = None) -> None:
        """End the stream, and wait until all that was written has arrived, or never can.

        The other end reads that data, and then b"". With an `ending`, it gets a StreamError
        instead of the b"", unless `write_eof` came first.
        """
        if ending is None:
            self._core.write_eof(self._state)
        self._core.close(self._state, ending or CLOSED)
        self._tunnel.flush_soon()
        try:
            await self.wait_until_ended()
        finally:
            self.abort()
        await self._tunnel.wait_until(lambda: self._core.is_delivered(self._state))

    def abort(self, ending: Ending = CLOSED) -> None:
        """End the stream now. Whatever has not been sent is dropped."""
        self._core.reset(self._state, ending)
        self._tunnel.flush_soon()

    def accept(self) -> None:
        """Tell the client that the target is connected. This is for the host's end."""
        self._core.accept(self._state)
        self._tunnel.flush_soon()

    async def wait_until_opened(self) -> None:
        while not self._state.is_opened:
            await self._wait_for_a_change()

    async def wait_until_ended(self) -> Ending:
        while self._state.ending is None:
            await self._ended.wait()
        return self._state.ending

    def on_change(self) -> None:
        self._changed.set()
        if self._state.ending:
            self._ended.set()

    async def _wait_for_a_change(self) -> None:
        if self._state.ending:
            raise StreamError(self._state.ending)
        self._changed.clear()
        await self._changed.wait()


async def splice(stream: Stream, connection: socket.socket) -> Ending | None:
    """Copy bytes both ways between a stream and a connected socket, and then close both.

    Each side sees the other's half-close. If the stream is cut short, a TCP socket is reset, so
    that its peer does not take a part for the whole, and the stream's ending is returned.
    """
    connection.setblocking(False)
    if connection.family != socket.AF_UNIX:
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    to_stream = asyncio.create_task(_copy_to_stream(connection, stream))
    to_socket = asyncio.create_task(_copy_to_socket(stream, connection))
    ended = asyncio.create_task(stream.wait_until_ended())
    tasks = (to_stream, to_socket, ended)
    try:
        await asyncio.wait((to_socket, ended), return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait((to_socket,), timeout=None if stream.has_eof else LAST_BYTES_S)
        await asyncio.wait((to_stream, ended), return_when=asyncio.FIRST_COMPLETED)
        cut_short = None if stream.has_eof else stream.ending
        await stream.close(CLOSED)
        return cut_short
    finally:
        stream.abort()
        for task in tasks:
            task.cancel()
        if not stream.has_eof:
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        # The loop must have stopped watching the socket before its descriptor can be used again.
        stopped = asyncio.gather(*tasks, return_exceptions=True)
        stopped.add_done_callback(lambda _: connection.close())


async def _copy_to_stream(connection: socket.socket, stream: Stream) -> None:
    loop = asyncio.get_running_loop()
    try:
        while data := await loop.sock_recv(connection, CHUNK_BYTES):
            await stream.write(data)
        await stream.write_eof()
    except StreamError:
        pass
    except OSError as error:
        await stream.close(Ending(cause="closed", message=f"the connection broke: {error}."))


async def _copy_to_socket(stream: Stream, connection: socket.socket) -> None:
    """Stop quietly if the socket's peer no longer reads: what it has written is still wanted."""
    loop = asyncio.get_running_loop()
    with suppress(StreamError, OSError):
        while data := await stream.read():
            await loop.sock_sendall(connection, data)
        connection.shutdown(socket.SHUT_WR)
