"""Saving and resuming, and the faults that must not spoil a checkpoint."""

import hashlib
import json
import signal
from pathlib import Path

import numpy
import pytest
import torch

from gpubus.model.errors import GpubusError, InputError
from gpubus.train import Cadence
from support import toys

pytestmark = pytest.mark.system


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sidecars(folder="saved"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*/sidecar.json"))]


def contents(folder="saved"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("policy", "next_policy", "size"),
    [
        ("cadence", "cadence", 3),
        ("async", "cadence", 2),
        ("sync", "async", 4),
        ("cadence", "sync", 1),
    ],
)
def test_across_a_crash_and_a_resume_each_sample_counts_once(gang, policy, next_policy, size):
    def crashing(rank):
        def each_step(run, number):
            if run.epoch >= 0.5:
                toys.signalled("SIGKILL")(run)

        toys.count_samples(rank, each_step, policy=policy, save_path="saved", checkpoint_every=0.2)

    def resuming(rank):  # Only the last rank's machine has the checkpoint.
        there = "saved" if rank == size - 1 else "another-machine/saved"
        return toys.count_samples(3 + rank, policy=next_policy, resume_from=there)

    assert all(each.code for each in gang(crashing, 3).ends())
    assert sidecars()[-1]["epoch"] == 0 and sidecars()[-1]["covered"]
    counted = gang(resuming, size).values()[0]
    assert toys.each_counts_once(counted) and counted[0, :3].any() and counted[0, 3:].any()


@pytest.mark.parametrize("is_elastic", [False, True])
def test_a_gang_that_is_told_to_stop_saves_all_that_it_has_done(gang, is_elastic):
    def script(rank):
        each_step = toys.at_step(4, toys.signalled("SIGTERM"))
        toys.count_samples(rank, each_step, save_path="saved")

    ends = gang(script, 2, is_elastic=is_elastic).ends()
    assert [each.code for each in ends] == [128 + signal.SIGTERM] * 2
    assert sidecars()[-1]["step"] == 10


def test_a_resumed_run_ends_as_one_that_was_never_stopped():
    def train(stop_at=None, **settings):
        model = toys.network()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
        with Cadence(
            model, optimizer, toys.blobs(), batch_size=8, epochs=2, scheduler=scheduler, **settings
        ) as run:
            for number, (x, y) in enumerate(run):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                if number == stop_at:
                    break
        return toys.weights(model)

    train(76, seed=5, save_path="saved")
    with pytest.warns(UserWarning, match="seed has no effect: the checkpoint's is 5"):
        resumed = train(seed=6, resume_from="saved")
    assert torch.equal(resumed, train(seed=5)) and not torch.equal(resumed, train(seed=6))


def test_the_last_two_are_kept_and_so_is_the_milestone():
    toys.train(epochs=3, save_path="saved", checkpoint_every=0.5, checkpoint_at_epoch=0.25)
    assert [each["step"] for each in sidecars()] == [15, 150, 180]
    assert len(contents()) == 6


def test_the_controller_and_the_guards_history_come_back(gang):
    gang(lambda _: toys.train(save_path="saved", relax_up=True, no_guard=True) and None, 2).values()
    (*_, before) = sidecars()
    toys.train(resume_from="saved", save_path="again")
    (after,) = sidecars("again")
    assert before["controller"]["anchor"] > 10 and before["guard_history"]
    assert {**after, "weights_sha256": ""} == {**before, "weights_sha256": ""}


def test_state_is_saved_and_restored():
    saved, restored = (torch.amp.GradScaler("cpu", init_scale=scale) for scale in (8.0, 1.0))
    toys.train(save_path="saved", state={"scaler": saved})
    toys.train(resume_from="saved", state={"scaler": restored})
    assert restored.get_scale() == 8


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("sidecar.json", Path.unlink, "has no sidecar"),
        ("sidecar.json", lambda path: path.write_text("{"), "is damaged"),
        ("sidecar.json", edit(covered=[[5, 480]]), "is damaged: covered"),
        ("sidecar.json", edit(seed=None), "is damaged: seed"),
        ("sidecar.json", edit(samples=9), "the dataset's size is 480 here, and 9 in it"),
        ("sidecar.json", edit(format=2), "A newer gpubus wrote it"),
        ("weights.pt", Path.unlink, "cannot read .*weights.pt"),
        ("weights.pt", lambda path: path.write_bytes(b"other"), "not the file that its sidecar"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_anything_is_set_up(name, damage, said):
    toys.train(save_path="saved")
    damage(max(Path("saved").iterdir()) / name)
    before, model = contents(), toys.network(1)
    with pytest.raises(GpubusError, match=said):
        Cadence(
            model,
            torch.optim.SGD(model.parameters()),
            toys.blobs(),
            batch_size=8,
            epochs=3,
            resume_from="saved",
            save_path="saved",
        )
    assert contents() == before and torch.equal(toys.weights(model), toys.weights(toys.network(1)))


def test_a_checkpoint_of_another_model_or_none_at_all_is_refused(gang):
    toys.train(save_path="saved")
    with pytest.raises(InputError, match=r"0.weight is \[9, 8\] float32 here, and \[16, 8\]"):
        toys.train(toys.network(width=9), resume_from="saved")
    for each in gang(lambda _: toys.train(resume_from="nowhere"), 2).ends():
        assert "no checkpoint is there on any rank's machine" in each.error


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_loading_runs_no_pickled_code():
    toys.train(save_path="saved")
    weights = max(Path("saved").iterdir()) / "weights.pt"
    torch.save({"model": Trap()}, weights)
    edit(weights_sha256=hashlib.sha256(weights.read_bytes()).hexdigest())(
        weights.with_name("sidecar.json")
    )
    with pytest.raises(InputError, match="more than tensors and plain values"):
        toys.train(resume_from="saved")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("policy", ["cadence", "async", "sync"])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_nan_loss_on_one_rank_stops_all_and_spoils_no_checkpoint(gang, policy, is_recorded):
    def script(rank):
        model = toys.network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        settings = {"policy": policy, "save_path": "saved", "checkpoint_every": 1 / 60}
        with Cadence(model, optimizer, toys.blobs(), batch_size=8, epochs=9, **settings) as run:
            for x, y in run:
                loss = torch.nn.functional.cross_entropy(model(x), y)
                loss = loss * (torch.nan if rank == 1 and run.epoch > 0.3 else 1)
                run.record(**{"loss": loss} if is_recorded else {})
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    for each in gang(script, 2).ends():
        said = "its loss is nan" if is_recorded else "its weights are no longer finite"
        assert each.error.startswith(f"rank 1: {said}")
    model, _ = toys.train(resume_from="saved", epochs=10)
    assert toys.accuracy(model) > 0.9


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"model": 9}, "0.weight is [9, 8] float32 on rank 1, and [16, 8] float32 on rank 0"),
        ({"epochs": 3}, "epochs is 3 on rank 1, and 2 on rank 0"),
    ],
)
def test_ranks_that_differ_all_stop_before_a_step(gang, other, said):
    def script(rank):
        settings = dict(other) if rank else {}
        toys.train(toys.network(width=settings.pop("model", 16)), save_path="saved", **settings)

    toys.train(save_path="saved")
    before = contents()
    assert all(said in each.error for each in gang(script, 2).ends())
    assert contents() == before


def test_a_buffer_that_turns_nan_reaches_no_checkpoint():
    model = toys.network(norm=True)
    spoil = toys.at_step(70, lambda run: model[1].running_var.fill_(torch.nan))
    with pytest.raises(GpubusError, match="no longer finite"):
        toys.train(model, spoil, save_path="saved")
    assert [each["step"] for each in sidecars()] == [60]


def test_a_rate_that_numpy_worked_out_is_resumed_with_a_warning_that_the_scripts_is_not():
    model = toys.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with Cadence(model, optimizer, toys.blobs(), batch_size=80, epochs=1, save_path="s") as run:
        for _ in run:
            optimizer.param_groups[0]["lr"] = numpy.float64(0.25)
    with pytest.warns(UserWarning, match="lr has no effect: the checkpoint's is 0.25") as heard:
        _, run = toys.train(resume_from="s")
    assert (run.timeline[-2]["lr"], heard[0].filename) == (0.25, toys.__file__)
