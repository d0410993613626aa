"""The core of a VlanBus: checks each frame, and decides where it goes.

A frame arrives with the key that its connection was admitted under. The switch checks that the
frame names that key's member as its source, and that the member's role may send its kind. It then
learns, as an Ethernet switch does, that the source's address is on that connection. A host
also sends its jobs' frames, and takes their answers: see `messages/job_keys.py`.

A head's switch also has a `Headship`. It tells each port the epoch, and once a port has shown it a
newer one, it never switches another frame: see `messages/epochs.py`.

A frame for the bus itself is answered here. Any other goes to its addressee's connection, or to
every router if the addressee is on another VLAN. The result is a Verdict, which `server.py` or the
simulator carries out.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple

from gpubus.bus.directory import INSTANCE_BYTES, Directory, held_against
from gpubus.bus.headship import Headship
from gpubus.bus.link import Link
from gpubus.bus.meter import Meter
from gpubus.bus.roles import MAY_SEND
from gpubus.bus.topics import parties, public_part, topic
from gpubus.messages.bundles import frames_in
from gpubus.messages.codec import BadFrame, decode, encode
from gpubus.messages.epochs import Epoch
from gpubus.messages.frames import (
    KIND_OF,
    Ack,
    Beacon,
    Body,
    BusQuery,
    BusReport,
    Frame,
    Hello,
    Refused,
)
from gpubus.messages.job_keys import JobAddress, port_address
from gpubus.messages.members import (
    BUS,
    EVERYONE,
    MANY_PORTS,
    Member,
    Role,
    Roster,
    bus_name,
    is_name,
    member_of,
)
from gpubus.messages.streams import Packet
from gpubus.model.effects import Note, warning

FORGET_PORT_AFTER_S = 60.0
PORT_HELD_S = 12.0  # A live port says hello more than twice in this time.
REMEMBERED_FRAMES = 2**15
GUESTS = ("invitee", "run")  # They hear only what is addressed to them.
# Two special times of a frame's arrival. They compare with real times as their names suggest.
AT_ONCE = -inf  # With no emulated link, nothing holds a frame.
NEVER = inf  # What an emulated link gives for a frame that it loses.


class Delivery(NamedTuple):
    """A frame on one connection, on its way in or out."""

    connection: bytes
    frame: Frame
    data: bytes  # The frame, encoded.


class Verdict(NamedTuple):
    """What the bus must do about one frame."""

    deliveries: Sequence[Delivery] = ()
    publication: tuple[bytes, bytes] | None = None  # A topic and the data.
    notes: Sequence[Note] = ()
    at_s: float = AT_ONCE  # An emulated link holds the deliveries and the publication until then.
    roster: Roster | None = None  # To be on disk before the deliveries are made.
    evicts: bool = False  # A key has lost its place, and may be among the subscribers.
    epoch: Epoch | None = None  # A newer one, to be on disk before the deliveries are made.


class _Port(NamedTuple):
    connection: bytes
    key: str
    heard_s: float


def _port_of_source(frame: Frame) -> tuple[str, Role]:
    """Return the address and the role of the port that sent a frame. A job's is its host's."""
    if frame.role != "job":
        return frame.src, frame.role
    job = JobAddress.from_text(frame.src)
    if job is None:
        raise BadFrame("forged", "its source is not a job's address")
    return job.host, "host"


class Switch:
    def __init__(
        self,
        vlan: int,
        roster: Roster,
        origin_s: float = 0.0,
        link: Link | None = None,
        headship: Headship | None = None,  # None for a bus that runs beside a router.
    ) -> None:
        self.vlan = vlan
        self.headship = headship
        self.refused: Counter[str] = Counter()
        self.subscriptions: set[bytes] = set()
        self.takes_bundles: set[bytes] = set()  # Connections.
        # Only the sockets can tell whether a delivery would find anyone there.
        self.reaches: Callable[[Delivery], bool] = lambda delivery: True
        self._ports: dict[str, _Port] = {}
        # The sources and serials of the frames that routers brought. When the first set is full it
        # replaces the second, so that the oldest are forgotten.
        self._carried: set[tuple[str, int]] = set()
        self._carried_before: set[tuple[str, int]] = set()
        self._link = link
        self._meter = Meter("traffic", origin_s, vlan=vlan)
        self._frames = self._bytes = 0
        self._follow(roster)

    def _follow(self, roster: Roster) -> None:
        """Take a roster, and forget the ports whose keys it no longer admits."""
        self.roster = roster
        self._directory = Directory(roster)
        self._by_key = self._directory.admitted_on(self.vlan)
        self._routers = [m.name for m in self._by_key.values() if m.role == "router"]
        self._ports = {name: port for name, port in self._ports.items() if port.key in self._by_key}

    def admits(self, key: str, *, to_subscribe: bool) -> bool:
        member = self._by_key.get(key)
        return member is not None and not (to_subscribe and member.role in GUESTS)

    def hears_from(self, name: str, now_s: float) -> bool:
        """Return whether the named node has a live port on this bus."""
        port = self._ports.get(name)
        return port is not None and now_s - port.heard_s <= PORT_HELD_S

    def refuse(self, refusal: BadFrame) -> list[Note]:
        """Count a refusal, and return a warning about it now and then."""
        self.refused[refusal.cause] += 1
        count = self.refused[refusal.cause]
        if count.bit_count() > 1:  # The 1st, 2nd, 4th, 8th...: a flood cannot fill the log.
            return []
        return [warning("refused", cause=refusal.cause, detail=str(refusal), count=count)]

    def on_message(
        self, connection: bytes, key: str, parts: Sequence[bytes], now_s: float
    ) -> list[Verdict]:
        """Return a verdict on each frame of a message that came under `key`."""
        try:
            if len(parts) != 1:
                raise BadFrame("malformed", "a frame is one message part")
            frames = frames_in(parts[0])
        except BadFrame as refusal:
            return [self._turn_away(connection, None, refusal)]
        return [self._on_data(connection, key, data, now_s) for data in frames]

    def _on_data(self, connection: bytes, key: str, data: bytes, now_s: float) -> Verdict:
        try:
            frame = decode(data)
        except BadFrame as refusal:
            return self._turn_away(connection, None, refusal)
        return self.on_frame(Delivery(connection, frame, data), key, now_s)

    def on_frame(self, arrival: Delivery, key: str, now_s: float) -> Verdict:
        """Return the verdict on one frame, which arrived on a connection admitted under `key`."""
        connection = arrival.connection
        frame = arrival.frame
        if self.headship and self.headship.successor:
            return Verdict()
        try:
            sender = self._check(frame, key)
            if isinstance(frame.body, Hello) and frame.body.only_asks:
                return self._on_hello(connection, frame, frame.body)
            self._check_for_a_twin(frame.src, sender, connection, now_s)
        except BadFrame as refusal:
            return self._turn_away(connection, frame, refusal)
        if member_of(frame.src) == sender.name and frame.role != "job":
            self._ports[frame.src] = _Port(connection, key, now_s)
        elif self._has_carried(frame):  # The frame is another's: a router or a host has carried it.
            return Verdict()
        if isinstance(frame.body, Roster) and frame.dst == bus_name(self.vlan):
            return self._on_roster(frame, frame.body)
        if isinstance(frame.body, BusQuery) and frame.dst == bus_name(self.vlan):
            return Verdict(self._answer_afar(frame, self.report()))
        if isinstance(frame.body, BusQuery) and frame.dst == BUS:
            return Verdict(
                [self._answer(connection, frame, self.report())], notes=self.flush(now_s)
            )
        if frame.dst == BUS and isinstance(frame.body, Hello) and frame.body.bundles:
            self.takes_bundles.add(connection)
            return self._on_hello(connection, frame, frame.body)
        if frame.dst == BUS:
            return Verdict([self._answer(connection, frame, Ack())])
        if isinstance(frame.body, Packet) and not self._directory.vlans_of(frame.dst):
            gone = Refused(message=f"{member_of(frame.dst)} is no longer a member of the cluster.")
            return Verdict([self._answer(connection, frame, gone)])  # This closes the tunnel.
        at_s = self._link.arrival_s(frame, len(arrival.data), now_s) if self._link else AT_ONCE
        if at_s == NEVER:
            return Verdict(notes=self._count(arrival, now_s, deliveries=0, lost=True))
        deliveries = self._deliveries_of(arrival)
        notes = self._count(arrival, now_s, deliveries=len(deliveries), lost=False)
        return Verdict(deliveries, publication=self._publication(frame), notes=notes, at_s=at_s)

    def _on_hello(self, connection: bytes, frame: Frame, hello: Hello) -> Verdict:
        """Answer with the epoch and the standby's addresses, unless the hello fences this head."""
        headship = self.headship
        newer = hello.epoch if headship and hello.epoch and headship.hear(hello.epoch) else None
        if headship and headship.successor:
            return Verdict(epoch=newer)
        answer = self._own_hello()._replace(bundles=hello.bundles)
        return Verdict([self._answer(connection, frame, answer)], epoch=newer)

    def _own_hello(self) -> Hello:
        if self.headship is None:
            return Hello(bundles=True)
        standby = self.roster.standby.buses if self.roster.standby else ()
        return Hello(bundles=True, epoch=self.headship.epoch, standby=standby)

    def _has_carried(self, frame: Frame) -> bool:
        """Remember a router's frame, and return whether it has come before.

        In a ring a frame comes by every way that is open, and only its first copy counts.
        """
        if not frame.serial:
            return False
        mark = (frame.src, frame.serial)
        if mark in self._carried or mark in self._carried_before:
            return True
        if len(self._carried) >= REMEMBERED_FRAMES:
            self._carried_before = self._carried
            self._carried = set()
        self._carried.add(mark)
        return False

    def _on_roster(self, frame: Frame, roster: Roster) -> Verdict:
        # A run's key cannot subscribe, so its removal is no reason to drop the subscribers.
        admitted = {key for key in self._by_key if self._by_key[key].role != "run"}
        is_new = roster.version > self.roster.version
        told = self._own_hello()
        if is_new:
            self._follow(roster)
        deliveries = self._answer_afar(frame, held_against(roster, self.roster))
        if (news := self._own_hello()) != told:  # The head may die before a port's next hello.
            connections = [port.connection for port in self._ports.values()]
            deliveries += [self._answer(each, None, news) for each in connections]
        evicts = not admitted <= self._by_key.keys()
        return Verdict(deliveries, roster=roster if is_new else None, evicts=evicts)

    def _deliveries_of(self, arrival: Delivery) -> list[Delivery]:
        source = arrival.connection
        frame = arrival.frame
        targets = self._connections_to(frame.dst)
        # Only a job and its own host share a connection, and have something to say to each other.
        if source in targets and frame.role != "job" and port_address(frame.dst) == frame.dst:
            targets = [target for target in targets if target != source]
        deliveries = [Delivery(target, frame, arrival.data) for target in targets]
        if self._link and self._link.model.flood:
            public = public_part(frame)
            data = arrival.data if public is frame else encode(public)
            others = [c for c in self._connections_to(EVERYONE) if c != source and c not in targets]
            deliveries += [Delivery(other, public, data) for other in others]
        return deliveries

    def _count(self, arrival: Delivery, now_s: float, *, deliveries: int, lost: bool) -> list[Note]:
        notes = self._meter.turn(now_s)
        frame = arrival.frame
        size_bytes = len(arrival.data)
        counts = self._meter.counts
        counts["frames"] += 1
        counts["deliveries"] += deliveries
        counts["bytes"] += 0 if lost else size_bytes
        counts["lost"] += 1 if lost else 0
        counts["kinds", KIND_OF[type(frame.body)]] += 1
        if isinstance(frame.body, Beacon) and len(frame.path) == 1:
            counts["beacons", frame.src] += 1
        self._frames += 1
        self._bytes += size_bytes
        return notes

    def _turn_away(self, connection: bytes, frame: Frame | None, refusal: BadFrame) -> Verdict:
        refused = Refused(message=f"the bus of VLAN {self.vlan} refused a frame: {refusal}.")
        return Verdict([self._answer(connection, frame, refused)], notes=self.refuse(refusal))

    def flush(self, now_s: float) -> list[Note]:
        """Return a note of the traffic that no note has told of yet."""
        return self._meter.flush(now_s)

    def forget(self, connection: bytes) -> None:
        self._ports = {n: port for n, port in self._ports.items() if port.connection != connection}

    def forget_quiet_ports(self, now_s: float) -> None:
        """Forget ports that have stopped saying hello. Most were commands' that have exited."""
        oldest_s = now_s - FORGET_PORT_AFTER_S
        self._ports = {name: port for name, port in self._ports.items() if port.heard_s > oldest_s}
        self.takes_bundles &= {port.connection for port in self._ports.values()}

    def report(self) -> BusReport:
        return BusReport(frames=self._frames, refused=dict(self.refused), size_bytes=self._bytes)

    def _check(self, frame: Frame, key: str) -> Member:
        """Return the member whose key sent the frame, or raise BadFrame if it may not send it."""
        sender = self._by_key.get(key)
        if sender is None:
            raise BadFrame("stranger", "its key is not a member's, or was revoked")
        address, role = _port_of_source(frame)
        name, slash, suffix = address.partition("/")
        # A router is trusted with the frames that it carries: their own bus checked them.
        carried = sender.role == "router" and len(frame.path) > 1
        source = self._directory.member(name) if carried else sender
        if source is None:
            raise BadFrame("stranger", "its source is not a member, or was revoked")
        # A frame of the sender's own starts on this VLAN. One that a router carries ends on it.
        checked_path = frame.path[-1:] if carried else frame.path
        if (
            (name, role) != (source.name, source.role)
            or (slash and (source.role not in MANY_PORTS or not is_name(suffix)))
            or checked_path != (self.vlan,)
        ):
            raise BadFrame("forged", f"it does not name {sender.name}, whose key sent it")
        kind = type(frame.body)
        if kind not in MAY_SEND[frame.role]:
            raise BadFrame("role", f"the role {frame.role} may not send {KIND_OF[kind]}")
        if frame.dst == EVERYONE and source.role != "scheduler":
            raise BadFrame("role", "only the scheduler may address everyone")
        if source.role == "run" and member_of(frame.dst) not in (name, BUS):
            raise BadFrame("role", "a run's key may address only that run")
        return sender

    def _check_for_a_twin(self, src: str, sender: Member, connection: bytes, now_s: float) -> None:
        """Refuse a second process that uses an address while the first is still connected."""
        port = self._ports.get(src)
        if port is None or member_of(src) != sender.name:
            return
        is_same_port = port.connection[:INSTANCE_BYTES] == connection[:INSTANCE_BYTES]
        if is_same_port or now_s - port.heard_s > PORT_HELD_S:
            return
        if self.reaches(self._answer(port.connection, None, Ack())):
            raise BadFrame("twin", f"another {sender.role} is already serving as {src}")

    def _connections_to(self, address: str) -> list[bytes]:
        if address == EVERYONE:
            ports = self._ports.values()
            return [p.connection for p in ports if self._by_key[p.key].role not in GUESTS]
        address = port_address(address)
        vlans = self._directory.vlans_of(address)
        addresses: Iterable[str] = self._routers if vlans and self.vlan not in vlans else [address]
        return [self._ports[name].connection for name in addresses if name in self._ports]

    def _publication(self, frame: Frame) -> tuple[bytes, bytes] | None:
        """Return the topic and data to publish, for a lifecycle frame, if anyone subscribes."""
        if not self.subscriptions:
            return None
        vlans = [vlan for name in parties(frame) for vlan in self._directory.vlans_of(name)[:1]]
        if not vlans:
            return None
        # A frame that only passes through, to or from the scheduler, keeps its own VLAN's topic.
        vlan = self.vlan if self.vlan in vlans else vlans[0]
        try:
            return topic(vlan, frame), encode(public_part(frame), whole=True)
        except BadFrame:  # Spelling out its defaults took it past the size limit.
            return None

    def _answer(self, connection: bytes, request: Frame | None, body: Body) -> Delivery:
        frame = Frame(
            src=BUS,
            role="bus",
            dst=request.src if request and request.role == "job" else "",
            body=body,
            path=(self.vlan,),
            ref=request.ref if request else 0,
        )
        return Delivery(connection, frame, encode(frame))

    def _answer_afar(self, request: Frame, body: Body) -> list[Delivery]:
        """Answer a frame that was addressed to this bus by name, perhaps through a router."""
        frame = Frame(
            src=request.dst,
            role="bus",
            dst=request.src,
            body=body,
            path=(self.vlan,),
            ref=request.ref,
        )
        return [Delivery(to, frame, encode(frame)) for to in self._connections_to(request.src)]
