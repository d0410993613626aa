"""Delivers a tunnel's packets once and in order, over a bus that may lose, repeat or reorder them.

Each packet that has parts has a number, and its sender keeps it until the other end reports that
number. Every packet also has a **stamp**, and echoes the newest stamp that its sender has seen. The
echo measures a round trip. It also shows what was lost: any packet that was stamped before the
echo, and is still not reported. Only such a packet is sent again.

When reports stop coming, the sender sends an empty **probe**, whose echo then shows the losses. So
a link that is only slow is never given the same data twice.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gpubus.bus.streams.window import LARGEST_WINDOW_BYTES, SMALLEST_PACKET_BYTES, Window
from gpubus.messages.streams import Packet, Part

KEEPALIVE_S = 1.0  # An end that has sent nothing for this long sends an empty packet.
REPORT_DELAY_S = 0.02  # The report of a small packet waits this long for a reply to travel with.
SOONEST_PROBE_S = 0.05
LATEST_PROBE_S = 1.0
OUTAGE_PROBES = 6  # After this many in a row, the link that comes back may be another one.
MOST_UNREPORTED_PACKETS = 512
PART_OVERHEAD_BYTES = 64
MICROSECONDS = 1_000_000


class _Unreported(NamedTuple):
    parts: tuple[Part, ...]
    size_bytes: int
    stamp_us: int


def size_of(parts: Sequence[Part]) -> int:
    return sum(len(part.data) + PART_OVERHEAD_BYTES for part in parts)


class Delivery:
    """One end's packets, in both directions."""

    def __init__(self, now_s: float) -> None:
        self._window = Window()
        self.heard_s = now_s
        self.last_number = 0  # Of the newest packet that this end has sent.
        self.delivered = 0  # The other end has every packet up to this number.
        self._began_s = now_s

        self._unreported: dict[int, _Unreported] = {}  # By number.
        self._unreported_bytes = 0
        self._stamp_us = 0
        self._echoed_us = 0
        self._has_new_echo = False
        self._sent_s = now_s
        self._trip_s = SOONEST_PROBE_S
        self._probes = 0  # Since the last new echo.
        self._probe_at_s = inf
        self._resume_at_s = inf  # When data that waits only for the pace may leave.

        self._received = 0
        self._early: dict[int, tuple[Part, ...]] = {}  # By number.
        self._early_bytes = 0
        self._newest_stamp_us = 0
        self._newest_stamp_heard_s = now_s
        self._bytes_to_report = 0
        self._report_at_s = inf

    def can_send(self) -> bool:
        return self.last_number - self.delivered < MOST_UNREPORTED_PACKETS

    def has_delivered_all(self) -> bool:
        return self.delivered == self.last_number

    def room_bytes(self, now_s: float) -> int:
        """Return how much data the next packet may carry. Call this only if data is waiting."""
        window = self._window
        if self._unreported_bytes < window.size_bytes:
            if now_s >= window.next_send_s:
                return window.packet_bytes()
            self._resume_at_s = window.next_send_s
        window.on_filled()
        return 0

    def due_s(self) -> float:
        """Return when there will next be something to send, even if nothing happens."""
        return min(self._resume_at_s, self._upkeep_at_s())

    def send(self, parts: tuple[Part, ...], now_s: float) -> Packet:
        """Return the next packet, which has these parts."""
        self.last_number += 1
        size_bytes = size_of(parts)
        self._unreported_bytes += size_bytes
        self._window.on_sent(size_bytes, now_s)
        return self._numbered(self.last_number, parts, size_bytes, now_s)

    def resends(self, now_s: float) -> list[Packet]:
        """Return again each packet that the newest echo shows to be lost."""
        if not self._has_new_echo:
            return []
        self._has_new_echo = False
        return [
            self._numbered(number, each.parts, each.size_bytes, now_s)
            for number, each in list(self._unreported.items())
            if each.stamp_us <= self._echoed_us
        ]

    def upkeep(self, now_s: float) -> list[Packet]:
        """Return a probe, a report or a keepalive, if one is due."""
        if now_s >= self._resume_at_s:
            self._resume_at_s = inf
        if now_s < self._upkeep_at_s():
            return []
        is_probe = now_s >= self._probe_at_s
        if is_probe:
            self._probes = min(self._probes + 1, OUTAGE_PROBES)
            self._probe_at_s = now_s + self._probe_pause_s()
        return [self._packet(0, (), now_s, is_probe=is_probe)]

    def on_packet(self, packet: Packet, now_s: float) -> list[Part]:
        """Take a packet from the other end, and return the parts that are now next in order."""
        self.heard_s = now_s
        if packet.stamp_us > self._newest_stamp_us:
            self._newest_stamp_us = packet.stamp_us
            self._newest_stamp_heard_s = now_s
        if packet.is_probe:
            self._report_at_s = now_s
        self._on_report(packet, now_s)
        return self._on_parts(packet, now_s) if packet.number else []

    def _on_report(self, packet: Packet, now_s: float) -> None:
        delivered = min(packet.received, self.last_number)
        for number in (*range(self.delivered + 1, delivered + 1), *packet.early):
            if reported := self._unreported.pop(number, None):
                self._unreported_bytes -= reported.size_bytes
        self.delivered = max(self.delivered, delivered)
        if self._echoed_us < packet.echo_us <= self._stamp_us:
            self._on_echo(packet, now_s)
        if not self._unreported:
            self._probe_at_s = inf

    def _on_echo(self, packet: Packet, now_s: float) -> None:
        self._echoed_us = packet.echo_us
        self._has_new_echo = True
        sent_s = self._began_s + packet.echo_us / MICROSECONDS
        self._trip_s = max(now_s - sent_s - packet.echo_age_us / MICROSECONDS, 0)
        if self._probes == OUTAGE_PROBES:
            self._window = Window()
        self._window.on_trip(self._trip_s, sent_s, now_s)
        self._probes = 0
        self._probe_at_s = now_s + self._probe_pause_s()

    def _on_parts(self, packet: Packet, now_s: float) -> list[Part]:
        size_bytes = size_of(packet.parts)
        self._bytes_to_report += size_bytes
        is_next = packet.number == self._received + 1
        is_awaited = self._bytes_to_report >= SMALLEST_PACKET_BYTES or any(
            part.kind == "close" for part in packet.parts
        )
        can_wait = is_next and not self._early and not is_awaited
        self._report_at_s = min(self._report_at_s, now_s + REPORT_DELAY_S if can_wait else now_s)
        if not is_next:
            self._keep_if_early(packet, size_bytes)
            return []
        parts = list(packet.parts)
        self._received += 1
        while self._received + 1 in self._early:
            self._received += 1
            kept = self._early.pop(self._received)
            self._early_bytes -= size_of(kept)
            parts += kept
        return parts

    def _keep_if_early(self, packet: Packet, size_bytes: int) -> None:
        is_early = self._received < packet.number <= self._received + MOST_UNREPORTED_PACKETS
        has_room = self._early_bytes < LARGEST_WINDOW_BYTES
        if is_early and has_room and packet.number not in self._early:
            self._early[packet.number] = packet.parts
            self._early_bytes += size_bytes

    def _upkeep_at_s(self) -> float:
        return min(self._report_at_s, self._probe_at_s, self._sent_s + KEEPALIVE_S)

    def _probe_pause_s(self) -> float:
        first_s = max(2 * self._trip_s + REPORT_DELAY_S, SOONEST_PROBE_S)
        return min(first_s * 2.0**self._probes, LATEST_PROBE_S)

    def _numbered(
        self, number: int, parts: tuple[Part, ...], size_bytes: int, now_s: float
    ) -> Packet:
        packet = self._packet(number, parts, now_s)
        self._unreported[number] = _Unreported(parts, size_bytes, packet.stamp_us)
        self._probe_at_s = min(self._probe_at_s, now_s + self._probe_pause_s())
        return packet

    def _packet(
        self, number: int, parts: tuple[Part, ...], now_s: float, *, is_probe: bool = False
    ) -> Packet:
        """Return a packet with a new stamp. Every packet reports all that has arrived."""
        self._stamp_us = max(int((now_s - self._began_s) * MICROSECONDS), self._stamp_us + 1)
        self._sent_s = now_s
        self._bytes_to_report = 0
        self._report_at_s = inf
        return Packet(
            stamp_us=self._stamp_us,
            number=number,
            parts=parts,
            received=self._received,
            early=tuple(self._early),
            echo_us=self._newest_stamp_us,
            echo_age_us=int((now_s - self._newest_stamp_heard_s) * MICROSECONDS),
            is_probe=is_probe,
        )
