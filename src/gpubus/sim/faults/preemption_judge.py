"""Checks the promises of moves and pauses, in both kinds of mixed trial.

Only the journal can say why a job was told to stop, and which GPUs are booked for it. The judge
takes those two facts from it. All else it counts for itself, from what the machines really ran: a
job's moves and pauses, the models that it has left, how long it has run and waited, and its files.

The bounds in seconds are checked only in a **calm** trial, which has no faults. A storm delays
anything by any time, and sets the scheduler's clock at random.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpubus.messages.jobs import Job, Lease
from gpubus.model.choices import SchedulerConfig
from gpubus.services.scheduler.moves.gains import MOST_MOVES
from gpubus.sim.clock import Clock
from gpubus.sim.faults.trainings import Trainings
from gpubus.sim.faults.violations import check
from gpubus.sim.files.folders import result_of
from gpubus.sim.machine import Run

SLACK_S = 1.5  # The scheduler's clock runs a little fast or slow, and it hears of things late.
LONGEST_BOOKING_S = 20.0  # In a calm trial: a job's grace, and the copying of its files.

_LeaseKey = tuple[int, str, int]  # A job's id, and the host and number of a lease of it.
_Gpu = tuple[str, int]  # A host, and the index of one of its GPUs.


class _Stop(NamedTuple):
    """The scheduler's order that an attempt stop for a move or a pause."""

    at_s: float
    leases: frozenset[_LeaseKey]
    destination: frozenset[_Gpu] | None  # None for a pause.


@dataclass
class _Life:
    """What the judge has seen of one job."""

    first_seen_s: float
    runs: list[Run] = field(default_factory=list)
    stop: _Stop | None = None  # The last, until the job is granted again.
    booked_since_s: float | None = None  # While GPUs are booked for its move.
    moves: int = 0
    pauses: int = 0
    models_left: set[str] = field(default_factory=set)

    def runs_of(self, leases: frozenset[_LeaseKey]) -> list[Run]:
        return [run for run in self.runs if _key_of(run) in leases]


