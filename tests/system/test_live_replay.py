"""A real history replays with its models, its shares and the speeds that were learnt."""

import csv

import pytest

pytestmark = pytest.mark.system

TRAIN = 'if [ "$GPUBUS_GPU_MODEL" = P100 ]; then sleep 1; else sleep 3; fi'


def replayed_jobs(cluster, spec):
    cluster.ok("simulate", "--trace", "live", "--cluster", spec, "--out", "run")
    with (cluster.work / "run/jobs.csv").open() as file:
        return list(csv.DictReader(file))


def run_s(row):
    return float(row["jct_s"]) - float(row["wait_s"])


def test_a_history_replays_with_its_shares_its_demands_and_what_was_learnt(blank):
    blank.up("--emulate-gpus", "1x24G:V100,1x24G:P100")
    for model in ("V100", "P100") * 2:
        blank.shell(TRAIN, "--gpu-model", model, "--name", "train")
    blank.ok("wait", "--all")
    free = blank.shell(TRAIN, "--name", "train")
    blank.wait(free)
    for _ in range(4):
        blank.shell("sleep 2", "--gpu-memory", "6G", "--gpu-model", "V100")
    blank.ok("wait", "--all")
    real = blank.json("report")["jobs"]

    rows = replayed_jobs(blank, "live")

    assert [row["model"] for row in rows] == ["V100", "P100"] * 2 + ["P100"] + ["V100"] * 4
    assert [(float(row["gpu_share"]), float(row["wait_s"])) for row in rows[5:]] == [(0.25, 0)] * 4
    mean_jct_s = sum(float(row["jct_s"]) for row in rows) / len(rows)
    assert mean_jct_s == pytest.approx(real["mean_jct_s"], rel=0.05)
    # By its name a V100 is the faster, but this command has been seen to be slower on it.
    on_a_v100 = replayed_jobs(blank, "1x1:V100")[2]  # The two jobs that need a P100 are left out.
    assert run_s(on_a_v100) > 1.5 * run_s(rows[4])
    said = blank.gpubus("simulate", "--trace", "live", "--cluster", "live,1x4:H100").stderr
    assert "guessed from their names" in said and "H100 = " in said
