"""The contract between a core and a shell: events and the time go in, effects come out."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, NamedTuple, Protocol, Self

from gpubus.messages.frames import Body, Frame


class LinkUp(NamedTuple):
    """Event: a port has connected, or reconnected. Frames sent before it may be lost."""

    vlan: int


class Send(NamedTuple):
    dst: str
    body: Body
    ref: int = 0


class Note(NamedTuple):
    """A fact for the log."""

    event: str
    fields: dict[str, object]
    warning: bool = False


class Effects:
    """What a shell must do, in this order: persist, act, send, note, and wake the core later."""

    __slots__ = ("act", "notes", "persist", "send", "wake_at_s")

    def __init__(
        self,
        *,
        persist: Iterable[Any] = (),
        act: Iterable[Any] = (),
        send: Iterable[Send] = (),
        notes: Iterable[Note] = (),
        wake_at_s: float = inf,
    ) -> None:
        self.persist = list(persist)
        self.act = list(act)
        self.send = list(send)
        self.notes = list(notes)
        self.wake_at_s = wake_at_s

    def __iadd__(self, other: "Effects") -> Self:
        self.persist += other.persist
        self.act += other.act
        self.send += other.send
        self.notes += other.notes
        self.wake_at_s = min(self.wake_at_s, other.wake_at_s)
        return self


class Core(Protocol):
    def step(self, events: Sequence[object], now_s: float) -> Effects:
        """Takes all the events at hand, which may be none, and decides once."""


def answer(request: Frame, body: Body) -> Effects:
    return Effects(send=[Send(request.src, body, request.ref)])


def note(event: str, **fields: object) -> Note:
    return Note(event, fields)


def warning(event: str, **fields: object) -> Note:
    return Note(event, fields, warning=True)
