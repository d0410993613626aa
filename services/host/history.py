"""The history of a host's leases, from which a scheduler that was rolled back learns what ran.

The history is two tables of the ledger. A lease gets its row in the commit that records its grant,
and its outcome in the commit that settles it, so the history costs a job no commit of its own.

A job's command can be a megabyte long, and a sweep repeats it thousands of times. So a large spec
is stored once, in `shared_specs`, and each lease's row has only what differs from that.

The oldest rows are dropped to keep within the limits. `forgotten_through` is the highest number
that may have been dropped. An erased command leaves its row behind, so that the lease is still
known to have run.
"""

import hashlib
import sqlite3
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from gpubus.messages.outcomes import Outcome
from gpubus.messages.records import Malformed, Natural, Record, pack, unpack
from gpubus.messages.recovery import PastLease
from gpubus.messages.specs import JobSpec, Parameters
from gpubus.services.host.records import CommandsErased, Granted, LeaseRecord

LARGE_SPEC_BYTES = 1024
LARGEST_DIFFERENCE_BYTES = 4096
RECENT_SHARED_SPECS = 16  # Several sweeps may take turns on one host.
ROWS_IN_A_TRIM = 1000
AGE_SLACK = 1.02  # Old rows may pile up for a while, so that trimming them is rare.


class HistoryLimits(NamedTuple):
    age_s: float = 30 * 86400.0
    leases: int = 200_000
    size_bytes: int = 64 * 2**20  # Of the whole ledger.


class _Difference(Record, frozen=True, kw_only=True):
    """What sets one job of a sweep apart from the shared spec."""

    arguments: tuple[tuple[Natural, bytes], ...] = ()  # Each with its position.
    name: str = ""
    array_index: Natural | None = None
    parameters: Parameters = ()

    @classmethod
    def between(cls, shared: JobSpec, spec: JobSpec) -> "_Difference | None":
        """Return the difference, or None if the two specs are not of one sweep."""
        if len(shared.argv) != len(spec.argv):
            return None
        pairs = enumerate(zip(shared.argv, spec.argv, strict=True))
        difference = cls(
            arguments=tuple((position, new) for position, (old, new) in pairs if old != new),
            name=spec.name,
            array_index=spec.array_index,
            parameters=spec.parameters,
        )
        return difference if difference.applied_to(shared) == spec else None

    def applied_to(self, shared: JobSpec) -> JobSpec:
        argv = list(shared.argv)
        for position, argument in self.arguments:
            argv[position] = argument
        return shared._replace(
            argv=tuple(argv),
            name=self.name,
            array_index=self.array_index,
            parameters=self.parameters,
        )


class GrantRow(NamedTuple):
    """The columns of a lease's row that are written when it is granted."""

    number: int
    user: str
    granted_s: float
    facts: bytes  # A PastLease without the fields that have columns of their own.
    origin: bytes | None = None
    spec: bytes | None = None  # A JobSpec, or a _Difference if `shared_id` is set.
    shared_id: int | None = None


class _SharedSpec(NamedTuple):
    id: int
    user: str
    spec: JobSpec


