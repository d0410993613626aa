"""A scenario's nodes, built from the real cores, and played in virtual time."""

from collections.abc import Sequence
from functools import partial
from math import inf
from pathlib import Path

from gpubus.cluster.local.nodes import ROLES
from gpubus.cluster.scenarios.scenario import Host, Scenario
from gpubus.messages.hosts import Inventory
from gpubus.messages.levels import LEVEL, LEVEL_OF_0_3
from gpubus.messages.members import Member, Roster
from gpubus.model.effects import Effects
from gpubus.model.emulated_gpus import as_offered
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.events import Sink, run_ended
from gpubus.model.units import format_duration
from gpubus.services.client.synthetic.generator import GeneratorCore
from gpubus.services.host import records
from gpubus.services.host.core import HostCore
from gpubus.services.router.core import RouterCore
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.disks import MemoryJournal
from gpubus.sim.ledger import MemoryLedger
from gpubus.sim.machine import Devices, Machine
from gpubus.sim.network import Bus, Node, Weather, World

STALL_S = 1800.0


class Simulation:
    """Builds a node for each member of a scenario, and plans when each starts and stops."""

    def __init__(
        self,
        scenario: Scenario,
        sink: Sink,
        weather: Weather | None = None,
        guests: Sequence[Member] = (),
        journal: MemoryJournal | None = None,
    ) -> None:
        """`guests` are members beyond the scenario's. The caller must add their nodes."""
        self.world = World(sink, weather or Weather())
        self.clock = self.world.clock
        self.journal = journal or MemoryJournal()
        self.config = scenario.scheduler.config()  # The scheduler reads it at each start.
        self.machines: dict[str, Machine] = {}
        self.clients: dict[str, GeneratorCore] = {}
        self.nodes: dict[str, Bus | Node] = {}
        self._scenario = scenario
        self._devices = Devices(self.clock, scenario.work.devices)
        plan = scenario.nodes()
        self._members = [
            Member(
                name=each.name, role=ROLES.get(each.role, "user"), vlans=each.vlans, key=each.name
            )
            for each in plan
            if each.role != "bus"
        ]
        self._roster = Roster(version=0, members=(*self._members, *guests))
        for planned in plan:
            if planned.role == "bus":
                vlan = planned.vlans[0]
                bus = Bus(self.world, planned.name, vlan, self._roster, scenario.link(vlan))
                self.nodes[planned.name] = self.world.buses[vlan] = bus
        builders = {"scheduler": self._scheduler, "router": self._router, "host": self._host}
        for member in self._members:
            self.nodes[member.name] = builders.get(member.role, self._client)(member)
        for name, node in self.nodes.items():
            for start_s, stop_s in scenario.spans(name):
                self.clock.at(start_s, node.start)
                if stop_s < inf:
                    self.clock.at(stop_s, node.stop)

    def watch_for_a_stall(self, ended_before: int | None = None) -> None:
        """Raise an error if two checks in a row find no job running, and none ends between them.

        Otherwise frames that never get through would keep a run with no duration going for ever.
        `ended_before` is how many jobs had ended at the last check, if that one found none running.
        """
        ended = sum(job.finished_at is not None for job in self.journal.jobs.values())
        starts_s = (start_s for name in self.nodes for start_s, _ in self._scenario.spans(name))
        idle = (
            self.clock.now_s > max(starts_s)
            and not any(client.has_more() for client in self.clients.values())
            and not any(machine.running() for machine in self.machines.values())
        )
        if idle and ended == ended_before:
            raise GpubusError(
                f"the run is stuck: by {format_duration(self.clock.now_s)}, no job runs or ends.\n"
                "A VLAN is too slow or lossy for its frames. Mend that, or give a duration."
            )
        wait_s = max(STALL_S, self.clock.now_s / 4)
        self.clock.after(wait_s, self.watch_for_a_stall, ended if idle else None)

    def flush(self) -> None:
        """Record the counts of frames that the buses and routers have yet to report."""
        for node in self.nodes.values():
            if isinstance(node, Bus):
                node.flush()
            else:
                self._flush_router(node)

    def _flush_router(self, node: Node) -> None:
        if isinstance(node.core, RouterCore):
            self.world.record(node.name, node.core.meter.flush(self.clock.now_s))

    def _scheduler(self, member: Member) -> Node:
        journal = self.journal
        return Node(
            self.world,
            member,
            lambda now_s: SchedulerCore(self.config, journal.recover(), journal, now_s),
            persist=journal.commit,
        )

    def _router(self, member: Member) -> Node:
        deny = next(router.deny for router in self._scenario.router if router.name == member.name)
        node: Node = Node(
            self.world,
            member,
            lambda now_s: RouterCore(member, self._roster, deny),
            act=lambda frame: self.world.buses[frame.path[-1]].carry(node, frame),
            on_stop=lambda: self._flush_router(node),
        )
        return node

    def _host(self, member: Member) -> Node:
        settings = next(host for host in self._scenario.host if host.name == member.name)
        machine = self.machines[member.name] = Machine(
            self.clock,
            self._devices,
            self._scenario.work,
            partial(self.world.weather.true_time, member.name),
            gpus=as_offered(member.name, settings.emulated_gpus()),
        )
        ledger = MemoryLedger()

        def new_core(now_s: float) -> HostCore:
            inventory = _inventory(settings, machine)
            if machine.runners_away:
                self.clock.after(0, machine.tell_of_runners, node)
            leases = list(ledger.leases.values())
            return HostCore(member.name, inventory, ledger.spent, leases, archive=ledger)

        def persist(changes: list[records.Change]) -> None:
            ledger.commit(changes)
            for number in machine.runs.keys() - ledger.leases.keys():
                if machine.runs[number].outcome:
                    del machine.runs[number]

        node: Node = Node(
            self.world,
            member,
            new_core,
            persist,
            act=lambda action: machine.act(action, node),
            on_stop=machine.lose_daemon,
        )
        return node

    def _client(self, member: Member) -> Node:
        start_s = self.world.weather.clock_of(member.name, 0.0)
        core = self.clients[member.name] = self._scenario.generator(
            member.name, member.name, start_s
        )
        node = Node(self.world, member, lambda now_s: core)
        if self._scenario.duration is None:
            node.after_step = self._halt_when_all_have_finished
        return node

    def _halt_when_all_have_finished(self, _: Effects) -> None:
        if all(client.finished for client in self.clients.values()):
            self.clock.halt()


