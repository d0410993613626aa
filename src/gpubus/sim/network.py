"""The virtual shell around a core, and the virtual wires around a bus's Switch.

A `Node` stands in for a service's process, and a `Bus` for a VLAN's server. Both run the real code,
on the clock of one `World`. Every frame and every effect passes through the world's `Weather`,
which is how the fault simulation loses frames and crashes nodes.
"""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import count
from math import inf
from typing import Any

from gpubus.bus.headship import Headship
from gpubus.bus.link import Link
from gpubus.bus.switch import Delivery, Switch
from gpubus.messages.codec import decode, encode
from gpubus.messages.frames import Frame, Hello
from gpubus.messages.members import BUS, Member, Roster
from gpubus.model.effects import Core, Effects, LinkUp, Note, Send, note
from gpubus.model.events import Sink, event_of
from gpubus.sim.clock import Clock


class Weather:
    """Decides what goes wrong in a run. In this base class nothing does."""

    tests_the_codec = False  # Whether each frame that arrives is one that was decoded.

    def copies(self, node: str, vlan: int, delivery: Delivery) -> Sequence[tuple[float, Frame]]:
        """Return the copies of a frame that cross between a node and its bus, with their delays."""
        return ((0.0, delivery.frame),)

    def clock_of(self, node: str, now_s: float) -> float:
        """Return what the node's own clock reads at the true time `now_s`."""
        return now_s

    def true_time(self, node: str, clock_s: float) -> float:
        """Return the true time at which the node's own clock reads `clock_s`."""
        return clock_s

    def crashes(self, node: "Node") -> bool:
        """Perhaps stop the node before its next effect, and return whether it was stopped."""
        return False


class World:
    """What all the nodes of a run share: the clock, the weather, the buses and the events' sink."""

    def __init__(self, sink: Sink, weather: Weather) -> None:
        self.clock = Clock()
        self.weather = weather
        self.buses: dict[int, Bus] = {}  # By VLAN.
        self._sink = sink

    def under(self, weather: Weather) -> "World":
        """Return a part of this world that has a weather of its own."""
        part = copy(self)
        part.weather = weather
        return part

    def record(self, node: str, notes: Sequence[Note]) -> None:
        for each in notes:
            # Only a period's counts are dated back; a node's own clock may be wrong.
            at_s = each.at_s if each.routine and each.at_s is not None else self.clock.now_s
            self._sink(event_of(each, node, at_s))


class Bus:
    """One VLAN: the real Switch, and a wire to each node. It has no Switch while it is stopped."""

    def __init__(
        self,
        world: World,
        name: str,
        vlan: int,
        roster: Roster,
        link: Link | None = None,
        headship: Headship | None = None,
    ) -> None:
        self.name = name
        self.vlan = vlan
        self.roster = roster  # As it is on the bus's disk.
        self.nodes: dict[bytes, Node] = {}  # By connection.
        self._world = world
        self._link = link
        self._headship = headship
        self._switch: Switch | None = None

    def start(self) -> None:
        if self._switch is None:
            self._switch = Switch(self.vlan, self.roster, 0.0, self._link, self._headship)
            for node in self.nodes.values():
                self.connect(node)

    def stop(self) -> None:
        self.flush()
        self._switch = None

    def flush(self) -> None:
        """Record the counts of frames that the Switch has yet to report."""
        if self._switch:
            self._world.record(self.name, self._switch.flush(self._world.clock.now_s))

    def connect(self, node: "Node") -> None:
        if self._switch and node.core:
            hello = Frame(src=node.name, role=node.role, dst=BUS, body=Hello(), path=(self.vlan,))
            self._switch.on_frame(Delivery(node.connection, hello, b""), node.name, 0)
            node.post(LinkUp(self.vlan))

    def ask(self, member: Member, hello: Hello) -> Hello | None:
        """Return the Switch's answer to a scout's hello, or None if it gives none."""
        if self._switch is None:
            return None
        frame = Frame(src=member.name, role=member.role, dst=BUS, body=hello, path=(self.vlan,))
        verdict = self._switch.on_frame(Delivery(b"scout", frame, b""), member.key, 0)
        answers = (delivery.frame.body for delivery in verdict.deliveries)
        return next((answer for answer in answers if isinstance(answer, Hello)), None)

    def disconnect(self, node: "Node") -> None:
        if self._switch:
            self._switch.forget(node.connection)

    def carry(self, node: "Node", frame: Frame) -> None:
        """Take a frame along the wire from a node to the Switch."""
        data = encode(frame)
        if self._world.weather.tests_the_codec:
            frame = decode(data)
        sent = Delivery(node.connection, frame, data)
        for delay_s, each in self._world.weather.copies(node.name, self.vlan, sent):
            if delay_s:
                self._world.clock.after(delay_s, self._switch_frame, node, each, sent.data)
            else:
                self._switch_frame(node, each, sent.data)

    def _switch_frame(self, source: "Node", frame: Frame, data: bytes) -> None:
        """Switch a frame, and start it along the wire to each node that it is for."""
        if (switch := self._switch) is None or source.connection not in self.nodes:
            return
        clock, weather = self._world.clock, self._world.weather
        sent = Delivery(source.connection, frame, data)
        verdict = switch.on_frame(sent, source.name, clock.now_s)
        self._world.record(self.name, verdict.notes)
        self.roster = verdict.roster or self.roster
        leaves_s = max(verdict.at_s, clock.now_s)
        for delivery in verdict.deliveries:
            node = self.nodes[delivery.connection]
            if delivery.frame.is_for(node.name, node.role):
                for delay_s, each in weather.copies(node.name, self.vlan, delivery):
                    clock.at(leaves_s + delay_s, self._deliver, switch, node, each)

    def _deliver(self, switch: Switch, node: "Node", frame: Frame) -> None:
        # A bus that stops takes the frames on its wire with it, and so does a node that leaves.
        if switch is self._switch and node.connection in self.nodes:
            node.post(frame)


