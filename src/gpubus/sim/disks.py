"""The journal, in memory. It outlives a core, as the file outlives a process."""

from collections.abc import Iterator
from copy import copy

from gpubus.messages.audit import AuditEntry
from gpubus.messages.hosts import Inventory
from gpubus.messages.jobs import FINAL_STATES, Job, Selection
from gpubus.messages.members import Roster
from gpubus.messages.speeds import ModelsMeasured
from gpubus.services.scheduler.journal import changes
from gpubus.services.scheduler.journal.command_records import JobCommand
from gpubus.services.scheduler.journal.recovery_records import Lineage, Mark, RecoveryRecord
from gpubus.services.scheduler.journal.speed_records import CommandRuns, RunsForgotten
from gpubus.services.scheduler.queue.dependencies import ids_among


class MemoryJournal:
    """Stands in for the scheduler's journal. It never prunes a job."""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self._ids: dict[tuple[str, str], int] = {}
        self._keys: dict[int, str] = {}
        self._envs: dict[int, bytes] = {}
        self._inventories: dict[str, Inventory] = {}
        self._last_leases: dict[str, int] = {}
        self._marks: dict[str, str] = {}
        self._usage: dict[str, changes.UsageChanged] = {}
        self._commands: dict[int, JobCommand] = {}
        self._dooms: list[changes.JobsDoomed] = []
        self._command_runs: dict[bytes, CommandRuns] = {}
        self._measured = ModelsMeasured()
        self._roster = Roster()
        self._mark = Mark()
        self._lineage = Lineage()
        self._recovery: RecoveryRecord | None = None

    def copy(self) -> "MemoryJournal":
        """Return a backup, which later commits leave as it is."""
        backup = MemoryJournal()
        backup.restore(self)
        return backup

    def restore(self, backup: "MemoryJournal") -> None:
        """Roll back to a backup. Records are frozen, so only the tables need copying."""
        for name, value in vars(backup).items():
            setattr(self, name, copy(value))

    def recover(self) -> changes.Recovered:
        return changes.Recovered(
            last_job_id=max(self.jobs, default=0),
            unfinished=[
                job for _, job in sorted(self.jobs.items()) if job.state not in FINAL_STATES
            ],
            hosts=[
                changes.KnownHost(name, inventory, self._last_leases.get(name, 0))
                for name, inventory in self._inventories.items()
            ],
            draining={name for name, mark in self._marks.items() if mark == "draining"},
            forgotten={name for name, mark in self._marks.items() if mark == "forgotten"},
            recent=[job for job in self.jobs.values() if job.state in FINAL_STATES],
            usage=list(self._usage.values()),
            commands=list(self._commands.values()),
            dooms=list(self._dooms),
            command_runs=list(self._command_runs.values()),
            measured=self._measured,
            roster=self._roster,
            mark=self._mark,
            lineage=self._lineage,
            recovery=self._recovery,
        )

    def commit(self, batch: list[changes.Change]) -> None:
        for change in batch:
            match change:
                case changes.JobChanged(job):
                    self.jobs[job.id] = job
                case changes.JobAdded(job, key, env):
                    self.jobs[job.id] = job
                    self._ids[job.user, key] = job.id
                    self._keys[job.id] = key
                    if env:
                        self._envs[job.id] = env
                case changes.LeaseCounted(host, number):
                    self._last_leases[host] = number
                case changes.HostChanged(name, inventory):
                    self._inventories[name] = inventory
                case changes.HostMarked(name, mark):
                    self._marks[name] = mark
                case changes.UsageChanged(user):
                    self._usage[user] = change
                case changes.HostRemoved(name):
                    for table in (self._inventories, self._last_leases, self._marks):
                        table.pop(name, None)
                case JobCommand(number=number):
                    self._commands[number] = change
                case changes.JobsDoomed():
                    self._dooms.append(change)
                case changes.DoomsServed():
                    self._dooms = []
                case CommandRuns(key=key):
                    self._command_runs[key] = change
                case RunsForgotten(key):
                    self._command_runs.pop(key, None)
                case ModelsMeasured():
                    self._measured = change
                case Roster():
                    self._roster = change
                case Mark():
                    self._mark = change
                case Lineage():
                    self._lineage = change
                case RecoveryRecord():
                    self._recovery = change

    def job_id_of(self, user: str, key: str) -> int | None:
        return self._ids.get((user, key))

    def knows_any(self, user: str, keys: list[str]) -> bool:
        return any((user, key) in self._ids for key in keys)

    def key_of(self, job_id: int) -> str | None:
        return self._keys.get(job_id)

    def env_of(self, job_id: int) -> bytes | None:
        return self._envs.get(job_id, b"")

    def count(self, pruning: changes.JobsPruned) -> int:
        return 0  # A simulated journal keeps every job.

    def finished(self, selection: Selection, after_id: int) -> Iterator[Job]:
        job_ids = ids_among(selection.ranges, self.jobs) if selection.ranges else self.jobs
        for job_id in sorted(job_ids):
            job = self.jobs[job_id]
            if job_id > after_id and job.state in FINAL_STATES and selection.matches(job):
                yield job

    def endings(self, low_id: int, high_id: int) -> Iterator[changes.Ending]:
        for job in self.finished(Selection(ranges=((low_id, high_id),)), 0):
            yield changes.Ending(state=job.state, first_id=job.id, jobs=1)

    def audit_entries(
        self, after: int, since_at: float, most: int
    ) -> Iterator[tuple[int, AuditEntry]]:
        return iter(())  # A simulated journal keeps no audit trail.

    def ended_between(self, since_at: float, before: tuple[float, int]) -> Iterator[Job]:
        ends = ((job.finished_at, job.id) for job in self.jobs.values() if job.finished_at)
        wanted = sorted((end for end in ends if (since_at, 0) <= end < before), reverse=True)
        return (self.jobs[job_id] for _, job_id in wanted)
