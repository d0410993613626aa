"""A host's SQLite ledger: its open leases, the numbers that it has spent, and its history."""

import os
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from gpubus.home.files import sync_folder
from gpubus.home.machine import now_s
from gpubus.messages.records import Malformed, Natural, Record, Signed, pack, unpack
from gpubus.messages.recovery import PastLease, Sealed
from gpubus.model.ages import STEADY_CLOCK, Ages
from gpubus.runtime.database import (
    CannotWrite,
    Damaged,
    give_back_space,
    open_database,
    transaction,
    truncate_log,
    writers_lock,
)
from gpubus.runtime.reserve import Reserve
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
    CREATE TABLE shared_specs (id INTEGER PRIMARY KEY, spec BLOB NOT NULL);
    CREATE TABLE history (number INTEGER PRIMARY KEY, user TEXT NOT NULL, granted_s REAL NOT NULL,
        facts BLOB NOT NULL, origin BLOB, spec BLOB, shared_id INTEGER,
        ended_s REAL, cause TEXT, exit_code INTEGER, outcome BLOB);
    CREATE INDEX history_by_shared_spec ON history (shared_id) WHERE shared_id IS NOT NULL
    """,
)
TRIMS_IN_A_TIDY = 20


class Essentials(Record, frozen=True, kw_only=True):
    """All of a ledger but its id and the history of its settled leases."""

    first_id: str
    commits: Natural = 0
    spent: Spent = Spent()
    leases: tuple[bytes, ...] = ()  # Each is a packed LeaseRecord.
    grant_rows: tuple[GrantRow, ...] = ()
    shared_specs: tuple[tuple[Signed, bytes], ...] = ()  # Those of `grant_rows`, by id.
    cluster: str | None = None
    mark: Sealed | None = None
    roster: Sealed | None = None


class Ledger:
    """What a host must remember across restarts.

    The scheduler knows a ledger by its random `id`, and names it in each grant. So a host that has
    lost its ledger, and cannot tell which leases it has run, ignores the grants that were meant for
    the old one. A ledger that takes the place of a lost one keeps its `first_id`.

    `commits` counts the commits, and so tells a ledger from an older copy. `inodes` has those of
    the open files, by path. A file whose records cannot be read raises Damaged.
    """

    id: str
    first_id: str
    commits: int
    location: str | None  # The machine and the folder where it was last opened.
    inodes: dict[str, int]
    # The ledger's essentials are kept in memory too. The dicts are keyed as their tables are.
    _spent: Spent
    _cluster: str | None
    _sealed: dict[SealedKind, Sealed]
    _packed_leases: dict[int, bytes]
    _grant_rows: dict[int, GrantRow]
    _shared_specs: dict[int, bytes]

    def __init__(self, path: Path, limits: HistoryLimits | None = None) -> None:
        self._path = path
        self._limits = limits or HistoryLimits()
        self.reserve = Reserve(path)
        self._postponed: list[Change] = []  # A full disk has refused these, and they can wait.
        self._connect()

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

        A full disk stops the host only if a number cannot be spent even with the reserve's help,
        since the job might then run twice. Any other change is tried again later, so that the host
        goes on reporting ends, and serving the prune that will make room.
        """
        changes = [*self._postponed, *changes]
        self._postponed = []
        erasures = [change for change in changes if type(change) is CommandsErased]
        others = [change for change in changes if type(change) is not CommandsErased]
        if any(type(change) is Spent for change in others):
            self._write_with_reserve(others)
        elif others:
            self._write_or_postpone(others)
        for erasure in erasures:
            self._erase(erasure)

    def tidy(self, now_s: float, ages: Ages = STEADY_CLOCK) -> None:
        """Keep the history within its limits, and retry what a full disk refused."""
        if self._postponed:
            self.commit([])
        # Rows are as old as they certainly are, whatever the clock says.
        aged_to_s = ages.expiry_cutoff(self._limits.age_s, now_s) + self._limits.age_s
        with suppress(CannotWrite):
            for _ in range(TRIMS_IN_A_TIDY):
                if not self.history.is_over_its_limits(aged_to_s):
                    return
                with transaction(self._db):
                    self._forget_through(self.history.drop_oldest(aged_to_s))

    def essentials(self) -> Essentials:
        return Essentials(
            first_id=self.first_id,
            commits=self.commits,
            spent=self._spent,
            leases=tuple(self._packed_leases.values()),
            grant_rows=tuple(self._grant_rows.values()),
            shared_specs=tuple(self._shared_specs.items()),
            cluster=self._cluster,
            mark=self._sealed.get("mark"),
            roster=self._sealed.get("roster"),
        )

    def serve_cluster(self, cluster: str) -> None:
        """Record the host's cluster. Another cluster's mark would outrank this one's for ever."""
        if self._cluster != cluster:
            with transaction(self._db):
                self._db.execute("UPDATE host SET cluster = ?", (cluster,))
                if self._cluster is not None:
                    self._db.execute("DELETE FROM sealed")
            self._load()

    def settle_at(self, location: str, is_a_copy: bool = True) -> bool:
        """Record where the ledger is, and return whether it was copied or moved there.

        Such a ledger takes a new id and drops its open leases, since their jobs run elsewhere. If
        it may be a copy, it takes a new `first_id` too, and so shares nothing with the original.
        """
        if self.location == location:
            return False
        has_moved = self.location is not None
        if has_moved:
            with transaction(self._db):
                self._drop([lease.number for lease in self.leases() if lease.outcome is None])
                self._forget_through(self._spent.highest)
                new_id = _new_id()
                first_id = new_id if is_a_copy else self.first_id
                self._db.execute("UPDATE host SET id = ?, first_id = ?", (new_id, first_id))
        self.record_location(location)
        return has_moved

    def record_location(self, location: str) -> None:
        with transaction(self._db):
            self._db.execute("UPDATE host SET place = ?", (os.fsencode(location),))
        self._load()

    def open_leases_after(self, lost: Essentials) -> list[LeaseRecord]:
        """Return the leases that this ledger will have if it succeeds the lost one."""
        unknown_there = [lease for lease in self.leases() if not lost.spent.has(lease.number)]
        return [*unknown_there, *(unpack(LeaseRecord, packed) for packed in lost.leases)]

    def succeed(self, lost: Essentials, highest: int) -> None:
        """Take the place of a lost ledger, under a new id. Numbers up to `highest` were used."""
        highest = max(highest, lost.spent.highest, self._spent.highest)
        commits = max(lost.commits, self.commits) + 1
        self._take_over(lost, _new_id(), self._spent.through(highest), commits)

    def start_afresh(self) -> None:
        """Set the file aside, and write a new one that lacks only the settled leases."""
        essentials = self.essentials()
        ledger_id = self.id
        location = self.location
        set_aside(self._path)
        self._db.close()
        self._connect()
        self._take_over(essentials, ledger_id, essentials.spent, essentials.commits)
        if location:
            self.record_location(location)

    def copy_back(self) -> bool:
        """Give the open database its name again. Return False if the disk refuses the copy."""
        draft = self._path.with_name(f"{self._path.name}.draft")
        try:
            draft.unlink(missing_ok=True)
            draft.touch(0o600)
            with closing(sqlite3.connect(draft)) as copy:
                self._db.backup(copy)
        except (sqlite3.OperationalError, OSError):
            with suppress(OSError):
                draft.unlink()
            return False
        self._db.close()
        with writers_lock(self._path):  # If the whole home was replaced, a new daemon may have it.
            set_aside(self._path)
            draft.replace(self._path)
        sync_folder(self._path.parent)
        self._connect()
        return True

    def _connect(self) -> None:
        self._db = open_database(self._path, MIGRATIONS)
        try:
            self.history = LeaseHistory(self._db, self._limits)
            self._load()
            self.leases()  # This checks their records.
        except (sqlite3.DatabaseError, Malformed, TypeError) as error:
            self._db.close()
            raise Damaged(f"{self._path} is damaged: {error}.") from None
        paths = (str(self._path), f"{self._path}-wal")
        self.inodes = {path: os.stat(path).st_ino for path in paths if os.path.exists(path)}

    def _load(self) -> None:
        query = "SELECT id, first_id, commits, cluster, place, spent, forgotten_through FROM host"
        row = self._db.execute(query).fetchone()
        self.id, self.first_id, self.commits, self._cluster, place, spent, forgotten_through = row
        self.location = None if place is None else os.fsdecode(place)
        self._spent = unpack(Spent, spent) if spent else Spent()
        sealed = self._db.execute("SELECT kind, record FROM sealed")
        self._sealed = {kind: unpack(Sealed, record) for kind, record in sealed}
        self._packed_leases = dict(self._db.execute("SELECT number, record FROM leases"))
        if forgotten_through is None:  # The ledger is new, or is older than its history.
            with transaction(self._db):
                self._db.execute("UPDATE host SET forgotten_through = ?", (self._spent.highest,))
                for lease in self.leases():
                    self.history.add_without_grant(lease, now_s())
        self._grant_rows = {}
        self._shared_specs = {}
        for number in self._packed_leases:
            if grant_row := self.history.grant_row(number):
                self._remember(grant_row)

    def _take_over(self, lost: Essentials, ledger_id: str, spent: Spent, commits: int) -> None:
        shared_specs = dict(lost.shared_specs)
        with transaction(self._db):
            self._drop([number for number in self._packed_leases if lost.spent.has(number)])
            for packed in shared_specs.values():
                self.history.add_shared_spec(packed)
            for row in lost.grant_rows:
                if row.shared_id is not None and row.shared_id not in shared_specs:
                    row = row._replace(spec=None, shared_id=None)
                self.history.add_row(row)
                self._remember(row)
            for packed in lost.leases:
                self._apply(unpack(LeaseRecord, packed))
            if lost.mark:
                self._apply(KeptForHead("mark", lost.mark))
            if lost.roster:
                self._apply(KeptForHead("roster", lost.roster))
            self._db.execute(
                "UPDATE host SET id = ?, first_id = ?, commits = ?, spent = ?, cluster = ?",
                (ledger_id, lost.first_id, commits, pack(spent), lost.cluster or self._cluster),
            )
            self._forget_through(spent.highest)
        self._load()

    def _drop(self, numbers: list[int]) -> None:
        """Delete open leases whose ends this ledger will never learn."""
        self._apply(Settled(tuple(numbers)))
        self.history.drop(numbers)

    def _write_with_reserve(self, changes: list[Change]) -> None:
        while True:
            try:
                return self._write(changes)
            except CannotWrite:
                if not self.reserve.give_up_a_piece():
                    raise
                truncate_log(self._db)

    def _write_or_postpone(self, changes: list[Change]) -> None:
        try:
            self._write(changes)
        except CannotWrite:
            newest = {change.kind: change for change in changes if type(change) is KeptForHead}
            self._postponed += [change for change in changes if type(change) is not KeptForHead]
            self._postponed += newest.values()

    def _write(self, changes: list[Change]) -> None:
        try:
            with transaction(self._db):
                for change in changes:
                    self._apply(change)
                row = (self.commits + 1, pack(self._spent))
                self._db.execute("UPDATE host SET commits = ?, spent = ?", row)
        except CannotWrite:  # What is in memory must be undone too.
            self.history = LeaseHistory(self._db, self._limits)
            self._load()
            raise
        self.commits += 1

    def _apply(self, change: Change) -> None:
        match change:
            case Granted():
                row = self.history.add_grant(change)
                self._remember(row)
            case LeaseRecord(number=number):
                packed = self._packed_leases[number] = pack(change)
                self._db.execute("INSERT OR REPLACE INTO leases VALUES (?, ?)", (number, packed))
                if number not in self._grant_rows:
                    self._remember(
                        self.history.add_without_grant(change, change.ended_s or now_s())
                    )
            case Spent():
                self._spent = change
            case Ended(lease=lease):
                self.history.add_end(lease)
            case Settled(numbers=numbers):
                self._db.executemany("DELETE FROM leases WHERE number = ?", zip(numbers))
                for number in numbers:
                    self._packed_leases.pop(number, None)
                    self._grant_rows.pop(number, None)
                self._forget_unused_specs()
            case KeptForHead(kind=kind, sealed=sealed):
                self._sealed[kind] = sealed
                self._db.execute(
                    "INSERT OR REPLACE INTO sealed VALUES (?, ?)", (kind, pack(sealed))
                )

    def _remember(self, row: GrantRow) -> None:
        self._grant_rows[row.number] = row
        if row.shared_id is not None and row.shared_id not in self._shared_specs:
            self._shared_specs[row.shared_id] = self.history.shared_spec(row.shared_id)

    def _forget_unused_specs(self) -> None:
        if self._shared_specs:
            used = {row.shared_id for row in self._grant_rows.values()}
            self._shared_specs = {
                key: spec for key, spec in self._shared_specs.items() if key in used
            }

    def _erase(self, erasure: CommandsErased) -> None:
        if erasure.user is None:  # A ledger that was set aside has everyone's commands too.
            for aside in self._path.parent.glob(f"{self._path.name}.damaged*"):
                with suppress(OSError):
                    if aside.stat().st_mtime <= erasure.ended_before_s:
                        aside.unlink()
        try:
            with transaction(self._db):
                erased = self.history.erase_commands(erasure)
        except CannotWrite:
            self._postponed.append(erasure)
            return
        if erased:
            give_back_space(self._db)  # This also empties the log, which has the commands too.

    def _forget_through(self, number: int) -> None:
        self._db.execute("UPDATE host SET forgotten_through = max(forgotten_through, ?)", (number,))


def set_aside(path: Path) -> Path:
    """Rename a ledger's files, in place of any that were set aside before. Return the new path."""
    aside = path.with_name(f"{path.name}.damaged")
    for suffix in ("", "-wal", "-shm"):
        Path(f"{aside}{suffix}").unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            os.rename(f"{path}{suffix}", f"{aside}{suffix}")
    return aside


def _new_id() -> str:
    return os.urandom(8).hex()
