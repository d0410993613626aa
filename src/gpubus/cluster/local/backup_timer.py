"""Has the supervisor run `gpubus backup --automatic` now and then, as a process that soon ends."""

import math
import subprocess
from contextlib import suppress

from gpubus.home.paths import Home
from gpubus.home.presence import GPUBUS

FIRST_AFTER_S = 60.0  # Soon, so that a head has a backup even if it is restarted often.
EVERY_S = 3600.0


class BackupTimer:
    def __init__(self, home: Home, now_s: float, *, is_head: bool) -> None:
        self._home = home
        self._due_s = now_s + FIRST_AFTER_S if is_head else math.inf
        self._process: subprocess.Popen[bytes] | None = None

    def tend(self, now_s: float) -> float:
        """Start a backup if one is due. Return how long to wait before calling this again."""
        if self._process and self._process.poll() is not None:
            self._process = None
        if now_s >= self._due_s:
            self._due_s = now_s + EVERY_S
            if self._process is None:
                self._start()
        return min(self._due_s - now_s, EVERY_S)

    def stop(self) -> None:
        """End a backup that is under way. The next one clears up what it leaves."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        with suppress(OSError):  # The doctor reports a head whose backups have stopped.
            self._process = subprocess.Popen(
                [*GPUBUS, "backup", "--automatic"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # It leaves a record of what went wrong.
                env=self._home.environment(),
                cwd="/",
                process_group=0,
            )
