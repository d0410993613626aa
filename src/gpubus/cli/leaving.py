"""Lets a signal end a command that runs under asyncio, and leaves it time to tidy up."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

Leave = Callable[[int], None]  # Ends the work as if the signal with this number had come.


async def until_signalled(work: Callable[[Leave], Coroutine[Any, Any, int]]) -> int:
    """Return the work's exit code, or cancel the work at a signal and return that signal's code."""
    signals: list[int] = []

    def leave(number: int) -> None:
        if not signals:  # A hang-up comes twice: from the terminal, and from its shell.
            task.cancel()
        signals.append(number)

    task = asyncio.create_task(work(leave))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, leave, number)
    await asyncio.wait([task])
    return 128 + signals[0] if task.cancelled() else task.result()
