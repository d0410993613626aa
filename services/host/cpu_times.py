"""Reads how much CPU time each job has used. An idle limit needs it if a GPU has no meter."""

import os
from collections.abc import Mapping

from gpubus.services.host.keeper import processes

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


def cpu_times_s(keepers: Mapping[int, int]) -> dict[int, float]:
    """Return the seconds by lease number, given each lease's keeper. It reads /proc, so it blocks.

    A job whose processes this account cannot see is left out.
    """
    table = processes.table()
    by_pid = {process.pid: process for process in table}
    times_s = {}
    for number, pid in keepers.items():
        if keeper := by_pid.get(pid):
            family = [keeper, *processes.descendants([pid], table)]
            times_s[number] = sum(process.cpu_ticks for process in family) / _TICKS_PER_S
    return times_s
