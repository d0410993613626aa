"""A host's machine in virtual time: the keepers, which outlive its daemon, and their devices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpubus.cluster.scenario import Work as Costs
from gpubus.messages.jobs import Outcome, Start, Work
from gpubus.model.timing import duration_s
from gpubus.services.host import leases
from gpubus.sim.clock import Clock

WARM = Start(warm=True)


class Devices:
    """With more jobs computing than there are devices, all slow down alike."""

    def __init__(self, clock: Clock, count: int) -> None:
        self._clock, self._count = clock, count
        self._left_s: dict[Callable[[], None], float] = {}
        self._since_s, self._plan = 0.0, 0

    def compute(self, work_s: float, done: Callable[[], None]) -> None:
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
    lease: leases.LeaseRecord
    budget_s: float
    started_s: float
    outcome: Outcome | None = None
    ended_s: float = 0.0
    daemon: Callable[[object], None] | None = None  # Whom its keeper tells, while they live.


class Machine:
    def __init__(self, clock: Clock, devices: Devices, costs: Costs) -> None:
        self.boots = 1
        self.runs: dict[int, Run] = {}  # By lease number, until the host has settled the lease.
        self.on_start: Callable[[Run], None] = lambda run: None
        self._clock, self._devices, self._costs = clock, devices, costs

    def act(self, action: leases.Action, daemon: Callable[[object], None]) -> None:
        match action:
            case leases.StartJob(lease, grant):
                self._start(Run(lease, grant.spec.budget_s or 0, self._clock.now_s, daemon=daemon))
            case leases.StopJob(lease) if lease.number in self.runs:
                self.end(self.runs[lease.number], Outcome("cancelled", 143, "SIGTERM"))
            case leases.AdoptJob(lease, rebooted):
                self._adopt(lease, rebooted, daemon)

    def running(self) -> list[Run]:
        return [run for run in self.runs.values() if run.outcome is None]

    def lose_daemon(self) -> None:
        for run in self.runs.values():
            run.daemon = None

    def reboot(self) -> None:
        """Whatever ran is gone, and so is the proof that it ever started."""
        self.boots += 1
        for run in self.running():
            run.outcome = Outcome("fault")
            del self.runs[run.lease.number]

    def end(self, run: Run, outcome: Outcome) -> None:
        if run.outcome is None:
            run.ended_s = self._clock.now_s
            run.outcome = outcome._replace(start=WARM, run_s=run.ended_s - run.started_s)
            if run.daemon:
                run.daemon(leases.JobExited(run.lease.number, run.outcome))

    def _start(self, run: Run) -> None:
        self.on_start(run)
        self.runs[run.lease.number] = run
        if run.daemon:
            run.daemon(leases.JobStarted(run.lease.number, WARM))
        work_s = self._costs.startup + self._costs.share * run.budget_s
        self._devices.compute(work_s, partial(self._computed, run))

    def _computed(self, run: Run) -> None:
        work = Work(run.budget_s, self._clock.now_s - run.started_s, self._costs.startup)
        ends_s = run.started_s + duration_s(work.compute_s, run.budget_s) + self._costs.overhead
        self._clock.at(ends_s, self.end, run, Outcome("exited", 0, work=work))

    def _adopt(
        self, lease: leases.LeaseRecord, rebooted: bool, daemon: Callable[[object], None]
    ) -> None:
        run, now_s = self.runs.get(lease.number), self._clock.now_s
        if run is None:
            daemon(
                leases.JobExited(lease.number, leases.REBOOTED if rebooted else leases.UNCLAIMED)
            )
        elif run.outcome:
            daemon(leases.JobExited(lease.number, run.outcome, now_s - run.ended_s))
        else:
            run.daemon = daemon
            daemon(leases.JobStarted(lease.number, WARM, now_s - run.started_s))
