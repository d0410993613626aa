"""A host's SQLite ledger: its open leases, the numbers that it has spent, and its history."""

import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gpubus.home.machine import now_s
from gpubus.messages.records import pack, unpack
from gpubus.messages.recovery import PastLease, Sealed
from gpubus.runtime.database import CannotWrite, open_database, transaction
from gpubus.services.host.history import GrantRow, HistoryLimits, LeaseHistory
from gpubus.services.host.records import (
    Change,
    CommandsErased,
    Ended,
    Granted,
    KeptForHead,
    LeaseRecord,
    SealedKind,
    Settled,
    Spent,
)

MIGRATIONS = (
    """
    CREATE TABLE host (id TEXT NOT NULL, spent BLOB);
    INSERT INTO host VALUES (lower(hex(randomblob(8))), NULL);
    CREATE TABLE leases (number INTEGER PRIMARY KEY, record BLOB NOT NULL)
    """,
    "ALTER TABLE host ADD COLUMN place BLOB",
    """
    ALTER TABLE host ADD COLUMN first_id TEXT;
    ALTER TABLE host ADD COLUMN commits INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE host ADD COLUMN forgotten_through INTEGER;
    ALTER TABLE host ADD COLUMN cluster TEXT;
    UPDATE host SET first_id = id;
    CREATE TABLE sealed (kind TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE shared_specs (id INTEGER PRIMARY KEY AUTOINCREMENT, spec BLOB NOT NULL);
    CREATE TABLE history (number INTEGER PRIMARY KEY, user TEXT NOT NULL, granted_s REAL NOT NULL,
        facts BLOB NOT NULL, origin BLOB, spec BLOB, shared_id INTEGER,
        ended_s REAL, cause TEXT, exit_code INTEGER, outcome BLOB);
    CREATE INDEX history_by_shared_spec ON history (shared_id) WHERE shared_id IS NOT NULL
    """,
)
TRIMS_IN_A_TIDY = 20


