"""The synthetic job: a fixed amount of real torch work, inside a time budget."""

import argparse
import os
import sys
import time

import torch

from gpubus.model.timing import duration_s
from gpubus.train.device import granted_device

WORK_SHARE = 0.1  # Of the budget, on an idle device.
TRIAL_STEPS = 5
MATRIX_SIDE = {"cpu": 192, "cuda": 2048}


def _uptime_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def compute(work_s: float, device: torch.device) -> int:
    """Does as many steps as an idle device would in `work_s`, and returns how many."""
    side = MATRIX_SIDE[device.type]
    matrix = torch.randn(side, side, device=device)

    def timed_step() -> float:
        began_s = time.perf_counter()
        torch.tanh(matrix @ matrix).sum().item()  # item() waits for the GPU.
        return time.perf_counter() - began_s

    # A step is shorter than a time slice, so the quickest shows the idle speed even under load.
    idle_step_s = min(timed_step() for _ in range(TRIAL_STEPS))
    steps = max(round(work_s / idle_step_s), TRIAL_STEPS)
    for _ in range(steps - TRIAL_STEPS):
        timed_step()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, required=True, help="in seconds")
    parser.add_argument("--since", type=float, default=_uptime_s(), help="its start, as uptime")
    arguments = parser.parse_args()
    device = granted_device()
    steps = compute(arguments.budget * WORK_SHARE, device)
    compute_s = _uptime_s() - arguments.since  # Starting up counts against the budget.
    print(f"{steps} steps on {device} in {compute_s:.3f} s of a budget of {arguments.budget:.3f} s")
    time.sleep(duration_s(compute_s, arguments.budget) - compute_s)


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # Unloading torch would add its own time to every job's.
