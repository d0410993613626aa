"""Makes a shelf true again after it was copied without all of its packs.

A standby's copy may lack packs that were still on their way, or that it had no room for. A Store
that went on listing their chunks would tell clients not to send those again, and so the same files
could never be submitted. It forgets the chunks instead, with the snapshots and data sets that need
them. It does that only if the copy's marker says so: any other missing pack may come back.
"""

import os
import sqlite3
from pathlib import Path

from gpubus.runtime.database import transaction
from gpubus.services.store.chunk_table import ChunkTable

_LOST_CHUNKS = "SELECT chunk FROM contents WHERE pack IN missing"


def forget_missing_packs(db: sqlite3.Connection, packs: Path) -> int:
    """Forget whatever needs a pack that is not in the folder. Return how many snapshots did."""
    present = set(os.listdir(packs))
    missing = [row for row in db.execute("SELECT name FROM packs") if row[0] not in present]
    if not missing:
        return 0
    with transaction(db):
        db.execute("CREATE TEMP TABLE IF NOT EXISTS missing (name TEXT PRIMARY KEY)")
        db.executemany("INSERT OR IGNORE INTO missing VALUES (?)", missing)
        broken = db.execute(
            "SELECT id, user, root FROM snapshots"
            f" WHERE id IN (SELECT snapshot FROM uses WHERE chunk IN ({_LOST_CHUNKS}))"
        ).fetchall()
        for row, user, root in broken:
            db.execute(
                "UPDATE data_sets SET root = NULL WHERE owner = ? AND root = ?", (user, root)
            )
            db.execute("DELETE FROM data_versions WHERE snapshot = ?", (row,))
            # Its other chunks stay for a while, so that sending it again sends only what is lost.
            db.execute("DELETE FROM uses WHERE snapshot = ?", (row,))
            db.execute("DELETE FROM snapshots WHERE id = ?", (row,))
        ChunkTable(db, None).delete("pack IN missing", ())
        db.execute("DELETE FROM packs WHERE name IN missing")
        db.execute("DROP TABLE missing")
    return len(broken)
