"""Reads the machine's GPUs through NVML, and tells a faulty GPU from an unsupported query.

Any call in this module can hang for as long as the driver does. So the module is a program of its
own: `nvml_process.py` starts it and writes a `Request` on a line, and it answers with a `Scan`.
It writes an empty line after each step in between, to show that the driver is slow and not stuck.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, Literal

import pynvml

from gpubus.messages.hosts import Gpu
from gpubus.messages.records import Finite, Natural, Record, from_plain, to_plain
from gpubus.services.host.gpus import rating
from gpubus.services.host.keeper import processes

LOADS_OVER_S = 1.0
REOPEN_EVERY_S = 10.0  # While a GPU is faulty. NVML sees some recoveries only once it is reopened.
LARGEST_SIZE_BYTES = 2**50  # A larger figure is a driver's way of saying that it does not know.

_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError)
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_ALL_IDLE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)  # The binding raises either.
_FORBIDDEN = (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_OPERATING_SYSTEM)
_GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_GPU_NOT_FOUND)
_UNSUPPORTED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
# These errors mean that the GPU cannot run a job, whichever query they answer.
_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
    pynvml.NVML_ERROR_GPU_NOT_FOUND: "is not found by the driver",
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: "lacks power: check its cables",
    pynvml.NVML_ERROR_IRQ_ISSUE: "has a fault with its interrupts",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "has lost its driver",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "has a driver that does not match its library",
}
_COMPUTE_MODES: dict[int, Literal["exclusive", "prohibited"]] = {
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD: "exclusive",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}


class ProcessMemory(Record, frozen=True, kw_only=True):
    pid: Natural
    size_bytes: Natural | None


class ProcessLoad(Record, frozen=True, kw_only=True):
    pid: Natural
    utilization: Finite


class Sample(Record, frozen=True, kw_only=True):
    """What is happening on one GPU. None means unknown."""

    used_bytes: Natural | None = None
    utilization: Finite | None = None
    compute: tuple[ProcessMemory, ...] = ()  # The processes that have a CUDA context.
    graphics: tuple[ProcessMemory, ...] = ()  # The processes that draw.
    fault: str | None = None  # Why no job can use the GPU, as the rest of a sentence about it.
    loads: tuple[ProcessLoad, ...] | None = None  # These are read only for a GPU that jobs share.
    compute_mode: Literal["default", "exclusive", "prohibited"] = "default"
    on_windows: bool = False  # Under WSL, Windows draws its desktop on the GPU, unlisted.

    def sizes_by_pid(self) -> dict[int, int | None]:
        """Return the memory of each listed process, whether it computes, draws or does both."""
        return {process.pid: process.size_bytes for process in self.graphics + self.compute}


class ScannedGpu(Record, frozen=True, kw_only=True):
    """A whole GPU or a MIG slice as one scan found it, in working order or not."""

    gpu: Gpu
    sample: Sample
    parent: Natural  # NVML's index of the physical GPU.
    parent_uuid: str | None = None
    # CUDA leaves a GPU that is `forbidden` to this account or `unreachable` out of its count.
    access: Literal["open", "forbidden", "unreachable"] = "open"
    in_mig_mode: bool = False
    pci_address: tuple[Natural, ...] = ()
    is_missing: bool = False  # It is known only from an earlier scan.

    def is_broken(self) -> bool:
        """Return whether the GPU's fault is a breakdown, and not the way that it is set up."""
        is_set_up_so = self.access == "forbidden" or (self.in_mig_mode and not self.gpu.mig)
        return self.sample.fault is not None and not is_set_up_so


class Driver(Record, frozen=True, kw_only=True):
    version: str | None = None
    cuda: tuple[Natural, Natural] | None = None  # The newest version of CUDA that the driver runs.


class Request(Record, frozen=True, kw_only=True):
    """What a scan should know beforehand. GPUs are named by their UUIDs."""

    shared: tuple[str, ...] = ()  # These need each process's utilization.
    measured: tuple[str, ...] = ()  # These have reported their memory before.


class Scan(Record, frozen=True, kw_only=True):
    """Every GPU of the machine at one moment, or else the reason why there is none."""

    cards: tuple[ScannedGpu, ...] = ()
    driver: Driver = Driver()
    trouble: Literal["absent", "broken", "hung"] | None = None
    why: str = ""


NO_DRIVER = Scan(trouble="absent", why="no NVIDIA driver is loaded")


def broken_driver(detail: object) -> Scan:
    return Scan(trouble="broken", why=f"the NVIDIA driver does not work: {detail}")


class _Handle:
    """An NVML handle, with the errors that its queries have met in this scan."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.errors: dict[str, int] = {}  # By the name that `ask` was given.

    def ask(self, name: str, query: Callable[..., Any], *arguments: Any) -> Any:
        """Return the query's answer, or None if it fails."""
        try:
            return query(self.raw, *arguments)
        except _ERRORS as error:
            self.errors[name] = _code_of(error)
            return None

    def ask_of_design(self, query: Callable[..., Any], *arguments: Any) -> Any:
        """Return the answer or None, like `ask`. A failure says nothing of the GPU's health."""
        return _answer_or_none(lambda: query(self.raw, *arguments))


