"""What the benchmark asks of a scheduler."""

import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from . import usage

SLOTS = 4
Command = Sequence[str]


class Contender(ABC):
    """Making one starts it, with SLOTS slots and its files in the working folder."""

    version = ""

    @abstractmethod
    def run(self, command: Command, copies: int) -> None:
        """Submits the copies at once, a slot for each, and returns once all have succeeded."""

    @abstractmethod
    def stop(self) -> None:
        """The end of its namespace then kills whatever is left."""

    def daemons(self) -> list[int]:
        return usage.others_in_namespace()

    # The rest are the requests that an agent answers.

    def time_jobs(self, command: Command, copies: int = 1) -> float:
        return timed(lambda: self.run(command, copies))

    def time_process(self, command: Command) -> float:
        return timed(lambda: run_quietly(command))

    def time_to_stamp(self, command: Command) -> float:
        """The job writes the Unix time to the file that its last argument names."""
        stamp, began_s = Path("stamp").absolute(), time.time()
        self.run_python([*command, os.fspath(stamp)])
        stamped_s = float(stamp.read_text())
        stamp.unlink()
        return stamped_s - began_s

    def run_python(self, command: Command) -> None:
        self.run(command, 1)

    def cluster_usage(self) -> usage.Usage:
        return usage.of(self.daemons())


def timed(action: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


def run_quietly(command: Command) -> None:
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def poll(is_done: Callable[[], bool], every_s: float) -> None:
    """A long wait is polled less often, or polling would take the cores that the jobs need."""
    began_s = time.perf_counter()
    while not is_done():
        time.sleep(max(every_s, (time.perf_counter() - began_s) / 200))
