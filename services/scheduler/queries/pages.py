"""One page of a listing of jobs.

If asked, a page **folds** the jobs of one sweep that are in the same state into one entry, so that
a sweep of 100,000 jobs is a few lines. Running jobs, reruns and jobs with a warning stay apart.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import attrgetter

from gpubus.messages.asking import Fold, JobList
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.messages.levels import LEVEL, LEVEL_OF_0_3
from gpubus.messages.limits import MAX_JOB_BYTES, text_bytes
from gpubus.model.ranges import merged

PAGE_JOBS = 1000
PAGE_ENDED_JOBS = 4000  # Folded or not, each is read from the journal while all else waits.
PAGE_FOLDED_JOBS = 40_000  # Those in memory cost less, but all else waits for them too.
_LIKENESS = attrgetter("sweep", "state", "held", "doubt", "rerun_of", "usage")
_ID = attrgetter("id")
_NAME = attrgetter("spec.name")
_BYTES_PER_RANGE = 20


class Page:
    """Collects jobs until it is as long, or as large, as one answer may be."""

    def __init__(self, describe: Callable[[Job], Job], starts_at: Mapping[int, float]) -> None:
        self._describe = describe
        self._starts_at = starts_at
        self._jobs: list[Job] = []
        self._folds: dict[object, _Folding] = {}
        self._room_bytes = MAX_JOB_BYTES
        self._ended = 0  # How many finished jobs have been folded.
        self._folded = 0  # How many jobs have been, finished or not.

    def of(self, jobs: Iterable[Job], *, fold: bool) -> JobList:
        """Return as many of the jobs as fit. To be folded, they must be in the order of ids."""
        runs = _runs(jobs) if fold else ([job] for job in jobs)
        for run in runs:
            if self._is_full():
                return self._listing(more=True)
            if fold and _may_fold(run[0]):
                self._fold(run)
            elif not self._add(run[0]):
                return self._listing(more=True)
        return self._listing(more=False)

    def _is_full(self) -> bool:
        is_long = len(self._jobs) + len(self._folds) >= PAGE_JOBS
        is_slow = self._ended >= PAGE_ENDED_JOBS or self._folded >= PAGE_FOLDED_JOBS
        return is_long or is_slow or self._room_bytes < 0

    def _add(self, job: Job) -> bool:
        """Add the job if it fits, and return whether it did. A page's first job always fits."""
        job = self._describe(job)
        self._room_bytes -= _rough_bytes(job)
        if fits := self._room_bytes >= 0 or not (self._jobs or self._folds):
            self._jobs.append(job)
        return fits

    def _fold(self, run: list[Job]) -> None:
        first = run[0]
        if (key := (first.sweep, first.state, first.held, first.doubt)) not in self._folds:
            job = self._describe(first)
            self._folds[key] = _Folding(job._replace(spec=job.spec._replace(argv=())))
            self._room_bytes -= _rough_bytes(job)
        self._room_bytes -= _BYTES_PER_RANGE * self._folds[key].add(run, self._starts_at)
        self._folded += len(run)
        if first.state in FINAL_STATES:
            self._ended += len(run)

    def _listing(self, *, more: bool) -> JobList:
        folds = tuple(each.done() for each in self._folds.values())
        return JobList(
            jobs=tuple(self._jobs), more=more, level=LEVEL_OF_0_3, full_level=LEVEL, folds=folds
        )


class _Folding:
    """A fold that is being built. Its first job stands for them all."""

    def __init__(self, first: Job) -> None:
        self._first = first
        self._ids: list[tuple[int, int]] = []
        self._names: set[str] = set()
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._expected: list[float] = []

    def add(self, run: list[Job], starts_at: Mapping[int, float]) -> int:
        """Add the jobs, and return how many ranges of ids they took."""
        low, high = run[0].id, run[-1].id
        is_unbroken = high - low < len(run)
        ids = ((low, high),) if is_unbroken else merged((job.id, job.id) for job in run)
        self._ids += ids
        self._names.update(map(_NAME, run))
        if run[0].state != "queued":
            self._starts += [job.started_at for job in run if job.started_at]
            self._ends += [job.finished_at for job in run if job.finished_at]
        elif not run[0].held:
            self._expected += filter(None, map(starts_at.get, map(_ID, run)))
        return len(ids)

    def done(self) -> Fold:
        job = self._first._replace(
            started_at=min(self._starts, default=None),
            finished_at=max(self._ends, default=None),
            expected_start_at=min(self._expected, default=None),
        )
        return Fold(job=job, ids=merged(self._ids), names=(min(self._names), max(self._names)))


def _may_fold(job: Job) -> bool:
    has_a_warning = job.usage and job.usage.warning
    return bool(job.sweep) and job.state != "running" and not job.rerun_of and not has_a_warning


def _runs(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Yield the jobs in runs: neighbours that fold together, and each of the others alone."""
    for _, alike in groupby(jobs, _LIKENESS):
        for first in alike:
            yield [first, *islice(alike, PAGE_JOBS - 1)] if _may_fold(first) else [first]  # noqa: B031


def _rough_bytes(job: Job) -> int:
    """Estimate the job's packed size. A frame holds twice MAX_JOB_BYTES, which allows for error."""
    spec = job.spec
    leases = len(job.leases) + sum(map(len, job.earlier))
    text = len(spec.name) + len(job.reason or "") + len(job.setback or "")
    records = leases + len(job.copies) + len(job.checkpoints) + len(spec.data)
    if job.metrics:
        text += sum(len(name) + 8 for name, _ in job.metrics.values)
    return 1000 + 2 * text + text_bytes(spec) + 3 * len(spec.argv) + 200 * records
