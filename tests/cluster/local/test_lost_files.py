import json
import shutil
import time

import pytest

from gpubus.cluster.backup.replace_lost import replace_lost_files
from gpubus.cluster.doctor import head
from gpubus.cluster.local import control
from gpubus.cluster.local.lost_files import lost_files
from gpubus.cluster.local.serve import serve_home
from gpubus.cluster.local.settings_file import Draft
from gpubus.home.backups import backup_path
from gpubus.home.network import keep_roster, own_network
from gpubus.messages.members import Roster, Standby
from gpubus.model.errors import GpubusError
from support.head_files import job_ids, lasting_files, new_head, provisioned


@pytest.fixture
def home(tmp_path):
    return new_head(tmp_path / "home")


def test_each_file_that_is_deleted_or_emptied_is_refused_with_the_newest_backup(home):
    newest = backup_path(home, time.time() - 60)
    newest.parent.mkdir()
    newest.touch()
    backup_path(home, time.time() - 3600).touch()
    keys = [home.user_key, *home.node_key("any").parent.iterdir()]
    for path in (home.journal, home.shelf, home.network, *keys):
        data = path.read_bytes()
        for state, lose in (("missing", path.unlink), ("empty", lambda p=path: p.touch(0o600))):
            lose()
            before = lasting_files(home)
            with pytest.raises(GpubusError, match=f"{path.name} is {state}") as refusal:
                control.configure(home, Draft(home))
            assert "gpubus restore" in str(refusal.value) and "on purpose" in str(refusal.value)
            assert (str(newest) in str(refusal.value)) == (path != home.shelf)
            assert [each.verdict for each in head.examine(home)] == ["fail"]
            assert lasting_files(home) == before
        path.write_bytes(data)
    assert lost_files(home) == []


def test_a_head_that_has_lost_its_journal_points_to_its_standby(home):
    keep_roster(home, "bus10", Roster(version=1, standby=Standby(host="box2")))
    home.journal.unlink()
    with pytest.raises(GpubusError, match="run `gpubus takeover` on box2"):
        control.configure(home, Draft(home))


@pytest.mark.parametrize(("role", "folder"), [("scheduler", "scheduler"), ("bus", "keys")])
def test_a_service_that_is_started_by_hand_refuses_too(home, role, folder):
    home.logs.mkdir()
    (home.logs / "scheduler.jsonl").touch()
    shutil.rmtree(home.state / folder)
    with pytest.raises(GpubusError, match="gpubus restore"):
        serve_home(home, role, None, console=False, applied=False)


def test_a_first_up_may_be_interrupted_anywhere(tmp_path):
    home = provisioned(tmp_path / "home")
    home.logs.mkdir()
    (home.logs / "scheduler.jsonl").touch()
    home.journal.touch()
    assert lost_files(home) == []
    home.journal.unlink()
    for undone in (home.network, home.user_key, home.node_key("scheduler")):
        undone.unlink()
        assert lost_files(home) == []


def test_earlier_releases_lost_nothing_that_they_never_made(tmp_path, home):
    interrupted = provisioned(tmp_path / "interrupted")
    for database in (interrupted.journal, interrupted.shelf):
        shutil.rmtree(database.parent)
    assert lost_files(interrupted) == []

    network = json.loads(home.network.read_text())
    del network["store"]  # Release 0.1 had none.
    home.network.write_text(json.dumps(network))
    home.node_key("store.0").unlink()
    shutil.rmtree(home.shelf.parent)
    control.configure(home, Draft(home))
    assert own_network(home).store and lost_files(home) == []


def test_with_no_backup_a_lost_key_can_be_replaced_on_purpose(home):
    cluster = own_network(home).cluster_id()
    home.user_key.unlink()
    home.network.write_text("")
    shelf = home.shelf.read_bytes()
    assert "user.key" in replace_lost_files(home)
    assert lost_files(home) == [] and own_network(home).cluster_id() == cluster
    assert job_ids(home) == [1, 2, 3] and home.shelf.read_bytes() == shelf
    assert not home.rollback_notice.exists()


def test_a_journal_that_is_replaced_by_an_empty_one_is_a_rollback(home):
    home.journal.write_bytes(b"rubbish")
    assert "queued jobs are lost" in replace_lost_files(home)
    assert lost_files(home) == []
    assert json.loads(home.rollback_notice.read_text())["cause"] == "new journal"
    assert next(home.set_aside.glob("*/scheduler/journal.db")).read_bytes() == b"rubbish"
