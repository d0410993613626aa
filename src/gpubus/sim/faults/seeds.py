"""Which kind of trial a seed plays, and how its failure is reported."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from gpubus.sim.faults.disasters.trial import DisasterTrial
from gpubus.sim.faults.trial import Trial
from gpubus.sim.faults.violations import Violation

DISASTER_EVERY = 3
MIXED_SEEDS = 3  # So many of every `MIXED_OUT_OF` seeds have GPUs of several models.
MIXED_OUT_OF = 7
KINDS: dict[str, Callable[[int], Trial | DisasterTrial]] = {
    "ordinary": Trial,
    "disasters": DisasterTrial,
    "mixed": partial(Trial, is_mixed=True),
    "mixed-disasters": partial(DisasterTrial, is_mixed=True),
}


def kind_of(seed: int) -> str:
    has_disasters = seed % DISASTER_EVERY == DISASTER_EVERY - 1
    if seed % MIXED_OUT_OF >= MIXED_OUT_OF - MIXED_SEEDS:
        return "mixed-disasters" if has_disasters else "mixed"
    return "disasters" if has_disasters else "ordinary"


def try_seed(seed: int, only: str | None = None) -> Counter[str]:
    """Run one seed and return its counts. Any failure is raised as a `Violation` that names it.

    With `only`, the seed plays that kind of trial, whatever its number.
    """
    kind = only or kind_of(seed)
    try:
        return KINDS[kind](seed).run()
    except Exception as error:
        what = str(error) or type(error).__name__
        raise Violation(f"seed {seed} ({kind}): {what}") from error
