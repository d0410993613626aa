"""Reads TOML tables into frozen dataclasses whose annotations carry their parsers."""

import dataclasses
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from gpubus.home.files import check_format
from gpubus.home.texts import read_text
from gpubus.messages.limits import MAX_VLAN
from gpubus.messages.members import is_name
from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration

T = TypeVar("T")


class Place(NamedTuple):
    """A table in a file, for saying where a mistake is."""

    path: Path
    table: str = ""
    number: int = 0  # Among the [[tables]] of that name, from 1.

    def of(self, key: str = "") -> str:
        title = f"[[{self.table}]] number {self.number}" if self.number else f"[{self.table}]"
        parts = (str(self.path), self._line_of(key), self.table and title)
        return ", ".join(filter(None, parts))

    def _line_of(self, key: str) -> str:
        """tomllib keeps no line numbers, so this looks for the key under its table's title."""
        table, seen = "", Counter[str]()
        for line, text in enumerate(
            read_text(self.path).split("\n") if self.path.is_file() else (), 1
        ):
            name = re.match(r"\s*(\[*)\s*([\w.-]*)", text.lower())
            if name and name[1]:
                table = name[2]
                seen[table] += 1
            here = table == self.table and self.number in (0, seen[table])
            if name and (
                name[2].partition(".")[0] == key and (here or not self.table)
                if key
                else here and name[1]
            ):
                return f"line {line}"
        return ""


def parse_toml(text: str, path: Path, *, keep_case: bool = False) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
        if not keep_case:
            document = _lowered(document)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not valid TOML: {error}.\nText and durations need quotes, as in "5s".'
        ) from None
    return document


def parse_versioned(text: str, path: Path, newest_format: int) -> dict[str, Any]:
    """A newer file is refused as such, and not for the first key that this release lacks."""
    document = parse_toml(text, path)
    if type(found := document.get("format")) is int:
        check_format(path, found, newest_format)
    return document


def _lowered(value: Any) -> Any:
    """Keys may be in any letter case."""
    if isinstance(value, list):
        return [_lowered(item) for item in value]
    if not isinstance(value, dict):
        return value
    if twice := [key for key, uses in Counter(map(str.lower, value)).items() if uses > 1]:
        raise ValueError(f"{twice[0]} is spelled in two ways")
    return {key.lower(): _lowered(item) for key, item in value.items()}


def read_table(kind: type[T], table: object, place: Place) -> T:
    if not isinstance(table, dict):
        raise InputError(f"{place.of()} must be one table, written with single brackets.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    for key, value in table.items():
        if key not in fields:
            raise InputError(f"{place.of(key)}: unknown key {key!r}.\n{suggestion(key, fields)}")
        values[key] = _read_value(fields[key].type, value, place, key)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory:  # Neither is given.
            raise InputError(f"{place.of()}: {name} is missing.")
    return kind(**values)


def _read_value(kind: Any, value: object, place: Place, key: str) -> object:
    if isinstance(kind, type):
        return read_table(kind, value, Place(place.path, key))
    if get_origin(kind) is tuple:
        title = f"{place.table}.{key}".lstrip(".")
        if not isinstance(value, list):
            raise InputError(
                f"{place.of(key)}: write each {key} as [[{title}]], with double brackets."
            )
        return tuple(
            read_table(get_args(kind)[0], item, Place(place.path, title, number))
            for number, item in enumerate(value, 1)
        )
    try:
        return get_args(kind)[1](value)
    except InputError as error:
        raise InputError(f"{place.of(key)}, {key}: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    import difflib

    known = list(known)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def whole(low: int, high: int = 2**31) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise InputError(f"{value!r} is not a whole number from {low} to {high}.")
        return value

    return parse


vlan_id = whole(1, MAX_VLAN)


def list_of(parse: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    def parse_all(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise InputError(f"{value!r} is not a list.\nPut it in [brackets].")
        return tuple(map(parse, value))

    return parse_all


def one_of(names: Iterable[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        name = str(value).strip().lower()
        if name not in names:
            raise InputError(f"{value!r} is not known.\n{suggestion(name, names)}")
        return name

    return parse


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{value!r} is not true or false, without quotes.")
    return value


def fraction(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(f"{value!r} is not a number from 0 to 1.")
    return float(value)


def interval(value: object) -> float:
    if (seconds := parse_duration(value)) < 0.001:
        raise InputError(f"{value!r} is too short: the least is 1ms.")
    return seconds


def node_name(value: object) -> str:
    if not isinstance(value, str) or not is_name(value):
        raise InputError(f"{value!r} is not a name of up to 64 letters, digits, - and _.")
    return value
