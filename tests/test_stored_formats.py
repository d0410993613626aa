"""Each format of each database, written out in full. Later releases must open these unedited."""

import hashlib
import json
import sqlite3
from contextlib import closing

import msgpack

from gpubus.messages import data_trees
from gpubus.messages.files import SnapshotId
from gpubus.messages.jobs import Selection
from gpubus.messages.trees import read_tree
from gpubus.runtime.database import FOR_BLOBS, open_database
from gpubus.services.host.ledger import Ledger
from gpubus.services.scheduler.journal.sqlite import Journal
from gpubus.services.store import shelf
from gpubus.services.store.changes import SnapshotsDropped
from gpubus.services.store.packs import Packs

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
    assert holds(journal.recover(), {"last_job_id": 7, "hosts": [["box", INVENTORY, 4]]})
    assert (journal.env_of(7), journal.job_id_of("ann", "key")) == (b"A=1", 7)


def test_a_ledger_of_format_1(tmp_path):
    rows = {"host": ("l", {"ranges": [[1, 2], [4, 4]]}), "leases": (4, LEASE)}
    ledger = Ledger(store(tmp_path / "ledger.db", LEDGER_1, **rows))
    assert holds(ledger.leases(), [LEASE])
    assert (ledger.id, ledger.spent().ranges) == ("l", ((1, 2), (4, 4)))


JOURNAL_2 = (
    JOURNAL_1.replace("user_version = 1", "user_version = 2")
    + """
ALTER TABLE hosts ADD COLUMN mark TEXT NOT NULL DEFAULT '';
ALTER TABLE jobs ADD COLUMN unfetched INTEGER NOT NULL DEFAULT 0;
CREATE TABLE roster (only INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE pruned (user TEXT, key TEXT, id INTEGER, at REAL, PRIMARY KEY (user, key));
"""
)
LEDGER_2 = (
    LEDGER_1.replace("user_version = 1", "user_version = 2")
    + """
ALTER TABLE host ADD COLUMN place BLOB;
"""
)
SHELF_1 = """
CREATE TABLE chunks (id INTEGER PRIMARY KEY, user TEXT NOT NULL, digest BLOB NOT NULL,
    size INTEGER NOT NULL, put_at REAL NOT NULL, UNIQUE (user, digest));
CREATE TABLE contents (chunk INTEGER PRIMARY KEY, data BLOB, pack TEXT, start INTEGER);
CREATE TABLE snapshots (id INTEGER PRIMARY KEY, user TEXT NOT NULL, root BLOB NOT NULL,
    used_at REAL NOT NULL, UNIQUE (user, root));
CREATE TABLE uses (snapshot INT, chunk INT, PRIMARY KEY (snapshot, chunk)) WITHOUT ROWID;
CREATE TABLE logs (id INTEGER PRIMARY KEY, user TEXT NOT NULL, job INTEGER NOT NULL,
    host TEXT NOT NULL, number INTEGER NOT NULL, stream TEXT NOT NULL, end INTEGER NOT NULL,
    closed INTEGER NOT NULL, written_at REAL NOT NULL, UNIQUE (user, job, host, number, stream));
CREATE TABLE log_parts (log INTEGER, start INTEGER, end INTEGER, data BLOB);
CREATE UNIQUE INDEX log_parts_in_order ON log_parts (log, end, start);
PRAGMA user_version = 1;
"""
SPEC_2 = SPEC | {
    "origin": "m", "shared": {"path": b"/lab", "proof": "p"}, "snapshot": b"root",
    "env_names": [b"A"], "requirements": b"r.txt", "setup": b"true", "needs": [b"/data"],
    "host": "box", "vlan": 10, "gang": "ranks", "failover": True,
}  # fmt: skip
JOB_2 = JOB | {
    "spec": SPEC_2, "done_on": [0], "earlier": [JOB["leases"]], "term_s": 30.0, "blamed": 0,
    "meeting": {"address": "10.0.0.1", "port": 29500, "go": True}, "fetched": True,
    "outputs": {"files": 1, "size_bytes": 2}, "start": START | {"account": "ann"},
}  # fmt: skip
MEMBER = {"name": "ann", "role": "user", "vlans": [20], "key": "k", "account": "a", "joined": True}
ROSTER = {
    "version": 3,
    "members": [MEMBER],
    "buses": [{"vlan": 20, "endpoint": "e", "publish_endpoint": "p", "key": "k", "router": "r"}],
    "invitations": [{"key": "i", "member": MEMBER, "expires_at": 9.0}],
}
LEASE_2 = LEASE | {
    "place": "account:ann", "attempt": 2, "has_snapshot": True, "gang": True, "term_s": 30.0,
    "grace_s": 3.0,
}  # fmt: skip
TREE = {
    "format": 1,
    "entries": [
        {
            "path": b"a",
            "kind": "file",
            "mode": 0o751,
            "size": 1,
            "mtime_ns": 5,
            "content": bytes(32),
        }
    ],
}


