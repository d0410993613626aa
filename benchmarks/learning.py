"""Federated and split learning on Fashion-MNIST: parity, Oort, and adaptive compression."""

import argparse
import json
import subprocess
import sys
import tempfile
from math import inf
from pathlib import Path
from statistics import fmean, median

from gpubus.reports.folder import read_any_run
from gpubus.reports.learning import Learning, summarize

EXAMPLES = Path(__file__).parents[1] / "examples"
GPUBUS = (sys.executable, "-m", "gpubus")
SCRIPT = f"script = {json.dumps(str(EXAMPLES / 'fashion_parts.py'))}\n"
OORT = """
rounds = {rounds}
selector = "{selector}"
concurrency = 10
batch_size = 64
lr = 0.1
eval_every = 2
checkpoint_every = 1000
[[trainer]]
count = 100
budget = "60s"
budget_sigma = 0.8
"""
SPLIT = """
cut = 3
epochs = 3
batch_size = 64
[compression]
mode = "{mode}"
[[client]]
{link}
"""


def run(folder: Path, command: str, config: Path | str, seed: int, *options: str) -> Path:
    out = Path(tempfile.mkdtemp(dir=folder))
    if isinstance(config, str):
        out.with_suffix(".toml").write_text(SCRIPT + config)
        config = out.with_suffix(".toml")
    line = [*GPUBUS, command, str(config), f"--seed={seed}", f"--out={out}", *options]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return out


def history_of(folder: Path) -> Learning:
    history = read_any_run(folder)
    assert isinstance(history, Learning)
    return history


def parity(folder: Path, seeds: range) -> None:
    for seed in seeds:
        modes = ("--local", "--simulate")
        runs = [run(folder, "federate", EXAMPLES / "federated.toml", seed, each) for each in modes]
        print(f"Seed {seed}:", flush=True)
        subprocess.run([*GPUBUS, "parity", *runs])


def oort(folder: Path, seeds: range) -> None:
    """The plateau is the mean of random's last 50 rounds. A curve is the mean of 3 evaluations."""

    def curve(selector: str, rounds: int, seed: int) -> list[tuple[float, float]]:
        config = OORT.format(rounds=rounds, selector=selector)
        tests = history_of(run(folder, "federate", config, seed, "--simulate")).evaluations.values()
        return [(each["t"], each["accuracy"]) for each in tests]

    def hours_to(target: float, points: list[tuple[float, float]]) -> float:
        means = ((t, fmean(a for _, a in points[n : n + 3])) for n, (t, _) in enumerate(points[2:]))
        return next((t for t, accuracy in means if accuracy >= target), inf) / 3600

    ratios = []
    for seed in seeds:
        at_random, by_oort = curve("random", 200, seed), curve("oort", 200, seed)
        plateau = fmean(accuracy for _, accuracy in at_random[-25:])
        slow_h, fast_h = (hours_to(plateau - 0.03, each) for each in (at_random, by_oort))
        ratios.append(slow_h / fast_h)
        print(
            f"Seed {seed}: plateau {plateau:.1%}; random {slow_h:.2f} h, Oort {fast_h:.2f} h",
            flush=True,
        )
    print(f"Oort is {median(ratios):.2f} times sooner, at the median.")


def compression(folder: Path, seeds: range) -> None:
    slow = 'rate = "20Mbps"'
    for mode, link in (("float32", slow), ("adaptive", slow), ("adaptive", "")):
        for seed in seeds:
            config = SPLIT.format(mode=mode, link=link)
            history = history_of(run(folder, "split", config, seed, "--local"))
            summary, steps = summarize(history), history.steps["client1"]
            (client,) = summary["members"].values()
            print(
                f"{mode}, {link or 'loopback'}, seed {seed}: "
                f"{history.end_s - steps[1]['t']:.1f} s, {summary['accuracy']:.2%}, "
                f"{client['mean_latency_ms']:.1f} ms, {client['encodings']}",
                flush=True,
            )


def main() -> None:
    measures = {each.__name__: each for each in (parity, oort, compression)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[arguments.measure](Path(folder), range(1, arguments.seeds + 1))


if __name__ == "__main__":
    main()
