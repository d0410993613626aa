"""Which GPUs a job's options allow, and how much of one it should ask for."""

import re
from collections.abc import Iterable
from math import ceil

from gpubus.messages.limits import MAX_NAME_CHARS

_GIB = 2**30
# GPUs of these sizes are sold that report a sixteenth less, most of them because ECC takes it.
_SIZES_WITH_ECC_GIB = (8, 12, 16, 20, 24, 32, 48, 64, 192, 288)
_LEAST_REPORTED = 15 / 16 * 0.98  # Older drivers also leave their own memory out of the total.
_MIG_PROFILE = re.compile(r"\b\d+g\.(\d+)gb\b")  # As in "NVIDIA H200 MIG 1g.18gb".


def nominal_bytes(memory_bytes: int | None, model: str | None = None) -> int:
    """Return the size that a GPU is sold as, which is more than the size that it reports.

    An L40S of 48 GB reports 46,068 MiB, and an RTX 4090 of 24 GB reports 24,564.
    """
    if not memory_bytes:
        return 0
    rounded_gib = ceil(memory_bytes / _GIB)
    if profile := _MIG_PROFILE.search(model or ""):
        return max(int(profile[1]), rounded_gib) * _GIB
    for size_gib in _SIZES_WITH_ECC_GIB:
        if _LEAST_REPORTED * size_gib * _GIB <= memory_bytes <= size_gib * _GIB:
            return size_gib * _GIB
    return rounded_gib * _GIB


def is_allowed(model: str | None, memory_bytes: int | None, wanted: str, least_bytes: int) -> bool:
    """Return whether a GPU suits a job's --gpu-model and --min-gpu-memory."""
    has_the_name = wanted.casefold() in (model or "").casefold() or f"|{model}|" in wanted
    return has_the_name and (not least_bytes or nominal_bytes(memory_bytes, model) >= least_bytes)


def only_models(models: Iterable[str]) -> str:
    """Return a --gpu-model that allows exactly these models, or as many as it has room for.

    A trace's job may ask for either of two models, or for an A10 and no A100. So may a job that
    goes back to its old GPUs after a move.
    """
    listed = "|" + "".join(f"{model}|" for model in models)
    return listed[:MAX_NAME_CHARS]


def models_listed_in(wanted: str) -> list[str]:
    """Return the models in a result of `only_models`, and none for any other --gpu-model."""
    return wanted.split("|")[1:-1] if wanted.startswith("|") else []


def suggested_bytes(peak_bytes: int) -> int:
    """Return the --gpu-memory or --memory to suggest for a job with this peak.

    It has a tenth to spare, since samples may miss the true peak. It is rounded up to a quarter of
    a GiB, or to a whole one above 4 GiB.
    """
    wanted = 1.1 * peak_bytes
    step = _GIB if wanted > 4 * _GIB else _GIB // 4
    return ceil(wanted / step) * step


def as_option(size_bytes: int, flag: str = "--gpu-memory") -> str:
    return f"{flag} {size_bytes / _GIB:g}G"
