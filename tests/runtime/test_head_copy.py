import json
from contextlib import suppress
from pathlib import Path

import pytest

from gpubus.cluster.local.lost_files import finish_interrupted_install, lost_files
from gpubus.home.files import write_record
from gpubus.home.paths import Home
from gpubus.messages.members import Roster
from gpubus.messages.recovery import Rollback
from gpubus.model.errors import GpubusError
from gpubus.runtime.head_copy import make
from gpubus.runtime.head_copy.install import install_copy
from gpubus.runtime.head_copy.layout import check_copy, lacks_packs_marker, packs_folder
from support import head_files
from support.head_files import add_jobs, add_snapshot, job_ids, new_head, open_shelf, stored

RESTORE = Rollback(cause="restore")


class Killed(BaseException):
    pass


@pytest.fixture
def home(tmp_path):
    return new_head(tmp_path / "home")


@pytest.fixture
def copy(tmp_path):
    return Home.locate(tmp_path / "copy")


def test_a_copy_follows_a_store_that_changes_its_packs_meanwhile(home, copy, monkeypatch):
    link = make.link_or_copy
    with open_shelf(home) as shelf:
        doomed = [add_snapshot(shelf)[0] for _ in range(3)]
        newer = []

        def link_after_the_store_has_changed(source, target):
            if doomed:
                head_files.drop_snapshot(shelf, doomed.pop())
                newer.append(add_snapshot(shelf))
            link(source, target)

        monkeypatch.setattr(make, "link_or_copy", link_after_the_store_has_changed)
        assert make.make_copy(home, copy.state).lacks == ()
    assert check_copy(copy.state).has_store
    assert len(list(packs_folder(copy).iterdir())) == 3
    assert [stored(copy, snapshot) for snapshot, _ in newer] == [data for _, data in newer]


def test_a_pack_that_the_head_has_lost_is_named_as_lacking(home, copy):
    with open_shelf(home) as shelf:
        add_snapshot(shelf)
    next(packs_folder(home).iterdir()).unlink()
    assert make.make_copy(home, copy.state).lacks == (make.LOST_FILES,)
    install_copy(copy.state, home, RESTORE)
    assert lacks_packs_marker(home).exists()


def test_an_install_keeps_a_newer_roster_and_refuses_a_database_in_use(home, copy):
    write_record(home.roster("bus10"), Roster(version=1))
    make.make_copy(home, copy.state)
    write_record(home.roster("bus10"), Roster(version=2))
    with open_shelf(home), pytest.raises(GpubusError, match="another process is writing"):
        install_copy(copy.state, home, RESTORE)
    assert not home.rollback_notice.exists()
    install_copy(copy.state, home, RESTORE)
    assert json.loads(home.roster("bus10").read_text())["version"] == 2


@pytest.mark.parametrize("renames_done", range(5))
def test_an_install_that_is_killed_happens_wholly_or_not_at_all(
    home, copy, monkeypatch, renames_done
):
    made_at = make.make_copy(home, copy.state).made_at
    add_jobs(home, 1)
    rename = Path.rename
    done = []

    def rename_until_killed(path, target):
        if len(done) == renames_done:
            raise Killed
        done.append(rename(path, target))

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(Path, "rename", rename_until_killed)
        install_copy(copy.state, home, RESTORE)
        pytest.fail("the install was not killed")
    finish_interrupted_install(home)
    assert lost_files(home) == []
    if renames_done == 0:
        assert job_ids(home) == [1, 2, 3, 4] and not home.rollback_notice.exists()
    else:
        assert job_ids(home) == [1, 2, 3]
        assert json.loads(home.rollback_notice.read_text())["copied_at"] == made_at
        (aside,) = home.set_aside.iterdir()
        assert job_ids(Home(aside, aside)) == [1, 2, 3, 4]
