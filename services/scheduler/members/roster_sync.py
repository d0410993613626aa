"""Gets each new roster to its holders, and tells whoever changed it which of them are behind.

The **holders** are the buses, the routers and the standby. Each keeps the roster on its disk.
"""

from math import inf
from typing import NamedTuple

from gpubus.messages.frames import Body, Frame
from gpubus.messages.joining import MemberList, RosterHeld
from gpubus.messages.members import Roster, bus_name
from gpubus.model.effects import Effects, Send, answer
from gpubus.services.scheduler.members.roster_changes import merged
from gpubus.services.scheduler.state.cluster import ClusterState

FIRST_RESEND_S = 0.1  # A new router may carry the roster only once it has its own.
LONGEST_RESEND_S = 2.0
ANSWER_WITHIN_S = 2.0
ANSWERS_KEPT = 32


class _Waiting(NamedTuple):
    """A reply that is kept back until the new roster has arrived, or until `until_s`."""

    request: Frame
    reply: Body
    until_s: float
    for_bus: str | None  # None waits for every holder.


class RosterSync:
    """Resends the roster to each holder until it says that it has this version."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        # These two are by the request's sender and reference.
        self._waiting: dict[tuple[str, int], _Waiting] = {}
        self._answered: dict[tuple[str, int], Body] = {}
        self.behind: set[str] = set()  # The holders that lack the latest roster.
        # A holder of release 0.3 can say that its roster is newer, but cannot send it. While this
        # is set, another may yet bring that roster, and so the holder's is left as it is.
        self.awaits_newer = False
        self.start_over()

    def start_over(self) -> None:
        """Take every holder to be behind."""
        roster = self._state.roster
        routers = [member.name for member in roster.members if member.role == "router"]
        holders = {*routers, *(bus_name(bus.vlan) for bus in roster.buses)}
        if roster.standby:
            holders.add(roster.standby.host)
        self.behind = holders if roster.version else set()
        self._send_at_s = -inf
        self._pause_s = FIRST_RESEND_S

    def repeat_of(self, request: Frame) -> Effects | None:
        """Return the effects for a resend, which must not be carried out again, or else None."""
        key = (request.src, request.ref)
        if key in self._answered:
            return answer(request, self._answered[key])
        return Effects() if key in self._waiting else None

    def change(
        self, roster: Roster, request: Frame, reply: Body, now_s: float, vlan: int | None = None
    ) -> Effects:
        """Adopt a new roster. The reply waits a moment for `vlan`'s bus to have it, or for all."""
        for_bus = None if vlan is None else bus_name(vlan)
        waiting = _Waiting(request, reply, until_s=now_s + ANSWER_WITHIN_S, for_bus=for_bus)
        self._waiting[request.src, request.ref] = waiting
        return self.renew(roster, roster.version)

    def on_held(self, holder: str, held: RosterHeld) -> Effects:
        """Hear which version a holder has. It is newer only if the journal was rolled back."""
        roster = self._state.roster
        if held.roster and held.version >= roster.version:
            return self.take_newer(held.roster)
        if held.version > roster.version and not self.awaits_newer:
            return self.renew(roster, held.version)
        if held.version == roster.version:
            self.behind.discard(holder)
        return Effects()

    def take_newer(self, newer: Roster) -> Effects:
        """Merge a roster that the journal has lost into the scheduler's, and send the result."""
        roster = self._state.roster
        return self.renew(merged(roster, newer), max(roster.version, newer.version))

    def run_timers(self, now_s: float) -> Effects:
        """Resend the roster if it is time to, and send the replies that need wait no longer."""
        if not self.behind and not self._waiting:
            return Effects()
        effects = Effects()
        if now_s >= self._send_at_s:
            self._send_at_s = now_s + self._pause_s
            self._pause_s = min(self._pause_s * 2, LONGEST_RESEND_S)
            effects.send += [Send(name, self._state.roster) for name in sorted(self.behind)]
        for key, waiting in list(self._waiting.items()):
            is_behind = waiting.for_bus in self.behind if waiting.for_bus else bool(self.behind)
            if now_s >= waiting.until_s or not is_behind:
                del self._waiting[key]
                reply = waiting.reply
                if isinstance(reply, MemberList):
                    reply = self.listing()._replace(ended=reply.ended)
                self._answered = dict([*self._answered.items(), (key, reply)][-ANSWERS_KEPT:])
                effects += answer(waiting.request, reply)
        deadlines = [each.until_s for each in self._waiting.values()]
        effects.wake_at_s = min([self._send_at_s, *deadlines])
        return effects

    def listing(self) -> MemberList:
        return MemberList(roster=self._state.roster, behind=tuple(sorted(self.behind)))

    def renew(self, roster: Roster, after_version: int) -> Effects:
        """Journal the roster as the version after `after_version`, and begin to send it."""
        self._state.set_roster(roster._replace(version=after_version + 1))
        self.start_over()
        return Effects(persist=[self._state.roster])
