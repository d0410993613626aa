"""Reads named columns of a small CSV file, however it was saved."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpubus.home.texts import read_text
from gpubus.model.errors import InputError
from gpubus.sim.traces.cells import Cells, Reader, cleaned, instant_reader, number_reader
from gpubus.sim.traces.headers import Column

MAX_BYTES = 256 * 2**20
HEADER_WITHIN_LINES = 20
_UNITS_S = {"times": 1.0, "seconds": 1.0, "timedays": 86400.0}


class Sheet(NamedTuple):
    path: Path
    delimiter: str
    rows: list[tuple[int, dict[str, str]]]  # Each with its line.
    spellings: dict[str, str]

    def numbers(self, name: str, *, are_instants: bool = False) -> list[float]:
        cells: Cells = [(line, row[name]) for line, row in self.rows]
        column = Column(0, name, _UNITS_S.get(self.spellings[name]))
        make = instant_reader if are_instants else number_reader
        try:
            read = make(column, [cell for cell in cells if cell[1]], self.delimiter)
            return [_read(read, name, *cell) for cell in cells]
        except InputError as error:
            raise InputError(f"{self.path}{error}") from None


def _read(read: Reader, name: str, line: int, text: str) -> float:
    try:
        return read(text)
    except (ValueError, IndexError):
        fault = f"{text!r} is not a {name}" if text else f"it has no {name}"
        raise InputError(f", line {line}: {fault}.\nCorrect that row, or remove it.") from None


def read_sheet(path: Path, titles: Mapping[str, Sequence[str]]) -> Sheet:
    """`titles` gives each column's spellings, in lower case and with no signs."""
    lines = read_text(path, MAX_BYTES).replace("\0", "").split("\n")
    for start in range(min(len(lines), HEADER_WITHIN_LINES)):
        for delimiter in ",;\t":
            reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
            try:
                header = [re.sub("[^a-z0-9]", "", cleaned(cell).lower()) for cell in next(reader)]
                if len(places := _places(header, titles)) == len(titles):
                    rows = [(start + reader.line_num, _picked(row, places)) for row in reader]
                    rows = [row for row in rows if any(row[1].values())]
                    return Sheet(path, delimiter, rows, {n: header[at] for n, at in places.items()})
            except csv.Error as error:
                raise InputError(f"{path}, line {start + reader.line_num}: {error}.") from None
    raise InputError(f"{path} has no header with the columns {', '.join(titles)}.")


def _places(header: list[str], titles: Mapping[str, Sequence[str]]) -> dict[str, int]:
    found = ((name, word) for name, words in titles.items() for word in reversed(words))
    return {name: header.index(word) for name, word in found if word in header}


def _picked(row: list[str], places: Mapping[str, int]) -> dict[str, str]:
    return {name: _cell(row[at]) if at < len(row) else "" for name, at in places.items()}


def _cell(text: str) -> str:
    return "-1" if text.strip() == "-1" else cleaned(text)  # In a trace that means unknown.
