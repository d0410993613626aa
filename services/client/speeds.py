"""Asks the scheduler how fast the GPUs are, and tells it of measured speeds."""

from collections.abc import Mapping

from gpubus.bus.calls import Operation, call
from gpubus.messages import levels
from gpubus.messages.frames import Ack
from gpubus.messages.members import SCHEDULER
from gpubus.messages.speeds import CommandSpeeds, ListSpeeds, ModelsMeasured, SpeedPage
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore


def list_speeds(core: ClientCore) -> Operation[SpeedPage]:
    """Return one page with the models, and with the commands of all the scheduler's pages."""
    yield from operations.require(core, levels.SPEEDS)
    commands: list[CommandSpeeds] = []
    after = b""
    while True:
        page = yield from call(core, SCHEDULER, ListSpeeds(after=after), SpeedPage)
        commands += page.commands
        if page.next_after is None:
            return SpeedPage(models=page.models, commands=tuple(commands))
        after = page.next_after


def report_measured(core: ClientCore, speed_by_model: Mapping[str, float]) -> Operation[None]:
    """Have the scheduler start from these speeds. Only the admin may."""
    yield from operations.require(core, levels.SPEEDS)
    yield from call(core, SCHEDULER, ModelsMeasured(speeds=tuple(speed_by_model.items())), Ack)
