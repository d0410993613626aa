"""Finds each keeper's descendants cheaply enough to do so several times a second."""

import os
from collections.abc import Iterable

from gpubus.services.host.keeper import processes


class ProcessTree:
    """Every process's parent. A process is read only when it is new, or has lost its parent."""

    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}  # A pid that is given out again has a new inode in /proc.
        self._parents: dict[int, int] = {}

    def descendants(self, roots: Iterable[int]) -> dict[int, list[int]]:
        """Return the present descendants of each of these pids."""
        self._refresh()
        children: dict[int, list[int]] = {}
        for pid, parent in self._parents.items():
            children.setdefault(parent, []).append(pid)
        found = {root: children.pop(root, []) for root in roots}
        for family in found.values():
            for pid in family:
                family.extend(children.pop(pid, ()))  # The loop goes on to these.
        return found

    def _refresh(self) -> None:
        with os.scandir("/proc") as entries:
            inodes = {int(each.name): each.inode() for each in entries if each.name.isdigit()}
        gone = {pid for pid, inode in self._inodes.items() if inodes.get(pid) != inode}
        self._inodes = inodes
        self._parents = {
            pid: parent
            for pid, parent in self._parents.items()
            if pid not in gone and parent not in gone
        }
        for pid in inodes.keys() - self._parents.keys():
            if process := processes.find(pid):
                self._parents[pid] = process.parent
