"""What a queue order is, and the three that need no memory: `fifo`, `sjf` and `backfill`."""

from collections.abc import Hashable, Iterable
from math import inf
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec
from gpubus.model.choices import SchedulerConfig
from gpubus.services.scheduler.capacity.pool import Pool
from gpubus.services.scheduler.journal.changes import Change, Recovered
from gpubus.services.scheduler.queue.lanes import Lane, LaneKey, Score
from gpubus.services.scheduler.queue.orders.prediction import RunTimePredictor
from gpubus.services.scheduler.queue.quotas import Quotas

JobGroup = tuple[str, int | None]  # A user's jobs of so many GPUs in all, or with None all theirs.


class OrderInputs(NamedTuple):
    """All that an order may read."""

    config: SchedulerConfig
    quotas: Quotas
    predictor: RunTimePredictor
    pool: Pool


def stated_s(spec: JobSpec) -> float:
    """Return the job's `--estimate`, else its `--time`, else infinity."""
    return (spec.time_s or inf) if spec.estimate_s is None else spec.estimate_s


class QueueOrder:
    """The base of the orders. Priorities and users' limits are applied around an order.

    A lower score or key always goes first, and a tie goes to the older job. So an order that
    overrides nothing takes the jobs as they came.
    """

    is_strict = False  # A job that does not fit holds up all behind it, on every host it may use.
    backfills = False  # Reserved room may be lent to a job whose `run_s` ends in time.

    def __init__(self, inputs: OrderInputs, recovered: Recovered, now_s: float) -> None:
        self._inputs = inputs

    # Which job goes first.

    def kind(self, job: Job) -> Hashable:
        """Return the job's kind. Each kind gets its own lane, and so can overtake the others."""
        return None

    def take_changed_kinds(self) -> Iterable[Job]:
        """Return the jobs in lanes whose kinds may have changed since the last call."""
        return ()

    def key_in_lane(self, job: Job) -> float:
        """Return what sorts the job within its lane. It must not change while the job waits."""
        return 0

    def score(self, lane: Lane, now_s: float) -> Score:
        """Return what sorts the lane's head among the other lanes' heads."""
        return (lane.entries[0].key_in_lane,)

    def fresh_for_s(self, lane: Lane) -> float:
        """Return how long a score stays true. Time alone may raise one, and must not lower it."""
        return inf

    def needs_rescoring(self, waiting_users: Iterable[str], now_s: float) -> Iterable[JobGroup]:
        """Return the jobs whose scores may have fallen since the last call."""
        return ()

    def take_new_evidence(self) -> Iterable[Job]:
        """Return the jobs whose runs have changed predictions since the last call."""
        return ()

    def is_predicted_by(self, lane: Lane, job: Job) -> bool:
        """Whether such a job bears on the score of a lane of its own user and size."""
        return False

    def may_swap(self, lane: Lane, later: Lane) -> bool:
        """Whether a later lane's head may go first, because the free GPUs suit it better."""
        return False

    # What becomes of a job that does not fit, unless the order is strict.

    def reserves_for(self, lane: Lane) -> bool:
        """Whether the lane's head gets a reservation, if it is the first that does not fit."""
        return True

    def lends(self, lane: Lane) -> bool:
        """Whether that reservation may be lent to a job that is merely predicted to end in time."""
        return False

    def run_s(self, job: Job) -> float:
        """Return how long the job is taken to run, when it asks to backfill."""
        return stated_s(job.spec) if self.backfills else inf

    # Events, for an order that has a memory.

    def on_joined(self, lane: Lane, job: Job) -> None:
        """Hear that the job has just been added to the lane."""

    def on_left(self, lane: Lane, job: Job) -> None:
        """Hear that the job has just been removed from the lane."""

    def on_reshaped(self, old_key: LaneKey, key: LaneKey) -> None:
        """Hear that all the lanes of one key now have another, and will be scored again."""

    def on_start(self, job: Job, now_s: float) -> None:
        """Hear that an attempt has begun, or was under way when the scheduler started."""

    def on_stop(self, job: Job, now_s: float) -> list[Change]:
        """Hear that an attempt has ended, and return anything to journal."""
        return []

    def on_prediction_changed(self, job: Job) -> None:
        """Hear that a running job's progress has changed what is predicted of jobs like it."""

    def on_resize(self, job: Job, now_s: float) -> list[Change]:
        """Hear that an elastic gang has other GPUs, and return anything to journal."""
        return []

    def carry_on_from(self, other: "QueueOrder") -> None:
        """Copy the memory of another order of this class, for a forecast."""


class Fifo(QueueOrder):
    """First in, first out. No job passes one that does not fit."""

    is_strict = True


class ShortestFirst(QueueOrder):
    """The least stated run time goes first. No job passes one that does not fit."""

    is_strict = True

    def key_in_lane(self, job: Job) -> float:
        return stated_s(job.spec)


class Backfill(QueueOrder):
    """EASY backfilling: first in, first out, but a job may pass the first if it cannot delay it.

    `granting/backfill.py` decides which jobs may.
    """

    backfills = True
