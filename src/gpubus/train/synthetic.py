"""The synthetic job: a fixed amount of real torch work, inside a time budget."""

import argparse
import json
import os
import sys
import time
from math import inf
from typing import NoReturn

import torch

from gpubus.model.synthetic_speeds import steps_per_s
from gpubus.model.timing import WORK_SHARE, duration_s
from gpubus.train.device import granted_device

TRIAL_STEPS = 5
HAND_OVER_S = 0.05  # With less time left than this, starting the sleeper would overrun the budget.
# A program that sleeps until the uptime in its argument, and then exits at once.
_SLEEPER = (
    "import posix, sys, time;"
    "time.sleep(max(float(sys.argv[1]) - time.clock_gettime(time.CLOCK_BOOTTIME), 0));"
    "posix._exit(0)"
)
MATRIX_SIDE = {"cpu": 192, "cuda": 2048}


def _uptime_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def compute(work_s: float, device: torch.device) -> int:
    """Take as many steps as an idle device would in `work_s`, and return how many."""
    side = MATRIX_SIDE[device.type]
    matrix = torch.randn(side, side, device=device)

    # A step is shorter than a time slice, so the quickest shows the idle speed even under load.
    steps = 0
    idle_step_s = inf
    while steps < TRIAL_STEPS or steps * idle_step_s < work_s:
        began_s = time.perf_counter()
        torch.tanh(matrix @ matrix).sum().item()  # item() waits for the GPU.
        # Work on a GPU never keeps a service from a core, so its stand-in gives way too.
        time.sleep(1e-6)
        took_s = time.perf_counter() - began_s
        idle_step_s = min(idle_step_s, took_s)
        steps += 1
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, required=True, help="in seconds")
    parser.add_argument("--share", type=float, default=WORK_SHARE, help="of it to compute for")
    parser.add_argument("--since", type=float, default=_uptime_s(), help="its start, as uptime")
    parser.add_argument("--speed", type=float, help="its GPUs' speed, which divides the budget")
    arguments = parser.parse_args()
    budget_s = arguments.budget / (arguments.speed or 1)
    device = granted_device()
    startup_s = _uptime_s() - arguments.since
    steps = compute(budget_s * arguments.share, device)
    compute_s = _uptime_s() - arguments.since
    work = {"training_budget_s": budget_s, "compute_s": compute_s, "startup_s": startup_s}
    if arguments.speed:
        work["steps_per_s"] = steps_per_s(arguments.speed, budget_s, compute_s - startup_s)
    print(json.dumps({"device": device.type, "steps": steps, **work}), flush=True)
    _end_at(arguments.since + duration_s(compute_s, budget_s))


def _end_at(uptime_s: float) -> NoReturn:
    """Exit at `uptime_s`.

    Unloading torch and CUDA takes an uneven time. So this process replaces itself with a small
    sleeper, which does the unloading now, inside the budget.
    """
    if uptime_s - _uptime_s() > HAND_OVER_S:
        os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _SLEEPER, repr(uptime_s)])
    time.sleep(max(uptime_s - _uptime_s(), 0))
    os._exit(0)


if __name__ == "__main__":
    main()
