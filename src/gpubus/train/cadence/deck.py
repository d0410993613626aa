"""Deals one epoch's samples to the ranks, so that each is used exactly once.

A sample is known by its place in the epoch's permutation. It is in the pool, in one rank's hand,
or covered: it has reached the common model.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain

from gpubus.messages.specs import Ranges
from gpubus.model.ranges import merged

Batch = Ranges
SMALLEST_BATCH = 2  # BatchNorm takes no fewer.


def size_of(ranges: Iterable[tuple[int, int]]) -> int:
    return sum(high - low + 1 for low, high in ranges)


def apportion(total: int, weights: Mapping[int, float]) -> dict[int, int]:
    """Whole shares that add up to `total`."""
    whole = sum(weights.values()) or 1
    edges = [0, *(round(total * part / whole) for part in accumulate(weights.values()))]
    return {key: edges[n + 1] - edges[n] for n, key in enumerate(weights)}


@dataclass
class Deck:
    size: int
    covered: Ranges = ()
    pool: Ranges = ()
    hands: dict[int, list[Batch]] = field(default_factory=dict)
    shuffles: int = 0  # How often the hands have been taken back.

    def start_epoch(self) -> None:
        self.covered = ()
        self.take_back()

    def take_back(self) -> None:
        """All that is not covered goes to the pool."""
        lows = (0, *(high + 1 for _, high in self.covered))
        highs = (*(low - 1 for low, _ in self.covered), self.size - 1)
        self.pool = tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)
        self.hands, self.shuffles = {}, self.shuffles + 1

    def cover(self, rank: int, batches: int) -> int:
        """The first of its hand. Returns how many samples they had."""
        hand = self.hands.get(rank, [])
        spans = list(chain.from_iterable(hand[:batches]))
        del hand[:batches]
        self.covered = merged([*self.covered, *spans])
        return size_of(spans)

    def top_up(self, wanted: Mapping[int, int], batch_size: int) -> None:
        """Fills each hand to that many batches. A short pool goes so that they end together."""
        held = {rank: len(self.hands.setdefault(rank, [])) for rank in wanted}
        left = -(-size_of(self.pool) // batch_size)
        if left < sum(max(wanted[rank] - held[rank], 0) for rank in wanted):
            fair = apportion(left + sum(held.values()), wanted)
            short = apportion(left, {rank: max(fair[rank] - held[rank], 0) for rank in wanted})
            wanted = {rank: held[rank] + short[rank] for rank in wanted}
        for rank, count in wanted.items():
            for _ in range(count - held[rank]):
                self.hands[rank].append(self._draw(self._next_size(batch_size, SMALLEST_BATCH)))

    def top_up_in_step(self, shares: Mapping[int, float], steps: int, batch_size: int) -> None:
        """Every rank gets a batch for every step. It is empty if there are too few samples."""
        for _ in range(steps - len(self.hands.get(next(iter(shares)), ()))):
            if not (
                total := self._next_size(batch_size * len(shares), SMALLEST_BATCH * len(shares))
            ):
                return
            for rank, count in apportion(total, shares).items():
                self.hands.setdefault(rank, []).append(self._draw(count))

    def _next_size(self, usual: int, least: int) -> int:
        """A little less, where that keeps the last from being too small."""
        left = size_of(self.pool)
        return (
            left - least if max(usual, 2 * least - 1) < left < usual + least else min(usual, left)
        )

    def _draw(self, count: int) -> Batch:
        drawn, pool = [], list(self.pool)
        while count and pool:
            low, high = pool[0]
            last = min(high, low + count - 1)
            drawn.append((low, last))
            count -= last - low + 1
            pool[:1] = [(last + 1, high)] * (last < high)
        self.pool = tuple(pool)
        return tuple(drawn)


def places_in(batch: Batch) -> Sequence[int]:
    return [place for low, high in batch for place in range(low, high + 1)]
