"""Callbacks, the record log and the dashboard."""

import json
import time
from pathlib import Path

import pytest
import torch

from gpubus.train.cadence.events import POINTS, Recorder
from support import toys


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("policy", ["cadence", "sync"])
@pytest.mark.system
def test_scalars_are_reduced_over_steps_and_ranks(gang, policy):
    def script(rank):
        reports, hows = [], ("mean", "sum", "min", "max", "last")
        record = lambda run, _: run.record(**dict.fromkeys(hows, 1 + 2 * rank))  # noqa: E731
        settings = {"reductions": {how: how for how in hows}, "partition_ratios": [1, 1]}
        toys.train(
            None,
            record,
            metrics_fn=reports.append,
            reports_per_epoch=3,
            callback_rank=1,
            policy=policy,
            **settings,
        )
        return reports

    none, reports = gang(script, 2).values()
    assert not none and [each["epoch"] * 3 for each in reports] == pytest.approx(range(1, 7))
    for each in reports:
        assert [each[how] for how in ("mean", "sum", "min", "max", "last")] == [2, 40, 1, 3, 3]
    assert reports[-1]["loss"] < reports[0]["loss"] and reports[-1]["step"] == 120


def test_the_fastest_rank_evaluates_the_common_model_and_the_leader_logs_it(gang):
    def script(rank):
        seen = []

        def evaluate(model):
            seen.append((model.training, torch.is_grad_enabled(), toys.weights(model)))
            return {"accuracy": toys.accuracy(model)}

        pause = lambda *_: time.sleep(0.05 * (rank == 0))  # noqa: E731
        settings = {"eval_fn": evaluate, "eval_every": 0.75, "easgd_alpha": 0.5}
        model, _ = toys.train(None, pause, record_log="log", **settings)
        return seen, model.training, toys.weights(model)

    (none, _, _), (seen, is_training, final) = gang(script, 2).values()
    assert not none and is_training and [each[:2] for each in seen] == [(False, False)] * 3
    assert torch.equal(seen[-1][2], final)
    logged = toys.events(map(json.loads, Path("log").read_text().splitlines()), "eval")
    assert [each["values"]["epoch"] for each in logged] == [0.75, 1.5, 2]


def test_the_timeline_brackets_each_averaging():
    timeline = toys.train()[1].timeline
    rounds = [(each["event"], each["averaging"]) for each in timeline if "averaging" in each]
    assert rounds == [(kind, n) for n in range(1, 13) for kind in ("sync_start", "sync_end")]
    assert sorted(timeline, key=lambda each: each["t"]) == timeline


def test_the_record_log_keeps_its_newest_lines_within_its_cap():
    toys.train(record_log="logs/run.jsonl", max_log_size="8K", anchor=1, max_anchor=1)
    assert 4096 < sum(path.stat().st_size for path in Path("logs").iterdir()) <= 8192
    last = json.loads(Path("logs/run.jsonl").read_text().splitlines()[-1])
    assert (last["format"], last["event"], last["state"]) == (1, "end", "finished")


@pytest.mark.parametrize("theme", ["auto", "light", "dark"])
def test_the_dashboard_is_self_contained_and_a_users_names_stay_text(theme):
    record = lambda run, number: run.record(**{"<script>x": -number})  # noqa: E731
    toys.train(None, record, dashboard="page.html", dashboard_theme=theme, eval_fn=toys.accuracy)
    page = Path("page.html").read_text()
    assert f'<html lang="en" class="{theme}">' in page and "default-src 'none'" in page
    assert "<script" not in page and "&lt;script&gt;x, by epoch" in page and "nan" not in page
    assert all(title in page for title in ("loss, by", "Evaluation: eval", "The last windows"))


def test_a_long_run_keeps_evenly_spaced_points_and_its_latest():
    recorder = Recorder(toys.checked_settings())
    for number in range(5003):
        recorder.note("tick", number=number)
    kept = [each["number"] for each in json.loads(recorder.dump())[2]["tick"]]
    assert kept == [*range(0, 5003, 16), 5002] and len(kept) <= POINTS + 1
