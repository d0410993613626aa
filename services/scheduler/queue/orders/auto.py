"""The `auto` order: what is predicted to be short goes first, and nobody waits for ever.

Starting the shortest job first gives the lowest mean completion time. Users seldom state run times,
so `prediction.py` learns them. A job that does not fit is simply passed, and no GPU stands idle for
it. Left at that, long or large jobs would starve. So each lane's head is put in a **tier**, and the
prediction orders only the last three:

1. **Overdue.** A user's oldest job of one shape and priority, once `passes_allowed` jobs have
   started since it became their oldest. It gets a reservation that nobody may borrow. This is the
   bound on starvation.
2. **Late.** A GPU job that has waited `rounds_allowed` rounds. It gets a reservation that is lent
   to jobs predicted to be short.
3. **Newcomer.** While anyone has a sweep waiting: a one-host job of a user who holds no GPU.
4. **Idle sweep.** The same, where the user has a sweep of their own.
5. All the others.

Here any user with `SWEEP_JOBS` jobs in the queue is said to have a sweep. Their jobs are never
late, and are overdue only by the count of starts, because in a sweep a long wait is to be expected.

Waiting is measured by counting starts, which unlike a clock suits jobs of any length. The counts
are not stored, and begin again when the scheduler restarts.

These rules assume that few jobs wait long. In an **overloaded** cluster (`overload.py`), the jobs
with the most work pile up whatever the order, and soon all of them would be late or overdue. They
would then take every GPU that came free, and the short jobs would wait behind them. So while the
overload lasts:

- Rounds are not counted, and no further job becomes late.
- Jobs become overdue in turn, `passes_allowed` starts apart. `LONGEST_WAIT_S` is counted from when
  a job became its user's oldest of its shape.
- Only a job of one GPU is a newcomer.
- Small jobs never run out, so room for a large one would never come free by itself. The first job
  that does not fit gets a reservation like a late job's, if many others of its size wait too and
  can use the room after it.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from math import frexp, inf, sqrt

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.journal.changes import Change, Recovered
from gpubus.services.scheduler.queue.lanes import Lane, LaneKey, Score
from gpubus.services.scheduler.queue.orders.base import JobGroup, OrderInputs, QueueOrder, stated_s
from gpubus.services.scheduler.queue.orders.overload import QueueLoad
from gpubus.services.scheduler.queue.orders.prediction import command_of, kinds_of

SWEEP_JOBS = 20
FEWEST_PASSES = 32
PASSES_PER_GPU = 20
LONGEST_WAIT_S = 30 * 86400.0  # After this a job is overdue, however few have passed it.
FEWEST_ROUNDS = 8
GPUS_PER_ROUND = 3
JOBS_WORTH_ROOM = 10  # Under overload, room is gathered for a size of which so many jobs wait.
RESCORE_ALL_EVERY_S = 3600.0
OVERDUE, LATE, _NEWCOMER, _IDLE_SWEEP, _OTHERS = range(5)  # The tiers. A score starts with one.


def passes_allowed(gpus: int) -> int:
    """Return how many jobs may start ahead of one, in a cluster of so many GPUs."""
    return max(FEWEST_PASSES, gpus * min(gpus, PASSES_PER_GPU))


def rounds_allowed(gpus: int) -> float:
    """Return how many rounds a job waits before it is late, in a cluster of so many GPUs.

    A round is as many starts as there are jobs waiting. So rounds go by quickly while the queue is
    short, which is when a reservation delays few.
    """
    return max(FEWEST_ROUNDS, gpus / GPUS_PER_ROUND)


class Auto(QueueOrder):
    def __init__(self, inputs: OrderInputs, recovered: Recovered, now_s: float) -> None:
        super().__init__(inputs, recovered, now_s)
        # For overdue jobs. The first two are kept apart by whether the jobs need a GPU.
        self._starts: Counter[bool] = Counter()
        # The count of starts when each key's oldest job became that, least first.
        self._oldest_since: dict[bool, OrderedDict[LaneKey, int]] = {
            True: OrderedDict(),
            False: OrderedDict(),
        }
        self._overdue: dict[LaneKey, int] = {}  # A key moves here, with that count.
        self._next_turn = 0  # Under overload, no GPU job becomes overdue before so many starts.
        self._oldest_since_s: dict[LaneKey, float] = {}  # As `_oldest_since`, but by the clock.
        self._now_s = -inf  # Of the last rescoring. Jobs from before a restart keep their age.

        # For late jobs.
        self._rounds = 0.0
        # For each GPU job, earliest first: the count of rounds when it came, and its group.
        self._arrivals: OrderedDict[int, tuple[float, JobGroup]] = OrderedDict()
        self._late: set[int] = set()  # A job moves here.

        # Each user's last job of each size to join, while it is in a lane. The next ends its gap.
        self._newest: dict[JobGroup, Job] = {}
        self._gaps_ended: dict[int, Job] = {}  # Such a job moves here, to change its lane.

        self._load = QueueLoad()
        self._waiting: Counter[str] = Counter()  # Each user's number of jobs in the queue.
        self._sweeps = 0  # How many users have SWEEP_JOBS or more.
        self._to_rescore: dict[JobGroup, None] = {}
        self._evidence: dict[Hashable, Job] = {}  # A job of each command that started or stopped.
        self._rescore_all_at_s = -inf

    def kind(self, job: Job) -> Hashable:
        """Keep apart the jobs whose predictions may differ."""
        command, name, _ = kinds_of(job)
        is_distinct = job.sweep or self._inputs.predictor.knows(command)
        # Stated times count as alike if they lie between the same two powers of two.
        _, magnitude = frexp(stated_s(job.spec))
        is_predicted = job.spec.estimate_s is None
        if is_distinct:
            return command, magnitude, is_predicted
        # A job whose gap is still open waits with the shortest gaps, since most turn out short.
        band = self._inputs.predictor.gaps.final_band(job) if is_predicted else None
        return name, magnitude, is_predicted, band or 0

    def take_changed_kinds(self) -> Iterable[Job]:
        jobs = self._gaps_ended.values()
        self._gaps_ended = {}
        return jobs

    def score(self, lane: Lane, now_s: float) -> Score:
        job, key = lane.head, lane.key
        has_a_sweep = self._waiting[key.user] >= SWEEP_JOBS
        if self._overdue and key in self._overdue:
            return (OVERDUE, self._overdue[key])
        if not has_a_sweep and self._has_waited_longest(lane, now_s):
            return (OVERDUE, inf)
        if job.id in self._late and not has_a_sweep:
            return (LATE,)
        tier = _OTHERS
        if self._sweeps and self._is_newcomer(key):
            tier = _IDLE_SWEEP if has_a_sweep else _NEWCOMER
        # By time alone, large jobs would crowd out many small; by GPU time they would never run.
        work = self._inputs.predictor.predict_s(job, now_s) * sqrt(max(key.shape.total_gpus(), 1))
        return (tier, work, stated_s(job.spec))

    def fresh_for_s(self, lane: Lane) -> float:
        """Return 0 while the prediction grows, with the age of similar jobs or with the gap."""
        key, predictor = lane.key, self._inputs.predictor
        command = command_of(lane.head)
        if predictor.knows(command):
            return 0 if predictor.count_running(command) else inf
        if predictor.is_running(key.user, key.shape.total_gpus()):
            return 0
        return 0 if predictor.gaps.is_open(lane.head) else inf

    def take_new_evidence(self) -> Iterable[Job]:
        jobs = self._evidence.values()
        self._evidence = {}
        return jobs

    def is_predicted_by(self, lane: Lane, job: Job) -> bool:
        """A command that has run is predicted by its own runs alone."""
        command = command_of(lane.head)
        return command == command_of(job) or not self._inputs.predictor.knows(command)

    def may_swap(self, lane: Lane, later: Lane) -> bool:
        return _tier_of(lane) == _tier_of(later) > LATE

    def reserves_for(self, lane: Lane) -> bool:
        return _tier_of(lane) in (OVERDUE, LATE) or self._is_worth_gathering_room(lane.key)

    def lends(self, lane: Lane) -> bool:
        return _tier_of(lane) != OVERDUE and self.reserves_for(lane)

    def needs_rescoring(self, waiting_users: Iterable[str], now_s: float) -> Iterable[JobGroup]:
        self._now_s = now_s
        if self._oldest_since[True] or self._oldest_since[False]:
            self._find_overdue()
        if self._arrivals:
            self._find_late()
        groups = self._to_rescore
        self._to_rescore = {}
        if now_s >= self._rescore_all_at_s:
            self._rescore_all_at_s = now_s + RESCORE_ALL_EVERY_S
            return [(user, None) for user in waiting_users]
        return groups

    def on_joined(self, lane: Lane, job: Job) -> None:
        shape = lane.key.shape
        is_the_only_one = len(lane.siblings) == 1 and len(lane.entries) == 1
        if is_the_only_one:
            self._start_counting(lane.key)
        group = (job.user, shape.total_gpus())
        if shape.gpus:
            self._arrivals[job.id] = (self._rounds, group)
            self._load.count(lane.key, 1)
            self._note_gap(job, group)
        self._count_waiting(job.user, 1)

    def on_left(self, lane: Lane, job: Job) -> None:
        key = lane.key
        was_the_oldest = all(job.id < each.entries[0].job_id for each in lane.siblings.values())
        if was_the_oldest:
            if self._oldest_since[key.shape.gpus > 0].pop(key, None) is None:
                del self._overdue[key]
                self._to_rescore[key.user, key.shape.total_gpus()] = None
            del self._oldest_since_s[key]
            if self._now_s - job.submitted_at >= LONGEST_WAIT_S:  # The others' wait begins again.
                self._to_rescore[key.user, key.shape.total_gpus()] = None
            if lane.siblings:
                self._start_counting(key)
        if key.shape.gpus:
            self._load.count(key, -1)
            self._gaps_ended.pop(job.id, None)
            group = (job.user, key.shape.total_gpus())
            if group in self._newest and self._newest[group].id == job.id:
                del self._newest[group]
        self._arrivals.pop(job.id, None)
        self._late.discard(job.id)
        self._count_waiting(job.user, -1)

    def on_reshaped(self, old_key: LaneKey, key: LaneKey) -> None:
        self._oldest_since[key.shape.gpus > 0].pop(old_key, None)
        self._overdue.pop(old_key, None)
        self._oldest_since_s.pop(old_key, None)
        self._start_counting(key)

    def on_start(self, job: Job, now_s: float) -> None:
        self._inputs.predictor.on_start(job)
        self._starts[job.spec.gpus > 0] += 1
        if job.spec.gpus and not self._is_overloaded():
            # The divisor is the number of GPU jobs that were waiting, with this one.
            self._rounds += 1 / (1 + len(self._arrivals) + len(self._late))
        is_users_only_job = self._inputs.quotas.in_use(job.user) <= job.gpus_held()
        self._rescore_jobs_like(job, is_users_only_job)

    def on_stop(self, job: Job, now_s: float) -> list[Change]:
        self._inputs.predictor.on_stop(job)
        is_users_only_job = not self._inputs.quotas.in_use(job.user)
        self._rescore_jobs_like(job, is_users_only_job)
        return []

    def on_prediction_changed(self, job: Job) -> None:
        self._rescore_jobs_like(job, is_users_only_job=False)

    def carry_on_from(self, other: QueueOrder) -> None:
        assert isinstance(other, Auto)
        self._starts = other._starts.copy()
        self._next_turn = other._next_turn
        for key in self._oldest_since_s.keys() & other._oldest_since_s.keys():
            self._oldest_since_s[key] = other._oldest_since_s[key]
        for on_gpus, ours in self._oldest_since.items():
            theirs = other._overdue | other._oldest_since[on_gpus]
            counts = {key: theirs.get(key, self._starts[on_gpus]) for key in ours}
            least_first = sorted(counts, key=counts.__getitem__)
            self._oldest_since[on_gpus] = OrderedDict((key, counts[key]) for key in least_first)
        our_jobs = self._arrivals.keys() | self._late
        self._rounds = other._rounds
        self._late = other._late & our_jobs
        self._arrivals = OrderedDict(
            (job_id, arrival) for job_id, arrival in other._arrivals.items() if job_id in our_jobs
        )
        self._rescore_all_at_s = -inf

    def _is_overloaded(self) -> bool:
        """Whether the cluster is overloaded now. Scores follow within `RESCORE_ALL_EVERY_S`."""
        return self._load.overloads(self._inputs.pool.total_gpus)

    def _has_waited_longest(self, lane: Lane, now_s: float) -> bool:
        """Whether the lane's head is overdue by the clock."""
        if now_s - lane.head.submitted_at < LONGEST_WAIT_S:
            return False
        if lane.key.shape.gpus and self._is_overloaded():
            return now_s - self._oldest_since_s[lane.key] >= LONGEST_WAIT_S
        return True

    def _is_worth_gathering_room(self, key: LaneKey) -> bool:
        gpus = key.shape.total_gpus()
        are_many = self._load.jobs_of_size(gpus) >= JOBS_WORTH_ROOM
        return gpus > 1 and are_many and self._is_overloaded()

    def _is_newcomer(self, key: LaneKey) -> bool:
        if key.shape.nodes > 1 or self._inputs.quotas.in_use(key.user):
            return False
        return key.shape.gpus <= 1 or not self._is_overloaded()

    def _note_gap(self, job: Job, group: JobGroup) -> None:
        """Open the job's gap. That ends the gap of an earlier job, which may still be waiting."""
        gaps = self._inputs.predictor.gaps
        gaps.on_queued(job)
        if gaps.is_open(job):
            if earlier := self._newest.get(group):
                self._gaps_ended[earlier.id] = earlier
            self._newest[group] = job

    def _find_overdue(self) -> None:
        passes = passes_allowed(self._inputs.pool.total_gpus)
        for on_gpus, since in self._oldest_since.items():
            starts = self._starts[on_gpus]
            while since and next(iter(since.values())) + passes <= starts:
                if on_gpus:
                    if starts < self._next_turn and self._is_overloaded():
                        break
                    self._next_turn = starts + passes
                key, its_count = since.popitem(last=False)
                self._overdue[key] = its_count
                self._to_rescore[key.user, key.shape.total_gpus()] = None

    def _find_late(self) -> None:
        late_if_came_by = self._rounds - rounds_allowed(self._inputs.pool.total_gpus)
        while self._arrivals:
            job_id = next(iter(self._arrivals))
            came_at_rounds, group = self._arrivals[job_id]
            if came_at_rounds > late_if_came_by:
                break
            del self._arrivals[job_id]
            self._late.add(job_id)
            self._to_rescore[group] = None

    def _rescore_jobs_like(self, job: Job, is_users_only_job: bool) -> None:
        """Mark the jobs whose scores change when this one starts or stops.

        Those are its user's jobs of its size that are predicted by it. If it is the user's only
        running job, then any of theirs may cease to be a newcomer, or become one.
        """
        if is_users_only_job and self._sweeps:
            self._to_rescore[job.user, None] = None
        elif self._waiting[job.user]:
            self._evidence[command_of(job)] = job

    def _start_counting(self, key: LaneKey) -> None:
        on_gpus = key.shape.gpus > 0
        self._oldest_since[on_gpus][key] = self._starts[on_gpus]
        self._oldest_since_s[key] = self._now_s

    def _count_waiting(self, user: str, change: int) -> None:
        """Count one job more or one less for the user, who may thereby gain or lose a sweep."""
        before = self._waiting[user]
        self._waiting[user] = before + change
        if (before >= SWEEP_JOBS) != (before + change >= SWEEP_JOBS):
            self._to_rescore[user, None] = None
            had_sweeps = self._sweeps > 0
            self._sweeps += change
            if had_sweeps != (self._sweeps > 0):  # That decides whether anyone is a newcomer.
                self._rescore_all_at_s = -inf


def _tier_of(lane: Lane) -> float:
    return lane.score[0]
