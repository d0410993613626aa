"""Finds out from /proc whether a job's processes hold a socket."""

import asyncio
import contextlib
import os
from collections.abc import Collection
from typing import NamedTuple

from gpubus.services.host.keeper import processes

MOST_REMEMBERED = 1000


class _Descriptor(NamedTuple):
    pid: int
    fd: str


class SocketHolders:
    """Remembers where each socket was found, so that a job's processes are searched only once."""

    def __init__(self) -> None:
        self._found: dict[int, _Descriptor] = {}  # By the socket's inode.

    async def are_held_under(self, keeper: int, inodes: Collection[int]) -> bool:
        """Return whether each of these sockets is open in some descendant of the keeper."""
        missing = {inode for inode in inodes if not self._is_still_there(keeper, inode)}
        for _ in range(2):  # A search misses a socket that a process hands to its child meanwhile.
            if not missing:
                break
            found = await asyncio.to_thread(_search, keeper, missing)
            if len(self._found) > MOST_REMEMBERED:
                self._found.clear()
            self._found |= found
            missing -= found.keys()
        return not missing

    def _is_still_there(self, keeper: int, inode: int) -> bool:
        descriptor = self._found.get(inode)
        if descriptor is None or _inode_of(descriptor) != inode:
            return False
        process = processes.find(descriptor.pid)
        while process and process.parent != keeper:
            process = processes.find(process.parent)
        return process is not None


def _search(keeper: int, inodes: Collection[int]) -> dict[int, _Descriptor]:
    """Return where the keeper's descendants hold those of the sockets that they do."""
    found = {}
    for process in processes.descendants([keeper], processes.table()):
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{process.pid}/fd"):
                descriptor = _Descriptor(process.pid, fd)
                if (inode := _inode_of(descriptor)) and inode in inodes:
                    found[inode] = descriptor
        if len(found) == len(inodes):
            break
    return found


def _inode_of(descriptor: _Descriptor) -> int | None:
    """Return the inode of the socket that the descriptor is, if it is one."""
    try:
        link = os.readlink(f"/proc/{descriptor.pid}/fd/{descriptor.fd}")
    except OSError:
        return None
    kind, _, inode = link.partition(":[")
    return int(inode.removesuffix("]")) if kind == "socket" else None
