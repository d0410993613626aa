"""`gpubus doctor`."""

import json

import pytest

from gpubus.cluster.doctor.network import _check_clock, _check_versions
from gpubus.messages.asking import HostList
from gpubus.messages.hosts import HostView

TORCH = """
from types import SimpleNamespace as Space
__version__, version = "2.9", Space(cuda={cuda!r})
cuda = Space(is_available=lambda: {usable}, get_arch_list=lambda: ["sm_80", "compute_90"],
             device_count=lambda: 1, get_device_capability=lambda n: {card})
"""


def findings(cluster, code, torch="raise ModuleNotFoundError(\"No module named 'torch'\")"):
    (cluster.work / "torch.py").write_text(torch)
    result = cluster.gpubus("doctor", "--json", env={"PYTHONPATH": str(cluster.work)})
    found = json.loads(result.stdout)
    assert result.returncode == code, found
    assert all(each["fix"] for each in found if each["verdict"] != "ok")
    return "\n".join("{verdict} {check}: {detail} {fix}".format(**each) for each in found)


def test_a_sound_cluster_passes_and_a_stopped_scheduler_does_not(cluster):
    said = findings(cluster, 0)
    for check in (
        "file system",
        "services",
        "reachability",
        "clocks",
        "hosts",
        "versions",
        "store",
    ):
        assert f"ok {check}:" in said
    assert "warn torch" in said
    with cluster.paused("scheduler"):
        assert "fail reachability: scheduler did not answer" in findings(cluster, 1)
    cluster.configure("[[host]]\nnmae = 1")
    assert "gpubus.toml, line 2" in findings(cluster, 1)


@pytest.mark.system
def test_it_starts_nothing_and_prints_each_fix(blank):
    printed = blank.ok("doctor").stdout.decode()
    assert "ok    torch" in printed and "Start them with: gpubus up" in printed
    assert not blank.home.state.exists()


def test_a_laptop_is_told_which_port_it_cannot_reach(lab):
    laptop = lab.start().user("ann")
    assert "warn hosts: the cluster has none" in findings(laptop, 0)
    lab.head.ok("down")
    assert "open TCP port" in findings(laptop, 1)


@pytest.mark.parametrize(
    ("cuda", "usable", "card", "said"),
    [
        ("12.1", True, (8, 6), "ok torch: 2.9, with CUDA 12.1"),
        ("12.1", True, (12, 0), "ok torch"),
        ("12.1", True, (6, 1), "no kernels for a card of compute capability 6.1"),
        ("12.1", False, None, "cannot start CUDA"),
        ("13.0", False, None, "needs CUDA 13.0, newer than the driver's"),
        (None, False, None, "built without CUDA"),
    ],
)
def test_torch_is_judged_against_the_driver_and_the_card(blank, driver, cuda, usable, card, said):
    driver.card()
    torch = TORCH.format(cuda=cuda, usable=usable, card=card)
    found = findings(blank, int(not said.startswith("ok")), torch)
    assert said in found and "CUDA up to 12.4" in found and "1 x NVIDIA RTX A6000 (48 GiB)" in found


def test_a_broken_driver_fails(blank, driver):
    driver.fail_to_start(18)
    assert "fail driver: the NVIDIA driver does not work" in findings(blank, 1)


def test_a_clock_or_a_version_that_differs_is_named():
    assert "1h00m behind" in _check_clock(-3600, 0.01).detail
    old = HostView(name="box2", vlan=10, state="up", free_slots=0, gpus=(), jobs=())
    assert "box2 has 0.2 or older" in _check_versions(HostList(hosts=(old,))).detail
