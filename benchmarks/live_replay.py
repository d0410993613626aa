"""Runs short jobs on a real cluster of emulated GPUs, and compares them with their replay.

Two commands prefer different models, and a third takes shares of a GPU. The jobs take a second or
two, so that the time it takes to start each one matters.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gpubus
from gpubus.home.paths import Home
from versus.with_gpubus import GPUBUS, cluster, succeeded

GPUS = "2x24G:V100,2x24G:P100"
STEPS = 20
# The job sleeps, since it is the emulated GPU that would do the work.
SCRIPT = f"""
import json, os, sys, time
step_s = json.loads(sys.argv[1])[os.environ["GPUBUS_GPU_MODEL"]] / {STEPS}
for step in range(1, {STEPS} + 1):
    time.sleep(step_s)
    if sys.argv[2] == "progress":
        with open(os.environ["GPUBUS_METRICS"], "a") as file:
            print(json.dumps({{"step": step}}), file=file)
"""


class Command(NamedTuple):
    name: str
    run_s: dict[str, float]  # By model.
    gpu_memory: str | None = None


COMMANDS = (
    Command("vision", {"V100": 1.0, "P100": 2.0}),
    Command("speech", {"V100": 2.0, "P100": 1.0}),
    Command("probe", {"V100": 1.5, "P100": 1.5}, gpu_memory="6G"),
)


def submit_all(seed: int, jobs: int, gap_s: float, signal: str) -> None:
    """Submit jobs at random moments, and wait for them all."""
    chance = random.Random(seed)
    with gpubus.Client() as client:
        submitted = []
        for _ in range(jobs):
            command = chance.choice(COMMANDS)
            argv = [sys.executable, "-S", "work.py", json.dumps(command.run_s), signal]
            submitted.append(client.submit(argv, name=command.name, gpu_memory=command.gpu_memory))
            time.sleep(chance.expovariate(1 / gap_s))
        for job in submitted:
            succeeded(job.wait())


def ask(*arguments: str) -> Any:
    command = [GPUBUS, *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, check=True)
    return json.loads(done.stdout)


def measure(seed: int, jobs: int, gap_s: float, signal: str) -> float:
    """Print one run's figures, and return the replay's error as a part of the real mean JCT."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("work.py").write_text(SCRIPT)
        os.environ["GPUBUS_HOME"] = os.path.join(folder, "home")
        home = Home.locate()
        with cluster(home, "--emulate-gpus", GPUS):
            submit_all(seed, jobs, gap_s, signal)
            real = ask("report")["jobs"]
            replayed = ask("simulate", "--trace", "live")["jobs"]
    error: float = replayed["mean_jct_s"] / real["mean_jct_s"] - 1
    print(
        f"| {seed} | {signal} | {real['mean_wait_s']:.2f} | {real['mean_jct_s']:.2f} "
        f"| {replayed['mean_jct_s']:.2f} | {error:+.1%} |",
        flush=True,
    )
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=90)
    parser.add_argument("--gap", type=float, default=0.35, help="mean seconds between submits")
    arguments = parser.parse_args()
    print("| Seed | Speeds learnt from | Real mean wait | Real mean JCT | Replayed | Error |")
    errors = [
        measure(seed, arguments.jobs, arguments.gap, "progress" if seed % 2 else "run times")
        for seed in range(1, arguments.seeds + 1)
    ]
    print(f"Mean error {fmean(errors):+.1%}; largest {max(map(abs, errors)):.1%}.")


if __name__ == "__main__":
    main()
