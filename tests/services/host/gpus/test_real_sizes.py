"""The memory of cards as real drivers report it, under a real host and the stub NVML library."""

import json
import os

import pytest

from support import nvml
from support.nvml import GIB, MIB
from support.waiting import until

pytestmark = pytest.mark.system

BEYOND_THE_CONTAINER = 2**22 + 1  # No process here can have this pid.


def gpu(cluster):
    return cluster.json("hosts")[0]["gpus"][0]


def test_a_job_that_caps_torch_at_its_reservation_lives_on_an_h100(blank, driver):
    card = driver.card("NVIDIA H100 80GB HBM3", 80)
    job_id = blank.blocker("job", "--gpu-memory", "10G")
    held_bytes = 10 * GIB + 750 * MIB
    card.use(compute=[(int(blank.until_file("job.started")), held_bytes)])
    until(lambda: blank.show(job_id)["peak_gpu_memory_bytes"] == held_bytes)
    blank.release("job")
    job = blank.wait(job_id)
    assert (job["state"], job["warning"]) == ("succeeded", None)


def test_the_drivers_own_memory_is_not_offered(blank, driver):
    driver.card(memory_gib=24, reserved_mib=480)
    blank.blocker("first", "--gpu-memory", "12G")
    too_much = blank.submit("--gpu-memory", "12G", "--", "true")
    assert blank.show(too_much)["state"] == "queued"
    blank.ok("cancel", too_much)
    blank.ok("run", "--gpu-memory", f"{12 * 1024 - 480}M", "--", "true")
    assert blank.gpubus("submit", "--gpu-memory", "24G", "--", "true").returncode == 2


def test_a_card_matches_the_size_that_it_is_sold_as(blank, driver):
    driver.card("NVIDIA L40S", 46068 / 1024)
    blank.ok("run", "--min-gpu-memory", "48G", "--", "true")
    assert blank.gpubus("submit", "--min-gpu-memory", "49G", "--", "true").returncode == 2


@pytest.mark.parametrize("desktop", ["Windows", "Linux"])
def test_a_desktop_does_not_keep_a_whole_gpu_job_from_starting(blank, driver, desktop):
    card = driver.card("NVIDIA GeForce RTX 4090", 24)
    if desktop == "Windows":
        card.set(driver_model=nvml.WDDM)
        card.use(unlisted_bytes=1434 * MIB)
    else:
        compositor = [(os.getpid(), 1434 * MIB)]
        card.use(compute=compositor, graphics=compositor, utilization=15)
    blank.up()
    assert gpu(blank)["blocked"] is None
    blank.ok("run", "--", "true")

    card.use(unlisted_bytes=12 * GIB)
    assert "raise outsider_memory" in until(lambda: gpu(blank)["blocked"])


def test_in_a_container_a_job_is_no_outsider_and_doctor_says_what_is_lost(blank, driver):
    card = driver.card(memory_gib=24)
    first = blank.blocker("first", "--gpu-memory", "10G")
    card.use(compute=[(BEYOND_THE_CONTAINER, 10 * GIB + 700 * MIB)], utilization=99)
    until(lambda: gpu(blank)["utilization"] == 0.99)
    assert (gpu(blank)["blocked"], gpu(blank)["jobs"]) == (None, [first])
    second = blank.submit("--gpu-memory", "14G", "--", "true")
    assert blank.show(second)["state"] != "queued"

    findings = json.loads(blank.gpubus("doctor", "--json").stdout)
    (finding,) = (each for each in findings if "a container" in each["detail"])
    assert "not held to its --gpu-memory" in finding["detail"]
    assert "--pid=host" in finding["fix"]
