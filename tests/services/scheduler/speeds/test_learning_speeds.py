"""What the scheduler learns of each command's speed, and what it refuses to learn."""

from math import isfinite
from random import Random

import pytest

from gpubus.messages import asking, frames
from gpubus.messages.files import Prune
from gpubus.messages.records import pack, unpack
from gpubus.messages.speeds import ListSpeeds, ModelsMeasured, SpeedPage
from gpubus.services.scheduler.speeds import run_log
from support.bench import FAILURE, from_user
from support.speeds_bench import SpeedsBench, gpus_of_models


@pytest.fixture
def lab(tmp_path):
    bench = SpeedsBench(tmp_path / "journal.db")
    bench.host("a", "Alpha")
    bench.host("b", "Beta")
    return bench


def run_on_both(lab, command, alpha_s, beta_s):
    for model, run_s in (("Alpha", alpha_s), ("Beta", beta_s)):
        lab.run(command, {model: run_s}, gpu_model=model)


def general_speeds(lab):
    return {each.model: each for each in lab.listing().models}


def test_run_times_give_a_commands_speeds_and_more_runs_make_them_surer(lab):
    run_on_both(lab, "train", alpha_s=300, beta_s=100)
    at_first = lab.speeds_of("train")["Alpha"]
    for _ in range(4):
        run_on_both(lab, "train", alpha_s=300, beta_s=100)

    speeds = lab.speeds_of("train")
    assert list(speeds) == ["Beta", "Alpha"]
    assert speeds["Alpha"].speed == pytest.approx(1 / 3, rel=0.02)
    assert (speeds["Alpha"].basis, speeds["Alpha"].runs) == ("run_time", 5)
    assert 1 < speeds["Alpha"].uncertainty < at_first.uncertainty


def test_steps_a_second_count_while_the_jobs_still_run(lab):
    lab.report(lab.start(gpu_model="Alpha"), steps_per_s=8.0)
    lab.report(lab.start(gpu_model="Beta"), steps_per_s=2.0)

    on_beta = lab.speeds_of("train")["Beta"]
    assert on_beta.speed == pytest.approx(0.25, rel=0.02)
    assert (on_beta.basis, on_beta.steps_per_s) == ("progress", pytest.approx(2.0))


def test_what_was_learnt_outlasts_a_restart(lab):
    run_on_both(lab, "train", alpha_s=300, beta_s=100)
    lab.step(from_user(ModelsMeasured(speeds=(("Alpha", 2.0),)), role="admin"))
    before = lab.listing()

    lab.restart()

    assert lab.listing() == before
    assert general_speeds(lab)["Alpha"].source == "measured"


def test_commands_that_differ_only_in_numbers_learn_together(lab):
    for seed in range(3):
        lab.run(f"train --seed {seed}", {"Alpha": 300}, gpu_model="Alpha")
        lab.run(f"train --seed {seed + 10}", {"Beta": 100}, gpu_model="Beta")

    (family,) = lab.listing().commands
    assert family.is_family
    assert family.speeds[1].speed == pytest.approx(1 / 3, rel=0.1)
    assert lab.run("train --seed 99", {"Alpha": 300, "Beta": 100}) == "Beta"


def test_unequal_amounts_of_work_are_not_taken_for_unequal_speeds(lab):
    for epochs in (1, 100, 3, 30):
        lab.run(f"train --epochs {epochs}", {"Alpha": epochs}, gpu_model="Alpha")
    lab.run("train --epochs 2", {"Beta": 2}, gpu_model="Beta")

    (family,) = lab.listing().commands
    assert family.speeds[1].speed > 0.5, "the mean run times alone would say a fifth"


def test_a_new_command_gains_from_what_others_have_shown(tmp_path):
    lab = SpeedsBench(tmp_path / "journal.db")
    lab.host("a", "V100")
    lab.host("b", "K80")
    for command in ("one", "two", "three", "four", "five", "six"):
        lab.run(command, {"V100": 400}, gpu_model="V100")
        lab.run(command, {"K80": 100}, gpu_model="K80")

    assert lab.model_of(lab.start("new")) == "K80"
    assert general_speeds(lab)["K80"].commands == 6


def test_the_speeds_follow_a_change_to_the_code(lab):
    for _ in range(10):
        run_on_both(lab, "train", alpha_s=300, beta_s=100)
    for _ in range(run_log.RUNS_ON_A_MODEL):
        run_on_both(lab, "train", alpha_s=100, beta_s=200)

    assert lab.speeds_of("train")["Beta"].speed == pytest.approx(0.5, rel=0.02)


def test_a_failure_an_instant_run_and_a_mixed_gang_teach_nothing(lab):
    lab.done(lab.start("fails"), FAILURE._replace(run_s=5.0))
    lab.end_after(lab.start("instant"), 0.01)
    gang = lab.start("gang", nodes=2, gang="nodes")
    lab.report(gang, steps_per_s=3.0)

    assert len(lab.show(gang).gpu_models) == 2
    assert lab.listing().commands == ()


def test_each_users_command_is_their_own(lab):
    lab.run("train", {"Alpha": 300}, gpu_model="Alpha", user="ann")
    lab.run("train", {"Beta": 1}, gpu_model="Beta", user="bob")

    assert {speed.speed for each in lab.listing().commands for speed in each.speeds} == {1.0}


