"""Stores once what the large records of a sweep have in common, such as a long argument.

The first large record of a sweep is also kept as the sweep's **model**, which never changes. Each
large record is then stored as a **delta**: the model's digest, and the pieces that `deltas.py`
makes. That covers every field, and a text in which only an `{index}` differs.
"""

import hashlib
import sqlite3
from functools import lru_cache

from gpubus.messages.jobs import Job
from gpubus.messages.records import Malformed, pack, unpack_plain
from gpubus.services.scheduler.journal.deltas import joined, pieces_of
from gpubus.services.scheduler.journal.siblings import LARGE_BYTES

_DELTA = b"\xc1"  # A delta starts with this, which msgpack never uses.
_DIGEST_BYTES = 16
_PIECES_START = len(_DELTA) + _DIGEST_BYTES
IS_A_DELTA = f"substr(record, 1, 1) = x'{_DELTA.hex()}'"  # In SQL, of a row of jobs.


class Models:
    """Reads and writes the table of models."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._model = lru_cache(8)(self._read)

    def shortened(self, job: Job, record: bytes) -> bytes:
        """Return what to store for the job's whole record. Call this inside a transaction."""
        if len(record) < LARGE_BYTES or job.sweep is None:
            return record
        row = self._db.execute("SELECT digest FROM models WHERE sweep = ?", (job.sweep,)).fetchone()
        digest: bytes = row[0] if row else digest_of(record)
        if not row:
            self._db.execute("INSERT INTO models VALUES (?, ?, ?)", (digest, job.sweep, record))
        return _DELTA + digest + pack(pieces_of(record, self._model(digest)))

    def whole(self, stored: bytes) -> bytes:
        """Return the whole record of a row of jobs."""
        if not stored.startswith(_DELTA):
            return stored
        model = self._model(stored[len(_DELTA) : _PIECES_START])
        try:
            return joined(unpack_plain(stored[_PIECES_START:]), model)
        except (TypeError, LookupError):
            raise Malformed("it is not a delta") from None

    def erase_the_unused(self) -> None:
        self._db.execute(
            "DELETE FROM models WHERE digest NOT IN"
            f" (SELECT substr(record, 2, {_DIGEST_BYTES}) FROM jobs WHERE {IS_A_DELTA})"
        )

    def _read(self, digest: bytes) -> bytes:
        row = self._db.execute("SELECT record FROM models WHERE digest = ?", (digest,)).fetchone()
        if row is None:
            raise Malformed("its model is missing")
        return bytes(row[0])


def digest_of(model: bytes) -> bytes:
    return hashlib.sha256(model).digest()[:_DIGEST_BYTES]
