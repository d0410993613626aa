"""Tables for people. Every cell is plain text, whatever it holds."""

import json
import os
import sys
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from gpubus.model.text import printable
from gpubus.views.rows import STATE_STYLES

LAST_CELLS = 22


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Laid out here because rich's Table takes a minute over a full queue."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header) - 1)]
    on_terminal = sys.stdout.isatty()
    coloured = on_terminal and not os.environ.get("NO_COLOR")
    columns = os.get_terminal_size().columns if on_terminal else 0
    room = columns - sum(widths) - 2 * len(widths)
    if columns and room < LAST_CELLS:  # The widest column gives way. A pipe gets every cell whole.
        widest = widths.index(max(widths))
        given = max(min(LAST_CELLS - room, widths[widest] - LAST_CELLS), 0)
        widths[widest], room = widths[widest] - given, room + given
    for number, row in enumerate(cells):
        parts = [_fitted(cell, width) for cell, width in zip(row, widths, strict=False)]
        parts.append(_fitted(row[-1], room) if room >= 10 else row[-1])
        if coloured and number == 0:
            parts = [_styled(part, "bold") for part in parts]
        elif coloured and "STATE" in header:
            column = header.index("STATE")
            parts[column] = _styled(parts[column], STATE_STYLES.get(row[column], "none"))
        _print("  ".join(parts).rstrip())


def print_fields(fields: dict[str, object]) -> None:
    width = max(map(len, fields))
    for label, value in fields.items():
        if value is not None:
            _print(f"{label:<{width}}  {_cell(value)}")


def _fitted(text: str, cells: int) -> str:
    """Cut from the middle, since the names of a sweep differ at their ends."""
    if cell_len(text) > cells:
        end = text[len(text) - cells // 3 :]
        text = set_cell_size(text, max(cells - 3 - cell_len(end), 0)) + "..." + end
    return set_cell_size(text, cells)


def _styled(text: str, style: str) -> str:
    from rich.style import Style  # Only a terminal needs it.

    return Style.parse(style).render(text)


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


def _print(line: str) -> None:
    encoding = sys.stdout.encoding
    print(line.encode(encoding, "backslashreplace").decode(encoding))
