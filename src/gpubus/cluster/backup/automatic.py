"""The backups that a head makes by itself: its journal, keys and settings, without the Store.

The supervisor runs `back_up_if_changed` every hour. The newest few backups are kept, and the first
of each day. A backup still has the variables of jobs that the journal has since erased, so none is
kept for more than a week, except the newest. While the journal is damaged, none is made or deleted.
"""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from gpubus.cluster.backup.archive import no_progress
from gpubus.cluster.backup.make import (
    check_can_be_backed_up,
    checked_copy,
    database_bytes,
    publish,
    spare_bytes,
    work_folder,
)
from gpubus.cluster.local.journal_repair import HOW_TO_SALVAGE, find_damage
from gpubus.home.backups import Backup, backup_path, own_backups
from gpubus.home.clock_log import ClockLog
from gpubus.home.files import read_record, write_record
from gpubus.home.paths import Home, make_private
from gpubus.messages.records import Finite, Record
from gpubus.model.errors import GpubusError
from gpubus.model.units import format_size
from gpubus.runtime.database import CannotWrite, Damaged
from gpubus.runtime.head_copy.layout import small_files

RECENT_KEPT = 4
DAY_S = 86400
KEEP_S = 7 * DAY_S
MOST_OF_THE_DISK = 0.05
MAKING_S = 60  # A backup is dated when it is begun, and the clock's log is read afterwards.


class Attempt(Record, frozen=True, kw_only=True):
    """How the latest automatic backup went."""

    at: Finite
    problem: str | None = None


def last_attempt(home: Home) -> Attempt | None:
    try:
        return read_record(_attempt_path(home), Attempt)
    except GpubusError:
        return None


def back_up_if_changed(home: Home) -> Backup | None:
    """Make a backup unless the newest is up to date, and return it. Then delete the old ones."""
    try:
        check_can_be_backed_up(home, with_store=False)
        with work_folder(home, home.state) as folder:
            made = _back_up(home, folder)
    except (GpubusError, OSError) as error:
        if home.journal.exists():
            _record(home, str(error))
        raise
    _record(home, None)
    return made


def has_changed_since(home: Home, backup: Backup) -> bool:
    paths = [home.journal, *small_files(home).values()]
    log = Path(f"{home.journal}-wal")
    with suppress(FileNotFoundError):
        if log.stat().st_size:  # A reader of a stopped head makes an empty log.
            paths.append(log)
        # Unlike the time of the last write, this time is renewed when an old file is copied back.
        changed_at = max(path.stat().st_ctime for path in paths)
        return changed_at >= backup.made_at or backup.made_at > time.time()
    return True


def worth_keeping(backups: list[Backup], since_at: float, until_at: float) -> list[Backup]:
    """Return those of the backups, given newest first, that are to stay.

    The two dates are the lowest and the highest that the clock has shown in the last week.
    """
    young = [each for each in backups if since_at < each.made_at <= until_at]
    first_of_each_day = {each.made_at // DAY_S: each for each in young}
    kept = {*backups[:1], *young[:RECENT_KEPT], *first_of_each_day.values()}
    return [each for each in backups if each in kept]


def _back_up(home: Home, folder: Path) -> Backup | None:
    for draft in make_private(home.backups).glob(".*.part"):  # Of a backup that was killed.
        draft.unlink()
    backups = own_backups(home)
    needed_bytes = 2 * database_bytes(home.journal)  # For the copy, and for its archive.
    is_needed = not backups or has_changed_since(home, backups[0])
    has_room = spare_bytes(home.backups) > needed_bytes
    made = None
    if is_needed and has_room:
        made_at = checked_copy(home, folder, with_store=False).info.made_at
        made = Backup(made_at, backup_path(home, made_at))
        publish(folder, made.path, no_progress, may_replace=True)
    elif damage := find_damage(home):
        raise Damaged(f"{damage}\n{HOW_TO_SALVAGE}")
    _thin(home)
    if is_needed and not has_room:
        raise CannotWrite(
            f"the disk of {home.state} is too full for a backup, which needs "
            f"{format_size(needed_bytes)}.\nFree some space, as with: gpubus prune"
        )
    return made


def _thin(home: Home) -> None:
    backups = own_backups(home)
    clock_log = ClockLog(home.clock_log("backups"))
    since_at = clock_log.expiry_cutoff(KEEP_S, time.time()) - MAKING_S
    kept = worth_keeping(backups, since_at, clock_log.latest(KEEP_S))
    most_bytes = MOST_OF_THE_DISK * shutil.disk_usage(home.backups).total
    while len(kept) > 1 and sum(each.path.stat().st_size for each in kept) > most_bytes:
        kept.pop()
    for backup in backups:
        if backup not in kept:
            backup.path.unlink()


def _attempt_path(home: Home) -> Path:
    return home.backups / "last-attempt.json"


def _record(home: Home, problem: str | None) -> None:
    with suppress(OSError):
        write_record(_attempt_path(home), Attempt(at=time.time(), problem=problem))
