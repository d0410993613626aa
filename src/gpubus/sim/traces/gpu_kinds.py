"""Reads what a trace says of a job's GPUs besides their number: their models and their memory."""

import re
from typing import NamedTuple

from gpubus.model.errors import InputError
from gpubus.model.units import parse_size
from gpubus.sim.traces import cells
from gpubus.sim.traces.headers import Column

_MIB, _GIB = 2**20, 2**30
# If a column has no unit, its largest number shows one, since GPUs have from 1 GiB to 1 TiB or so.
_MOST_GIB = 1000
_MOST_MIB = 2**24
_LARGEST_BYTES = 2**50
_ANY_MODEL = ("", "any", "*")
_BETWEEN_MODELS = re.compile(r"[|,;]| or |(?<!\bN)/", re.IGNORECASE)  # Not the slash of N/A.


def models_in(cell: str) -> tuple[str, ...]:
    """Return the models in a cell such as V100 or V100|P100. If any will do, there are none."""
    if not cell:
        return ()
    models = (cells.cleaned(part) for part in _BETWEEN_MODELS.split(cell))
    return tuple(dict.fromkeys(model for model in models if model.lower() not in _ANY_MODEL))


class SlurmGpus(NamedTuple):
    """The GPUs in one of Slurm's lists of resources, such as cpu=4,gres/gpu:a100=2,gres/gpu=2."""

    number: int
    models: tuple[str, ...]
    memory_bytes: int

    @classmethod
    def listed_in(cls, tres: str) -> "SlurmGpus":
        untyped = re.findall(r"(?:^|,)(?:gres/)?gpu[=:]([0-9]{1,9})(?=,|$)", tres)
        typed = re.findall(r"(?:^|,)(?:gres/)?gpu:([^,=:]+)[=:]([0-9]{1,9})(?=,|$)", tres)
        memory = re.search(r"(?:^|,)(?:gres/)?gpumem[=:]([0-9]{1,9}[MGmg])(?=,|$)", tres)
        # The untyped count already includes the typed ones beside it.
        counts = untyped or [count for _, count in typed]
        return cls(
            number=sum(map(int, counts)),
            models=tuple(model for model, _ in typed),
            memory_bytes=_size_bytes(memory[1]) if memory else 0,
        )


class MemoryReader:
    """Reads a column of sizes in bytes. A cell's own unit counts before the column's."""

    def __init__(self, column: Column, given: cells.Cells, delimiter: str) -> None:
        bare = [(line, text) for line, text in given if not text[-1].isalpha()]
        self._number = cells.number_reader(column, bare, delimiter)
        self.guessed_unit: str | None = None
        self._unit_bytes = column.unit_bytes or 1
        numbers = (cells.read_or_none(self._number, text) or 0 for _, text in bare)
        if not column.unit_bytes and (largest := max(numbers, default=0)) > 0:
            self.guessed_unit, self._unit_bytes = _likely_unit(largest)

    def __call__(self, text: str) -> float:
        if text[-1].isalpha():
            return _size_bytes(re.sub(r",(?=[0-9]{1,2}[^0-9])", ".", text))  # As in 1,5 GB.
        size_bytes = self._number(text) * self._unit_bytes
        if not 0 <= size_bytes <= _LARGEST_BYTES:
            raise ValueError
        return size_bytes


def _likely_unit(largest: float) -> tuple[str, int]:
    if largest <= _MOST_GIB:
        return "GiB", _GIB
    return ("MiB", _MIB) if largest <= _MOST_MIB else ("bytes", 1)


def _size_bytes(text: str) -> int:
    """Return the bytes in text such as 24G, 24 GB or 24Gi, or raise ValueError."""
    try:
        return parse_size(text.removesuffix("i"))
    except InputError:
        raise ValueError from None
