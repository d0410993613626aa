"""A capped log: a row of segment files, each named for the offset at which it starts.

Past the cap the oldest segment but the first is deleted, so the start and the end remain.

Beside a job's two logs is a third, `order`, with a mark for each time that the job turned from one
stream to the other. `messages/log_order.py` describes it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import NamedTuple

SEGMENTS = 8
ORDER_HEADER = b"gpubus order v1\n"


class _CappedFile:
    def __init__(self, folder: str, stream: str, limit_bytes: int) -> None:
        self.size = 0
        self._prefix = f"{folder}/{stream}"
        self._segment_bytes = limit_bytes // SEGMENTS
        self._starts: list[int] = []
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        while data:
            try:
                written = os.write(self._segment(), data[: self._room()])
            except OSError:
                # The disk is full. The job goes on, and readers see the gap as a cut.
                self._abandon_segment()
                written = len(data)
            self.size += written
            data = data[written:]

    def close(self) -> None:
        if self._fd is None and self.size:
            with contextlib.suppress(OSError):
                self._segment()  # An empty one, which shows that the end was cut.
        self._close_segment()

    def _room(self) -> int:
        return self._starts[-1] + self._segment_bytes - self.size

    def _segment(self) -> int:
        if self._fd is None or not self._room():
            self._close_segment()
            if len(self._starts) == SEGMENTS:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{self._prefix}.{self._starts.pop(1)}")
            self._fd = os.open(f"{self._prefix}.{self.size}", os.O_WRONLY | os.O_CREAT, 0o600)
            self._starts.append(self.size)
        return self._fd

    def _close_segment(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _abandon_segment(self) -> None:
        if self._fd is not None and self._starts[-1] == self.size:  # It holds nothing.
            with contextlib.suppress(OSError):
                os.unlink(f"{self._prefix}.{self._starts.pop()}")
        self._close_segment()


class _Order:
    """Records the order of one job's two logs. A job that uses only one never makes the file."""

    def __init__(self, folder: str, limit_bytes: int) -> None:
        self.logs: dict[str, LogWriter] = {}
        self.current: LogWriter | None = None  # The log that was written to last.
        self.file = _CappedFile(folder, "order", limit_bytes)

    def turn_to(self, log: LogWriter) -> None:
        """Write a mark. It must be there before the output that follows, for a reader's sake."""
        if self.current is not None:
            stdout_bytes = self.logs["stdout"].size.to_bytes(8, "little")
            stderr_bytes = self.logs["stderr"].size.to_bytes(8, "little")
            header = b"" if self.file.size else ORDER_HEADER
            self.file.write(header + stdout_bytes + stderr_bytes)
        self.current = log


@functools.lru_cache(maxsize=1)
def _order_in(folder: str, limit_bytes: int) -> _Order:
    """Return the record that a folder's two logs share. A keeper runs one job at a time."""
    return _Order(folder, limit_bytes)


class LogWriter(_CappedFile):
    """Writes one stream of a job."""

    def __init__(self, folder: str, stream: str, limit_bytes: int) -> None:
        super().__init__(folder, stream, limit_bytes)
        self._ends_a_line = True
        self._order = _order_in(folder, limit_bytes)
        self._order.logs[stream] = self

    def write_lines(self, lines: bytes) -> None:
        self.write(lines if self._ends_a_line else b"\n" + lines)

    def write(self, data: bytes) -> None:
        if self._order.current is not self:
            self._order.turn_to(self)
        self._ends_a_line = data.endswith(b"\n")
        super().write(data)

    def close(self) -> None:
        super().close()
        if self._order.current is self:
            self._order.current = None
            self._order.file.close()


class Segment(NamedTuple):
    start: int
    end: int
    path: str


def segments(folder: str, stream: str) -> list[Segment]:
    found = []
    for entry in os.scandir(folder):
        name, _, start = entry.name.partition(".")
        if name == stream and start.isascii() and start.isdigit() and len(start) < 19:
            with contextlib.suppress(FileNotFoundError):  # The keeper has just deleted it.
                size = entry.stat(follow_symlinks=False).st_size
                found.append(Segment(int(start), int(start) + size, entry.path))
    return sorted(found)


def size_of(folder: str, stream: str) -> int:
    return max((segment.end for segment in segments(folder, stream)), default=0)
