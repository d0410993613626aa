"""Which keepers a host has: each keeps a file, named for its process, that holds its job's id."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from . import processes


class Registration:
    def __init__(self, host_folder: str) -> None:
        me = processes.find(os.getpid())
        assert me is not None
        self.born = me.born
        self._path = os.path.join(host_folder, "keepers", f"{me.pid}-{me.born}")
        self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)

    def show_job(self, job_id: int | None) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._fd, b"%-20d" % job_id if job_id else b" " * 20, 0)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def restore(host_folder: str, pid: int, born: int, job_id: int) -> None:
    """Register a busy keeper whose file was deleted. The keeper removes it as it would its own."""
    folder = os.path.join(host_folder, "keepers")
    os.makedirs(folder, 0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(f"{folder}/{pid}-{born}", "x") as file:
        file.write(str(job_id))


class LiveKeeper(NamedTuple):
    pid: int
    job_id: int | None


def live_keepers(host_folder: str) -> list[LiveKeeper]:
    """Return the keepers that are alive, and remove the files of those that were killed."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for entry in list(os.scandir(os.path.join(host_folder, "keepers"))):
            pid, _, born = entry.name.partition("-")
            with contextlib.suppress(FileNotFoundError, ValueError):
                if processes.is_alive(int(pid), int(born)):
                    with open(entry.path) as file:
                        job = file.read().strip()
                    found.append(LiveKeeper(int(pid), int(job) if job else None))
                else:
                    os.unlink(entry.path)
    return sorted(found, key=lambda keeper: keeper.pid)
