"""The cores and the memory that this process may really use.

Each is the least of what the machine has, what its cgroups allow, and what a Slurm job was given.
"""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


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


def available_memory_bytes(root: Path = Path("/")) -> int | None:
    """Return how much memory new jobs could take without swapping, if the kernel says."""
    for line in _text(root / "proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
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
