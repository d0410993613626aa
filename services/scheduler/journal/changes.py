"""What the scheduler writes to its journal, and what it reads back."""

from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple, Protocol

from gpubus.messages.audit import AuditEntry
from gpubus.messages.hosts import Inventory
from gpubus.messages.jobs import Job, Selection, State
from gpubus.messages.members import Roster
from gpubus.messages.records import Natural, Record
from gpubus.messages.speeds import ModelsMeasured
from gpubus.services.scheduler.journal.command_records import JobCommand
from gpubus.services.scheduler.journal.recovery_records import Lineage, Mark, RecoveryRecord
from gpubus.services.scheduler.journal.speed_records import CommandRuns, RunsForgotten


class JobAdded(NamedTuple):
    job: Job
    key: str
    env: bytes


class JobChanged(NamedTuple):
    job: Job


class JobsDoomed(Record, frozen=True, kw_only=True):
    """Waiting jobs that must fail, because one that they waited for did."""

    why: str
    job_ids: list[Natural]


class DoomsServed(NamedTuple):
    """Every doomed job has ended."""


class HostChanged(NamedTuple):
    name: str
    inventory: Inventory


class HostMarked(NamedTuple):
    name: str
    mark: Literal["", "draining", "forgotten"]


class HostRemoved(NamedTuple):
    name: str


class LeaseCounted(NamedTuple):
    """A host's latest lease number, which must never be used again."""

    host: str
    number: int


class EnvironmentsExpired(NamedTuple):
    ended_before: float


class UsageChanged(NamedTuple):
    """A user's decayed GPU time, for the `fair` order."""

    user: str
    gpu_s: float
    at_s: float


class JobsPruned(NamedTuple):
    """Finished jobs to erase."""

    user: str | None  # None means every user's.
    ended_before: float
    unfetched: bool  # Even those whose outputs nobody has fetched.
    now: float
    spare: tuple[int, ...] = ()  # The ids of jobs to keep all the same.
    ids: tuple[int, int] = (0, 2**62)  # The lowest and the highest, which a slice narrows.
    is_last: bool = True  # The last slice also erases what only the pruned jobs used.


class SettingsSeen(Record, frozen=True, kw_only=True):
    """The head's settings when the scheduler last started, each as its key and its value."""

    values: tuple[tuple[str, str], ...] = ()


Change = (
    JobAdded
    | JobChanged
    | JobsPruned
    | JobCommand
    | JobsDoomed
    | DoomsServed
    | EnvironmentsExpired
    | Roster
    | HostChanged
    | HostMarked
    | HostRemoved
    | LeaseCounted
    | UsageChanged
    | Mark
    | Lineage
    | AuditEntry
    | SettingsSeen
    | RecoveryRecord
    | ModelsMeasured
    | CommandRuns
    | RunsForgotten
)


class KnownHost(NamedTuple):
    name: str
    inventory: Inventory
    last_lease: int


class Ending(NamedTuple):
    """Some jobs that have all ended in one state."""

    state: State
    first_id: int
    jobs: int


class Recovered(NamedTuple):
    """All that a starting scheduler reads from its journal into memory."""

    last_job_id: int = 0
    unfinished: Iterable[Job] = ()
    hosts: Collection[KnownHost] = ()
    draining: Collection[str] = ()
    forgotten: Collection[str] = ()
    roster: Roster = Roster()
    recent: Iterable[Job] = ()  # The last to have ended, to learn run times from.
    usage: Iterable[UsageChanged] = ()
    mark: Mark = Mark()
    lineage: Lineage = Lineage()
    recovery: RecoveryRecord | None = None  # None if no rollback has ever been noticed.
    commands: Iterable[JobCommand] = ()  # In the order of their numbers.
    dooms: Iterable[JobsDoomed] = ()
    measured: ModelsMeasured = ModelsMeasured()
    command_runs: Iterable[CommandRuns] = ()  # The one that ran longest ago comes first.


class Archive(Protocol):
    """What is too large to keep in memory, as of the last batch. A core only reads it."""

    def job_id_of(self, user: str, key: str) -> int | None:
        """Return the id of the job that the user submitted with this idempotency key."""

    def knows_any(self, user: str, keys: list[str]) -> bool:
        """Whether the user has submitted a job with any of these keys."""

    def key_of(self, job_id: int) -> str | None:
        """Return the job's idempotency key, or None if there is no such job."""

    def env_of(self, job_id: int) -> bytes | None:
        """Return the job's packed environment, or None if it has been erased."""

    def count(self, pruning: JobsPruned) -> int:
        """Return how many jobs the pruning would erase."""

    def finished(self, selection: Selection, after_id: int) -> Iterator[Job]:
        """Yield the selected jobs that have ended, and perhaps others, in the order of ids."""

    def endings(self, low_id: int, high_id: int) -> Iterator[Ending]:
        """Yield how the jobs in that range have ended. Each ended job is in exactly one ending."""

    def audit_entries(
        self, after: int, since_at: float, most: int
    ) -> Iterator[tuple[int, AuditEntry]]:
        """Yield the audit entries whose ids are above `after`, each with its id, in that order."""

    def ended_between(self, since_at: float, before: tuple[float, int]) -> Iterator[Job]:
        """Yield the jobs that ended from `since_at` until `before`, the latest first.

        `before` is an end time and a job's id, which breaks ties.
        """
