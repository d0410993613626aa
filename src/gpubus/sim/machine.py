"""A host's machine in virtual time: a stand-in for its workshops, its keepers and its GPUs.

A `Machine` takes the same actions from a host's core as a real workshop does, and gives back the
same events. Its running jobs outlive the simulated daemon, as real keepers do, and end at a reboot.
The package `files/` has all that it does with a snapshot job's files.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

from gpubus.bus.calls import Caller, Operation
from gpubus.cluster.scenarios.scenario import Work as Costs
from gpubus.messages.copies import Copy
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.hosts import Gpu
from gpubus.messages.outcomes import Metrics, Outcome, Start, Work
from gpubus.model import synthetic_speeds
from gpubus.model.errors import GpubusError
from gpubus.model.timing import duration_s
from gpubus.services.host import records
from gpubus.services.host.workshop.facts import REF_BITS
from gpubus.services.host.workshop.files.layers import Hopeless
from gpubus.sim.clock import Clock
from gpubus.sim.driver import Driver
from gpubus.sim.files.disk import MemoryDisk, folder_name
from gpubus.sim.files.folders import Files, MemoryFolder
from gpubus.sim.files.workshop import MemoryWorkshop
from gpubus.sim.network import Node

WARM = Start(warm=True)
FENCED = Outcome(cause="fenced", detail="its lease was not renewed in time")
RECORDS_LOST = Outcome(cause="fault", detail="its host lost its records")
GANG_PORT = 29500
FLAKY = (b"flaky",)  # A command that fails until its third attempt.
SAVE_EVERY_S = 2.0
BUILD_S = 4.0
BROKEN = b"broken.txt"  # A requirements file whose build fails.
NOT_INSTALLED = "its requirements could not be installed"


class Devices:
    """The processors on which jobs compute. With more jobs than processors, all slow down alike.

    With a `count` of 0 there is no limit, and no job slows another.
    """

    def __init__(self, clock: Clock, count: int) -> None:
        self._clock = clock
        self._count = count
        self._left_s: dict[Callable[[], None], float] = {}  # Each job's work, by its callback.
        self._since_s = 0.0  # When `_left_s` was last brought up to date.
        self._plan = 0  # This numbers the timers, so that one that has been replaced does nothing.

    def compute(self, work_s: float, done: Callable[[], None]) -> None:
        """Call `done` once work that would take `work_s` at full speed is finished."""
        if self._count:
            self._catch_up()
            self._left_s[done] = work_s
            self._plan_next()
        else:
            self._clock.after(work_s, done)

    def _speed(self) -> float:
        return min(self._count / max(len(self._left_s), 1), 1)

    def _catch_up(self) -> None:
        done_s = (self._clock.now_s - self._since_s) * self._speed()
        self._left_s = {done: left_s - done_s for done, left_s in self._left_s.items()}
        self._since_s = self._clock.now_s

    def _plan_next(self) -> None:
        self._plan += 1
        if self._left_s:
            done, left_s = min(self._left_s.items(), key=lambda item: item[1])
            self._clock.after(left_s / self._speed(), self._finish, done, self._plan)

    def _finish(self, done: Callable[[], None], plan: int) -> None:
        if plan == self._plan:
            self._catch_up()
            del self._left_s[done]
            self._plan_next()
            done()


@dataclass(eq=False, slots=True)
class Run:
    """One lease's job, with what its keeper and its folder would know of it."""

    lease: records.LeaseRecord
    grant: LeaseGrant
    started_s: float = 0.0
    outcome: Outcome | None = None
    ended_s: float = 0.0
    daemon: Callable[[object], None] | None = None  # Takes its events, while a daemon follows it.
    folder: MemoryFolder | None = None  # Once a snapshot job has started.
    until_s: float = -inf  # With failover: when its term ends.
    is_stopping: bool = False
    metrics: Metrics | None = None  # The last that it has reported.

    def rank_number(self) -> int:
        return self.grant.rank.number if self.grant.rank else 0