class LeaseHistory:
    """Reads and writes the history's tables. The caller makes the transactions."""

    def __init__(self, db: sqlite3.Connection, limits: HistoryLimits) -> None:
        self._db = db
        self._limits = limits
        self._recent: deque[_SharedSpec] = deque(maxlen=RECENT_SHARED_SPECS)
        self._rows: int = db.execute("SELECT count(*) FROM history").fetchone()[0]

    def add_grant(self, granted: Granted) -> GrantRow:
        grant = granted.grant
        spec, shared_id = self._store_spec(grant.user, grant.spec)
        row = GrantRow(
            number=grant.lease.number,
            user=grant.user,
            granted_s=granted.at_s,
            facts=pack(granted.facts()),
            origin=grant.origin,
            spec=spec,
            shared_id=shared_id,
        )
        self.add_row(row)
        return row

    def add_without_grant(self, lease: LeaseRecord, at_s: float) -> GrantRow:
        """Add a lease that was cancelled before its grant came, or is older than the history."""
        facts = lease.facts()
        row = GrantRow(number=lease.number, user=lease.user, granted_s=at_s, facts=pack(facts))
        self.add_row(row)
        return row

    def add_row(self, row: GrantRow) -> None:
        self._db.execute(
            "INSERT OR REPLACE INTO history (number, user, granted_s, facts, origin, spec,"
            " shared_id) VALUES (?, ?, ?, ?, ?, ?, ?)",
            row,
        )
        self._rows += 1

    def add_end(self, lease: LeaseRecord) -> None:
        outcome = lease.outcome
        assert outcome is not None
        self._db.execute(
            "UPDATE history SET ended_s = ?, cause = ?, exit_code = ?, outcome = ?"
            " WHERE number = ?",
            (lease.ended_s, outcome.cause, outcome.exit_code, pack(outcome), lease.number),
        )

    def grant_row(self, number: int) -> GrantRow | None:
        found = self._db.execute(
            "SELECT number, user, granted_s, facts, origin, spec, shared_id FROM history"
            " WHERE number = ?",
            (number,),
        ).fetchone()
        return GrantRow(*found) if found else None

    def shared_spec(self, shared_id: int) -> bytes:
        found = self._db.execute("SELECT spec FROM shared_specs WHERE id = ?", (shared_id,))
        packed: bytes = next(found, (b"",))[0]
        if _digest_of(packed) != shared_id:  # SQLite's own checks miss damage inside a large blob.
            raise Malformed("a job's command is not as it was stored")
        return packed

    def add_shared_spec(self, packed: bytes) -> int:
        """Store the spec, and return its id. That is a digest, and so the same in every ledger."""
        shared_id = _digest_of(packed)
        self._db.execute("INSERT OR IGNORE INTO shared_specs VALUES (?, ?)", (shared_id, packed))
        return shared_id

    def past_leases(
        self, after: int, numbers: Collection[int], now_s: float
    ) -> Iterator[PastLease]:
        """Yield the leases above `after` and those in `numbers`, in order, reading as it goes."""
        named = sorted({number for number in numbers if number <= after})
        for number in chain(named, self._numbers_above(after)):
            if row := self.grant_row(number):
                yield self._past_lease(row, now_s)

    def erase_commands(self, erasure: CommandsErased) -> int:
        """Leave of ended leases only their jobs and how they ended. Return how many changed."""
        erased = self._db.execute(
            "UPDATE history SET origin = NULL, spec = NULL, shared_id = NULL, outcome = NULL"
            " WHERE outcome IS NOT NULL AND ended_s <= :before AND (:user IS NULL OR user = :user)",
            {"before": erasure.ended_before_s, "user": erasure.user},
        )
        self._drop_unused_specs()
        return erased.rowcount

    def drop(self, numbers: Iterable[int]) -> None:
        query = "DELETE FROM history WHERE number = ?"
        self._rows -= self._db.executemany(query, zip(numbers)).rowcount

    def is_over_its_limits(self, now_s: float) -> bool:
        oldest = next(self._oldest_ended(1), None)
        if oldest is None:
            return False
        _, ended_s = oldest
        return self._is_too_large() or now_s - ended_s > self._limits.age_s * AGE_SLACK

    def drop_oldest(self, now_s: float) -> int:
        """Drop a slice of the oldest ended leases, and return the highest number among them."""
        is_too_large = self._is_too_large()
        most = min(ROWS_IN_A_TRIM, max(self._rows // 20, 1)) if is_too_large else ROWS_IN_A_TRIM
        through = 0
        for number, ended_s in self._oldest_ended(most):
            if not is_too_large and now_s - ended_s <= self._limits.age_s:
                break
            through = number
        self._rows -= self._db.execute(
            "DELETE FROM history WHERE number <= ? AND ended_s IS NOT NULL", (through,)
        ).rowcount
        self._drop_unused_specs()
        return through

    def _store_spec(self, user: str, spec: JobSpec) -> tuple[bytes, int | None]:
        """Return a row's `spec` and `shared_id`, and add a shared spec if the row needs one."""
        packed = pack(spec)
        if len(packed) < LARGE_SPEC_BYTES:
            return packed, None
        small_enough_bytes = min(len(packed) // 2, LARGEST_DIFFERENCE_BYTES)
        for shared in reversed(self._recent):
            difference = _Difference.between(shared.spec, spec) if shared.user == user else None
            if difference and len(packed_difference := pack(difference)) <= small_enough_bytes:
                return packed_difference, shared.id
        shared = _SharedSpec(self.add_shared_spec(packed), user, spec)
        self._recent.append(shared)
        return pack(_Difference.between(spec, spec)), shared.id

    def _past_lease(self, row: GrantRow, now_s: float) -> PastLease:
        past = unpack(PastLease, row.facts)._replace(
            spec=self._spec_of(row),
            origin=row.origin or b"",
            granted_ago_s=max(now_s - row.granted_s, 0),
        )
        ended_s, cause, exit_code, packed = self._db.execute(
            "SELECT ended_s, cause, exit_code, outcome FROM history WHERE number = ?", (row.number,)
        ).fetchone()
        if ended_s is None:
            return past
        if packed:
            outcome = unpack(Outcome, packed)
        else:
            outcome = Outcome(cause=cause, exit_code=exit_code, unseen=True)
        return past._replace(
            start=outcome.start, outcome=outcome, ended_ago_s=max(now_s - ended_s, 0)
        )

    def _spec_of(self, row: GrantRow) -> JobSpec | None:
        if row.spec is None:
            return None
        if row.shared_id is None:
            return unpack(JobSpec, row.spec)
        shared = unpack(JobSpec, self.shared_spec(row.shared_id))
        return unpack(_Difference, row.spec).applied_to(shared)

    def _numbers_above(self, number: int) -> Iterable[int]:
        query = "SELECT min(number) FROM history WHERE number > ?"
        while (number := self._db.execute(query, (number,)).fetchone()[0]) is not None:
            yield number

    def _oldest_ended(self, count: int) -> Iterator[tuple[int, float]]:
        query = "SELECT number, ended_s FROM history WHERE ended_s NOT NULL ORDER BY number LIMIT ?"
        return iter(self._db.execute(query, (count,)).fetchall())

    def _is_too_large(self) -> bool:
        (pages,) = self._db.execute("PRAGMA page_count").fetchone()
        (free_pages,) = self._db.execute("PRAGMA freelist_count").fetchone()
        (page_bytes,) = self._db.execute("PRAGMA page_size").fetchone()
        size_bytes = (pages - free_pages) * page_bytes
        return self._rows > self._limits.leases or size_bytes > self._limits.size_bytes

    def _drop_unused_specs(self) -> None:
        dropped = self._db.execute(
            "DELETE FROM shared_specs"
            " WHERE NOT EXISTS (SELECT 1 FROM history WHERE shared_id = shared_specs.id)"
        )
        if dropped.rowcount:
            self._recent.clear()


def _digest_of(packed: bytes) -> int:
    return int.from_bytes(hashlib.sha256(packed).digest()[:8]) % 2**62
