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
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from math import frexp, inf, sqrt

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.journal.changes import Change, Recovered
from gpubus.services.scheduler.queue.lanes import Lane, LaneKey, Score
from gpubus.services.scheduler.queue.orders.base import JobGroup, OrderInputs, QueueOrder, stated_s
from gpubus.services.scheduler.queue.orders.prediction import kinds_of

SWEEP_JOBS = 20
FEWEST_PASSES = 32
PASSES_PER_GPU = 20
LONGEST_WAIT_S = 30 * 86400.0  # After this a job is overdue, however few have passed it.
FEWEST_ROUNDS = 8
GPUS_PER_ROUND = 3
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

        # For late jobs.
        self._rounds = 0.0
        # For each GPU job, earliest first: the count of rounds when it came, and its group.
        self._arrivals: OrderedDict[int, tuple[float, JobGroup]] = OrderedDict()
        self._late: set[int] = set()  # A job moves here.

        self._waiting: Counter[str] = Counter()  # Each user's number of jobs in the queue.
        self._sweeps = 0  # How many users have SWEEP_JOBS or more.
        self._to_rescore: dict[JobGroup, None] = {}
        self._rescore_all_at_s = -inf

    def kind(self, job: Job) -> Hashable:
        """Keep apart the jobs whose predictions may differ."""
        command, name, _ = kinds_of(job)
        is_distinct = job.sweep or self._inputs.predictor.knows(command)
        # Stated times count as alike if they lie between the same two powers of two.
        _, magnitude = frexp(stated_s(job.spec))
        return command if is_distinct else name, magnitude, job.spec.estimate_s is None

    def score(self, lane: Lane, now_s: float) -> Score:
        job, key = lane.head, lane.key
        has_a_sweep = self._waiting[key.user] >= SWEEP_JOBS
        if self._overdue and key in self._overdue:
            return (OVERDUE, self._overdue[key])
        if now_s - job.submitted_at >= LONGEST_WAIT_S and not has_a_sweep:
            return (OVERDUE, inf)
        if job.id in self._late and not has_a_sweep:
            return (LATE,)
        tier = _OTHERS
        if self._sweeps and key.shape.nodes == 1 and not self._inputs.quotas.in_use(key.user):
            tier = _IDLE_SWEEP if has_a_sweep else _NEWCOMER
        # By time alone, large jobs would crowd out many small; by GPU time they would never run.
        work = self._inputs.predictor.predict_s(job, now_s) * sqrt(max(key.shape.total_gpus(), 1))
        return (tier, work, stated_s(job.spec))

    def fresh_for_s(self, lane: Lane) -> float:
        """Return 0 while similar jobs run, since the prediction grows with their age."""
        key = lane.key
        return 0 if self._inputs.predictor.is_running(key.user, key.shape.total_gpus()) else inf

    def may_swap(self, lane: Lane, later: Lane) -> bool:
        return _tier_of(lane) == _tier_of(later) > LATE

    def reserves_for(self, lane: Lane) -> bool:
        return _tier_of(lane) in (OVERDUE, LATE)

    def lends(self, lane: Lane) -> bool:
        return _tier_of(lane) == LATE

    def needs_rescoring(self, waiting_users: Iterable[str], now_s: float) -> Iterable[JobGroup]:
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
        if shape.gpus:
            self._arrivals[job.id] = (self._rounds, (job.user, shape.total_gpus()))
        self._count_waiting(job.user, 1)

    def on_left(self, lane: Lane, job: Job) -> None:
        key = lane.key
        was_the_oldest = all(job.id < each.entries[0].job_id for each in lane.siblings.values())
        if was_the_oldest:
            if self._oldest_since[key.shape.gpus > 0].pop(key, None) is None:
                del self._overdue[key]
                self._to_rescore[key.user, key.shape.total_gpus()] = None
            if lane.siblings:
                self._start_counting(key)
        self._arrivals.pop(job.id, None)
        self._late.discard(job.id)
        self._count_waiting(job.user, -1)

    def on_reshaped(self, old_key: LaneKey, key: LaneKey) -> None:
        self._oldest_since[key.shape.gpus > 0].pop(old_key, None)
        self._overdue.pop(old_key, None)
        self._start_counting(key)

    def on_start(self, job: Job, now_s: float) -> None:
        self._inputs.predictor.on_start(job)
        self._starts[job.spec.gpus > 0] += 1
        if job.spec.gpus:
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

    def _find_overdue(self) -> None:
        passes = passes_allowed(self._inputs.pool.total_gpus)
        for on_gpus, since in self._oldest_since.items():
            while since and next(iter(since.values())) + passes <= self._starts[on_gpus]:
                key, starts = since.popitem(last=False)
                self._overdue[key] = starts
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

        Those are its user's jobs of its size, whose predictions change. If it is the user's only
        running job, then any of theirs may cease to be a newcomer, or become one.
        """
        gpus = None if is_users_only_job and self._sweeps else job.spec.total_gpus()
        self._to_rescore[job.user, gpus] = None

    def _start_counting(self, key: LaneKey) -> None:
        on_gpus = key.shape.gpus > 0
        self._oldest_since[on_gpus][key] = self._starts[on_gpus]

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
