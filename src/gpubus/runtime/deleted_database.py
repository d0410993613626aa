"""Saves a database whose file is deleted or replaced while its service runs.

SQLite goes on committing to a file that has lost its name, so the service would acknowledge work
that vanishes when it next stops. The open file is still whole. So the service stops serving, writes
that file back under its name, and exits to be started again.
"""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from gpubus.home.files import sync_folder
from gpubus.model.errors import GpubusError
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell

CHECK_EVERY_S = 1.0


async def serve_until_stopped(
    process: Process, shell: Shell, db: sqlite3.Connection, path: Path
) -> None:
    """Close the shell once the service is told to stop, or its database has lost its name.

    In the second case this closes `db` too, and raises GpubusError.
    """
    folder = _inodes(path.parent)
    files = _inodes(path, Path(f"{path}-wal"))
    while not await process.stops_within(CHECK_EVERY_S) and _inodes(*files) == files:
        pass
    shell.close()
    if _inodes(*files) == files:
        return
    if _inodes(path.parent) != folder:  # Whatever is there now may be another cluster's.
        raise GpubusError(f"{path.parent} was removed or replaced while it was in use.")
    try:
        _write_back(db, path)
    except (sqlite3.Error, OSError) as error:
        raise GpubusError(f"{path} was deleted, and cannot be written back: {error}.") from None
    raise GpubusError(f"{path} was deleted or replaced while it was in use, and is written back.")


def _inodes(*paths: Path) -> dict[Path, int]:
    """Return the inode of each path that exists."""
    found = {}
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            found[path] = path.stat().st_ino
    return found


def _write_back(db: sqlite3.Connection, path: Path) -> None:
    draft = Path(f"{path}.draft")
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    with closing(sqlite3.connect(draft)) as copy:
        db.backup(copy)
    with suppress(FileNotFoundError):
        os.replace(path, f"{path}.replaced")
    db.close()
    for suffix in ("-wal", "-shm"):  # They belong to another file than the draft.
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    draft.replace(path)
    sync_folder(path.parent)
