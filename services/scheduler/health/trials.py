"""Trials: a doubtful host or GPU gets one job at a time, with a growing pause after a failure."""

from math import inf
from typing import NamedTuple


class Pauses(NamedTuple):
    first_s: float
    growth: int
    longest_s: float


# A trial that fails costs a job an attempt, so these pauses grow fast. A return costs nothing.
WITHOUT_EVIDENCE = Pauses(first_s=15.0, growth=8, longest_s=3600.0)
AFTER_FAILURES = Pauses(first_s=120.0, growth=8, longest_s=86400.0)
AFTER_RETURNS = Pauses(first_s=10.0, growth=4, longest_s=300.0)


class Trials:
    """Says when the next trial may begin, and which job is on trial now."""

    def __init__(self, pauses: Pauses) -> None:
        self.job_id: int | None = None
        self.due_s = -inf
        self.pause_s = 0.0  # The latest pause.
        self._pauses = pauses

    def is_open(self, now_s: float) -> bool:
        return self.job_id is None and now_s >= self.due_s

    def begin(self, job_id: int) -> None:
        self.job_id = job_id

    def end(self) -> None:
        self.job_id = None

    def pause(self, now_s: float) -> None:
        """Begin a pause that is longer than the last."""
        pauses = self._pauses
        self.pause_s = min(max(self.pause_s * pauses.growth, pauses.first_s), pauses.longest_s)
        self.due_s = now_s + self.pause_s

    def cut_pause_short(self) -> None:
        self.due_s = -inf