class _Preparation(NamedTuple):
    run: Run
    operation: Operation[None]


class Machine:
    """One host's jobs. `true_time` turns a time by the host's skewed clock into the world's."""

    def __init__(
        self,
        clock: Clock,
        devices: Devices,
        costs: Costs,
        true_time: Callable[[float], float],
        gpus: Iterable[Gpu] = (),
    ) -> None:
        self.boots = 1
        self.runs: dict[int, Run] = {}  # By lease number, until the host has settled the lease.
        self.disk = MemoryDisk()
        self.moves_files = False  # Without this, the host reports the level of release 0.3.
        self.on_checkpoint: Callable[[Copy, Files], None] = lambda copy, files: None
        self.runners_away: set[str] = set()  # The users whose runner here is not running.
        self.on_ready: Callable[[Run], None] = lambda run: None
        self.on_start: Callable[[Run], None] = lambda run: None
        self.on_build: Callable[[Run], None] = lambda run: None
        # Returns True for a job that has just started, if its own code will call `end` for it.
        self.play_elsewhere: Callable[[Run], bool] = lambda run: False
        self._clock = clock
        self._devices = devices
        self._costs = costs
        self._true_time = true_time
        self._models = {gpu.index: gpu.model_name() for gpu in gpus}
        self._lost_claims: set[int] = set()
        self._environments: set[bytes | None] = {None}  # Those that are built, by their files.
        # These die with the daemon.
        self._preparing: dict[int, _Preparation] = {}
        self._steers: dict[int, records.UpdateGate] = {}
        self._errands: Driver | None = None
        self._workshop: MemoryWorkshop | None = None
        self._slots = count(1)

    def act(self, action: records.Action, daemon: Node) -> None:
        match action:
            case records.StartJob(lease=lease, grant=grant):
                run = Run(lease, grant, daemon=daemon.post)
                self._take_on(lease, daemon)
                if grant.spec.snapshot or grant.spec.requirements or lease.is_gated():
                    self._begin_preparing(run, daemon)
                else:
                    self._start(run)
            case records.StopJob(lease=lease) if lease.number in self.runs:
                self.stop(self.runs[lease.number])
            case records.StopJob(lease=lease) if self._errands and lease.number in self._preparing:
                self._errands.abandon(self._preparing.pop(lease.number).operation)
                self._report_exit(lease, Outcome(cause="cancelled"), daemon.post)
            case records.AdoptJob(lease=lease, rebooted=rebooted):
                self._take_on(lease, daemon)
                self._adopt(lease, rebooted, daemon.post)
            case records.UpdateGate(lease=lease) if self._errands:
                self._steers[lease.number] = action
                self._errands.step(())
            case records.RenewTerm(lease=lease, until_s=until_s):
                self._renew(lease.number, self._true_time(until_s))
            case records.ServeFrame(request=frame):
                self._workshop_of(daemon).serve(frame)

    def running(self) -> list[Run]:
        return [run for run in self.runs.values() if run.outcome is None]

    def tell_of_runners(self, daemon: Node) -> None:
        daemon.post(records.RunnersAway(tuple(sorted(self.runners_away))))

    def lose_daemon(self) -> None:
        """Drop all that only the daemon knew. Started jobs go on, and preparations are lost."""
        for run in self.runs.values():
            run.daemon = None
        if self._errands:
            self._errands.abandon_all()
        self._preparing = {}
        self._steers = {}
        self._errands = None
        self._workshop = None

    def reboot(self) -> None:
        """End every running job, and lose the proof that it ever started."""
        self.boots += 1
        for run in self.running():
            run.outcome = Outcome(cause="fault")
            del self.runs[run.lease.number]

    def lose_claims(self, numbers: Iterable[int]) -> None:
        """Lose the proof that these leases never started, as a host that lost its ledger does."""
        self._lost_claims.update(numbers)

    def report_progress(self, run: Run, metrics: Metrics) -> None:
        run.metrics = metrics
        if run.daemon:
            run.daemon(records.JobProgressed(number=run.lease.number, metrics=metrics))

    def end(self, run: Run, outcome: Outcome) -> None:
        if run.outcome is None:
            run.ended_s = self._clock.now_s
            run.outcome = outcome._replace(
                start=WARM, run_s=run.ended_s - run.started_s, metrics=run.metrics
            )
            if run.daemon:
                self._report_exit(run.lease, run.outcome, run.daemon)

    def _errands_of(self, daemon: Node) -> Driver:
        if self._errands is None:
            caller = Caller(inf, next(self._slots) << REF_BITS)
            self._errands = Driver(self._clock, caller, daemon.send)
        return self._errands

    def _workshop_of(self, daemon: Node) -> MemoryWorkshop:
        if self._workshop is None:
            self._workshop = MemoryWorkshop(
                self.disk, self._clock, self._errands_of(daemon), daemon.send, self.on_checkpoint
            )
        return self._workshop

    def _take_on(self, lease: records.LeaseRecord, daemon: Node) -> None:
        if lease.has_snapshot:
            self._workshop_of(daemon).take_on(lease)

    def _report_exit(
        self,
        lease: records.LeaseRecord,
        outcome: Outcome,
        tell: Callable[[object], None],
        age_s: float = 0.0,
    ) -> None:
        if lease.has_snapshot and self._workshop:
            outcome = self._workshop.on_exit(lease, outcome)
        tell(records.JobExited(number=lease.number, outcome=outcome, age_s=age_s))

    def stop(self, run: Run) -> None:
        """Cancel the job. A preemptible job takes half its grace to save its work."""
        run.is_stopping = True
        spec = run.grant.spec
        if spec.preemptible:
            self._clock.after(
                spec.grace_s / 2, self.end, run, Outcome(cause="cancelled", exit_code=0)
            )
        else:
            self.end(run, Outcome(cause="cancelled", exit_code=143, signal="SIGTERM"))

    def _begin_preparing(self, run: Run, daemon: Node) -> None:
        errands = self._errands_of(daemon)
        operation = self._prepare(run, errands.caller, daemon.post)
        self._preparing[run.lease.number] = _Preparation(run, operation)
        errands.begin(operation)

    def _prepare(self, run: Run, caller: Caller, tell: Callable[[object], None]) -> Operation[None]:
        """Make the job's folder, wait for its gang and its term, and start it."""
        number = run.lease.number
        rank = run.grant.rank
        try:
            if run.lease.has_snapshot:
                yield from self.disk.prepare(caller, run.lease, run.grant)
        except GpubusError as error:
            del self._preparing[number]
            is_hopeless = isinstance(error, Hopeless)
            fault = Outcome(cause="fault", detail=str(error), is_hopeless=is_hopeless)
            self._report_exit(run.lease, fault, tell)
            return
        requirements = run.grant.spec.requirements
        if requirements and requirements not in self._environments and run.grant.builds_apart:
            del self._preparing[number]
            returned = Outcome(cause="returned", lacks_environment=requirements.decode())
            self._report_exit(run.lease, returned, tell)
            return
        if rank:
            yield (
                lambda: (
                    number in self._steers
                    and bool(self._steers[number].port or rank.picks_the_port())
                )
            )
            self.on_ready(run)
            tell(records.RankReady(number=number, port=self._steers[number].port or GANG_PORT))
        if run.lease.is_gated():
            yield lambda: number in self._steers and self._steers[number].go
        del self._preparing[number]
        if run.lease.term_s and run.until_s <= self._clock.now_s:
            self._report_exit(run.lease, FENCED, tell)
        elif run.lease.is_build:
            self._start_build(run)
        else:
            self._start(run)

    def _start_build(self, run: Run) -> None:
        run.started_s = self._clock.now_s
        self.on_build(run)
        self.runs[run.lease.number] = run
        if run.daemon:
            run.daemon(records.JobStarted(number=run.lease.number, start=WARM))
        self._clock.after(BUILD_S, self._end_build, run)

    def _end_build(self, run: Run) -> None:
        requirements = run.grant.spec.requirements
        if requirements == BROKEN:
            self.end(run, Outcome(cause="exited", exit_code=1, detail=NOT_INSTALLED))
        elif run.outcome is None:
            self._environments.add(requirements)
            self.end(run, Outcome(cause="exited", exit_code=0))

    def _renew(self, number: int, until_s: float) -> None:
        run = self.runs.get(number)
        if run is None and number in self._preparing:
            run = self._preparing[number].run
        if run and until_s > run.until_s:
            run.until_s = until_s
            self._clock.at(until_s, self._fence, run, until_s)

    def _fence(self, run: Run, until_s: float) -> None:
        """End a job whose term was not renewed. It takes all of its grace, as at worst it can."""
        if run.until_s == until_s and run.lease.number in self.runs:
            self._clock.after(run.lease.grace_s, self.end, run, FENCED)

    def _start(self, run: Run) -> None:
        run.started_s = self._clock.now_s
        spec = run.grant.spec
        if run.lease.has_snapshot:
            run.folder = self.disk.folders[folder_name(run.lease)]
            run.folder.on_start(run.lease, run.rank_number())
            if run.lease.checkpoint:
                self._clock.after(SAVE_EVERY_S, self._save, run, 1)
        self.on_start(run)
        self.runs[run.lease.number] = run
        if run.daemon:
            run.daemon(records.JobStarted(number=run.lease.number, start=WARM))
        if run.grant.lease.is_rendezvous:
            return  # It runs until it is stopped.
        if self.play_elsewhere(run):
            return
        budget_s = (spec.budget_s or spec.estimate_s or 0) / (self._speed_of(run) or 1)
        work_s = self._costs.startup + self._costs.share * budget_s
        self._devices.compute(work_s, partial(self._computed, run, budget_s))

    def _speed_of(self, run: Run) -> float | None:
        """Return a synthetic job's true speed on its GPUs, if its scenario gives one."""
        models = (self._models.get(gpu, "") for gpu in run.lease.gpus)
        return synthetic_speeds.speed_on(models, run.grant.env)

    def _save(self, run: Run, step: int) -> None:
        if run.outcome or not run.folder:
            return
        run.folder.on_save(run.lease, step)
        if run.daemon and self._workshop:
            self._workshop.copy_checkpoint(run.lease)
        self._clock.after(SAVE_EVERY_S, self._save, run, step + 1)

    def _computed(self, run: Run, budget_s: float) -> None:
        work = Work(
            training_budget_s=budget_s,
            compute_s=self._clock.now_s - run.started_s,
            startup_s=self._costs.startup,
        )
        ends_s = run.started_s + duration_s(work.compute_s, budget_s) + self._costs.overhead
        self._clock.at(ends_s, self._exit, run, work)

    def _exit(self, run: Run, work: Work) -> None:
        fails = run.grant.spec.argv == FLAKY and run.lease.attempt < 3
        outcome = Outcome(
            cause="cancelled" if run.is_stopping else "exited",
            exit_code=1 if fails else 0,
            work=work,
        )
        if speed := self._speed_of(run):
            computing_s = work.compute_s - work.startup_s
            pace = synthetic_speeds.steps_per_s(speed, work.training_budget_s, computing_s)
            run.metrics = Metrics(steps_per_s=pace) if pace else None
        self.end(run, outcome)

    def _adopt(
        self, lease: records.LeaseRecord, rebooted: bool, daemon: Callable[[object], None]
    ) -> None:
        run = self.runs.get(lease.number)
        now_s = self._clock.now_s
        if run is None:
            unclaimed = RECORDS_LOST if lease.number in self._lost_claims else records.UNCLAIMED
            self._report_exit(lease, records.REBOOTED if rebooted else unclaimed, daemon)
        elif run.outcome:
            self._report_exit(lease, run.outcome, daemon, age_s=now_s - run.ended_s)
        else:
            run.daemon = daemon
            daemon(records.JobStarted(number=lease.number, start=WARM, age_s=now_s - run.started_s))
