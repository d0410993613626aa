"""Reads the file of `--speeds`: a CSV whose rows give a job's name, a model and a speed."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gpubus.home.delimited import possible_headers, split_rows
from gpubus.home.texts import BadLine, errors_in, read_text
from gpubus.model.errors import InputError
from gpubus.sim.replay.model_names import without_spelling
from gpubus.sim.replay.speeds import ANY_NAME, SpeedByModel
from gpubus.sim.traces import cells
from gpubus.sim.traces.headers import Column

MAX_BYTES = 64 * 2**20
SLOWEST, FASTEST = 0.0001, 10_000
_TITLES = ("name", "model", "speed")


class SpeedsFile(NamedTuple):
    name: str
    speeds: Mapping[str, SpeedByModel]  # By a job's name. A model has its shortest spelling.

    def models(self) -> list[str]:
        return list(dict.fromkeys(model for row in self.speeds.values() for model in row))


class _Row(NamedTuple):
    line: int
    name: str
    model: str
    speed: str


def read_speeds(path: Path) -> SpeedsFile:
    lines = read_text(path, MAX_BYTES).split("\n")
    with errors_in(path):
        delimiter, rows = _table(lines)
        if not rows:
            raise InputError(
                f"there is no speed under the header.\nAdd rows such as {ANY_NAME},H100,3."
            )
        column = Column(position=0, title="speed", unit_s=None)
        read = cells.number_reader(column, [(row.line, row.speed) for row in rows], delimiter)
        by_name: dict[str, dict[str, float]] = {}
        longest_first = sorted((row.model for row in rows), key=len, reverse=True)
        spellings = {without_spelling(model): model for model in longest_first}
        for row in rows:
            model = spellings[without_spelling(row.model)]
            speed = _speed_of(row, read)
            earlier = by_name.setdefault(row.name, {}).setdefault(model, speed)
            if earlier != speed:
                raise BadLine(
                    row.line,
                    f"an earlier row gives {row.name!r:.60} the speed {earlier:g} on "
                    f"{model!r:.60}.\nKeep one of the two.",
                )
    return SpeedsFile(name=str(path), speeds=by_name)


def _table(lines: list[str]) -> tuple[str, list[_Row]]:
    """Return the file's delimiter, and the rows under its header."""
    for header in possible_headers(lines):
        titles = [cells.cleaned(cell).casefold() for cell in header.cells]
        if set(_TITLES) <= set(titles):
            rows = split_rows(lines, header.rows_start, header.delimiter, len(titles))
            return header.delimiter, list(_checked_rows(rows, titles))
    raise InputError(
        f"there is no header with the columns {','.join(_TITLES)}.\n"
        f"Begin with that line, and go on with rows such as {ANY_NAME},H100,3."
    )


def _checked_rows(rows: Iterator[tuple[int, list[str]]], titles: list[str]) -> Iterator[_Row]:
    for line, row in rows:
        if not "".join(row).strip() or (len(row) == 1 and row[0].startswith("#")):
            continue
        if "".join(row[len(titles) :]).strip():
            raise BadLine(
                line,
                "this row has more fields than the header.\n"
                "Put quotes around a name with a comma in it, and write decimals with a point.",
            )
        row += [""] * (len(titles) - len(row))
        name, model, speed = (row[titles.index(title)].strip() for title in _TITLES)
        if (name.casefold(), model.casefold(), speed.casefold()) == _TITLES:
            continue  # The header again, where two files were joined.
        if not (name and model and speed):
            raise BadLine(
                line,
                "this row lacks a name, a model or a speed.\n"
                f"Give all three. The name {ANY_NAME} stands for any other job.",
            )
        yield _Row(line=line, name=name, model=model, speed=cells.cleaned(speed) or speed)


def _speed_of(row: _Row, read: cells.Reader) -> float:
    try:
        speed = read(row.speed)
    except ValueError:
        speed = None
    if speed is None or not SLOWEST <= speed <= FASTEST:
        raise BadLine(
            row.line,
            f"{row.speed!r:.40} is not a speed from {SLOWEST} to {FASTEST:,}.\n"
            "Write 2 for a job that takes half its duration on that model.",
        )
    return speed
