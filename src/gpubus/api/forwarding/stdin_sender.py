"""Sends a file's bytes to a job's standard input, each exactly once, however often streams break.

services/host/keeper/stdin.py is the other end, and has the protocol.
"""

import asyncio
import contextlib
import errno
import os
import select
import threading

from gpubus.api.forwarding.job_link import RETRY_EVERY_S, JobLink
from gpubus.messages.files import CHUNK_BYTES
from gpubus.messages.streams import Target
from gpubus.model.errors import GpubusError
from gpubus.runtime.streams import Stream, StreamError
from gpubus.services.host.keeper.stdin import LENGTH, RECEIPT

PIECE_BYTES = CHUNK_BYTES - LENGTH.size
WINDOW_BYTES = 2**23  # The most that is read ahead of the job.
_TARGET = Target(is_stdin=True, patience_ms=60_000)


class StdinSender:
    """Keeps what it has read until the job's keeper has it, so that it can send that again."""

    def __init__(self, fd: int) -> None:
        self.is_done = False  # The job has all its input, or has closed it.
        self._fd = fd
        self._is_a_terminal = os.isatty(fd)
        self._confirmed_bytes = 0
        self._unconfirmed = bytearray()
        self._has_read_all = False
        self._read_error: OSError | None = None
        self._reader: threading.Thread | None = None
        self._has_news = asyncio.Event()
        self._confirmation = threading.Condition()  # The reader waits on it when far ahead.

    async def send(self, link: JobLink) -> None:
        """Return once the job needs no more input. Raise GpubusError if it cannot get the rest."""
        while not self.is_done:
            try:
                await self._send_over(await link.open_stream(_TARGET))
            except EOFError:
                pass
            except StreamError as error:
                if error.cause == "denied":
                    raise
                if link.has_ended:
                    return
            await asyncio.sleep(RETRY_EVERY_S)

    async def _send_over(self, stream: Stream) -> None:
        tasks: list[asyncio.Task[None]] = []
        try:
            await self._take_receipt(stream)
            self._start_reading()
            tasks.append(asyncio.create_task(self._write_pieces(stream)))
            tasks.append(asyncio.create_task(self._take_receipts(stream)))
            for task in asyncio.as_completed(tasks):
                await task
                if self.is_done:
                    return
        finally:
            for task in tasks:
                task.cancel()
            stream.abort()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _take_receipts(self, stream: Stream) -> None:
        while not self.is_done:
            await self._take_receipt(stream)

    async def _take_receipt(self, stream: Stream) -> None:
        written_bytes, is_closed = RECEIPT.unpack(await stream.read_exactly(RECEIPT.size))
        count = written_bytes - self._confirmed_bytes
        if not 0 <= count <= len(self._unconfirmed):
            raise GpubusError("the job has started again, and a part of its input is gone.")
        del self._unconfirmed[:count]
        self.is_done = is_closed
        with self._confirmation:
            self._confirmed_bytes = written_bytes
            self._confirmation.notify()

    async def _write_pieces(self, stream: Stream) -> None:
        """Write from the first byte that the keeper lacks, and at last the empty piece."""
        sent_bytes = self._confirmed_bytes
        while True:
            start = sent_bytes - self._confirmed_bytes
            piece = self._unconfirmed[start : start + PIECE_BYTES]
            if piece or self._has_read_all:
                sent_bytes += len(piece)
                await stream.write(LENGTH.pack(len(piece)) + piece)
                if not piece:
                    return
            elif self._read_error:
                raise GpubusError(f"its input cannot be read: {self._read_error.strerror}.")
            else:
                self._has_news.clear()
                await self._has_news.wait()

    def _start_reading(self) -> None:
        """Read in a thread, since making the file non-blocking would upset its other readers."""
        if self._reader is None:
            loop = asyncio.get_running_loop()
            self._reader = threading.Thread(target=self._read_all, args=(loop,), daemon=True)
            self._reader.start()

    def _read_all(self, loop: asyncio.AbstractEventLoop) -> None:
        read_bytes = 0
        with contextlib.suppress(RuntimeError):  # The command is leaving, and has closed the loop.
            try:
                while data := read_input(self._fd, is_a_terminal=self._is_a_terminal):
                    loop.call_soon_threadsafe(self._on_data, data)
                    read_bytes += len(data)
                    self._wait_until_confirmed(read_bytes - WINDOW_BYTES)
            except OSError as error:
                loop.call_soon_threadsafe(self._on_end, error)
            else:
                loop.call_soon_threadsafe(self._on_end, None)

    def _wait_until_confirmed(self, size_bytes: int) -> None:
        with self._confirmation:
            self._confirmation.wait_for(lambda: self._confirmed_bytes >= size_bytes)

    def _on_data(self, data: bytes) -> None:
        self._unconfirmed += data
        self._has_news.set()

    def _on_end(self, error: OSError | None) -> None:
        self._read_error = error
        self._has_read_all = error is None
        self._has_news.set()


def read_input(fd: int, *, is_a_terminal: bool) -> bytes:
    """Return the next bytes, or b"" at the true end of the input. This may raise OSError."""
    while True:
        try:
            data = os.read(fd, PIECE_BYTES)
        except BlockingIOError:  # Another program has made the file non-blocking.
            select.select([fd], [], [])
            continue
        if not data and is_a_terminal and not os.isatty(fd):
            raise OSError(errno.EIO, "the terminal was closed")
        return data
