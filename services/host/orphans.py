"""Kills what is left of a job whose keeper died."""

import asyncio
import os
import signal

from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.order import TOKEN_VARIABLE
from gpubus.services.host.keeper.processes import Process
from gpubus.services.host.pool import Pool


async def kill_orphans(pool: Pool, keeper_pid: int, token: str) -> None:
    """Returns once none is alive. The keeper must be dead already."""
    mark = f"{TOKEN_VARIABLE}={token}".encode()
    doomed: set[tuple[int, int]] = set()
    while True:
        table, marked = await asyncio.to_thread(_scan, mark)
        own = pool.own_pids()
        # A pid is not reused while its session has members, so a live one is a stranger's.
        session_is_ours = not any(each.pid == keeper_pid and each.alive for each in table)
        found = [
            each
            for each in table
            if each.pid in marked
            or (each.pid, each.born) in doomed  # A dying process has no environment to read.
            or (each.session == keeper_pid and session_is_ours)
            or (each.parent == os.getpid() and each.pid not in own)
        ]
        found += processes.descendants([each.pid for each in found], table)
        doomed = {(each.pid, each.born) for each in found if each.alive}
        if not doomed:
            pool.reap()
            return
        processes.send([pid for pid, _ in doomed], signal.SIGKILL)
        await asyncio.sleep(0.01)


def _scan(mark: bytes) -> tuple[list[Process], set[int]]:
    table = processes.table()
    return table, {each.pid for each in table if mark in _environment(each.pid)}


def _environment(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return file.read().split(b"\0")
    except OSError:
        return []
