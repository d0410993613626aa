"""How many bytes a tunnel may have in flight: enough to fill its link, and few more.

The rule is that of `transfer.py`: whatever a round trip takes beyond the best one is time spent in
a queue, and every other frame on the link waits in that queue too. A file's chunks have one size,
so that window counts chunks. This one counts bytes, and a slow link gets smaller packets.

The window changes once in each **round**, which lasts until a packet sent after the last change is
answered. Only a round's quickest trip counts, so jitter is not taken for a queue.
"""

from math import inf

from gpubus.bus.transfer import QUEUE_S
from gpubus.messages.files import CHUNK_BYTES

SMALLEST_PACKET_BYTES = 2 * 2**10
SMALLEST_WINDOW_BYTES = 2 * SMALLEST_PACKET_BYTES
FIRST_WINDOW_BYTES = 16 * 2**10
LARGEST_WINDOW_BYTES = 8 * 2**20
PACKETS_IN_A_WINDOW = 4


class Window:
    def __init__(self) -> None:
        self.size_bytes = FIRST_WINDOW_BYTES
        self._best_trip_s = inf
        self._rounds_best_trip_s = inf
        self._round_began_s = -inf
        self._has_filled = False  # In this round. A window that is not used proves nothing.

    def packet_bytes(self) -> int:
        """Return how much data one packet should carry at most."""
        return min(max(self.size_bytes // PACKETS_IN_A_WINDOW, SMALLEST_PACKET_BYTES), CHUNK_BYTES)

    def on_filled(self) -> None:
        self._has_filled = True

    def on_trip(self, trip_s: float, sent_s: float, now_s: float) -> None:
        """Learn from the round trip of a packet that was sent at `sent_s`."""
        self._best_trip_s = min(self._best_trip_s, trip_s)
        self._rounds_best_trip_s = min(self._rounds_best_trip_s, trip_s)
        if sent_s < self._round_began_s:
            return
        if self._has_filled:
            size_bytes = int(self.size_bytes * self._growth())
            self.size_bytes = min(max(size_bytes, SMALLEST_WINDOW_BYTES), LARGEST_WINDOW_BYTES)
        self._rounds_best_trip_s = inf
        self._round_began_s = now_s
        self._has_filled = False

    def _growth(self) -> float:
        """Return the factor that takes the window towards a queue of QUEUE_S."""
        if self._rounds_best_trip_s - self._best_trip_s < QUEUE_S / 4:
            return 1.5
        # A change shows only a round later, so going the whole way at once would overshoot.
        whole_way = (self._best_trip_s + QUEUE_S) / self._rounds_best_trip_s
        return min((1 + whole_way) / 2, 1.5)
