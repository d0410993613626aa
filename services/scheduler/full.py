"""The scheduler while its journal cannot be written: it answers questions, and changes nothing."""

from collections.abc import Sequence

from gpubus.messages.frames import Frame, Refused
from gpubus.model.effects import Effects, answer
from gpubus.services.scheduler.core import QUESTIONS, SchedulerCore


class FullDiskCore:
    """Hosts keep their outcomes until these are acknowledged, so nothing is lost meanwhile."""

    def __init__(self, core: SchedulerCore, why: str) -> None:
        self._core = core
        self._refusal = Refused(
            f"the scheduler cannot write to its disk, so nothing was done: {why}\n"
            "Running jobs go on. Free some space there, and it recovers by itself."
        )

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects()
        for frame in (event for event in events if isinstance(event, Frame)):
            if isinstance(frame.body, QUESTIONS):
                effects += self._core.on_question(frame)
            elif frame.ref and frame.role not in ("host", "store"):
                effects += answer(frame, self._refusal)
        return effects
