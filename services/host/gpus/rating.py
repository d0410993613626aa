"""Works out a GPU's speed from what NVML says of its design. `model/gpu_speeds.py` has the formula.

Only figures that never change are read, so that a GPU has the same speed at every start.
"""

import re
from collections.abc import Callable
from typing import Any

import pynvml

from gpubus.messages.hosts import Gpu
from gpubus.model.gpu_speeds import Capability, Specification

# For a desktop GPU, NVML's maximum clock is the limit of overclocking. An RTX A5000 reports
# 2,100 MHz, and its published boost clock is 1,695. A data-centre GPU reports its boost clock.
DESKTOP_BOOST_SHARE = 0.8
_DESKTOP_NAME = re.compile("GeForce|Quadro|RTX|TITAN", re.IGNORECASE)

# It is given a query and its arguments but for the handle, and returns the answer or None.
Ask = Callable[..., Any]


def rate_whole_gpu(gpu: Gpu, ask: Ask) -> float | None:
    """Return the GPU's speed, or None if NVML lacks one of the figures."""
    return _rate(gpu, ask, cores=ask(pynvml.nvmlDeviceGetNumGpuCores), memory_share=1.0)


def rate_slice(piece: Gpu, ask_piece: Ask, whole: Gpu, ask_whole: Ask) -> float | None:
    """Return a MIG slice's speed. Its share of the memory is also its share of the memory's bus."""
    attributes = ask_piece(pynvml.nvmlDeviceGetAttributes)
    capability = ask_whole(pynvml.nvmlDeviceGetCudaComputeCapability)
    if not (attributes and capability and piece.memory_bytes and whole.memory_bytes):
        return None
    cores = attributes.multiprocessorCount * _cores_in_a_multiprocessor(capability)
    return _rate(whole, ask_whole, cores, memory_share=piece.memory_bytes / whole.memory_bytes)


def _rate(whole: Gpu, ask: Ask, cores: int | None, memory_share: float) -> float | None:
    capability = ask(pynvml.nvmlDeviceGetCudaComputeCapability)
    clock_mhz = ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM)
    memory_mhz = ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM)
    bus_bits = ask(pynvml.nvmlDeviceGetMemoryBusWidth)
    # A GPU that shares the CPU's memory answers 0 for some figures, and fails for others.
    if not (cores and capability and clock_mhz and memory_mhz and bus_bits):
        return None
    name = whole.model_name()
    memory_mb_per_s = 2 * memory_mhz * bus_bits / 8  # Memory transfers twice in a cycle.
    specification = Specification(
        capability=capability,
        cores=cores,
        boost_mhz=clock_mhz * DESKTOP_BOOST_SHARE if _DESKTOP_NAME.search(name) else clock_mhz,
        memory_gb_per_s=memory_share * memory_mb_per_s / 1000,
        is_geforce="geforce" in name.lower(),
    )
    return float(f"{specification.rates().speed():.3g}")


def _cores_in_a_multiprocessor(capability: Capability) -> int:
    """Return the number for an architecture that has MIG, the first of which is 8.0."""
    return 64 if capability == (8, 0) else 128
