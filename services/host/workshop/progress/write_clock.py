"""Says how old a job was when it last wrote to a file, whatever happens to the wall clock."""

import time

from gpubus.services.host.keeper.folder import uptime_s

SLACK_S = 0.02  # The kernel dates files by a clock that lags by up to a tick.
LONGEST_GUESS_S = 2.0


class WriteClock:
    """Dates the writes to one file.

    A file's own date is exact, but it is by the wall clock, which may be set, or by a file server's
    clock. So that date is believed only if it falls between the previous look and this one.
    """

    def __init__(self) -> None:
        self._started_s: float | None = None  # By the uptime. It is unknown after a reboot.
        self._looked_s = 0.0

    def on_started(self, age_s: float) -> None:
        self._started_s = self._looked_s = uptime_s() - age_s

    def on_no_news(self) -> None:
        self._looked_s = uptime_s()

    def on_write(self, modified_at: float) -> float | None:
        """Return the job's age at a write that has just been found, or None if that is unknown."""
        earliest_s = self._looked_s
        now_s = self._looked_s = uptime_s()
        if self._started_s is None:
            return None
        written_s = now_s - (time.time() - modified_at)
        if not earliest_s - SLACK_S <= written_s <= now_s + SLACK_S:
            if now_s - earliest_s > LONGEST_GUESS_S:
                return None
            written_s = now_s
        return max(written_s - self._started_s, 0.0)
