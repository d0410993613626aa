"""Decides how many steps each rank takes in a window. Timings go in, and a plan comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from statistics import fmean

from gpubus.train.cadence.settings import Settings

READINGS = 5
DEAD_ZONE = 0.05
LEAST_OVERSHOOT, MOST_OVERSHOOT = 3, 15
LR_CLIFF = 0.3
UNSTABLE_IN_A_ROW = 3


@dataclass
class Tuning:
    """What the controller has learnt that also holds on other machines."""

    anchor: int
    overshoot: int = LEAST_OVERSHOOT
    unstable: int = 0  # Verdicts in a row.
    lr: float | None = None


@dataclass
class Speeds:
    """Milliseconds a step, by rank."""

    readings: dict[int, list[float]] = field(default_factory=dict)
    ms: dict[int, float] = field(default_factory=dict)

    def add(self, rank: int, ms: float) -> None:
        readings = self.readings[rank] = [*self.readings.get(rank, ()), max(ms, 1e-6)][-READINGS:]
        mean, held = fmean(readings), self.ms.get(rank)
        if held is None or abs(mean - held) >= DEAD_ZONE * held:
            self.ms[rank] = mean

    def fastest(self, ranks: Sequence[int]) -> int:
        return min(ranks, key=lambda rank: self.ms.get(rank, float("inf")))


class Controller:
    def __init__(self, settings: Settings, tuning: Tuning, speeds: Speeds) -> None:
        self._settings, self._tuning, self._speeds = settings, tuning, speeds

    def plan(self, ranks: Sequence[int]) -> dict[int, int]:
        settings, anchor = self._settings, self._tuning.anchor
        if settings.policy == "sync":
            return dict.fromkeys(ranks, 1)
        ms = {rank: self._speeds.ms.get(rank) for rank in ranks}
        if None in ms.values():  # A newcomer may be very slow, so its first window is short.
            anchor = min(anchor, settings.anchor)
        if ratios := settings.partition_ratios:
            paces = {rank: ratios[rank] / min(ratios) for rank in ranks}
        else:
            slow_ms = max(filter(None, ms.values()), default=1.0)
            paces = {rank: slow_ms / (each or slow_ms) for rank, each in ms.items()}
        plan = {rank: round(anchor * pace) for rank, pace in paces.items()}
        if settings.max_batch_diff is None:
            return plan
        return {rank: min(steps, anchor + settings.max_batch_diff) for rank, steps in plan.items()}

    def overshoot(self, plan: Mapping[int, int], rank: int) -> int:
        """How many steps it may take past its window, while that is being averaged."""
        settings = self._settings
        if settings.policy != "async":
            return 0
        steps = self._tuning.overshoot if settings.max_overshoot is None else settings.max_overshoot
        if settings.max_batch_diff is None:
            return steps
        return min(steps, max(min(plan.values()) + settings.max_batch_diff - plan[rank], 0))

    def on_window(self, ranks: Sequence[int], cost_ms: float, lr: float, is_stable: bool) -> None:
        """`cost_ms` is how long an averaging takes for the last rank to come to it."""
        settings, tuning = self._settings, self._tuning
        has_lr_dropped = tuning.lr is not None and lr < (1 - LR_CLIFF) * tuning.lr
        tuning.lr, tuning.unstable = lr, 0 if is_stable else tuning.unstable + 1
        tuning.overshoot = (
            min(tuning.overshoot + 1, MOST_OVERSHOOT) if is_stable else LEAST_OVERSHOOT
        )
        anchor = tuning.anchor
        if settings.meta_controller and (has_lr_dropped or tuning.unstable >= UNSTABLE_IN_A_ROW):
            anchor, tuning.unstable = anchor // 2, 0
        elif is_stable:
            slow_ms = max(self._speeds.ms.get(rank, 0) for rank in ranks)
            cost_ms -= self._hidden_ms(ranks)
            enough = ceil(cost_ms / (settings.overhead_target * slow_ms)) if slow_ms else 0
            anchor = min(max(anchor + settings.relax_up, enough), 2 * anchor)
        tuning.anchor = min(max(anchor, settings.min_anchor), settings.max_anchor)

    def _hidden_ms(self, ranks: Sequence[int]) -> float:
        """For how long every rank can step on during an averaging."""
        plan = self.plan(ranks)
        return min(self.overshoot(plan, rank) * self._speeds.ms.get(rank, 0) for rank in ranks)
