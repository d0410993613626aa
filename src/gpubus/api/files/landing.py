"""Puts fetched files in a folder. It never overwrites an edit, and never follows a link."""

import os
from contextlib import suppress
from itertools import count

from gpubus.api.files.memory import Delivered, Deliveries
from gpubus.home import folders
from gpubus.home.paths import Home
from gpubus.messages import trees
from gpubus.messages.files import CHUNK_BYTES, Entry, Output

SYNC_EVERY_BYTES = 4 * 2**20  # One large fsync at the end would stall all else on the disk.


class Landing:
    def __init__(
        self, home: Home, top: bytes, attempt: tuple[int, int], *, over_other_jobs: bool
    ) -> None:
        self.written: list[bytes] = []
        self.set_aside: list[tuple[bytes, bytes]] = []  # Each path, and where it went instead.
        self._top, self._attempt, self._over_other_jobs = top, attempt, over_other_jobs
        self._deliveries = Deliveries(home, top)

    def close(self) -> None:
        self._deliveries.save()

    def has(self, entry: Entry) -> bool:
        """From an earlier fetch, which gave it the output's own time."""
        for path in (entry.path, self._aside(entry.path, 0)):
            with suppress(OSError), folders.parent_of(self._top, path) as (folder, name):
                here = _entry_at(folder, name)
                if here and here[1:2] + here[3:] == entry[1:2] + entry[3:]:
                    return True
        return False

    def received_bytes(self, entry: Entry) -> int:
        """Of a fetch that was interrupted."""
        with folders.parent_of(self._top, entry.path, make=True) as (folder, _):
            here = _entry_at(folder, _partial(entry))
        return min(here.size - here.size % CHUNK_BYTES, entry.size) if here else 0

    def write(self, entry: Entry, offset: int, data: bytes) -> None:
        with folders.parent_of(self._top, entry.path, make=True) as (folder, _):
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            with open(os.open(_partial(entry), flags, 0o600, dir_fd=folder), "wb") as file:
                file.seek(offset)
                file.write(data)
                if offset and offset % SYNC_EVERY_BYTES == 0:
                    os.fsync(file.fileno())

    def abandon(self, entry: Entry) -> None:
        with suppress(OSError), folders.parent_of(self._top, entry.path) as (folder, _):
            os.unlink(_partial(entry), dir_fd=folder)

    def finish(self, output: Output) -> None:
        entry, partial = output.entry, _partial(output.entry)
        if entry.kind == "folder":
            with folders.parent_of(self._top, entry.path + b"/x", make=True):
                return
        with folders.parent_of(self._top, entry.path, make=True) as (folder, _):
            if entry.kind == "link":
                self.abandon(entry)
                os.symlink(entry.content, partial, dir_fd=folder)
            else:
                _stamp(folder, partial, entry)
            path = self._place_for(output, folder, partial)
            os.replace(partial, os.path.basename(path), src_dir_fd=folder, dst_dir_fd=folder)
            here = _entry_at(folder, os.path.basename(path)) or entry
        self._deliveries.now[path] = Delivered(self._attempt, here.size, here.mtime_ns)
        self.written.append(path)
        if path != entry.path:
            self.set_aside.append((entry.path, path))

    def _place_for(self, output: Output, folder: int, partial: bytes) -> bytes:
        path = output.entry.path
        for tries in count():
            name = os.path.basename(path)
            here = _entry_at(folder, name)
            if here is None or (here.kind != "folder" and self._is_a_delivery(path, here)):
                break
            if (
                here.kind != "folder"
                and (now := _fingerprint(folder, name))
                and (now == output.was or now == _fingerprint(folder, partial))
            ):
                break
            path = self._aside(output.entry.path, tries)
        return path

    def _is_a_delivery(self, path: bytes, here: Entry) -> bool:
        earlier = self._deliveries.earlier.get(path)
        is_untouched = here.kind == "file" and earlier and earlier[1:] == (here.size, here.mtime_ns)
        return bool(
            earlier and is_untouched and (self._over_other_jobs or earlier.attempt == self._attempt)
        )

    def _aside(self, path: bytes, tries: int) -> bytes:
        return b"%s.job%d" % (path, self._attempt[0]) + b".%d" % tries * bool(tries)


def _partial(entry: Entry) -> bytes:
    """Named for this version of the file, so that only the same one is resumed."""
    version = b"%s\0%d %d" % (entry.path, entry.size, entry.mtime_ns)
    return b".gpubus-partial-" + trees.digest(version).hex()[:16].encode()


def _stamp(folder: int, name: bytes, entry: Entry) -> None:
    """On disk for good, since its host will be told that it may let go of it."""
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    try:
        os.ftruncate(fd, entry.size)
        os.fchmod(fd, entry.mode & 0o777 | 0o400)
        os.utime(fd, ns=(entry.mtime_ns, entry.mtime_ns))
        os.fsync(fd)
    finally:
        os.close(fd)


def _entry_at(folder: int, name: bytes) -> Entry | None:
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    entry = folders.entry_of(name, status) or Entry(name, "folder")  # A pipe is not to be replaced.
    return (
        entry._replace(content=os.readlink(name, dir_fd=folder)) if entry.kind == "link" else entry
    )


def _fingerprint(folder: int, name: bytes) -> bytes | None:
    entry = _entry_at(folder, name)
    if entry and entry.kind == "file":
        with open(folders.open_file(name, folder), "rb") as file:
            chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
            entry = entry._replace(content=b"".join(map(trees.digest, chunks)))
    return entry and trees.fingerprint(entry)
