"""Prints results as tables, CSV or JSON. A cell's control characters are spelled out."""

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from gpubus.model.text import printable
from gpubus.views.rows import STATE_STYLES

MIN_COLUMN_WIDTH = 22  # What the last column is given, and what another is never cut below.


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], *, is_fitted: bool = False
) -> None:
    """Print a table, cut to fit the terminal unless it `is_fitted`. A pipe gets every cell whole.

    The table is laid out here because rich's Table takes a minute over a full queue.
    """
    cells = [[*map(_cell, header)], *([_cell(value) for value in row] for row in rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header) - 1)]
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    last_width = None  # The last column gets what the others leave, and has no limit in a pipe.
    if not is_fitted and (terminal_width := _terminal_width()):
        last_width = terminal_width - sum(widths) - 2 * len(widths)
        if last_width < MIN_COLUMN_WIDTH:  # The widest column gives way.
            widest = widths.index(max(widths))
            given = max(min(MIN_COLUMN_WIDTH - last_width, widths[widest] - MIN_COLUMN_WIDTH), 0)
            widths[widest] -= given
            last_width += given
    for number, row in enumerate(cells):
        parts = [_fitted(cell, width) for cell, width in zip(row, widths, strict=False)]
        parts.append(
            row[-1] if last_width is None or last_width < 10 else _fitted(row[-1], last_width)
        )
        if coloured and number == 0:
            parts = [_styled(part, "bold") for part in parts]
        elif coloured and "STATE" in header:
            column = header.index("STATE")
            parts[column] = _styled(parts[column], STATE_STYLES.get(row[column], "none"))
        print_line("  ".join(parts).rstrip())


def drop_to_fit(columns: dict[str, list[Any]], spare: Sequence[str]) -> None:
    """Delete `spare` columns, in that order, until the table fits the terminal. A pipe gets all."""
    terminal_width = _terminal_width()
    if not terminal_width:
        return
    widths = {
        title: max(cell_len(_cell(value)) for value in (title, *values))
        for title, values in columns.items()
    }
    last = next(reversed(widths))
    widths[last] = min(widths[last], MIN_COLUMN_WIDTH)  # The last column can be cut.
    for title in spare:
        if sum(widths.values()) + 2 * (len(widths) - 1) > terminal_width:
            del columns[title], widths[title]


def _terminal_width() -> int:
    """Return the width of standard output, or 0 if it has none."""
    return os.get_terminal_size().columns if sys.stdout.isatty() else 0


def print_wide_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table of many columns. On a terminal, those that do not fit go in further tables.

    Each further table starts with the first column again.
    """
    terminal_width = _terminal_width()
    if not terminal_width:
        print_table(header, rows)
        return
    longest = max(terminal_width // 2, MIN_COLUMN_WIDTH)
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [min(max(map(cell_len, column)), longest) for column in zip(*cells, strict=True)]
    tables = [[0]]  # The columns of each.
    for column in range(1, len(header)):
        needed = sum(widths[each] + 2 for each in tables[-1]) + widths[column]
        if needed > terminal_width and len(tables[-1]) > 1:
            tables.append([0])
        tables[-1].append(column)
    for number, columns in enumerate(tables):
        if number:
            print()
        fitted = [[_fitted(row[each], widths[each]).rstrip() for each in columns] for row in cells]
        print_table(fitted[0], fitted[1:], is_fitted=True)


def print_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print CSV in UTF-8, in which a spreadsheet takes no text for a formula."""
    import csv
    import io

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in (header, *rows))
    sys.stdout.flush()
    sys.stdout.buffer.write(text.getvalue().encode())
    sys.stdout.buffer.flush()


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    is_a_number = re.fullmatch(r"[-+]?[0-9]{0,30}\.?[0-9]{1,30}([eE][-+]?[0-9]{1,3})?", text)
    is_a_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not is_a_number
    return f"'{text}" if is_a_formula else text


def print_fields(fields: dict[str, object]) -> None:
    """Print a line for each field that is not None, with the values aligned."""
    width = max(map(len, fields))
    for label, value in fields.items():
        if value is not None:
            print_line(f"{label:<{width}}  {_cell(value)}")


def _fitted(text: str, width: int) -> str:
    """Pad the text to `width`, or cut its middle out: a sweep's names differ at their ends."""
    if cell_len(text) > width:
        end = text[len(text) - width // 3 :]
        text = set_cell_size(text, max(width - 3 - cell_len(end), 0)) + "..." + end
    return set_cell_size(text, width)


def _styled(text: str, style: str) -> str:
    from rich.style import Style  # Only a terminal needs it.

    return Style.parse(style).render(text)


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


def print_line(line: str) -> None:
    """Print a line, and spell out any character that the output's encoding lacks."""
    encoding = sys.stdout.encoding
    print(line.encode(encoding, "backslashreplace").decode(encoding))
