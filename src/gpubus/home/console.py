"""A service's log as a terminal shows it."""

import os
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any

from structlog.dev import ConsoleRenderer, plain_traceback

from gpubus.model.text import printable


class Console:
    def __init__(self) -> None:
        colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        self._render = ConsoleRenderer(
            colors=colors, sort_keys=False, exception_formatter=plain_traceback
        )

    def show(self, line: dict[str, Any]) -> None:
        shown = {
            key: _for_people(key, value) for key, value in line.items() if key not in ("t", "node")
        }
        shown["timestamp"] = f"{datetime.fromtimestamp(line['t']):%H:%M:%S.%f}"[:-3]
        with suppress(OSError):  # A closed terminal must not stop a service.
            print(self._render(None, line["level"], shown), file=sys.stderr, flush=True)


def _for_people(key: str, value: object) -> object:
    if isinstance(value, float):
        return round(value, 3)
    return printable(value) if isinstance(value, str) and key != "exception" else value
