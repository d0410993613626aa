"""A keeper's dealings with the kernel's out-of-memory (OOM) killer.

A job can take all the memory before anyone has measured it. So it is born with its OOM score and
its cgroup's ceiling, and the keeper afterwards works out whether the kernel killed it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Literal

from . import cgroups, processes
from .protocol import LaunchSpec

COUNT_EVERY_S = 5.0
FRESH_S = 1.0
MOST_LEFT_BEHIND_BYTES = 4 * 2**20
_HIGHEST_ADJUSTMENT = 1000


def own_adjustment() -> int:
    """Return this process's `oom_score_adj`."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/oom_score_adj") as file:
        return int(file.read())
    return 0


def set_score(pid: int, score: int, own: int) -> None:
    """Put a process `score` thousandths of the memory ahead of us in the kernel's choice.

    `own` is our own adjustment.
    """
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", 0) as file:
        file.write(b"%d" % _adjustment_for(score, own))


def _adjustment_for(score: int, own: int) -> int:
    return min(max(own, 0) + score, _HIGHEST_ADJUSTMENT)


def _open_own_adjustment() -> int | None:
    try:
        with processes.owning_proc_files():
            return os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    except OSError:
        return None


class OomGuard:
    """Serves one keeper, for all its jobs."""

    def __init__(self) -> None:
        self._own_adjustment = own_adjustment()
        self._adjustment_fd = _open_own_adjustment()
        self._tree = cgroups.delegated_tree()
        self._cgroup: str | None = None
        self._cgroups_made = 0
        self._enter_new_cgroup()
        self._kills = 0  # How many processes the kernel had killed, as of `_counted_s`.
        self._earlier_kills = 0  # The same, as of the count before.
        self._count_kills()

    def before_launch(self, spec: LaunchSpec) -> None:
        """Take on the job's score, so that even a process that it forks at once inherits it."""
        if self._cgroup:
            if self._has_leftovers():
                self._enter_new_cgroup()
            cgroups.set_ceiling(self._cgroup, spec.memory_ceiling_bytes)
        if time.monotonic() - self._counted_s > FRESH_S:
            self._count_kills()
        self._earlier_kills = self._kills
        if spec.oom_score:
            self._adjust(_adjustment_for(spec.oom_score, self._own_adjustment))

    def after_launch(self) -> None:
        self._adjust(self._own_adjustment)

    def keep_counting(self) -> None:
        """Call this every `COUNT_EVERY_S`, so that no old kill is taken to have ended the job."""
        if time.monotonic() - self._counted_s >= COUNT_EVERY_S:
            self._count_kills()

    def kill_behind(self, exit_code: int) -> Literal["own", "nearby"] | None:
        """Return whose process the kernel has just killed for memory, now that the job has failed.

        With no cgroup, only the whole machine's count is known. The process was then the job's own
        if the job ended on SIGKILL, and otherwise may have been anybody's.
        """
        before = self._earlier_kills
        self._count_kills()
        if self._kills <= before:
            return None
        return "own" if self._cgroup or exit_code == 128 + signal.SIGKILL else "nearby"

    def _adjust(self, adjustment: int) -> None:
        if self._adjustment_fd is not None:
            with contextlib.suppress(OSError):
                os.write(self._adjustment_fd, b"%d" % adjustment)

    def _count_kills(self) -> None:
        path = f"{self._cgroup}/memory.events" if self._cgroup else "/proc/vmstat"
        self._earlier_kills = self._kills
        self._kills = cgroups.read_counters(path).get("oom_kill", 0)
        self._counted_s = time.monotonic()

    def _has_leftovers(self) -> bool:
        """Return whether files that earlier jobs left in memory would count against the next."""
        counters = cgroups.read_counters(f"{self._cgroup}/memory.stat")
        return counters.get("shmem", 0) > MOST_LEFT_BEHIND_BYTES

    def _enter_new_cgroup(self) -> None:
        self._cgroups_made += 1
        if self._tree and (folder := cgroups.enter_new(self._tree, self._cgroups_made)):
            self._cgroup = folder
            self._kills = 0
