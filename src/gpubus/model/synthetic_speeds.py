"""How fast a scenario's synthetic job truly runs on each model of GPU.

Only the job's host may know that, and the scheduler has to learn it. So the speeds travel in the
job's environment, which the scheduler passes on unread. The job takes one **step** for each second
of the budget that it asked for, and reports its steps a second as a real training does.
"""

import json
from collections.abc import Iterable, Mapping

from gpubus.messages.specs import pack_env, unpack_env
from gpubus.model.checks import number_between
from gpubus.model.errors import InputError
from gpubus.model.timing import duration_s

SPEED = number_between(0.001, 1000)
_VARIABLE = b"GPUBUS_SYNTHETIC_SPEEDS"


def speeds_as_env(speeds: Mapping[str, float]) -> bytes:
    """Return the environment of a job with these speeds, whose models are in lower case."""
    return pack_env({_VARIABLE: json.dumps(dict(speeds)).encode()}) if speeds else b""


def speed_on(models: Iterable[str], env: bytes) -> float | None:
    """Return the job's speed on the slowest of these models, or None if it was given no speeds."""
    if not env:
        return None
    try:
        speeds = json.loads(unpack_env(env)[_VARIABLE])
        return min(float(SPEED.parse(speeds[model.lower()])) for model in models)
    except (KeyError, ValueError, TypeError, RecursionError, InputError):
        return None  # On a live cluster, any client can send a synthetic job, with any environment.


def steps_per_s(speed: float, budget_s: float, computing_s: float) -> float | None:
    """Return the pace of a job that had this budget on its GPUs. `computing_s` has no start-up."""
    return speed * budget_s / duration_s(computing_s, budget_s) if budget_s else None
