"""The `--since` option, which takes a date or a duration ago."""

import argparse
import re
import time
from datetime import datetime

from gpubus.cli.arguments import checked
from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration


def add_since(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        type=checked(_instant),
        metavar="T",
        help="only since this long ago, such as 7d, or since a date such as 2026-01-31",
    )


def _instant(text: str) -> float:
    """Return the Unix time of a date, or of a duration ago."""
    if not re.match(r"[0-9]{4}-", text):
        return time.time() - parse_duration(text)
    try:
        instant_s = datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{text!r} is not a date.\nWrite it as 2026-01-31.") from None
    if instant_s > time.time():
        raise InputError(f"{text} is in the future.")
    return instant_s
