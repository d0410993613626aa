"""Finds and samples real GPUs through NVML. Any query may be unsupported, and is then unknown."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from gpubus.messages.hosts import Gpu
from gpubus.model.errors import GpubusError

_FAULTS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_ALL_IDLE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)  # The binding raises either.
LOADS_OVER_S = 1.0


class NoGpus(Exception):
    """This machine has no GPU to offer. The message says why."""


class Card(NamedTuple):
    gpu: Gpu
    handle: Any
    parent: int  # NVML's index of the physical card.


class Sample(NamedTuple):
    used_bytes: int | None = None
    utilization: float | None = None
    compute: tuple[tuple[int, int | None], ...] = ()  # Each a pid and its memory.
    graphics: tuple[tuple[int, int | None], ...] = ()
    lost: bool = False
    loads: tuple[tuple[int, float], ...] | None = None  # Each a pid and its utilization.


class Driver(NamedTuple):
    version: str | None = None
    cuda: tuple[int, int] | None = None  # The newest that it runs.


def driver() -> Driver:
    """After `discover`."""
    cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
    return Driver(
        _ask(pynvml.nvmlSystemGetDriverVersion), cuda and (cuda // 1000, cuda % 1000 // 10)
    )


def discover(visible: str | None) -> list[Card]:
    """The cards and MIG slices that `visible` names, as CUDA_VISIBLE_DEVICES would."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except _FAULTS as error:
        if getattr(error, "value", None) in _NO_DRIVER:
            raise NoGpus("no NVIDIA driver is loaded") from None
        raise GpubusError(
            f"the NVIDIA driver does not work: {error}.\n"
            "Check that nvidia-smi does; after a driver upgrade, reboot.\n"
            "To go on without real GPUs: gpubus up --emulate-gpus 2"
        ) from None
    cards: list[Card] = []
    next_slice = count  # Slices are numbered after the cards, which keep nvidia-smi's indexes.
    for index in range(count):
        handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        if handle is None or sample(handle).lost:
            continue
        if (_ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            cards.append(Card(_describe(index, handle), handle, index))
            continue
        for position in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            piece = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, position)
            # CUDA can be given a slice only by its UUID.
            if piece is not None and (gpu := _describe(next_slice, piece)).uuid:
                cards.append(Card(gpu._replace(mig=True), piece, index))
                next_slice += 1
    if not cards:
        raise NoGpus("the NVIDIA driver reports no usable GPU")
    if visible is not None and not (cards := _only(visible, cards)):
        raise NoGpus(f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU")
    return sorted(cards, key=lambda card: card.gpu.index)


def _only(visible: str, cards: list[Card]) -> list[Card]:
    def named(card: Card, entry: str) -> bool:
        if entry.isascii() and entry.isdigit():
            return card.parent == int(entry)
        parent = _ask(pynvml.nvmlDeviceGetHandleByIndex, card.parent)
        uuids = (card.gpu.uuid, parent and _ask(pynvml.nvmlDeviceGetUUID, parent))
        return len(entry) > 4 and any(uuid and uuid.startswith(entry) for uuid in uuids)

    entries = [entry.strip() for entry in visible.split(",")]
    if "-1" in entries:  # As for CUDA, nothing after it counts.
        entries = entries[: entries.index("-1")]
    return [card for card in cards if any(named(card, entry) for entry in entries)]


def _describe(index: int, handle: Any) -> Gpu:
    memory = _memory(handle)
    uuid, model = _ask(pynvml.nvmlDeviceGetUUID, handle), _ask(pynvml.nvmlDeviceGetName, handle)
    return Gpu(index, uuid, model, (memory.total or None) if memory else None)


def sample(handle: Any, *, by_process: bool = False) -> Sample:
    try:
        utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    except _FAULTS as error:
        if getattr(error, "value", None) == pynvml.NVML_ERROR_GPU_IS_LOST:
            return Sample(lost=True)
        utilization = None
    memory = _memory(handle)
    return Sample(
        memory.used if memory else None,
        utilization,
        _processes(pynvml.nvmlDeviceGetComputeRunningProcesses, handle),
        _processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle),
        loads=_loads(handle) if by_process else None,
    )


def _loads(handle: Any) -> tuple[tuple[int, float], ...] | None:
    since_us = int((time.time() - LOADS_OVER_S) * 1e6)
    try:
        readings = pynvml.nvmlDeviceGetProcessUtilization(handle, since_us)
    except _FAULTS as error:
        return () if getattr(error, "value", None) in _ALL_IDLE else None
    by_pid: dict[int, list[int]] = {}
    for reading in readings:
        if reading.smUtil <= 100:  # Some drivers leave rubbish in the entries that they do not use.
            by_pid.setdefault(reading.pid, []).append(reading.smUtil)
    return tuple((pid, sum(percents) / len(percents) / 100) for pid, percents in by_pid.items())


def _memory(handle: Any) -> Any:
    # The second version leaves the driver's own reservation out of `used`.
    newer = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return newer or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)


def _processes(query: Callable[..., Any], handle: Any) -> tuple[tuple[int, int | None], ...]:
    return tuple((each.pid, each.usedGpuMemory) for each in _ask(query, handle) or ())


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except (*_FAULTS, UnicodeDecodeError):
        return None
