"""Answers requests for a job's output, one bounded chunk at a time."""

import asyncio
import os
import time
from collections.abc import Iterator
from pathlib import Path

from gpubus.home.folders import reader_of
from gpubus.messages.calls import ReadResult, Relay
from gpubus.messages.files import CHUNK_BYTES
from gpubus.messages.frames import LogChunk, ReadLog, Refused
from gpubus.messages.log_order import ORDER_AT, ORDER_STREAM
from gpubus.model.job_scripts import RESULT
from gpubus.model.log_tails import start_of_last_lines
from gpubus.services.host.keeper.folder import LeaseFolder
from gpubus.services.host.keeper.logfiles import Segment, segments
from gpubus.services.host.workshop.files.layout import jobs_part_of, lease_folder

LONGEST_WAIT_S = 0.7  # How long an answer may wait for news. A client resends only later.
POLL_S = 0.025


LeaseRequest = ReadLog | ReadResult | Relay  # The requests that are about one lease's folder.


def folder_for(workshop_folder: Path, request: LeaseRequest) -> LeaseFolder:
    return lease_folder(workshop_folder, request.user, request.job_id, request.number)


async def answer(workshop_folder: Path, request: ReadLog | ReadResult) -> LogChunk | Refused:
    folder = folder_for(workshop_folder, request)
    try:
        if isinstance(request, ReadResult):
            return read_chunk(folder, RESULT, request.offset)
        if request.offset >= ORDER_AT:
            return read_order(folder, request.offset)
        return await _read(folder, request)
    except FileNotFoundError:
        return Refused(message=f"the log of job {request.job_id} is no longer on its host.")
    except OSError as error:
        message = f"cannot read the log of job {request.job_id} in {folder.path}"
        return Refused(message=f"{message}: {error.strerror}.")


async def _read(folder: LeaseFolder, request: ReadLog) -> LogChunk:
    """Return the next chunk. For a reader that follows the log, wait a while for one to come."""
    offset = request.offset
    if request.tail_lines is not None and os.path.isdir(folder.path):
        offset = await asyncio.to_thread(tail_offset, folder, request.stream, request.tail_lines)
    until_s = time.monotonic() + LONGEST_WAIT_S
    while True:
        if request.follow and not os.path.isdir(folder.path):  # Its grant is on its way.
            chunk = LogChunk(offset=offset, data=b"", size=offset)
        else:
            chunk = read_chunk(folder, request.stream, offset)
        if chunk.data or chunk.closed or not request.follow or time.monotonic() > until_s:
            return chunk
        await asyncio.sleep(POLL_S)


def read_chunk(folder: LeaseFolder, stream: str, offset: int) -> LogChunk:
    """Return the first chunk at or after `offset`, skipping any part that the log's cap cut out."""
    outcome = folder.read_outcome()  # Read first, so that `closed` never has a stale size.
    closed = outcome is not None
    found = segments(jobs_part_of(folder.path) if stream == RESULT else folder.path, stream)
    final_size = outcome.get(f"{stream}_bytes", 0) if outcome else 0
    size = max(offset, final_size, *(segment.end for segment in found))
    for segment in found:
        start = max(segment.start, offset)
        if data := _read_part(segment, start, min(segment.end, start + CHUNK_BYTES)):
            return LogChunk(
                offset=start, data=data, size=size, cut_bytes=start - offset, closed=closed
            )
    return LogChunk(offset=size, data=b"", size=size, cut_bytes=size - offset, closed=closed)


def read_order(folder: LeaseFolder, offset: int) -> LogChunk:
    """Return a chunk of the record of the two streams' order, whose offsets start at ORDER_AT."""
    chunk = read_chunk(folder, ORDER_STREAM, offset - ORDER_AT)
    return chunk._replace(offset=ORDER_AT + chunk.offset, size=ORDER_AT + chunk.size)


def tail_offset(folder: LeaseFolder, stream: str, lines: int) -> int:
    """Return the offset at which the last `lines` lines start."""
    found = segments(folder.path, stream)
    return start_of_last_lines(lines, found[-1].end if found else 0, _parts_backwards(found))


def _parts_backwards(found: list[Segment]) -> Iterator[tuple[int, bytes]]:
    for segment in reversed(found):
        for end in range(segment.end, segment.start, -CHUNK_BYTES):
            start = max(segment.start, end - CHUNK_BYTES)
            yield start, _read_part(segment, start, end)


def _read_part(segment: Segment, start: int, end: int) -> bytes:
    if end <= start:
        return b""
    try:
        with reader_of(os.fsencode(segment.path)) as file:
            return os.pread(file.fileno(), end - start, start - segment.start)
    except FileNotFoundError:  # The keeper has just deleted it.
        return b""
