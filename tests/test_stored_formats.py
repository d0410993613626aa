"""Format 1 of each database, written out in full. Later releases must open these unedited."""

import sqlite3
from contextlib import closing

import msgpack

from gpubus.messages.jobs import Selection
from gpubus.services.host.ledger import Ledger
from gpubus.services.scheduler.journal import Journal

JOURNAL_1 = """
CREATE TABLE jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, user TEXT NOT NULL, key TEXT NOT NULL,
    name TEXT NOT NULL, env BLOB NOT NULL, finished_at REAL, record BLOB NOT NULL,
    UNIQUE (user, key));
CREATE INDEX jobs_by_end ON jobs (finished_at);
CREATE TABLE environments (digest BLOB PRIMARY KEY, env BLOB NOT NULL);
CREATE TABLE hosts (name TEXT PRIMARY KEY, inventory BLOB NOT NULL, last_lease INTEGER NOT NULL);
PRAGMA user_version = 1;
"""
LEDGER_1 = """
CREATE TABLE host (id TEXT NOT NULL, spent BLOB);
CREATE TABLE leases (number INTEGER PRIMARY KEY, record BLOB NOT NULL);
PRAGMA user_version = 1;
"""
START = {"warm": False, "why_cold": "no torch"}
OUTCOME = {
    "cause": "exited",
    "exit_code": 139,
    "signal": "SIGSEGV",
    "detail": None,
    "start": START,
    "run_s": 2.0,
    "stdout_bytes": 5,
    "stderr_bytes": 6,
    "work": None,
}
SPEC = {
    "argv": [b"python", b"\xff"],
    "cwd": b"/lab",
    "name": "n",
    "gpus": 2,
    "machine": "m",
    "umask": 0o27,
    "time_s": 9.0,
    "grace_s": 3.0,
    "warm": True,
    "wait_for_host": True,
    "budget_s": None,
    "nodes": 1,
    "estimate_s": 4.0,
}
JOB = {
    "id": 7,
    "user": "ann",
    "spec": SPEC,
    "submitted_at": 1.0,
    "state": "failed",
    "reason": "killed",
    "attempts": 1,
    "cancelled_by": "bob",
    "rerun_of": 3,
    "done_on": [],
    "granted_at": 2.0,
    "started_at": 3.0,
    "finished_at": 5.0,
    "start": START,
    "leases": [{"host": "box", "vlan": 10, "number": 4, "gpus": [0, 1]}],
    "outcome": OUTCOME,
}
GPU = {"index": 0, "uuid": "u", "model": "T4", "memory_bytes": 9, "emulated": False, "mig": True}
INVENTORY = {
    "machine": "m",
    "boot": "b",
    "ledger": "l",
    "vlan": 10,
    "gpus": [GPU],
    "cpu_jobs": 3,
    "beacon_s": 2.0,
}
LEASE = {
    "number": 4,
    "job_id": 7,
    "user": "ann",
    "gpus": [0, 1],
    "boot": "b",
    "outcome": OUTCOME,
    "ended_s": 5.0,
    "synthetic": True,
}


def store(path, schema, **rows):
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(schema)
        for table, row in rows.items():
            cells = [msgpack.packb(cell) if isinstance(cell, dict) else cell for cell in row]
            db.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", cells)
    return path


def holds(record, stored):
    """Whether every stored field came back. Fields added since do not matter."""
    if isinstance(stored, dict):
        return all(holds(getattr(record, name), value) for name, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(record, stored, strict=True))
    return record == stored


def test_a_journal_of_format_1(tmp_path):
    rows = {
        "jobs": (7, "ann", "key", "n", b"digest", 5.0, JOB),
        "environments": (b"digest", b"A=1"),
        "hosts": ("box", INVENTORY, 4),
    }
    journal = Journal(store(tmp_path / "journal.db", JOURNAL_1, **rows))
    assert holds(list(journal.finished(Selection(), 0)), [JOB])
    assert holds(journal.snapshot(), {"last_job_id": 7, "hosts": [["box", INVENTORY, 4]]})
    assert (journal.env_of(7), journal.job_id_of("ann", "key")) == (b"A=1", 7)


def test_a_ledger_of_format_1(tmp_path):
    rows = {"host": ("l", {"ranges": [[1, 2], [4, 4]]}), "leases": (4, LEASE)}
    ledger = Ledger(store(tmp_path / "ledger.db", LEDGER_1, **rows))
    assert holds(ledger.leases(), [LEASE])
    assert (ledger.id, ledger.spent().ranges) == ("l", ((1, 2), (4, 4)))
