"""How many bytes a tunnel may have in flight: enough to fill its link, and few more.

The rule is that of `transfer.py`: whatever a round trip takes beyond the best one is time spent in
a queue, and every other frame on the link waits in that queue too. A file's chunks have one size,
so that window counts chunks. This one counts bytes, and a slow link gets smaller packets.

The window changes once in each **round**, which lasts until a packet sent after the last change is
answered. Only a round's quickest trip counts, and a link with jitter is allowed a little more, so
that jitter is not taken for a queue.

Over a long distance, a whole window that left at once would itself be a long queue. So packets are
**paced**: they leave a little faster than the rate for which the window is meant.
"""

from math import inf

from gpubus.bus.transfer import QUEUE_S
from gpubus.messages.files import CHUNK_BYTES

SMALLEST_PACKET_BYTES = 2 * 2**10
SMALLEST_WINDOW_BYTES = 2 * SMALLEST_PACKET_BYTES
FIRST_WINDOW_BYTES = 8 * 2**10
LARGEST_WINDOW_BYTES = 8 * 2**20
PACKET_S = QUEUE_S / 4  # How long a packet should take on the link.
BURST_S = QUEUE_S / 2  # How much may leave at once after a pause.
PACE = 1.25
JITTER_WEIGHT = 0.1
FASTEST_GROWTH = 1.5  # In one round.


class Window:
    def __init__(self) -> None:
        self.size_bytes = FIRST_WINDOW_BYTES
        self.next_send_s = -inf
        self._last_trip_s: float | None = None
        self._jitter_s = 0.0  # How much a trip usually differs from the one before.
        self._best_trip_s = inf
        self._rounds_best_trip_s = inf
        self._round_began_s = -inf
        self._has_filled = False  # In this round. A window that is not used proves nothing.

    def packet_bytes(self) -> int:
        """Return how much data one packet should carry at most."""
        return min(max(int(self._bytes_per_s() * PACKET_S), SMALLEST_PACKET_BYTES), CHUNK_BYTES)

    def on_sent(self, size_bytes: int, now_s: float) -> None:
        duration_s = size_bytes / (PACE * self._bytes_per_s())
        self.next_send_s = max(self.next_send_s, now_s - BURST_S) + duration_s

    def on_filled(self) -> None:
        self._has_filled = True

    def on_trip(self, trip_s: float, sent_s: float, now_s: float) -> None:
        """Learn from the round trip of a packet that was sent at `sent_s`."""
        change_s = abs(trip_s - (self._last_trip_s or trip_s))
        self._jitter_s += JITTER_WEIGHT * (change_s - self._jitter_s)
        self._last_trip_s = trip_s
        self._best_trip_s = min(self._best_trip_s, trip_s)
        self._rounds_best_trip_s = min(self._rounds_best_trip_s, trip_s)
        if sent_s < self._round_began_s:
            return
        if self._has_filled:
            size_bytes = self._next_size_bytes()
            self.size_bytes = min(max(size_bytes, SMALLEST_WINDOW_BYTES), LARGEST_WINDOW_BYTES)
        self._rounds_best_trip_s = inf
        self._round_began_s = now_s
        self._has_filled = False

    def _bytes_per_s(self) -> float:
        """Return the rate of the link for which the window would be just right."""
        best_trip_s = 0 if self._best_trip_s == inf else self._best_trip_s
        return self.size_bytes / (best_trip_s + QUEUE_S)

    def _next_size_bytes(self) -> int:
        """Return a size that is nearer to the one that makes a queue of QUEUE_S and one packet."""
        trip_s = self._rounds_best_trip_s
        if trip_s - self._best_trip_s < QUEUE_S / 4:
            return int(self.size_bytes * FASTEST_GROWTH)
        right_trip_s = self._best_trip_s + QUEUE_S + 2 * min(self._jitter_s, QUEUE_S)
        right_bytes = self.size_bytes * right_trip_s / trip_s + SMALLEST_PACKET_BYTES
        # A change shows only a round later, so going the whole way at once would overshoot.
        return int(min((self.size_bytes + right_bytes) / 2, self.size_bytes * FASTEST_GROWTH))
