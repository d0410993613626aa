"""Options that several commands share."""

import argparse
import re
from collections.abc import Callable
from typing import TypeVar

from gpubus.messages.jobs import Job
from gpubus.model.errors import InputError
from gpubus.model.units import counted, parse_duration, parse_gpu_shape

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Makes a parser of ours into an argparse type that keeps our message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None

    return convert


duration = checked(parse_duration)


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 15 digits")
    return int(text)


def signed(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,15}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 5 or -5")
    return int(text)


def number(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?|\.[0-9]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, such as 4 or 0.5")
    return float(text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_emulate_gpus(parser: argparse.ArgumentParser) -> None:
    def gpu_shape(text: str) -> str:
        parse_gpu_shape(text)
        return text

    parser.add_argument(
        "--emulate-gpus",
        type=checked(gpu_shape),
        metavar="N[xMEM]",
        help="offer N GPUs that compute on the CPU; 0 goes back to the real ones",
    )


def attempt_of(job: Job, asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= max(job.attempts, 1):
        had = counted(job.attempts, "attempt")
        raise InputError(f"job {job.id} has had {had}, so there is no attempt {asked}.")
    return asked or job.attempts
