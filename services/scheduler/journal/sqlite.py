"""The scheduler's SQLite journal. One batch of changes is one fsynced commit."""

import hashlib
import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from gpubus.messages.audit import AuditEntry
from gpubus.messages.hosts import Inventory
from gpubus.messages.jobs import FINAL_STATES, Job, Selection
from gpubus.messages.members import Roster
from gpubus.messages.records import R, pack, unpack
from gpubus.messages.speeds import ModelsMeasured
from gpubus.runtime.database import give_back_space, open_database, transaction
from gpubus.services.scheduler.journal.audit_table import add_entry, entries_after
from gpubus.services.scheduler.journal.changes import (
    Change,
    DoomsServed,
    Ending,
    EnvironmentsExpired,
    HostChanged,
    HostMarked,
    HostRemoved,
    JobAdded,
    JobChanged,
    JobsDoomed,
    JobsPruned,
    KnownHost,
    LeaseCounted,
    Recovered,
    SettingsSeen,
    UsageChanged,
)
from gpubus.services.scheduler.journal.command_records import KEPT_COMMANDS, JobCommand
from gpubus.services.scheduler.journal.models import IS_A_DELTA, Models
from gpubus.services.scheduler.journal.records import pack_jobs, unpack_jobs
from gpubus.services.scheduler.journal.recovery_records import Lineage, Mark, RecoveryRecord
from gpubus.services.scheduler.journal.speed_records import CommandRuns, RunsForgotten

MIGRATIONS = (
    """
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        key TEXT NOT NULL,
        name TEXT NOT NULL,
        env BLOB NOT NULL,
        finished_at REAL,
        record BLOB NOT NULL,
        UNIQUE (user, key)
    );
    CREATE INDEX jobs_by_end ON jobs (finished_at);
    CREATE TABLE environments (digest BLOB PRIMARY KEY, env BLOB NOT NULL);
    CREATE TABLE hosts (name TEXT PRIMARY KEY, inventory BLOB NOT NULL, last_lease INTEGER NOT NULL)
    """,
    """
    ALTER TABLE hosts ADD COLUMN mark TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD COLUMN unfetched INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE roster (only INTEGER PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE pruned (user TEXT, key TEXT, id INTEGER, at REAL, PRIMARY KEY (user, key))
    """,
    "CREATE TABLE usage (user TEXT PRIMARY KEY, gpu_s REAL NOT NULL, at REAL NOT NULL)",
    # No table changes, but a scheduler of format 3 would run jobs without their inputs and data.
    "SELECT 1",
    """
    CREATE TABLE facts (name TEXT PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE models (digest BLOB PRIMARY KEY, sweep INTEGER NOT NULL, record BLOB NOT NULL);
    CREATE INDEX models_by_sweep ON models (sweep);
    ALTER TABLE jobs ADD COLUMN state TEXT;
    CREATE INDEX ended_jobs_by_state ON jobs (state) WHERE finished_at IS NOT NULL;
    CREATE TABLE dooms (record BLOB NOT NULL);
    CREATE TABLE speeds (key BLOB NOT NULL UNIQUE, record BLOB NOT NULL);
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY,
        series TEXT NOT NULL,
        number INTEGER NOT NULL,
        at REAL NOT NULL,
        record BLOB NOT NULL,
        UNIQUE (series, number)
    );
    CREATE TABLE commands (number INTEGER PRIMARY KEY, is_over INTEGER, record BLOB NOT NULL)
    """,
)
_FACT_NAMES: dict[type, str] = {
    Mark: "mark",
    Lineage: "lineage",
    RecoveryRecord: "recovery",
    SettingsSeen: "settings",
    ModelsMeasured: "measured",
}
_OF_ONE_JOB = (JobAdded, JobChanged)
_ALL_IDS = ((0, 2**62),)
_PRUNABLE = "user = coalesce(?, user) AND finished_at <= ? AND (? OR NOT unfetched)"
_PRUNABLE += " AND id NOT IN (SELECT value FROM json_each(?)) AND id BETWEEN ? AND ?"
RECENT_JOBS = 3000  # So many finished jobs are read at a start, to learn run times from.
KEEP_KEYS_S = 3600.0  # A client may still be repeating the request of a job that is pruned.
KEYS_IN_A_SLICE = 5000  # Each slice of a prune forgets so many older keys at most.


