"""Small files outside a home, which tell a service that its home was replaced by an older copy.

Someone who copies a whole home back rolls back every database in it at once, so none of them can
expose another. A **witness** says how far one database had come, and lies where that copy does not
reach. It is only a hint: it is not synced to the disk, so it may be behind or missing, but it is
never ahead of what its database once held.
"""

import hashlib
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from gpubus.home.paths import owned_folder, witness_folder
from gpubus.messages.records import Record, pack, unpack
from gpubus.model.errors import GpubusError

R = TypeVar("R", bound=Record)
WITNESS_FORMAT = 1
_HEADER = struct.Struct("!II")  # The record's length, and its CRC-32, which exposes a torn write.


class Witness(Generic[R]):
    """One record of the given kind, about the database at `subject`.

    `identity` is something that a copy of the database shares and a new database does not, so that
    a home which was deleted and made anew is not taken for an old one.
    """

    def __init__(self, subject: Path, identity: str, kind: type[R]) -> None:
        self._kind = kind
        self._fd: int | None = None
        self._used_bytes = 0
        digest = hashlib.sha256(os.fsencode(f"{subject}\0{identity}")).hexdigest()[:32]
        name = f"{digest}.{kind.__name__}.{WITNESS_FORMAT}"
        with suppress(OSError, GpubusError):  # A service must start even where it can keep none.
            path = owned_folder(witness_folder()) / name
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            self._used_bytes = os.fstat(self._fd).st_size

    def read(self) -> R | None:
        """Return the record that was last written, or None if there is none to be read."""
        if self._fd is None:
            return None
        try:
            data = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
            length, checksum = _HEADER.unpack_from(data)
            packed = data[_HEADER.size : _HEADER.size + length]
            return unpack(self._kind, packed) if zlib.crc32(packed) == checksum else None
        except (OSError, ValueError, TypeError, struct.error):
            return None

    def write(self, record: R) -> None:
        """Replace the record, in one system call that is cheap enough to follow every commit."""
        if self._fd is not None:
            packed = pack(record)
            data = _HEADER.pack(len(packed), zlib.crc32(packed)) + packed
            with suppress(OSError):
                # Zeros cover the rest of the last record, which may be private.
                os.pwrite(self._fd, data.ljust(self._used_bytes, b"\0"), 0)
                self._used_bytes = len(data)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
