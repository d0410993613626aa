"""The rarer turns of a takeover, with real homes on loopback. See also test_dead_head.py."""

import pytest

from gpubus.home.addresses import parse_address
from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.network import credentials, has_joined
from gpubus.home.standby import StandbyFolder
from support.waiting import until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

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


def test_a_member_that_missed_the_standby_is_told_and_a_revoked_head_hears_that_it_is_none(lab):
    lab.start(HEAD)
    head, box, ann = lab.head, lab.host("box"), lab.user("ann")
    head.ok("standby", "box")
    head.stop_services()
    box.ok("takeover")
    assert not StandbyFolder.of(box.home).copy.exists()

    ann.ok("join", "--head", address_of_head(box))
    assert ann.wait(in_a_job_of(ann, "box"))["state"] == "succeeded"

    box.ok("revoke", "old")
    said = head.gpubus("up").stderr
    assert "no longer the head" in said and "ask the admin for a new invitation" in said
    head.ok("join", head.ok("invite", "--host", "old").stdout.decode().strip())
    assert head.wait(in_a_job_of(head, "old"))["state"] == "succeeded"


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
