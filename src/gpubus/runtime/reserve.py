"""Disk space that a service holds back, so that it can still record a job's end on a full disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 2 * 2**20
PIECE_BYTES = 128 * 2**10
REFILL_ABOVE_BYTES = 4 * RESERVE_BYTES


class Reserve:
    """A file that only takes up space, beside a database.

    It is given up a piece at a time, just before a write. Whatever filled the disk may still be
    running, and would take all the space that was freed at once.
    """

    def __init__(self, database: Path) -> None:
        self._path = database.with_name("reserved-space")

    def size_bytes(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    def refill(self) -> None:
        """Take back what was given up, if the disk has room to spare."""
        if self.size_bytes() >= RESERVE_BYTES:
            return
        with suppress(OSError):
            if shutil.disk_usage(self._path.parent).free > REFILL_ABOVE_BYTES:
                fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                with open(fd, "wb") as file:  # Some file systems would store zeros in no space.
                    file.write(os.urandom(RESERVE_BYTES))

    def give_up_a_piece(self) -> bool:
        """Free some of the space. Return False if none is left."""
        if size_bytes := self.size_bytes():
            with suppress(OSError):
                os.truncate(self._path, max(size_bytes - PIECE_BYTES, 0))
                return True
        return False
