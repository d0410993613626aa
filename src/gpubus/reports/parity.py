"""The nine checks that say whether two runs agree."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from gpubus.model.history import History, JobStory
from gpubus.model.timing import TOLERANCE_S, overran
from gpubus.reports.summary import jcts_of

Verdict = Literal["PASS", "WARN", "FAIL", "SKIP"]
Unit = tuple[str, int]


class Result(NamedTuple):
    number: int
    check: str
    verdict: Verdict
    value: float | None
    detail: str


class Lacking(Exception):
    """A run lacks what this check needs. The message says what."""


def units_of(run: History) -> dict[Unit, JobStory]:
    """Jobs by their client and their number among its jobs. Ids can differ between two runs."""
    numbers: Counter[str] = Counter()
    units = {}
    for job in run.jobs.values():
        numbers[job.client] += 1
        units[job.client, job.unit or numbers[job.client]] = job
    return units


def ks_distance(a: Sequence[float], b: Sequence[float], *, tolerance: float = TOLERANCE_S) -> float:
    """The Kolmogorov-Smirnov distance of two sorted samples, with close times as equal."""
    return max(
        bisect_right(one, x) / len(one) - bisect_right(other, x + tolerance) / len(other)
        for one, other in ((a, b), (b, a))
        for x in one
    )


def _in_start_order(run: History) -> list[tuple[Unit, JobStory]]:
    # By grant: which of two hosts was the quicker to fork is no decision of the scheduler's.
    started = [(unit, job) for unit, job in units_of(run).items() if job.granted_s is not None]
    if not started:
        raise Lacking("a run started no job")
    return sorted(started, key=lambda item: (item[1].granted_s, item[1].id))


def _completed(run: History) -> list[JobStory]:
    if not (jobs := [job for job in run.jobs.values() if job.completed]):
        raise Lacking("a run completed no job")
    return jobs


def _selection(*runs: History) -> float:
    a, b = ({(u, h) for u, job in _in_start_order(run) for h, _ in job.places} for run in runs)
    return len(a & b) / len(a | b)


def _score(*runs: History) -> float:
    return ks_distance(*(sorted(job.wait_s or 0.0 for job in _completed(run)) for run in runs))


def _order(*runs: History) -> float:
    a, b = ([unit for unit, _ in _in_start_order(run)] for run in runs)
    return sum(x == y for x, y in zip(a, b, strict=False)) / max(len(a), len(b))


def _lag(*runs: History) -> float:
    if not all(run.jobs for run in runs):
        raise Lacking("a run queued no job")
    a, b = (run.queue.means(run.end_s, 1)[0] for run in runs)
    return abs(a - b)


def _participation(*runs: History) -> float:
    a, b = (Counter(h for _, job in _in_start_order(run) for h, _ in job.places) for run in runs)
    return max(abs(a[host] - b[host]) for host in a | b)


def _outcome(*runs: History) -> float:
    a, b = (fmean(jcts_of(_completed(run))) for run in runs)
    return abs(a - b) / (min(a, b) or max(a, b) or 1)


def _duration(*runs: History) -> float:
    return ks_distance(*(jcts_of(_completed(run)) for run in runs))


def _clock(*runs: History) -> float:
    if not all(run.stamps["received"] for run in runs):
        raise Lacking("a run has no task_recv events")
    return sum(run.stamps["wrong"] for run in runs)


def _contention(*runs: History) -> float:
    shares = []
    for run in runs:
        timed = [(j.compute_s, j.budget_s) for j in run.jobs.values()]
        late = [overran(c, b) for c, b in timed if c is not None and b is not None]
        if not late:
            raise Lacking("a run has no time budgets")
        shares.append(fmean(late))
    return max(shares)


class Check(NamedTuple):
    name: str
    measure: Callable[[Any, Any], float]
    what: str  # Formats the value.
    sign: Literal[">=", "<", "<="]
    passes: float
    warns: float

    def verdict(self, value: float) -> Verdict:
        def within(bound: float) -> bool:
            return {">=": value >= bound, "<": value < bound, "<=": value <= bound}[self.sign]

        return "PASS" if within(self.passes) else "WARN" if within(self.warns) else "FAIL"


CHECKS = (
    Check("selection", _selection, "Jaccard of the (job, host) pairs {:.2f}", ">=", 0.7, 0.4),
    Check("score", _score, "KS distance of waits {:.2f}", "<", 0.2, 0.35),
    Check("order", _order, "share of jobs with the same start rank {:.2f}", ">=", 0.7, 0.4),
    Check("lag", _lag, "gap in mean queue length {:.2f}", "<", 1, 2),
    Check("participation", _participation, "largest gap in jobs per host {:.0f}", "<", 10, 25),
    Check("outcome", _outcome, "relative gap in mean JCT {:.4f}", "<", 0.05, 0.10),
    Check("duration", _duration, "KS distance of JCTs {:.2f}", "<", 0.2, 0.4),
    Check("clock", _clock, "sends unstamped or after their receipt {:.0f}", "<=", 0, 0),
    Check("contention", _contention, "share of jobs that overran {:.2f}", "<=", 0.10, 0.25),
)


def compare(a: object, b: object, checks: Sequence[Check] = CHECKS) -> list[Result]:
    results = []
    for number, check in enumerate(checks, 1):
        try:
            value = check.measure(a, b)
        except Lacking as why:
            results.append(Result(number, check.name, "SKIP", None, str(why)))
        else:
            detail = f"{check.what.format(value)} (pass: {check.sign} {check.passes:g})"
            results.append(Result(number, check.name, check.verdict(value), value, detail))
    return results
