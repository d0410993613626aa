"""What the ranks compute together."""

import time

import pytest
import torch
from torch import nn

from gpubus.train import Cadence
from gpubus.train.compression import codec
from support import toys

pytestmark = pytest.mark.system

POLICIES = ("cadence", "async", "sync")


def test_sync_matches_distributed_data_parallel_after_50_steps(gang):
    def script(rank):
        def step(model, optimizer, x, y):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        ours, theirs, batches = toys.network(rank), toys.network(rank), []
        optimizer = torch.optim.Adam(ours.parameters(), 0.01)
        with Cadence(
            ours, optimizer, toys.blobs(600), batch_size=8, epochs=2, policy="sync"
        ) as run:
            for x, y in run:
                step(ours, optimizer, x, y)
                batches.append((x, y))
        torch.distributed.init_process_group("gloo")
        ddp = nn.parallel.DistributedDataParallel(theirs)
        optimizer = torch.optim.Adam(ddp.parameters(), 0.01)
        for x, y in batches:
            step(ddp, optimizer, x, y)
        return len(batches), toys.weights(ours), toys.weights(theirs)

    for steps, ours, theirs in gang(script, 3).values():
        assert steps == 50
        assert (
            (ours - theirs).abs().max() < 1e-5 < (ours - toys.weights(toys.network())).abs().max()
        )


@pytest.mark.parametrize(
    "settings",
    [
        *({"policy": policy, "num_workers": 1} for policy in POLICIES),
        {"compress": "float16"},
        {"compress": "int8", "policy": "async"},
        {"easgd_alpha": 0.5, "policy": "async"},
        {"outer_momentum": 0.5, "outer_lr": 0.7},
    ],
    ids=str,
)
def test_all_ranks_end_with_one_model_that_has_learnt(gang, settings):
    def script(rank):
        model, run = toys.train(toys.network(rank, norm=True), **settings)
        return toys.weights(model), toys.accuracy(model.eval()), run.is_leader, run.epoch

    weights, accuracies, leaders, epochs = zip(*gang(script, 3).values(), strict=True)
    assert all(torch.equal(weights[0], each) for each in weights)
    assert (min(accuracies) > 0.9, leaders, epochs) == (True, (True, False, False), (2, 2, 2))


@pytest.mark.parametrize(
    "settings",
    [*({"policy": p} for p in POLICIES), {"progressive": False}, {"num_workers": 2}],
    ids=str,
)
def test_each_sample_counts_once_in_each_epoch(gang, settings):
    counted, *_ = gang(lambda rank: toys.count_samples(rank, **settings), 3).values()
    assert toys.each_counts_once(counted)


@pytest.mark.parametrize("policy", POLICIES)
def test_partition_ratios_fix_each_ranks_share(gang, policy):
    script = lambda rank: toys.count_samples(rank, partition_ratios=[3, 1], policy=policy)  # noqa: E731
    counted, _ = gang(script, 2).values()
    assert counted[0].sum(1)[:2].tolist() == pytest.approx([302, 101], abs=3)


def test_a_faster_rank_takes_more_steps(gang):
    def script(rank):
        return toys.count_samples(rank, lambda *_: time.sleep(0.05 * rank))

    fast, slow = gang(script, 2).values()[0].sum((0, 2))[:2]
    assert fast > 2 * slow > 0


def walk(rank, samples=4, **settings):
    """Rank 0 takes three steps of +1 for each of rank 1's, which is -1. It sees its weight."""
    model = nn.ParameterList([torch.zeros(1)])
    model.register_buffer("level", torch.zeros(1))
    optimizer, seen = torch.optim.SGD(model.parameters(), 1), []
    settings |= {"partition_ratios": [3, 1], "anchor": 1, "max_anchor": 1, "batch_size": 1}
    with Cadence(model, optimizer, range(samples), epochs=1, **settings) as run:
        for _ in run:
            seen.append(model[0].item())
            model[0].grad = torch.tensor([1.0 if rank else -1.0])
            optimizer.step()
            model.level += 4 * rank
    return model[0].item(), model.level.item(), seen


@pytest.mark.parametrize(
    ("samples", "settings", "weight"),
    [
        (4, {"outer_lr": 1}, 2),  # Three quarters of +3, and one of -1.
        (4, {"outer_lr": 1.5}, 3),
        (4, {}, 2 * (2 - 0.75**2 - 0.25**2)),
        (8, {"outer_lr": 1, "outer_momentum": 0.5}, (2 + 1) + (2 + 1.5)),
    ],
)
def test_the_average_is_weighted_by_steps_and_scaled_by_the_outer_step(
    gang, samples, settings, weight
):
    ours, level, _ = gang(lambda rank: walk(rank, samples, **settings), 2).values()[0]
    assert (ours, level) == pytest.approx((weight, samples / 4))  # A buffer takes no outer step.


