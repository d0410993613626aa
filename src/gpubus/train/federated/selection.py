"""Picks the trainers for a round: at random, or as Oort does (Lai et al., OSDI 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import log, sqrt
from random import Random

CLIP_PERCENTILE = 98
PACE_EVERY = 20  # Rounds.
PACE_STEP = 5
CUT_OFF = 0.7


@dataclass
class Experience:
    """What the aggregator has learnt of its trainers, by name."""

    utilities: dict[str, float] = field(default_factory=dict)
    durations_s: dict[str, float] = field(default_factory=dict)
    last_rounds: dict[str, int] = field(default_factory=dict)
    percentile: int = 10  # Of the durations: the preferred one.
    gathered: float = 0.0  # Utility, since the pace was last looked at.
    gathered_before: float | None = None

    def learn(self, name: str, utility: float, duration_s: float, round_number: int) -> None:
        self.utilities[name], self.durations_s[name] = utility, duration_s
        self.last_rounds[name] = round_number
        self.gathered += utility

    def end_round(self, round_number: int) -> None:
        """When the quick trainers have little more to give, slower ones become acceptable."""
        if round_number % PACE_EVERY == 0:
            before, now = self.gathered_before, self.gathered
            if before is not None and abs(now - before) < 0.1 * before:
                self.percentile = min(self.percentile + PACE_STEP, 100)
            self.gathered_before, self.gathered = now, 0.0

    def scores(self, names: Sequence[str], round_number: int) -> dict[str, float]:
        """Of those that have been tried."""
        if not self.utilities:
            return {}
        least = min(self.utilities.values())
        most = _percentile(list(self.utilities.values()), CLIP_PERCENTILE)
        preferred_s = _percentile(list(self.durations_s.values()), self.percentile)

        def score(name: str) -> float:
            scaled = (min(self.utilities[name], most) - least) / ((most - least) or 1)
            bonus = sqrt(0.1 * log(round_number) / self.last_rounds[name])
            return (scaled + bonus) * min(preferred_s / self.durations_s[name], 1) ** 2

        return {name: score(name) for name in names if name in self.utilities}


def _percentile(values: list[float], percent: int) -> float:
    return sorted(values)[min(len(values) * percent // 100, len(values) - 1)]


def exploring_share(round_number: int) -> float:
    return max(0.9 * 0.95 ** (round_number - 1), 0.2)


def pick_by_oort(
    names: Sequence[str], scores: dict[str, float], count: int, round_number: int, dice: Random
) -> list[str]:
    """The exploring share is rounded by chance, since under `async` picks come one at a time."""
    untried = [name for name in names if name not in scores]
    exploring = int(count * exploring_share(round_number) + dice.random())
    exploring = min(max(exploring, count - len(scores)), len(untried))
    picks = dice.sample(untried, exploring) + _by_score(scores, count - exploring, dice)
    return picks + dice.sample([name for name in names if name not in picks], count - len(picks))


def _by_score(scores: dict[str, float], count: int, dice: Random) -> list[str]:
    positive = {name: score for name, score in scores.items() if score > 0}
    if not 0 < count < len(positive):
        return list(positive)[:count]
    cut_off = sorted(positive.values())[-count]
    pool = {name: score for name, score in positive.items() if score > CUT_OFF * cut_off}
    picks = []
    for _ in range(count):
        picks += dice.choices(list(pool), list(pool.values()))
        del pool[picks[-1]]
    return picks
