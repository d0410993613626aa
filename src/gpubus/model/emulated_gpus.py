"""Reads the text that describes a host's emulated GPUs, such as `2x24G:V100,2x12G:K80`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpubus.messages.hosts import Gpu
from gpubus.messages.limits import MAX_GPUS
from gpubus.model.errors import InputError
from gpubus.model.units import parse_gpu_shape

LONGEST_MODEL = 96  # In characters. NVML allows a name no more.
_EXAMPLES = "Write it as 2x24G:V100, 2:V100 or 2x24G:V100,2x12G:K80."


class EmulatedGpu(NamedTuple):
    """What one emulated GPU pretends to be."""

    memory_bytes: int | None = None
    model: str | None = None


def parse_emulated_gpus(value: object) -> tuple[EmulatedGpu, ...]:
    """Return one item for each GPU, from groups of `N[xMEMORY][:MODEL]` with commas between."""
    gpus: list[EmulatedGpu] = []
    groups = str(value).split(",")
    if len(groups) > 1 and not all(group.strip() for group in groups):
        raise InputError(f"{value!r} has a comma with no GPUs beside it.\n{_EXAMPLES}")
    for group in groups:
        shape, has_model, model = group.partition(":")
        count, memory_bytes = parse_gpu_shape(shape)
        gpus += [EmulatedGpu(memory_bytes, _model(model, group) if has_model else None)] * count
        if len(gpus) > MAX_GPUS:
            raise InputError(f"{value!r} is more than the {MAX_GPUS} GPUs that a host may have.")
    return tuple(gpus)


def as_offered(host: str, emulated: Iterable[EmulatedGpu]) -> tuple[Gpu, ...]:
    """Return the GPUs as that host offers them to the scheduler."""
    return tuple(
        Gpu.emulated_as(host, index, memory_bytes=gpu.memory_bytes, model=gpu.model)
        for index, gpu in enumerate(emulated)
    )


def is_a_size(text: str) -> bool:
    """Return whether text that stands in the place of a model is a size, such as 24G."""
    return re.fullmatch(r"[0-9.]+ ?[mgt](i?b)?", text.lower()) is not None


def _model(text: str, group: str) -> str:
    model = " ".join(text.split())
    if is_a_size(model):
        raise InputError(f"{group.strip()!r} has a size where the model belongs.\n{_EXAMPLES}")
    if not model or ":" in model or not model.isprintable() or len(model) > LONGEST_MODEL:
        raise InputError(
            f"{group.strip()!r} does not end in the name of one model, "
            f"of at most {LONGEST_MODEL} printable characters.\n{_EXAMPLES}"
        )
    return model