class Ledger:
    """What a host must remember across restarts.

    The scheduler knows a ledger by its random `id`, and names it in each grant. So a host that has
    lost its ledger, and cannot tell which leases it has run, ignores the grants that were meant for
    the old one. A ledger that takes the place of a lost one keeps its `first_id`.

    `packed_leases` and `grant_rows` are live views of what is stored for each lease that is not
    settled, by its number. `commits` counts the commits, and so tells a ledger from an older copy.
    """

    id: str
    first_id: str
    commits: int
    _spent: Spent
    _sealed: dict[SealedKind, Sealed]

    def __init__(self, path: Path, limits: HistoryLimits | None = None) -> None:
        self._db = open_database(path, MIGRATIONS)
        self._postponed: list[Change] = []  # A full disk has refused these, and they can wait.
        self._packed_leases: dict[int, bytes] = {}
        self._grant_rows: dict[int, GrantRow] = {}
        self.packed_leases: Mapping[int, bytes] = self._packed_leases
        self.grant_rows: Mapping[int, GrantRow] = self._grant_rows
        try:
            self.history = LeaseHistory(self._db, limits or HistoryLimits())
            self._load()
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def spent(self) -> Spent:
        return self._spent

    def leases(self) -> list[LeaseRecord]:
        return [unpack(LeaseRecord, packed) for _, packed in sorted(self._packed_leases.items())]

    def sealed(self, kind: SealedKind) -> Sealed | None:
        return self._sealed.get(kind)

    def forgotten_through(self) -> int:
        number: int = self._db.execute("SELECT forgotten_through FROM host").fetchone()[0]
        return number

    def past_leases(
        self, after: int, numbers: Collection[int], now_s: float
    ) -> Iterator[PastLease]:
        return self.history.past_leases(after, numbers, now_s)

    def commit(self, changes: list[Change]) -> None:
        """Write the changes in one transaction. Each `Spent` includes those before it.

        A full disk stops the host only if it refuses a change to a lease. Any other change is tried
        again later, so that the host goes on serving the prune that will make room.
        """
        changes = [*self._postponed, *changes]
        self._postponed = []
        erasures = [change for change in changes if type(change) is CommandsErased]
        others = [change for change in changes if type(change) is not CommandsErased]
        try:
            if others:
                self._write(others)
        except CannotWrite:
            if any(type(change) is not KeptForHead for change in others):
                raise
            newest = {change.kind: change for change in others if type(change) is KeptForHead}
            self._postponed += newest.values()
        for erasure in erasures:
            self._erase(erasure)

    def tidy(self, now_s: float) -> None:
        """Keep the history within its limits, and retry what a full disk refused."""
        if self._postponed:
            self.commit([])
        with suppress(CannotWrite):
            for _ in range(TRIMS_IN_A_TIDY):
                if not self.history.is_over_its_limits(now_s):
                    return
                with transaction(self._db):
                    self._forget_through(self.history.drop_oldest(now_s))

    def serve_cluster(self, cluster: str) -> None:
        """Record the host's cluster. Another cluster's mark would outrank this one's for ever."""
        (before,) = self._db.execute("SELECT cluster FROM host").fetchone()
        if before != cluster:
            with transaction(self._db):
                self._db.execute("UPDATE host SET cluster = ?", (cluster,))
                if before is not None:
                    self._db.execute("DELETE FROM sealed")
                    self._sealed = {}

    def settle_at(self, location: str) -> bool:
        """Record where the ledger is, and return whether it was copied or moved there.

        Such a ledger takes a new id and drops its open leases, since the host that ran them is
        elsewhere and may be running them still.
        """
        here = os.fsencode(location)
        (before,) = self._db.execute("SELECT place FROM host").fetchone()
        if before == here:
            return False
        has_moved = before is not None
        with transaction(self._db):
            if has_moved:
                self.id = os.urandom(8).hex()
                running = [(lease.number,) for lease in self.leases() if lease.outcome is None]
                self._db.executemany("DELETE FROM leases WHERE number = ?", running)
                self._db.executemany("DELETE FROM history WHERE number = ?", running)
                self._forget_through(self._spent.highest)
                self._db.execute("UPDATE host SET first_id = ?", (self.id,))
            self._db.execute("UPDATE host SET id = ?, place = ?", (self.id, here))
        self._load()
        return has_moved

    def _load(self) -> None:
        query = "SELECT id, first_id, commits, spent, forgotten_through FROM host"
        ledger_id, first_id, commits, spent, forgotten_through = self._db.execute(query).fetchone()
        self.id = ledger_id
        self.first_id = first_id
        self.commits = commits
        self._spent = unpack(Spent, spent) if spent else Spent()
        sealed = self._db.execute("SELECT kind, record FROM sealed")
        self._sealed = {kind: unpack(Sealed, record) for kind, record in sealed}
        self._packed_leases.clear()
        self._packed_leases.update(self._db.execute("SELECT number, record FROM leases"))
        if forgotten_through is None:  # The ledger is new, or is older than its history.
            with transaction(self._db):
                self._db.execute("UPDATE host SET forgotten_through = ?", (self._spent.highest,))
                for lease in self.leases():
                    self.history.add_without_grant(lease, now_s())
        rows = (self.history.grant_row(number) for number in self._packed_leases)
        self._grant_rows.clear()
        self._grant_rows.update((row.number, row) for row in rows if row)

    def _write(self, changes: list[Change]) -> None:
        with transaction(self._db):
            for change in changes:
                self._apply(change)
            row = (self.commits + 1, pack(self._spent))
            self._db.execute("UPDATE host SET commits = ?, spent = ?", row)
        self.commits += 1

    def _apply(self, change: Change) -> None:
        match change:
            case Granted():
                row = self.history.add_grant(change)
                self._grant_rows[row.number] = row
            case LeaseRecord(number=number):
                packed = self._packed_leases[number] = pack(change)
                self._db.execute("INSERT OR REPLACE INTO leases VALUES (?, ?)", (number, packed))
                if number not in self._grant_rows:
                    row = self.history.add_without_grant(change, change.ended_s or now_s())
                    self._grant_rows[number] = row
            case Spent():
                self._spent = change
            case Ended(lease=lease):
                self.history.add_end(lease)
            case Settled(numbers=numbers):
                self._db.executemany("DELETE FROM leases WHERE number = ?", zip(numbers))
                for number in numbers:
                    self._packed_leases.pop(number, None)
                    self._grant_rows.pop(number, None)
            case KeptForHead(kind=kind, sealed=sealed):
                self._sealed[kind] = sealed
                self._db.execute(
                    "INSERT OR REPLACE INTO sealed VALUES (?, ?)", (kind, pack(sealed))
                )

    def _erase(self, erasure: CommandsErased) -> None:
        try:
            with transaction(self._db):
                self.history.erase_commands(erasure)
        except CannotWrite:
            self._postponed.append(erasure)
        with suppress(sqlite3.OperationalError):  # The write-ahead log has the commands too.
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _forget_through(self, number: int) -> None:
        self._db.execute("UPDATE host SET forgotten_through = max(forgotten_through, ?)", (number,))
