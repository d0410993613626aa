import time
from pathlib import Path

import pytest

from gpubus.cluster.backup import automatic
from gpubus.cluster.backup.automatic import DAY_S, back_up_if_changed, worth_keeping
from gpubus.cluster.doctor import head
from gpubus.cluster.local.backup_timer import EVERY_S, FIRST_AFTER_S, BackupTimer
from gpubus.home.backups import Backup, backup_path, own_backups
from gpubus.model.errors import GpubusError
from support.clocks import YEAR_S, has_run_for
from support.head_files import add_jobs, new_head, root_page, zero_page


@pytest.fixture
def home(tmp_path):
    return new_head(tmp_path / "home")


def old_backup(home, age_s):
    path = backup_path(home, time.time() - age_s)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"an earlier backup")
    return path


def finding(home, check):
    return next(each for each in head.examine(home) if each.check == check)


def test_a_month_of_hourly_backups_thins_to_the_newest_and_one_a_day():
    kept = []
    for hour in range(30 * 24 + 11):
        now = hour * 3600
        kept = worth_keeping([Backup(now, Path(str(hour))), *kept], now - 7 * DAY_S, now)
    ages_h = [hour - int(each.path.name) for each in kept]
    assert ages_h == [0, 1, 2, 3, *range(10, 7 * 24, 24)]
    assert worth_keeping(kept, 393 * DAY_S, 400 * DAY_S) == kept[:1]


def test_a_backup_is_made_only_after_a_change_and_old_ones_go(home, monkeypatch):
    too_old = old_backup(home, 8 * DAY_S)
    has_run_for(home.clock_log("backups"), 8 * DAY_S)
    later = time.time() + 5  # Names have whole seconds, and the head was written in this one.
    monkeypatch.setattr(time, "time", lambda: later)
    made = back_up_if_changed(home)
    assert [each.path for each in own_backups(home)] == [made.path] and not too_old.exists()
    assert back_up_if_changed(home) is None
    assert "has not changed since" in finding(home, "backups").detail
    monkeypatch.undo()
    add_jobs(home, 1)
    assert back_up_if_changed(home)


@pytest.mark.parametrize("jump_s", [YEAR_S, -YEAR_S])
def test_a_jump_of_the_clock_deletes_no_backup(home, monkeypatch, jump_s):
    young = [old_backup(home, days * DAY_S) for days in (1, 2, 6)]
    has_run_for(home.clock_log("backups"), 30 * DAY_S)
    wrong = time.time() + jump_s
    monkeypatch.setattr(time, "time", lambda: wrong)
    made = back_up_if_changed(home)
    monkeypatch.undo()
    back_up_if_changed(home)
    assert all(path.exists() for path in young) and (made is None or made.path.exists())


def test_a_damaged_journal_replaces_no_backup_and_the_doctor_says_so(home):
    good = old_backup(home, 8 * DAY_S)
    zero_page(home.journal, root_page(home.journal, "jobs"))
    with pytest.raises(GpubusError, match=r"journal\.db is damaged"):
        back_up_if_changed(home)
    assert [each.path for each in own_backups(home)] == [good]
    assert finding(home, "head's files").verdict == "fail"
    assert "8d" in finding(home, "backups").detail and finding(home, "backups").verdict == "warn"


def test_no_backup_takes_the_last_of_the_disk(home, monkeypatch):
    monkeypatch.setattr(automatic, "spare_bytes", lambda folder: 1000)
    with pytest.raises(GpubusError, match="too full"):
        back_up_if_changed(home)
    assert own_backups(home) == [] and "too full" in finding(home, "backups").detail


def test_only_a_head_starts_backups_and_then_hourly(home, monkeypatch):
    started = []
    monkeypatch.setattr(BackupTimer, "_start", lambda timer: started.append(timer))
    timer = BackupTimer(home, 0, is_head=True)
    assert timer.tend(1) == FIRST_AFTER_S - 1 and not started
    assert timer.tend(FIRST_AFTER_S) == EVERY_S and started == [timer]
    BackupTimer(home, 0, is_head=False).tend(9 * EVERY_S)
    assert started == [timer]
