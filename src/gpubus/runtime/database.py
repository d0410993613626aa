"""Opens a service's SQLite file so that every commit survives a power cut.

One service writes each database, and a lock on a file beside it refuses a second. Any process may
read meanwhile, as a backup does. A reader sees the database as it was when its transaction began,
and the writer never waits for it.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gpubus.home.files import check_format, new_database_marker
from gpubus.home.machine import network_file_system
from gpubus.home.paths import make_private
from gpubus.model.errors import GpubusError

ROOM_BYTES = 2**20
_LOCK_PATIENCE_MS = 5000
_READER_PATIENCE_S = 2.0
_DISK_FAULTS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
# With these pragmas a small commit is one fsync, and an erased row is overwritten with zeros.
FOR_RECORDS = ("journal_mode = WAL", "secure_delete = ON")
# These are set only on a new file, which keeps them. Setting one is a write, and would fail on a
# full disk.
_LAYOUT = ("page_size = 4096", "auto_vacuum = INCREMENTAL")
# With these pragmas a file that loses its blobs can shrink in place.
FOR_BLOBS = (*_LAYOUT, "journal_mode = WAL", "secure_delete = OFF")


class CannotWrite(GpubusError):
    """The disk is full or failing. The transaction was undone."""


class Unreadable(GpubusError):
    """A database cannot be read just now. That does not show that it is damaged."""


class Damaged(GpubusError):
    """A database is missing or empty, or some of its bytes are wrong."""


class _Writer(sqlite3.Connection):
    """The one connection that may write a database. It holds the writer's lock until it closes."""

    lock: BinaryIO
    must_truncate_log = False

    def close(self) -> None:
        super().close()
        self.lock.close()

    def __del__(self) -> None:
        self.lock.close()


def open_database(
    path: Path, migrations: Sequence[str], pragmas: Sequence[str] = FOR_RECORDS
) -> sqlite3.Connection:
    """Open or create a database, and bring it up to the newest format.

    `migrations[n]` is the SQL that takes format n to n + 1. An older file is backed up first.
    """
    if kind := network_file_system(path):
        raise GpubusError(
            f"{path} is on a network file system ({kind}), where SQLite can lose data.\n"
            "Set GPUBUS_HOME to a folder on a local disk, or unset it."
        )
    make_private(path.parent)
    try:
        try:
            return _open_writer(path, migrations, pragmas)
        except sqlite3.OperationalError as error:
            if not _is_disk_fault(error):
                raise
            # Readers need an index in a file of its own, and a full disk has no room for that.
            # The service must still start, so it keeps the index in memory and lets no reader in.
            return _open_writer(path, migrations, ("locking_mode = EXCLUSIVE", *pragmas))
    except (sqlite3.Error, OSError) as error:
        raise GpubusError(
            f"cannot open {path}: {getattr(error, 'strerror', error)}.\n"
            "It was left as it is. Close whatever has it open, free some disk, or restore it."
        ) from None


def _open_writer(path: Path, migrations: Sequence[str], pragmas: Sequence[str]) -> _Writer:
    with ExitStack() as on_failure:
        lock = on_failure.enter_context(writers_lock(path))
        if not path.exists():
            path.touch(0o600)
        is_new = not path.stat().st_size
        db = sqlite3.connect(path, _LOCK_PATIENCE_MS / 1000, factory=_Writer)
        db.lock = lock
        on_failure.callback(db.close)
        for pragma in (*pragmas, "synchronous = FULL"):
            if is_new or pragma not in _LAYOUT:
                db.execute(f"PRAGMA {pragma}")
        _migrate(db, path, migrations)
        new_database_marker(path).unlink(missing_ok=True)
        on_failure.pop_all()
    return db


