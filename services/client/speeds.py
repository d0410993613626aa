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
            return page._replace(commands=tuple(commands))
        after = page.next_after


def unmatched_settings(core: ClientCore) -> Operation[tuple[str, ...]]:
    """Return the models to which the admin has given a speed, but that name no GPU."""
    yield from operations.require(core, levels.SPEEDS)
    page = yield from call(core, SCHEDULER, ListSpeeds(), SpeedPage)
    return page.unmatched


def unmatched_warning(typed: str) -> str:
    """Return a sentence on one of those, and on a second line what to do."""
    return (
        f"the head's gpubus.toml sets a speed for {typed!r}, and no GPU has that in its name.\n"
        "Use whole words of a model that `gpubus hosts` shows, and run `gpubus restart` there."
    )


def report_measured(core: ClientCore, speed_by_model: Mapping[str, float]) -> Operation[None]:
    """Have the scheduler start from these speeds. Only the admin may."""
    yield from operations.require(core, levels.SPEEDS)
    yield from call(core, SCHEDULER, ModelsMeasured(speeds=tuple(speed_by_model.items())), Ack)
