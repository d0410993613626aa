"""Sharing from end to end, on made-up cards: a 24 GiB one, and a 48 GiB one."""

import os

import pytest

import gpubus
from support.cluster import Cluster, held_until_released
from support.nvml import GIB, Driver
from support.waiting import until

SMALL, LARGE = ("--gpu-model", "4090"), ("--gpu-model", "A6000")


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory, nvml_library):
    folder = tmp_path_factory.mktemp("sharing")
    cluster, driver = Cluster(folder), Driver(folder / "driver", nvml_library)
    cluster.cards = driver.card("RTX 4090", 24), driver.card("RTX A6000", 48)
    cluster.configure('[[host]]\nname = "box"\ncpus = 8\nmemory = "64G"\nbeacon = "0.2s"\n')
    cluster.up(env=driver.env)
    yield cluster
    cluster.destroy()


@pytest.fixture
def cards(shared):
    yield shared.cards
    for card in shared.cards:
        card.use()


def gpus(cluster):
    return cluster.json("hosts")[0]["gpus"]


def started(cluster, name, *options):
    """Its id, and the pid of its shell."""
    return cluster.blocker(name, *options), int(cluster.until_file(f"{name}.started"))


def test_ten_jobs_that_are_slow_to_allocate_run_two_at_once(shared):
    line = f"echo + $GPUBUS_GPU_MEMORY >>turns; {held_until_released('all')}; echo - >>turns"
    with gpubus.Client(shared.home.state) as client:
        jobs = client.submit_many([["sh", "-c", line]] * 10, gpu_memory="10G", gpu_model="4090")
        until(lambda: shared.until_file("all.started").count("\n") == 2)
        assert [job["state"] for job in shared.json("jobs")].count("running") == 2
        shared.release("all")
        assert {result.state for result in client.wait(jobs)} == {"succeeded"}
    turns = (shared.work / "turns").read_text().splitlines()
    assert set(turns) == {f"+ {10 * GIB}", "-"}
    assert max(n - 2 * turns[:n].count("-") for n in range(len(turns))) == 2


def test_a_share_fits_beside_an_outsider_and_a_larger_one_waits_for_it(shared, cards):
    cards[1].use(compute=[(os.getpid(), 20 * GIB)])
    until(lambda: gpus(shared)[1]["blocked"])
    shared.ok("run", "--gpu-memory", "10G", *LARGE, "--", "true")
    large = shared.submit("--gpu-memory", "40G", "--", "true")
    reason = shared.show(large)["reason"]
    assert f"pid {os.getpid()} " in reason and "20 GiB" in reason
    cards[1].use(compute=[(os.getpid(), 600 * 2**20)])
    assert shared.wait(large)["state"] == "succeeded"


def test_a_job_that_uses_another_card_is_flagged(shared, cards):
    job_id, pid = started(shared, "job", *SMALL)
    cards[1].use(compute=[(pid, 5 * GIB)])
    until(lambda: gpus(shared)[1]["intruders"] == [job_id])
    assert gpus(shared)[1]["blocked"] and "GPU 1" in shared.show(job_id)["warning"]


def test_a_job_over_its_reservation_is_warned_then_stopped_and_its_neighbour_lives(shared, cards):
    (modest, its_pid), (greedy, pid) = (
        started(shared, name, "--gpu-memory", "10G", *SMALL) for name in ("modest", "greedy")
    )
    cards[0].load((its_pid, 30), (pid, 60))
    cards[0].use(compute=[(its_pid, 4 * GIB), (pid, 16 * GIB)], utilization=90)
    job = shared.wait(greedy)
    assert (job["state"], job["peak_gpu_memory_bytes"]) == ("failed", 16 * GIB)
    assert "16 GiB of GPU 0, over the 10 GiB" in job["reason"]
    said = shared.ok("logs", greedy, "--stderr").stdout.splitlines()
    assert said[0].startswith(b"gpubus: warning: ") and said[1].startswith(b"gpubus: stopped ")
    assert "job_warned" in shared.log_text()

    shared.release("modest")
    job = shared.wait(modest)
    assert (job["state"], job["warning"]) == ("succeeded", None)
    assert (job["peak_gpu_memory_bytes"], job["mean_utilization"]) == (4 * GIB, pytest.approx(0.3))
    assert 4 * GIB <= job["suggested_gpu_memory_bytes"] < 10 * GIB


def test_the_time_limit_of_a_running_job_can_be_changed(shared):
    job_id = shared.blocker("job", "--time", "1h")
    shared.ok("update", job_id, "--time", "0.1s")
    assert "time limit" in shared.wait(job_id)["reason"]
