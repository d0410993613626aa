"""Linux's process table, read from /proc."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_GET_DUMPABLE = 3
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_SIGTERM_BIT = 1 << (signal.SIGTERM - 1)


class Process(NamedTuple):
    pid: int
    name: str
    parent: int
    session: int
    born: int  # In ticks since boot. With the pid it names one process for good.
    alive: bool
    group: int
    survives_sigterm: bool  # It catches the signal, or ignores it.
    cpu_ticks: int  # Its own CPU time, and that of the children that it has waited for.


def adopt_orphans() -> None:
    """From now on a descendant whose parent dies becomes our child, not init's."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a child subreaper")


def end_with_parent() -> None:
    """Have the kernel send us SIGTERM when our parent dies, however it dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)


def set_name(name: bytes) -> None:
    """Give this process the name that `top` shows, and that `pkill` goes by."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name, 0, 0, 0)


def hide_memory() -> None:
    """From now on no other process of this account can trace this one, or read its memory."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


@contextlib.contextmanager
def owning_proc_files() -> Iterator[None]:
    """Let this process open its own files in /proc for writing, for the length of the block.

    Those files stay root's in a process that has given up root, such as a root host's runner and
    the keepers that it forks.
    """
    prctl = ctypes.CDLL(None).prctl
    was_owner = prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1
    prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_DUMPABLE, int(was_owner), 0, 0, 0)


def find(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()
    if not fields:
        return None
    # A process whose first thread has exited shows as a zombie while the others run on.
    alive = fields[0] not in (b"Z", b"X") or int(fields[17]) > 1
    name = head.partition(b"(")[2].decode(errors="replace")
    ignored_signals, caught_signals = int(fields[30]), int(fields[31])
    return Process(
        pid=pid,
        name=name,
        parent=int(fields[1]),
        session=int(fields[3]),
        born=int(fields[19]),
        alive=alive,
        group=int(fields[2]),
        survives_sigterm=bool((ignored_signals | caught_signals) & _SIGTERM_BIT),
        cpu_ticks=sum(map(int, fields[11:15])),
    )


def real_uid(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            return next((int(line.split()[1]) for line in file if line.startswith(b"Uid:")), None)
    except OSError:
        return None


def is_alive(pid: int, born: int) -> bool:
    process = find(pid)
    return process is not None and process.alive and process.born == born


def table() -> list[Process]:
    found = (find(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in found if process]


def descendants(pids: Iterable[int], processes: list[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process)
    found = [child for pid in pids for child in children.pop(pid, [])]
    for process in found:
        found += children.pop(process.pid, [])
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
