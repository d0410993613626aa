"""Works out a job's pace from the times at which it reached its steps.

The scheduler compares the paces of one command on different GPUs, so a pace must not depend on how
an attempt began or ended. Between each two samples lies an **interval**, with a rate of its own.
These intervals are left out:

- A fast-forward: all that comes before the job slows down several times over and for good. A
  resumed job skips through the steps that it has done, or jumps straight past them.
- The warm-up: the first intervals, for as long as their rates are unlike the median.
- The last interval, if its rate is unlike the median. It may end with the job's exit, which flushes
  buffered output long after the steps were taken.

The pace is the mean over the rest. So it counts pauses that recur, such as those for validation.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from gpubus.messages.outcomes import Metrics
from gpubus.messages.records import Finite, Record

MOST_SAMPLES = 48
LEAST_INTERVALS = 2  # One interval alone may be all warm-up.
SHORTEST_SPAN_S = 0.4  # Files are dated only to within some milliseconds.
FAST_FORWARD_FACTOR = 4.0
LEAST_INTERVALS_AFTER_FAST_FORWARD = 3  # Fewer may be only a validation and a checkpoint.
UNLIKE_FACTOR = 1.3
RECENT_S = 120.0
LEAST_RECENT_SAMPLES = 5


class Sample(Record, frozen=True, kw_only=True):
    age_s: Finite  # How long the job had run when it wrote the step.
    step: Finite


class Pace(Record, frozen=True, kw_only=True):
    """The samples of a step counter that only goes up. They are spread over the whole attempt."""

    first_step: Finite = 0.0  # The first that was written. The first sample may be of a later one.
    samples: tuple[Sample, ...] = ()

    def with_step(self, step: float, age_s: float | None) -> Self:
        """Add a sample, if the step is a new one and its time is known."""
        last = self.samples[-1] if self.samples else None
        if age_s is None or (last and (step <= last.step or age_s <= last.age_s)):
            return self
        first_step = self.first_step
        if last and len(self.samples) == 1 and first_step <= step - last.step:
            first_step = 0.0  # A job that reports steps 100 and 200 has also taken the first 100.
        samples = _thinned((*self.samples, Sample(age_s=age_s, step=step)))
        return self._replace(first_step=first_step, samples=samples)

    def is_sound(self) -> bool:
        """Return whether `with_step` could have made these samples. A job can edit saved ones."""
        pairs = pairwise(self.samples)
        goes_up = all(one.age_s < next_.age_s and one.step < next_.step for one, next_ in pairs)
        return len(self.samples) <= MOST_SAMPLES and goes_up

    def span_s(self) -> float:
        return self.samples[-1].age_s - self.samples[0].age_s if self.samples else 0.0

    def steps_per_s(self) -> float | None:
        """Return the mean pace, or None until enough samples agree."""
        steady = _steady_part(_after_fast_forward(self.samples))
        if len(steady) <= LEAST_INTERVALS or steady[-1].age_s - steady[0].age_s < SHORTEST_SPAN_S:
            return None
        steps_per_s = _rate(steady[0], steady[-1])
        if steps_per_s > FAST_FORWARD_FACTOR * max(_rates(self.samples[-3:])):
            return None  # A fast-forward may just have ended. The next interval will tell.
        return _finite(steps_per_s)

    def first_step_s(self) -> float | None:
        """Return how long start-up, fast-forward and warm-up have kept the job from its pace."""
        if not (steps_per_s := self.steps_per_s()):
            return None
        real = _after_fast_forward(self.samples)
        steady = _steady_part(real)[0]
        first_step = self.first_step if len(real) == len(self.samples) else real[0].step
        lost_s = steady.age_s - (steady.step - first_step) / steps_per_s
        # If the steps do not fit in the time, the job jumped before the first sample.
        return lost_s if lost_s >= 0 else real[0].age_s

    def time_for_s(self, steps: float) -> float | None:
        """Return how long so many more steps will take, at the recent pace."""
        real = _after_fast_forward(self.samples)
        recent = [sample for sample in real if real[-1].age_s - sample.age_s <= RECENT_S]
        basis = max(recent, real[-LEAST_RECENT_SAMPLES:], key=len)
        if len(basis) > LEAST_INTERVALS + 1:
            basis = _steady_part(basis)
        if len(basis) < 2 or not (rate := _rate(basis[0], basis[-1])):
            return None
        return _finite(max(steps, 0) / rate)

    def time_towards_next_s(self, age_s: float) -> float:
        """Return how much of the time since the last sample has gone into steps, at a guess."""
        if len(self.samples) < 2:
            return 0.0
        before, last = self.samples[-2:]
        return max(min(age_s - last.age_s, last.age_s - before.age_s), 0.0)


class Estimates(NamedTuple):
    """A job's metrics as of its last step, and the samples behind their `left_s`."""

    metrics: Metrics
    pace: Pace


def _rate(earlier: Sample, later: Sample) -> float:
    return (later.step - earlier.step) / (later.age_s - earlier.age_s)


def _rates(samples: Sequence[Sample]) -> list[float]:
    return [_rate(earlier, later) for earlier, later in pairwise(samples)]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _thinned(samples: tuple[Sample, ...]) -> tuple[Sample, ...]:
    """If there are too many samples, drop the one whose neighbours are closest in time."""
    if len(samples) <= MOST_SAMPLES:
        return samples
    inner = range(1, len(samples) - 1)
    dropped = min(inner, key=lambda index: samples[index + 1].age_s - samples[index - 1].age_s)
    return samples[:dropped] + samples[dropped + 1 :]


def _after_fast_forward(samples: Sequence[Sample]) -> Sequence[Sample]:
    rates = _rates(samples)
    fastest_since = 0.0
    for intervals_since, rate in enumerate(reversed(rates)):
        is_for_good = intervals_since >= LEAST_INTERVALS_AFTER_FAST_FORWARD
        if is_for_good and rate > FAST_FORWARD_FACTOR * fastest_since:
            return samples[len(rates) - intervals_since :]
        fastest_since = max(fastest_since, rate)
    return samples


def _steady_part(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Leave out the warm-up, which is at most half of the intervals, and an unusual last one."""
    rates = _rates(samples)
    if not rates:
        return samples
    median = sorted(rates)[(len(rates) - 1) // 2]
    is_usual = [median / UNLIKE_FACTOR <= rate <= median * UNLIKE_FACTOR for rate in rates]
    warm_up = min(is_usual.index(True), len(rates) // 2)
    return samples[warm_up:] if is_usual[-1] else samples[warm_up:-1]
