"""What the Store writes to its shelf, and what it reads back."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from gpubus.messages.files import SnapshotId
from gpubus.messages.jobs import Stream


class Quotas(NamedTuple):
    quota_bytes: int
    snapshot_bytes: int
    keep_snapshots_s: float
    log_bytes: int
    log_quota_bytes: int
    keep_logs_s: float


class LogId(NamedTuple):
    user: str
    job_id: int
    host: str
    number: int
    stream: Stream


class LogState(NamedTuple):
    end: int = 0  # Of what was copied.
    closed: bool = False


class ChunkAdded(NamedTuple):
    user: str
    digest: bytes
    data: bytes
    at: float


class Sealed(NamedTuple):
    snapshot: SnapshotId
    digests: Iterable[bytes]  # Empty for one that was sealed before, and is only used again.
    at: float


class SnapshotsDropped(NamedTuple):
    """With them go the chunks that no other has, and those never sealed, if old enough."""

    snapshots: tuple[SnapshotId, ...]
    user: str | None
    unsealed_before: float


class LogExtended(NamedTuple):
    log: LogId
    offset: int
    data: bytes
    closed: bool
    cut: tuple[int, int]  # The parts that lie wholly between these offsets go.
    at: float


class LogsDropped(NamedTuple):
    user: str | None
    written_before: float
    quota_bytes: int  # Past this, each user's oldest go too.
    only_closed: bool


Change = ChunkAdded | Sealed | SnapshotsDropped | LogExtended | LogsDropped


class Shelf(Protocol):
    """As of the last batch. A core only reads it."""

    def room_bytes(self) -> int: ...

    def used_bytes(self, user: str) -> int: ...

    def total_bytes(self) -> int: ...

    def size_of(self, user: str, digest: bytes) -> int | None: ...

    def chunk(self, user: str, digest: bytes) -> bytes | None: ...

    def is_sealed(self, snapshot: SnapshotId) -> bool: ...

    def unused_since(self, user: str | None, at: float) -> list[SnapshotId]: ...

    def log_state(self, log: LogId) -> LogState | None: ...

    def log_parts(self, log: LogId, offset: int) -> Iterable[tuple[int, bytes]]:
        """Those that end after the offset, in order."""

    def log_parts_backwards(self, log: LogId) -> Iterable[tuple[int, bytes]]: ...
