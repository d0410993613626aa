"""Finds damage in a journal, and copies whatever can still be read to a new one.

SQLite notices a page that is not as it must be only when a query comes to it, and never notices
wrong bytes inside a value. So a row counts as readable only if its record can be unpacked too.

A table is read in the order of its row ids. When that fails, the reading goes on from the next id
that can be reached, so a damaged page costs only its own rows. The index `jobs_by_end` lies on
other pages than the jobs do, and so it can say which jobs were lost, and whether they had finished.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpubus.home.files import check_format
from gpubus.messages.audit import AuditEntry
from gpubus.messages.hosts import Inventory
from gpubus.messages.jobs import Job
from gpubus.messages.members import Roster
from gpubus.messages.records import unpack, unpack_plain
from gpubus.runtime.database import Damaged, check_pages, open_database, reading, transaction
from gpubus.services.scheduler.journal.changes import JobsDoomed
from gpubus.services.scheduler.journal.command_records import JobCommand
from gpubus.services.scheduler.journal.models import Models, digest_of
from gpubus.services.scheduler.journal.records import unpack_jobs
from gpubus.services.scheduler.journal.speed_records import CommandRuns
from gpubus.services.scheduler.journal.sqlite import MIGRATIONS
from gpubus.services.scheduler.journal.stray_pages import rows_on_stray_pages

# No job runs twice, and no id is given out again, for want of a row of these tables. A job
# that needs a lost environment or model is counted as lost itself.
_DISPENSABLE = frozenset(
    {"audit", "commands", "environments", "models", "pruned", "speeds", "usage"}
)
_MOST_IDS_SKIPPED = 2**24  # After so many unreadable ids in a row, the table has no more.
_BAD_RECORD = (ValueError, TypeError, KeyError, AttributeError)


class Salvaged(NamedTuple):
    """What a salvage could and could not read."""

    kept_jobs: int
    lost_finished: list[int]
    lost_unfinished: list[int]
    has_unknown_losses: bool  # Jobs may be lost beyond those two lists.
    damaged_tables: list[str]  # Those with lost rows, other than the table of jobs.

    def is_rollback(self) -> bool:
        """Return whether the scheduler must ask its hosts about what the journal has lost."""
        needed_tables = set(self.damaged_tables) - _DISPENSABLE
        return bool(self.lost_unfinished or self.has_unknown_losses or needed_tables)


class _Index(NamedTuple):
    """What could be read of `jobs_by_end`."""

    has_finished: dict[int, bool]  # By job id.
    is_whole: bool


def check_journal(path: Path, *, records: bool = True) -> None:
    """Raise Damaged unless every page is sound, and with `records` every record too."""
    with reading(path) as db:
        _format_of(db, path)
        check_pages(db, path)
        if not records:
            return
        try:
            models = Models(db)
            rows = db.execute("SELECT record FROM jobs")
            for _ in unpack_jobs(models.whole(record) for (record,) in rows):
                pass
        except _BAD_RECORD:
            raise Damaged(f"{path} is damaged: a job's record cannot be read.") from None
        db.row_factory = sqlite3.Row
        for table in _CHECKS.keys() & _tables_of(db):
            if not all(_is_sound(table, row) for row in db.execute(f"SELECT * FROM {table}")):
                raise Damaged(f"{path} is damaged: a record of its {table} cannot be read.")


def salvage_journal(damaged: Path, target: Path) -> Salvaged:
    """Write a new journal at `target`. `damaged` must be a spare copy, since SQLite may change it.

    Raise Damaged if not even the list of its tables can be read.
    """
    with ExitStack() as stack:
        old = stack.enter_context(closing(sqlite3.connect(damaged)))
        old.row_factory = sqlite3.Row
        try:
            old.execute("PRAGMA writable_schema = ON")  # So that a file that was cut short opens.
            found_format = _format_of(old, damaged)
            has_tables = "jobs" in _tables_of(old)
        except sqlite3.DatabaseError:
            has_tables = False
        if not has_tables:
            raise Damaged("the list of its tables cannot be read.")
        new = stack.enter_context(closing(open_database(target, MIGRATIONS[:found_format])))
        stack.enter_context(transaction(new))
        models = Models(new)
        # The jobs come last, because a job's record is sound only if its model has been copied.
        tables = [*sorted(_tables_of(new) - {"jobs"}), "jobs"]
        damaged_tables = [table for table in tables if not _copy(old, new, table, models)]
        index = _read_index(old)
        last_id = _last_job_id(old)
        old.close()
        if "jobs" in damaged_tables:
            for row in rows_on_stray_pages(damaged, "jobs", known_ids=_job_ids(new)):
                _insert(new, "jobs", row, models)
        return _settle(new, damaged_tables, index, last_id)


def _format_of(db: sqlite3.Connection, path: Path) -> int:
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    check_format(path, found, len(MIGRATIONS))
    return found


def _tables_of(db: sqlite3.Connection) -> set[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return {name for (name,) in db.execute(query)}


def _settle(
    new: sqlite3.Connection, damaged_tables: list[str], index: _Index, last_id: int | None
) -> Salvaged:
    """Make the new journal's tables agree with each other, and return what it has lost."""
    if "environments" in damaged_tables:  # Without its variables, a job would be another job.
        new.execute(
            "DELETE FROM jobs"
            " WHERE finished_at IS NULL AND env NOT IN (SELECT digest FROM environments)"
        )
    kept = _job_ids(new)
    lost = sorted(index.has_finished.keys() - kept)
    new.execute("DELETE FROM sqlite_sequence WHERE name = 'jobs'")
    new.execute(
        "INSERT INTO sqlite_sequence VALUES ('jobs', ?)", (max([last_id or 0, *kept, *lost]),)
    )
    may_have_lost_jobs = "jobs" in damaged_tables or "environments" in damaged_tables
    other_tables = [table for table in damaged_tables if table != "jobs"]
    if last_id is None:
        other_tables.append("sqlite_sequence")
    return Salvaged(
        kept_jobs=len(kept),
        lost_finished=[job_id for job_id in lost if index.has_finished[job_id]],
        lost_unfinished=[job_id for job_id in lost if not index.has_finished[job_id]],
        has_unknown_losses=may_have_lost_jobs and not index.is_whole,
        damaged_tables=other_tables,
    )


