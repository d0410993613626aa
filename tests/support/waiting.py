"""Waiting on conditions."""

import asyncio
import time

from gpubus.services.host.keeper import processes

PATIENCE_S = 60


def until(condition, patience_s=PATIENCE_S):
    """Returns the condition's first true value."""
    deadline_s = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.01)
    return value


async def eventually(condition):
    return await asyncio.to_thread(until, condition)


def alive(pid):
    process = processes.find(pid)
    return process is not None and process.alive
