"""Lets the workshop read a job's files with no more rights than the job has.

Before a job starts, the workshop reads files that the job's owner chose, such as a requirements
file and all that it includes. Any of them may be a link to a file that the job must not reach.
Landlock can confine a single thread, so a thread that is used for nothing else does the reading.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gpubus.model.errors import GpubusError
from gpubus.services.host.keeper import denials, landlock

T = TypeVar("T")


async def read_with(rules: landlock.Rules | None, read: Callable[[], T]) -> T:
    """Call `read` in a thread, which has the rights of a job with these rules."""
    if rules is None:
        return await asyncio.to_thread(read)
    _, result = start_reading(rules, read)
    try:
        return await asyncio.wrap_future(result)
    except GpubusError as error:
        if isinstance(error.__context__, PermissionError):
            raise GpubusError(f"{str(error).removesuffix('.')} ({denials.HINT})") from None
        raise


def start_reading(
    rules: landlock.Rules | None, read: Callable[[], T]
) -> tuple[threading.Thread, Future[T]]:
    """Call `read` in a new thread. A hung file server or a pipe may keep that thread for good."""
    result = Future[T]()
    result.set_running_or_notify_cancel()  # From now on, whoever waits cannot cancel it.

    def run() -> None:
        try:
            if rules is not None:
                # A thread could read its own process's secrets in /proc, and devices never end.
                landlock.confine_thread(rules._replace(paths=rules.paths | {"use": []}))
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread, result
