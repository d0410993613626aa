"""What the salvage of a damaged journal lost, kept beside the new journal for its owner to read."""

from contextlib import suppress
from pathlib import Path

from gpubus.home.files import read_record, write_record
from gpubus.home.paths import Home
from gpubus.messages.records import Finite, Record
from gpubus.model.errors import GpubusError


class SalvageReport(Record, frozen=True, kw_only=True):
    at: Finite
    lines: tuple[str, ...]
    is_told: bool = False  # `up` or `restart` has printed it.


def report_path(home: Home) -> Path:
    return home.journal.with_name("salvaged.json")


def read_report(home: Home) -> SalvageReport | None:
    try:
        return read_record(report_path(home), SalvageReport)
    except GpubusError:
        return None


def untold_lines(home: Home) -> tuple[str, ...]:
    """Return the report's lines the first time that this is called after a salvage."""
    report = read_report(home)
    if report is None or report.is_told:
        return ()
    with suppress(OSError):
        write_record(report_path(home), report._replace(is_told=True))
    return report.lines
