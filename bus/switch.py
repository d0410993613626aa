"""The core of a VlanBus: checks each frame, and decides where it goes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from gpubus.bus.link import Link
from gpubus.bus.roles import MAY_SEND
from gpubus.bus.topics import parties, public_part, topic
from gpubus.messages.codec import BadFrame, decode, encode
from gpubus.messages.frames import KIND_OF, Ack, Beacon, Body, BusQuery, BusReport, Frame, Refused
from gpubus.messages.members import BUS, EVERYONE, Member, is_name, member_of
from gpubus.model.effects import Note, warning
from gpubus.model.meter import Meter

FORGET_PORT_AFTER_S = 60.0


class Delivery(NamedTuple):
    connection: bytes
    frame: Frame
    data: bytes  # The frame, encoded.


class Verdict(NamedTuple):
    deliveries: Sequence[Delivery] = ()
    publication: tuple[bytes, bytes] | None = None  # A topic and the data.
    notes: Sequence[Note] = ()
    at_s: float = -inf  # An emulated link holds the frame until then.


class _Port(NamedTuple):
    connection: bytes
    heard_s: float


class Switch:
    def __init__(
        self, vlan: int, members: Iterable[Member], origin_s: float = 0.0, link: Link | None = None
    ) -> None:
        self.vlan = vlan
        self.refused: Counter[str] = Counter()
        self.subscriptions: set[bytes] = set()
        self._members = {member.name: member for member in members}
        local = [member for member in self._members.values() if vlan in member.vlans]
        # The admin may look in on any bus.
        admins = [member for member in self._members.values() if member.role == "admin"]
        self._by_key = {member.key: member for member in (*local, *admins)}
        self._routers = [member.name for member in local if member.role == "router"]
        self._ports: dict[str, _Port] = {}
        self._link, self._meter = link, Meter("traffic", origin_s, vlan=vlan)
        self._frames = 0

    def admits(self, key: str) -> bool:
        return key in self._by_key

    def refuse(self, refusal: BadFrame) -> list[Note]:
        self.refused[refusal.cause] += 1
        count = self.refused[refusal.cause]
        if count.bit_count() > 1:  # The 1st, 2nd, 4th, 8th...: a flood cannot fill the log.
            return []
        return [warning("refused", cause=refusal.cause, detail=str(refusal), count=count)]

    def on_message(
        self, connection: bytes, key: str, parts: Sequence[bytes], now_s: float
    ) -> Verdict:
        try:
            if len(parts) != 1:
                raise BadFrame("malformed", "a frame is one message part")
            frame = decode(parts[0])
        except BadFrame as refusal:
            return self._turn_away(connection, None, refusal)
        return self.on_frame(Delivery(connection, frame, parts[0]), key, now_s)

    def on_frame(self, arrival: Delivery, key: str, now_s: float) -> Verdict:
        connection, frame, data = arrival
        try:
            sender = self._check(frame, key)
        except BadFrame as refusal:
            return self._turn_away(connection, frame, refusal)
        if member_of(frame.src) == sender.name:
            self._ports[frame.src] = _Port(connection, now_s)
        if isinstance(frame.body, BusQuery):
            return Verdict(
                [self._answer(connection, frame, self.report())], notes=self.flush(now_s)
            )
        if frame.dst == BUS:
            return Verdict([self._answer(connection, frame, Ack())])
        at_s = self._link.arrival_s(frame, len(data), now_s) if self._link else -inf
        deliveries = self._deliveries_of(arrival) if at_s < inf else []
        notes = self._count(arrival, len(deliveries), at_s == inf, now_s)
        if at_s == inf:
            return Verdict(notes=notes)
        return Verdict(deliveries, self._publication(frame), notes, at_s)

    def _deliveries_of(self, arrival: Delivery) -> list[Delivery]:
        source, frame, data = arrival
        targets = [target for target in self._connections_to(frame.dst) if target != source]
        deliveries = [Delivery(target, frame, data) for target in targets]
        if self._link and self._link.model.flood:
            public = public_part(frame)
            data = data if public is frame else encode(public)
            others = [c for c in self._connections_to(EVERYONE) if c != source and c not in targets]
            deliveries += [Delivery(other, public, data) for other in others]
        return deliveries

    def _count(self, arrival: Delivery, deliveries: int, lost: bool, now_s: float) -> list[Note]:
        notes = self._meter.turn(now_s)
        _, frame, data = arrival
        counts = self._meter.counts
        counts["frames"] += 1
        counts["deliveries"] += deliveries
        counts["bytes"] += 0 if lost else len(data)
        counts["lost"] += lost
        counts["kinds", KIND_OF[type(frame.body)]] += 1
        if isinstance(frame.body, Beacon) and len(frame.path) == 1:
            counts["beacons", frame.src] += 1
        self._frames += 1
        return notes

    def _turn_away(self, connection: bytes, frame: Frame | None, refusal: BadFrame) -> Verdict:
        refused = Refused(f"the bus of VLAN {self.vlan} refused a frame: {refusal}.")
        return Verdict([self._answer(connection, frame, refused)], notes=self.refuse(refusal))

    def flush(self, now_s: float) -> list[Note]:
        """The traffic that no note has told of yet."""
        return self._meter.flush(now_s)

    def forget(self, connection: bytes) -> None:
        self._ports = {n: port for n, port in self._ports.items() if port.connection != connection}

    def forget_quiet_ports(self, now_s: float) -> None:
        """Most ports belong to commands that have long exited. A live one says hello again."""
        oldest_s = now_s - FORGET_PORT_AFTER_S
        self._ports = {name: port for name, port in self._ports.items() if port.heard_s > oldest_s}

    def report(self) -> BusReport:
        return BusReport(self._frames, dict(self.refused))

    def _check(self, frame: Frame, key: str) -> Member:
        sender = self._by_key.get(key)
        if sender is None:
            raise BadFrame("stranger", "its key is not a member's")
        name, slash, suffix = frame.src.partition("/")
        # A router is trusted with the frames that it carries: their own bus checked them.
        carried = sender.role == "router" and len(frame.path) > 1
        source = self._members.get(name) if carried else sender
        if (
            source is None
            or (name, frame.role) != (source.name, source.role)
            or (slash and (source.role not in ("user", "admin") or not is_name(suffix)))
            or frame.path[-1 if carried else 0 :] != (self.vlan,)
        ):
            raise BadFrame("forged", f"it does not name {sender.name}, whose key sent it")
        kind = type(frame.body)
        if kind not in MAY_SEND[source.role]:
            raise BadFrame("role", f"the role {source.role} may not send {KIND_OF[kind]}")
        if frame.dst == EVERYONE and source.role != "scheduler":
            raise BadFrame("role", "only the scheduler may address everyone")
        return sender

    def _connections_to(self, address: str) -> list[bytes]:
        member = self._members.get(member_of(address))
        if address == EVERYONE:
            addresses: Iterable[str] = self._ports
        elif member and self.vlan not in member.vlans:
            addresses = self._routers
        else:
            addresses = [address]
        return [self._ports[name].connection for name in addresses if name in self._ports]

    def _publication(self, frame: Frame) -> tuple[bytes, bytes] | None:
        if not self.subscriptions:
            return None
        vlans = [self._members[name].vlans[0] for name in parties(frame) if name in self._members]
        if not vlans:
            return None
        # A frame that only passes through, to or from the scheduler, keeps its own VLAN's topic.
        vlan = self.vlan if self.vlan in vlans else vlans[0]
        try:
            return topic(vlan, frame), encode(public_part(frame))
        except BadFrame:  # Spelling out its defaults took it past the size limit.
            return None

    def _answer(self, connection: bytes, request: Frame | None, body: Body) -> Delivery:
        frame = Frame(BUS, "bus", "", body, (self.vlan,), request.ref if request else 0)
        return Delivery(connection, frame, encode(frame))
