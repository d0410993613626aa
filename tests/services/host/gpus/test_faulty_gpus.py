"""Cards and drivers that fail, hang or come late, under a real host and the stub NVML library."""

import json

import pytest

from support import nvml
from support.waiting import until

pytestmark = pytest.mark.system

VISIBLE = ("--shell", "--", "echo $CUDA_VISIBLE_DEVICES")


def gpus(cluster):
    return cluster.json("hosts")[0]["gpus"]


def doctors_words(cluster):
    findings = json.loads(cluster.gpubus("doctor", "--json").stdout)
    return " ".join(each["detail"] for each in findings if each["verdict"] != "ok")


@pytest.mark.parametrize(
    ("code", "fields", "reason"),
    [
        (nvml.RESET_REQUIRED, (), "needs a reset"),
        (nvml.GPU_NOT_FOUND, (), "is not found by the driver"),
        (nvml.UNKNOWN, ("memory", "memory_v2"), "fails NVML's memory query"),
    ],
)
def test_a_sick_card_is_blocked_with_its_reason_until_it_recovers(
    blank, driver, code, fields, reason
):
    sick, _ = driver.card(), driver.card()
    blank.up()
    sick.fail(code, *fields)
    assert reason in until(lambda: gpus(blank)[0]["blocked"])
    ran = blank.ok("run", "--array", "1-4", "--shell", "--", "echo $GPUBUS_GPUS")
    assert ran.stdout.split() == [b"1"] * 4

    both = blank.submit("--gpus", 2, "--", "true")
    assert reason in blank.show(both)["reason"]
    sick.fail(nvml.SUCCESS, *fields)
    blank.ok("wait", both)


def test_unknown_for_utilization_alone_is_no_fault(blank, driver):
    driver.card().fail(nvml.UNKNOWN, "utilization")
    assert blank.ok("run", *VISIBLE).stdout == b"0\n"
    assert gpus(blank)[0]["blocked"] is None


def test_a_card_that_is_lost_before_up_is_named_by_up_hosts_and_doctor(blank, driver):
    _, lost = driver.card(), driver.card()
    lost.set(lost=1)
    fact = "GPU 1 has fallen off the bus"
    assert fact in blank.up().stderr
    assert b"has fallen off the bus" in blank.ok("hosts").stdout
    assert fact in doctors_words(blank)


def test_a_hung_driver_blocks_its_cards_and_the_daemon_still_stops(blank, driver):
    driver.card()
    blank.up()
    with driver.hanging():
        assert "driver" in until(lambda: gpus(blank)[0]["blocked"])
        job_id = blank.submit("--", "true")
        old_daemon = blank.pid("box")
        blank.ok("restart")
        assert blank.pid("box") != old_daemon
        assert blank.show(job_id)["state"] == "queued"
    blank.ok("wait", job_id)


def test_a_driver_that_loads_after_its_host_is_found(blank, driver):
    card = driver.card()
    driver.fail_to_start(nvml.DRIVER_NOT_LOADED)
    blank.up()
    driver.fail_to_start(nvml.SUCCESS)
    until(lambda: [gpu["uuid"] for gpu in gpus(blank)] == [card.uuid])
    assert blank.ok("run", *VISIBLE).stdout == b"0\n"


@pytest.mark.parametrize("trouble", ["cannot be opened", "is in MIG mode"])
def test_a_job_gets_a_uuid_where_cuda_would_count_the_cards_differently(blank, driver, trouble):
    first, later = driver.card("NVIDIA A100", 80), driver.card("NVIDIA L4", 24)
    if trouble == "cannot be opened":
        first.fail(nvml.NO_PERMISSION, "handle")
    else:
        driver.mig_slice(first, 0)
    assert blank.ok("run", "--gpu-model", "L4", *VISIBLE).stdout.decode() == f"{later.uuid}\n"


def test_a_card_keeps_its_index_when_an_earlier_one_drops_out(blank, driver):
    first, second = driver.card(), driver.card()
    blank.up()
    blank.ok("down")
    driver.drop(first)
    blank.up()
    shown = blank.ok("run", "--shell", "--", "echo $GPUBUS_GPUS $CUDA_VISIBLE_DEVICES").stdout
    assert shown.decode() == f"1 {second.uuid}\n"
    assert gpus(blank)[0]["blocked"]


def test_a_prohibited_card_gets_no_job_and_an_exclusive_one_is_not_shared(blank, driver):
    prohibited, exclusive = driver.card(), driver.card()
    prohibited.set(compute_mode=nvml.PROHIBITED)
    exclusive.set(compute_mode=nvml.EXCLUSIVE_PROCESS)
    first = blank.blocker("first", "--gpu-memory", "2G")
    second = blank.submit("--gpu-memory", "2G", "--", "true")
    assert blank.show(first)["placement"][0]["gpus"] == [1]
    assert blank.show(second)["state"] == "queued"
    said = doctors_words(blank)
    assert "GPU 0 is in prohibited compute mode" in said
    assert "GPU 1 is in exclusive compute mode" in said
    blank.release("first")
    assert blank.wait(second)["placement"][0]["gpus"] == [1]
