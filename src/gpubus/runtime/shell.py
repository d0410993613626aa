"""The asyncio shell around a core: gathers events, then persists, acts, sends and notes."""

import asyncio
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from gpubus.bus.port import CHECK_EVERY_S, Port
from gpubus.home.machine import now_s
from gpubus.model.effects import Core, Send


def _unexpected(effect: object) -> None:
    raise TypeError(f"this shell cannot carry out {type(effect).__name__}")


class Shell:
    """Runs `core` on the running loop until closed. Frames leave by `send` or the first port."""

    def __init__(
        self,
        core: Core,
        ports: Sequence[Port],
        *,
        note: Callable[..., None],  # Takes any number of Notes.
        persist: Callable[[list[Any]], None] = _unexpected,
        act: Callable[[Any], None] = _unexpected,
        after_step: Callable[[], None] = lambda: None,
        send: Callable[[Send], None] | None = None,
    ) -> None:
        self._core = core
        self._ports = ports
        self._send_one = send
        self._note = note
        self._persist = persist
        self._act = act
        self._after_step = after_step
        self._loop = asyncio.get_running_loop()
        self._inbox: list[object] = []
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at_s = inf
        self.closed = False
        for port in ports:
            self._loop.add_reader(port.fd, self._step)
        self._checker = self._plan_a_check()
        self.wake()

    def post(self, event: object) -> None:
        """Give the core an event that did not come from a port."""
        self._inbox.append(event)
        self.wake()

    def wake(self) -> None:
        """Step the core on the loop's next turn, even if there is no event."""
        if self._soon is None and not self.closed:
            self._soon = self._loop.call_soon(self._woken)

    def close(self) -> None:
        self.closed = True
        for handle in (self._soon, self._timer, self._checker):
            if handle:
                handle.cancel()
        for port in self._ports:
            self._loop.remove_reader(port.fd)
            port.close()

    def _woken(self) -> None:
        self._soon = None
        self._step(even_if_idle=True)

    def _timer_fired(self) -> None:
        self._timer_at_s = inf
        self._step(even_if_idle=True)

    def _step(self, even_if_idle: bool = False) -> None:
        events, self._inbox = self._inbox, []
        for port in self._ports:
            events += port.receive()
        if events or even_if_idle:
            try:
                self._carry_out(events)
            except BaseException:
                # The core may now be ahead of its disk: it must never answer anyone again.
                self.close()
                raise
        # ZeroMQ signals only edges, and a send can swallow one. Going round the loop,
        # and not reading on here, also keeps a flood from starving the timers.
        if any(port.readable() for port in self._ports):
            self.wake()

    def _carry_out(self, events: list[object]) -> None:
        """Step the core with these events, and carry out the effects that it returns."""
        at_s = now_s()
        effects = self._core.step(events, at_s)
        if effects.persist:
            self._persist(effects.persist)
        for action in effects.act:
            self._act(action)
        if effects.send:
            self._send(effects.send)
        if effects.notes:
            self._note(*[note if note.at_s else note._replace(at_s=at_s) for note in effects.notes])
        if effects.wake_at_s < self._timer_at_s:
            if self._timer:
                self._timer.cancel()
            self._timer_at_s = effects.wake_at_s
            # uvloop rounds to milliseconds; never wake before the time has come.
            delay_s = max(effects.wake_at_s - now_s(), 0) + 0.001
            self._timer = self._loop.call_later(delay_s, self._timer_fired)
        self._after_step()

    def _send(self, sends: list[Send]) -> None:
        if self._send_one:
            for send in sends:
                self._send_one(send)
        else:
            self._ports[0].send(*sends)

    def _plan_a_check(self) -> asyncio.TimerHandle:
        delay_s = min((port.check_every_s() for port in self._ports), default=CHECK_EVERY_S)
        return self._loop.call_later(delay_s, self._check_ports)

    def _check_ports(self) -> None:
        """Keep each port alive, and rebuild the socket of one whose bus has gone quiet or moved."""
        for port in self._ports:
            if port.gone_quiet(now_s()):
                self._loop.remove_reader(port.fd)
                port.reopen()
                self._loop.add_reader(port.fd, self._step)
            for note in port.take_notes():
                self._note(note)
        if not self.closed:
            self._checker = self._plan_a_check()
        self.wake()
