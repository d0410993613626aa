"""A scenario's GPUs have models and sizes, and its jobs have needs and speeds."""

import csv

import pytest

from gpubus.model.errors import InputError
from gpubus.model.synthetic_speeds import speed_on
from gpubus.reports import folder
from gpubus.reports.page import page
from support.runs import example, host, job, play, scenario, simulated, table


def gpus(name, text):
    return table("host", name=name, emulate_gpus=text)


SMALL_AND_LARGE = gpus("small", "1x8G:K80") + gpus("large", "1x80G:H100")


def hosts_of(history):
    return [story.places[0][0] for story in history.jobs.values()]


def jcts(history):
    return [story.jct_s for story in history.jobs.values()]


@pytest.mark.parametrize(
    "need", [{"min_gpu_memory": "70G"}, {"gpu_memory": "70G"}, {"gpu_model": "h100"}]
)
def test_a_large_job_waits_for_the_large_gpu_while_the_small_one_is_idle(need):
    history = simulated(SMALL_AND_LARGE + job(1, 10, **need) * 2)
    assert hosts_of(history) == ["large", "large"]
    assert jcts(history) == pytest.approx([10, 20], abs=0.01)


def test_shares_run_together_and_count_as_their_part_of_the_gpu():
    run = folder.record_run(play(gpus("box", "1x24G") + job(0, 10, gpu_memory="10G") * 3), None)
    assert jcts(run.history) == pytest.approx([10, 10, 20], abs=0.1)
    assert run.summary["hosts"]["box"]["utilization"] == pytest.approx(30 * 10 / 24 / 20, abs=0.01)


def test_a_job_lasts_its_duration_over_the_speed_of_its_slowest_gpu():
    speeds = "speeds = { v100 = 2, K80 = 0.5 }\n"
    jobs = job(1, 10, gpu_model="V100") + speeds + job(20, 10, gpus=2) + speeds + job(50, 10)
    history = simulated(gpus("box", "1:V100,1:K80") + jobs)
    assert jcts(history) == pytest.approx([5, 20, 10], abs=0.01)
    assert not history.overruns


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_scheduler_learns_which_model_each_client_prefers(seed):
    history = simulated(example("mixed-gpus"), seed=seed)
    for client, preferred in (("vision", "new"), ("tabular", "old")):
        hosts = [story.places[0][0] for story in history.jobs.values() if story.client == client]
        assert hosts[-6:].count(preferred) >= 5
    first = next(story for story in history.jobs.values() if story.client == "tabular")
    assert first.places[0][0] == "new"  # The scheduler was not told.


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (SMALL_AND_LARGE + job(0, 1, min_gpu_memory="81G"), "no host has 1 GPU of the size"),
        (SMALL_AND_LARGE + job(0, 1, gpu_model="A100"), "no host has 1 GPU of the size"),
        (gpus("a", "1:K80,1:V100") + job(0, 1, gpus=2, gpu_model="K80"), "no host has 2 GPUs"),
        (host() + job(0, 1, gpu_memory="1G"), "no host has 1 GPU of the size"),
        (SMALL_AND_LARGE + job(0, 1, gpu_memory=10), "with its unit"),
        (SMALL_AND_LARGE + job(0, 1, gpus=0, gpu_model="K80"), "need a GPU"),
        (SMALL_AND_LARGE + job(0, 1) + "speeds = { H100 = 2, K8 = 1 }", "speeds has no 'K80'"),
        (SMALL_AND_LARGE + job(0, 1) + "speeds = { H100 = 0, K80 = 1 }", "a number from"),
        (SMALL_AND_LARGE + job(0, 1, speeds=2), "not a table of models and speeds"),
        (table("host", name="real") + job(0, 1) + "speeds = { K80 = 1 }", "for emulated GPUs"),
    ],
)
def test_a_key_that_could_not_hold_is_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        scenario(text)


@pytest.mark.parametrize("value", [b"", b"[", b"[1]", b'{"k80": "x"}', b'{"k80": 0}', b"{}"])
def test_a_host_takes_no_speed_from_a_strange_environment(value):
    assert speed_on(["K80"], b"GPUBUS_SYNTHETIC_SPEEDS=" + value) is None


def test_only_a_mixed_run_shows_its_use_by_model(tmp_path):
    jobs = job(0, 10, gpu_model="H100") + job(0, 5, gpu_model="K80", name="small")
    run = folder.record_run(play(gpus("box", "1:H100,2:K80") + jobs), tmp_path)
    models = run.summary["models"]
    assert {name: (each["slots"], each["jobs"]) for name, each in models.items()} == {
        "H100": (1, 1),
        "K80": (2, 1),
    }
    assert [each["utilization"] for each in models.values()] == pytest.approx([1, 0.25], abs=0.02)
    with (tmp_path / folder.JOBS).open() as rows:
        assert [row["model"] for row in csv.DictReader(rows)] == ["H100", "K80"]
    assert "Utilization of each model" in page(folder.read_run(tmp_path), run.summary)

    assert "models" not in folder.record(play(gpus("box", "2:K80") + job(0, 1)), tmp_path)
    assert "model" not in (tmp_path / folder.JOBS).read_text()
