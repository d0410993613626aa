"""Changes a scenario's settings from the command line, for `--set` and `--seeds`."""

import copy
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from gpubus.home.tables import suggestion
from gpubus.model.errors import InputError

MAX_SEEDS = 10_000
_LISTS = ("vlan", "router", "host", "client", "job")
_TABLES = ("scheduler", "work")


def parse_setting(text: str) -> tuple[str, list[str]]:
    key, _, values = text.partition("=")
    choices = [value.strip() for value in values.split(",")]
    if not key.strip() or not all(choices):
        raise InputError(f"{text!r} is not KEY=A,B.\nAn example is host.slots=2,4.")
    return key.strip(), choices


def parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r" *([0-9]{1,15})(?:-([0-9]{1,15}))? *", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MAX_SEEDS - len(seeds):
            raise InputError(f"{text!r} is not up to {MAX_SEEDS:,} seeds.\nWrite 1-10, or 1,5,9.")
        seeds += span
    return list(dict.fromkeys(seeds))


def varied(
    document: dict[str, Any], settings: Mapping[str, str], vlans: list[int]
) -> dict[str, Any]:
    """A copy of a scenario's tables with each dotted key set. `vlans` are those that it uses."""
    document = copy.deepcopy(document)
    for key, text in settings.items():
        *path, field = key.split(".")
        if not path and field in (*_LISTS, *_TABLES):
            raise InputError(f"--set {key} names a table.\nName a key in it, as in host.slots.")
        if path[:1] == ["vlan"]:
            declared = document.setdefault("vlan", [])
            declared += [{"id": n} for n in vlans if all(int(v["id"]) != n for v in declared)]
        for table in _tables_at(document, path, key):
            table[field] = _value(text)
    return document


def _tables_at(document: dict[str, Any], path: list[str], key: str) -> list[dict[str, Any]]:
    named = {
        (kind, str(table.get("name", table.get("id")))): table
        for kind in _LISTS
        for table in document.get(kind, ())
    }
    match path:
        case []:
            return [document]
        case [kind] if kind in _TABLES:
            return [document.setdefault(kind, {})]
        case [kind] if kind in _LISTS and document.get(kind):
            return list(document[kind])
        case [kind, name] if (kind, name) in named:
            return [named[kind, name]]
        case [name] if found := [table for (_, each), table in named.items() if each == name]:
            return found
    known = [*_TABLES, *(kind for kind in _LISTS if document.get(kind))]
    known += [f"{kind}.{name}" for kind, name in named if kind != "job"]
    raise InputError(
        f"--set {key}: the scenario has no {'.'.join(path)}.\n{suggestion('.'.join(path), known)}"
    )


def _value(text: str) -> object:
    """A number or a truth value as TOML has them; anything else is text."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    return value if isinstance(value, int | float | str) else text
