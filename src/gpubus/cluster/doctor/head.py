"""Checks a head's own files: that none is lost or damaged, and that it has a recent backup.

On a standby, it checks the age of the copy instead.
"""

import time
from collections.abc import Iterator

from gpubus.cluster.backup import automatic
from gpubus.cluster.doctor.findings import Finding, failure
from gpubus.cluster.local.backup_timer import EVERY_S
from gpubus.cluster.local.journal_repair import HOW_TO_SALVAGE, find_damage
from gpubus.cluster.local.lost_files import explain, lost_files
from gpubus.home.backups import own_backups
from gpubus.home.files import new_database_marker
from gpubus.home.network import own_network
from gpubus.home.paths import Home
from gpubus.home.presence import SUPERVISOR, all_running, running
from gpubus.home.salvage_report import read_report
from gpubus.home.standby import StandbyFolder
from gpubus.messages.standby import STALE_AFTER_S
from gpubus.model.errors import GpubusError
from gpubus.model.units import format_duration
from gpubus.runtime.database import Unreadable, is_sound
from gpubus.runtime.head_copy.layout import INFO_FILE, read_info

SALVAGE_SHOWN_S = 7 * 86400
LARGEST_SHELF_READ_BYTES = 2**30  # `gpubus backup` reads one of any size.


def examine(home: Home) -> Iterator[Finding]:
    try:
        if home.incoming.exists():
            detail = "a restore or a takeover was interrupted."
            yield Finding("head's files", "fail", detail, "Finish it with: gpubus up")
        elif losses := lost_files(home):
            yield failure("head's files", GpubusError(explain(home, losses)), "")
        elif (network := own_network(home)) and not network.cluster and home.journal.exists():
            yield from _check_databases(home)
            yield _check_backups(home)
        elif (StandbyFolder.of(home).copy / INFO_FILE).exists():
            yield _check_the_standbys_copy(StandbyFolder.of(home))
    except GpubusError as error:
        yield failure("head's files", error, "Mend that file, and run `gpubus restart`.")
    except OSError:  # The check of the home's services says which file cannot be read.
        return


def _check_the_standbys_copy(folder: StandbyFolder) -> Finding:
    made_at = folder.read_freshness().journal_at or read_info(folder.copy).made_at
    age_s = max(time.time() - made_at, 1) // 1
    detail = f"this home is the standby, and its copy of the head is {format_duration(age_s)} old."
    if age_s <= STALE_AFTER_S:
        return Finding("standby", "ok", detail)
    fix = (
        "If the head's machine is dead, make this one the head: gpubus takeover\n"
        "If it is not, `gpubus standby` there says what keeps the copy back."
    )
    return Finding("standby", "warn", detail, fix)


def _check_databases(home: Home) -> Iterator[Finding]:
    try:
        damage = find_damage(home)
        is_shelf_sound = not _is_shelf_to_be_read(home) or is_sound(home.shelf)
    except Unreadable as error:
        yield failure("head's files", error, "")._replace(verdict="warn")
        return
    if damage:
        fix = HOW_TO_SALVAGE if all_running(home) else HOW_TO_SALVAGE.replace("restart", "up")
        yield Finding("head's files", "fail", damage, fix)
    if not is_shelf_sound:
        fix = (
            "Put back the Store of a backup: gpubus restore FILE --only-lost\n"
            f"With none, move {home.shelf.parent} away, and run: gpubus up --replace-lost"
        )
        yield Finding("head's files", "fail", f"{home.shelf} is damaged.", fix)
    report = read_report(home)
    if report and (age_s := time.time() - report.at) < SALVAGE_SHOWN_S:
        detail = f"the journal was salvaged {format_duration(max(age_s, 1) // 1)} ago."
        fix = "\n".join([*report.lines, "Check this machine's disk, which may be failing."])
        yield Finding("head's files", "warn", detail, fix)
    elif not damage and is_shelf_sound:
        yield Finding("head's files", "ok", "its keys are all there, and its journal is sound.")


def _is_shelf_to_be_read(home: Home) -> bool:
    if new_database_marker(home.shelf).exists() or not home.shelf.exists():
        return False
    return home.shelf.stat().st_size <= LARGEST_SHELF_READ_BYTES


def _check_backups(home: Home) -> Finding:
    backups = own_backups(home)
    state = f"the newest is {backups[0].age()} old" if backups else "there is none yet"
    attempt = automatic.last_attempt(home)
    if attempt and attempt.problem:
        why, _, advice = attempt.problem.partition("\n")
        fix = f"{advice}\nThen try again: gpubus backup --automatic".strip()
        return Finding("backups", "warn", f"{state}, and the last try failed: {why}", fix)
    if backups and not automatic.has_changed_since(home, backups[0]):
        return Finding("backups", "ok", f"{state}, and the head has not changed since.")
    if all_running(home) and _is_overdue(home, attempt):
        fix = "Run `gpubus restart`. With no supervisor, have cron run `gpubus backup --automatic`."
        return Finding("backups", "warn", f"{state}, and none is being made.", fix)
    if backups:
        return Finding("backups", "ok", f"{state}: {backups[0].path}")
    return Finding("backups", "ok", f"{state}. A running head makes one every hour.")


def _is_overdue(home: Home, attempt: automatic.Attempt | None) -> bool:
    """Return whether the services have run for two hours in which no backup was tried."""
    first = running(home, SUPERVISOR) or all_running(home)[0]
    ready_at = (home.run / f"{first.name}.pid").stat().st_mtime
    return time.time() - max(ready_at, attempt.at if attempt else 0.0) > 2 * EVERY_S
