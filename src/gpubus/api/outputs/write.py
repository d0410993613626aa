"""Puts fetched files in a folder, without destroying anything there or following a link.

Once a job is fetched its host may delete its outputs, so any file here may be an only copy. When
an output's name is taken, what has the name decides what happens:

- The same content stays, and serves both.
- This job's own earlier version, untouched since it was fetched, is replaced.
- The version that the job's snapshot had moves to `.gpubus.earlier/`, and the output takes the
  name. Under `gpubus run`, so does the untouched result of any job that came before this one.
- Anything else stays, and the output goes beside it as `NAME.job7`.

Fetches run side by side with no lock, even from two machines. That is safe because a file takes a
name only if the name is free, and leaves one only by a rename that is checked afterwards.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from gpubus.api.cache import Delivered, Deliveries, Origin
from gpubus.api.outputs.partial_files import PartialFile, copy_mode_and_time
from gpubus.home import folders
from gpubus.home.paths import Home
from gpubus.messages import trees
from gpubus.messages.files import CHUNK_BYTES, Entry, Output
from gpubus.messages.leftovers import EARLIER_FOLDER, is_within

TRIES_FOR_A_NAME = 5  # Other fetches may take a name each time that it is freed.


class Diversion(NamedTuple):
    """A file that is not at `path`, because two files wanted that name."""

    path: bytes
    instead: bytes
    other_job: int | None  # The other job that wrote `path`, where that is known.


class OutputWriter:
    """Receives in the folder `top` the outputs of one `attempt`: a job's id, and which try.

    `over_other_jobs` is for `gpubus run`, whose results take the names of earlier jobs' results.
    """

    def __init__(
        self,
        home: Home,
        top: bytes,
        attempt: tuple[int, int],
        *,
        over_other_jobs: bool,
        origin: Origin | None = None,
    ) -> None:
        self.written: list[bytes] = []
        self.set_aside: list[Diversion] = []  # Outputs that went beside their names.
        self.moved_away: list[Diversion] = []  # Files that made way for outputs.
        self._top = top
        self._attempt = attempt
        self._job_id = attempt[0]
        self._origin = origin
        self._over_other_jobs = over_other_jobs
        self._deliveries = Deliveries(home, top)
        self._partials: dict[bytes, PartialFile] = {}
        self._new_folders: set[bytes] = set()  # Those that were not here before this fetch.
        self._new_files: set[bytes] = set()  # Those whose names were free before this fetch.

    def close(self) -> None:
        while self._partials:
            self._partials.popitem()[1].close()
        self._deliveries.save()

    def prepare(self, wanted_folders: Iterable[bytes]) -> None:
        """Make the top folder, and note which of the folders to be written in are new."""
        os.makedirs(self._top, exist_ok=True)
        for path in wanted_folders:
            if not os.path.lexists(os.path.join(self._top, path)):
                self._new_folders.add(path)

    def take_back(self, paths: set[bytes]) -> set[bytes]:
        """Delete those of these files and folders that this fetch has added, and return them."""
        doomed = paths & (self._new_folders | self._new_files)
        if not doomed:
            return doomed
        for path in self._new_files:
            if is_within(path, doomed):
                with suppress(OSError), folders.parent_of(self._top, path) as (folder, name):
                    here = os.lstat(name, dir_fd=folder)
                    if self._is_own(self._deliveries.of(path, here)):
                        self._remove(folder, path, here, keep_in=None)
        for path in sorted(self._new_folders, reverse=True):  # A folder comes after what it holds.
            if is_within(path, doomed):
                with suppress(OSError), folders.parent_of(self._top, path) as (folder, name):
                    os.rmdir(name, dir_fd=folder)
        self.written = [path for path in self.written if not is_within(path, doomed)]
        return doomed

    def withdraw(self, path: bytes) -> None:
        """Move a file that the job no longer has to EARLIER_FOLDER, unless it was edited here."""
        with suppress(OSError), folders.parent_of(self._top, path) as (folder, name):
            here = os.lstat(name, dir_fd=folder)
            delivered = self._deliveries.of(path, here)
            if delivered and self._is_own(delivered) and not delivered.is_shared:
                self._remove(folder, path, here, keep_in=self._earlier_folder(self._job_id))

    def has(self, entry: Entry) -> bool:
        """Return whether an earlier fetch has brought this very output.

        A size and a time do not prove that: the jobs of a sweep often agree in both.
        """
        for path in (entry.path, self._path_beside(entry.path)):
            with suppress(OSError), folders.parent_of(self._top, path) as (folder, name):
                here = os.lstat(name, dir_fd=folder)
                if entry.kind == "folder":
                    return path == entry.path and stat.S_ISDIR(here.st_mode)
                if not self._is_own(self._deliveries.of(path, here)):
                    continue
                if entry.kind == "link":
                    return os.readlink(name, dir_fd=folder) == entry.content
                if (here.st_size, here.st_mtime_ns) == (entry.size, entry.mtime_ns):
                    return True
        return False

    def received_bytes(self, entry: Entry) -> int:
        """Return how much of this file an interrupted fetch has brought."""
        return self._partial(entry).received_bytes()

    def write(self, entry: Entry, offset: int, data: bytes) -> None:
        self._partial(entry).write(offset, data)

    def suspend(self, entry: Entry) -> None:
        """Close this file, and keep what has been received of it for a later fetch."""
        if partial := self._partials.pop(entry.path, None):
            partial.close()

    def abandon(self, entry: Entry) -> None:
        """Delete what has been received of this file."""
        if partial := self._partials.pop(entry.path, None):
            with suppress(OSError), folders.parent_of(self._top, entry.path) as (folder, _):
                os.unlink(partial.name, dir_fd=folder)
            partial.close()

    def finish(self, output: Output) -> None:
        """Give a name to an output that has been received in full."""
        entry = output.entry
        if entry.kind == "folder":  # Opening the parent of a name inside it makes the folder.
            with folders.parent_of(self._top, entry.path + b"/x", make=True):
                return
        with folders.parent_of(self._top, entry.path, make=True) as (folder, _):
            if entry.kind == "link":
                received = _private_name()
                os.symlink(entry.content, received, dir_fd=folder)
            else:
                self._partial(entry).seal()
                received = self._partial(entry).name
            for path in self._paths_for(entry.path):
                if self._deliver(output, folder, received, path):
                    break
            self.suspend(entry)
            self.written.append(path)
            if path != entry.path:
                holder = self._job_that_wrote(folder, entry.path)
                self.set_aside.append(Diversion(path=entry.path, instead=path, other_job=holder))

    def _partial(self, entry: Entry) -> PartialFile:
        if entry.path not in self._partials:
            source = b"%r %r" % (self._attempt, self._origin and self._origin.submitted_at)
            with folders.parent_of(self._top, entry.path, make=True) as (folder, _):
                self._partials[entry.path] = PartialFile(folder, entry, source)
        return self._partials[entry.path]

    def _path_beside(self, path: bytes) -> bytes:
        return b"%s.job%d" % (path, self._job_id)

    def _paths_for(self, path: bytes) -> Iterator[bytes]:
        yield path
        yield from _numbered(self._path_beside(path))

    def _deliver(self, output: Output, folder: int, received: bytes, path: bytes) -> bool:
        """Put the received file at `path`. Return False if what is there has to stay."""
        name = os.path.basename(path)
        status = os.lstat(received, dir_fd=folder)
        for tries in range(TRIES_FOR_A_NAME):
            if _move_if_free(folder, received, folder, name):
                if tries == 0:
                    self._new_files.add(path)
                self._remember(path, status, is_shared=False)
                return True
            with suppress(FileNotFoundError):  # Another fetch has moved what was there.
                here = os.lstat(name, dir_fd=folder)
                delivered = self._deliveries.of(path, here)
                if delivered and self._is_own(delivered) and not delivered.is_shared:
                    self._remove(folder, path, here, keep_in=None)
                    continue
                content = _fingerprint(folder, name)
                if content and content == _fingerprint(folder, received):
                    self._share(output.entry, folder, path, here)
                    os.unlink(received, dir_fd=folder)
                    return True
                is_from_snapshot = content is not None and content == output.was
                if not self._make_way(output, folder, path, here, is_from_snapshot):
                    return False
        return False

    def _is_own(self, delivered: Delivered | None) -> bool:
        """Tell whether an earlier fetch of this very attempt made the delivery."""
        if delivered is None or delivered.attempt != self._attempt:
            return False
        if delivered.origin is None or self._origin is None:
            return True
        return delivered.origin.submitted_at == self._origin.submitted_at

    def _is_from_an_earlier_job(self, delivered: Delivered) -> bool:
        if delivered.origin is None or self._origin is None:
            return True
        return delivered.origin.came_before(self._origin)

    def _job_that_wrote(self, folder: int, path: bytes) -> int | None:
        """Return the other job whose untouched result is at `path`, if there is one."""
        with suppress(FileNotFoundError):
            delivered = self._deliveries.of(path, os.lstat(os.path.basename(path), dir_fd=folder))
            if delivered and delivered.job_id != self._job_id:
                return delivered.job_id
        return None

    def _share(self, entry: Entry, folder: int, path: bytes, here: os.stat_result) -> None:
        """Count the file that is here as this job's too, and give it the output's mode and time."""
        if entry.kind == "file":
            with folders.reader_of(os.path.basename(path), folder) as file:
                if not _is_same_file(os.fstat(file.fileno()), here):
                    return  # Another fetch has just moved it to EARLIER_FOLDER.
                with suppress(PermissionError):  # It belongs to another user.
                    copy_mode_and_time(entry, file.fileno())
                os.fsync(file.fileno())
                here = os.fstat(file.fileno())
        self._remember(path, here, is_shared=True)

    def _remember(self, path: bytes, status: os.stat_result, *, is_shared: bool) -> None:
        delivered = Delivered(
            attempt=self._attempt,
            size=status.st_size,
            mtime_ns=status.st_mtime_ns,
            origin=self._origin,
            is_shared=is_shared,
        )
        self._deliveries.add(path, delivered)

    def _make_way(
        self, output: Output, folder: int, path: bytes, here: os.stat_result, is_from_snapshot: bool
    ) -> bool:
        """Move the file at `path` to EARLIER_FOLDER, if the output supersedes it."""
        delivered = self._deliveries.of(path, here)
        if self._is_own(delivered):
            is_superseded = True
        elif path != output.entry.path:
            is_superseded = False
        elif delivered:
            may_replace = is_from_snapshot or self._over_other_jobs
            is_superseded = may_replace and self._is_from_an_earlier_job(delivered)
        else:
            is_superseded = is_from_snapshot
        if not is_superseded:
            return False
        owner = self._job_that_wrote(folder, path)
        try:
            self._remove(folder, path, here, keep_in=self._earlier_folder(owner), owner=owner)
        except OSError:  # It cannot be kept, so it stays where it is.
            return False
        return True

    def _earlier_folder(self, owner: int | None) -> bytes:
        name = b"before-%d" % self._job_id if owner is None else b"%d" % owner
        return os.path.join(EARLIER_FOLDER, name)

    def _remove(
        self,
        folder: int,
        path: bytes,
        expected: os.stat_result,
        *,
        keep_in: bytes | None,
        owner: int | None = None,
    ) -> None:
        """Free the name `path` if it is still the `expected` file's, which is kept or deleted."""
        name = os.path.basename(path)
        taken = _private_name()
        try:
            if not _is_same_file(os.lstat(name, dir_fd=folder), expected):
                return
            os.rename(name, taken, src_dir_fd=folder, dst_dir_fd=folder)
            if not _is_same_file(os.lstat(taken, dir_fd=folder), expected):
                return
            if keep_in is None:
                os.unlink(taken, dir_fd=folder)
            else:
                self._keep(folder, taken, path, keep_in, owner)
        except FileNotFoundError:
            pass
        finally:  # The file may be another fetch's newer one, or may not have reached its place.
            with suppress(FileNotFoundError):
                if not _move_if_free(folder, taken, folder, name):
                    self._keep(folder, taken, path, self._earlier_folder(None), None)

    def _keep(
        self, folder: int, taken: bytes, path: bytes, keep_in: bytes, owner: int | None
    ) -> None:
        """Move the file `taken`, which was at `path`, to a free name in the folder `keep_in`."""
        _make_earlier_folder(self._top)
        for kept in _numbered(os.path.join(keep_in, path)):
            with folders.parent_of(self._top, kept, make=True) as (into, name):
                if _move_if_free(folder, taken, into, name):
                    self.moved_away.append(Diversion(path=path, instead=kept, other_job=owner))
                    return


