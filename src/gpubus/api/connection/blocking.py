"""A client's connection to the bus, with no event loop. Most commands and `Client` use this."""

import os
from collections.abc import Callable
from math import inf
from typing import TypeVar

from gpubus.bus.calls import Operation
from gpubus.bus.port import Port
from gpubus.home.machine import now_s
from gpubus.home.network import Credentials, Network
from gpubus.messages.epochs import Whereabouts
from gpubus.model.effects import Note
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.services.client.core import ClientCore

T = TypeVar("T")
PATIENCE_S = 30.0  # For an answer to anything but a wait, which goes on through any outage.
TICK_S = 0.1  # Conditions may depend on the time, or on a flag that a signal set.


def new_core(patience_s: float = PATIENCE_S, *, quiet: bool) -> ClientCore:
    core = ClientCore(os.urandom(12).hex(), patience_s, quiet=quiet)
    core.now_s = now_s()
    return core


def explained(error: Unreachable, port: Port) -> Unreachable:
    """Return the error, with what the port knows of why nothing answers."""
    return Unreachable(f"{error}\n{port.diagnosis() or '`gpubus status` shows what is running.'}")


class Session:
    """Runs one operation at a time over one port. Frames are read only while an operation runs."""

    def __init__(
        self,
        credentials: Credentials,
        *,
        vlan: int | None = None,
        patience_s: float = PATIENCE_S,
        on_note: Callable[[Note], None] = lambda _: None,
        quiet: bool = False,
    ) -> None:
        self.user = credentials.member.name
        self.role = credentials.member.role
        self._network = credentials.network
        self.core = new_core(patience_s, quiet=quiet)
        self._port = Port(credentials, vlan, for_a_command=True)
        self._on_note = on_note
        self._check_at_s = now_s() + TICK_S
        self._closed = False

    @property
    def network(self) -> Network:
        """The member's network, with the addresses that the session has found by now."""
        return self._network.following(self.whereabouts())

    def whereabouts(self) -> Whereabouts:
        return self._port.whereabouts()

    def diagnosis(self) -> str | None:
        return self._port.diagnosis()

    def trouble_cause(self) -> str | None:
        """Return the cause behind `diagnosis`, as a name that code can test."""
        return self._port.trouble_cause

    def close(self) -> None:
        self._closed = True
        self._port.close()

    def run(
        self,
        operation: Operation[T],
        timeout_s: float | None = None,
        unless: Callable[[], bool] = lambda: False,
    ) -> T:
        """Run an operation to its end, and return its value.

        Raise TimeoutError after `timeout_s`, and InterruptedError once `unless` is true.
        """
        if self._closed:
            raise GpubusError("this client is closed.")
        deadline_s = inf if timeout_s is None else now_s() + timeout_s
        self._step()  # Catches up on what came while nobody was asking.
        try:
            while True:
                condition = next(operation)
                wake_at_s = self._step()
                while not condition():
                    if unless():
                        raise InterruptedError
                    if now_s() >= deadline_s:
                        raise TimeoutError(f"still waiting after {timeout_s:g} s")
                    self._port.wait(min(min(wake_at_s, deadline_s) - now_s(), TICK_S))
                    wake_at_s = self._step()
                if unless():
                    raise InterruptedError
        except StopIteration as end:
            value: T = end.value
            return value
        except Unreachable as error:
            raise explained(error, self._port) from None
        finally:
            operation.close()

    def _step(self) -> float:
        """Give the core what has come, and send what it asks. Return when it is next due."""
        events = self._port.receive()
        effects = self.core.step(events, now_s())
        if effects.send:
            self._port.send(*effects.send)
        for note in effects.notes:
            self._on_note(note)
        if self.core.now_s >= self._check_at_s:
            if self._port.gone_quiet(self.core.now_s):
                self._port.reopen()
            self._check_at_s = self.core.now_s + self._port.check_every_s()
            if any(note.event == "key_refused" for note in self._port.take_notes()):
                raise Unreachable("this user's key was turned away.")
        return effects.wake_at_s
