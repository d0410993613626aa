"""Code that runs inside jobs. Only this package imports torch, and only when it is needed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpubus.train.cadence.run import Cadence

__all__ = ["Cadence"]


def __getattr__(name: str) -> object:
    if name != "Cadence":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpubus.train.cadence.run import Cadence

    return Cadence
