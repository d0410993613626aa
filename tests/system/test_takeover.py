"""A head dies, its standby takes over, and the old head returns: real homes, on loopback."""

import json
import shutil

import pytest

from gpubus.home.addresses import parse_address
from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.network import credentials, has_joined
from gpubus.home.standby import StandbyFolder
from support.waiting import until

HEAD = """
[[host]]
name = "old"
emulate_gpus = 1
beacon = "0.2s"

[scheduler]
silent_after = "2s"
"""


def address_of_head(machine):
    return str(parse_address(credentials(machine.home).network.bus(10).endpoint))


def in_a_job_of(machine, host, line="true"):
    return machine.shell(line, "--host", host, "--snapshot")


def host_states(machine):
    return {host["name"]: host["state"] for host in machine.json("hosts")}


@pytest.mark.timeout(300)
def test_running_jobs_report_to_the_standby_and_the_old_head_returns_as_a_member(lab):
    lab.start(HEAD)
    head, box, ann = lab.head, lab.host("box"), lab.user("ann")
    on_the_head = in_a_job_of(head, "old", lab.held("on-the-head"))
    behind_it = in_a_job_of(head, "old", lab.held("behind-it"))
    on_the_standby = in_a_job_of(ann, "box", lab.held("on-the-standby"))
    lab.starts("on-the-head")
    lab.starts("on-the-standby")
    uninformed = shutil.copytree(ann.home.state, ann.home.state.with_name("uninformed"))
    head.ok("standby", "box")
    after_the_copy = in_a_job_of(ann, "box", lab.held("after-the-copy"))
    lab.starts("after-the-copy")

    refusal = box.gpubus("takeover")
    assert (refusal.returncode, has_joined(box.home)) == (1, True)
    assert "the head still answers" in refusal.stderr

    head.stop_services()
    said = box.ok("takeover").stderr

    assert "this machine is the head" in said
    assert not StandbyFolder.of(box.home).copy.exists()
    lab.release("on-the-standby")
    assert ann.wait(on_the_standby)["state"] == "succeeded"
    lab.release("after-the-copy")
    assert ann.wait(after_the_copy)["state"] == "succeeded"
    assert ann.wait(in_a_job_of(ann, "box"))["state"] == "succeeded"
    assert "may have" in ann.show(behind_it)["reason"]
    elsewhere = {"GPUBUS_HOME": str(uninformed)}
    ann.ok("join", "--head", address_of_head(box), env=elsewhere)
    assert json.loads(ann.ok("show", on_the_standby, "--json", env=elsewhere).stdout)

    lab.release("on-the-head")
    assert "no longer the head" in head.up().stderr

    assert address_of_head(head) == address_of_head(box)
    assert head.wait(on_the_head)["state"] == "succeeded"
    lab.release("behind-it")
    assert head.wait(behind_it)["state"] == "succeeded"
    for name in ("on-the-head", "behind-it", "on-the-standby", "after-the-copy"):
        assert len(lab.starts(name)) == 1
    head.ok("invite", "--user", "bob")


@pytest.mark.timeout(300)
def test_a_head_that_was_only_cut_off_is_fenced_and_hosts_behind_its_router_follow(lab):
    lab.start(HEAD + '[[router]]\nname = "router0"\nvlans = [10, 20]\n')
    head, box = lab.head, lab.host("box")
    lab.host("far", "--vlan", "20")
    head.ok("standby", "box")

    with head.paused("bus10"), head.paused("bus20"):
        box.ok("takeover")
        until(lambda: host_states(box)["far"] == "up")
        assert box.wait(in_a_job_of(box, "far"))["state"] == "succeeded"

    until(lambda: has_joined(head.home))
    assert head.wait(in_a_job_of(head, "old"))["state"] == "succeeded"
    assert read_head_epoch(box.home).epoch.number == 1
    assert not head.home.journal.exists()
