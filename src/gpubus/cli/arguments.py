"""Options and argument types that several commands share."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from gpubus.api.submit.values import parse_count
from gpubus.messages.jobs import Job
from gpubus.model.emulated_gpus import parse_emulated_gpus
from gpubus.model.errors import InputError
from gpubus.model.units import counted, parse_duration

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Return `parse` as an argparse type, so that its InputError is shown with the flag's name."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None

    return convert


count = checked(parse_count)
duration = checked(parse_duration)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_emulate_gpus(parser: argparse.ArgumentParser) -> None:
    def gpu_shape(text: str) -> str:
        parse_emulated_gpus(text)
        return text

    parser.add_argument(
        "--emulate-gpus",
        type=checked(gpu_shape),
        metavar="N[xMEM][:MODEL]",
        help="offer N GPUs that compute on the CPU, such as 4 or 2x24G:V100,2x12G:K80; "
        "0 goes back to the real ones",
    )


def attempt_of(job: Job, asked: int | None) -> int:
    """Return the attempt that --attempt asks for, which by default is the job's last."""
    if asked is not None and not 1 <= asked <= max(job.attempts, 1):
        had = counted(job.attempts, "attempt")
        raise InputError(f"job {job.id} has had {had}, so there is no attempt {asked}.")
    return asked or job.attempts
