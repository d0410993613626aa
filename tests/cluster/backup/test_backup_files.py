"""Backups and restores of heads whose services are not started. tests/system has live ones."""

import gzip
import io
import json
import shutil
import sqlite3
import subprocess
import tarfile
from contextlib import closing

import pytest

from gpubus.cluster.backup.archive import no_progress, write_archive
from gpubus.cluster.backup.make import write_backup
from gpubus.cluster.backup.replace_lost import replace_lost_files
from gpubus.cluster.backup.restore import restore_lost_files
from gpubus.cluster.local.lost_files import lost_files
from gpubus.home.addresses import Address
from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.network import own_network
from gpubus.home.paths import Home
from gpubus.model.errors import GpubusError, InputError
from gpubus.runtime.head_copy.make import make_copy
from support import head_files
from support.head_files import (
    add_jobs,
    add_snapshot,
    back_up,
    job_ids,
    lasting_files,
    new_head,
    open_shelf,
    restore_to,
    stored,
)

NOT_THIS_MACHINES = "192.0.2.1"  # Reserved for documentation. It is only ever tried with bind().


@pytest.fixture
def home(tmp_path):
    return new_head(tmp_path / "home")


@pytest.fixture
def empty(tmp_path):
    return Home.locate(tmp_path / "empty")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "head.tar.gz"


@pytest.fixture(autouse=True)
def no_head_answers(monkeypatch):
    monkeypatch.setattr("gpubus.cluster.local.head_epoch.answering_head", lambda *_: None)


def test_a_backup_is_a_private_archive_that_standard_tools_read(home, empty, file, tmp_path):
    with open_shelf(home) as shelf:
        snapshot, data = add_snapshot(shelf)
        contents = write_backup(home, file, no_progress, with_store=True)
    assert (contents.jobs, contents.snapshots) == (3, 1)
    assert file.stat().st_mode & 0o777 == 0o600
    line = "tar xzf head.tar.gz && cd gpubus-backup && sha256sum --quiet --check SHA256SUMS"
    subprocess.run(line, shell=True, cwd=tmp_path, check=True)
    restore_to(empty, tmp_path / "gpubus-backup")
    assert job_ids(empty) == [1, 2, 3] and stored(empty, snapshot) == data
    assert own_network(empty) == own_network(home) and lost_files(empty) == []
    assert json.loads(empty.rollback_notice.read_text())["cause"] == "restore"


def test_a_backup_replaces_no_file_unasked_and_none_of_the_homes(home, file, tmp_path):
    file.write_text("thesis")
    for path, words in ((file, "--force"), (tmp_path, "is a folder"), (file / "x", "no folder")):
        with pytest.raises(InputError, match=words):
            back_up(home, path)
    assert file.read_text() == "thesis"
    with pytest.raises(InputError, match="in gpubus's home"):
        write_backup(home, home.journal, no_progress, with_store=True, may_replace=True)
    write_backup(home, file, no_progress, with_store=True, may_replace=True)
    assert tarfile.is_tarfile(file)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["head.tar.gz", "home"]


def with_entry(good, name, kind=tarfile.REGTYPE):
    buffer = io.BytesIO(gzip.decompress(good))
    with tarfile.open(fileobj=buffer, mode="a") as tar:
        member = tarfile.TarInfo(name)
        member.type = kind
        tar.addfile(member)
    return buffer.getvalue()


def test_a_bad_file_is_refused_and_changes_nothing(home, file):
    good = back_up(home, file).read_bytes()
    plain = gzip.decompress(good)
    middle = len(good) // 2
    before = lasting_files(home)
    for data, words in (
        (b"", "not a backup"),
        (b"hello\n" * 500, "not a backup"),
        (good[:middle], "cut short"),
        (good[:-3], "cut short"),
        (good[:middle] + bytes(50) + good[middle + 50 :], "is damaged"),
        (plain[: plain.rindex(b"gpubus-backup/SHA256SUMS")], "cut short"),
        (plain.replace(b"[scheduler]", b"[schedulex]"), "do not match"),
        (plain.replace(b'"format": 1', b'"format": 9', 1), "newer gpubus"),
        (with_entry(good, "gpubus-backup/../../outside"), "has an entry"),
        (with_entry(good, "gpubus-backup/link", tarfile.SYMTYPE), "has an entry"),
    ):
        file.write_bytes(data)
        with pytest.raises(InputError, match=words):
            restore_to(home, file)
        assert lasting_files(home) == before


