"""Lets a signal end a command that runs under asyncio, and leaves it time to tidy up."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any


class Leave:
    """Call it with a signal's number to end the work as if that signal had come."""

    def __init__(self, work: Callable[["Leave"], Coroutine[Any, Any, int]]) -> None:
        self.signal: int | None = None  # The first that has come.
        self.task = asyncio.create_task(work(self))

    def __call__(self, number: int) -> None:
        if self.signal is None:  # A hang-up comes twice: from the terminal, and from its shell.
            self.signal = number
            self.task.cancel()


async def until_signalled(work: Callable[[Leave], Coroutine[Any, Any, int]]) -> int:
    """Return the work's exit code, or cancel the work at a signal and return that signal's code."""
    leave = Leave(work)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, leave, number)
    await asyncio.wait([leave.task])
    if leave.signal and leave.task.cancelled():
        return 128 + leave.signal
    return leave.task.result()