def test_with_easgd_alpha_a_rank_moves_only_part_of_the_way(gang):
    fast, slow = gang(lambda rank: walk(rank, 8, outer_lr=1, easgd_alpha=0.25), 2).values()
    assert (fast[2][3], slow[2][1]) == (0.75 * 3 + 0.25 * 2, 0.75 * -1 + 0.25 * 2)


@pytest.mark.parametrize(("policy", "steps"), [("cadence", 5), ("async", 8)])
def test_under_async_a_rank_steps_on_by_its_overshoot_while_another_is_late(
    gang, tmp_path, policy, steps
):
    def script(rank):
        before_an_average = []

        def each_step(run, number):
            before_an_average.append(not run.epoch)
            if (rank, number) == (0, steps - 1):
                (tmp_path / "far").touch()
            while rank and not (tmp_path / "far").exists():
                time.sleep(0.01)

        toys.train(None, each_step, policy=policy, anchor=5)
        return sum(before_an_average)

    assert gang(script, 2).values()[0] == steps


@pytest.mark.parametrize("compress", ["float16", "int8"])
def test_what_compression_drops_is_sent_later(gang, compress):
    small = {"float16": 1e-8, "int8": 1e-3}[compress]  # Alone it would round to nothing.

    def script(rank):
        model = nn.ParameterList([torch.zeros(2)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        settings = {"anchor": 1, "max_anchor": 1, "max_batch_diff": 0, "outer_lr": 1}
        with Cadence(
            model, optimizer, range(200), batch_size=1, epochs=1, compress=compress, **settings
        ) as run:
            for _ in run:
                model[0].grad = -torch.tensor([1, small])
                optimizer.step()
        return model[0].tolist()

    large, little = gang(script, 2).values()[0]
    assert (large, little / small) == pytest.approx((100, 100), rel=0.1)


def test_int8_takes_a_quarter_of_the_bytes_and_is_close():
    values = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    values[:1024] = 0
    data = codec.to_int8(values)
    assert len(data) < 1.03 * len(values)
    assert (codec.from_int8(data, 5000) - values).abs().max() <= values.abs().max() / 254 + 1e-6


@pytest.mark.parametrize("policy", POLICIES)
def test_mixed_precision_clipping_and_a_scheduler_sized_for_one_gpu(gang, policy):
    def script(rank):
        model, rates = toys.network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=3 * 60)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)  # It overflows at first.
        settings = {"scheduler": scheduler, "policy": policy, "state": {"scaler": scaler}}
        with Cadence(model, optimizer, toys.blobs(), batch_size=8, epochs=3, **settings) as run:
            for x, y in run:
                rates.append(scheduler.get_last_lr()[0])
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = nn.functional.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                run.record(norm=nn.utils.clip_grad_norm_(model.parameters(), 1))
                scaler.step(optimizer)
                scaler.update()
        return toys.accuracy(model), max(rates), rates[-1], scaler.get_scale()

    accuracies, peaks, lasts, scales = zip(*gang(script, 2).values(), strict=True)
    assert min(accuracies) > 0.9 and max(scales) < 2**22
    assert max(peaks) > 0.19 and min(lasts) < 0.005


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("by_break", [False, True])
def test_one_rank_ends_the_loop_of_all(gang, policy, by_break):
    def script(rank):
        model = toys.network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Cadence(
            model, optimizer, toys.blobs(), batch_size=8, epochs=10**6, policy=policy
        ) as run:
            for number, (x, y) in enumerate(run):
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
                if (rank, number) == (1, 14):
                    if by_break:
                        break
                    run.stop()
        return toys.weights(model), run.epoch

    (one, epoch), (other, _) = gang(script, 2).values()
    assert torch.equal(one, other) and epoch >= 0.25


def test_a_users_guard_hears_each_divergence_and_its_verdict_counts(gang):
    def script(rank):
        heard = []
        guard = lambda divergence: heard.append(divergence) or rank == 0  # noqa: E731
        _, run = toys.train(guard=guard, relax_up=True)
        return heard, toys.events(run.timeline, "sync_end")

    heard, rounds = gang(script, 2).values()[0]
    assert heard == [each["divergence"] for each in rounds] and min(heard) > 0
    assert {(each["stable"], each["anchor"]) for each in rounds} == {(False, 10)}


def test_an_attention_mask_is_left_as_it_is(gang):
    def script(rank):
        model = toys.network()
        model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
        return toys.train(model)[0].mask.tolist()

    assert gang(script, 2).values() == [[[0, -torch.inf], [0, 0]]] * 2
