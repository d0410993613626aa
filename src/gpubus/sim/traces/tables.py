"""Finds the header among a file's first lines, and splits the rest into rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpubus.model.errors import InputError
from gpubus.sim.traces.headers import Header, header_of

HEADER_WITHIN_LINES = 100
DELIMITERS_TRIED = 100
Row = tuple[int, list[str]]  # With the line that it starts on.


class Table(NamedTuple):
    header: Header
    delimiter: str
    rows: Iterator[Row]


def read_table(lines: list[str], titles: Sequence[str] | None) -> Table:
    best = None
    for index, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for delimiter in _delimiters(line):
            cells = next(_rows([line], 0, delimiter, 0), (0, []))[1]
            header = header_of(titles or cells)
            if titles and (len(cells) < len(titles) or header.lacks()):
                continue
            if not header.lacks():
                is_job = titles and any(cell.strip()[:1].isdigit() for cell in cells)
                start = 0 if is_job else index + 1
                return Table(header, delimiter, _rows(lines, start, delimiter, header.width))
            if len(header.columns) > len(best[1].columns if best else ()):
                best = (index + 1, header)
    raise _no_header(lines, titles, best)


def _no_header(
    lines: list[str], titles: Sequence[str] | None, best: tuple[int, Header] | None
) -> InputError:
    if titles:
        lacks = header_of(titles).lacks()
        return InputError(
            f"--columns names no {lacks}."
            if lacks
            else f"no row has the {len(titles)} fields that --columns names."
        )
    advice = "Name the columns submit, duration and gpus, in the file or with --columns."
    if best:
        return InputError(
            f", line {best[0]}: this header has no column of {best[1].lacks()}.\n{advice}"
        )
    if not any(line.strip() for line in lines):
        return InputError("the file is empty.")
    return InputError(
        f", line 1: there is no header here or in the next {HEADER_WITHIN_LINES} lines.\n{advice}\n"
        "For `sacct --noheader` output, give --columns the fields of its --format."
    )


def _delimiters(line: str) -> list[str]:
    # sacct's --delimiter can be anything; it shows as the commonest run of signs with a bar.
    barred = [run for run in re.findall(r"[^\w\s\",]+", line) if "|" in run]
    runs = [run for run, _ in Counter(barred).most_common(DELIMITERS_TRIED)]
    runs.sort(key=lambda run: (-line.count(run) * len(run), run))
    runs = [run for run in runs if len(set(run)) == len(run) and line.count(run) >= len(barred) / 2]
    return [*runs[:1], *(sign for sign in "|\t;," if sign in line), " "]


def _rows(lines: list[str], start: int, delimiter: str, width: int) -> Iterator[Row]:
    if delimiter == " ":
        yield from _aligned_rows(lines, start)
    elif "|" in delimiter:
        yield from _unquoted_rows(lines, start, delimiter, width)
    else:
        reader = csv.reader(
            (f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True
        )
        line = start + 1
        try:
            for cells in reader:
                if reader.line_num > line - start and _swallows_rows(cells, delimiter, width):
                    raise csv.Error("a quote is left open")
                yield line, cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f", line {line}: this is not CSV: {error}.") from None


def _swallows_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """A field may hold a line break, but not what looks like a whole row."""
    inner = (line for cell in cells for line in cell.split("\n")[1:])
    return len(cells) < width or any(line.count(delimiter) >= width - 1 for line in inner)


def _unquoted_rows(lines: list[str], start: int, delimiter: str, width: int) -> Iterator[Row]:
    """sacct quotes nothing, so a field with a line break shows only as rows that are too short."""
    pending: Row | None = None
    for number, line in enumerate(lines[start:], start + 1):
        cells = line.split(delimiter)
        if pending and len(pending[1]) + len(cells) - 1 <= width:
            number, cells = (
                pending[0],
                [*pending[1][:-1], f"{pending[1][-1]}\n{cells[0]}", *cells[1:]],
            )
        elif pending:
            yield pending
        pending = (number, cells) if len(cells) < width and "".join(cells).strip() else None
        if pending is None:
            yield number, cells
    if pending:
        yield pending


def _aligned_rows(lines: list[str], start: int) -> Iterator[Row]:
    """Columns lined up with spaces. sacct underlines its header, which gives their places."""
    rule = lines[start] if start < len(lines) and re.fullmatch(r" *-[- ]*", lines[start]) else ""
    spans = [match.span() for match in re.finditer("-+", rule)]
    for number, line in enumerate(lines[start + bool(rule) :], start + bool(rule) + 1):
        yield number, [line[a:b] for a, b in spans] if spans else line.split()
