import sqlite3

import pytest

from gpubus.model.errors import GpubusError
from gpubus.runtime.database import open_database

FIRST = "CREATE TABLE t (a); INSERT INTO t VALUES (1)"
SECOND = "ALTER TABLE t ADD COLUMN b DEFAULT 2"


def test_every_commit_is_synced(tmp_path):
    db = open_database(tmp_path / "x.db", [FIRST])
    modes = [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("synchronous", "journal_mode")]
    assert modes == [2, "wal"]


def test_a_migration_keeps_the_data_and_a_backup(tmp_path):
    open_database(tmp_path / "x.db", [FIRST]).close()
    db = open_database(tmp_path / "x.db", [FIRST, SECOND])
    assert db.execute("SELECT * FROM t").fetchall() == [(1, 2)]
    assert sqlite3.connect(tmp_path / "x.db.format1").execute("SELECT * FROM t").fetchall() == [
        (1,)
    ]


def test_a_newer_format_is_refused(tmp_path):
    open_database(tmp_path / "x.db", [FIRST, SECOND]).close()
    with pytest.raises(GpubusError, match="format 2"):
        open_database(tmp_path / "x.db", [FIRST])


def test_a_damaged_file_is_left_as_it_is(tmp_path):
    (tmp_path / "x.db").write_bytes(b"not a database" * 100)
    with pytest.raises(GpubusError, match="cannot open"):
        open_database(tmp_path / "x.db", [FIRST])
    assert (tmp_path / "x.db").read_bytes() == b"not a database" * 100
