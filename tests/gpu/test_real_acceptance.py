"""On real cards: the deep doctor, and a preempted training with DataLoader workers."""

import json
import sys

import pytest

from gpubus.model.gpu_speeds import speed_by_name
from support.trainings import SAVES_ON_SIGTERM

pytestmark = pytest.mark.gpu


def test_the_deep_doctor_passes_on_every_card(blank):
    found = json.loads(blank.ok("doctor", "--deep", "--json", "--python", sys.executable).stdout)
    (host,) = blank.json("hosts")
    assert not any(gpu["emulated"] for gpu in host["gpus"])
    of_cards = [each for each in found if each["gpu"] is not None]
    assert [each["verdict"] for each in of_cards] == ["ok"] * 4 * len(host["gpus"]), of_cards
    print(*(each["detail"] for each in found), sep="\n")


def test_nvml_the_name_and_the_deep_doctor_agree_on_each_models_speed(blank):
    blank.up()
    rated = blank.json("speeds")["models"]
    assert all(each["source"] in ("nvml", "name") for each in rated), rated

    blank.ok("doctor", "--deep", "--python", sys.executable)

    measured = {each["model"]: each for each in blank.json("speeds")["models"]}
    for each in rated:
        model, speed = each["model"], each["starting_speed"]
        print(model, speed, each["source"], measured[model]["starting_speed"], "measured")
        assert measured[model]["source"] == "measured"
        assert 0.5 < measured[model]["starting_speed"] / speed < 2
        assert 0.8 < (speed_by_name(model) or speed) / speed < 1.25


@pytest.mark.parametrize("start", [[], ["--warm"]], ids=["cold", "warm"])
def test_a_preempted_training_with_dataloader_workers_saves_and_resumes(blank, start):
    (blank.work / "train.py").write_text(SAVES_ON_SIGTERM)
    blank.up()
    every_card = blank.json("hosts")[0]["slots"]
    job = blank.submit("--preemptible", *start, "--", sys.executable, "train.py")
    blank.until_file("ready0")
    blank.ok("run", "--priority", 10, "--gpus", every_card, "--", "test", "-e", "checkpoint0.pt")
    blank.ok("wait", job)
    assert blank.ok("logs", job).stdout == b"resumed on cuda\n"
