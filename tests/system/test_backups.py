"""Backups, restores and salvages of heads that really run."""

import json
import shutil

import pytest

from gpubus.home.presence import all_running
from support.head_files import page_with, zero_page
from support.waiting import alive, until

pytestmark = pytest.mark.system


def failures(cluster):
    findings = json.loads(cluster.gpubus("doctor", "--json").stdout)
    return {each["check"]: each for each in findings if each["verdict"] == "fail"}


def test_a_head_whose_journal_is_deleted_is_restored_and_runs_nothing_twice(cluster):
    running = cluster.blocker("long", "--gpus", 1)
    cluster.ok("backup", "--automatic")
    (backup,) = cluster.home.backups.glob("*.tar.gz")
    assert "is running" in cluster.gpubus("restore", backup).stderr
    later = cluster.shell("echo ran >> later")
    cluster.ok("wait", later)
    cluster.stop_services()
    cluster.home.journal.unlink()
    for command in (["up"], ["serve", "supervisor"]):
        refusal = cluster.gpubus(*command)
        assert refusal.returncode == 1 and f"gpubus restore {backup}" in refusal.stderr
    assert "journal.db is missing" in failures(cluster)["head's files"]["detail"]

    assert "restored from a backup" in cluster.ok("restore", backup).stderr
    assert cluster.show(later)["state"] == "succeeded"
    assert cluster.shell("true") > later
    cluster.release("long")
    cluster.ok("wait", running)
    assert (cluster.work / "later").read_text() == "ran\n"
    assert cluster.until_file("long.started").count("\n") == 1


def test_a_zeroed_page_is_found_by_the_doctor_and_salvaged_by_up(cluster):
    jobs = cluster.ok("submit", "--array", "1-40", "--gpus", 0, "--", "true", "x" * 300).stdout
    cluster.ok("wait", *jobs.split())
    cluster.stop_services()
    zero_page(cluster.home.journal, page_with(cluster.home.journal, b"x" * 300))
    assert "journal.db is damaged" in failures(cluster)["head's files"]["detail"]
    assert "finished jobs: " in cluster.up().stderr
    assert 20 < len(cluster.json("jobs", "--all")) < 40
    assert cluster.shell("true") == 41


def test_a_record_that_crashes_the_scheduler_is_salvaged_in_the_same_start(cluster):
    jobs = [cluster.submit("--", "true", word) for word in ("first", "second")]
    cluster.ok("wait", *jobs)
    cluster.stop_services()
    data = cluster.home.journal.read_bytes()
    cluster.home.journal.write_bytes(data.replace(b"\xc4\x05first", b"\xc1\x05first"))
    assert "1 finished job: 1." in cluster.up().stderr
    assert [job["id"] for job in cluster.json("jobs", "--all")] == [2]


def test_a_backup_moves_the_head_to_another_machine_and_a_lost_snapshot_says_so(lab, tmp_path):
    lab.start()
    box = lab.host("box")
    (lab.head.work / "hello.sh").write_text("echo hello")
    lab.head.ok("drain", "box")
    job = lab.head.submit("--snapshot", "--", "sh", "hello.sh")
    whole, small = tmp_path / "whole.tar.gz", tmp_path / "small.tar.gz"
    assert "1 snapshot" in lab.head.ok("backup", whole).stderr
    assert "it lacks snapshots" in lab.head.ok("backup", small, "--no-store").stderr
    spare = lab.machine("spare")
    assert "head is running" in spare.gpubus("restore", small).stderr
    lab.head.stop_services()
    shutil.rmtree(lab.head.home.state)

    told = spare.ok("restore", small, "--listen", "127.0.0.2").stderr
    address = told.partition("gpubus join --head ")[2].split()[0]
    box.ok("join", "--head", address)
    spare.ok("resume", "box")
    ended = spare.wait(job)
    assert ended["state"] == "failed" and "head was restored" in ended["reason"]

    spare.stop_services()
    shutil.rmtree(spare.home.shelf.parent)
    spare.ok("restore", whole, "--only-lost")
    again = int(spare.ok("rerun", job).stdout)
    assert spare.wait(again)["state"] == "succeeded"
    assert spare.ok("logs", again).stdout == b"hello\n"


def test_a_head_that_has_moved_joins_the_new_one_without_serving_first(lab, tmp_path):
    old = lab.start('[[host]]\nname = "old"\nemulate_gpus = 1\n').head
    new = lab.machine("new")
    assert "no newer head" in old.gpubus("join", "--head", "127.0.0.2").stderr
    old.ok("down")
    old.ok("backup", tmp_path / "head.tar.gz")
    told = new.ok("restore", tmp_path / "head.tar.gz", "--listen", "127.0.0.2").stderr
    times_it_listened = old.log_text().count('"listening"')

    joined = old.ok("join", "--head", told.partition("gpubus join --head ")[2].split()[0])

    assert "no longer the head" in joined.stderr and "old is up" in joined.stderr
    assert old.log_text().count('"listening"') == times_it_listened
    assert new.wait(old.shell("true", "--snapshot"))["state"] == "succeeded"


def test_databases_that_are_deleted_under_a_running_head_are_written_back(cluster):
    cluster.blocker("long", "--gpus", 2)
    (cluster.work / "hello.sh").write_text("echo hello")
    queued = cluster.submit("--snapshot", "--gpus", 2, "--", "sh", "hello.sh")
    pids = {role: cluster.pid_of_role(role) for role in ("scheduler", "store")}

    for database in (cluster.home.journal, cluster.home.shelf):
        for path in database.parent.glob(f"{database.name}*"):
            path.unlink()

    until(lambda: not any(map(alive, pids.values())))
    cluster.release("long")
    assert cluster.wait(queued)["state"] == "succeeded"
    cluster.ok("restart")
    assert cluster.ok("logs", queued).stdout == b"hello\n"


def test_a_home_that_is_moved_away_while_it_serves_is_not_replaced_by_a_new_cluster(cluster):
    services = [each.pid for each in all_running(cluster.home)]
    moved = cluster.home.state.rename(cluster.home.state.with_name("moved"))
    until(lambda: not any(map(alive, services)))
    assert not cluster.home.journal.exists() and not cluster.home.network.exists()
    shutil.rmtree(cluster.home.state, ignore_errors=True)
    moved.rename(cluster.home.state)
    cluster.up()
    assert cluster.wait(cluster.shell("true"))["state"] == "succeeded"


def test_a_home_that_is_emptied_while_it_serves_leaves_no_service_behind(cluster):
    services = [each.pid for each in all_running(cluster.home)]
    elsewhere = cluster.home.state.with_name("elsewhere")
    elsewhere.mkdir()
    for path in list(cluster.home.state.iterdir()):
        path.rename(elsewhere / path.name)
    until(lambda: not any(map(alive, services)))
    assert not cluster.home.journal.exists() and not cluster.home.network.exists()
