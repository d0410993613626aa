"""The journal's table of audit entries, which keeps only the latest of each **series**.

Each user has two series: their changes to jobs, and their other changes. So no flood of cancels can
push out another user's entries, or the admin's revocations.
"""

import sqlite3
from collections.abc import Iterator

from gpubus.messages.audit import AuditEntry
from gpubus.messages.records import pack, unpack

KEPT_IN_A_SERIES = 10_000


def add_entry(db: sqlite3.Connection, entry: AuditEntry) -> None:
    series = f"{entry.user}/jobs" if entry.job_count else entry.user
    query = "SELECT coalesce(max(number), 0) + 1 FROM audit WHERE series = ?"
    (number,) = db.execute(query, (series,)).fetchone()
    row = (series, number, entry.at, pack(entry))
    db.execute("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?)", row)
    too_old = number - KEPT_IN_A_SERIES
    db.execute("DELETE FROM audit WHERE series = ? AND number <= ?", (series, too_old))


def entries_after(
    db: sqlite3.Connection, after: int, since_at: float, most: int
) -> Iterator[tuple[int, AuditEntry]]:
    query = "SELECT id, record FROM audit WHERE id > ? AND at >= ? ORDER BY id LIMIT ?"
    for entry_id, record in db.execute(query, (after, since_at, most)).fetchall():
        yield entry_id, unpack(AuditEntry, record)
