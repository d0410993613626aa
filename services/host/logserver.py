"""Answers requests for a job's output, one bounded chunk at a time."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

from gpubus.messages.frames import Frame, LogChunk, ReadLog, Refused
from gpubus.model.effects import Send
from gpubus.services.host.keeper.folder import LeaseFolder
from gpubus.services.host.keeper.logfiles import Segment, segments
from gpubus.services.host.orders import lease_folder

CHUNK_BYTES = 512 * 2**10
HOLD_S = 0.7  # Under a client's time to resend.
POLL_S = 0.025


class LogServer:
    def __init__(self, host_folder: Path, send: Callable[[Send], None]) -> None:
        self._host_folder, self._send = host_folder, send
        self._serving: dict[tuple[str, int], asyncio.Task[None]] = {}

    def serve(self, frame: Frame) -> None:
        key = (frame.src, frame.ref)
        if key not in self._serving:  # Else it is a resend, and the answer is on its way.
            self._serving[key] = asyncio.create_task(self._answer(frame))
            self._serving[key].add_done_callback(lambda _: self._serving.pop(key))

    def close(self) -> None:
        for task in self._serving.values():
            task.cancel()

    async def _answer(self, frame: Frame) -> None:
        request = frame.body
        assert isinstance(request, ReadLog)
        folder = lease_folder(self._host_folder, request.user, request.job_id, request.number)
        try:
            answer: LogChunk | Refused = await self._read(folder, request)
        except OSError as error:
            message = f"cannot read the log of job {request.job_id} in {folder.path}"
            answer = Refused(f"{message}: {error.strerror}.")
        self._send(Send(frame.src, answer, frame.ref))

    async def _read(self, folder: LeaseFolder, request: ReadLog) -> LogChunk:
        offset = request.offset
        if request.tail_lines is not None and os.path.isdir(folder.path):
            offset = await asyncio.to_thread(
                tail_offset, folder, request.stream, request.tail_lines
            )
        until_s = time.monotonic() + HOLD_S
        while True:
            if request.follow and not os.path.isdir(folder.path):  # Its grant is on its way.
                chunk = LogChunk(offset, b"", offset)
            else:
                chunk = read_chunk(folder, request.stream, offset)
            if chunk.data or chunk.closed or not request.follow or time.monotonic() > until_s:
                return chunk
            await asyncio.sleep(POLL_S)


def read_chunk(folder: LeaseFolder, stream: str, offset: int) -> LogChunk:
    outcome = folder.read_outcome()  # First, so that `closed` never comes with a stale size.
    found = segments(folder.path, stream)
    sizes = [offset, *(segment.end for segment in found), (outcome or {}).get(f"{stream}_bytes", 0)]
    size, closed = max(sizes), outcome is not None
    for segment in found:
        start = max(segment.start, offset)
        if data := _read_part(segment, start, min(segment.end, start + CHUNK_BYTES)):
            return LogChunk(start, data, size, start - offset, closed)
    return LogChunk(size, b"", size, size - offset, closed)


def tail_offset(folder: LeaseFolder, stream: str, lines: int) -> int:
    """Where the last `lines` lines start."""
    found = segments(folder.path, stream)
    size = found[-1].end if found else 0
    if lines == 0:
        return size
    for segment in reversed(found):
        end = min(segment.end, size - 1)  # A newline at the very end starts no line.
        while end > segment.start:
            start = max(segment.start, end - CHUNK_BYTES)
            data = _read_part(segment, start, end)
            if (count := data.count(b"\n")) >= lines:
                return start + len(data.rsplit(b"\n", lines)[0]) + 1
            lines, end = lines - count, start
    return 0


def _read_part(segment: Segment, start: int, end: int) -> bytes:
    if end <= start:
        return b""
    try:
        with open(segment.path, "rb") as file:
            return os.pread(file.fileno(), end - start, start - segment.start)
    except FileNotFoundError:  # The keeper has just deleted it.
        return b""
