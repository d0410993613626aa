"""Measures how much memory one job holds.

What counts is the memory that the kernel cannot take back: anonymous pages and shared memory. Pages
of mapped files, such as libraries and data sets, do not count.

A job's processes may share pages, as a DataLoader's workers do, so their sizes cannot be added up.
A cgroup counts each page once. With no cgroup, the kernel can give each process's *proportional*
size, in which a shared page is divided among its users. For that it must walk all the process's
pages. So proportional sizes are read only as often as is cheap, and in between each process's
growth is added to its last one.
"""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from gpubus.services.host.keeper import cgroups

REST_PER_WORK = 50  # After a walk of a job's pages, the next waits this many times as long.
_STATUS = re.compile(rb"\n(PPid|VmSize|RssAnon|RssFile|RssShmem):\s+(\d+)")
_PROPORTIONAL = re.compile(rb"\n(Pss|Pss_Anon|Pss_Shmem):\s+(\d+)")


class _Sizes(NamedTuple):
    """One process's memory."""

    virtual_bytes: int
    anonymous_bytes: int
    shared_bytes: int
    file_bytes: int

    def held_bytes(self) -> int:
        return self.anonymous_bytes + self.shared_bytes


class JobMeter:
    """Measures the job that runs in the keeper's `cgroup`, or in none of its own."""

    def __init__(self, cgroup: str | None) -> None:
        self.cgroup = cgroup
        self.used_bytes = 0
        self.largest_process_bytes = 0
        self.most_file_bytes = 0  # The most of mapped files that any process has had in memory.
        # By pid: how far the proportional size was from the anonymous size, at the last walk.
        self._corrections: dict[int, int] = {}
        self._walk_at_s = 0.0

    def measure(self, pids: Iterable[int]) -> float:
        """Bring the public fields up to date, and return the CPU time spent on walking pages."""
        sizes = _read_sizes(pids)
        self.largest_process_bytes = max((each.held_bytes() for each in sizes.values()), default=0)
        file_bytes = max((each.file_bytes for each in sizes.values()), default=0)
        self.most_file_bytes = max(self.most_file_bytes, file_bytes)
        total_bytes = 0
        walk_s = 0.0
        if self.cgroup:
            counters = cgroups.read_counters(f"{self.cgroup}/memory.stat")
            total_bytes = counters.get("anon", 0) + counters.get("shmem", 0)
        elif len(sizes) > 1:
            if time.monotonic() >= self._walk_at_s:
                began_s = time.thread_time()
                self._walk(sizes)
                walk_s = time.thread_time() - began_s
                self._walk_at_s = time.monotonic() + REST_PER_WORK * walk_s
            total_bytes = self._proportional_total(sizes)
        self.used_bytes = max(total_bytes, self.largest_process_bytes)
        return walk_s

    def _proportional_total(self, sizes: dict[int, _Sizes]) -> int:
        """Return the processes' total. One that is newer than the last walk is left out."""
        return sum(
            max(each.anonymous_bytes + self._corrections[pid], 0)
            for pid, each in sizes.items()
            if pid in self._corrections
        )

    def _walk(self, sizes: dict[int, _Sizes]) -> None:
        """Read every process's proportional size, and keep the results unless they are in doubt.

        A process that exits during the walk hands its part of each shared page to the others, so
        that part may have been counted twice.
        """
        shares = {pid: _proportional_bytes(pid) for pid in sizes}
        after = _read_sizes(sizes)
        left_bytes = sum(each.held_bytes() for pid, each in sizes.items() if pid not in after)
        if left_bytes <= sum(share or 0 for share in shares.values()) // 10:
            self._corrections = {
                pid: share - max(sizes[pid].anonymous_bytes, after[pid].anonymous_bytes)
                for pid, share in shares.items()
                if share is not None and pid in after
            }


def _read_sizes(pids: Iterable[int]) -> dict[int, _Sizes]:
    """Return the sizes of the processes that still have memory of their own."""
    sizes = {}
    parents = {}
    for pid in pids:
        fields = dict(_STATUS.findall(_read(f"/proc/{pid}/status")))
        if b"RssAnon" in fields:
            parents[pid] = int(fields[b"PPid"])
            sizes[pid] = _Sizes(
                virtual_bytes=int(fields[b"VmSize"]) * 1024,
                anonymous_bytes=int(fields[b"RssAnon"]) * 1024,
                shared_bytes=int(fields[b"RssShmem"]) * 1024,
                file_bytes=int(fields[b"RssFile"]) * 1024,
            )
    # Between vfork and exec, a child shows its parent's memory as if it were its own.
    return {pid: each for pid, each in sizes.items() if each != sizes.get(parents[pid])}


def _proportional_bytes(pid: int) -> int | None:
    fields = dict(_PROPORTIONAL.findall(_read(f"/proc/{pid}/smaps_rollup")))
    if b"Pss_Anon" in fields:
        return (int(fields[b"Pss_Anon"]) + int(fields[b"Pss_Shmem"])) * 1024
    # Before Linux 5.3, mapped files cannot be told from the rest.
    return int(fields[b"Pss"]) * 1024 if b"Pss" in fields else None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
