"""The core of a VlanBus: checks each frame, and decides where it goes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpubus.bus.roles import MAY_SEND
from gpubus.bus.topics import parties, public_part, topic
from gpubus.messages.codec import BadFrame, decode, encode
from gpubus.messages.frames import KIND_OF, Ack, Body, BusQuery, BusReport, Frame, Refused
from gpubus.messages.members import BUS, EVERYONE, Member, is_name, member_of

FORGET_PORT_AFTER_S = 60.0


class Verdict(NamedTuple):
    deliveries: Sequence[tuple[bytes, bytes]] = ()  # Each a connection and the data for it.
    publication: tuple[bytes, bytes] | None = None  # A topic and the data.
    refusal: BadFrame | None = None


class _Port(NamedTuple):
    connection: bytes
    heard_s: float


class Switch:
    def __init__(self, vlan: int, members: Iterable[Member]) -> None:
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
        self._frames = self._deliveries = self._bytes = 0

    def admits(self, key: str) -> bool:
        if key not in self._by_key:
            self.refused["stranger"] += 1
        return key in self._by_key

    def on_message(
        self, connection: bytes, key: str, parts: Sequence[bytes], now_s: float
    ) -> Verdict:
        frame = None
        try:
            if len(parts) != 1:
                raise BadFrame("malformed", "a frame is one message part")
            frame = decode(parts[0])
            sender = self._check(frame, key)
        except BadFrame as refusal:
            self.refused[refusal.cause] += 1
            refused = Refused(f"the bus of VLAN {self.vlan} refused a frame: {refusal}.")
            return Verdict([(connection, self._answer(frame, refused))], refusal=refusal)

        if member_of(frame.src) == sender.name:
            self._ports[frame.src] = _Port(connection, now_s)
        if frame.dst == BUS:
            body = self.report() if isinstance(frame.body, BusQuery) else Ack()
            return Verdict([(connection, self._answer(frame, body))])
        targets = [target for target in self._connections_to(frame.dst) if target != connection]
        self._frames += 1
        self._deliveries += len(targets)
        self._bytes += len(parts[0])
        return Verdict([(target, parts[0]) for target in targets], self._publication(frame))

    def forget_quiet_ports(self, now_s: float) -> None:
        """Most ports belong to commands that have long exited. A live one says hello again."""
        oldest_s = now_s - FORGET_PORT_AFTER_S
        self._ports = {name: port for name, port in self._ports.items() if port.heard_s > oldest_s}

    def report(self) -> BusReport:
        return BusReport(self._frames, self._deliveries, self._bytes, dict(self.refused))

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

    def _answer(self, request: Frame | None, body: Body) -> bytes:
        return encode(Frame(BUS, "bus", "", body, (self.vlan,), request.ref if request else 0))
