"""What the standby reads in its copies of the head's two databases. It never changes them."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from gpubus.messages.records import unpack_plain
from gpubus.model.errors import GpubusError
from gpubus.model.units import counted
from gpubus.runtime.database import Damaged, check_pages

MOST_NAMED = 5  # Data sets in one phrase.


class Pack(NamedTuple):
    name: str
    size_bytes: int
    is_urgent: bool = False  # A job's snapshot or checkpoint needs it, and not only a data set.


class JournalAge(NamedTuple):
    """How far a journal has come, as its mark says."""

    commits: int = 0
    rolled_back_at: float = 0.0  # It changes at each rollback that the scheduler notices.

    def follows(self, earlier: "JournalAge") -> bool:
        """Return whether this journal has everything that the earlier one had."""
        return self.rolled_back_at == earlier.rolled_back_at and self.commits >= earlier.commits


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as db:
            yield db
    except sqlite3.Error as error:
        raise Damaged(f"cannot read {path}: {error}.") from None


def check_is_sound(path: Path, name: str) -> None:
    """Refuse a database that came from the head damaged, so that it never replaces a sound one."""
    try:
        with _opened(path) as db:
            check_pages(db, path)
    except Damaged:
        raise GpubusError(
            f"the head's {name} is damaged, so the standby keeps the copy that it had.\n"
            "Run `gpubus doctor` on the head."
        ) from None


def age_of_journal(path: Path) -> JournalAge:
    with _opened(path) as db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'facts'").fetchone():
            return JournalAge()
        row = db.execute("SELECT record FROM facts WHERE name = 'mark'").fetchone()
    mark = unpack_plain(row[0]) if row else {}
    return JournalAge(mark.get("commits", 0), mark.get("rolled_back_at") or 0.0)


def is_an_older_store(shelf: Path, than: Path) -> bool:
    """Return whether a Store lacks what the other had, and what no Store ever forgets.

    That is each user who has stored anything, and the last version of each data set's name.
    """
    users, versions = _never_forgotten(shelf)
    try:
        other_users, other_versions = _never_forgotten(than)
    except Damaged:
        return False
    has_lost_a_version = any(versions.get(name, 0) < last for name, last in other_versions.items())
    return has_lost_a_version or not other_users <= users


def _never_forgotten(shelf: Path) -> tuple[set[str], dict[tuple[str, str], int]]:
    with _opened(shelf) as db:
        users = {user for (user,) in db.execute("SELECT user FROM usage")}
        rows = db.execute("SELECT owner, name, version FROM data_sets")
        return users, {(owner, name): version for owner, name, version in rows}


def packs_of(shelf: Path) -> list[Pack]:
    """Return the packs that have chunks in use, the smallest first."""
    with _opened(shelf) as db:
        rows = db.execute("SELECT name, bytes FROM packs WHERE live_bytes > 0 ORDER BY bytes")
        return [Pack(name, size) for name, size in rows if name.isalnum()]


def packs_of_jobs(shelf: Path) -> set[str]:
    """Return the packs that snapshots and checkpoints need. They are copied before data sets."""
    with _opened(shelf) as db:
        rows = db.execute(
            "SELECT DISTINCT pack FROM snapshots CROSS JOIN uses ON snapshot = snapshots.id"
            " JOIN contents USING (chunk) WHERE state = 'sealed' AND NOT is_data AND pack NOTNULL"
        )
        return {name for (name,) in rows}


def what_needs(shelf: Path, packs: Collection[Pack]) -> list[str]:
    """Return, as phrases, the snapshots and data sets that are not whole without these packs."""
    if not packs:
        return []
    with _opened(shelf) as db:
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("CREATE TEMP TABLE missing (name TEXT PRIMARY KEY)")
        db.executemany("INSERT INTO missing VALUES (?)", ((pack.name,) for pack in packs))
        rows = db.execute(
            "SELECT is_data, owner || '/' || data_sets.name FROM snapshots"
            " LEFT JOIN data_sets ON owner = user AND data_sets.root = snapshots.root"
            " WHERE state = 'sealed' AND EXISTS (SELECT * FROM uses JOIN contents USING (chunk)"
            " WHERE snapshot = snapshots.id AND pack IN missing)"
        ).fetchall()
    names = sorted(name for _, name in rows if name)
    phrases = [f"the data set {name}" for name in names[:MOST_NAMED]]
    if len(names) > MOST_NAMED:
        phrases.append(counted(len(names) - MOST_NAMED, "more data set"))
    if versions := sum(1 for is_data, name in rows if is_data and not name):
        phrases.append(f"{counted(versions, 'earlier version')} of data sets")
    if snapshots := sum(1 for is_data, name in rows if not is_data and not name):
        phrases.append(f"{snapshots:,} of the jobs' snapshots and checkpoints")
    return phrases