def _make_earlier_folder(top: bytes) -> None:
    """Make EARLIER_FOLDER, with a .gitignore that keeps it out of the user's commits."""
    ignore_file = os.path.join(EARLIER_FOLDER, b".gitignore")
    with (
        folders.parent_of(top, ignore_file, make=True) as (folder, name),
        suppress(FileExistsError),
    ):
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        with open(fd, "wb") as file:
            file.write(b"# Files that made way for jobs' outputs. Delete them at any time.\n*\n")


def _numbered(path: bytes) -> Iterator[bytes]:
    yield path
    for number in count(1):
        yield b"%s.%d" % (path, number)


def _private_name() -> bytes:
    return b".gpubus-moving-" + os.urandom(8).hex().encode()


def _move_if_free(folder: int, name: bytes, into: int, new_name: bytes) -> bool:
    """Rename a file or a link unless the new name is taken, and return whether it was renamed."""
    try:
        os.link(name, new_name, src_dir_fd=folder, dst_dir_fd=into, follow_symlinks=False)
    except FileExistsError:
        return False
    except FileNotFoundError:
        raise
    except OSError:  # This file system has no hard links, so the look and the move are two steps.
        with suppress(FileNotFoundError):
            os.lstat(new_name, dir_fd=into)
            os.lstat(name, dir_fd=folder)
            return False
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=into)
    else:
        os.unlink(name, dir_fd=folder)
    return True


def _is_same_file(now: os.stat_result, before: os.stat_result) -> bool:
    is_unchanged = (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    return is_unchanged and os.path.samestat(now, before)


def _fingerprint(folder: int, name: bytes) -> bytes | None:
    """Return the fingerprint of a file or a link. Anything else has none, and is never replaced."""
    mode = os.lstat(name, dir_fd=folder).st_mode
    if stat.S_ISLNK(mode):
        return trees.fingerprint(
            Entry(path=name, kind="link", content=os.readlink(name, dir_fd=folder))
        )
    if not stat.S_ISREG(mode):
        return None
    with folders.reader_of(name, folder) as file:
        chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
        content = b"".join(map(trees.digest, chunks))
    return trees.fingerprint(Entry(path=name, kind="file", content=content))
