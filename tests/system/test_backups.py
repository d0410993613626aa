"""Backups, restores and salvages of heads that really run."""

import json
import shutil

import pytest

from support.head_files import page_with, zero_page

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
