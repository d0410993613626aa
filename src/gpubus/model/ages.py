"""Says which dates are old enough to delete, even if the clock has jumped.

A date is a reading of the wall clock, and the wall clock can be set to anything. So "now less seven
days" is no safe cutoff. `ClockHistory` instead remembers what the clock has read while time was
known to pass. Whatever was dated in the last seven days of that time has one of those readings. So
only a date before the **earliest** of them is certainly seven days old.

While the clock is steady, that is the same cutoff. After a jump forwards, the cutoff goes on from
the old readings until the jump itself is seven days old. After a jump backwards, the cutoff falls
with the clock, and nothing expires until seven days after the clock has been put right.
"""

from collections.abc import Iterable, Iterator
from math import inf

JUMP_S = 30.0  # A smaller step of the clock is not taken for a jump.
MOST_SPANS = 2000

# The first and the last reading of a time in which the clock was steady.
Span = tuple[float, float]


class Ages:
    """Works out cutoffs by a clock that never jumps, as in a simulation."""

    def expiry_cutoff(self, keep_s: float, now_s: float) -> float:
        """Return the date before which a thing has certainly been kept for `keep_s`."""
        return now_s - keep_s

    def prune_cutoff(self, older_than_s: float, now_s: float) -> float:
        """Return the date up to which to delete, for a user who has asked for that age."""
        return now_s - older_than_s

    def may_be_recent(self, date: float, within_s: float, now_s: float) -> bool:
        """Whether the clock may have shown this date in the last `within_s` seconds."""
        return date >= self.prune_cutoff(within_s, now_s)


STEADY_CLOCK = Ages()


class ClockHistory(Ages):
    """Works out cutoffs from the clock's readings, which it must be given through `add`."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.spans = list(spans)  # The latest last.

    def add(self, now_s: float, elapsed_s: float | None) -> bool:
        """Add a reading, and return whether it begins a span.

        `elapsed_s` is the true time since the last reading. If it is unknown, as after a reboot,
        none is counted: a machine that was off for a year looks just like a clock that jumped.
        """
        if not self.spans or elapsed_s is None:
            return self._begin((now_s, now_s))
        first_at, last_at = self.spans[-1]
        jump_s = now_s - (last_at + elapsed_s)
        # The jump came at some moment since the last reading. The lower dates are the safe guess.
        if jump_s < -JUMP_S:
            return self._begin((now_s - elapsed_s, now_s))
        if jump_s > JUMP_S:
            self.spans[-1] = (first_at, last_at + elapsed_s)
            return self._begin((now_s, now_s))
        self.spans[-1] = (min(first_at, now_s), now_s)
        return False

    def expiry_cutoff(self, keep_s: float, now_s: float) -> float:
        """Return -inf until the history is `keep_s` long, since older dates prove nothing."""
        return -inf if keep_s > self._length_s() else self.earliest(keep_s)

    def prune_cutoff(self, older_than_s: float, now_s: float) -> float:
        """Trust the dates from before the history. With no age, take in future dates too."""
        if not older_than_s:
            has_been_ahead = any(last_at > now_s + JUMP_S for _, last_at in self.spans)
            return inf if has_been_ahead else now_s
        cutoff = self.earliest(older_than_s)
        before_history_s = older_than_s - self._length_s()
        if before_history_s > 0:
            first_reading, _ = self.spans[0]
            cutoff = min(cutoff, first_reading - before_history_s)
        return cutoff

    def may_be_recent(self, date: float, within_s: float, now_s: float) -> bool:
        """Rule out a date in the future too, once the clock that gave it is long put right."""
        is_late_enough = super().may_be_recent(date, within_s, now_s)
        return is_late_enough and date <= self.latest(within_s) + JUMP_S

    def earliest(self, within_s: float) -> float:
        """Return the lowest reading of the last `within_s` seconds."""
        return min(first_at for first_at, _ in self._latest_spans(within_s))

    def latest(self, within_s: float) -> float:
        """Return the highest reading of the last `within_s` seconds, or inf if that is unknown."""
        if within_s > self._length_s():
            return inf
        return max(last_at for _, last_at in self._latest_spans(within_s))

    def _latest_spans(self, within_s: float) -> Iterator[Span]:
        for first_at, last_at in reversed(self.spans):
            yield max(first_at, last_at - within_s), last_at
            within_s -= last_at - first_at
            if within_s < 0:
                return

    def _length_s(self) -> float:
        return sum(last_at - first_at for first_at, last_at in self.spans)

    def _begin(self, span: Span) -> bool:
        self.spans = [*self.spans, span][-MOST_SPANS:]
        return True