class Scanner:
    """Scans the GPUs again and again. It remembers which queries each GPU used to answer."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress
        self._opened_at_s: float | None = None
        self._answered: set[tuple[str | None, str]] = set()  # Each a UUID and a query's name.

    def scan(self, request: Request) -> Scan:
        self._answered.update((uuid, "memory") for uuid in request.measured)
        try:
            if self._opened_at_s is None:
                pynvml.nvmlInit()
                self._opened_at_s = time.monotonic()
            count = pynvml.nvmlDeviceGetCount()
        except _ERRORS as error:
            self._close()
            return NO_DRIVER if _code_of(error) in _NO_DRIVER else broken_driver(error)
        cards: list[ScannedGpu] = []
        for index in range(count):
            self._on_progress()
            # Slices are numbered after the whole GPUs, which keep nvidia-smi's indexes.
            next_slice = count + sum(1 for card in cards if card.gpu.mig)
            cards += self._read_card(index, next_slice, request)
        driver = _read_driver()
        if self._should_close(cards):
            self._on_progress()
            self._close()
        if not cards:
            return Scan(trouble="absent", why="the NVIDIA driver reports no GPU")
        return Scan(cards=tuple(cards), driver=driver)

    def _should_close(self, cards: list[ScannedGpu]) -> bool:
        """Return whether to shut NVML down, so that the next scan opens it afresh."""
        faults = {card.sample.fault for card in cards if card.is_broken()}
        # nvidia-smi refuses to reset a GPU that any process has open.
        if not cards or _FAULTS[pynvml.NVML_ERROR_RESET_REQUIRED] in faults:
            return True
        return bool(faults) and time.monotonic() > (self._opened_at_s or 0) + REOPEN_EVERY_S

    def _close(self) -> None:
        if self._opened_at_s is not None:
            self._opened_at_s = None
            _answer_or_none(pynvml.nvmlShutdown)

    def _read_card(self, index: int, next_slice: int, request: Request) -> list[ScannedGpu]:
        """Return the physical GPU with that index, or its slices if it has any."""
        try:
            handle = _Handle(pynvml.nvmlDeviceGetHandleByIndex(index))
        except _ERRORS as error:
            return [_unopened(index, error)]
        mig_modes = handle.ask("mig mode", pynvml.nvmlDeviceGetMigMode)
        card = self._read(handle, index, request)
        if card.sample.fault:
            return [card]
        if not mig_modes or mig_modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            speed = rating.rate_whole_gpu(card.gpu, handle.ask_of_design)
            return [card._replace(gpu=card.gpu._replace(rated_speed=speed))]
        card = card._replace(in_mig_mode=True)
        slices: list[ScannedGpu] = []
        for position in range(handle.ask("slices", pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0):
            raw = handle.ask("slice", pynvml.nvmlDeviceGetMigDeviceHandleByIndex, position)
            if raw is None:
                continue
            its_handle = _Handle(raw)
            piece = self._read(its_handle, next_slice + len(slices), request)
            if piece.gpu.uuid:  # CUDA can be given a slice only by its UUID.
                speed = rating.rate_slice(
                    piece.gpu, its_handle.ask_of_design, card.gpu, handle.ask_of_design
                )
                gpu = piece.gpu._replace(mig=True, rated_speed=speed)
                slices.append(card._replace(gpu=gpu, sample=piece.sample))
        return slices or [card._replace(sample=Sample(fault="is in MIG mode, and has no slice"))]

    def _read(self, handle: _Handle, index: int, request: Request) -> ScannedGpu:
        uuid = handle.ask("uuid", pynvml.nvmlDeviceGetUUID)
        model = handle.ask("name", pynvml.nvmlDeviceGetName)
        memory = self._read_memory(handle, uuid)
        rates = handle.ask("utilization", pynvml.nvmlDeviceGetUtilizationRates)
        mode = handle.ask("compute mode", pynvml.nvmlDeviceGetComputeMode)
        pci = handle.ask("pci", pynvml.nvmlDeviceGetPciInfo)
        driver_model = handle.ask("driver model", pynvml.nvmlDeviceGetCurrentDriverModel)
        sample = Sample(
            used_bytes=_size(memory.used) if memory else None,
            utilization=rates.gpu / 100 if rates else None,
            compute=_processes(handle, "compute", pynvml.nvmlDeviceGetComputeRunningProcesses),
            graphics=_processes(handle, "graphics", pynvml.nvmlDeviceGetGraphicsRunningProcesses),
            loads=_loads(handle) if uuid in request.shared else None,
            compute_mode=_COMPUTE_MODES.get(mode, "default"),
            on_windows=driver_model == pynvml.NVML_DRIVER_WDDM,
        )
        gpu = Gpu(
            index=index,
            uuid=uuid,
            model=model,
            memory_bytes=(_size(memory.total) or None) if memory else None,
            driver_bytes=_size(getattr(memory, "reserved", 0)) or 0,
            exclusive=sample.compute_mode == "exclusive",
        )
        fault = self._fault_of(handle, uuid)
        is_gone = any(code in _GONE for code in handle.errors.values())
        return ScannedGpu(
            gpu=gpu,
            sample=Sample(fault=fault) if fault else sample,
            parent=index,
            parent_uuid=uuid,
            access="unreachable" if is_gone else "open",
            pci_address=(pci.domain, pci.bus, pci.device) if pci else (),
        )

    def _read_memory(self, handle: _Handle, uuid: str | None) -> Any:
        # The second version gives the driver's own reservation, and leaves it out of `used`.
        if memory := handle.ask("memory v2", pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2):
            self._answered.add((uuid, "memory v2"))
        elif memory := handle.ask("memory", pynvml.nvmlDeviceGetMemoryInfo):
            self._answered.add((uuid, "memory"))
        return memory

    def _fault_of(self, handle: _Handle, uuid: str | None) -> str | None:
        """Return what the device's errors say is wrong with it, if anything is.

        UNKNOWN is both what a dying GPU answers and what WSL answers for utilization. So an error
        outside `_FAULTS` counts only for the memory query, and only if that query used to work or
        another basic query fails as well.
        """
        errors = handle.errors
        if faults := [_FAULTS[each] for each in errors.values() if each in _FAULTS]:
            return faults[0]
        others = (errors.get(name) for name in ("uuid", "name", "utilization"))
        is_widespread = "memory" in errors and pynvml.NVML_ERROR_UNKNOWN in others
        for name in ("memory v2", "memory"):
            code = errors.get(name)
            # A GPU that has just been put in MIG mode keeps its figures from ordinary accounts.
            if code is None or code in (*_UNSUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION):
                continue
            if is_widespread or (uuid, name) in self._answered:
                return f"fails NVML's memory query ({pynvml.NVMLError(code)})"
        return None


def _unopened(index: int, error: Exception) -> ScannedGpu:
    code = _code_of(error)
    return ScannedGpu(
        gpu=Gpu(index=index),
        sample=Sample(fault=_FAULTS.get(code) or f"cannot be opened ({error})"),
        parent=index,
        access="forbidden" if code in _FORBIDDEN else "unreachable",
    )


def _read_driver() -> Driver:
    cuda = _answer_or_none(pynvml.nvmlSystemGetCudaDriverVersion)
    return Driver(
        version=_answer_or_none(pynvml.nvmlSystemGetDriverVersion),
        cuda=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
    )


def _processes(handle: _Handle, name: str, query: Callable[..., Any]) -> tuple[ProcessMemory, ...]:
    listed = handle.ask(name, query) or ()
    return tuple(
        ProcessMemory(pid=each.pid, size_bytes=_size(each.usedGpuMemory)) for each in listed
    )


def _loads(handle: _Handle) -> tuple[ProcessLoad, ...] | None:
    """Return each process's recent utilization, or None if the driver cannot tell."""
    since_us = int((time.time() - LOADS_OVER_S) * 1e6)
    readings = handle.ask("loads", pynvml.nvmlDeviceGetProcessUtilization, since_us)
    if readings is None:
        return () if handle.errors["loads"] in _ALL_IDLE else None
    by_pid: dict[int, list[int]] = {}
    for reading in readings:
        if reading.smUtil <= 100:  # Some drivers leave rubbish in the entries that they do not use.
            by_pid.setdefault(reading.pid, []).append(reading.smUtil)
    return tuple(
        ProcessLoad(pid=pid, utilization=sum(percents) / len(percents) / 100)
        for pid, percents in by_pid.items()
    )


def _size(size_bytes: int | None) -> int | None:
    return size_bytes if size_bytes is not None and size_bytes <= LARGEST_SIZE_BYTES else None


def _code_of(error: Exception) -> int:
    """Return NVML's code for an error. One of the binding's own counts as unsupported."""
    code: int = getattr(error, "value", pynvml.NVML_ERROR_NOT_SUPPORTED)
    return code


def _answer_or_none(query: Callable[[], Any]) -> Any:
    try:
        return query()
    except _ERRORS:
        return None


def main() -> None:
    processes.end_with_parent()  # While it is stuck in the driver, it cannot see its input end.
    with open(sys.stdin.fileno(), "w", closefd=False) as answers:  # Its input is a socket.
        scanner = Scanner(on_progress=lambda: print(file=answers, flush=True))
        print(file=answers, flush=True)
        for line in sys.stdin:
            scan = scanner.scan(from_plain(Request, json.loads(line)))
            print(json.dumps(to_plain(scan)), file=answers, flush=True)


if __name__ == "__main__":
    main()
