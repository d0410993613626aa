"""A service's own log: JSON lines in a rotated file, and readable lines on a terminal."""

import json
import logging
import os
import sys
from collections.abc import Callable
from logging.handlers import RotatingFileHandler

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from gpubus.home.paths import Home, make_private
from gpubus.model.text import printable

Log = FilteringBoundLogger
FILE_BYTES = 8 * 2**20
OLD_FILES = 3


def open_log(home: Home, name: str, *, console: bool) -> Log:
    path = make_private(home.logs) / f"{name}.jsonl"
    file = RotatingFileHandler(path, maxBytes=FILE_BYTES, backupCount=OLD_FILES)
    logger = logging.Logger(name)
    logger.addHandler(file)
    log: Log = structlog.wrap_logger(
        logger,
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", utc=False),
            # As text, and so without the local variables, which may hold a job's environment.
            structlog.processors.format_exc_info,
            *([_console()] if console else []),
            structlog.processors.JSONRenderer(json.dumps, default=str),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
    ).bind()
    return log


def _console() -> Callable[[object, str, EventDict], EventDict]:
    colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    render = structlog.dev.ConsoleRenderer(
        colors=colors, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
    )

    def echo(logger: object, level: str, event: EventDict) -> EventDict:
        shown = {
            key: printable(value) if isinstance(value, str) and key != "exception" else value
            for key, value in event.items()
        }
        shown["timestamp"] = event["timestamp"][11:23]
        try:  # noqa: SIM105  # A closed terminal must not stop a service.
            print(render(logger, level, shown), file=sys.stderr, flush=True)
        except OSError:
            pass
        return event

    return echo