def test_a_journal_of_format_2(tmp_path):
    rows = {
        "jobs": (7, "ann", "key", "n", b"digest", 5.0, JOB_2, 0),
        "hosts": ("box", INVENTORY | {"address": "10.0.0.1", "uid": 5}, 4, "draining"),
        "roster": (1, ROSTER),
        "pruned": ("ann", "old", 2, 1.0),
    }
    journal = Journal(store(tmp_path / "journal.db", JOURNAL_2, **rows))
    assert holds(list(journal.finished(Selection(), 0)), [JOB_2])
    assert holds(journal.recover(), {"roster": ROSTER, "draining": {"box"}})
    assert journal.job_id_of("ann", "old") == 2


def test_a_ledger_of_format_2(tmp_path):
    rows = {"host": ("l", None, b"m:/home"), "leases": (4, LEASE_2)}
    ledger = Ledger(store(tmp_path / "ledger.db", LEDGER_2, **rows))
    assert holds(ledger.leases(), [LEASE_2]) and not ledger.settle_at("m:/home")


def test_a_ledger_of_format_2_gains_a_history_that_says_what_it_lacks(tmp_path):
    rows = {"host": ("l", {"ranges": [[1, 4]]}, b"m:/home"), "leases": (4, LEASE_2)}
    ledger = Ledger(store(tmp_path / "ledger.db", LEDGER_2, **rows))
    (past,) = ledger.past_leases(0, (), 0)
    assert (past.lease.number, past.job_id, past.spec) == (4, LEASE_2["job_id"], None)
    assert (ledger.id, ledger.first_id, ledger.forgotten_through()) == ("l", "l", 4)


LEDGER_3 = (
    LEDGER_2.replace("user_version = 2", "user_version = 3")
    + """
ALTER TABLE host ADD COLUMN first_id TEXT;
ALTER TABLE host ADD COLUMN commits INTEGER NOT NULL DEFAULT 0;
ALTER TABLE host ADD COLUMN forgotten_through INTEGER;
ALTER TABLE host ADD COLUMN cluster TEXT;
CREATE TABLE sealed (kind TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE shared_specs (id INTEGER PRIMARY KEY, spec BLOB NOT NULL);
CREATE TABLE history (number INTEGER PRIMARY KEY, user TEXT NOT NULL, granted_s REAL NOT NULL,
    facts BLOB NOT NULL, origin BLOB, spec BLOB, shared_id INTEGER,
    ended_s REAL, cause TEXT, exit_code INTEGER, outcome BLOB);
CREATE INDEX history_by_shared_spec ON history (shared_id) WHERE shared_id IS NOT NULL;
"""
)


def test_a_ledger_of_format_3(tmp_path):
    mark = {"version": 9, "packed": b"p", "seal": b"s"}
    lease = {"host": "box", "vlan": 10, "number": 4, "gpus": [0]}
    facts = {"job_id": 7, "user": "ann", "attempt": 2, "lease": lease}
    shared = {"argv": [b"echo", b"one"]}
    shared_id = int.from_bytes(hashlib.sha256(msgpack.packb(shared)).digest()[:8]) % 2**62
    difference = {"arguments": [[1, b"two"]], "name": "n", "array_index": 2}
    rows = {
        "host": ("l", {"ranges": [[1, 4]]}, b"m:/home", "first", 12, 3, "cluster"),
        "sealed": ("mark", mark),
        "shared_specs": (shared_id, shared),
        "history": (4, "ann", 1.0, facts, b"o", difference, shared_id, 2.0, "exited", 0, OUTCOME),
    }
    ledger = Ledger(store(tmp_path / "ledger.db", LEDGER_3, **rows))
    spec = {"argv": [b"echo", b"two"], "name": "n", "array_index": 2}
    past = {**facts, "origin": b"o", "spec": spec, "outcome": OUTCOME, "ended_ago_s": 3.0}
    assert holds(list(ledger.past_leases(0, (), 5.0)), [past]) and holds(
        ledger.sealed("mark"), mark
    )
    assert (ledger.first_id, ledger.commits, ledger.forgotten_through()) == ("first", 12, 3)