def test_the_most_trusted_source_gives_a_models_starting_speed(tmp_path):
    lab = SpeedsBench(tmp_path / "journal.db", gpu_speeds=(("a100", 9.0), ("A100-pcie", 7.0)))
    gpus = gpus_of_models("NVIDIA A100-PCIE", "Tesla P100", "Tesla K80", "Tesla V100", "Newest")
    lab.beacon("a", (*(gpu._replace(rated_speed=0.5) for gpu in gpus[:3]), *gpus[3:]))
    measured = ModelsMeasured(speeds=(("NVIDIA A100-PCIE", 3.0), ("Tesla P100", 0.7)))
    assert lab.answer(from_user(measured, role="admin")) == frames.Ack()

    models = lab.listing().models
    assert [(each.model, each.source) for each in models] == [
        ("NVIDIA A100-PCIE", "set"),
        ("Newest", "unknown"),
        ("Tesla V100", "name"),
        ("Tesla P100", "measured"),
        ("Tesla K80", "nvml"),
    ]
    assert models[0].speed == pytest.approx(7.0)


def test_a_large_sweep_does_not_push_out_what_was_learnt(lab, monkeypatch):
    monkeypatch.setattr(run_log, "MOST_ENTRIES", 10)
    run_on_both(lab, "train", alpha_s=300, beta_s=100)
    for letter in "abcdefghijklmnopqrst":
        lab.run(f"other {letter}", {"Alpha": 5}, gpu_model="Alpha")

    assert len(list(lab.journal.recover().command_runs)) == 11
    assert lab.speeds_of("train")["Alpha"].basis == "run_time"


def test_a_long_listing_comes_in_pages(lab, monkeypatch):
    monkeypatch.setattr("gpubus.services.scheduler.queries.speed_pages.PAGE_COMMANDS", 2)
    for letter in "abc":
        lab.run(letter, {"Alpha": 5}, gpu_model="Alpha")

    first = lab.listing()
    second = lab.answer(from_user(ListSpeeds(after=first.next_after)))
    assert sorted(each.command for each in first.commands + second.commands) == ["a", "b", "c"]
    assert second.next_after is None


def test_absurd_reports_leave_every_speed_a_usable_number(lab):
    dice = Random(1)
    absurd = (0.0, -1.0, 5e-324, 1e-300, 1.0, 1e300, 1.7e308)
    for _ in range(40):
        job_id = lab.start(dice.choice("xy"), gpu_model=dice.choice(["Alpha", "Beta", ""]))
        lab.report(job_id, steps_per_s=dice.choice(absurd), left_s=dice.choice(absurd))
        lab.end_after(job_id, dice.choice([0.0, 1.0, 1e8]))
        page = unpack(SpeedPage, pack(lab.listing()))
        assert all(0 < speed.speed <= 1 for each in page.commands for speed in each.speeds)
        assert all(isfinite(model.speed) and model.speed > 0 for model in page.models)


def test_one_users_absurd_command_does_not_reorder_the_models_for_others(tmp_path):
    lab = SpeedsBench(tmp_path / "journal.db")
    lab.host("a", "H100")
    lab.host("b", "K80")
    lab.report(first := lab.start("odd", gpu_model="H100"), steps_per_s=1e-9)
    lab.report(second := lab.start("odd", gpu_model="K80"), steps_per_s=1e9)
    lab.end_after(first, 1.0)
    lab.end_after(second, 1.0)

    assert lab.model_of(lab.start("train", user="bob")) == "H100"


def test_a_model_that_has_left_is_no_longer_the_measure_of_the_others(lab):
    lab.host("borrowed", "Gamma")
    lab.run("train", {"Gamma": 10}, gpu_model="Gamma")
    run_on_both(lab, "train", alpha_s=300, beta_s=100)
    assert lab.speeds_of("train")["Beta"].speed < 0.2

    lab.core.state.hosts["borrowed"].on_silence(lab.now_s)
    lab.answer(from_user(asking.ForgetHost(name="borrowed"), "root", "admin"))
    speeds = lab.speeds_of("train")
    assert (list(speeds), speeds["Beta"].speed) == (["Beta", "Alpha"], 1)

    lab.host("borrowed", "Gamma")
    assert lab.speeds_of("train")["Beta"].speed < 0.2


def test_a_cluster_whose_odd_gpu_was_replaced_has_one_model_again(lab):
    lab.host("b", "Alpha")

    assert list(general_speeds(lab)) == ["Alpha"]
    assert lab.show(lab.start()).why_these_gpus is None


@pytest.mark.parametrize("speed", [5e-324, 1.79e308])
def test_an_absurd_starting_speed_is_ignored(lab, speed):
    (gpu,) = gpus_of_models("Rated", size_gib=16)
    lab.host("tiny", "Tiny", size_gib=1)
    lab.host("huge", "Huge", size_gib=800)
    lab.beacon("rated", (gpu._replace(rated_speed=speed),))
    lab.answer(from_user(ModelsMeasured(speeds=(("Alpha", speed),)), "root", "admin"))

    page = unpack(SpeedPage, pack(lab.listing()))
    assert {each.source for each in page.models} == {"unknown"}


def test_a_new_command_keeps_the_speeds_of_its_familys_first_once_it_has_run(lab):
    run_on_both(lab, "train --steps 80", alpha_s=300, beta_s=100)
    lab.run("train --steps 500", {"Beta": 600}, gpu_model="Beta")

    job = lab.show(lab.start("train --steps 500"))
    assert job.gpu_models == ("Beta",)
    assert job.why_these_gpus.endswith("going by the runs of similar commands")


def test_a_prune_keeps_a_commands_speeds_and_erases_its_arguments(lab):
    for model, run_s in (("Alpha", 300), ("Beta", 100)):
        lab.run("train --token secret", {model: run_s}, gpu_model=model, name="train")
    lab.answer(from_user(Prune(user="ann", history=True)))
    lab.restart()

    assert list(lab.speeds_of("train")) == ["Beta", "Alpha"]
    records = lab.journal.connection.execute("SELECT record FROM speeds")
    assert not any(b"secret" in record for (record,) in records)
