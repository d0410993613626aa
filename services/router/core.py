"""The Router's core: decides which of its VLANs a frame goes on to.

A frame takes every way that leads to its addressee, and a bus drops the later copies. So a ring
needs no election, and loses nothing when one of its routers dies.
"""

from collections.abc import Sequence

from gpubus.bus.directory import Directory, held_against
from gpubus.bus.meter import Meter
from gpubus.messages.frames import Body, Frame, Refused
from gpubus.messages.members import EVERYONE, Member, Roster
from gpubus.model.effects import Effects
from gpubus.model.router_rules import Rule

MAX_HOPS = 8


class RouterCore:
    """Returns each frame to be carried as an action. The end of its path names the next VLAN.

    The router's own answers are actions too, since they must leave by the port that the request
    came in on.
    """

    def __init__(
        self, me: Member, roster: Roster, deny: Sequence[Rule] = (), origin_s: float = 0.0
    ) -> None:
        self._me = me
        self._deny = deny
        self._roster = roster
        self._directory = Directory(roster)
        self.meter = Meter("routed", origin_s)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects(notes=self.meter.turn(now_s))
        for frame in events:
            if not isinstance(frame, Frame):
                continue
            if frame.dst == self._me.name and isinstance(frame.body, Roster):
                effects += self._on_roster(frame, frame.body)
            else:
                effects.act += [self._cross(frame, vlan) for vlan in self._ways_to(frame)]
        return effects

    def _on_roster(self, frame: Frame, roster: Roster) -> Effects:
        effects = Effects()
        if roster.version > self._roster.version:
            self._roster = roster
            self._directory = Directory(roster)
            effects.persist.append(roster)
        effects.act.append(self._answer(frame, held_against(roster, self._roster)))
        return effects

    def _cross(self, frame: Frame, vlan: int) -> Frame:
        """Return the frame as it goes on to `vlan`, or a refusal if a rule denies it."""
        source = frame.path[-1]
        for rule in self._deny:
            if rule.stops(frame, source, vlan):
                self.meter.counts["refused", f"{source}->{vlan}"] += 1
                message = (
                    f"the router {self._me.name} does not let this cross from VLAN {source} "
                    f'to VLAN {vlan}.\nIts rule is deny = ["{rule}"], in its gpubus.toml.'
                )
                return self._answer(frame, Refused(message=message))
        self.meter.counts["forwarded", f"{source}->{vlan}"] += 1
        return frame._replace(path=(*frame.path, vlan))

    def _answer(self, request: Frame, body: Body) -> Frame:
        return Frame(
            src=self._me.name,
            role="router",
            dst=request.src,
            body=body,
            path=request.path[-1:],
            ref=request.ref,
        )

    def _ways_to(self, frame: Frame) -> list[int]:
        """Return the VLANs that a frame goes on to. A loop or too long a path counts as refused."""
        legs = [vlan for vlan in self._me.vlans if vlan != frame.path[-1]]
        if frame.dst != EVERYONE:
            targets = set(self._directory.vlans_of(frame.dst))
            if not targets or frame.path[-1] in targets:
                return []
            direct = [vlan for vlan in legs if vlan in targets]
            legs = direct or [vlan for vlan in legs if self._leads_to(targets, vlan, frame.path)]
        ways = [vlan for vlan in legs if vlan not in frame.path and len(frame.path) <= MAX_HOPS]
        for vlan in legs:
            if vlan not in ways:
                self.meter.counts["refused", f"{frame.path[-1]}->{vlan}"] += 1
        return ways

    def _leads_to(self, targets: set[int], leg: int, path: tuple[int, ...]) -> bool:
        """Return whether other routers lead from the VLAN `leg` to a target, avoiding `path`."""
        other_routers = [set(r.vlans) - set(path) for r in self._directory.routers if r != self._me]
        reached = {leg}
        for _ in other_routers:  # No way is longer than the number of routers.
            for vlans in other_routers:
                if reached & vlans:
                    reached |= vlans
        return bool(reached & targets)
