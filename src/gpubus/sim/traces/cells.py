"""Reads numbers, durations and instants. A column's cells together settle what is ambiguous."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from math import isfinite

from dateutil import parser as dates

from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration
from gpubus.sim.traces.headers import Column

Cells = Sequence[tuple[int, str]]  # Each with its line.
Reader = Callable[[str], float]  # Raises ValueError.

_MISSING = {"", "-", "--", "-1", "?", "unknown", "none", "null", "nan", "na", "n/a", "#n/a", "nat"}
_MISSING |= {"unlimited", "partition_limit", "invalid"}
_GROUPED = {sign: re.compile(rf"-?[1-9][0-9]{{0,2}}(\{sign}[0-9]{{3}})+") for sign in ".,"}
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9][0-9.,]*([eE][-+]?[0-9]+)?")
_CLOCK = re.compile(r"(?:([0-9]+)(?:-| days?,? ))?([0-9]+):([0-9]{2}):([0-9]{2}(?:[.,][0-9]+)?)")
_SLASHED = re.compile(r"([0-9]{1,2})([/.-])([0-9]{1,2})\2[0-9]{2,4}\b")
_SPACED = re.compile(r"(?<=[0-9])[ '\u2019](?=[0-9]{3}(?![0-9]))")  # Thousands, as in 1 234.
_EPOCH_MS = 1e11
_SPREADSHEET_DAYS = (36_000, 60_000)


def cleaned(cell: str) -> str:
    cell = cell.strip()
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip(" \u200b\ufeff")
    return "" if cell.lower() in _MISSING else cell.removeprefix("'")


def number_reader(column: Column, cells: Cells, delimiter: str) -> Reader:
    marked = ((line, _bare(text)) for line, text in cells if "," in text or "." in text)
    marked = ((line, text) for line, text in marked if _NUMBER.fullmatch(text))
    decimal = _decimal_mark(column, marked, delimiter)
    grouping = "." if decimal == "," else ","

    def read(text: str) -> float:
        if not text.isdigit():
            whole, _, rest = _bare(text).partition(decimal)
            if grouping in whole and not _GROUPED[grouping].fullmatch(whole):
                raise ValueError
            text = whole.replace(grouping, "") + (rest and f".{rest}")
        if "_" in text or not isfinite(value := float(text)):
            raise ValueError
        return value

    return read


def _bare(text: str) -> str:
    return _SPACED.sub("", text)


def _decimal_mark(column: Column, marked: Iterable[tuple[int, str]], delimiter: str) -> str:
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
            raise InputError(
                f", line {line}: {text!r} in {column.title} may be a decimal or thousands.\n"
                "Save the file comma-separated, with decimal points and no thousands marks."
            )
    return "."


def duration_reader(column: Column, cells: Cells, delimiter: str, *, slurm: bool) -> Reader:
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
    """Seconds from any origin. A date with no time zone is read as UTC."""
    sample = cells[:: len(cells) // 1000 + 1]
    if 2 * sum(not _is_relative(text) for _, text in sample) > len(sample):
        return _date_reader(column, cells)
    read = duration_reader(column, cells, delimiter, slurm=False)
    values = [(line, value) for line, text in sample if (value := _tried(read, text))]
    if column.unit_s or not values:
        return read
    if all(value > _EPOCH_MS for _, value in values):
        return lambda text: read(text) / 1000
    low, high = _SPREADSHEET_DAYS
    if all(low < value < high for _, value in values) and any(value % 1 for _, value in values):
        raise InputError(
            f", line {values[0][0]}: {column.title} may hold seconds, or a spreadsheet's days.\n"
            f"Say which, by naming the column {column.title}_s or {column.title}_days."
        )
    return read


def _is_relative(text: str) -> bool:
    if text.isdigit():
        return not re.fullmatch(r"(19|20)[0-9]{12}", text)  # Not 20171009070155.
    if text.count(".") == 2 and _SLASHED.match(text):
        return False
    return bool(
        _NUMBER.fullmatch(_bare(text))
        or _CLOCK.fullmatch(text)
        or re.fullmatch(r"([0-9.]+ ?(ms|[smhd]) ?)+", text)
    )


def _tried(read: Reader, text: str) -> float | None:
    try:
        return read(text)
    except ValueError:
        return None


def _date_reader(column: Column, cells: Cells) -> Reader:
    day_first = _day_comes_first(column, cells)

    def read(text: str) -> float:
        try:
            instant = datetime.fromisoformat(text)
        except ValueError:
            if _is_relative(text):
                raise
            instant = _parse_date(text, day_first and bool(_SLASHED.match(text)))
        return instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()

    return read


def _parse_date(text: str, day_first: bool) -> datetime:
    text = re.sub(
        r"^([0-9]{4})[\u5e74.]\s*([0-9]+)[\u6708.]\s*([0-9]+)[\u65e5.]?", r"\1-\2-\3 ", text
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A zone's unknown name shifts every row alike.
        try:
            instant = dates.parse(text, dayfirst=day_first, default=datetime(1, 1, 1))
        except OverflowError:
            raise ValueError from None
    if instant.year == 1:
        raise ValueError
    return instant


def _day_comes_first(column: Column, cells: Cells) -> bool:
    found = [(line, match) for line, text in cells if (match := _SLASHED.match(text))]
    day_first = [line for line, match in found if int(match[1]) > 12 or match[2] == "."]
    month_first = [line for line, match in found if int(match[3]) > 12]
    if day_first and month_first:
        line = max(day_first[0], month_first[0])
        problem = "has its day and month the other way round from an earlier row"
    elif day_first or month_first or len({(m[1], m[3]) for _, m in found}) <= 1:
        return bool(day_first)  # Within one day, the order changes nothing.
    else:
        line, problem = found[0][0], "may have the day or the month first"
    raise InputError(
        f", line {line}: {column.title} {problem}.\nWrite dates as 2024-02-01 13:00:00."
    )
