"""A trace once it is read: its usable jobs, and an account of the rest."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, Self

from gpubus.messages.limits import MAX_DURATION_S
from gpubus.messages.specs import JobSpec

_FARTHEST_S = 30_000 * 365 * 86400  # Further out, a float's steps near a millisecond.


class LiveRecord(NamedTuple):
    """What a live cluster knows of one of its jobs, and a trace file would not."""

    id: int
    spec: JobSpec
    sweep: int | None
    launch_s: float  # From its grant to the start of its process.
    startup_s: float  # From there to its first step. Neither of the two is part of its duration.
    steps_per_s: float | None  # On the model that it ran on, if it reported its progress.
    parts: tuple[tuple[str, float], ...]  # Each model that it ran on, with its part of the time.


class TraceJob(NamedTuple):
    """One job to replay. `line` is where its file has it."""

    submit_s: float
    duration_s: float
    gpus: int
    estimate_s: float | None = None
    user: str = "trace"
    name: str = ""
    id: str = ""
    line: int | None = None
    share: float = 1.0  # The part of each of its GPUs that it asks for.
    share_bytes: int = 0  # That part as memory, once it is known. With 0, its GPUs are whole.
    min_gpu_memory_bytes: int = 0
    asked_models: tuple[str, ...] = ()  # If there are any, it runs only on one of these.
    ran_on: str = ""  # The model on which its duration was measured. It may run on any other.
    live: LiveRecord | None = None

    def own_model(self) -> str:
        """Return the model that the job ran on or else asked for, or "" if there is none."""
        return self.ran_on or next(iter(self.asked_models), "")


class LeftOut:
    """How many jobs were not replayed, by reason, each with the line of its first."""

    def __init__(self) -> None:
        self._reasons: dict[str, tuple[int, int | None]] = {}

    def add(self, reason: str, line: int | None) -> None:
        count, first = self._reasons.get(reason, (0, line))
        self._reasons[reason] = (count + 1, first)

    def copy(self) -> "LeftOut":
        other = LeftOut()
        other._reasons = dict(self._reasons)
        return other

    def as_fields(self) -> list[dict[str, object]]:
        return [
            {"reason": reason, "jobs": count, "first_line": line}
            for reason, (count, line) in self._reasons.items()
        ]


class Trace(NamedTuple):
    """The jobs that can be replayed, those that cannot, and what the user should be told."""

    name: str
    jobs: list[TraceJob]  # In the order of their submit times.
    left_out: LeftOut
    notices: tuple[str, ...] = ()
    handover_s: float = 0.0  # How long a job's GPUs stood idle before the next job could have them.

    @property
    def is_live(self) -> bool:
        return bool(self.jobs and self.jobs[0].live)

    @property
    def has_estimates(self) -> bool:
        return any(job.estimate_s is not None for job in self.jobs)

    @classmethod
    def of(cls, name: str, jobs: Iterable[TraceJob], left_out: LeftOut, *notices: str) -> Self:
        """Return a trace of the jobs that can be replayed, and count the rest in `left_out`."""
        usable = []
        for job in jobs:
            if not 0 <= job.duration_s <= MAX_DURATION_S:
                left_out.add("has a run time that is negative or over 10 years", job.line)
            elif abs(job.submit_s) > _FARTHEST_S:
                left_out.add("has a submit time over 30,000 years away", job.line)
            elif job.gpus <= 0:
                left_out.add("asks for no GPU", job.line)
            else:
                usable.append(job)
        return cls(name=name, jobs=_in_order(usable), left_out=left_out, notices=notices)


def _in_order(jobs: list[TraceJob]) -> list[TraceJob]:
    """Sort jobs by submit time.

    If the file is already in order, oldest or newest first, its order settles ties. Otherwise the
    ids do.
    """
    for candidate in (jobs, jobs[::-1]):
        if all(a.submit_s <= b.submit_s for a, b in pairwise(candidate)):
            return candidate
    return sorted(jobs, key=lambda job: (job.submit_s, len(job.id), job.id))