class PreemptionJudge:
    """`job_of` returns a job's record by its id, if the scheduler has one."""

    def __init__(
        self,
        clock: Clock,
        config: SchedulerConfig,
        trainings: Trainings,
        job_of: Callable[[int], Job | None],
        counts: Counter[str],
        *,
        is_calm: bool = False,
    ) -> None:
        self._clock = clock
        self._config = config
        self._trainings = trainings
        self._job_of = job_of
        self._counts = counts
        self._is_calm = is_calm
        self._lives: dict[int, _Life] = defaultdict(lambda: _Life(clock.now_s))
        self._records: dict[int, Job] = {}  # Each job as it was last journalled.
        self._arrivals: set[_LeaseKey] = set()  # The leases that moves have led to.
        self._stop_before: dict[_LeaseKey, _Stop] = {}  # By each lease that follows a stop.
        self._made_room_for: set[int] = set()  # The jobs for which any other was stopped.

    def is_after_a_move(self, run: Run) -> bool:
        """Whether a move has led to the run. If it fails as it starts, that uses up no retry."""
        return _key_of(run) in self._arrivals

    def on_rolled_back(self) -> None:
        """Count afresh, since the bounds are kept in the journal and go back in time with it."""
        self._lives.clear()
        self._records.clear()

    # What the scheduler decides.

    def on_journalled(self, job: Job, *, is_current: bool = True) -> None:
        """Judge a job's new record. One from a head that has been replaced is only noted."""
        move = job.move_into(job.attempts)
        if move and not move.failure:
            self._arrivals |= _keys_of(job)
        if not is_current:
            return
        life = self._lives[job.id]
        before = self._records.get(job.id)
        self._records[job.id] = job
        if job.preempted_for:
            self._made_room_for.add(job.preempted_for)
        is_a_grant = job.state == "running" and not (before and before.state == "running")
        if is_a_grant:
            self._on_granted(job, life)
        if before is None:
            return
        self._check_booking(job, life)
        if job.preempted_for and not before.preempted_for and job.preemption_cause != "room":
            self._on_told_to_stop(job, life)
        if before.state == "running" and job.state != "running":
            self._check_end_of_attempt(before, job, life)

    def _on_told_to_stop(self, job: Job, life: _Life) -> None:
        verb = "moved" if job.preemption_cause == "move" else "paused"
        check(job.spec.preemptible, f"job {job.id} is {verb}, and is not preemptible")
        destination = None
        if job.preemption_cause == "move":
            assert job.move
            destination = _gpus_of(job.move.bookings)
            self._check_move(job, life, destination)
        else:
            self._check_pause(job, life)
        life.stop = _Stop(self._clock.now_s, _keys_of(job), destination)

    def _check_move(self, job: Job, life: _Life, destination: frozenset[_Gpu]) -> None:
        models = {self._trainings.model_of(*gpu) for gpu in destination}
        check(not job.spec.max_nodes, f"job {job.id} is moved, and is an elastic gang")
        check(life.models_left.isdisjoint(models), f"job {job.id} is moved back to {models}")
        check(life.moves < MOST_MOVES, f"job {job.id} is moved too often")
        self._counts["stopped for a move"] += 1

    def _check_pause(self, job: Job, life: _Life) -> None:
        limits = self._config.pause_limits
        check(self._config.pause_long_jobs, f"job {job.id} is paused, though pauses are off")
        check(life.pauses < limits.most_pauses, f"job {job.id} is paused too often")
        short = self._job_of(job.preempted_for or 0)
        is_an_equal = short is None or short.spec.priority == job.spec.priority
        check(is_an_equal, f"job {job.id} is paused for a job of another priority")
        if self._is_calm:
            has_waited_enough = self._waited_s(life) > limits.most_waited_s + SLACK_S
            check(not has_waited_enough, f"job {job.id} is paused, and has waited for too long")
        self._counts["stopped for a pause"] += 1

    def _waited_s(self, life: _Life) -> float:
        now_s = self._clock.now_s
        leaders = (run for run in life.runs if run.rank_number() == 0)
        run_s = sum((run.ended_s if run.outcome else now_s) - run.started_s for run in leaders)
        return now_s - life.first_seen_s - run_s

    def _check_booking(self, job: Job, life: _Life) -> None:
        if self._is_calm and life.booked_since_s is not None:
            booked_s = self._clock.now_s - life.booked_since_s
            check(
                booked_s <= LONGEST_BOOKING_S,
                f"GPUs were booked for job {job.id} for {booked_s:.0f} s",
            )
        if job.move is None:
            life.booked_since_s = None
        elif life.booked_since_s is None:
            life.booked_since_s = self._clock.now_s

    def _check_end_of_attempt(self, before: Job, job: Job, life: _Life) -> None:
        """Check that neither a stop that the job obeyed nor a bad move has cost it anything."""
        leases = _keys_of(before)
        outcomes = [run.outcome for run in life.runs_of(leases)]
        if len(outcomes) < len(leases) or job.cancelled_by or job.state == "lost":
            return
        is_unharmed = job.state == "queued" and job.failures == before.failures
        has_obeyed = all(outcome and outcome.cause == "cancelled" for outcome in outcomes)
        if life.stop and life.stop.leases == leases and has_obeyed:
            check(is_unharmed, f"job {job.id} stopped as it was told, and paid for it")
            if life.stop.destination is None:
                life.pauses += 1
                self._counts["pauses"] += 1
            else:
                life.moves += 1
        has_crashed = any(map(self._trainings.has_crashed, life.runs_of(leases)))
        if has_crashed and leases <= self._arrivals and not job.lacks_environment:
            check(is_unharmed, f"job {job.id} was moved to a GPU that it cannot use, and paid")
            self._counts["crashed after a move"] += 1

    def _on_granted(self, job: Job, life: _Life) -> None:
        stop = life.stop
        life.stop = None
        if stop:
            self._stop_before.update(dict.fromkeys(_keys_of(job), stop))
            if stop.destination and self._arrivals.isdisjoint(_keys_of(job)):
                self._counts["moves given up"] += 1
        elif self._is_calm and job.id not in self._made_room_for:
            self._check_that_no_pause_is_over(job)

    def _check_that_no_pause_is_over(self, job: Job) -> None:
        """Check that a job does not take the old GPU of one whose pause is over."""
        if job.is_behind() or job.own_vlan in self._config.owned_vlans:
            return
        longest_s = self._config.pause_limits.longest_pause_s + SLACK_S
        for paused_id, life in self._lives.items():
            stop, paused = life.stop, self._records[paused_id]
            if not stop or stop.destination or paused.state != "queued":
                continue
            is_plain = paused.spec.total_gpus() == 1 and not paused.spec.max_parallel
            old_gpus = _gpus_of(paused.leases_of(paused.attempts))
            takes_its_gpu = not job.spec.gpu_memory_bytes and old_gpus <= _gpus_of(job.leases)
            if is_plain and takes_its_gpu and job.spec.priority <= paused.spec.priority:
                is_over = self._clock.now_s > stop.at_s + longest_s
                check(not is_over, f"job {job.id} goes before job {paused_id}, whose pause is over")

    # What machines do.

    def on_start(self, run: Run) -> None:
        life = self._lives[run.lease.job_id]
        stop = self._stop_before.pop(_key_of(run), None)
        stopped = life.runs_of(stop.leases) if stop else []
        life.runs.append(run)
        earlier = next((each for each in stopped if each.rank_number() == run.rank_number()), None)
        if earlier is None or run.grant.spec.max_nodes:
            return
        self._check_files(earlier, run)
        if run.rank_number() == 0 and self.is_after_a_move(run):
            self._on_moved(life, stopped, run)

    def _on_moved(self, life: _Life, stopped: list[Run], run: Run) -> None:
        old_models = {model for each in stopped for model in self._trainings.models_of(each)}
        is_the_same = old_models == self._trainings.models_of(run)
        check(not is_the_same, f"job {run.lease.job_id} was moved to the model that it had")
        if len(old_models) == 1:  # Of several, only the scheduler can say which held the job back.
            life.models_left |= old_models
        self._counts["moves"] += 1
        if stopped[0].grant.lease.host != run.grant.lease.host:
            self._counts["moves to another host"] += 1

    def _check_files(self, earlier: Run, run: Run) -> None:
        """Check a calm trial's folder. In a storm one may be lost, and `FileJudge` knows when."""
        if run.folder is None:
            return
        found = run.folder.found_by[run.lease.attempt]
        if result_of(earlier.lease, earlier.rank_number()) in found:
            self._counts["went on with their files"] += 1
        else:
            check(not self._is_calm, f"job {run.lease.job_id} goes on without its files")


def _key_of(run: Run) -> _LeaseKey:
    return run.lease.job_id, run.grant.lease.host, run.lease.number


def _keys_of(job: Job) -> frozenset[_LeaseKey]:
    return frozenset((job.id, lease.host, lease.number) for lease in job.leases)


def _gpus_of(leases: tuple[Lease, ...]) -> frozenset[_Gpu]:
    return frozenset((lease.host, gpu) for lease in leases for gpu in lease.gpus)
