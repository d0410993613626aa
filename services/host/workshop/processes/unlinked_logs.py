"""Rescues the logs of an adopted job whose folder was deleted or replaced while it ran.

The keeper goes on writing to the files that it has open, which no longer have their names. They can
still be read through /proc, and so they are copied to where they belong as they grow.
"""

import os
import re
import shutil
from contextlib import ExitStack, suppress
from typing import BinaryIO


class UnlinkedLogs:
    """The log files that the keeper has open, and that are no longer in the lease's folder."""

    def __init__(self, keeper_pid: int, folder: str) -> None:
        self._files = ExitStack()
        self._copies: list[tuple[BinaryIO, BinaryIO]] = []  # Each is a source and its target.
        lease_name = re.escape(os.path.basename(folder))
        pattern = re.compile(rf".*/{lease_name}/((?:stdout|stderr|order)\.\d+)(?: \(deleted\))?")
        with suppress(OSError):
            for entry in list(os.scandir(f"/proc/{keeper_pid}/fd")):
                with suppress(OSError):
                    if found := pattern.fullmatch(os.readlink(entry.path)):
                        self._follow(entry.path, os.path.join(folder, found[1]))

    def copy_what_is_new(self) -> None:
        for source, target in self._copies:
            with suppress(OSError):
                source.seek(target.tell())
                shutil.copyfileobj(source, target)

    def close(self) -> None:
        self._files.close()

    def _follow(self, open_file: str, path: str) -> None:
        if os.path.exists(path) and os.path.samefile(open_file, path):
            return
        source = self._files.enter_context(open(open_file, "rb", buffering=0))  # noqa: SIM115
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        target = self._files.enter_context(open(fd, "ab", buffering=0))  # noqa: SIM115
        self._copies.append((source, target))
