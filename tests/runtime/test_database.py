import sqlite3
from contextlib import closing

import pytest

from gpubus.model.errors import GpubusError
from gpubus.runtime.database import Unreadable, give_back_space, open_database, reading, transaction

FIRST = "CREATE TABLE t (a); INSERT INTO t VALUES (1)"
SECOND = "ALTER TABLE t ADD COLUMN b DEFAULT 2"
AS_IN_0_3 = ("locking_mode = EXCLUSIVE", "journal_mode = WAL")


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


def test_a_second_writer_is_refused_until_the_first_has_closed(tmp_path):
    first = open_database(tmp_path / "x.db", [FIRST])
    with pytest.raises(GpubusError, match="another process is writing"):
        open_database(tmp_path / "x.db", [FIRST])
    first.close()
    open_database(tmp_path / "x.db", [FIRST]).close()


def test_a_reader_sees_one_instant_and_the_log_is_emptied_once_it_has_gone(tmp_path):
    with closing(open_database(tmp_path / "x.db", [FIRST])) as db:
        with reading(tmp_path / "x.db") as reader:
            with transaction(db):
                db.execute("UPDATE t SET a = 2")
            give_back_space(db)
            assert reader.execute("SELECT a FROM t").fetchall() == [(1,)]
        assert (tmp_path / "x.db-wal").stat().st_size
        with transaction(db):
            db.execute("UPDATE t SET a = 3")
        assert not (tmp_path / "x.db-wal").stat().st_size


def test_a_reader_beside_a_service_of_release_0_3_is_told_to_restart_it(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubus.runtime.database._READER_PATIENCE_S", 0)
    with (
        closing(open_database(tmp_path / "x.db", [FIRST], AS_IN_0_3)),
        pytest.raises(Unreadable, match="gpubus restart"),
        reading(tmp_path / "x.db"),
    ):
        pass