def test_a_shelf_of_format_1(tmp_path):
    tree, packs = msgpack.packb(TREE), Packs(tmp_path / "packs")
    (tmp_path / "packs/pack").write_bytes(b"..%s.." % tree)
    rows = {
        "chunks": (1, "ann", b"digest", len(tree), 1.0),
        "contents": (1, None, "pack", 2),
        "snapshots": (1, "ann", b"root", 1.0),
        "logs": (1, "ann", 7, "box", 4, "stdout", 3, 1, 1.0),
        "log_parts": (1, 0, 3, b"out"),
    }
    with closing(
        open_database(store(tmp_path / "shelf.db", SHELF_1, **rows), shelf.MIGRATIONS, FOR_BLOBS)
    ) as db:
        opened, log = shelf.SqliteShelf(db, int, packs), ("ann", 7, "box", 4, "stdout")
        assert holds(read_tree(opened.chunk("ann", b"digest")), TREE)
        assert opened.is_sealed(SnapshotId(user="ann", root=b"root"))
        assert (opened.log_state(log), list(opened.log_parts(log, 0))) == ((3, True), [(0, b"out")])


def test_a_shelf_of_format_1_knows_what_is_in_use_after_its_migration(tmp_path):
    packs = Packs(tmp_path / "packs")
    (tmp_path / "packs/pack").write_bytes(b"oldshared")
    with closing(sqlite3.connect(tmp_path / "shelf.db")) as db:
        db.executescript(
            SHELF_1
            + """
            INSERT INTO chunks VALUES (1, 'ann', x'01', 3, 1), (2, 'ann', x'02', 6, 1),
                (3, 'bob', x'03', 5, 1);
            INSERT INTO contents VALUES (1, NULL, 'pack', 0), (2, NULL, 'pack', 3),
                (3, CAST('loose' AS BLOB), NULL, NULL);
            INSERT INTO snapshots VALUES (1, 'ann', x'0a', 1), (2, 'ann', x'0b', 2);
            INSERT INTO uses VALUES (1, 1), (1, 2), (2, 2);
            """
        )
    with closing(open_database(tmp_path / "shelf.db", shelf.MIGRATIONS, FOR_BLOBS)) as db:
        opened = shelf.SqliteShelf(db, int, packs)
        assert (opened.used_bytes("ann"), opened.used_bytes("bob")) == (9, 5)
        old, new = opened.unused_since(None, 9)
        opened.commit([SnapshotsDropped((old,), None, 9)])
        assert (opened.total_bytes(), opened.chunk("ann", b"\2")) == (6, b"shared")
        opened.commit([SnapshotsDropped((new,), None, 9)])
        assert (opened.total_bytes(), list((tmp_path / "packs").iterdir())) == (0, [])
    assert (tmp_path / "shelf.db.format1").exists()


SHELF_2 = (
    SHELF_1.replace("user_version = 1", "user_version = 2")
    + """
ALTER TABLE chunks ADD COLUMN use_count INTEGER NOT NULL DEFAULT 0;
CREATE INDEX unused_chunks ON chunks (user, put_at) WHERE use_count = 0;
CREATE TRIGGER use_added AFTER INSERT ON uses BEGIN
    UPDATE chunks SET use_count = use_count + 1 WHERE id = new.chunk; END;
CREATE TRIGGER use_deleted AFTER DELETE ON uses BEGIN
    UPDATE chunks SET use_count = use_count - 1 WHERE id = old.chunk; END;
CREATE TABLE usage (user TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
CREATE TABLE packs (name TEXT PRIMARY KEY, bytes INTEGER NOT NULL, live_bytes INTEGER NOT NULL);
CREATE INDEX sparse_packs ON packs (live_bytes) WHERE 2 * live_bytes - bytes < 0;
CREATE INDEX contents_by_pack ON contents (pack) WHERE pack IS NOT NULL;
ALTER TABLE snapshots ADD COLUMN state TEXT NOT NULL DEFAULT 'sealed';
ALTER TABLE snapshots ADD COLUMN is_data INTEGER NOT NULL DEFAULT 0;
ALTER TABLE snapshots ADD COLUMN is_discarded INTEGER NOT NULL DEFAULT 0;
CREATE INDEX dropped_snapshots ON snapshots (id) WHERE state = 'dropped';
CREATE TABLE data_sets (owner TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL,
    root BLOB, files INTEGER NOT NULL, size_bytes INTEGER NOT NULL, is_shared INTEGER NOT NULL,
    pushed_at REAL NOT NULL, PRIMARY KEY (owner, name));
CREATE TABLE data_versions (snapshot INTEGER NOT NULL, owner TEXT NOT NULL, name TEXT NOT NULL,
    PRIMARY KEY (snapshot, owner, name)) WITHOUT ROWID;
"""
)


