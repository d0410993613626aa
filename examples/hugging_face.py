"""A Hugging Face Trainer run that goes on after its time limit, a preemption or the loss of a host.

gpubus submit --time 4h --retries 5 --failover --checkpoint out -- python hugging_face.py

It teaches a tiny GPT-2 to count, and downloads nothing. For your own script, take `StopOnSigterm`
and `last_whole_checkpoint`.
"""

import argparse
import json
import logging
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

OUT = Path("out")
TOKENS = 32
LENGTH = 16


class StopOnSigterm(TrainerCallback):
    """Has a Trainer in one process finish its step, save and stop, when the job gets SIGTERM."""

    def __init__(self) -> None:
        self.has_signal = False
        signal.signal(signal.SIGTERM, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.has_signal = True

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self.has_signal:
            control.should_save = True
            control.should_training_stop = True


def last_whole_checkpoint(folder: Path) -> str | None:
    """Return the newest checkpoint, after deleting any that a kill cut short.

    Trainer would fail on such a folder in every attempt. It writes `trainer_state.json` last.
    """
    while checkpoint := get_last_checkpoint(folder):  # type: ignore[no-untyped-call]
        try:
            json.loads(Path(checkpoint, "trainer_state.json").read_text())
            return str(checkpoint)
        except (FileNotFoundError, ValueError):
            shutil.rmtree(checkpoint)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach a tiny GPT-2 to count.")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--save-steps", type=int, default=100)
    arguments = parser.parse_args()
    OUT.mkdir(exist_ok=True)
    logging.basicConfig(filename=OUT / "train.log", level=logging.INFO)

    set_seed(0)
    config = GPT2Config(
        vocab_size=TOKENS,
        bos_token_id=0,
        eos_token_id=0,
        n_positions=LENGTH,
        n_embd=16,
        n_layer=1,
        n_head=2,
    )
    counts = [torch.arange(start, start + LENGTH) % TOKENS for start in range(256)]
    stopper = StopOnSigterm()
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        train_dataset=[{"input_ids": count, "labels": count} for count in counts],
        callbacks=[stopper],
        args=TrainingArguments(
            output_dir=str(OUT),
            max_steps=arguments.steps,
            learning_rate=0.01,
            save_steps=arguments.save_steps,
            save_total_limit=2,
            logging_steps=100,
            report_to="none",
        ),
    )
    checkpoint = last_whole_checkpoint(OUT)
    logging.info("starting from %s", checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint)
    if trainer.state.global_step < arguments.steps:
        sys.exit(f"stopped at step {trainer.state.global_step}")
    trainer.save_model("model")
    print(f"finished at step {trainer.state.global_step}")


if __name__ == "__main__":
    main()
