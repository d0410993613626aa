"""The bodies of the frames that ask how fast the GPUs are, and that tell of a measurement."""

from typing import Literal

from gpubus.messages.records import Finite, Natural, Record

# Where a model's starting speed comes from, the most trusted first.
Source = Literal["set", "measured", "nvml", "name", "unknown"]
# What a command's speed on a model rests on: its own steps a second, its own run times, the runs of
# similar commands, or only the model's general speed.
Basis = Literal["progress", "run_time", "similar", "general"]


class ModelSpeed(Record, frozen=True, kw_only=True):
    """How fast one model of GPU is in general. A V100's starting speed is 1."""

    model: str
    speed: Finite
    # The speed is likely to be right to within this factor, which is at least 1.
    uncertainty: Finite
    starting_speed: Finite
    source: Source
    commands: Natural = 0  # How many commands have been compared on this model and another.
    gpus: Natural = 0
    hosts: tuple[str, ...] = ()


class SpeedOn(Record, frozen=True, kw_only=True):
    """How fast one command is on one model. Its speed on its fastest model is 1."""

    model: str
    speed: Finite
    uncertainty: Finite  # As in ModelSpeed.
    basis: Basis
    runs: Natural = 0  # How many recent runs on this model are remembered.
    steps_per_s: Finite | None = None  # This field and the next are means over those runs.
    run_s: Finite | None = None


class CommandSpeeds(Record, frozen=True, kw_only=True):
    """What is known of one command, or of a family of commands that differ only in numbers."""

    key: bytes  # As in model/command_keys.py.
    is_family: bool
    user: str
    name: str
    command: str  # The start of its last job's command line, or its name if that job is pruned.
    gpus: Natural
    speeds: tuple[SpeedOn, ...]  # The fastest first.


class ListSpeeds(Record, frozen=True, kw_only=True):
    """Client to scheduler: send a SpeedPage of the commands whose keys follow `after`."""

    after: bytes = b""


class SpeedPage(Record, frozen=True, kw_only=True):
    """Scheduler to client: the models, and the next commands.

    A command that is not listed has the speeds of its family, or else the models' general ones.
    """

    models: tuple[ModelSpeed, ...]  # The fastest first.
    commands: tuple[CommandSpeeds, ...] = ()
    next_after: bytes | None = None  # What to ask for next. None on the last page.
    unmatched: tuple[str, ...] = ()  # The models in the admin's settings that name no GPU.


class ModelsMeasured(Record, frozen=True, kw_only=True):
    """Admin to scheduler: `doctor --deep` has measured these speeds. The answer is an Ack."""

    speeds: tuple[tuple[str, Finite], ...] = ()  # By model, with a V100 as 1.


Speeds = ListSpeeds | SpeedPage | ModelsMeasured
