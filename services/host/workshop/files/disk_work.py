"""Long reads and copies of jobs' files, which run in threads and can be abandoned.

They have threads of their own, so that a large copy cannot hold up the start or the end of a job.
No link in a job's folder is followed, even if a running job swaps a folder for one.
"""

import asyncio
import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from gpubus.home import folders
from gpubus.messages.files import Entry
from gpubus.model.errors import GpubusError
from gpubus.model.text import path_text, printable
from gpubus.services.host.workshop.start_faults import is_disk_full

T = TypeVar("T")
COPY_STEP_BYTES = 16 * 2**20
THREADS = ThreadPoolExecutor(max_workers=32, thread_name_prefix="files")


class Abandoned(Exception):
    """Nobody waits for the work any more."""


class Changed(GpubusError):
    """A file is no longer as it was listed."""

    def __init__(self, path: bytes) -> None:
        super().__init__(f"{shown(path)} changed while it was being copied")


def shown(path: bytes) -> str:
    """Return a job's path as it may appear in a message."""
    return printable(path_text(path))[-200:]


def in_words(error: GpubusError | OSError, host: str) -> str:
    """Return, on one line, why some work on files failed."""
    if isinstance(error, GpubusError):
        return str(error).replace("\n", " ").removesuffix(".")
    if is_disk_full(error):
        return f"the disk of {host} is full; `gpubus prune` frees what ended jobs have left"
    reason = error.strerror or str(error)
    return f"{shown(os.fsencode(error.filename))}: {reason}" if error.filename else reason


async def in_thread(work: Callable[[threading.Event], T]) -> T:
    """Return `work(abandoned)`. A cancel cannot stop a thread, so it sets that event instead."""
    abandoned = threading.Event()
    try:
        return await asyncio.get_running_loop().run_in_executor(THREADS, work, abandoned)
    except RecursionError:
        raise GpubusError("its folders are nested too deeply") from None
    finally:
        abandoned.set()


@contextmanager
def opened(top: bytes, entry: Entry, *, may_grow: bool = False) -> Iterator[int]:
    """Open a listed file. Raise Changed if it differs from its entry, before or after the block."""
    outer, top_name = os.path.split(top)
    try:
        with folders.parent_of(outer, top_name + b"/" + entry.path) as (folder, name):
            fd = folders.open_file(name, folder)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            raise Changed(entry.path) from None
        raise OSError(error.errno, error.strerror, entry.path) from None
    try:
        _check(fd, entry, may_grow)
        yield fd
        _check(fd, entry, may_grow)
    finally:
        os.close(fd)


def _check(fd: int, entry: Entry, may_grow: bool) -> None:
    status = os.fstat(fd)
    now = folders.entry_of(entry.path, status) if stat.S_ISREG(status.st_mode) else None
    if now is None or now.size < entry.size:
        raise Changed(entry.path)
    if not may_grow and (now.size, now.mtime_ns) != (entry.size, entry.mtime_ns):
        raise Changed(entry.path)


def copy_into(
    target: int, top: bytes, entry: Entry, abandoned: threading.Event, *, may_grow: bool = False
) -> None:
    """Copy a listed file into an empty one. Where the file system can, the two share blocks.

    With `may_grow`, whatever has been added to the file since it was listed is left out.
    """
    with opened(top, entry, may_grow=may_grow) as source:
        offset = 0
        while offset < entry.size:
            if abandoned.is_set():
                raise Abandoned
            count = min(entry.size - offset, COPY_STEP_BYTES)
            try:
                copied = os.copy_file_range(source, target, count, offset)
            except (OSError, AttributeError):  # Not every kernel, file system and Python has it.
                copied = os.sendfile(target, source, offset, count)
            if not copied:
                raise Changed(entry.path)
            offset += copied
