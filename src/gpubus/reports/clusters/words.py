"""Says times, fractions and sets of GPUs as a person would."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpubus.messages.hosts import UNNAMED_EMULATED_MODEL, Gpu
from gpubus.model.gpu_sizes import nominal_bytes

# Each unit, its length, and how many of it are too many.
_UNITS = (("second", 1, 59.5), ("minute", 60, 59.5), ("hour", 3600, 48))


def time_in_words(seconds: float) -> str:
    """Return a time in one unit, such as "40 minutes", "5.2 hours" or "12 days"."""
    if seconds < 0.05:
        return "no time"
    unit, unit_s = next(
        ((unit, unit_s) for unit, unit_s, most in _UNITS if seconds < most * unit_s), ("day", 86400)
    )
    number = number_in_words(seconds / unit_s)
    return f"{number} {unit}" if number == "1" else f"{number} {unit}s"


def number_in_words(number: float) -> str:
    """Return a number with a decimal place only if it is small enough to need one."""
    return f"{number:,.1f}".removesuffix(".0") if number < 20 else f"{number:,.0f}"


def percent(fraction: float) -> str:
    """Return a whole percentage, which is 0% or 100% only if the fraction is exactly that."""
    if 0 < fraction < 0.005:
        return "under 1%"
    if 0.995 <= fraction < 1 - 1e-9:
        return "over 99%"
    return f"{fraction:.0%}"


def listed(items: Sequence[str]) -> str:
    """Return the items as "A", "A and B" or "A, B and C"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def gpus_in_words(gpus: Iterable[Gpu]) -> str:
    """Return the GPUs of each model and size, as in "2 x V100 16 GB + 4 x K80"."""
    counts = Counter((gpu.model, nominal_bytes(gpu.memory_bytes, gpu.model)) for gpu in gpus)
    groups = []
    for (model, size_bytes), count in counts.items():
        size = f"{size_bytes // 2**30} GB" if size_bytes else ""
        if model and model != UNNAMED_EMULATED_MODEL:
            if size.replace(" ", "") in model:  # As in "Tesla V100-SXM2-16GB".
                size = ""
            groups.append(f"{count:,} x {model} {size}".rstrip())
        else:
            noun = "GPU" if count == 1 else "GPUs"
            groups.append(f"{count:,} {noun} of {size}" if size else f"{count:,} {noun}")
    return " + ".join(groups) or "no GPU"