class Journal:
    """Commits the core's changes, and is the `Archive` that the core reads."""

    def __init__(self, path: Path) -> None:
        self._db = open_database(path, MIGRATIONS)
        self._models = Models(self._db)

    @property
    def connection(self) -> sqlite3.Connection:
        return self._db

    def close(self) -> None:
        self._db.close()

    def recover(self) -> Recovered:
        """Return what a starting scheduler needs. The jobs are read as they are asked for."""
        last = self._db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").fetchone()
        hosts = self._db.execute("SELECT name, inventory, last_lease, mark FROM hosts").fetchall()
        roster = self._db.execute("SELECT record FROM roster").fetchone()
        return Recovered(
            last_job_id=last[0] if last else 0,
            unfinished=self._jobs("finished_at IS NULL ORDER BY id"),
            hosts=[KnownHost(name, unpack(Inventory, data), n) for name, data, n, _ in hosts],
            draining={name for name, *_, mark in hosts if mark == "draining"},
            forgotten={name for name, *_, mark in hosts if mark == "forgotten"},
            roster=unpack(Roster, roster[0]) if roster else Roster(),
            recent=self._jobs(
                "id IN (SELECT id FROM jobs WHERE finished_at IS NOT NULL"
                " ORDER BY finished_at DESC LIMIT ?) ORDER BY finished_at",
                (RECENT_JOBS,),
            ),
            usage=[UsageChanged(*row) for row in self._db.execute("SELECT * FROM usage")],
            mark=self._fact(Mark) or Mark(),
            lineage=self._fact(Lineage) or Lineage(),
            recovery=self._fact(RecoveryRecord),
            commands=self._records(JobCommand, "commands"),
            dooms=self._records(JobsDoomed, "dooms"),
            measured=self._fact(ModelsMeasured) or ModelsMeasured(),
            command_runs=self._records(CommandRuns, "speeds"),
        )

    def _records(self, kind: type[R], table: str) -> Iterator[R]:
        for (record,) in self._db.execute(f"SELECT record FROM {table} ORDER BY rowid"):
            yield unpack(kind, record)

    def settings_seen(self) -> SettingsSeen | None:
        return self._fact(SettingsSeen)

    def _fact(self, kind: type[R]) -> R | None:
        rows = self._db.execute("SELECT record FROM facts WHERE name = ?", (_FACT_NAMES[kind],))
        return next((unpack(kind, record) for (record,) in rows), None)

    def commit(self, changes: list[Change]) -> None:
        # A job that is queued and granted in one batch is packed and written once.
        latest = {each.job.id: each.job for each in changes if type(each) is JobChanged}
        added = [each for each in changes if type(each) is JobAdded]
        with transaction(self._db):
            self._add([(latest.pop(new.job.id, new.job), new.key, new.env) for new in added])
            self._change(latest.values())
            erased = [self._write(each) for each in changes if type(each) not in _OF_ONE_JOB]
        if any(erased):  # Or the erased values would live on in the write-ahead log.
            give_back_space(self._db)

    def _add(self, jobs: list[tuple[Job, str, bytes]]) -> None:
        digests = {env: hashlib.sha256(env).digest() for env in {env for _, _, env in jobs}}
        for env, digest in digests.items():  # A sweep stores its environment once.
            self._db.execute("INSERT OR IGNORE INTO environments VALUES (?, ?)", (digest, env))
        records = self._stored([job for job, _, _ in jobs])
        rows = [
            (job.id, job.user, key, job.spec.name, bytearray(digests[env]), *_progress(job, record))
            for (job, key, env), record in zip(jobs, records, strict=True)
        ]
        self._db.executemany(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, nullif(?, ''), ?, ?, ?)", rows
        )

    def _change(self, jobs: Collection[Job]) -> None:
        self._db.executemany(
            "UPDATE jobs SET finished_at = nullif(?, ''), record = ?, unfetched = ?, state = ?"
            " WHERE id = ?",
            [
                (*_progress(j, record), j.id)
                for j, record in zip(jobs, self._stored(jobs), strict=True)
            ],
        )

    def _stored(self, jobs: Collection[Job]) -> Iterator[bytes]:
        return map(self._models.shortened, jobs, pack_jobs(jobs))

    def _write(self, change: Change) -> bool:
        """Write a change that is not of one job. Return whether it erased anything."""
        execute = self._db.execute
        match change:
            case AuditEntry():
                add_entry(self._db, change)
            case Mark() | Lineage() | RecoveryRecord() | SettingsSeen() | ModelsMeasured():
                execute(
                    "INSERT INTO facts VALUES (?, ?)"
                    " ON CONFLICT (name) DO UPDATE SET record = excluded.record",
                    (_FACT_NAMES[type(change)], pack(change)),
                )
            case JobCommand(number=number, plan=plan):
                row = (number, plan is None, pack(change))
                execute("INSERT OR REPLACE INTO commands VALUES (?, ?, ?)", row)
                too_old = number - KEPT_COMMANDS
                execute("DELETE FROM commands WHERE number <= ? AND is_over", (too_old,))
            case CommandRuns(key=key):
                execute("INSERT OR REPLACE INTO speeds VALUES (?, ?)", (key, pack(change)))
            case RunsForgotten(key):
                execute("DELETE FROM speeds WHERE key = ?", (key,))
            case JobsDoomed():
                execute("INSERT INTO dooms VALUES (?)", (pack(change),))
            case DoomsServed():
                execute("DELETE FROM dooms")
            case HostChanged(name, inventory):
                execute(
                    "INSERT INTO hosts VALUES (?, ?, 0, '')"
                    " ON CONFLICT (name) DO UPDATE SET inventory = excluded.inventory",
                    (name, pack(inventory)),
                )
            case HostMarked(name, mark):
                execute("UPDATE hosts SET mark = ? WHERE name = ?", (mark, name))
            case HostRemoved(name):
                execute("DELETE FROM hosts WHERE name = ?", (name,))
            case Roster():
                execute("INSERT OR REPLACE INTO roster VALUES (1, ?)", (pack(change),))
            case JobsPruned():
                return self._prune(change)
            case LeaseCounted(host, number):
                execute("UPDATE hosts SET last_lease = ? WHERE name = ?", (number, host))
            case UsageChanged():
                execute("INSERT OR REPLACE INTO usage VALUES (?, ?, ?)", change)
            case EnvironmentsExpired(ended_before):
                erasure = execute(
                    "DELETE FROM environments"
                    " WHERE EXISTS (SELECT 1 FROM jobs WHERE finished_at < ?1) AND digest NOT IN"
                    " (SELECT env FROM jobs WHERE finished_at IS NULL OR finished_at >= ?1)",
                    (ended_before,),
                )
                return erasure.rowcount > 0
        return False

    def _prune(self, pruning: JobsPruned) -> bool:
        """Erase the jobs, but not the recent ones' keys. Return whether to give back space."""
        execute = self._db.execute
        which = _which(pruning)
        since = pruning.now - KEEP_KEYS_S
        execute(
            "DELETE FROM pruned WHERE rowid IN (SELECT rowid FROM pruned WHERE at < ? LIMIT ?)",
            (since, KEYS_IN_A_SLICE),
        )
        execute(
            "INSERT OR REPLACE INTO pruned SELECT user, key, id, finished_at FROM jobs"
            f" WHERE {_PRUNABLE} AND finished_at >= ?",
            (*which, since),
        )
        execute(f"DELETE FROM jobs WHERE {_PRUNABLE}", which)
        if not pruning.is_last:
            return False
        execute("DELETE FROM environments WHERE digest NOT IN (SELECT env FROM jobs)")
        self._models.erase_the_unused()
        return True

    def count(self, pruning: JobsPruned) -> int:
        rows = self._db.execute(f"SELECT count(*) FROM jobs WHERE {_PRUNABLE}", _which(pruning))
        return int(rows.fetchone()[0])

    def job_id_of(self, user: str, key: str) -> int | None:
        rows = self._db.execute(
            "SELECT id FROM jobs WHERE user = ?1 AND key = ?2"
            " UNION ALL SELECT id FROM pruned WHERE user = ?1 AND key = ?2",
            (user, key),
        )
        return next((job_id for (job_id,) in rows), None)

    def knows_any(self, user: str, keys: list[str]) -> bool:
        among = f"user = ? AND key IN ({','.join('?' * len(keys))})"
        queries = (f"SELECT 1 FROM {table} WHERE {among}" for table in ("jobs", "pruned"))
        return any(self._db.execute(query, (user, *keys)).fetchone() for query in queries)

    def key_of(self, job_id: int) -> str | None:
        rows = self._db.execute("SELECT key FROM jobs WHERE id = ?", (job_id,))
        return next((key for (key,) in rows), None)

    def env_of(self, job_id: int) -> bytes | None:
        rows = self._db.execute(
            "SELECT environments.env FROM jobs JOIN environments ON digest = jobs.env WHERE id = ?",
            (job_id,),
        )
        return next((env for (env,) in rows), None)

    def finished(self, selection: Selection, after_id: int) -> Iterator[Job]:
        # No column has the sweep. Looking for its bytes spares unpacking every other job.
        mark = pack("sweep") + pack(selection.sweep) if selection.sweep else None
        for low, high in sorted(selection.ranges or _ALL_IDS):
            # The + keeps SQLite on the ids, and off an index that would need a sort.
            yield from self._jobs(
                "id BETWEEN ? AND ? AND +finished_at IS NOT NULL"
                " AND name = coalesce(?, name) AND +user = coalesce(?, user)"
                f" AND (coalesce(instr(record, ?), 1) OR {IS_A_DELTA}) ORDER BY id",
                (max(low, after_id + 1), high, selection.name, selection.user, mark),
            )
            after_id = max(after_id, high)

    def endings(self, low_id: int, high_id: int) -> Iterator[Ending]:
        condition = "state IS ? AND id BETWEEN ? AND ? AND finished_at IS NOT NULL"
        for state in sorted(FINAL_STATES):
            first_id, jobs = self._db.execute(
                f"SELECT min(id), count(*) FROM jobs WHERE {condition}", (state, low_id, high_id)
            ).fetchone()
            if jobs:
                yield Ending(state=state, first_id=first_id, jobs=jobs)
        # A job that ended under an older format has its state only in its record.
        for job in self._jobs(condition, (None, low_id, high_id)):
            yield Ending(state=job.state, first_id=job.id, jobs=1)

    def audit_entries(
        self, after: int, since_at: float, most: int
    ) -> Iterator[tuple[int, AuditEntry]]:
        return entries_after(self._db, after, since_at, most)

    def ended_between(self, since_at: float, before: tuple[float, int]) -> Iterator[Job]:
        return self._jobs(
            "finished_at BETWEEN ?1 AND ?2 AND (finished_at < ?2 OR id < ?3)"
            " ORDER BY finished_at DESC, id DESC",
            (since_at, *before),
        )

    def _jobs(self, condition: str, values: Iterable[object] = ()) -> Iterator[Job]:
        rows = self._db.execute(f"SELECT record FROM jobs WHERE {condition}", [*values])
        return unpack_jobs(self._models.whole(record) for (record,) in rows)


def _progress(job: Job, record: bytes) -> tuple[float | str, bytearray, int, str]:
    """Return the columns that change as a job goes on: finished_at, record, unfetched and state.

    Their types are those that sqlite3 binds without a slow search for an adapter. So the empty
    string stands for None, and the statements turn it back with `nullif`.
    """
    finished_at = "" if job.finished_at is None else job.finished_at
    return finished_at, bytearray(record), int(job.has_unfetched_outputs()), job.state


def _which(pruning: JobsPruned) -> tuple[object, ...]:
    """Return the parameters of `_PRUNABLE`."""
    spare = json.dumps(pruning.spare)
    return (pruning.user, pruning.ended_before, pruning.unfetched, spare, *pruning.ids)
