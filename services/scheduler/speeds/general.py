"""Each model's general speed: its starting speed, corrected by all the commands' comparisons.

The general speeds are the least-squares fit to two things: the starting speeds, and the differences
between models that the commands have shown. Those differences are kept as running sums for each
pair of models, so a fit costs the same however many commands there are.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import permutations
from math import log

from gpubus.services.scheduler.speeds.comparison import COMMAND_VARIANCE, Belief, Comparison

FITTING_ROUNDS = 8
CERTAIN = 0.05**2  # A starting speed with no more variance than this is never doubted.
DISTRUST = 2.0  # A first fit goes only part of the way, and so understates a surprise.
# A command whose rates lie further apart than this did different work on each model. It would
# mislead every other command, and is left out.
LARGEST_LEAD = log(100)


class GeneralSpeeds:
    """Sums up the comparisons. A comparison that has been revised must be removed first."""

    def __init__(self) -> None:
        self.commands: Counter[str] = Counter()  # How many comparisons each model is in.
        # Both are by a model and then by another: the weight of all that compares the two, and the
        # weighted sum of how much faster the first was.
        self._weights: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._leads: defaultdict[str, dict[str, float]] = defaultdict(dict)

    def add(self, comparison: Comparison) -> None:
        self._count(comparison, times=1)

    def remove(self, comparison: Comparison) -> None:
        self._count(comparison, times=-1)

    def _count(self, comparison: Comparison, times: int) -> None:
        rates = comparison.rates
        means = [rate.mean for rate in rates.values()]
        if max(means) - min(means) > LARGEST_LEAD:
            return
        # However exact a command's runs are, it is only one command, with a taste of its own.
        weights = {model: 1 / (COMMAND_VARIANCE + rate.variance) for model, rate in rates.items()}
        total = sum(weights.values())
        for model, other in permutations(rates, 2):
            weight = times * weights[model] * weights[other] / total
            lead = rates[model].mean - rates[other].mean
            self._weights[model][other] = self._weights[model].get(other, 0.0) + weight
            self._leads[model][other] = self._leads[model].get(other, 0.0) + weight * lead
        for model in rates:
            self.commands[model] += times

    def fit(self, starting: Mapping[str, Belief]) -> dict[str, Belief]:
        """Return the general speed of each model in `starting`.

        If the starting speeds of the compared models have proved to be further off than they were
        thought to be, all the starting speeds are trusted that much less, except the admin's.
        """
        beliefs = self._fit(starting)
        guessed = {model: each for model, each in starting.items() if each.variance > CERTAIN}
        surprises = [
            (beliefs[model].mean - each.mean) ** 2 / each.variance
            for model, each in guessed.items()
            if self.commands[model]
        ]
        distrust = DISTRUST * sum(surprises) / max(len(surprises) - 1, 1)
        if distrust <= 1:
            return beliefs
        doubted = {m: Belief(each.mean, distrust * each.variance) for m, each in guessed.items()}
        return self._fit({**starting, **doubted})

    def _fit(self, starting: Mapping[str, Belief]) -> dict[str, Belief]:
        means = {model: belief.mean for model, belief in starting.items()}
        compared = [model for model in starting if self.commands[model]]
        beliefs = dict(starting)
        for _ in range(FITTING_ROUNDS if compared else 0):
            for model in compared:
                beliefs[model] = self._best_given_the_others(model, starting[model], means)
                means[model] = beliefs[model].mean
            # Comparisons leave the scale open, and the steps above would be slow to find it.
            precisions = {model: 1 / starting[model].variance for model in compared}
            drift = sum(p * (means[m] - starting[m].mean) for m, p in precisions.items())
            for model in compared:
                means[model] -= drift / sum(precisions.values())
        return {model: Belief(means[model], beliefs[model].variance) for model in starting}

    def _best_given_the_others(
        self, model: str, starting: Belief, means: Mapping[str, float]
    ) -> Belief:
        precision = 1 / starting.variance
        weighted = starting.mean * precision
        for other, weight in self._weights[model].items():
            if other in means:
                precision += weight
                weighted += weight * means[other] + self._leads[model][other]
        return Belief(weighted / precision, 1 / precision)
