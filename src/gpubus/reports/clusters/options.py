"""The figures by which clusters are compared. Each cluster in a comparison is an **option**.

A small cluster leaves out the jobs that it can never run. Those are the large ones, so its means
would look best, both because they lack those jobs and because its other jobs never wait behind
them. So each option has two sets of figures: one from a replay of all that it can run, and one
from a replay of just the **same jobs**, which are those that every option can run.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gpubus.model.history import History
from gpubus.reports.summary import (
    Summary,
    jcts_of,
    model_figures,
    percentile,
    rounded_figures,
)

ABOUT_EQUAL = 1.05  # A replay cannot be trusted to tell apart means that are closer than this.
Reasons = Sequence[Mapping[str, Any]]  # Why jobs were left out, as in a summary's `left_out`.


class Figures(NamedTuple):
    """How the jobs of one replay fared."""

    jobs: int
    mean_jct_s: float
    median_jct_s: float
    p95_jct_s: float
    mean_wait_s: float
    max_wait_s: float
    last_submit_s: float
    last_start_s: float  # Of the job that was the last to start for the first time.
    makespan_s: float
    utilization: Mapping[str, float]  # By model.


def figures_of(history: History) -> Figures | None:
    """Return the replay's figures, or None if it completed no job."""
    jobs = [job for job in history.jobs.values() if job.completed]
    if not jobs:
        return None
    jcts_s = jcts_of(jobs)
    waits_s = [job.wait_s or 0.0 for job in jobs]
    starts_s = (job.earlier[0].started_s if job.earlier else job.started_s or 0.0 for job in jobs)
    return Figures(
        jobs=len(jobs),
        mean_jct_s=fmean(jcts_s),
        median_jct_s=percentile(jcts_s, 0.5),
        p95_jct_s=percentile(jcts_s, 0.95),
        mean_wait_s=fmean(waits_s),
        max_wait_s=max(waits_s),
        last_submit_s=max(job.submitted_s for job in jobs),
        last_start_s=max(starts_s),
        makespan_s=history.end_s,
        utilization={model: each["utilization"] for model, each in model_figures(history).items()},
    )


class Option(NamedTuple):
    """One cluster under one queue order, and how the trace fared there."""

    letter: str
    spec: str  # As it was given to --cluster.
    gpus: str  # In words, as in "2 x V100 + 4 x K80".
    hardware: str  # The same in full, with its machines. For the live cluster, `gpus` is brief.
    queue: str
    cannot_run: frozenset[int]  # The positions in the trace of the jobs that it can never run.
    why_not: Reasons
    work_left_out: float  # Those jobs' part of the trace's GPU time.
    own_jobs: Figures | None
    same_jobs: Figures | None
    summary: Summary  # Of the replay of its own jobs.

    def name(self) -> str:
        return f"{self.letter} ({self.gpus})"


class AssumedSpeed(NamedTuple):
    """How fast the trace's jobs were taken to be on one model. A job's duration is at speed 1."""

    model: str
    overall: float  # The speed at which all the trace's work would be done there.
    slowest: float
    fastest: float
    is_guess: bool  # Nobody has measured these jobs on the model.


class Comparison(NamedTuple):
    """All that was found. Each of `rounds` has every cluster, under one choice of queue order."""

    trace: str
    jobs: int
    period_s: float  # From the first job's submission to the last's.
    unusable: Reasons  # Of the trace's rows that are no jobs to replay.
    rounds: Sequence[Sequence[Option]]
    speeds: Sequence[AssumedSpeed]
    assumptions: Sequence[str]

    @property
    def options(self) -> Sequence[Option]:
        """Return the first round, on which the conclusion rests."""
        return self.rounds[0]

    def same_jobs(self) -> int:
        return self.jobs - len(frozenset().union(*(each.cannot_run for each in self.options)))

    def runs_differ(self) -> bool:
        """Return whether some option can run a job that another cannot."""
        return len({option.cannot_run for option in self.options}) > 1


def ranked(options: Sequence[Option]) -> list[Option]:
    """Return the options, the best first: those that run the most jobs, and of them the quickest.

    Options that leave out equally many jobs are timed on all their own jobs if those are the same,
    and otherwise on the jobs that every option can run.
    """

    def standing(option: Option) -> tuple[int, float]:
        left_out = len(option.cannot_run)
        peers = {each.cannot_run for each in options if len(each.cannot_run) == left_out}
        figures = option.own_jobs if len(peers) == 1 else option.same_jobs
        return left_out, figures.mean_jct_s if figures else 0.0

    return sorted(options, key=standing)


def as_json(comparison: Comparison) -> dict[str, Any]:
    """Return each cluster's summary by its spec, or with several orders, by spec and then order."""
    found: dict[str, Any] = {}
    for options in comparison.rounds:
        best_first = [option.letter for option in ranked(options)]
        for option in options:
            standing = {
                "letter": option.letter,
                "gpus": option.gpus,
                "rank": best_first.index(option.letter) + 1,
                "cannot_run": len(option.cannot_run),
                "work_left_out": option.work_left_out,
                "own_jobs": option.own_jobs._asdict() if option.own_jobs else None,
                "same_jobs": option.same_jobs._asdict() if option.same_jobs else None,
            }
            summary = option.summary | {"comparison": rounded_figures(standing)}
            if len(comparison.rounds) == 1:
                found[option.spec] = summary
            else:
                found.setdefault(option.spec, {})[option.queue] = summary
    return found