def _job_ids(db: sqlite3.Connection) -> set[int]:
    return {job_id for (job_id,) in db.execute("SELECT id FROM jobs")}


def _copy(old: sqlite3.Connection, new: sqlite3.Connection, table: str, models: Models) -> bool:
    """Copy a table's readable rows, and return whether those were all."""
    is_whole = True
    for row in _rows(old, table):
        if row is None or not _insert(new, table, row, models):
            is_whole = False
    return is_whole


def _insert(new: sqlite3.Connection, table: str, row: sqlite3.Row, models: Models) -> bool:
    """Add a row that has its row id in front, unless it is unsound. Return whether it was added."""
    if not (_is_a_sound_job(row, models) if table == "jobs" else _is_sound(table, row)):
        return False
    _, *values = row
    try:
        new.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)
    except sqlite3.IntegrityError:
        return False
    return True


def _rows(db: sqlite3.Connection, table: str) -> Iterator[sqlite3.Row | None]:
    """Yield each row with its row id in front, and None wherever some cannot be read."""
    # One row at a time: a cursor reads ahead, and would lose the last good row before a fault.
    query = f"SELECT rowid AS row_id, * FROM {table} WHERE rowid >= ? ORDER BY rowid LIMIT 1"
    last_id = _last_row_id(db, table)
    next_id = 0
    while next_id <= last_id:
        try:
            row = db.execute(query, (next_id,)).fetchone()
        except sqlite3.DatabaseError:
            yield None
            next_id += 1
            continue
        if row is None:
            return
        yield row
        next_id = max(next_id, row["row_id"]) + 1


def _last_row_id(db: sqlite3.Connection, table: str) -> int:
    """Return the id after which to give up on a table whose last page may be unreadable."""
    if table == "jobs" and (last_id := _last_job_id(db)):
        return last_id
    with suppress(sqlite3.DatabaseError):
        return int(db.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] or 0)
    # A row takes several bytes at least, so this covers a table from which few were deleted.
    (pages,) = db.execute("PRAGMA page_count").fetchone()
    return min(int(pages) * 100, _MOST_IDS_SKIPPED)


def _last_job_id(db: sqlite3.Connection) -> int | None:
    """Return the last id that was given out, or None if that cannot be read."""
    try:
        row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").fetchone()
        return int(row[0]) if row else 0
    except (sqlite3.DatabaseError, *_BAD_RECORD):
        return None


def _read_index(db: sqlite3.Connection) -> _Index:
    has_finished: dict[int, bool] = {}
    try:
        for job_id, finished_at in db.execute(
            "SELECT id, finished_at FROM jobs INDEXED BY jobs_by_end ORDER BY finished_at"
        ):
            has_finished[job_id] = finished_at is not None
    except sqlite3.DatabaseError:
        return _Index(has_finished, is_whole=False)
    return _Index(has_finished, is_whole=True)


_CHECKS: dict[str, Callable[[sqlite3.Row], Any]] = {
    "models": lambda row: digest_of(row["record"]) == row["digest"],
    "environments": lambda row: hashlib.sha256(row["env"]).digest() == row["digest"],
    "hosts": lambda row: unpack(Inventory, row["inventory"]) is not None,
    "facts": lambda row: isinstance(unpack_plain(row["record"]), dict),
    "commands": lambda row: unpack(JobCommand, row["record"]).number == row["number"],
    "dooms": lambda row: unpack(JobsDoomed, row["record"]) is not None,
    "speeds": lambda row: unpack(CommandRuns, row["record"]).key == row["key"],
    "audit": lambda row: unpack(AuditEntry, row["record"]) is not None,
    "roster": lambda row: unpack(Roster, row["record"]) is not None,
}


def _is_a_sound_job(row: sqlite3.Row, models: Models) -> bool:
    try:
        return bool(unpack(Job, models.whole(row["record"])).id == row["id"])
    except _BAD_RECORD:
        return False


def _is_sound(table: str, row: sqlite3.Row) -> bool:
    try:
        return table not in _CHECKS or bool(_CHECKS[table](row))
    except _BAD_RECORD:
        return False
