"""Keeps a head that has a standby from granting until it knows that it is still the head.

A head that has just started may have been replaced while it was away. Members who followed the
takeover ignore it, but the host in its own home does not, and would run jobs that the new head runs
too. The head cannot be told that it was *not* replaced, so it waits for signs that a takeover would
have taken away: the standby's own beacon, or the beacons of most of the other machines' hosts.

A head whose machine was suspended has been away too, and waits in the same way when it wakes.
"""

from collections.abc import Collection
from math import inf
from typing import NamedTuple

from gpubus.messages.members import Standby

AWAY_AFTER_S = 60.0  # The scheduler takes a step every second, so it was not running in such a gap.


class Witnesses(NamedTuple):
    """The hosts whose beacons show that no takeover has happened."""

    standby: str
    others: Collection[str]  # On other machines, and new enough to follow one. The standby is too.


def is_able_to_take_over(standby: Standby | None) -> bool:
    """Return whether there is a standby that may have a copy. It is sent none before its buses."""
    return bool(standby and standby.buses)


class StartupGate:
    """Remembers which hosts have been heard since the head started, or last woke."""

    def __init__(self) -> None:
        self._heard: set[str] = set()
        self.is_open = False
        self._stepped_s = inf

    def on_heard(self, host: str) -> None:
        self._heard.add(host)

    def on_step(self, now_s: float) -> None:
        """Close the gate if the head was away. This step's beacons may be from before that."""
        if now_s > self._stepped_s + AWAY_AFTER_S:
            self._heard.clear()
            self.is_open = False
        self._stepped_s = now_s

    def why_closed(self, witnesses: Witnesses) -> str | None:
        """Return why nothing may be granted yet, in words that serve as a job's reason, or None."""
        heard_count = len(self._heard.intersection(witnesses.others))
        if witnesses.standby in self._heard or 2 * heard_count > len(witnesses.others):
            self.is_open = True
        if self.is_open:
            return None
        return (
            "the head has just started or woken, and has not heard from its standby "
            f"{witnesses.standby}, which may have taken over; "
            "if it has not, run `gpubus standby --off`"
        )
