"""A host whose ledger can be lost: its daemon, its machine and what is on its disk."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from gpubus.cluster.scenarios.scenario import Work
from gpubus.messages.frames import Frame
from gpubus.messages.hosts import Inventory
from gpubus.messages.joining import RosterHeld
from gpubus.messages.levels import LEVEL, LEVEL_OF_0_3
from gpubus.messages.members import SCHEDULER, Member, Roster
from gpubus.model.effects import Effects, Send
from gpubus.model.emulated_gpus import EmulatedGpu, as_offered
from gpubus.services.host import records
from gpubus.services.host.core import HostCore
from gpubus.services.host.ledger import Essentials
from gpubus.sim.faults.disasters.databases import Ledger
from gpubus.sim.faults.disasters.head import VLAN
from gpubus.sim.faults.work import GPU_BYTES
from gpubus.sim.machine import Devices, Machine
from gpubus.sim.network import Node, World

SAMPLE_EVERY_S = 1.0
STOPS_AFTER_S = 2.5
# What is lost: the ledger; the ledger and its witness; or those and all the host's folders. Or else
# an older copy takes the ledger's place.
Loss = Literal["ledger", "ledger and witness", "everything", "older copy"]


class Host:
    """Does what `GuardedLedger` and the standby's role do around the real core and ledger."""

    def __init__(self, world: World, member: Member, gpus: int, *, is_old: bool) -> None:
        self.name = member.name
        self.is_old = is_old  # It has the level of release 0.3.
        self.gpus = gpus
        self.models: Sequence[str | None] = [None] * gpus  # Of each GPU.
        true_time = partial(world.weather.true_time, member.name)
        self.machine = Machine(world.clock, Devices(world.clock, 0), Work(), true_time)
        self.ledger = Ledger()
        self.standby_roster: Roster | None = None  # Only the standby has one.
        self.node = Node(
            world, member, self._start, self._commit, self._act, self.machine.lose_daemon
        )
        self._clock = world.clock
        self._first_id = self.ledger.first_id  # As in first-ledger.json.
        self._highest_folder = 0  # The highest lease number that has a folder.
        self._older_copy = self.ledger.image()
        self._witnessed: Essentials | None = None  # Set while the ledger is behind its witness.
        self._is_lost = False

    def copy_ledger(self) -> None:
        if not self._is_lost:
            self._older_copy = self.ledger.image()

    def lose(self, loss: Loss) -> None:
        """Lose files. The daemon must be stopped, since one that runs writes them again."""
        if not self._is_lost:
            self._witnessed = self.ledger.essentials()
        if loss == "older copy" and self._witnessed:
            self.ledger = Ledger(self._older_copy)
        else:
            self.ledger = Ledger()
        if loss in ("ledger and witness", "everything"):
            self._witnessed = None
        if loss == "everything":
            self._first_id = self.ledger.first_id
            self._highest_folder = 0
            self._older_copy = self.ledger.image()
        self._is_lost = True

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects()
        for_the_core = []
        for event in events:
            if isinstance(event, Frame) and isinstance(event.body, Roster):
                effects.send.append(Send(SCHEDULER, self._hold(event.body)))
            else:
                for_the_core.append(event)
        effects += self._core.step(for_the_core, now_s)
        return effects

    def _hold(self, roster: Roster) -> RosterHeld:
        held = self.standby_roster
        if held and held.version >= roster.version and held != roster:
            return RosterHeld(version=held.version, roster=held)
        self.standby_roster = roster
        return RosterHeld(version=roster.version)

    def _start(self, now_s: float) -> "Host":
        ledger = self.ledger
        essentials = self._witnessed or Essentials(first_id=self._first_id)
        leases = ledger.open_leases_after(essentials)
        numbers = {lease.number for lease in leases if lease.outcome is None}
        strays = [run for run in self.machine.running() if run.lease.number not in numbers]
        if self._is_lost or strays:
            self.machine.lose_claims(numbers)
            ledger.succeed(essentials, self._highest_folder)
        self._is_lost = False
        self._witnessed = None
        self._core = HostCore(
            self.name, self._inventory(), ledger.spent(), ledger.leases(), archive=ledger
        )
        self._strays = strays
        self._clock.after(0, self._report_on_the_machine, self._core)
        return self

    def _report_on_the_machine(self, core: HostCore) -> None:
        """Tell the core of the runners and the strays, and go on stopping those."""
        if core is not self._core or self.node.core is None:
            return
        self.machine.tell_of_runners(self.node)
        alive = [run for run in self._strays if run.outcome is None]
        self.node.post(records.StraysSampled(tuple(run.lease.number for run in alive)))
        for run in alive:  # A job takes a moment to end.
            self._clock.after(STOPS_AFTER_S, self.machine.stop, run)
        if alive:
            self._clock.after(SAMPLE_EVERY_S, self._report_on_the_machine, core)

    def _inventory(self) -> Inventory:
        ledger = self.ledger
        return Inventory(
            machine=self.name,
            boot=f"boot{self.machine.boots}",
            ledger=ledger.id,
            first_ledger="" if ledger.first_id == ledger.id else ledger.first_id,
            vlan=VLAN,
            gpus=as_offered(self.name, (EmulatedGpu(GPU_BYTES, model) for model in self.models)),
            level=LEVEL_OF_0_3,
            full_level=0 if self.is_old else LEVEL,
            lines_up=True,
        )

    def _commit(self, changes: list[records.Change]) -> None:
        self.ledger.commit(changes)

    def _act(self, action: records.Action) -> None:
        if isinstance(action, records.StartJob):
            self._highest_folder = max(self._highest_folder, action.lease.number)
            self.machine.runs.pop(action.lease.number, None)  # A lost ledger's, which has ended.
        self.machine.act(action, self.node)
