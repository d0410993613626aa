"""Reading and writing the small files of a home."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from gpubus.home.paths import make_private
from gpubus.messages.records import Record, from_plain, to_plain
from gpubus.model.errors import GpubusError

R = TypeVar("R")
RECORD_FORMAT = 1
HOW_TO_MEND = "If it is missing, `gpubus restart` makes it, or says how to get it back."


class NewerFormat(GpubusError):
    """A later release wrote the file."""


def write_durably(path: Path, text: str, mode: int = 0o600) -> None:
    """Replace a file whole or not at all, with one that only its owner can read."""
    draft = make_private(path.parent) / f".{path.name}.{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(text.encode(errors="surrogateescape"))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def write_new(path: Path, data: bytes) -> None:
    """Create a file that must not exist yet, and sync it to the disk."""
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make a new or renamed file's name survive a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_tree(folder: Path) -> None:
    """Make a folder and everything in it survive a power cut."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                os.fsync(file.fileno())
        sync_folder(Path(parent))


def write_record(path: Path, record: Record) -> None:
    """Write a record as JSON, with the number of its format."""
    write_durably(path, json.dumps({"format": RECORD_FORMAT, **to_plain(record)}, indent=2) + "\n")


def read_record(path: Path, kind: type[R]) -> R:
    """Read what `write_record` wrote. An error tells the user how to mend the file."""
    try:
        plain = json.loads(path.read_bytes())
        check_format(path, plain["format"], RECORD_FORMAT)
        return from_plain(kind, plain)
    except OSError as error:
        raise GpubusError(f"cannot read {path}: {error.strerror}.\n{HOW_TO_MEND}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise GpubusError(
            f"{path} is damaged: {error}.\n"
            "Restore it, or move it away. Then `gpubus restart` makes a new one, or says how to."
        ) from None


def new_database_marker(database: Path) -> Path:
    """Return the file that exists while a head's database has yet to be made, and is not lost."""
    return Path(f"{database}.new")


def expect_new_database(database: Path) -> None:
    make_private(database.parent)
    new_database_marker(database).touch(0o600)
    sync_folder(database.parent)


def check_format(path: Path, found: int, newest: int) -> None:
    """Refuse a file whose format is newer than this release can read."""
    if found > newest:
        raise NewerFormat(
            f"{path} has format {found}, and this gpubus reads up to format {newest}.\n"
            "A newer gpubus wrote it: upgrade this one."
        )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Let one process at a time into the block."""
    make_private(path.parent)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
