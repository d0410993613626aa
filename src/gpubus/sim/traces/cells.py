"""Reads numbers, durations and instants. A column's cells together settle what is ambiguous."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from gpubus.home.texts import BadLine
from gpubus.model.units import parse_duration
from gpubus.sim.traces.dates import COMPACT_DATE, SHORT_DATE, date_reader
from gpubus.sim.traces.headers import Column

Cells = Sequence[tuple[int, str]]  # Each cell's line and text.
Reader = Callable[[str], float]  # Reads one cell, or raises ValueError.

_MISSING = {"", "-", "--", "-1", "?", "unknown", "none", "null", "nan", "na", "n/a", "#n/a", "nat"}
_MISSING |= {"unlimited", "partition_limit", "invalid"}
_GROUPED = {sign: re.compile(rf"-?[1-9][0-9]{{0,2}}(\{sign}[0-9]{{3}})+") for sign in ".,"}
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9][0-9.,]*([eE][-+]?[0-9]+)?")
_CLOCK = re.compile(r"(?:([0-9]+)(?:-| days?,? ))?([0-9]+):([0-9]{2}):([0-9]{2}(?:[.,][0-9]+)?)")
_SPACED = re.compile(r"(?<=[0-9])[ '\u2019](?=[0-9]{3}(?![0-9]))")  # Thousands, as in 1 234.
_SPREADSHEET_DAYS = (36_000, 60_000)  # A spreadsheet counts from 1900: about 1998 to 2064.
_LARGEST_NUMBER = 1e19  # Above a Unix time in nanoseconds, and finite in any unit.
_LONGEST_VALUE = 100  # In characters. Some of the patterns take quadratic time.


def cleaned(cell: str) -> str:
    """Return a cell without its padding and typographic forms, or "" if it means unknown."""
    cell = cell.strip()
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip(" \u200b\ufeff")
    if len(cell) > _LONGEST_VALUE:
        return cell[:_LONGEST_VALUE] + "\u2026"  # No reader takes a text with this ellipsis.
    return "" if cell.lower() in _MISSING else cell.removeprefix("'")


def number_reader(column: Column, cells: Cells, delimiter: str) -> Reader:
    """Return a reader for a column's numbers, with the decimal mark that its cells show."""
    marked = ((line, _bare(text)) for line, text in cells if "," in text or "." in text)
    marked = ((line, text) for line, text in marked if _NUMBER.fullmatch(text))
    decimal = _decimal_mark(column, marked, delimiter)
    grouping = "." if decimal == "," else ","

    def read(text: str) -> float:
        if not text.isdigit():
            whole, _, fraction = _bare(text).partition(decimal)
            if grouping in whole and not _GROUPED[grouping].fullmatch(whole):
                raise ValueError
            text = whole.replace(grouping, "") + (f".{fraction}" if fraction else "")
        if "_" in text or not abs(value := float(text)) < _LARGEST_NUMBER:
            raise ValueError
        return value

    return read


def _bare(text: str) -> str:
    """Return a number without the spaces or apostrophes between its thousands."""
    return _SPACED.sub("", text)


def _decimal_mark(column: Column, marked: Iterable[tuple[int, str]], delimiter: str) -> str:
    """Return the point or the comma, as the first cell that reads only one way has it."""
    doubtful = []
    for line, text in marked:
        signs = [sign for sign in text if sign in ".,"]
        if len(set(signs)) == 2:
            return signs[-1]
        if len(signs) > 1:
            return "," if signs[0] == "." else "."
        if not _GROUPED[signs[0]].fullmatch(text):
            return signs[0]
        doubtful.append((line, text))
    # Every such cell reads both ways. Only a point in a file of commas or bars is beyond doubt.
    for line, text in doubtful:
        if "," in text or delimiter == ";":
            raise BadLine(
                line,
                f"{text!r} in {column.title} may be a decimal or thousands.\n"
                "Save the file comma-separated, with decimal points and no thousands marks.",
            )
    return "."


def duration_reader(column: Column, cells: Cells, delimiter: str, *, slurm: bool) -> Reader:
    """Return a reader of seconds. With `slurm`, 05:30 is minutes and seconds, as in sacct."""
    number, unit_s = number_reader(column, cells, delimiter), column.unit_s or 1.0

    def read(text: str) -> float:
        if slurm and re.fullmatch(r"[0-9]{2}:[0-9]{2}(\.[0-9]+)?", text):
            text = f"0:{text}"
        if ":" in text and (clock := _CLOCK.fullmatch(text)):
            days, hours, minutes, seconds = (float(x.replace(",", ".")) for x in clock.groups("0"))
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        return parse_duration(text) if text[-1].isalpha() else number(text) * unit_s

    return read


def instant_reader(column: Column, cells: Cells, delimiter: str) -> Reader:
    """Return a reader of seconds from any origin. A date with no time zone is read as UTC."""
    sample = cells[:: len(cells) // 1000 + 1]  # Up to 1,000, evenly spaced.
    are_compact_dates = not column.unit_s and all(
        COMPACT_DATE.fullmatch(text) for _, text in sample
    )
    dates = [text for _, text in sample if not _is_relative(text)]
    if are_compact_dates or 2 * len(dates) > len(sample):
        return date_reader(column.title, cells)
    read = duration_reader(column, cells, delimiter, slurm=False)
    readings = [(line, value) for line, text in sample if (value := read_or_none(read, text))]
    if column.unit_s or not readings:
        return read
    lines, values = zip(*readings, strict=True)
    # A Unix time in nanoseconds, microseconds or milliseconds.
    per_s = next((n for n in (1e9, 1e6, 1e3) if min(values) > 1e8 * n), 1)
    if per_s > 1:
        return lambda text: read(text) / per_s
    low, high = _SPREADSHEET_DAYS
    if all(low < value < high for value in values) and any(value % 1 for value in values):
        raise BadLine(
            lines[0],
            f"{column.title} may hold seconds, or a spreadsheet's days.\n"
            f"Say which, by naming the column {column.title}_s or {column.title}_days.",
        )
    return read


def _is_relative(text: str) -> bool:
    """Return whether an instant is written as a number or a duration, and not as a date."""
    if text.count(".") == 2 and SHORT_DATE.match(text):
        return False
    return bool(
        _NUMBER.fullmatch(_bare(text))
        or _CLOCK.fullmatch(text)
        or re.fullmatch(r"([0-9.]+ ?(ms|[smhd]) ?)+", text)
    )


def read_or_none(read: Reader, text: str) -> float | None:
    try:
        return read(text)
    except ValueError:
        return None
