"""A service's own log: JSON lines in a rotated file, and readable lines on a terminal.

structlog turns each event into a line (`log_lines.py`), and the standard library's handler writes
and rotates the file. The scheduler logs several events for each job, so the route is kept short:
it has no `logging.Logger`, and all the events of one step go to the file in one write.
"""

import logging
import os
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from gpubus.home.lean_imports import import_without
from gpubus.home.machine import clock_steps_s, now_s
from gpubus.home.paths import Home, make_private
from gpubus.model.ages import JUMP_S

if TYPE_CHECKING:
    from gpubus.home.log_lines import LineRenderer

Level = Literal["debug", "info", "warning", "error"]
FILE_BYTES = 8 * 2**20
OLD_FILES = 3
_BUFFER_BYTES = 8 * 2**20  # More than one write holds. Only the part in use takes memory.


class RotatedFile(RotatingFileHandler):
    """A file of lines, with `OLD_FILES` older ones beside it. With no limit it is never rotated.

    Each write is flushed, so its lines survive a `kill -9`. A full disk loses lines, but leaves
    none cut in two: what the disk refused stays in the buffer, and goes first when there is room.
    """

    terminator = ""

    def __init__(self, path: Path, limit_bytes: int | None) -> None:
        super().__init__(path, maxBytes=limit_bytes or 0, backupCount=OLD_FILES)
        self._record = logging.makeLogRecord(
            {}
        )  # Reused, since making one costs more than a write.

    def append(self, lines: bytes) -> None:
        """Write one or more whole lines, each with its newline."""
        self._record.msg = lines.decode()
        self.emit(self._record)

    def format(self, record: logging.LogRecord) -> str:
        return str(record.msg)

    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """Check the size with one system call, where the base class makes four."""
        if self.stream is None:  # The last rotation could not open a new file.
            return False
        self.stream.flush()  # This fails while the disk is full, and the new lines are dropped.
        size_bytes = os.fstat(self.stream.fileno()).st_size
        return size_bytes > 0 and 0 < self.maxBytes <= size_bytes + len(record.msg)

    def close(self) -> None:
        with suppress(OSError):
            super().close()

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop lines that cannot be written, without the usual traceback on standard error."""

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding="utf-8", buffering=_BUFFER_BYTES)


class Log:
    """One node's log. Each line is an event as a run folder has them, with a `level` added."""

    def __init__(self, node: str, file: RotatedFile, *, console: bool) -> None:
        self._node = node
        self._file = file
        self._console = console

    @cached_property
    def _renderer(self) -> "LineRenderer":
        # Made at the first event, so the supervisor starts its services before loading structlog.
        # structlog would load rich, for coloured tracebacks, and take three times as long.
        # Its asyncio would load OpenSSL into the supervisor.
        import_without("structlog", optional=("rich", "greenlet", "ssl"))
        from gpubus.home.log_lines import LineRenderer

        return LineRenderer(self._node, console=self._console)

    def write_all(self, events: Iterable[tuple[Level, str, float, Mapping[str, object]]]) -> None:
        """Log events, each given as its level, name, time and fields, in one write."""
        render = self._renderer.render
        steps_s = clock_steps_s()
        shift_s = steps_s if abs(steps_s) > JUMP_S else 0.0  # The log follows a corrected clock.
        lines = [
            render(level, name, {"t": at_s + shift_s, **fields})
            for level, name, at_s, fields in events
        ]
        self._file.append(("\n".join(lines) + "\n").encode())

    def debug(self, event: str, **fields: object) -> None:
        self.write_all([("debug", event, now_s(), fields)])

    def info(self, event: str, **fields: object) -> None:
        self.write_all([("info", event, now_s(), fields)])

    def warning(self, event: str, **fields: object) -> None:
        self.write_all([("warning", event, now_s(), fields)])

    def exception(self, event: str) -> None:
        """Log the exception being handled, with no local variables: they may hold a secret."""
        fields = {"exception": traceback.format_exc().rstrip("\n")}
        self.write_all([("error", event, now_s(), fields)])


def open_log(home: Home, name: str, *, console: bool, rotate: bool = True) -> Log:
    """Open `logs/NAME.jsonl`. With `console`, events above debug also go to standard error."""
    file = RotatedFile(make_private(home.logs) / f"{name}.jsonl", FILE_BYTES if rotate else None)
    return Log(name, file, console=console)
