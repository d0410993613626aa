"""Salvages a damaged journal before the scheduler opens it.

Reading every record takes too long for every start. So a start looks only at the pages of a journal
of ordinary size. Whoever finds damage at another time (the doctor, a backup, or a scheduler that
crashes) marks the journal as **suspect**, and the next start then reads all of it.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpubus.home.backups import how_to_restore
from gpubus.home.files import new_database_marker, write_record
from gpubus.home.paths import Home, make_private
from gpubus.home.presence import running
from gpubus.home.salvage_report import SalvageReport, report_path
from gpubus.messages.members import SCHEDULER
from gpubus.messages.recovery import Rollback
from gpubus.model.errors import GpubusError
from gpubus.model.units import counted
from gpubus.runtime.database import Damaged, Unreadable
from gpubus.runtime.head_copy.install import install_parts
from gpubus.runtime.head_copy.layout import copy_privately
from gpubus.services.scheduler.journal.salvage import Salvaged, check_journal, salvage_journal

CHECKED_AT_EVERY_START_BYTES = 64 * 2**20
HOW_TO_SALVAGE = "Run `gpubus restart`, which salvages all that can be read; jobs keep running."
_MOST_RANGES_SHOWN = 8
_TABLES = {
    "environments": "the variables of some jobs, so that `rerun` refuses those",
    "hosts": "what it knew of some hosts",
    "roster": "its list of members, which it gets back from the buses and hosts",
    "sqlite_sequence": "its count of job ids",
    "usage": "some users' recent use of GPUs",
}


def run_on_a_sound_journal(home: Home, run_scheduler: Callable[[], None]) -> None:
    """Run the scheduler. If damage makes it fail, start this process again, to salvage first."""
    if running(home, SCHEDULER):  # The journal is that one's, and this one will be refused.
        run_scheduler()
        return
    was_read_in_full = repair_if_damaged(home)
    try:
        run_scheduler()
    except GpubusError:
        if was_read_in_full:  # So a fault that no salvage mends cannot make a loop.
            mark_as_suspect(home)
            raise
        with suppress(GpubusError):
            if find_damage(home) and _suspect_marker(home).exists():
                os.execv(sys.executable, sys.orig_argv)
        raise


def find_damage(home: Home) -> str | None:
    """Read the whole journal. If it is damaged, mark it as suspect and return the evidence."""
    if new_database_marker(home.journal).exists():
        return None
    try:
        check_journal(home.journal)
    except Damaged as error:
        mark_as_suspect(home)
        return str(error)
    return None


def mark_as_suspect(home: Home) -> None:
    with suppress(OSError):
        _suspect_marker(home).touch(0o600)


def repair_if_damaged(home: Home) -> bool:
    """Salvage the journal if it needs that, and return whether all of it was read."""
    if new_database_marker(home.journal).exists() or not home.journal.exists():
        return False
    is_suspect = _suspect_marker(home).exists()
    try:
        if is_suspect or home.journal.stat().st_size <= CHECKED_AT_EVERY_START_BYTES:
            check_journal(home.journal, records=is_suspect)
    except Unreadable:  # As on a full disk. The scheduler says so itself, if it cannot start.
        return is_suspect
    except Damaged as damage:
        _salvage(home, str(damage))
        return True
    _suspect_marker(home).unlink(missing_ok=True)
    return is_suspect


def _suspect_marker(home: Home) -> Path:
    return Path(f"{home.journal}.suspect")


def _salvage(home: Home, evidence: str) -> None:
    def fill(draft: Home) -> None:
        spare = make_private(draft.state / "damaged") / home.journal.name
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                copy_privately(Path(f"{home.journal}{suffix}"), Path(f"{spare}{suffix}"))
        salvaged = salvage_journal(spare, draft.journal)
        shutil.rmtree(spare.parent)
        if home.rollback_notice.exists():
            copy_privately(home.rollback_notice, draft.rollback_notice)
        elif salvaged.is_rollback():
            write_record(draft.rollback_notice, Rollback(cause="salvage"))
        lines = (evidence, *_account_of(salvaged), f"The damaged file is in {home.set_aside}.")
        write_record(report_path(draft), SalvageReport(at=time.time(), lines=lines))

    try:
        install_parts(home, fill, reason="salvage")
    except Damaged as error:
        raise GpubusError(
            f"{home.journal} is too damaged to salvage: {error}\n"
            f"Restore it {how_to_restore(home)}\n"
            "With no backup, move that file away, and run: gpubus up --replace-lost"
        ) from None


def _account_of(salvaged: Salvaged) -> list[str]:
    lines = [
        f"A new journal has all that could be read, with {counted(salvaged.kept_jobs, 'job')}."
    ]
    for job_ids, noun in (
        (salvaged.lost_finished, "finished job"),
        (salvaged.lost_unfinished, "unfinished job"),
    ):
        if job_ids:
            lines.append(f"It has lost {counted(len(job_ids), noun)}: {_as_ranges(job_ids)}.")
    if salvaged.has_unknown_losses:
        lines.append("It may have lost jobs whose ids cannot be told.")
    lines += [
        f"It has lost {_TABLES.get(table, f'some rows of its table {table}')}."
        for table in salvaged.damaged_tables
    ]
    if len(lines) == 1:
        lines.append("Nothing was lost.")
    if salvaged.is_rollback():
        lines.append(
            "The hosts report what they ran. Submit again any lost job that had not begun."
        )
    return lines


def _as_ranges(job_ids: list[int]) -> str:
    """Return sorted ids as the command line takes them, such as "3, 7-12"."""
    ranges: list[list[int]] = []
    for job_id in job_ids:
        if ranges and ranges[-1][1] == job_id - 1:
            ranges[-1][1] = job_id
        else:
            ranges.append([job_id, job_id])
    words = [str(low) if low == high else f"{low}-{high}" for low, high in ranges]
    if len(words) > _MOST_RANGES_SHOWN:
        words[_MOST_RANGES_SHOWN:] = ["..."]
    return ", ".join(words)