def test_a_shelf_of_format_2(tmp_path):
    rows = {
        "snapshots": (1, "ann", b"root", 1.0, "sealed", 1, 0),
        "usage": ("ann", 9),
        "data_sets": ("ann", "cifar", 3, b"root", 2, 9, 1, 5.0),
        "data_versions": (1, "ann", "cifar"),
    }
    path = store(tmp_path / "shelf.db", SHELF_2, **rows)
    with closing(open_database(path, shelf.MIGRATIONS, FOR_BLOBS)) as db:
        opened = shelf.SqliteShelf(db, int)
        version = {"owner": "ann", "version": 3, "root": b"root", "files": 2, "size_bytes": 9}
        assert holds(opened.data_sets_called("cifar", "bob"), [{"data": version, "pushed_at": 5}])
        assert opened.is_shared(SnapshotId(user="ann", root=b"root"))
        assert (opened.used_bytes("ann"), opened.unwanted()) == (9, [])


def test_a_data_sets_tree_of_format_1():
    rows = [
        [3, 0, b"d", 0, b""],
        [0, 1, b"f", 2, bytes(32)],
        [2, 0, b"", 3, bytes(32)],
        [4, 0, b"l", 0, b"d/f"],
        [1, 0, b"p", 0, b""],
    ]
    part = msgpack.packb(rows)
    index = msgpack.packb([[hashlib.sha256(part).digest(), len(part)]])
    indexes = [[hashlib.sha256(index).digest(), len(index)]]
    root = msgpack.packb({"format": 1, "files": 3, "size_bytes": 5, "indexes": indexes})

    reader = data_trees.TreeReader(data_trees.read_root(root))
    assert [(path, row.kind) for path, row in reader.read(part)] == [
        (b"d", data_trees.FOLDER),
        (b"d/f", data_trees.FILE),
        (b"d/f", data_trees.MORE),
        (b"l", data_trees.LINK),
        (b"p", data_trees.PROGRAM),
    ]
    reader.finish()
    assert data_trees.read_index(index) == [(hashlib.sha256(part).digest(), len(part))]


def test_a_client_of_the_first_release_can_read_the_heads_members(shared):
    roles = {member["role"] for member in json.loads(shared.home.network.read_text())["members"]}
    assert roles <= {"admin", "user", "host", "scheduler", "router"}


JOURNAL_3 = (
    JOURNAL_2.replace("user_version = 2", "user_version = 3")
    + "CREATE TABLE usage (user TEXT PRIMARY KEY, gpu_s REAL NOT NULL, at REAL NOT NULL);"
)
USAGE = {"peak_gpu_memory_bytes": 7, "mean_utilization": 0.5, "warning": "over"}
SHARE = {"gpu_memory_bytes": 8, "cpus": 1.5, "memory_bytes": 9}
SPEC_3 = SPEC_2 | SHARE | {
    "min_gpu_memory_bytes": 6, "gpu_model": "T4", "priority": -3, "preemptible": True,
    "retries": 2, "after": [[1, 2]], "after_any": [[4, 4]], "array_index": 0, "max_parallel": 5,
}  # fmt: skip
JOB_3 = JOB_2 | {
    "spec": SPEC_3, "leases": [JOB["leases"][0] | SHARE], "outcome": OUTCOME | {"usage": USAGE},
    "sweep": 6, "own_vlan": 20, "held": True, "gpu_count": 0.5, "usage": USAGE,
    "preempted_for": 8, "preemptions": 1, "failures": 2, "earlier_s": 3.0, "setback": "killed",
    "resumed": [2],
}  # fmt: skip
LEASE_3 = LEASE_2 | SHARE | {
    "time_s": 9.0, "amended": True, "verdict": OUTCOME, "usage": USAGE, "samples": 3, "folder": 1,
    "resumable": True,
}  # fmt: skip


