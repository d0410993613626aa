"""Someone stops a head, and later puts an older copy of its whole home back: real homes."""

import shutil

import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

OWN_HOST = '[[host]]\nname = "own"\nemulate_gpus = 1\nbeacon = "0.2s"\n'


def copy_of_home(head):
    head.stop_services()
    copy = head.home.state.with_name("copy")
    shutil.copytree(head.home.state, copy, symlinks=True, ignore=shutil.ignore_patterns("*.sock"))
    head.up()
    return copy


def put_back(head, copy):
    head.stop_services()
    shutil.rmtree(head.home.state)
    copy.rename(head.home.state)
    assert "its journal had been replaced by an older copy" in head.up().stderr


def test_a_head_with_a_joined_host_learns_what_ran_and_keeps_a_revocation(lab):
    lab.start()
    head, ann = lab.head, lab.user("ann")
    lab.host("box", gpus=1)
    first = head.shell(lab.held("first"), "--snapshot")
    second = head.shell(f"{lab.held('second')}; echo second | tee result", "--snapshot")
    lab.starts("first")
    copy = copy_of_home(head)
    lab.release("first")
    lab.release("second")
    later = head.shell(lab.held("later"), "--snapshot")
    lab.starts("later")
    never_started = head.shell("true", "--snapshot")
    head.ok("revoke", "ann")

    put_back(head, copy)

    assert [head.wait(job_id)["state"] for job_id in (first, second)] == ["succeeded"] * 2
    assert head.show(later)["state"] == "running"
    assert "lost when the head was rolled back" in head.gpubus("show", never_started).stderr
    assert "ann" not in head.ok("members").stdout.decode()
    assert ann.gpubus("jobs").returncode != 0
    assert head.ok("logs", second).stdout == b"second\n"
    head.ok("fetch", second)
    assert (head.work / "result").read_text() == "second\n"
    new = head.shell("echo new >new", "--snapshot")
    assert new > never_started
    lab.release("later")
    assert [head.wait(job_id)["state"] for job_id in (later, new)] == ["succeeded"] * 2
    assert [len(lab.starts(name)) for name in ("first", "second", "later")] == [1, 1, 1]
    head.ok("fetch", new, "fetched")
    assert [path.name for path in (head.work / "fetched").iterdir()] == ["new"]


def test_a_head_whose_only_host_is_its_own_holds_what_may_have_run(lab):
    lab.start(OWN_HOST)
    head = lab.head
    first, second = head.shell(lab.held("first")), head.shell(lab.held("second"))
    lab.starts("first")
    copy = copy_of_home(head)
    lab.release("first")
    lab.release("second")
    later = head.shell(lab.held("later"))
    lab.starts("later")

    put_back(head, copy)

    new = head.shell("true")
    assert new == later + 1
    assert head.show(later)["state"] == "running"
    assert head.show(first)["state"] not in ("queued", "running")
    assert f"gpubus release {second}" in head.show(second)["reason"]
    lab.release("later")
    assert [head.wait(job_id)["state"] for job_id in (later, new)] == ["succeeded"] * 2
    assert [len(lab.starts(name)) for name in ("first", "second", "later")] == [1, 1, 1]
