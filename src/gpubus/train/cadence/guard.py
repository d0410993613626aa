"""The trend guard: judges from how far the replicas stand apart whether a window was stable."""

from collections.abc import Sequence

from gpubus.train.cadence.settings import Settings

HISTORY = 5
THRESHOLD = 0.05
BLENDED_THRESHOLD = 0.3  # Healthy replicas that only move towards the average stand 0.1 apart.


def with_one_more(history: Sequence[float], divergence: float) -> list[float]:
    return [*history, divergence][-HISTORY:]


def is_stable(history: Sequence[float], settings: Settings) -> bool:
    if settings.no_guard or len(history) < 3:
        return True
    usual = BLENDED_THRESHOLD if settings.easgd_alpha else THRESHOLD
    first, second, last = history[-3:]
    return not (first < second < last and last > (settings.divergence_threshold or usual))
