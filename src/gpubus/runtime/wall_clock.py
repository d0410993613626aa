"""Runs a core by the wall clock, for a service whose dates are shown to users.

A shell's time never steps, so it would stay wrong for good if the clock was wrong at the start.
A core's time must not step either, or all its timers would fire or stall. So when the wall clock
jumps, the core is made afresh from its disk at the new time, just as if the service had restarted.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpubus.home import machine
from gpubus.home.clock_log import ClockLog
from gpubus.model.ages import JUMP_S
from gpubus.model.effects import Core, Effects, warning


class ClockJumped(NamedTuple):
    """Event, always first in its batch: start over from the disk before handling the others."""


class OnWallClock:
    """Steps a core with the wall clock's time, and gives its shell back the shell's own."""

    def __init__(self, core: Core, clock_log: ClockLog) -> None:
        self._core = core
        self._clock_log = clock_log
        self._shift_s = 0.0  # The core's time, less the shell's.

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        jump_s = machine.clock_steps_s() - self._shift_s
        is_a_jump = abs(jump_s) > JUMP_S
        if is_a_jump:
            self._shift_s += jump_s
            events = [ClockJumped(), *events]
        shift_s = self._shift_s
        self._clock_log.observe(now_s + shift_s)
        effects = self._core.step(events, now_s + shift_s)
        if shift_s:
            effects.wake_at_s -= shift_s
            effects.notes = [
                note._replace(at_s=note.at_s - shift_s) if note.at_s else note
                for note in effects.notes
            ]
        if is_a_jump:
            effects.notes.insert(0, warning("clock_jumped", by_s=round(jump_s)))
        return effects


def has_jumped(events: Sequence[object]) -> bool:
    return bool(events) and type(events[0]) is ClockJumped
