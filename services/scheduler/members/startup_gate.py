"""Keeps a head that has a standby from granting until it knows that it is still the head.

A head that has just started may have been replaced while it was away. Members who followed the
takeover ignore it, but the host in its own home does not, and would run jobs that the new head runs
too. The head cannot be told that it was *not* replaced, so it waits for signs that a takeover would
have taken away: the standby's own beacon, or the beacons of most of the other machines' hosts.
"""

from collections.abc import Collection
from typing import NamedTuple

from gpubus.messages.members import Standby


class Witnesses(NamedTuple):
    """The hosts whose beacons show that no takeover has happened."""

    standby: str
    others: Collection[str]  # On other machines, and new enough to follow one. The standby is too.


def is_able_to_take_over(standby: Standby | None) -> bool:
    """Return whether there is a standby that may have a copy. It is sent none before its buses."""
    return bool(standby and standby.buses)


class StartupGate:
    """Remembers which hosts have been heard since the start. Once it has opened, it stays open."""

    def __init__(self) -> None:
        self._heard: set[str] = set()
        self.is_open = False

    def on_heard(self, host: str) -> None:
        self._heard.add(host)

    def why_closed(self, witnesses: Witnesses) -> str | None:
        """Return why nothing may be granted yet, in words that serve as a job's reason, or None."""
        heard_count = len(self._heard.intersection(witnesses.others))
        if witnesses.standby in self._heard or 2 * heard_count > len(witnesses.others):
            self.is_open = True
        if self.is_open:
            return None
        return (
            f"the head has just started, and has not heard from its standby {witnesses.standby}, "
            "which may have taken over; if it has not, run `gpubus standby --off`"
        )
