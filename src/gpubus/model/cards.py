"""Which GPUs a job's --gpu-model and --min-gpu-memory allow."""

_GIB = 2**30


def nominal_bytes(memory_bytes: int | None) -> int:
    """A card sold as 24 GB reports a little less."""
    return -(-(memory_bytes or 0) // _GIB) * _GIB


def is_allowed(model: str | None, memory_bytes: int | None, wanted: str, least_bytes: int) -> bool:
    has_the_name = wanted.casefold() in (model or "").casefold()
    return has_the_name and nominal_bytes(memory_bytes) >= least_bytes
