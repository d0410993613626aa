"""Follows one counter in a job's log, such as `step 250` or a progress bar, from line to line.

A counter either runs through the whole job, or starts again in each epoch. Each run from its start
is a **lap**. The steps of all laps are added up, so that both kinds have a pace.

Which kind it is shows only with time: a counter has laps once it has started again, and runs
through once an epoch has passed without that. Until then, it is taken to have laps if the log
speaks of epochs at all.
"""

from typing import Self

from gpubus.messages.records import Finite, Natural, Record
from gpubus.services.host.workshop.progress.pace import Pace

SHORTEST_LAP = 4  # Below this, a step back is more likely to come from a second rank.


class CounterKey(Record, frozen=True, kw_only=True):
    """What tells one counter from the others in a log."""

    stream: str
    kind: str  # "bar", "epoch", or one of the parser's STEP_COUNTERS.
    title: str  # One word.
    total: Finite | None = None
    depth: Natural = 0  # For a bar, how many bars are open above it.


class Epoch(Record, frozen=True, kw_only=True):
    """The epoch that a job is in."""

    number: Finite
    total: Finite | None = None
    first: Finite = 1.0  # Some jobs count from 0.


class LogCounter(Record, frozen=True, kw_only=True):
    """What is known of one counter, after the last line that has shown it."""

    key: CounterKey
    step: Finite  # As last printed.
    highest: Finite  # The highest that was ever printed.
    done: Finite  # The steps of all laps.
    pace: Pace
    stride: Finite = 0.0  # The steps between the last two lines.
    epoch: Epoch | None = None  # As of `step`.
    laps: Finite = 0.0  # How often the counter has started again.
    runs_through: bool = False
    has_rerun_epochs: bool = False  # As in cross-validation, so its epochs are not all of the job.
    is_training: bool = False  # Its lines name a loss, or the like.
    outer: CounterKey | None = None  # The bar that this one is nested in.
    is_after_gap: bool = False  # Lines have been skipped since `step`.
    has_had_gap: bool = False

    @classmethod
    def starting_at(cls, key: CounterKey, step: float, epoch: Epoch | None) -> Self:
        pace = Pace(first_step=step)
        return cls(key=key, step=step, highest=step, done=step, pace=pace, epoch=epoch)

    def after_gap(self) -> Self:
        return self._replace(is_after_gap=True, has_had_gap=True)

    def with_line(self, step: float, epoch: Epoch | None, *, names_epoch: bool) -> Self:
        """Move on to a line's step. `names_epoch` says that the epoch is from the same line."""
        epochs_passed = epoch.number - self.epoch.number if epoch and self.epoch else 0.0
        if names_epoch and -1 <= epochs_passed < 0:  # The line is from a rank that lags.
            return self
        if laps := self._laps_until(step, epochs_passed, names_epoch):
            moved = self._after_laps(laps, step, is_certain=names_epoch or self.is_after_gap)
        elif step > self.step:
            moved = self._replace(
                done=self.done + step - self.step,
                stride=step - self.step,
                runs_through=self.runs_through or epoch != self.epoch,
            )
        else:
            return self
        if self._has_lost_count(moved, epoch):
            moved = moved._replace(pace=Pace(first_step=moved.done))
        return moved._replace(
            step=step,
            highest=max(self.highest, step),
            epoch=epoch,
            has_rerun_epochs=self.has_rerun_epochs or epochs_passed < 0,
            is_after_gap=False,
        )

    def _laps_until(self, step: float, epochs_passed: float, names_epoch: bool) -> float:
        """Return how often the counter has started again between its last line and this one."""
        is_back = step < self.step
        if self.is_after_gap and (is_back or self.laps):
            return max(epochs_passed, 1.0 if is_back else 0.0)
        if names_epoch:
            is_at_end_again = step == self.step == self.key.total
            return max(epochs_passed, 1.0) if epochs_passed and (is_back or is_at_end_again) else 0
        was_a_lap = self.step >= min(SHORTEST_LAP, self.key.total or SHORTEST_LAP)
        is_new_bar = self.key.kind == "bar" and step == 0
        return 1.0 if is_back and (is_new_bar or (was_a_lap and step <= self.step / 2)) else 0.0

    def _after_laps(self, laps: float, step: float, *, is_certain: bool) -> Self:
        steps = max(laps * (self.key.total or self.highest) + step - self.step, 0.0)
        if self.stride and not self.is_after_gap:
            if not self.key.total:  # The lap ended somewhere between the two lines.
                steps = self.stride
            elif not is_certain:  # The loop may have been left early.
                steps = min(steps, 2 * self.stride)
        return self._replace(done=self.done + steps, laps=self.laps + laps)

    def _has_lost_count(self, moved: Self, epoch: Epoch | None) -> bool:
        """Return whether whole laps may have gone by unseen, in lines that were skipped."""
        if not moved.laps:
            return False
        if epoch is None:
            return self.is_after_gap
        return not self.laps and self.runs_through and self.has_had_gap

    def of_whole_job(self) -> tuple[float, float] | None:
        """Return the step and the total over all epochs, if the log has shown enough for that."""
        total, epoch = self.key.total, self.epoch
        if not total or self.has_rerun_epochs or self.highest > total:
            return None
        if not self.laps and (epoch is None or self.runs_through):
            return self.step, total
        if epoch is None or not epoch.total:
            return None
        epochs_done = max(epoch.number - epoch.first, 0)
        if self.laps > epochs_done:  # The job names each epoch only once that is over.
            epochs_done += 1
        return epochs_done * total + self.step, max(epoch.total, epochs_done + 1) * total
