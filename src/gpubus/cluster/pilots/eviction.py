"""Puts right the outcomes of jobs that Slurm's SIGTERM reached before it reached their keepers.

Such a keeper saw its job die and knew no reason, so it wrote down the job's own failure, after
which not even a job with failover runs again.
"""

import json
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpubus.home import folders

EVICTED = "Slurm ended its host's allocation"


def blame_slurm(workshops: Iterable[Path]) -> None:
    """No daemon or keeper may be running. An outcome that was reported is never read again."""
    for workshop in workshops:
        for path in workshop.glob("jobs/*/*/outcome"):
            with suppress(OSError, ValueError):
                _amend(workshop, path)


def _amend(workshop: Path, path: Path) -> None:
    """In place and past no link, since the file may be another account's."""
    with folders.parent_of(bytes(workshop), bytes(path.relative_to(workshop))) as (folder, name):
        fd = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    with open(fd, "r+b") as file:
        outcome = json.load(file)
        if (outcome.get("cause"), outcome.get("exit_code")) == ("exited", 128 + signal.SIGTERM):
            cause = "fenced" if path.with_name("term").exists() else "fault"
            file.seek(0)
            file.write(json.dumps({**outcome, "cause": cause, "detail": EVICTED}).encode())
            file.truncate()