def _inventory(host: Host, machine: Machine) -> Inventory:
    return Inventory(
        machine=host.name,
        boot=f"boot{machine.boots}",
        ledger="ledger",
        vlan=host.vlan,
        gpus=as_offered(host.name, host.emulated_gpus()),
        cpu_jobs=host.cpu_jobs,
        beacon_s=host.beacon,
        level=LEVEL_OF_0_3,
        full_level=LEVEL if machine.moves_files else 0,
        lines_up=True,
    )


def check_slots(scenario: Scenario, path: Path) -> None:
    """Refuse a scenario with a host that would look for real GPUs."""
    for host in scenario.host:
        if host.enabled and not host.emulated:
            raise InputError(
                f"{path}: {host.name} has no slots, and a simulation has no real GPUs to find.\n"
                "Give it a number, as in slots = 2."
            )


def simulate(scenario: Scenario, name: str, sink: Sink) -> None:
    """Play a scenario for its duration, or until its clients finish, and give `sink` the events."""
    sink(scenario.opening("simulated", name))
    simulation = Simulation(scenario, sink)
    if scenario.duration is None:
        simulation.watch_for_a_stall()
    simulation.clock.run(scenario.duration or inf)
    simulation.flush()
    sink(run_ended(simulation.clock.now_s))
