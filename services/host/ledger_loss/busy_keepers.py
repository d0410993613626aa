"""Finds the keepers that are running jobs, from the process table alone.

The keepers' registry and the leases' folders are in the home, and may be as old as the ledger. But
a keeper's command line names its workshop's folder, and its job is a child in the keeper's session
with a process group of its own. Every account can see that much.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.protocol import TOKEN_VARIABLE


class BusyKeeper(NamedTuple):
    pid: int
    born: int  # In ticks since boot.
    folder: Path  # Its workshop's, with links resolved.
    job_born: int
    tokens: frozenset[str]  # Those that its job's processes bear, if this account may read them.


def busy_keepers(is_ours: Callable[[Path], bool]) -> list[BusyKeeper]:
    """Return the busy keepers of the workshops whose folders `is_ours` accepts."""
    table = processes.table()
    found = {}
    within_jobs = set()  # A warm job's own children have the command line of its keeper.
    for job in table:
        if not job.alive or job.session != job.parent or job.group == job.parent:
            continue
        keeper = processes.find(job.parent)
        folder = _workshop_of(job.parent)
        if keeper and folder and keeper.pid not in found and is_ours(folder):
            pids = [each.pid for each in processes.descendants([keeper.pid], table)]
            within_jobs.update(pids)
            tokens = frozenset(filter(None, map(_token_of, pids)))
            found[keeper.pid] = BusyKeeper(keeper.pid, keeper.born, folder, job.born, tokens)
    return [keeper for keeper in found.values() if keeper.pid not in within_jobs]


def _workshop_of(pid: int) -> Path | None:
    """Return the folder of the process's workshop, or None if the process is no keeper."""
    match [os.fsdecode(word) for word in _words(pid, "cmdline")]:
        case [*_, script, "keeper" | "template", folder] if script.endswith("/boot.py"):
            pass
        case [*_, "gpubus.services.host.accounts.spawned", _, folder, _]:
            pass  # The keepers of a root host's runner are forks of it.
        case _:
            return None
    return Path(os.path.realpath(folder)) if _sees_our_folder(pid, folder) else None


def _sees_our_folder(pid: int, folder: str) -> bool:
    """Return whether the path is the same folder for the process. In a container it may not be."""
    try:
        theirs = os.stat(f"/proc/{pid}/root{folder}")
    except PermissionError:
        return True
    except OSError:
        return not os.path.exists(folder)
    return os.path.exists(folder) and os.path.samestat(theirs, os.stat(folder))


def _token_of(pid: int) -> str | None:
    prefix = f"{TOKEN_VARIABLE}=".encode()
    entries = (entry for entry in _words(pid, "environ") if entry.startswith(prefix))
    return next((os.fsdecode(entry.removeprefix(prefix)) for entry in entries), None)


def _words(pid: int, name: str) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().removesuffix(b"\0").split(b"\0")
    except OSError:
        return []
