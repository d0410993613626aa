"""Reads TOML tables into frozen dataclasses whose annotations carry their parsers."""

import dataclasses
import difflib
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from gpubus.messages.members import is_name
from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration

T = TypeVar("T")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'{path} is not valid TOML: {error}.\nText and durations need quotes, as in "5s".'
        ) from None


def read_table(kind: type[T], table: object, where: str) -> T:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be one table, written with single brackets.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    for key, value in table.items():
        if key not in fields:
            raise InputError(f"{where}: unknown key {key!r}.\n{suggestion(key, fields)}")
        values[key] = _read_value(fields[key].type, value, where, key)
    for name, field in fields.items():
        if name not in values and field.default is dataclasses.MISSING:
            raise InputError(f"{where}: {name} is missing.")
    return kind(**values)


def _read_value(kind: Any, value: object, where: str, key: str) -> object:
    if isinstance(kind, type):
        return read_table(kind, value, f"{where}, [{key}]")
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise InputError(f"{where}: write each {key} as [[{key}]], with double brackets.")
        return tuple(
            read_table(get_args(kind)[0], item, f"{where}, [[{key}]] number {number}")
            for number, item in enumerate(value, 1)
        )
    try:
        return get_args(kind)[1](value)
    except InputError as error:
        raise InputError(f"{where}, {key}: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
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
