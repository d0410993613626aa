"""Follows the file named in `GPUBUS_METRICS`, to which a job appends JSON objects, one a line.

The job may write anything there, or put a pipe or a link in the file's place. So only a regular
file is read, a bounded amount at a time, and a line that is not a JSON object is skipped. What has
been read is saved beside the file, so that the next workshop goes on from the same place.
"""

import codecs
import contextlib
import json
import os
import stat

from gpubus.home import folders
from gpubus.messages.outcomes import Metrics
from gpubus.messages.records import Malformed, Natural, Record, pack, unpack
from gpubus.services.host.workshop.files.layout import jobs_part_of
from gpubus.services.host.workshop.progress.pace import Estimates, Pace
from gpubus.services.host.workshop.progress.write_clock import WriteClock

METRICS_FILE = "metrics"  # In the job's part of a lease's folder.
MOST_NAMES = 100
LONGEST_NAME_CHARS = 100
LONGEST_LINE_BYTES = 2**16
MOST_BYTES_AT_ONCE = 4 * 2**20  # Of a flood, only this much of the newest part is read.
TAIL_BYTES = 256
LARGEST_STEP = 2.0**62
FORMAT = 1


class _Position(Record, frozen=True, kw_only=True):
    """How far the file has been read, and what it has said so far."""

    format: Natural = FORMAT
    offset: Natural = 0
    tail: bytes = b""  # The bytes before `offset`. If they differ, the file has been written anew.
    is_in_long_line: bool = False
    metrics: Metrics = Metrics()
    pace: Pace = Pace()


class MetricsReader:
    """Reads one lease's metrics. `read` blocks on the disk."""

    def __init__(self, lease_folder: str, clock: WriteClock) -> None:
        self._path = os.fsencode(f"{jobs_part_of(lease_folder)}/{METRICS_FILE}")
        self._position_path = os.fsencode(f"{lease_folder}/{METRICS_FILE}.position")
        self._position: _Position | None = None
        self._status_when_read: tuple[int, ...] = ()
        self._clock = clock

    def exists(self) -> bool:
        return bool(self._status_when_read) or os.access(self._path, os.F_OK)

    def has_news(self) -> bool:
        try:
            return _identity(os.lstat(self._path)) != self._status_when_read
        except OSError:
            return False

    def read(self, *, has_ended: bool = False) -> Estimates | None:
        """Take in what is new, and return the last value of each number, if there is any."""
        before = self._position = self._position or self._load()
        with contextlib.suppress(OSError):
            if has_ended or self.has_news():
                self._position = self._read_on(before, has_ended)
        if self._position is not before:
            self._save(self._position)
        metrics = self._position.metrics
        return None if metrics == Metrics() else Estimates(metrics, self._position.pace)

    def _read_on(self, position: _Position, has_ended: bool) -> _Position:
        self._status_when_read = _identity(os.lstat(self._path))
        with folders.reader_of(self._path) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return position
            offset, is_in_long_line = position.offset, position.is_in_long_line
            if _tail(file.fileno(), offset) != position.tail:
                offset, is_in_long_line = 0, False
            if status.st_size - offset > MOST_BYTES_AT_ONCE:
                offset, is_in_long_line = status.st_size - MOST_BYTES_AT_ONCE, True
            data = os.pread(file.fileno(), max(status.st_size - offset, 0), offset)
            *lines, unfinished = data.split(b"\n")
            if has_ended:
                lines.append(unfinished)
                unfinished = b""
            if is_in_long_line and lines:
                del lines[0]
                is_in_long_line = False
            if is_in_long_line or len(unfinished) > LONGEST_LINE_BYTES:
                is_in_long_line = True
                unfinished = b""
            offset += len(data) - len(unfinished)
            tail = _tail(file.fileno(), offset)
        age_s = self._clock.on_write(status.st_mtime)
        metrics, pace = _with_lines(position.metrics, position.pace, lines)
        if metrics.step is not None:
            pace = pace.with_step(metrics.step, age_s)
        return _Position(
            offset=offset,
            tail=tail,
            is_in_long_line=is_in_long_line,
            metrics=_with_pace(metrics, pace),
            pace=pace,
        )

    def _load(self) -> _Position:
        with (
            contextlib.suppress(OSError, Malformed),
            folders.reader_of(self._position_path) as file,
        ):
            position = unpack(_Position, file.read(2**20) or b"")
            is_sound = is_within_limits(position.metrics) and position.pace.is_sound()
            if position.format == FORMAT and is_sound:
                return position
        return _Position()

    def _save(self, position: _Position) -> None:
        with contextlib.suppress(OSError):
            folders.replace_file(self._position_path, pack(position))


def is_within_limits(metrics: Metrics) -> bool:
    names = [name for name, _ in metrics.values]
    return len(names) <= MOST_NAMES and all(len(name) <= LONGEST_NAME_CHARS for name in names)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tail(fd: int, offset: int) -> bytes:
    length = min(offset, TAIL_BYTES)
    return os.pread(fd, length, offset - length)


def _with_lines(metrics: Metrics, pace: Pace, lines: list[bytes]) -> tuple[Metrics, Pace]:
    values = dict(metrics.values)
    progress = {"step": metrics.step, "total": metrics.total}
    for line in lines:
        for name, number in _numbers_in(line).items():
            if name in progress:
                if 0 <= number < LARGEST_STEP:
                    before = progress[name]
                    # A step back starts the pace afresh, but ranks may be one step apart.
                    if name == "step" and (before is None or number < before - 1):
                        pace = Pace(first_step=number)
                    progress[name] = number
            elif name in values or (len(values) < MOST_NAMES and _is_a_name(name)):
                values[name] = number
    metrics = Metrics(values=tuple(values.items()), step=progress["step"], total=progress["total"])
    return metrics, pace


def _with_pace(metrics: Metrics, pace: Pace) -> Metrics:
    left_s = None
    if metrics.step is not None and metrics.total is not None:
        left_s = pace.time_for_s(metrics.total - metrics.step)
    return metrics._replace(
        left_s=left_s, steps_per_s=pace.steps_per_s(), first_step_s=pace.first_step_s()
    )


def _is_a_name(name: str) -> bool:
    return 0 < len(name) <= LONGEST_NAME_CHARS and name.isprintable()


def _numbers_in(line: bytes) -> dict[str, float]:
    line = line.removeprefix(codecs.BOM_UTF8).strip()
    if len(line) > LONGEST_LINE_BYTES or not line.startswith(b"{"):
        return {}
    try:
        fields = json.loads(line.decode(errors="replace"), parse_int=float)
    except (ValueError, RecursionError):
        return {}
    return {name: value for name, value in fields.items() if isinstance(value, float)}
