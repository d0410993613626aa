"""A parameter study: one row for each setting, with 95% confidence intervals over its seeds."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, stdev

from gpubus.reports.summary import Summary

_FIGURES = (
    *(
        ("jobs", key)
        for key in (
            "submitted",
            "completed",
            "mean_jct_s",
            "p99_jct_s",
            "mean_wait_s",
            "makespan_s",
        )
    ),
    ("scheduler", "mean_queue"),
)
COLUMNS = (
    "seeds",
    *(f"{key}{end}" for key in (*(k for _, k in _FIGURES), "utilization") for end in ("", "_ci95")),
)
_SMALL_T = (
    12.706,
    4.303,
    3.182,
    2.776,
    2.571,
)  # Student's t at 97.5%, for 1 to 5 degrees of freedom.


def study_row(summaries: Sequence[Summary]) -> list[float | None]:
    """The cells of COLUMNS. An interval is given as its half-width."""
    samples = [[summary[part][key] for summary in summaries] for part, key in _FIGURES]
    samples.append([utilization(summary) for summary in summaries])
    row: list[float | None] = [len(summaries)]
    for values in ([value for value in each if value is not None] for each in samples):
        spread = (
            _t(len(values) - 1) * stdev(values) / sqrt(len(values)) if len(values) > 1 else None
        )
        row += [fmean(values) if values else None, spread]
    return row


def utilization(summary: Summary) -> float:
    hosts = summary["hosts"].values()
    slots = sum(host["slots"] for host in hosts)
    return sum(host["slots"] * host["utilization"] for host in hosts) / slots if slots else 0.0


def _t(degrees: int) -> float:
    if degrees <= len(_SMALL_T):
        return _SMALL_T[degrees - 1]
    z = NormalDist().inv_cdf(0.975)  # The Cornish-Fisher expansion, good to 0.1% from here on.
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))
