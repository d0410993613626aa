"""A service's own log: JSON lines in a rotated file, and readable lines on a terminal."""

import json
import logging
import os
import sys
from collections.abc import Callable
from datetime import datetime
from logging.handlers import RotatingFileHandler

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from gpubus.home.machine import now_s
from gpubus.home.paths import Home, make_private
from gpubus.model.text import printable

Log = FilteringBoundLogger
FILE_BYTES = 8 * 2**20
OLD_FILES = 3


def open_log(home: Home, name: str, *, console: bool, rotate: bool = True) -> Log:
    path = make_private(home.logs) / f"{name}.jsonl"
    file = RotatingFileHandler(path, maxBytes=FILE_BYTES * rotate, backupCount=OLD_FILES)
    logger = logging.Logger(name)
    logger.addHandler(file)
    log: Log = structlog.wrap_logger(
        logger,
        processors=[
            structlog.processors.add_log_level,
            _stamp,
            # As text, and so without the local variables, which may hold a job's environment.
            structlog.processors.format_exc_info,
            *([_console()] if console else []),
            structlog.processors.JSONRenderer(json.dumps, default=str),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG),
    ).bind(node=name)
    return log


def _stamp(logger: object, level: str, event: EventDict) -> EventDict:
    """Makes each line an event, as a run folder has them: `t`, `node`, `event` and its fields."""
    event.setdefault("t", now_s())
    return event


def _console() -> Callable[[object, str, EventDict], EventDict]:
    colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    render = structlog.dev.ConsoleRenderer(
        colors=colors, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
    )

    def echo(logger: object, level: str, event: EventDict) -> EventDict:
        if level == "debug":
            return event
        shown = {
            key: _for_people(key, value) for key, value in event.items() if key not in ("t", "node")
        }
        shown["timestamp"] = f"{datetime.fromtimestamp(event['t']):%H:%M:%S.%f}"[:-3]
        try:  # noqa: SIM105  # A closed terminal must not stop a service.
            print(render(logger, level, shown), file=sys.stderr, flush=True)
        except OSError:
            pass
        return event

    return echo


def _for_people(key: str, value: object) -> object:
    if isinstance(value, float):
        return round(value, 3)
    return printable(value) if isinstance(value, str) and key != "exception" else value
