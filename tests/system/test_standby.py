"""A standby's life with real processes: named, revoked around, outlived by its head, dismissed."""

import json
import os
import time

import pytest

from gpubus.cluster.doctor import head as doctor
from gpubus.home.files import write_record
from gpubus.home.paths import Home
from gpubus.home.standby import Freshness, StandbyFolder
from gpubus.runtime.database import reading
from gpubus.runtime.head_copy.layout import check_copy, packs_folder
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]


def jobs_in_the_copy(folder):
    with folder.held_still(), reading(Home(folder.copy, folder.copy).journal) as journal:
        return journal.execute("SELECT count(*) FROM jobs").fetchone()[0]


def doctors_word_on_the_standby(machine):
    findings = json.loads(machine.gpubus("doctor", "--json").stdout)
    return [each for each in findings if each["check"] == "standby"][-1]


def test_a_standby_from_its_naming_to_its_dismissal(lab):
    head = lab.start('[[host]]\nname = "own"\nemulate_gpus = 1\n').head
    box = lab.host("box")
    ann = lab.user("ann")
    lab.invite("user", "bo")
    folder = StandbyFolder.of(box.home)
    (head.work / "images").mkdir()
    (head.work / "images" / "all").write_bytes(os.urandom(3 * 2**20))
    head.ok("data", "push", "images", "--name", "images")
    head.wait(head.submit("true"))

    assert "only the admin" in ann.gpubus("standby", "box").stderr
    refused = head.gpubus("standby", "box", "--listen", f"127.0.0.1:{port_of(head)}")
    assert (refused.returncode, "is not free" in refused.stderr) == (2, True)
    assert head.json("standby")["host"] is None

    named = head.ok("standby", "box").stderr
    assert "trusted as the head is" in named and "a takeover can lose" in named
    with folder.held_still():
        info = check_copy(folder.copy)
        packs = os.listdir(packs_folder(Home(folder.copy, folder.copy)))
    assert (info.machine, info.lacks) == ("head", ())
    assert sorted(packs) == sorted(os.listdir(packs_folder(head.home)))
    assert jobs_in_the_copy(folder) == 1
    shown = ann.json("standby")
    assert (shown["host"], shown["lacks"]) == ("box", [])
    assert shown["buses"][0]["endpoint"] == folder.read_roster().standby.buses[0].endpoint

    if "does not have this revocation" not in head.ok("revoke", "ann").stderr:  # Under load it may.
        assert folder.read_roster().named("ann") == []
    box.stop_services()
    assert "the standby box does not have this revocation" in head.ok("revoke", "bo").stderr

    # The head cannot tell that box has not taken over, until box is back.
    head.ok("restart")
    job_id = head.submit("true")
    until(lambda: "its standby box" in (head.show(job_id)["reason"] or ""))
    stale = doctors_word_on_the_standby(head)
    assert stale["verdict"] == "warn" and "box has not reported" in stale["detail"]
    write_record(folder.freshness, Freshness(journal_at=time.time() - 600))
    assert [each.fix.count("gpubus takeover") for each in doctor.examine(box.home)] == [1]
    box.up()
    assert head.wait(job_id)["state"] == "succeeded"
    until(lambda: jobs_in_the_copy(folder) == 2)
    until(lambda: all(each.member.name != "bo" for each in folder.read_roster().invitations))

    head.gpubus("standby", "--off")
    until(lambda: not folder.path.exists())
    assert "Traceback" not in head.log_text() + box.log_text()


def port_of(head):
    return json.loads(head.home.network.read_text())["buses"][0]["endpoint"].rpartition(":")[2]
