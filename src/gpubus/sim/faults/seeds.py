"""Which kind of trial a seed plays, and how its failure is reported."""

from collections import Counter

from gpubus.sim.faults.disasters.trial import DisasterTrial
from gpubus.sim.faults.trial import Trial
from gpubus.sim.faults.violations import Violation

DISASTER_EVERY = 3
KINDS: dict[str, type[Trial] | type[DisasterTrial]] = {
    "ordinary": Trial,
    "disasters": DisasterTrial,
}


def try_seed(seed: int, only: str | None = None) -> Counter[str]:
    """Run one seed and return its counts. Any failure is raised as a `Violation` that names it.

    With `only`, the seed plays that kind of trial, whatever its number.
    """
    kind = only or ("disasters" if seed % DISASTER_EVERY == DISASTER_EVERY - 1 else "ordinary")
    try:
        return KINDS[kind](seed).run()
    except Exception as error:
        what = str(error) or type(error).__name__
        raise Violation(f"seed {seed} ({kind}): {what}") from error
