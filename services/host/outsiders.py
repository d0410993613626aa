"""Judges, from a sample, whether a process outside gpubus is really using a GPU."""

from collections.abc import Collection
from typing import NamedTuple

from gpubus.model.units import format_size
from gpubus.services.host.keeper import processes
from gpubus.services.host.nvml import Sample

_A_CONTEXT_BYTES = 64 * 2**20  # With less in use no program is there, whatever the meter says.


class Bounds(NamedTuple):
    memory_bytes: int
    utilization: float


def why_blocked(sample: Sample, bounds: Bounds, keepers: Collection[int] | None) -> str | None:
    """`keepers` are those of the job on this GPU, or None when no job has had it lately."""
    if sample.lost:
        return "has fallen off the bus"
    outsiders = [
        (pid, size) for pid, size in sample.compute if keepers is None or _is_foreign(pid, keepers)
    ]
    held_bytes = sum(size or 0 for _, size in outsiders)
    busy = False
    if keepers is None:  # The card's own meters tell of outsiders only while no job moves them.
        if not outsiders or any(size is None for _, size in outsiders):
            # In a container the list can be empty, and under WSL it has no sizes.
            display_bytes = sum(size or 0 for _, size in sample.graphics)
            held_bytes = max(held_bytes, (sample.used_bytes or 0) - display_bytes)
        unlisted = not sample.graphics and held_bytes >= _A_CONTEXT_BYTES
        busy = (sample.utilization or 0) > bounds.utilization and bool(outsiders or unlisted)
    if held_bytes <= bounds.memory_bytes and not busy:
        return None
    size = f" holds {format_size(held_bytes)}" if held_bytes else " is on it"
    load = f", at {sample.utilization:.0%} utilization" if busy else ""
    return f"is in use outside gpubus: {_who(outsiders)}{size}{load}"


def _is_foreign(pid: int, keepers: Collection[int]) -> bool:
    """A pid that we cannot see may be the job's own, as the machine outside a container has it."""
    process = processes.find(pid)
    while process and process.pid not in keepers:
        if process.parent == 0:
            return True
        process = processes.find(process.parent)
    return False


def _who(outsiders: list[tuple[int, int | None]]) -> str:
    if not outsiders:
        return "a process that NVML does not list"
    pid, _ = max(outsiders, key=lambda outsider: outsider[1] or 0)
    process = processes.find(pid)
    others = f" with {len(outsiders) - 1} more" if len(outsiders) > 1 else ""
    return f"pid {pid}" + (f" ({process.name})" if process else "") + others
