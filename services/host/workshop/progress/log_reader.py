"""Reads what is new in a running job's two logs, and hands the lines with counters to LogProgress.

A job may print without end, so each look reads a bounded amount of the newest output and skips the
rest. What has been read is saved in the lease's folder, so that the next workshop goes on from it.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpubus.home import folders
from gpubus.messages.records import Malformed, Natural, Record, pack, unpack
from gpubus.model.log_numbers import may_have_a_place
from gpubus.services.host.keeper.folder import uptime_s
from gpubus.services.host.keeper.logfiles import segments
from gpubus.services.host.workshop.progress.log_progress import LogProgress, Saved
from gpubus.services.host.workshop.progress.pace import Estimates
from gpubus.services.host.workshop.progress.write_clock import WriteClock

POSITION_FILE = "progress.position"
# These three limits are for one look at one stream.
MOST_BYTES_READ = 2**20  # Most of them are only searched for the heading of an epoch.
MOST_BYTES_PARSED = 2**15
MOST_LINES_PARSED = 200
LONGEST_LINE_BYTES = 2**12
SAVE_EVERY_S = 2.0
FORMAT = 1

_LINE_END = re.compile(rb"[\r\n]")
# A bar has no line end until it is next drawn. tqdm ends it with `]`, and then moves the cursor up
# if the bar is nested.
_WHOLE_BAR = re.compile(rb"\] *(?P<up>(?:\x1b\[A)*)\Z")


class _Position(Record, frozen=True, kw_only=True):
    format: Natural = FORMAT
    stdout_offset: Natural = 0
    stderr_offset: Natural = 0
    progress: Saved = Saved()


class _News(NamedTuple):
    """What one look has found in one stream."""

    data: bytes
    end: int  # The offset after `data`.
    is_after_gap: bool
    age_s: float | None  # The job's age when it wrote the last of `data`.


class LogReader:
    """Reads one lease's logs. `read` blocks on the disk. `clocks` has a clock for each stream."""

    def __init__(self, lease_folder: str, clocks: Mapping[str, WriteClock]) -> None:
        self._folder = lease_folder
        self._clocks = clocks
        self._position_path = os.fsencode(f"{lease_folder}/{POSITION_FILE}")
        position = self._load()
        self._offsets = {"stdout": position.stdout_offset, "stderr": position.stderr_offset}
        self._progress = LogProgress(position.progress)
        self._saved = position.progress
        self._save_at_s = 0.0

    def has_counters(self) -> bool:
        return bool(self._progress.saved().counters)

    def read(self, *, has_ended: bool = False) -> Estimates | None:
        """Take in what is new, and return what the log says of the job's progress."""
        # An epoch's heading goes to stdout before its bar goes to stderr. In this order, the bar
        # is never taken in without the heading.
        stderr = self._news_in("stderr")
        stdout = self._news_in("stdout")
        for stream, news in (("stdout", stdout), ("stderr", stderr)):
            if news:
                self._take_in(stream, news, has_ended)
        if has_ended or uptime_s() >= self._save_at_s:
            self._save()
        return self._progress.estimates()

    def _news_in(self, stream: str) -> _News | None:
        """Read the newest bytes of a stream that follow each other without a cut."""
        offset = self._offsets[stream]
        try:
            unread = [each for each in segments(self._folder, stream) if each.end > offset]
            if not unread:
                return None
            end = start = unread[-1].end
            earliest = max(offset, end - MOST_BYTES_READ)
            parts: list[bytes] = []
            dates: list[float] = []
            for segment in reversed(unread):
                if segment.end != start or start <= earliest:
                    break
                start = max(segment.start, earliest)
                with folders.reader_of(os.fsencode(segment.path)) as file:
                    dates.append(os.fstat(file.fileno()).st_mtime)
                    parts.append(
                        os.pread(file.fileno(), segment.end - start, start - segment.start)
                    )
        except OSError:  # The keeper has just deleted a segment, or the job has tampered with one.
            return None
        if not dates:
            return None
        age_s = self._clocks[stream].on_write(dates[0])
        return _News(b"".join(reversed(parts)), end, is_after_gap=start > offset, age_s=age_s)

    def _take_in(self, stream: str, news: _News, has_ended: bool) -> None:
        newest = news.data[-MOST_BYTES_PARSED:]
        *lines, unfinished = _LINE_END.split(newest)
        is_cut = news.is_after_gap or len(newest) < len(news.data)
        if has_ended or _is_whole_bar(unfinished, newest):
            lines.append(unfinished)  # Reading it again, once it has its end, does no harm.
        if is_cut:
            del lines[:1]
        if len(unfinished) > LONGEST_LINE_BYTES:
            unfinished = b""
        self._offsets[stream] = news.end - len(unfinished)
        wanted = [each for each in lines if len(each) <= LONGEST_LINE_BYTES]
        wanted = list(filter(may_have_a_place, wanted))
        if is_cut or len(wanted) > MOST_LINES_PARSED:
            wanted = wanted[-MOST_LINES_PARSED:]
            skipped = news.data[: news.data.rfind(wanted[0])] if wanted else news.data
            self._on_lines(stream, _last_heading(skipped), age_s=None)
            self._progress.on_gap(stream)
        self._on_lines(stream, wanted, news.age_s)

    def _on_lines(self, stream: str, lines: list[bytes], age_s: float | None) -> None:
        self._progress.on_lines(stream, (line.decode(errors="replace") for line in lines), age_s)

    def _load(self) -> _Position:
        with (
            contextlib.suppress(OSError, Malformed),
            folders.reader_of(self._position_path) as file,
        ):
            position = unpack(_Position, file.read(2**20) or b"")
            if position.format == FORMAT and position.progress.is_sound():
                return position
        return _Position()

    def _save(self) -> None:
        progress = self._progress.saved()
        if progress == self._saved:
            return
        self._saved = progress
        self._save_at_s = uptime_s() + SAVE_EVERY_S
        position = _Position(
            stdout_offset=self._offsets["stdout"],
            stderr_offset=self._offsets["stderr"],
            progress=progress,
        )
        with contextlib.suppress(OSError):
            folders.replace_file(self._position_path, pack(position))


def _is_whole_bar(unfinished: bytes, data: bytes) -> bool:
    """Return whether a line with no end is a bar, and it is known whether that bar is nested."""
    found = _WHOLE_BAR.search(unfinished[-100:])
    return bool(found and (found["up"] or not data.endswith(b"\n\r" + unfinished)))


def _last_heading(skipped: bytes) -> list[bytes]:
    """Return the last line that starts with the word "epoch", if there is one."""
    lines = b"\n" + skipped
    start = max(lines.rfind(b"\nEpoch"), lines.rfind(b"\nepoch")) + 1
    if not start:
        return []
    return _LINE_END.split(lines[start : start + LONGEST_LINE_BYTES], maxsplit=1)[:1]
