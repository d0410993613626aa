"""What the journal keeps of the commands' speeds."""

from typing import NamedTuple

from gpubus.messages.records import Finite, Natural, Record


class Run(Record, frozen=True, kw_only=True):
    """How fast one attempt of a job went on one model of GPU."""

    job_id: Natural
    attempt: Natural
    model: str
    steps_per_s: Finite | None = None
    run_s: Finite | None = None  # Known only for a job that succeeded in its first attempt.


class CommandRuns(Record, frozen=True, kw_only=True):
    """The last few runs on each model of one command, or of one family of commands.

    The command line is not here, since it may hold a secret that a prune of its jobs must erase.
    """

    key: bytes  # As in model/command_keys.py.
    family: bytes  # The key of its family. For a family, this is its own.
    first_command: bytes  # The key of the command that ran first. For a command, this is its own.
    is_varied: bool = False  # It is a family, and more than one of its commands has run.
    user: str
    name: str
    gpus: Natural
    runs: tuple[Run, ...] = ()  # The oldest first.

    def is_family(self) -> bool:
        return self.key == self.family


class RunsForgotten(NamedTuple):
    """A command that has made room for a newer one."""

    key: bytes