def writers_lock(path: Path) -> BinaryIO:
    """Become the only writer of the database at `path`, until the returned file is closed."""
    # Not the database's own file: closing any descriptor of that would drop SQLite's locks on it.
    lock = open(os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600), "rb", buffering=0)  # noqa: SIM115
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise GpubusError(
            f"cannot open {path}: another process is writing it.\n"
            "`gpubus status` shows the services that are running, and `gpubus down` stops them."
        ) from None
    return lock


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Read a database as it is at this instant, whatever its service commits during the block.

    An error of SQLite's, in the block too, is raised as Damaged or Unreadable.
    """
    if not path.exists():
        raise Damaged(f"{path} is missing.")
    if not path.stat().st_size:  # SQLite would take it for new, and delete its write-ahead log.
        raise Damaged(f"{path} is empty.")
    try:
        address = f"{path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(address, _READER_PATIENCE_S, uri=True)) as db:
            db.execute("BEGIN")
            db.execute("SELECT count(*) FROM sqlite_master").fetchone()
            yield db
    except sqlite3.DatabaseError as error:
        raise _explained(path, error) from None


def _explained(path: Path, error: sqlite3.DatabaseError) -> GpubusError:
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    if code == sqlite3.SQLITE_BUSY:
        return Unreadable(
            f"{path} cannot be read while its service runs, since that service is of gpubus 0.3 "
            "or older, or started on a full disk.\nRun `gpubus restart` first; jobs keep running."
        )
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        return Damaged(f"{path} is damaged: {error}.")
    return Unreadable(f"cannot read {path}: {error}.\nCheck that its disk works, and has room.")


def check_pages(db: sqlite3.Connection, path: Path) -> None:
    """Read every page of the database at `path`, and raise Damaged if one is not as it must be."""
    (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise Damaged(f"{path} is damaged: {verdict.splitlines()[-1]}.")


def is_sound(path: Path) -> bool:
    """Return whether a database is there, and no page of it is damaged."""
    try:
        with reading(path) as db:
            check_pages(db, path)
    except Damaged:
        return False
    return True


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """Commit the block's changes, or undo them. A fault of the disk raises CannotWrite."""
    try:
        with db:
            yield
    except sqlite3.OperationalError as error:
        if not _is_disk_fault(error):
            raise
        db.rollback()
        _, _, path = db.execute("PRAGMA database_list").fetchone()
        raise CannotWrite(f"{path}: {error}.") from None
    if isinstance(db, _Writer) and db.must_truncate_log:
        truncate_log(db)


def _is_disk_fault(error: sqlite3.OperationalError) -> bool:
    return error.sqlite_errorcode & 0xFF in _DISK_FAULTS


def has_room(folder: Path) -> bool:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize >= ROOM_BYTES


def give_back_space(db: sqlite3.Connection) -> None:
    """Shrink a database of records and its write-ahead log.

    Both steps need room themselves, so one that fails is left for the next call.
    """
    with suppress(sqlite3.OperationalError):
        (free_pages,) = db.execute("PRAGMA freelist_count").fetchone()
        (pages,) = db.execute("PRAGMA page_count").fetchone()
        if free_pages > pages / 4:
            db.execute("VACUUM")
    truncate_log(db)


def truncate_log(db: sqlite3.Connection) -> None:
    """Empty the write-ahead log. If a reader is using it, a later commit does so instead."""
    is_in_use = False
    db.execute("PRAGMA busy_timeout = 0")
    with suppress(sqlite3.OperationalError):
        is_in_use, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0]
    db.execute(f"PRAGMA busy_timeout = {_LOCK_PATIENCE_MS}")
    if isinstance(db, _Writer):
        db.must_truncate_log = bool(is_in_use)


def _migrate(db: sqlite3.Connection, path: Path, migrations: Sequence[str]) -> None:
    (found,) = db.execute("PRAGMA user_version").fetchone()
    check_format(path, found, len(migrations))
    if 0 < found < len(migrations):
        with closing(sqlite3.connect(f"{path}.format{found}")) as backup:
            db.backup(backup)
    for version, script in enumerate(migrations[found:], found + 1):
        db.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT;")
