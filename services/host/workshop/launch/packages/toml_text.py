"""Writes the small TOML files that gpubus makes for pixi, and that no person edits.

tomlkit edits people's files elsewhere. A host does without it, since a workshop must import all its
code as it starts, and tomlkit is slow to load.
"""

import json
from collections.abc import Mapping


def toml_text(document: Mapping[str, object]) -> str:
    """Return the document with a line for each key, and with every table inline."""
    return "".join(f"{_inline(key)} = {_inline(value)}\n" for key, value in document.items())


def _inline(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{_inline(key)} = {_inline(each)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    # TOML writes text, numbers and booleans as JSON does, except that it must escape DEL.
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
