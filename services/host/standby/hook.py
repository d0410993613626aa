"""Joins the standby's work to a host's daemon. A host that is no standby loads only this file."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpubus.home.network import has_joined
from gpubus.messages.frames import Frame
from gpubus.messages.members import Roster
from gpubus.messages.standby import DeleteCopy
from gpubus.model.effects import Core, Effects
from gpubus.runtime.process import Process

if TYPE_CHECKING:
    from gpubus.services.host.standby.role import StandbyRole


class StandbyHook:
    """A core that gives the standby's frames to a `StandbyRole`, and the rest to the host's core.

    `wake` asks the shell for a step. `locate` returns the address at which others reach this host.
    """

    def __init__(
        self, core: Core, process: Process, wake: Callable[[], None], locate: Callable[[], str]
    ) -> None:
        self._core = core
        self._process = process
        self._wake = wake
        self._locate = locate
        self._role: StandbyRole | None = None
        if process.home.standby.exists():
            self._load_role()

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        if self._role is None and any(map(is_an_order, events)):
            self._load_role()
        if self._role is None:
            return self._core.step(events, now_s)
        effects = self._core.step([each for each in events if not self._role.takes(each)], now_s)
        effects += self._role.step(events, now_s)
        return effects

    def close(self) -> None:
        if self._role:
            self._role.close()

    def _load_role(self) -> None:
        if has_joined(self._process.home):  # Otherwise it has taken over, and is the head.
            from gpubus.services.host.standby.role import StandbyRole

            self._role = StandbyRole(self._process, self._wake, self._locate)


def is_an_order(event: object) -> bool:
    """Return whether this is one of the frames by which the scheduler begins or ends the role."""
    return isinstance(event, Frame) and isinstance(event.body, (Roster, DeleteCopy))
