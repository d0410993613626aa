"""Opens a service's SQLite file so that every commit survives a power cut."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from gpubus.home.files import check_format
from gpubus.home.machine import network_file_system
from gpubus.home.paths import make_private
from gpubus.model.errors import GpubusError


def open_database(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """`migrations[n]` takes format n to n + 1. The file is backed up before any of them."""
    if kind := network_file_system(path):
        raise GpubusError(
            f"{path} is on a network file system ({kind}), where SQLite can lose data.\n"
            "Set GPUBUS_HOME to a folder on a local disk, or unset it."
        )
    make_private(path.parent)
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    try:
        db = sqlite3.connect(path)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # A second writer could corrupt the WAL.
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        _migrate(db, path, migrations)
    except sqlite3.Error as error:
        raise GpubusError(
            f"cannot open {path}: {error}.\n"
            "It was left as it is. Close whatever has it open, free some disk, or restore it."
        ) from None
    return db


def _migrate(db: sqlite3.Connection, path: Path, migrations: Sequence[str]) -> None:
    (found,) = db.execute("PRAGMA user_version").fetchone()
    check_format(path, found, len(migrations))
    if 0 < found < len(migrations):
        with closing(sqlite3.connect(f"{path}.format{found}")) as backup:
            db.backup(backup)
    for version, script in enumerate(migrations[found:], found + 1):
        db.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT;")
