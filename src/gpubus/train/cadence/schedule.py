"""Steps a learning-rate scheduler by the progress of the whole run, and not of this rank.

So one that was sized for a single GPU fits, and every rank has the same rate at the same time.
"""

import warnings
from math import ceil

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gpubus.model.errors import InputError
from gpubus.train.cadence.progress import Progress
from gpubus.train.cadence.settings import Settings


class Schedule:
    def __init__(self, settings: Settings) -> None:
        scheduler = settings.scheduler
        is_known = isinstance(scheduler, LRScheduler) and not isinstance(
            scheduler, ReduceLROnPlateau
        )
        if scheduler is not None and not is_known:
            raise InputError(
                f"Cadence cannot step a {type(scheduler).__name__}.\n"
                "Give it one of torch's schedulers that needs no metric, or step yours in the loop."
            )
        self._scheduler, self._settings, self._steps = scheduler, settings, 0
        self._own_count = getattr(scheduler, "last_epoch", None)

    def catch_up(self, progress: Progress, batches_ahead: float) -> None:
        """`batches_ahead` is about how many all the ranks have taken since the last round."""
        if (scheduler := self._scheduler) is None:
            return
        if getattr(scheduler, "last_epoch", None) != self._own_count:
            raise InputError(
                "the script steps the scheduler, and so does Cadence.\n"
                "Remove scheduler.step() from the loop."
            )
        due = progress.epoch
        if self._settings.scheduler_step == "batch":
            in_an_epoch = ceil(progress.deck.size / self._settings.batch_size)
            part = (progress.position() - progress.epoch) * progress.deck.size
            taken = int(ceil(part / self._settings.batch_size) + batches_ahead)
            due = progress.epoch * in_an_epoch + min(taken, in_an_epoch - 1)
        if due > self._steps:
            with warnings.catch_warnings():  # After a resume it goes before the optimizer's step.
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(due - self._steps):
                    scheduler.step()
            self._steps, self._own_count = due, getattr(scheduler, "last_epoch", None)
