"""Which GPUs a job's options allow, and how much of one it should ask for."""

_GIB = 2**30


def nominal_bytes(memory_bytes: int | None) -> int:
    """A card sold as 24 GB reports a little less."""
    return -(-(memory_bytes or 0) // _GIB) * _GIB


def is_allowed(model: str | None, memory_bytes: int | None, wanted: str, least_bytes: int) -> bool:
    has_the_name = wanted.casefold() in (model or "").casefold()
    return has_the_name and nominal_bytes(memory_bytes) >= least_bytes


def suggested_bytes(peak_bytes: int) -> int:
    """For --gpu-memory. It has a margin, since a peak is that of samples. Whole GiB from 4 up."""
    wanted = 1.1 * peak_bytes
    step = _GIB if wanted > 4 * _GIB else _GIB // 4
    return int(-(-wanted // step)) * step


def as_option(size_bytes: int) -> str:
    return f"--gpu-memory {size_bytes / _GIB:g}G"
