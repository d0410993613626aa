"""Real jobs' memory, on a host that offers 400 MiB. No test here runs the machine short."""

from pathlib import Path

import pytest

from support.memory_hogs import MIB, holding, python, with_workers
from support.waiting import until


@pytest.fixture(scope="module")
def module_config():
    return '[[host]]\nname = "box"\nmemory = "400M"\nbeacon = "0.1s"\n'


def peak_mib(job):
    return (job["peak_memory_bytes"] or 0) / MIB


def score_of(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def test_a_short_job_has_a_peak_and_its_user_is_warned(shared):
    result = shared.ok("run", "--memory", "40M", *python("take(80)"))
    assert "over the 40 MiB that it reserved: ask for --memory 0.25G" in result.stderr
    (job,) = shared.json("jobs", "--all")[-1:]
    assert 70 < peak_mib(job) < 100
    assert b"peak memory" in shared.ok("show", job["id"]).stdout


def test_pages_that_workers_share_are_counted_once(shared):
    job_id = shared.submit("--memory", "200M", *with_workers("w", 80, workers=6, own_mib=10))
    until(lambda: peak_mib(shared.show(job_id)) > 135)
    shared.release("w")
    job = shared.wait(job_id)
    assert peak_mib(job) < 180 and (job["state"], job["warning"]) == ("succeeded", None)


def test_a_mapped_file_is_not_counted(shared):
    (shared.work / "data").write_bytes(bytes(100 * MIB))
    code = (
        "data = mmap.mmap(os.open('data', os.O_RDONLY), 0, prot=mmap.PROT_READ); data[::4096]\n"
        "kept = take(20); hold('reader')"
    )
    job_id = shared.submit("--memory", "60M", *python(code))
    until(lambda: peak_mib(shared.show(job_id)) > 20)
    shared.release("reader")
    job = shared.wait(job_id)
    assert peak_mib(job) < 40 and job["warning"] is None


def test_the_job_past_its_memory_is_stopped_and_the_honest_one_lives(shared):
    honest = shared.submit("--memory", "300M", *holding("honest", 240))
    honest_pid = int(shared.until_file("honest.started"))
    assert score_of(honest_pid) > score_of(shared.keeper_of(honest)) == score_of(shared.pid("box"))
    job = shared.wait(shared.submit("--memory", "50M", *holding("greedy", 150)))
    assert job["state"] == "failed" and "over the 50 MiB that it reserved" in job["reason"]
    said = shared.ok("logs", job["id"], "--stderr").stdout.splitlines()
    assert said[0].startswith(b"gpubus: warning: it used ") and b"stopped because" in said[1]
    shared.release("honest")
    assert shared.wait(honest)["state"] == "succeeded"


def test_a_host_shows_no_more_free_memory_than_it_offers(shared):
    (host,) = shared.json("hosts")
    assert 0 < host["memory_free_bytes"] <= 400 * MIB
