"""Keeps a `ClockHistory` up to date and on disk. Each part that deletes by age has its own."""

from contextlib import suppress
from pathlib import Path

from gpubus.home import machine
from gpubus.home.files import read_record, write_record
from gpubus.messages.records import Finite, Record
from gpubus.model.ages import ClockHistory
from gpubus.model.errors import GpubusError

READ_EVERY_S = 1.0
SAVE_EVERY_S = 600.0


class _Saved(Record, frozen=True, kw_only=True):
    spans: tuple[tuple[Finite, Finite], ...] = ()
    # These two are as of the last reading, and tell how long ago that was within one boot.
    boot: str = ""
    uptime_s: Finite | None = None


class ClockLog(ClockHistory):
    """The history of the clock by which its owner dates things.

    The owner calls `observe` whenever it may date something. A file that is lost or cannot be
    written only makes the history shorter, so that things are kept for longer.
    """

    def __init__(self, path: Path) -> None:
        saved = _Saved()
        with suppress(GpubusError):
            saved = read_record(path, _Saved)
        super().__init__(saved.spans)
        self._path = path
        self._boot = machine.boot_id()
        self._uptime_s = saved.uptime_s if saved.boot == self._boot else None
        self._saved_at_s: float | None = None

    def observe(self, now_s: float) -> None:
        """Add a reading, unless the last one is recent. This is cheap enough for every step."""
        if self._saved_at_s is None or abs(now_s - self.spans[-1][1]) >= READ_EVERY_S:
            self._add_and_save(now_s)

    def expiry_cutoff(self, keep_s: float, now_s: float) -> float:
        self._add_and_save(now_s)
        return super().expiry_cutoff(keep_s, now_s)

    def prune_cutoff(self, older_than_s: float, now_s: float) -> float:
        self._add_and_save(now_s)
        return super().prune_cutoff(older_than_s, now_s)

    def _add_and_save(self, now_s: float) -> None:
        before_s, uptime_s = self._uptime_s, machine.seconds_since_boot()
        self._uptime_s = uptime_s
        elapsed_s = None
        if before_s is not None and uptime_s is not None and before_s <= uptime_s:
            elapsed_s = uptime_s - before_s
        is_new_span = self.add(now_s, elapsed_s)
        if is_new_span or self._saved_at_s is None or now_s >= self._saved_at_s + SAVE_EVERY_S:
            self._saved_at_s = now_s
            saved = _Saved(spans=tuple(self.spans), boot=self._boot, uptime_s=uptime_s)
            with suppress(OSError):
                write_record(self._path, saved)
