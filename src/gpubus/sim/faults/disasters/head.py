"""A machine that is the head, or would be after a takeover: its disk, its bus and its scheduler."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from gpubus.bus.headship import Headship, proven
from gpubus.messages.epochs import Epoch
from gpubus.messages.frames import Hello
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.members import SCHEDULER, BusAddress, Member, Roster, bus_name
from gpubus.messages.recovery import Rollback
from gpubus.model.choices import SchedulerConfig
from gpubus.model.effects import Effects
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.services.scheduler.journal.changes import Change
from gpubus.services.scheduler.recovery.surroundings import Surroundings, Witnessed
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.sim.faults.disasters.databases import Journal
from gpubus.sim.faults.storm import Storm
from gpubus.sim.network import Bus, Node, World

VLAN = 10
SECRET = "the scheduler's key"
SCHEDULER_MEMBER = Member(name=SCHEDULER, role="scheduler", vlans=(VLAN,), key=SCHEDULER)


class Witness(NamedTuple):
    """The two files outside the home."""

    witnessed: Witnessed | None = None
    roster: Roster | None = None


class HomeCopy(NamedTuple):
    """A head's home at one instant."""

    journal: bytes
    roster: Roster  # The bus's.
    epoch: Epoch
    notice: Rollback | None
    witness: Witness  # No copy has this. It is what a crash of the machine may go back to.
    at_s: float


class Head:
    """Does what the services of a head do around their cores. `storm` is over its own wires."""

    def __init__(self, machine: str, world: World, storm: Storm, config: SchedulerConfig) -> None:
        self.machine = machine
        self.storm = storm
        self.address = BusAddress(vlan=VLAN, endpoint=machine, publish_endpoint="", key="bus")
        self.journal = Journal()
        self.headship = Headship(Epoch(), self.address, SECRET)
        self.witness = Witness()
        self.notice: Rollback | None = None
        self.bus: Bus | None = None  # Each start makes another, so no frame outlives a stop.
        self.on_commit: Callable[[Head, Sequence[Change]], None] = lambda head, changes: None
        self._bus_roster = Roster()
        self._boots = 1
        self._runs = count(1)
        self._config = config
        self._world = world.under(storm)
        self.scheduler = Node(self._world, SCHEDULER_MEMBER, self._new_core, self._commit)
        self.scheduler.after_step = self._write_witness

    def state(self) -> ClusterState | None:
        core = self.scheduler.core
        return core.state if isinstance(core, SchedulerCore) else None

    def jobs(self) -> list[Job]:
        """Return all the jobs in the journal."""
        return [*self.journal.finished(Selection(), 0), *self.journal.recover().unfinished]

    def bus_roster(self) -> Roster:
        return self.bus.roster if self.bus else self._bus_roster

    def is_fenced(self) -> bool:
        return self.headship.successor is not None

    def start(self) -> None:
        if self.is_fenced():
            return
        if self.bus is None:
            self.bus = Bus(self._world, bus_name(VLAN), VLAN, self._bus_roster, None, self.headship)
            self.bus.start()
            self.scheduler.plug_into(self.bus)
        self.scheduler.start()

    def stop(self) -> None:
        self.scheduler.stop()
        if self.bus:
            self.scheduler.unplug()
            self._bus_roster = self.bus.roster
            self.bus.stop()
            self.bus = None

    def reboot(self, witness: Witness) -> None:
        """Crash the machine. Its witness was never synced, and is now as given."""
        self.stop()
        self._boots += 1
        self.witness = witness

    def ask_at(self, other: "Head") -> None:
        """Show this head's epoch to another head, and hear that one's."""
        hello = Hello(epoch=self.headship.epoch, only_asks=True)
        answer = other.bus.ask(SCHEDULER_MEMBER, hello) if other.bus else None
        if answer and answer.epoch:
            self.headship.hear(answer.epoch)

    def copy(self) -> HomeCopy:
        return HomeCopy(
            journal=self.journal.image(),
            roster=self.bus_roster(),
            epoch=self.headship.epoch,
            notice=self.notice,
            witness=self.witness,
            at_s=self._world.clock.now_s,
        )

    def found(self, roster: Roster, epoch_number: int = 0) -> None:
        """Begin as the head of a cluster with these members."""
        self.journal.commit([roster])
        self._bus_roster = roster
        self._begin_epoch(epoch_number)

    def copy_journal_back(self, copy: HomeCopy) -> None:
        """Replace only the journal. The bus goes on, with the frames that are on their way."""
        self.scheduler.stop()
        self.journal = Journal(copy.journal)

    def copy_home_back(self, copy: HomeCopy) -> None:
        self.stop()
        self.journal = Journal(copy.journal)
        self._bus_roster = copy.roster
        self.notice = copy.notice
        self.headship = Headship(copy.epoch, self.address, SECRET)

    def restore(self, copy: HomeCopy, epoch_number: int) -> None:
        """Do as `gpubus restore` does in the head's own home, which keeps its bus's roster."""
        self.stop()
        self.journal = Journal(copy.journal)
        self.notice = Rollback(cause="restore")
        self._begin_epoch(epoch_number)

    def take_over(self, copy: HomeCopy, held: Roster, epoch_number: int) -> None:
        """Do as `gpubus takeover` does. `held` is the roster that the standby has on its disk."""
        self.journal = Journal(copy.journal)
        self.notice = Rollback(cause="takeover")
        rosters = (held, self.journal.recover().roster, copy.roster)
        newest = max(rosters, key=lambda roster: roster.version)
        roster = newest._replace(
            version=newest.version + 1,
            members=tuple(
                each._replace(joined=each.name != self.machine) if each.role == "host" else each
                for each in newest.members
            ),
            buses=(self.address,),
            standby=None,
            standby_ended=newest.standby.since if newest.standby else newest.standby_ended,
        )
        self.found(roster, epoch_number)

    def _begin_epoch(self, number: int) -> None:
        began_at = self._world.clock.now_s
        epoch = Epoch(number=number, began_at=began_at, buses=(self.address,), place=self.machine)
        self.headship = Headship(proven(epoch, SECRET), self.address, SECRET)

    def _new_core(self, now_s: float) -> SchedulerCore:
        surroundings = Surroundings(
            secret=SECRET.encode(),
            run=f"{self.machine} {next(self._runs)}",
            machine=self.machine,
            boot=f"boot{self._boots}",
            notice=self.notice,
            witnessed=self.witness.witnessed,
            witnessed_roster=self.witness.roster,
            epoch=self.headship.epoch.number,
        )
        recovered = self.journal.recover()
        return SchedulerCore(self._config, recovered, self.journal, now_s, surroundings)

    def _commit(self, changes: list[Change]) -> None:
        self.on_commit(self, changes)
        self.journal.commit(changes)
        if not self.storm.crashes(self.scheduler):
            self.notice = None
            self._write_witness()

    def _write_witness(self, _: Effects | None = None) -> None:
        core = self.scheduler.core
        if isinstance(core, SchedulerCore) and (witnessed := core.recovery.witnessed()):
            self.witness = Witness(witnessed, core.state.roster)
