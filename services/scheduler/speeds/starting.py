"""The speed that each model of GPU starts with, before any job has run on it."""

from collections.abc import Iterable, Mapping
from math import log, sqrt
from statistics import geometric_mean
from typing import NamedTuple

from gpubus.messages.hosts import Gpu
from gpubus.messages.speeds import ModelsMeasured, Source
from gpubus.model.gpu_sizes import nominal_bytes
from gpubus.model.gpu_speeds import names_model, speed_by_name
from gpubus.services.scheduler.speeds.comparison import Belief

# How far off the logarithm of a starting speed may well be, by its source.
_ERROR: dict[Source, float] = {
    "set": 0.01,
    "measured": 0.3,
    "nvml": 0.5,
    "name": 0.5,
    "unknown": 1.0,
}
# A host's or a doctor's figure outside these bounds is a mistake. A V100 is 1.
LEAST_SPEED = 0.001
MOST_SPEED = 1000.0


class StartingSpeed(NamedTuple):
    speed: float
    source: Source

    def as_belief(self) -> Belief:
        return Belief(log(self.speed), _ERROR[self.source] ** 2)


class StartingSpeeds:
    """Knows the models that the cluster's hosts have."""

    def __init__(self, set_speeds: Iterable[tuple[str, float]], measured: ModelsMeasured) -> None:
        self.by_model: Mapping[str, StartingSpeed] = {}
        self.measured = measured
        # The admin names a model by some words of its name. The longest text that matches counts.
        self._set_speeds = sorted(set_speeds, key=lambda each: -len(each[0]))
        self._rated: dict[str, float | None] = {}  # What NVML's figures suggest, by model.
        self._sizes_bytes: dict[str, int] = {}  # By model, where that is known.

    def on_gpus(self, gpus: Iterable[Gpu]) -> bool:
        """Take note of a host's GPUs. Return whether they tell anything new."""
        before = dict(self._rated)
        for gpu in gpus:
            model = gpu.model_name()
            self._rated[model] = self._rated.get(model) or _if_plausible(gpu.rated_speed)
            if gpu.memory_bytes:
                self._sizes_bytes.setdefault(model, nominal_bytes(gpu.memory_bytes, model))
        if is_new := self._rated != before:
            self._work_out()
        return is_new

    def on_models_gone(self, models: Iterable[str]) -> None:
        """Drop models that no host has any more. Their measurements are kept for their return."""
        for model in models:
            del self._rated[model]
            self._sizes_bytes.pop(model, None)
        self._work_out()

    def on_measured(self, measured: ModelsMeasured) -> bool:
        """Take the measurements of known models. Return whether any differs from the last."""
        before = dict(self.measured.speeds)
        news = {
            model: speed
            for model, speed in measured.speeds
            if model in self._rated and _if_plausible(speed) and speed != before.get(model)
        }
        self.measured = ModelsMeasured(speeds=tuple((before | news).items()))
        self._work_out()
        return bool(news)

    def unmatched(self) -> tuple[str, ...]:
        """Return the models in the admin's settings that name no GPU."""
        return tuple(
            typed
            for typed, _ in self._set_speeds
            if not any(names_model(typed, model) for model in self._rated)
        )

    def _work_out(self) -> None:
        found = {model: self._from_the_best_source(model) for model in sorted(self._rated)}
        average = geometric_mean([each.speed for each in found.values() if each] or [1.0])
        self.by_model = {m: each or self._guess(m, average) for m, each in found.items()}

    def _guess(self, model: str, average: float) -> StartingSpeed:
        """Take an unknown model to be average, or faster if it is larger, as most such GPUs are."""
        if size_bytes := self._sizes_bytes.get(model):
            average *= sqrt(size_bytes / geometric_mean(self._sizes_bytes.values()))
        return StartingSpeed(average, "unknown")

    def _from_the_best_source(self, model: str) -> StartingSpeed | None:
        set_speed = next((s for typed, s in self._set_speeds if names_model(typed, model)), None)
        sources: tuple[tuple[Source, float | None], ...] = (
            ("set", set_speed),
            ("measured", dict(self.measured.speeds).get(model)),
            ("nvml", self._rated[model]),
            ("name", speed_by_name(model)),
        )
        return next((StartingSpeed(speed, source) for source, speed in sources if speed), None)


def _if_plausible(speed: float | None) -> float | None:
    return speed if speed is not None and LEAST_SPEED <= speed <= MOST_SPEED else None
