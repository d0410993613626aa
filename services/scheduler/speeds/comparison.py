"""Works out from a command's runs how much faster it is on one model of GPU than on another.

All the arithmetic is on logarithms, so that "twice as fast" is a difference and can be averaged.
A **rate** is the logarithm of a run's steps a second, or of one over its run time. A rate alone
says nothing of a GPU, since a step may be any amount of work. Only the differences between one
command's rates on several models do.

A **belief** is a speed with its variance. `revised` moves the beliefs towards those differences, by
as much as the runs deserve: many runs that agree with each other count for more than a few that
scatter. This is the usual update of a normal distribution, with the command's own scale left open.
"""

from collections.abc import Iterable, Mapping
from math import log
from typing import Literal, NamedTuple

from gpubus.services.scheduler.journal.speed_records import CommandRuns

# How much rates are assumed to scatter on one model, until the runs themselves show it.
PACE_SCATTER = 0.05
RUN_TIME_SCATTER = 0.15
FAMILY_SCATTER = 0.3
# A family's commands may do quite different amounts of work. So its rates are compared only once
# so many runs have repeated a model, and have shown how much they scatter.
FEWEST_REPEATS_IN_A_FAMILY = 2
# How far one command's speed on a model usually lies from the model's general speed.
COMMAND_VARIANCE = 0.35**2

Signal = Literal["progress", "run_time"]


class Belief(NamedTuple):
    """A logarithm of a speed or of a rate, and how uncertain it is."""

    mean: float
    variance: float


class Comparison(NamedTuple):
    """A command's mean rate on each of two or more models."""

    signal: Signal
    rates: Mapping[str, Belief]


def compare(record: CommandRuns) -> Comparison | None:
    """Return what the runs show, or None if they cannot tell any two models apart.

    Progress is preferred, unless run times cover more models.
    """
    runs = record.runs
    paces = ((run.model, log(run.steps_per_s)) for run in runs if run.steps_per_s)
    times = ((run.model, -log(run.run_s)) for run in runs if run.run_s)
    by_pace = _mean_rates(paces, PACE_SCATTER, record.is_varied)
    by_time = _mean_rates(times, RUN_TIME_SCATTER, record.is_varied)
    if len(by_time) > len(by_pace):
        return Comparison("run_time", by_time)
    return Comparison("progress", by_pace) if by_pace else None


def _mean_rates(
    rates: Iterable[tuple[str, float]], usual_scatter: float, is_varied: bool
) -> dict[str, Belief]:
    """Return the mean rate on each model, or nothing if there is no comparison to be made."""
    rates_on: dict[str, list[float]] = {}
    for model, rate in rates:
        rates_on.setdefault(model, []).append(rate)
    repeats = sum(map(len, rates_on.values())) - len(rates_on)
    if len(rates_on) < 2 or (is_varied and repeats < FEWEST_REPEATS_IN_A_FAMILY):
        return {}
    means = {model: sum(its) / len(its) for model, its in rates_on.items()}
    squares = sum((rate - means[model]) ** 2 for model, its in rates_on.items() for rate in its)
    # The assumed scatter counts as one more repeat.
    assumed = FAMILY_SCATTER if is_varied else usual_scatter
    variance = (assumed**2 + squares) / (1 + repeats)
    return {model: Belief(means[model], variance / len(its)) for model, its in rates_on.items()}


def revised(beliefs: Mapping[str, Belief], comparison: Comparison) -> dict[str, Belief]:
    """Return the beliefs about a command's speeds, with those on the compared models revised."""
    rates = {model: rate for model, rate in comparison.rates.items() if model in beliefs}
    if len(rates) < 2:
        return dict(beliefs)
    surprises = {model: rate.mean - beliefs[model].mean for model, rate in rates.items()}
    doubt = max(COMMAND_VARIANCE, _unexplained_variance(surprises, rates))
    weights = {model: 1 / (doubt + rate.variance) for model, rate in rates.items()}
    # The part of the surprises that all the models have in common is the command's own scale.
    scale = sum(weights[model] * surprises[model] for model in rates) / sum(weights.values())
    result = dict(beliefs)
    for model, rate in rates.items():
        trust = doubt * weights[model]
        mean = beliefs[model].mean + trust * (surprises[model] - scale)
        result[model] = Belief(mean, trust * rate.variance)
    return result


def _unexplained_variance(surprises: Mapping[str, float], rates: Mapping[str, Belief]) -> float:
    """Return how much the surprises vary, beyond what the scatter of the runs explains.

    If that is a lot, this command is unlike the others, and the earlier beliefs should yield.
    """
    mean = sum(surprises.values()) / len(surprises)
    variance = sum((each - mean) ** 2 for each in surprises.values()) / (len(surprises) - 1)
    return variance - sum(rate.variance for rate in rates.values()) / len(rates)
