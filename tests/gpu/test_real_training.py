"""Cadence's CUDA and NCCL paths, as far as one card goes. These fail without one."""

import pytest
import torch

from gpubus.train import Cadence, codec
from gpubus.train.cadence.group import Group
from support import toys
from support.ranks import Gang

pytestmark = pytest.mark.gpu


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield (gang := Gang(tmp_path, 2))
    gang.destroy()


@pytest.mark.parametrize("compress", [None, "float16", "int8"])
@pytest.mark.parametrize("policy", ["cadence", "async", "sync"])
def test_two_ranks_on_one_card_train_in_mixed_precision(pair, policy, compress):
    def script(rank):
        model, scaler = toys.network(rank, norm=True), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        settings = {"policy": policy, "compress": compress, "device": "cuda:0", "pin_memory": True}
        with Cadence(model, optimizer, toys.blobs(), batch_size=8, epochs=3, **settings) as run:
            for x, y in run:
                optimizer.zero_grad()
                with torch.autocast("cuda"):
                    loss = torch.nn.functional.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                run.record(loss=loss)
        return x.is_cuda, toys.accuracy(model.eval()), toys.weights(model)

    (is_cuda, accuracy, ours), (*_, theirs) = pair.start(script, 0, 1).values()
    assert is_cuda and accuracy > 0.9 and torch.equal(ours, theirs)


def test_nccl_is_refused_for_two_ranks_on_one_card(pair):
    ends = pair.start(lambda _: toys.train(backend="nccl", device="cuda:0"), 0, 1).ends()
    assert all("a GPU of its own for each rank" in each.error for each in ends)


def test_nccl_carries_buckets_and_int8_for_a_group_of_one():
    group, values = Group(0, [0]), torch.randn(5_000_000, device="cuda")
    group.use_nccl("127.0.0.1")
    assert torch.equal(group.add_up(values.clone()), values)
    (data,) = group.gather_tensors(codec.to_int8(values))
    assert (codec.from_int8(data, len(values)) - values).abs().max() < 0.05
    group.close()


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(tmp_path):
    for epochs, device in enumerate(("cuda", "cpu", "cuda"), 1):
        files = {"save_path": tmp_path, "resume_from": tmp_path if epochs > 1 else None}
        model, run = toys.train(epochs=epochs, device=device, **files)
        assert (run.device.type, run.epoch, toys.accuracy(model) > 0.9) == (device, epochs, True)


def test_with_two_cards_the_average_goes_through_nccl(pair):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a card for each rank")

    def script(rank):
        return toys.weights(toys.train(backend="nccl", policy="async")[0])

    assert torch.equal(*pair.start(script, 0, 1).values())