class Node:
    """Steps a core once for all the events of an instant, and carries out its effects.

    Each start makes a new core with `new_core`. So only what went to `persist` outlives a stop.
    """

    def __init__(
        self,
        world: World,
        member: Member,
        new_core: Callable[[float], Core],
        persist: Callable[[list[Any]], None] = lambda changes: None,
        act: Callable[[Any], None] = lambda action: None,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = member.name
        self.role = member.role
        self.connection = member.name.encode()
        self.core: Core | None = None  # None while the node is stopped.
        self.after_step: Callable[[Effects], None] = lambda effects: None
        self._world = world
        self._vlans = member.vlans
        self._new_core = new_core
        self._persist = persist
        self._act = act
        self._on_stop = on_stop
        self._inbox: list[object] = []
        self._serials = count(2**31)  # So that they take as many bytes as a real port's.
        self._is_step_planned = False
        self._timer_at_s = inf
        self._buses: dict[int, Bus] = {}  # By VLAN.
        for vlan in member.vlans:
            if vlan in world.buses:
                self.plug_into(world.buses[vlan])

    def plug_into(self, bus: Bus) -> None:
        self._buses[bus.vlan] = bus
        bus.nodes[self.connection] = self
        bus.connect(self)

    def unplug(self) -> None:
        for bus in self._buses.values():
            bus.disconnect(self)
            del bus.nodes[self.connection]
        self._buses = {}

    def start(self) -> None:
        if self.core is None:
            self.core = self._new_core(
                self._world.weather.clock_of(self.name, self._world.clock.now_s)
            )
            self._wake()
            for bus in self._buses.values():
                bus.connect(self)

    def stop(self) -> None:
        if self.core:
            self._on_stop()
            self.core = None
            self._inbox = []
            self._timer_at_s = inf
            for bus in self._buses.values():
                bus.disconnect(self)
            self._world.record(self.name, [note("stopped")])

    def post(self, event: object) -> None:
        """Give the core an event in its next step. A stopped node misses it."""
        if self.core:
            self._inbox.append(event)
            self._wake()

    def send(self, send: Send) -> None:
        vlan = self._vlans[0]
        if self.core and vlan in self._buses:
            frame = Frame(
                src=self.name,
                role=self.role,
                dst=send.dst,
                body=send.body,
                path=(vlan,),
                ref=send.ref,
                serial=next(self._serials),
            )
            self._buses[vlan].carry(self, frame)

    def _wake(self) -> None:
        if not self._is_step_planned:
            self._is_step_planned = True
            self._world.clock.after(0, self._step)

    def _timer_fired(self, at_s: float) -> None:
        if at_s == self._timer_at_s:
            self._timer_at_s = inf
            self._wake()

    def _step(self) -> None:
        self._is_step_planned = False
        if self.core is None:
            return
        world = self._world
        events = self._inbox
        self._inbox = []
        effects = self.core.step(events, world.weather.clock_of(self.name, world.clock.now_s))
        if not self._carry_out(effects):
            return
        world.record(self.name, effects.notes)
        self.after_step(effects)
        if effects.wake_at_s < inf:
            at_s = world.weather.true_time(self.name, effects.wake_at_s)
            if at_s < self._timer_at_s:
                self._timer_at_s = at_s
                world.clock.at(at_s, self._timer_fired, at_s)

    def _carry_out(self, effects: Effects) -> bool:
        """Carry out the effects in the real shell's order. Return False if the node crashed."""
        crashes = self._world.weather.crashes
        if effects.persist:
            if crashes(self):
                return False
            self._persist(effects.persist)
            if self.core is None:
                return False
        for action in effects.act:
            if crashes(self):
                return False
            self._act(action)
        for send in effects.send:
            if crashes(self):
                return False
            self.send(send)
        return True