def test_a_journal_of_a_later_release_is_refused(home, file, tmp_path):
    copy = Home.locate(tmp_path / "copy")
    make_copy(home, copy.state)
    with closing(sqlite3.connect(copy.journal)) as db:
        db.execute("PRAGMA user_version = 99")
    with file.open("wb") as archive:
        write_archive(copy.state, archive, no_progress)
    with pytest.raises(InputError, match="newer gpubus"):
        restore_to(home, file)


def test_the_home_of_another_cluster_is_refused_even_without_its_network(home, file, tmp_path):
    other = new_head(tmp_path / "other")
    back_up(home, file)
    for _ in range(2):
        before = lasting_files(other)
        with pytest.raises(InputError, match="another cluster"):
            restore_to(other, file)
        assert lasting_files(other) == before
        other.network.unlink(missing_ok=True)


@pytest.mark.parametrize("with_store", [False, True])
def test_a_restore_keeps_the_newer_store_and_settings(home, file, with_store):
    back_up(home, file, with_store=with_store)
    add_jobs(home, 1)
    home.settings.write_text(home.settings.read_text() + "# Edited since.\n")
    with open_shelf(home) as shelf:
        snapshot, data = add_snapshot(shelf)
    told = restore_to(home, file)
    assert job_ids(home) == [1, 2, 3] and stored(home, snapshot) == data
    assert "Edited since" in home.settings.read_text() and "differs from the backup's" in told
    (aside,) = home.set_aside.iterdir()
    assert str(aside) in told and job_ids(Home(aside, aside)) == [1, 2, 3, 4]


def test_a_restore_does_not_bring_back_an_admins_key_that_was_replaced(home, file):
    back_up(home, file)
    home.user_key.unlink()
    replace_lost_files(home)
    key = home.user_key.read_text()
    home.node_key("store.0").unlink()
    restore_to(home, file)
    assert home.user_key.read_text() == key and lost_files(home) == []


def test_a_store_that_has_dropped_a_snapshot_is_replaced_by_the_backups(home, file):
    with open_shelf(home) as shelf:
        snapshot, data = add_snapshot(shelf)
        back_up(home, file)
        head_files.drop_snapshot(shelf, snapshot)
    assert "after the backup are not restored" in restore_to(home, file)
    assert stored(home, snapshot) == data


def test_on_another_machine_the_head_needs_an_address_and_leaves_its_host(
    home, empty, file, monkeypatch
):
    home.network.write_text(home.network.read_text().replace("127.0.0.1", NOT_THIS_MACHINES))
    back_up(home, file, with_store=False)
    monkeypatch.setenv("GPUBUS_MACHINE_ID", "another")
    with pytest.raises(InputError, match="--listen"):
        restore_to(empty, file)
    assert not empty.journal.exists()
    told = restore_to(empty, file, Address("127.0.0.1", 7400))
    assert "starts with an empty one" in told and "gpubus revoke" in told
    network = own_network(empty)
    assert network.buses[0].endpoint == "tcp://127.0.0.1:7400"
    assert "host" not in [member.role for member in network.members]
    assert read_head_epoch(empty).epoch.number == 1 and lost_files(empty) == []


def test_only_lost_files_come_back_and_the_journal_stays(home, file):
    with open_shelf(home) as shelf:
        snapshot, data = add_snapshot(shelf)
    back_up(home, file)
    with pytest.raises(InputError, match="lost no file"):
        restore_lost_files(home, file, print, no_progress)
    add_jobs(home, 1)
    key = home.node_key("bus10").read_text()
    home.node_key("bus10").unlink()
    for path in (home.user_key, home.network):
        path.unlink()
    shutil.rmtree(home.shelf.parent)
    home.shelf.parent.mkdir()
    restore_lost_files(home, file, print, no_progress)
    assert lost_files(home) == [] and home.node_key("bus10").read_text() == key
    assert job_ids(home) == [1, 2, 3, 4] and not home.rollback_notice.exists()
    assert stored(home, snapshot) == data


def test_a_home_that_is_no_head_has_nothing_to_back_up(empty, file):
    with pytest.raises(GpubusError, match="not the home of a cluster's head"):
        back_up(empty, file)
    assert not file.exists()
