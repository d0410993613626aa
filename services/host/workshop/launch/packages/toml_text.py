"""Writes the small TOML files that gpubus makes for pixi, and that no person edits.

tomlkit edits people's files elsewhere. A host does without it, since a workshop must import all its
code as it starts, and tomlkit is slow to load.
"""

import json
import re
from collections.abc import Mapping


def toml_text(document: Mapping[str, object]) -> str:
    """Return the document. Each top-level table has a title, as pixi looks for `[workspace]`."""
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    lines = _pairs({key: value for key, value in document.items() if key not in tables})
    for title, table in tables.items():
        lines += [f"[{_key(title)}]", *_pairs(table)]
    return "".join(f"{line}\n" for line in lines)


def _pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{_key(key)} = {_inline(value)}" for key, value in table.items()]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _inline(key)


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    # TOML writes text, numbers and booleans as JSON does, except that it must escape DEL.
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
