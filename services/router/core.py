"""The Router's core: decides which of its VLANs a frame goes on to."""

from collections.abc import Iterable, Sequence

from gpubus.messages.frames import Frame
from gpubus.messages.members import EVERYONE, Member, member_of
from gpubus.model.effects import Effects
from gpubus.model.meter import Meter

MAX_HOPS = 8


class RouterCore:
    """Each frame that it wants carried is an action; the end of its path names the VLAN."""

    def __init__(
        self, vlans: Sequence[int], members: Iterable[Member], origin_s: float = 0.0
    ) -> None:
        self._vlans = vlans
        self._vlans_of = {member.name: member.vlans for member in members}
        self.meter = Meter("routed", origin_s)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects(notes=self.meter.turn(now_s))
        for frame in events:
            if not isinstance(frame, Frame):
                continue
            for vlan in self._ways_to(frame):
                direction = f"{frame.path[-1]}->{vlan}"
                if vlan in frame.path or len(frame.path) > MAX_HOPS:
                    self.meter.counts["refused", direction] += 1
                else:
                    self.meter.counts["forwarded", direction] += 1
                    effects.act.append(frame._replace(path=(*frame.path, vlan)))
        return effects

    def _ways_to(self, frame: Frame) -> list[int]:
        others = [vlan for vlan in self._vlans if vlan != frame.path[-1]]
        if frame.dst == EVERYONE:
            return others
        targets = self._vlans_of.get(member_of(frame.dst))
        if targets is None or frame.path[-1] in targets:
            return []
        # With no leg on the addressee's VLAN, another router may have one.
        return [vlan for vlan in others if vlan in targets] or others
