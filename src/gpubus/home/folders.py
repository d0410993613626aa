"""File operations inside a folder. They follow no link, and so can never leave it."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from gpubus.messages.files import Entry
from gpubus.messages.trees import stays_inside

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


@contextmanager
def parent_of(top: bytes, path: bytes, *, make: bool = False) -> Iterator[tuple[int, bytes]]:
    """Open the folder that holds `path`, below `top`, and yield it with the last name of `path`.

    With `make`, missing folders on the way are created.
    """
    if not stays_inside(path):
        raise PermissionError(0, "the path leads outside its folder")
    *folders, name = path.split(b"/")
    fd = os.open(top, _FOLDER)
    try:
        for folder in folders:
            if make:
                with suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=fd)
            outer = fd
            fd = os.open(folder, _FOLDER | os.O_NOFOLLOW, dir_fd=outer)
            os.close(outer)
        yield fd, name
    finally:
        os.close(fd)


def open_file(name: bytes, folder: int | None = None) -> int:
    """Open a file to read. A link is an error, and a pipe put in its place does not block."""
    return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)


def reader_of(name: bytes, folder: int | None = None) -> BinaryIO:
    """Return `open_file` as a file object. A folder is an error, and leaves nothing open."""
    return open(name, "rb", opener=lambda *_: open_file(name, folder))


def entry_of(path: bytes, found: os.stat_result, target: bytes = b"") -> Entry | None:
    """Describe a file for a snapshot. Return None for a socket, a pipe or a device file."""
    mode = found.st_mode & 0o777
    if stat.S_ISDIR(found.st_mode):
        return Entry(path=path, kind="folder", mode=mode)
    if stat.S_ISLNK(found.st_mode):
        return Entry(path=path, kind="link", content=target)
    if stat.S_ISREG(found.st_mode):
        mtime_ns = min(max(found.st_mtime_ns, 0), 2**62 - 1)  # The range of a record's numbers.
        return Entry(path=path, kind="file", mode=mode, size=found.st_size, mtime_ns=mtime_ns)
    return None


def children(top: bytes, folder: bytes) -> list[tuple[Entry | None, bytes, os.stat_result]]:
    """List a folder by name: each child's entry, its path from `top`, and its status.

    Whatever vanishes meanwhile is left out.
    """
    found = []
    with os.scandir(os.path.join(top, folder)) as listing:
        for child in sorted(listing, key=lambda child: child.name):
            path = os.path.join(folder, child.name)
            with suppress(FileNotFoundError):
                target = os.readlink(child.path) if child.is_symlink() else b""
                status = child.stat(follow_symlinks=False)
                found.append((entry_of(path, status, target), path, status))
    return found


def children_inside(top: bytes, folder: bytes) -> list[tuple[Entry | None, bytes, os.stat_result]]:
    """List a folder as `children` does, but fail if it or any folder down from `top` is a link."""
    outer, top_name = os.path.split(top)
    found = []
    with (
        parent_of(outer, os.path.join(top_name, folder, b"any")) as (fd, _),
        os.scandir(fd) as listing,
    ):
        for name in sorted(os.fsencode(child.name) for child in listing):
            path = os.path.join(folder, name)
            try:
                status = os.stat(name, dir_fd=fd, follow_symlinks=False)
                target = os.readlink(name, dir_fd=fd) if stat.S_ISLNK(status.st_mode) else b""
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EINVAL):  # Unless it is gone by now.
                    raise
            else:
                found.append((entry_of(path, status, target), path, status))
    return found


def replace_file(path: bytes, data: bytes) -> None:
    """Put a private file in place of whatever has its name, whole or not at all, with no fsync."""
    draft = b"%s.%s" % (path, os.urandom(4).hex().encode())
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.rename(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def size_of_tree(top: str) -> int:
    total = 0
    for folder, _, names in os.walk(top):
        for name in names:
            with suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


def remove_tree(top: str) -> int:
    """Remove a tree, even with read-only folders in it, and return the bytes freed."""
    if os.path.islink(top) or not os.path.isdir(top):
        with suppress(OSError):
            os.unlink(top)
        return 0
    try:
        return _remove_tree(top)
    except RecursionError:  # Python's walks stop at about 1,000 levels, and a runaway job may not.
        import subprocess  # Not at the top: `gpubus run` would take longer to start.

        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, "--", top], stderr=subprocess.DEVNULL, check=False)
        return 0


def _remove_tree(top: str) -> int:
    for folder, names, _ in os.walk(top):
        for path in (os.path.join(folder, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    size = size_of_tree(top)
    shutil.rmtree(top, ignore_errors=True)
    return size - size_of_tree(top)
