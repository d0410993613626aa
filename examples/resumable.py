"""A training that can be preempted: it saves itself on SIGTERM, and goes on when run again.

gpubus submit --preemptible -- python examples/resumable.py --steps 200000

It is plain PyTorch: no gpubus import. A preempted job comes back in the same working directory.
It reports its steps, from which gpubus learns whether a move to a faster GPU would pay.
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

SAVE_EVERY_S = 60.0  # A power cut sends no SIGTERM.
REPORT_EVERY_STEPS = 20


def save(state: dict[str, Any], path: Path) -> None:
    """Replace the checkpoint in one step, so that a kill while saving leaves the last one whole."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def report(**numbers: float) -> None:
    with Path(os.environ.get("GPUBUS_METRICS", os.devnull)).open("a") as file:
        print(json.dumps(numbers), file=file)


def main() -> None:
    # Named for the job, since jobs that run in place may share a folder.
    checkpoint = Path(f"checkpoint-{os.environ.get('GPUBUS_JOB_ID', 'local')}.pt")
    parser = argparse.ArgumentParser(description="Fit a small network, with checkpoints.")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--checkpoint", type=Path, default=checkpoint)
    arguments = parser.parse_args()

    # The handler only takes note: in the middle of a step there is nothing whole to save.
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))

    device = "cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") else "cpu"
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    batches = torch.Generator().manual_seed(0)
    step = 0
    if arguments.checkpoint.exists():
        state = torch.load(arguments.checkpoint, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        batches.set_state(state["batches"])
        step = state["step"]
    print(f"{'resumed' if step else 'started'} at step {step} on {device}")

    def loss_on(x: torch.Tensor) -> torch.Tensor:
        x = x.to(device)
        return nn.functional.mse_loss(model(x), torch.sin(x[:, :1] * x[:, 1:]))

    saved_s = time.monotonic()
    while step < arguments.steps:
        optimizer.zero_grad()
        loss_on(torch.randn(128, 2, generator=batches)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        step += 1
        if step % REPORT_EVERY_STEPS == 0 or step == arguments.steps:
            report(step=step, total=arguments.steps)
        must_stop = bool(signals)
        if must_stop or step == arguments.steps or time.monotonic() - saved_s > SAVE_EVERY_S:
            parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({**parts, "batches": batches.get_state(), "step": step}, arguments.checkpoint)
            saved_s = time.monotonic()
            print(f"saved at step {step}")
        if must_stop:
            return
    print(f"finished at step {step} loss {loss_on(torch.randn(4096, 2, generator=batches)):.6f}")


if __name__ == "__main__":
    main()