def test_a_journal_of_format_3(tmp_path):
    inventory = INVENTORY | {"level": 1, "cpus": 4, "memory_bytes": 5}
    rows = {
        "jobs": (7, "ann", "key", "n", b"digest", 5.0, JOB_3, 0),
        "hosts": ("box", inventory, 4, ""),
        "usage": ("ann", 3.0, 5.0),
    }
    journal = Journal(store(tmp_path / "journal.db", JOURNAL_3, **rows))
    assert holds(list(journal.finished(Selection(), 0)), [JOB_3])
    assert holds(journal.recover(), {"hosts": [["box", inventory, 4]], "usage": [["ann", 3, 5]]})


JOURNAL_4 = JOURNAL_3.replace("user_version = 3", "user_version = 4")
DATA_SET = {"owner": "bob", "name": "d", "version": 2, "root": b"r", "files": 3, "size_bytes": 4}
SPEC_4 = SPEC_3 | {
    "subfolder": b"sub", "inputs": [{"jobs": [[1, 2]], "folder": b"in"}], "resumes": 3,
    "data": [{"data": DATA_SET, "path": b"d"}], "outputs": ["*.pt"], "checkpoint": ["ckpt"],
    "checkpoint_every_s": 5.0, "parameters": [["lr", "0.1"]],
    "git": {"commit": "abc", "dirty": True},
}  # fmt: skip
FOLDER = {"job_id": 7, "attempt": 1, "host": "box"}
COPY = {"root": b"c", "files": 1, "size_bytes": 2}
JOB_4 = JOB_3 | {
    "spec": SPEC_4, "metrics": {"values": [["loss", 0.5]], "step": 1.0, "total": 9.0},
    "checkpoints": [{"folder": FOLDER, "attempt": 1, "copy": COPY, "at": 4.0}], "moved": [3],
    "copies": [{"folder": FOLDER, "last_attempt": 2, "copy": COPY}], "checkpoint_stands_in": True,
}  # fmt: skip


def test_a_journal_of_format_4(tmp_path):
    row = (7, "ann", "key", "n", b"digest", 5.0, JOB_4, 0)
    journal = Journal(store(tmp_path / "journal.db", JOURNAL_4, jobs=row))
    assert holds(list(journal.finished(Selection(), 0)), [JOB_4])


def test_a_ledger_of_format_2_with_a_shared_gpu(tmp_path):
    rows = {"host": ("l", None, b"m:/home"), "leases": (4, LEASE_3)}
    assert holds(Ledger(store(tmp_path / "ledger.db", LEDGER_2, **rows)).leases(), [LEASE_3])


SIDECAR_1 = {
    "format": 1,
    "epoch": 1,
    "step": 11,
    "averagings": 4,
    "seed": "7",
    "samples": 8,
    "covered": [[0, 1], [4, 4]],
    "controller": {"anchor": 20, "overshoot": 5, "unstable": 1, "lr": 0.5},
    "guard_history": [0.01, 0.02],
    "layout": {"0": "[1] float32", "the optimizer": "SGD with groups of [1]"},
}


def test_a_checkpoint_of_format_1(tmp_path):
    import torch

    from gpubus.train import Cadence

    model = torch.nn.ParameterList([torch.zeros(1)])
    optimizer = torch.optim.SGD(model.parameters(), 1)
    groups = [{"params": [0], "lr": 0.5, "momentum": 0.9}]
    saved = {"state": {0: {"momentum_buffer": torch.tensor([2.0])}}, "param_groups": groups}
    weights = {
        "model": {"0": torch.tensor([3.0])},
        "optimizer": saved,
        "momentum": None,
        "state": {},
    }
    (folder := tmp_path / "checkpoint-00000004").mkdir()
    torch.save(weights, folder / "weights.pt")
    digest = hashlib.sha256((folder / "weights.pt").read_bytes()).hexdigest()
    (folder / "sidecar.json").write_text(json.dumps(SIDECAR_1 | {"weights_sha256": digest}))

    with Cadence(model, optimizer, range(8), batch_size=1, epochs=2, resume_from=tmp_path) as run:
        assert run.epoch == 1 + 3 / 8
        assert [int(sample) for sample in run] == [3, 4, 2, 1, 0]
    assert (model[0].item(), optimizer.state[model[0]]["momentum_buffer"].item()) == (3, 2)
    last = run.timeline[-2]
    assert (last["step"], last["averaging"], last["anchor"], last["lr"]) == (16, 5, 20, 0.5)
