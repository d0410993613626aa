"""A backup file: a copy of the head, as a tar archive that is compressed with gzip.

Everything is in one folder, `gpubus-backup`. Its first file is `copy.json`, which has the format's
number, and its last is `SHA256SUMS`, as `sha256sum --check` reads it. An archive that does not end
with those sums has been cut short.
"""

import gzip
import hashlib
import io
import os
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from gpubus.home.files import NewerFormat
from gpubus.home.paths import make_private
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.units import format_size
from gpubus.runtime.database import ROOM_BYTES
from gpubus.runtime.head_copy.layout import INFO_FILE, read_info

Progress = Callable[[str, int, int], None]  # What is being done, the bytes so far, and their total.

TOP_FOLDER = "gpubus-backup"
SUMS_FILE = "SHA256SUMS"
_BLOCK_BYTES = 2**20
_MOST_SUMS_BYTES = 2**28
_GZIP_MAGIC = b"\x1f\x8b"
_NAME = re.compile(rf"{TOP_FOLDER}/((?:\w[\w.-]{{0,99}}/){{0,2}}\w[\w.-]{{0,99}})", re.ASCII)
_BAD_BYTES = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


def no_progress(doing: str, done_bytes: int, total_bytes: int) -> None:
    """The Progress of a backup that nobody watches."""


class _Hashed:
    """A file that is hashed as it is read, and tells how much was read."""

    def __init__(self, file: IO[bytes], on_read: Callable[[int], None]) -> None:
        self.hash = hashlib.sha256()
        self._file = file
        self._on_read = on_read

    def read(self, size: int = -1, /) -> bytes:
        data = self._file.read(size)
        self.hash.update(data)
        self._on_read(len(data))
        return data


def write_archive(folder: Path, file: IO[bytes], progress: Progress) -> None:
    """Write the copy in `folder` to `file`."""
    made_at = int(read_info(folder).made_at)
    paths = [path for path in folder.rglob("[!.]*") if path.is_file()]
    paths.sort(key=lambda path: (path != folder / INFO_FILE, path))
    total_bytes = sum(path.stat().st_size for path in paths)
    done_bytes = 0

    def count(size_bytes: int) -> None:
        nonlocal done_bytes
        done_bytes += size_bytes
        progress("writing", done_bytes, total_bytes)

    def header(name: str, size_bytes: int) -> tarfile.TarInfo:
        member = tarfile.TarInfo(f"{TOP_FOLDER}/{name}")
        member.size = size_bytes
        member.mode = 0o600
        member.mtime = made_at
        return member

    sums = {}
    with (
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=made_at) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        cast(Any, tar).copybufsize = _BLOCK_BYTES
        for path in paths:
            name = str(path.relative_to(folder))
            with path.open("rb") as source:
                hashed = _Hashed(source, count)
                tar.addfile(header(name, path.stat().st_size), hashed)
            sums[name] = hashed.hash.hexdigest()
        listing = _listing(sums)
        tar.addfile(header(SUMS_FILE, len(listing)), io.BytesIO(listing))


def is_archivable(name: str) -> bool:
    """Return whether a file of this name in a copy can be read back from an archive."""
    return bool(_NAME.fullmatch(f"{TOP_FOLDER}/{name}"))


def read_archive(path: Path, folder: Path | None, progress: Progress) -> None:
    """Read a whole backup file and check its sums. With `folder`, unpack it there meanwhile."""
    sums: dict[str, str] = {}
    listing = None
    doing = "unpacking" if folder else "verifying"
    try:
        with _opened(path) as (file, tar):
            total_bytes = os.fstat(file.fileno()).st_size
            for member in tar:
                if member.isdir():
                    continue
                name = _name_of(member, path, is_first=not sums)
                source = tar.extractfile(member)
                assert source
                if name == SUMS_FILE:
                    listing = source.read(_MOST_SUMS_BYTES)
                    continue
                hashed = _Hashed(source, lambda _: progress(doing, file.tell(), total_bytes))
                _drain(hashed, folder and _place_for(folder / name, member.size))
                sums[name] = hashed.hash.hexdigest()
                if folder and name == INFO_FILE:
                    _refuse_a_newer_format(path, folder)
        progress(doing, total_bytes, total_bytes)
    except _BAD_BYTES as error:
        if not sums and isinstance(error, tarfile.TarError) and not _is_compressed(path):
            raise _not_a_backup(path) from None
        raise damaged(path, f"it is cut short, or some bytes are wrong ({error})") from None
    if not sums:
        raise _not_a_backup(path)
    if listing is None:
        raise damaged(path, "it is cut short")
    if sorted(listing.splitlines()) != sorted(_listing(sums).splitlines()):
        raise damaged(path, f"its files do not match its {SUMS_FILE}")


def damaged(path: Path, evidence: str) -> GpubusError:
    return InputError(
        f"{path} is damaged: {evidence}.\nNothing was changed. Use another copy, or another backup."
    )


def too_new(path: Path) -> GpubusError:
    return InputError(
        f"{path} was made by a newer gpubus, in a format that this one cannot read.\n"
        "Nothing was changed. Upgrade this one."
    )


def _listing(sums: dict[str, str]) -> bytes:
    return "".join(f"{digest}  {name}\n" for name, digest in sums.items()).encode()


def _is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], tarfile.TarFile]]:
    """Open an archive to be read once, in order. It may have been decompressed on its way here."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        stream: Any = file
        if _is_compressed(path):
            stream = stack.enter_context(gzip.GzipFile(fileobj=file))
        yield file, stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))
        while stream.read(_BLOCK_BYTES):  # gzip compares its own checksum only at the very end.
            pass


def _name_of(member: tarfile.TarInfo, path: Path, *, is_first: bool) -> str:
    """Return the member's name in the copy. Only a plain file inside the top folder has one."""
    match = _NAME.fullmatch(member.name)
    if match and member.isreg():
        return match[1]
    raise _not_a_backup(path) if is_first else damaged(path, f"it has an entry {member.name!r}")


def _not_a_backup(path: Path) -> GpubusError:
    return InputError(f"{path} is not a backup of gpubus.\nGive a file that `gpubus backup` wrote.")


def _place_for(target: Path, size_bytes: int) -> Path:
    free_bytes = shutil.disk_usage(make_private(target.parent)).free
    if size_bytes + ROOM_BYTES > free_bytes:
        raise GpubusError(
            f"the backup's {target.name} takes {format_size(size_bytes)}, and {target.parent} has "
            f"only {format_size(free_bytes)} free.\nNothing was changed. Free some space there."
        )
    return target


def _drain(source: _Hashed, target: Path | None) -> None:
    with open(os.open(target or os.devnull, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        while block := source.read(_BLOCK_BYTES):
            file.write(block)


def _refuse_a_newer_format(path: Path, folder: Path) -> None:
    try:
        read_info(folder)
    except NewerFormat:
        raise too_new(path) from None
    except GpubusError:
        raise damaged(path, f"its {INFO_FILE} cannot be read") from None
