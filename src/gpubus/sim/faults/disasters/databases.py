"""The real journal and the real ledger, each on an SQLite database in memory."""

import sqlite3
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

from gpubus.services.host import ledger
from gpubus.services.scheduler.journal import sqlite as journal

_NOWHERE = Path("/dev/null/in memory")


def _open_in_memory(
    image: bytes | None, path: Path, migrations: Sequence[str]
) -> sqlite3.Connection:
    db = sqlite3.connect(":memory:")
    if image:
        db.deserialize(image)
    else:
        db.executescript(";".join(migrations))
    return db


class Journal(journal.Journal):
    """A new journal, or one that is opened from an `image` of another."""

    def __init__(self, image: bytes | None = None) -> None:
        with patch.object(journal, "open_database", partial(_open_in_memory, image)):
            super().__init__(_NOWHERE)

    def image(self) -> bytes:
        return self._db.serialize()


class Ledger(ledger.Ledger):
    """A new ledger, or one that is opened from an `image` of another."""

    def __init__(self, image: bytes | None = None) -> None:
        with patch.object(ledger, "open_database", partial(_open_in_memory, image)):
            super().__init__(_NOWHERE)

    def image(self) -> bytes:
        return self._db.serialize()
