"""The `auto` order: what is predicted to be short goes first, and nobody waits for ever."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from math import inf, sqrt

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.changes import Change, Snapshot
from gpubus.services.scheduler.lanes import Lane, Line, Rank
from gpubus.services.scheduler.policies.history import kinds_of
from gpubus.services.scheduler.policies.orders import Facts, QueueOrder, stated_s

SWEEP = 20  # A user with this many jobs waiting gives way to one who holds no GPU.
FEWEST_PASSES = 32
PASSES_PER_GPU = 20
LONGEST_WAIT_S = 30 * 86400.0
RANK_ALL_EVERY_S = 3600.0
_OVERDUE, _NEWCOMER, _IDLE_SWEEP, _OTHERS = range(4)


def passes_allowed(gpus: int) -> int:
    """How many jobs may start ahead of one. Counting, unlike a clock, suits jobs of any length."""
    return max(FEWEST_PASSES, gpus * min(gpus, PASSES_PER_GPU))


class Auto(QueueOrder):
    is_strict, drifts = False, True

    def __init__(self, facts: Facts, snapshot: Snapshot, now_s: float) -> None:
        super().__init__(facts, snapshot, now_s)
        self._starts: Counter[bool] = Counter()  # Of jobs that need a GPU, and of the rest.
        # `_starts` when each line's oldest job became that, least first, until it is overdue.
        self._since: dict[bool, OrderedDict[Line, int]] = {
            True: OrderedDict(),
            False: OrderedDict(),
        }
        self._overdue: dict[Line, int] = {}
        self._waiting: Counter[str] = Counter()
        self._sweeps = 0
        self._shaken: dict[str, None] = {}
        self._rank_all_at_s = -inf

    def kind(self, job: Job) -> Hashable:
        command, name, _ = kinds_of(job)
        is_distinct = job.sweep or self._facts.history.knows(command)
        return command if is_distinct else name, stated_s(job.spec)

    def rank(self, lane: Lane, now_s: float) -> Rank:
        job, (user, shape, _) = lane.head, lane.line
        is_a_sweep = self._waiting[user] >= SWEEP
        if self._overdue and lane.line in self._overdue:
            return (_OVERDUE, self._overdue[lane.line])
        if now_s - job.submitted_at >= LONGEST_WAIT_S and not is_a_sweep:
            return (_OVERDUE, inf)
        standing = _OTHERS
        if self._sweeps and shape.nodes == 1 and not self._facts.accounts.held(user):
            standing = _IDLE_SWEEP if is_a_sweep else _NEWCOMER
        # By time alone, large jobs would crowd out many small; by GPU time they would never run.
        work = self._facts.history.predict_s(job, now_s) * sqrt(max(shape.gpus * shape.nodes, 1))
        return (standing, work, stated_s(job.spec))

    def reserves_for(self, lane: Lane) -> bool:
        return lane.turn is not None and lane.turn[1][0] == _OVERDUE

    def shaken(self, waiting_users: Iterable[str], now_s: float) -> Iterable[str]:
        passes = passes_allowed(self._facts.pool.gpus)
        for on_gpus, since in self._since.items():
            while since and next(iter(since.values())) + passes <= self._starts[on_gpus]:
                line, count = since.popitem(last=False)
                self._overdue[line] = count
                self._shaken[line.user] = None
        users, self._shaken = self._shaken, {}
        if now_s >= self._rank_all_at_s:
            self._rank_all_at_s = now_s + RANK_ALL_EVERY_S
            return waiting_users
        return users

    def on_joined(self, lane: Lane, job: Job) -> None:
        if len(lane.siblings) == 1 and len(lane.heap) == 1:
            self._start_counting(lane.line)
        self._count(job.user, 1)

    def on_left(self, lane: Lane, job: Job) -> None:
        line = lane.line
        if all(job.id < each.heap[0].job_id for each in lane.siblings.values()):
            if self._since[line.shape.gpus > 0].pop(line, None) is None:
                del self._overdue[line]
                self._shaken[line.user] = None
            if lane.siblings:
                self._start_counting(line)
        self._count(job.user, -1)

    def on_start(self, job: Job, now_s: float) -> None:
        self._starts[job.spec.gpus > 0] += 1
        self._shaken[job.user] = None

    def on_stop(self, job: Job, now_s: float) -> list[Change]:
        self._shaken[job.user] = None
        return []

    def carry_on_from(self, other: QueueOrder) -> None:
        assert isinstance(other, Auto)
        self._starts, self._rank_all_at_s = other._starts.copy(), -inf
        for on_gpus, since in self._since.items():
            theirs = other._overdue | other._since[on_gpus]
            counts = {line: theirs.get(line, self._starts[on_gpus]) for line in since}
            self._since[on_gpus] = OrderedDict(sorted(counts.items(), key=lambda item: item[1]))

    def _start_counting(self, line: Line) -> None:
        on_gpus = line.shape.gpus > 0
        self._since[on_gpus][line] = self._starts[on_gpus]

    def _count(self, user: str, change: int) -> None:
        before = self._waiting[user]
        self._waiting[user] = before + change
        if (before >= SWEEP) != (before + change >= SWEEP):
            self._shaken[user] = None
            self._sweeps += change
            if self._sweeps == (change > 0):  # The first has come, or the last has gone.
                self._rank_all_at_s = -inf
