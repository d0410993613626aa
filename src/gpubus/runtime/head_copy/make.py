"""Copies a head into a folder, while its services go on working.

Each database is copied as it was at one instant, and the two instants must suit each other:

- The Store's instant comes just after the journal's, so it has every snapshot that was pinned.
- The Store must not have dropped a snapshot in between, which a job of the journal may still need.
  So the Store is also read just before the journal, and the two readings are compared.
- The Store's **packs** are files that never change, but it may delete one at any time. They are
  gathered first, as hard links where that is possible, and the few newest once more afterwards.

If the Store was too quick, the copy is tried again, with the packs that it already has.
"""

import os
import sqlite3
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from gpubus.home.files import sync_tree
from gpubus.home.paths import Home, make_private
from gpubus.model.errors import GpubusError
from gpubus.runtime.database import CannotWrite, reading
from gpubus.runtime.head_copy.layout import (
    INFO_FILE,
    CopyInfo,
    copy_privately,
    describe,
    head_network,
    lacks_packs_marker,
    link_or_copy,
    packs_folder,
    packs_of,
    small_files,
    write_info,
)

MOST_TRIES = 50
THE_STORE = "snapshots, data sets and the Store's copies of logs"
LOST_FILES = "some files of snapshots or data sets, which the head's Store had lost"


def make_copy(home: Home, folder: Path, *, with_store: bool = True) -> CopyInfo:
    """Make `folder` a copy of the head in `home`. This blocks, so a service calls it in a thread.

    The folder may hold an earlier copy, whose packs are then used again. The new copy is not
    checked for damage that it has from the head: `check_copy` does that.
    """
    head_network(home)
    copy = Home(folder, folder)
    has_store = with_store and home.shelf.exists()
    try:
        (make_private(folder) / INFO_FILE).unlink(missing_ok=True)
        if has_store:
            made_at = _copy_journal_and_store(home, copy)
            lacks = [LOST_FILES] if lacks_packs_marker(copy).exists() else []
        else:
            made_at = time.time()
            copy_live_database(home.journal, copy.journal)
            lacks = [THE_STORE]
        _copy_small_files(home, copy)
        sync_tree(folder)
        info = describe(home, made_at, has_store=has_store, lacks=lacks)
        write_info(folder, info)
    except OSError as error:
        raise CannotWrite(f"cannot copy the head to {folder}: {error.strerror}.") from None
    return info


def copy_live_database(path: Path, target: Path) -> None:
    """Copy one database page for page. The process that writes it may call this too."""
    with reading(path) as source:
        copy_database(source, target)


def copy_database(source: sqlite3.Connection, target: Path) -> None:
    """Write what `source` reads to a single file, with no write-ahead log beside it."""
    make_private(target.parent)
    for suffix in ("", "-wal", "-shm", "-journal"):
        Path(f"{target}{suffix}").unlink(missing_ok=True)
    target.touch(0o600)
    try:
        with closing(sqlite3.connect(target)) as db:
            db.execute("PRAGMA synchronous = OFF")  # The caller syncs the whole copy at its end.
            source.backup(db)
            # With `writable_schema`, this works even on a copy that is damaged.
            db.executescript("PRAGMA writable_schema = ON; PRAGMA journal_mode = DELETE")
    except sqlite3.OperationalError as error:
        raise CannotWrite(f"cannot write {target}: {error}.") from None


def _copy_small_files(home: Home, copy: Home) -> None:
    files = small_files(home)
    for name, path in small_files(copy).items():
        if name not in files:
            path.unlink()
    for name, path in files.items():
        copy_privately(path, copy.state / name)


def _copy_journal_and_store(home: Home, copy: Home) -> float:
    """Copy the two databases and the packs, and return the time that the copy shows."""
    make_private(copy.shelf.parent)
    gathered = make_private(packs_folder(copy))
    for _ in range(MOST_TRIES):
        with reading(home.shelf) as shelf:
            expected = packs_of(shelf)
        missing_at_first = _gather_packs(home, copy, expected)
        made_at = time.time()
        with (
            reading(home.shelf) as earlier,
            reading(home.journal) as journal,
            reading(home.shelf) as shelf,
        ):
            needed = packs_of(shelf)
            missing = _gather_packs(home, copy, needed)
            # The Store forgets a pack before deleting it. So one that was missing before this
            # instant, and is still needed, was not deleted by the Store.
            if missing <= missing_at_first and snapshots_of(earlier) <= snapshots_of(shelf):
                copy_database(journal, copy.journal)
                copy_database(shelf, copy.shelf)
                for name in set(os.listdir(gathered)) - needed:
                    (gathered / name).unlink()
                lacks_packs_marker(copy).unlink(missing_ok=True)
                if missing:
                    lacks_packs_marker(copy).touch(0o600)
                return made_at
    raise GpubusError(
        "the Store is deleting files faster than they can be copied.\nTry again in a minute."
    )


def _gather_packs(home: Home, copy: Home, names: Collection[str]) -> set[str]:
    """Give the copy the named packs, and return those that the head does not have."""
    missing = set()
    for name in set(names).difference(os.listdir(packs_folder(copy))):
        try:
            link_or_copy(packs_folder(home) / name, packs_folder(copy) / name)
        except FileNotFoundError:
            missing.add(name)
    return missing


def snapshots_of(shelf: sqlite3.Connection) -> set[tuple[str, bytes]]:
    """Return the user and root of each snapshot and data set. A dropped one has no root."""
    return set(shelf.execute("SELECT user, root FROM snapshots WHERE typeof(root) = 'blob'"))
