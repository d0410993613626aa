"""The three policies. Each says whether this rank may step, and how it takes part in a round."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import torch

from gpubus.model.errors import GpubusError
from gpubus.train.cadence.averaging import Averaged, Averager
from gpubus.train.cadence.deck import size_of
from gpubus.train.cadence.gradients import AfterBackward, average_gradients
from gpubus.train.cadence.group import Broken, Group
from gpubus.train.cadence.progress import Progress, Report, Round
from gpubus.train.cadence.replica import Replica
from gpubus.train.cadence.rounds import UNSPOILT
from gpubus.train.cadence.settings import Settings
from gpubus.train.cadence.window import NOT_FINITE, Window

Now = Callable[[], tuple[Group, Progress]]


class InWindows:
    """`cadence`: all stop at the end of a window, and average their weights."""

    def __init__(self, replica: Replica, window: Window, settings: Settings, now: Now) -> None:
        self._replica, self._window, self._settings, self._now = replica, window, settings, now
        self._averager = Averager(replica, settings)

    def may_step(self) -> bool:
        window, (_, progress) = self._window, self._now()
        is_planned = window.batches < progress.plan.get(window.rank, 0)
        return is_planned and not window.is_ending() and "redeal" not in window.wishes

    def take_part(self) -> Round | None:
        """None while the round goes on in the background."""
        group, progress = self._now()
        report = self._window.report(progress.rounds)
        with self._window.averaging():
            before = None if self._replica.common is None else self._replica.flat()
            return self._apply(
                self._averager.average(group, report, before, progress.encoding(self._settings))
            )

    def close(self) -> None:
        pass

    def _apply(self, averaged: Averaged) -> Round:
        self._averager.apply(averaged)
        return averaged.round


class InTheBackground(InWindows):
    """`async`: a thread averages a copy of the weights, while the rank steps on."""

    def __init__(self, replica: Replica, window: Window, settings: Settings, now: Now) -> None:
        super().__init__(replica, window, settings, now)
        self._thread = ThreadPoolExecutor(1, "gpubus-averaging")
        self._flight: Future[Averaged] | None = None
        self._most_batches = 0

    def may_step(self) -> bool:
        if self._flight is None:
            return super().may_step()
        has_room = self._window.batches < self._most_batches
        return has_room and not self._flight.done() and not self._window.is_ending()

    def take_part(self) -> Round | None:
        window, (group, progress) = self._window, self._now()
        if flight := self._flight:
            self._flight = None
            return self._apply(flight.result())
        if self._replica.common is None or not progress.plan or window.wishes:
            return super().take_part()
        overshoot = progress.controller(self._settings).overshoot(progress.plan, window.rank)
        self._most_batches = min(window.batches + overshoot, len(progress.deck.hands[window.rank]))
        report, before = window.report(progress.rounds), self._replica.flat()
        self._flight = self._thread.submit(self._average, group, report, before)
        return None

    def close(self) -> None:
        self._thread.shutdown()

    def _average(self, group: Group, report: Report, before: torch.Tensor) -> Averaged:
        on_its_gpu = torch.cuda.device(before.device) if before.is_cuda else nullcontext()
        with on_its_gpu, self._window.averaging():
            return self._averager.average(
                group, report, before, self._now()[1].encoding(self._settings)
            )


class InLockstep(InWindows):
    """`sync`: the round is inside backward(), and counts once the script has taken its step."""

    def __init__(self, replica: Replica, window: Window, settings: Settings, now: Now) -> None:
        super().__init__(replica, window, settings, now)
        self._hook = AfterBackward(replica, self._after_backward)
        self._outcome: Round | Broken | None = None
        self._undo: bytes | None = None  # The script will step whatever became of the round.
        self._is_in_a_step = False

    def may_step(self) -> bool:
        self._is_in_a_step = self._outcome is None and super().may_step()
        return self._is_in_a_step

    def take_part(self) -> Round | None:
        outcome, self._outcome = self._outcome, None
        if self._undo is not None:
            self._replica.load(self._undo)
            self._window.batches, self._undo = 0, None
        if isinstance(outcome, Broken):
            raise outcome
        done = outcome or self._average(has_gradients=False)
        overflowed = [each.rank for each in done.reports if each.has_overflowed]
        if overflowed and not self._replica.is_finite():  # A GradScaler would have skipped it.
            raise GpubusError(f"rank {overflowed[0]}: {NOT_FINITE}\n{UNSPOILT}")
        return done

    def close(self) -> None:
        self._hook.close()

    def _after_backward(self) -> None:
        if not self._is_in_a_step or len(self._now()[0].ranks) == 1 or self._undo is not None:
            return
        self._window.end_step()
        try:
            self._outcome = self._average(has_gradients=True)
            is_void = not any(each.batches for each in self._outcome.reports)
        except Broken as broken:
            self._outcome, is_void = broken, True
        self._undo = self._replica.dump() if is_void else None

    def _average(self, *, has_gradients: bool) -> Round:
        window, (group, progress) = self._window, self._now()
        report = window.report(progress.rounds, checks_weights=not has_gradients)
        if has_gradients:
            report = report._replace(samples=size_of(progress.deck.hands[window.rank][0]))
        with window.averaging():
            return average_gradients(group, self._replica, report, has_any=has_gradients)


POLICIES = {"cadence": InWindows, "async": InTheBackground, "sync": InLockstep}
