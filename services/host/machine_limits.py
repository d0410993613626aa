"""The cores and the memory that this process may really use.

Each is the least of what the machine has, what its cgroups allow, and what a Slurm job was given.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gpubus.services.host.keeper.cgroups import read_counters
from gpubus.services.host.records import MemoryRoom

_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")  # The last is version 1's.
# In memory.stat, what the kernel can take back. Version 1 has its own names.
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")


class Charge(NamedTuple):
    """The memory that is charged to a cgroup."""

    total_bytes: int
    held_bytes: int  # The part that the kernel cannot take back.


def usable_cpus(root: Path = Path("/"), env: Mapping[str, str] = os.environ) -> int:
    limits = [len(os.sched_getaffinity(0)), _slurm_limit(env, "SLURM_CPUS_ON_NODE")]
    for group in _cgroups(root, "cpu"):
        # Version 2 has the quota and its period in one file, and version 1 has a file for each.
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2:
            quota_us, period_us = map(_parse_limit, words)
            if quota_us and period_us:
                limits.append(math.ceil(quota_us / period_us))
    return min(limit for limit in limits if limit)


def usable_memory_bytes(root: Path = Path("/"), env: Mapping[str, str] = os.environ) -> int:
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [physical_bytes, _slurm_memory_bytes(env)]
    for group in _cgroups(root, "memory"):
        limits += map(_parse_limit, _words(group / "memory.max"))
        limits += map(_parse_limit, _words(group / "memory.limit_in_bytes"))
    return min(limit for limit in limits if limit)


def memory_room(root: Path = Path("/")) -> MemoryRoom:
    """Return how much memory the kernel lets our jobs have, and how much more they could take.

    That is the tightest of the machine and of each cgroup above this process, such as a container's
    or a Slurm job's.
    """
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    found = re.search(r"^MemAvailable:\s+(\d+)", _text(root / "proc/meminfo"), re.MULTILINE)
    available_bytes = int(found[1]) * 1024 if found else total_bytes
    physical_bytes = total_bytes
    for group in _cgroups(root, "memory"):
        limits = [_parse_limit(word) for name in _LIMIT_FILES for word in _words(group / name)]
        limit_bytes = min(filter(None, limits), default=physical_bytes)
        if limit_bytes < physical_bytes and (charge := charge_of(group)):
            total_bytes = min(total_bytes, limit_bytes)
            available_bytes = min(available_bytes, max(limit_bytes - charge.held_bytes, 0))
    return MemoryRoom(total_bytes=total_bytes, available_bytes=available_bytes)


def charge_of(group: Path | str) -> Charge | None:
    """Return what is charged to the cgroup in that folder, or None if it counts no memory."""
    for name, reclaimable in (("current", _RECLAIMABLE), ("usage_in_bytes", _RECLAIMABLE_V1)):
        if words := _words(Path(group, f"memory.{name}")):
            total_bytes = int(words[0])
            counters = read_counters(f"{group}/memory.stat")
            reclaimable_bytes = sum(counters.get(key, 0) for key in reclaimable)
            return Charge(total_bytes, held_bytes=max(total_bytes - reclaimable_bytes, 0))
    return None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of all above it, in either version.

    In a container, only the top folder may exist.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # Version 2 has one tree for all controllers.
            tree = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / controller
        else:
            continue
        ours = Path(path.lstrip("/"))
        for group in (ours, *ours.parents):
            yield tree / group


def _slurm_memory_bytes(env: Mapping[str, str]) -> int | None:
    if node_mib := _slurm_limit(env, "SLURM_MEM_PER_NODE"):
        return node_mib * 2**20
    mib_per_cpu = _slurm_limit(env, "SLURM_MEM_PER_CPU")
    cpus = _slurm_limit(env, "SLURM_CPUS_ON_NODE")
    return mib_per_cpu * cpus * 2**20 if mib_per_cpu and cpus else None


def _slurm_limit(env: Mapping[str, str], variable: str) -> int | None:
    return _parse_limit(env.get(variable, "")) if "SLURM_JOB_ID" in env else None


def _parse_limit(word: str) -> int | None:
    """Return the number, or None for no limit, which a cgroup spells `max` or -1."""
    return int(word) if word.isascii() and word.isdigit() else None


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
