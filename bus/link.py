"""An emulated VLAN's wire: its rate, delay, jitter and loss, in real and in virtual time."""

from math import inf
from random import Random
from typing import NamedTuple

from gpubus.messages.frames import KIND_OF, Frame
from gpubus.messages.members import member_of

BUFFER_S = 2.0  # As at a switch, a frame that would wait longer for the wire is dropped.


class LinkModel(NamedTuple):
    rate_bps: float
    delay_s: float
    jitter_s: float  # A frame's delay is uniform within this much of `delay_s`.
    loss: float
    flood: bool


class Link:
    def __init__(self, model: LinkModel, seed: str) -> None:
        self.model, self._seed = model, seed
        self._busy_until_s = self._last_arrival_s = -inf
        self._streams: dict[tuple[str, str, type], Random] = {}

    def arrival_s(self, frame: Frame, size_bytes: int, now_s: float) -> float:
        """When the frame arrives, which is never if it is lost. Frames share the wire in turn."""
        rate_bps, delay_s, jitter_s, loss, _ = self.model
        if self._busy_until_s - now_s > BUFFER_S:
            return inf
        self._busy_until_s = max(self._busy_until_s, now_s) + size_bytes * 8 / rate_bps
        if jitter_s or loss:
            stream = self._stream(frame)
            delay_s = max(delay_s + stream.uniform(-jitter_s, jitter_s), 0)
            if stream.random() < loss:
                return inf
        # No frame overtakes another, as on the TCP connections that a real bus has.
        self._last_arrival_s = max(self._last_arrival_s, self._busy_until_s + delay_s)
        return self._last_arrival_s

    def _stream(self, frame: Frame) -> Random:
        """One for each sender, addressee and kind, so an extra frame shifts no other's draws."""
        key = src, dst, kind = member_of(frame.src), member_of(frame.dst), type(frame.body)
        if key not in self._streams:
            self._streams[key] = Random(f"{self._seed}/{src}/{dst}/{KIND_OF[kind]}")
        return self._streams[key]
