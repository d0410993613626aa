"""Gives back the space of what the shelf has dropped, a little at a time.

Dropping a snapshot only marks its row, since a data set may have millions of chunks. Each `sweep`
then does a bounded share of what is left, so the Store answers its clients in between. The steps
come in order, and so no pack is rewritten just before the rest of its chunks are deleted.
"""

import sqlite3
from collections import deque

from gpubus.runtime.database import CannotWrite, transaction, truncate_log
from gpubus.services.store.chunk_table import ChunkTable

CHUNKS_IN_A_SWEEP = 900
PACKS_IN_A_SWEEP = 16
MOVED_IN_A_SWEEP_BYTES = 4 * 2**20
VACUUM_PAGES = 512  # At a time, since moving a page needs room for its old self.


class Sweeper:
    def __init__(self, db: sqlite3.Connection, chunks: ChunkTable) -> None:
        self.has_work = False
        self._db = db
        self._chunks = chunks
        self._unsealed: deque[tuple[str | None, float]] = deque()

    def drop_unsealed(self, user: str | None, put_before: float) -> None:
        """Have the sweeps delete the old chunks that no snapshot uses. None means every user's."""
        self._unsealed.append((user, put_before))

    def sweep(self) -> None:
        """Do the next share of the work. On a full disk, the rest waits for the next drop."""
        try:
            self.has_work = not (
                self._delete_dropped()
                and self._delete_unsealed()
                and self._chunks.compact(PACKS_IN_A_SWEEP, MOVED_IN_A_SWEEP_BYTES)
                and self._shrink_database()
            )
        except (sqlite3.OperationalError, CannotWrite):
            self.has_work = False
            self._chunks.delete_stray_packs()

    # Each of these steps returns whether it is finished.

    def _delete_dropped(self) -> bool:
        execute = self._db.execute
        left = CHUNKS_IN_A_SWEEP
        with transaction(self._db):
            while left > 0:
                row = execute("SELECT id FROM snapshots WHERE state = 'dropped' LIMIT 1").fetchone()
                if row is None:
                    return True
                uses = execute(
                    "SELECT chunk FROM uses WHERE snapshot = ? ORDER BY chunk LIMIT ?", (*row, left)
                )
                ids = [chunk_row for (chunk_row,) in uses]
                if ids:
                    execute("DELETE FROM uses WHERE snapshot = ? AND chunk <= ?", (*row, ids[-1]))
                    # The plus sign makes SQLite look the chunks up by id, and not by their count.
                    marks = ",".join("?" * len(ids))
                    self._chunks.delete(f"id IN ({marks}) AND +use_count = 0", ids)
                if len(ids) < left:
                    execute("DELETE FROM snapshots WHERE id = ?", row)
                left -= len(ids) + 1
        return False

    def _delete_unsealed(self) -> bool:
        while self._unsealed:
            with transaction(self._db):
                deleted = self._chunks.delete(
                    "use_count = 0 AND user IN (SELECT user FROM usage"
                    " WHERE user = coalesce(?, user)) AND put_at <= ? LIMIT ?",
                    (*self._unsealed[0], CHUNKS_IN_A_SWEEP),
                )
            if deleted == CHUNKS_IN_A_SWEEP:
                return False
            self._unsealed.popleft()
        return True

    def _shrink_database(self) -> bool:
        (free_pages,) = self._db.execute("PRAGMA freelist_count").fetchone()
        if free_pages:
            self._db.executescript(f"PRAGMA incremental_vacuum({VACUUM_PAGES})")
        (still_free,) = self._db.execute("PRAGMA freelist_count").fetchone()
        if 0 < still_free < free_pages:
            return False
        truncate_log(self._db)
        return True
