"""Kills what is left of a job whose keeper died.

A process belongs to the job if it has the lease's token in its environment, is in the keeper's
session, has become a child of this process, or descends from any of those.
"""

import asyncio
import os
import signal

from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.processes import Process
from gpubus.services.host.keeper.protocol import TOKEN_VARIABLE

NO_REUSE_WITHIN_S = 2.0  # The kernel is taken not to give a pid out again as soon as this.


async def kill_orphans(
    children: ChildProcesses, keeper_pid: int | None, seen_s: float, token: str
) -> None:
    """Return once no process of the job is alive.

    Its keeper, if that is known, was last seen at uptime `seen_s`.
    """
    mark = f"{TOKEN_VARIABLE}={token}".encode()
    doomed: set[tuple[int, int]] = set()  # Each is a pid with its time of birth.
    session_is_ours = False
    while True:
        table, marked = await asyncio.to_thread(_scan, mark)
        keeper_pids = children.keeper_pids()
        # Once a session is empty, its id can go to a stranger. A member that is old or has the
        # token shows that this has not happened.
        latest_birth_ticks = (seen_s + NO_REUSE_WITHIN_S) * os.sysconf("SC_CLK_TCK")
        members = [each for each in table if each.session == keeper_pid]
        session_is_ours |= any(
            each.born <= latest_birth_ticks or each.pid in marked for each in members
        )
        found = [
            each
            for each in table
            if each.pid in marked
            or (each.pid, each.born) in doomed  # A dying process has no environment to read.
            or (each.session == keeper_pid and session_is_ours)
            or children.is_orphan(each, keeper_pids)
        ]
        found += processes.descendants([each.pid for each in found], table)
        doomed = {(each.pid, each.born) for each in found if each.alive}
        if not doomed:
            children.reap()
            return
        processes.send([pid for pid, _ in doomed], signal.SIGKILL)
        await asyncio.sleep(0.01)


def _scan(mark: bytes) -> tuple[list[Process], set[int]]:
    """Return all processes, and the pids of those that have `mark` in their environment."""
    table = processes.table()
    return table, {each.pid for each in table if mark in _environment(each.pid)}


def _environment(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return file.read().split(b"\0")
    except OSError:
        return []
