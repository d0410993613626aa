"""Writes a backup file of a head, which may be running."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpubus.cluster.backup.archive import Progress, is_archivable, read_archive, write_archive
from gpubus.cluster.local.journal_repair import HOW_TO_SALVAGE, mark_as_suspect
from gpubus.cluster.local.lost_files import ALL_PARTS, check_nothing_is_lost
from gpubus.home.files import locked, sync_folder
from gpubus.home.paths import Home, make_private
from gpubus.model.errors import GpubusError, InputError
from gpubus.runtime.database import CannotWrite, Damaged, reading
from gpubus.runtime.head_copy.layout import CopyInfo, check_copy, head_network, small_files
from gpubus.runtime.head_copy.make import make_copy
from gpubus.services.scheduler.journal.salvage import check_journal

LEAVE_FREE_BYTES = 256 * 2**20  # For the journal. On a small disk, a tenth of it.


class Contents(NamedTuple):
    """What a backup holds."""

    info: CopyInfo
    jobs: int
    unfinished_jobs: int
    snapshots: int = 0
    data_sets: int = 0
    logs: int = 0  # Jobs whose output the Store has.


def write_backup(
    home: Home, path: Path, progress: Progress, *, with_store: bool, may_replace: bool = False
) -> Contents:
    """Write a backup at `path`. That name appears only once the whole file has been read back."""
    check_can_be_backed_up(home, with_store=with_store)
    _check_target(home, path, may_replace=may_replace)
    # The copy is best made in the home, where the Store's packs are linked and take no room.
    needed_bytes = database_bytes(home.journal)
    if with_store:
        needed_bytes += database_bytes(home.shelf)
    place = home.state if spare_bytes(home.state) > needed_bytes else path.parent
    with work_folder(home, place) as folder:
        contents = checked_copy(home, folder, with_store=with_store)
        publish(folder, path, progress, may_replace=may_replace)
    return contents


def check_can_be_backed_up(home: Home, *, with_store: bool) -> None:
    if home.state.exists():
        check_nothing_is_lost(home, [part for part in ALL_PARTS if with_store or part != "store"])
    head_network(home)
    if not (home.journal.exists() and home.settings.exists()):
        raise GpubusError(f"the head in {home.state} has yet to start.\nStart it with: gpubus up")


@contextmanager
def work_folder(home: Home, place: Path) -> Iterator[Path]:
    """Lend an empty, private folder in `place` to one backup or restore of this home at a time."""
    name = ".backup-work" if place == home.state else f".gpubus-backup-{os.urandom(4).hex()}"
    with locked(home.run / "backup.lock"):
        shutil.rmtree(place / name, ignore_errors=True)  # Left by one that was killed.
        try:
            yield make_private(place / name)
        finally:
            shutil.rmtree(place / name, ignore_errors=True)


def checked_copy(home: Home, folder: Path, *, with_store: bool) -> Contents:
    """Copy the head to `folder`. Raise Damaged if the copy shows that the head is damaged."""
    copy = Home(folder, folder)
    try:
        info = make_copy(home, folder, with_store=with_store)
        for name, path in small_files(copy).items():
            if not is_archivable(name):  # No file of gpubus's: an editor's spare copy, perhaps.
                path.unlink()
        check_journal(copy.journal)
        check_copy(folder)
    except Damaged as error:
        evidence = str(error).replace(str(folder), str(home.state))
        if str(home.shelf) in evidence:
            advice = "Add --no-store to save the rest. `gpubus doctor` says how to mend the Store."
        else:
            mark_as_suspect(home)
            advice = HOW_TO_SALVAGE
        raise Damaged(f"{evidence} No backup was made of it.\n{advice}") from None
    return contents_of(copy, info)


def contents_of(copy: Home, info: CopyInfo) -> Contents:
    with reading(copy.journal) as journal:
        jobs, finished = journal.execute("SELECT count(*), count(finished_at) FROM jobs").fetchone()
    contents = Contents(info, jobs=jobs, unfinished_jobs=jobs - finished)
    if not info.has_store:
        return contents
    with reading(copy.shelf) as shelf:
        (logs,) = shelf.execute("SELECT count(DISTINCT job) FROM logs").fetchone()
        if shelf.execute("PRAGMA user_version").fetchone() == (1,):  # It has no data sets.
            (snapshots,) = shelf.execute("SELECT count(*) FROM snapshots").fetchone()
            return contents._replace(snapshots=snapshots, logs=logs)
        sealed = "SELECT count(*) FROM snapshots WHERE state = 'sealed' AND NOT is_data"
        (snapshots,) = shelf.execute(sealed).fetchone()
        (data_sets,) = shelf.execute("SELECT count(root) FROM data_sets").fetchone()
    return contents._replace(snapshots=snapshots, data_sets=data_sets, logs=logs)


def publish(folder: Path, path: Path, progress: Progress, *, may_replace: bool) -> None:
    """Archive the copy in `folder` under a draft's name, verify it, and name it `path`."""
    draft = path.with_name(f".{path.name[:200]}.{os.urandom(4).hex()}.part")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            write_archive(folder, file, progress)
            file.flush()
            os.fsync(file.fileno())
            # So that the check below reads the disk, and not what the kernel remembers of it.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        read_archive(draft, None, progress)
        if not may_replace and os.path.lexists(path):  # It has appeared meanwhile.
            raise _exists_already(path)
        draft.replace(path)
        with suppress(OSError):  # Some file systems of removable disks cannot do this.
            sync_folder(path.parent)
    except OSError as error:
        raise CannotWrite(
            f"cannot write {path}: {error.strerror}.\nFree some space there, or give another place."
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def database_bytes(path: Path) -> int:
    """Return the most that a copy of a database can take."""
    size_bytes = 0
    for each in (path, Path(f"{path}-wal")):
        with suppress(FileNotFoundError):
            size_bytes += each.stat().st_size
    return size_bytes


def spare_bytes(folder: Path) -> int:
    """Return how much a backup may write on this folder's disk, and leave the head enough."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(LEAVE_FREE_BYTES, disk.total // 10)


def _check_target(home: Home, path: Path, *, may_replace: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder.\nName a file, such as {path / 'head.tar.gz'}")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}.\nMake it, or give another place.")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"you cannot make files in {path.parent}.\nGive another place.")
    if not os.path.lexists(path):
        return
    folders = [os.path.realpath(each) for each in (home.state, home.identity)]
    if not path.is_file() or any(map(path.resolve().is_relative_to, folders)):
        raise InputError(
            f"{path} exists, and is in gpubus's home or is no plain file.\nGive another name."
        )
    if not may_replace:
        raise _exists_already(path)


def _exists_already(path: Path) -> InputError:
    return InputError(f"{path} exists already.\nGive another name, or replace it with --force.")
