"""Computes a run's statistics, which are the contents of `summary.json`."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil, floor, log10
from statistics import fmean
from typing import Any, NamedTuple

from gpubus.model.events import RUN_FORMAT, Event
from gpubus.model.history import Attempt, History, JobStory, Steps
from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN

Summary = dict[str, Any]
SERIES_POINTS = 100
_ROUND_TIMES_S = (
    [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30]
    + [60 * minutes for minutes in (1, 2, 5, 10, 30)]
    + [3600 * hours for hours in (1, 2, 4, 8, 24, 48, 96, 192)]
)


class BusySpan(NamedTuple):
    """The time for which a job held some GPUs of one host."""

    job: JobStory
    host: str
    gpus: tuple[int, ...]
    share: float  # Of each of those GPUs.
    start_s: float
    end_s: float

    def gpus_held(self) -> float:
        """Return how many GPUs the job held, counting a shared GPU as a fraction."""
        return self.share * len(self.gpus)


def summarize(history: History) -> Summary:
    about = history.about
    end_s = history.end_s
    jobs = list(history.jobs.values())
    by_client: dict[str, list[JobStory]] = defaultdict(list)
    for job in jobs:
        by_client[job.client].append(job)
    unanswered = Counter(client for client, _ in history.unanswered)
    edges_s = histogram_edges(jcts_of(jobs))
    summary: Summary = {
        "format": RUN_FORMAT,
        **{
            key: about[key]
            for key in ("mode", "name", "seed", "queue", "placement")
            if key in about
        },
        "duration_s": end_s,
        "interrupted": about.get("interrupted", False),
        "jobs": {
            **_job_figures(jobs, unanswered.total(), edges_s),
            "failed": sum(job.state not in (None, "succeeded") for job in jobs),
            "left_out": sum(each["jobs"] for each in about.get("left_out", ())),
            "makespan_s": _makespan_s(jobs),
        },
        "jct_histogram_edges_s": edges_s,
        "left_out": about.get("left_out", []),
        "overruns": {
            "worker": history.overruns[OVERRUN],
            "receiver": history.overruns[OVERRUN_SEEN],
        },
        "scheduler": {
            "leases": history.leases,
            "mean_queue": history.queue.means(end_s, 1)[0],
            "max_queue": history.queue.peak(),
            "mean_hosts": history.live_hosts.means(end_s, 1)[0],
            "queue_series": history.queue.means(end_s, SERIES_POINTS),
            "hosts_series": history.live_hosts.means(end_s, SERIES_POINTS),
        },
        "hosts": _host_figures(history),
        "clients": {
            name: _job_figures(by_client[name], unanswered[name], edges_s)
            for name in sorted(history.clients)
        },
        "vlans": {
            str(vlan): _vlan_figures(events, end_s)
            for vlan, events in sorted(history.traffic.items())
        },
        "routers": {
            name: {key: _sum_counts(events, key) for key in ("forwarded", "refused")}
            for name, events in sorted(history.routed.items())
        },
    }
    if history.is_mixed():
        summary["models"] = model_figures(history)
    rounded: Summary = rounded_figures(summary)
    return rounded


def jcts_of(jobs: Iterable[JobStory]) -> list[float]:
    """Return the job completion times of the jobs that completed, sorted."""
    return sorted(job.jct_s for job in jobs if job.completed and job.jct_s is not None)


def utilization(summary: Summary) -> float:
    """Return the share of all the hosts' GPU time that jobs held."""
    hosts = summary["hosts"].values()
    slots = sum(host["slots"] for host in hosts)
    return sum(host["slots"] * host["utilization"] for host in hosts) / slots if slots else 0.0


def percentile(ordered: Sequence[float], share: float) -> float:
    """Return the smallest value that at least `share` of the sorted values do not exceed."""
    return ordered[ceil(share * len(ordered)) - 1]


def busy_spans(history: History) -> Iterator[BusySpan]:
    """Yield a span for each host of each attempt. None goes past the run's end."""
    for job in history.jobs.values():
        attempts = list(job.earlier)
        if job.started_s is not None:
            until_s = history.end_s if job.ended_s is None else min(job.ended_s, history.end_s)
            end_s = max(until_s, job.started_s)
            attempts.append(Attempt(job.places, job.share, job.started_s, end_s))
        for attempt in attempts:
            for host, gpus in attempt.places:
                yield BusySpan(
                    job=job,
                    host=host,
                    gpus=gpus,
                    share=attempt.share,
                    start_s=attempt.started_s,
                    end_s=attempt.ended_s,
                )


def busy_gpus(spans: Iterable[BusySpan]) -> Steps:
    """Return the number of GPUs in use over time."""
    changes = []
    for span in spans:
        held = span.gpus_held()
        changes += [(span.start_s, held), (span.end_s, -held)]
    steps = Steps()
    level = 0.0
    for t, change in sorted(changes):
        level += change
        steps.set(t, round(level, 6))
    return steps


def histogram_edges(jcts_s: Sequence[float]) -> list[float]:
    """Return round edges for a histogram of the sorted JCTs.

    The edges are evenly spaced, unless the longest JCT dwarfs the median. Then they grow by
    factors.
    """
    if not jcts_s or jcts_s[-1] <= 0:
        return []
    median_s = jcts_s[len(jcts_s) // 2]
    longest_s = jcts_s[-1]
    if longest_s > 50 * median_s and median_s > 0.001:
        edges = [edge for edge in _ROUND_TIMES_S if edge > max(jcts_s[0], median_s / 100)]
        while not edges or edges[-1] <= longest_s:
            edges.append(2 * (edges[-1] if edges else median_s))
        return [0.0, *edges[: bisect_right(edges, longest_s) + 1]]
    width = round_step(max(longest_s / 20, 0.001))
    return [width * n for n in range(int(longest_s / width) + 2)]


def round_step(least: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least `least`."""
    power = 10.0 ** floor(log10(least))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= least)


def _job_figures(jobs: list[JobStory], unanswered: int, edges_s: list[float]) -> dict[str, Any]:
    """Return the figures of some jobs. `unanswered` submissions count only as submitted."""
    jcts_s = jcts_of(jobs)
    waits_s = [job.wait_s or 0.0 for job in jobs if job.completed]
    bins = Counter(min(bisect_right(edges_s, jct_s), len(edges_s) - 1) for jct_s in jcts_s)
    return {
        "submitted": len(jobs) + unanswered,
        "completed": len(jcts_s),
        "mean_jct_s": fmean(jcts_s) if jcts_s else None,
        "p99_jct_s": percentile(jcts_s, 0.99) if jcts_s else None,
        "max_jct_s": max(jcts_s, default=None),
        "mean_wait_s": fmean(waits_s) if waits_s else None,
        "max_wait_s": max(waits_s, default=None),
        "jct_histogram": [bins[n] for n in range(1, len(edges_s))],
    }


def _makespan_s(jobs: list[JobStory]) -> float | None:
    """Return the time from the first submission to the last finish, or None if none finished."""
    last_s = max((job.finished_s for job in jobs if job.finished_s is not None), default=None)
    return None if last_s is None else last_s - min(job.submitted_s for job in jobs)


def _host_figures(history: History) -> dict[str, Any]:
    beacons = _sum_counts([e for events in history.traffic.values() for e in events], "beacons")
    jobs: Counter[str] = Counter()
    busy_s: dict[str, float] = defaultdict(float)
    for span in busy_spans(history):
        jobs[span.host] += 1
        busy_s[span.host] += span.gpus_held() * (span.end_s - span.start_s)
    return {
        name: {
            "slots": len(gpus),
            "beacons": beacons.get(name, 0),
            "jobs": jobs[name],
            "utilization": busy_s[name] / (len(gpus) * history.end_s) if busy_s[name] else 0.0,
        }
        for name, gpus in sorted(history.hosts.items())
    }


def model_figures(history: History) -> dict[str, Any]:
    """Return how much each model of GPU was used. GPUs of no known model are under the name ""."""
    slots = Counter(
        history.model_of(host, gpu) for host, gpus in history.hosts.items() for gpu in gpus
    )
    job_ids: dict[str, set[int]] = defaultdict(set)
    busy_s: dict[str, float] = defaultdict(float)
    for span in busy_spans(history):
        for gpu in span.gpus:
            model = history.model_of(span.host, gpu)
            job_ids[model].add(span.job.id)
            busy_s[model] += span.share * (span.end_s - span.start_s)
    return {
        model: {
            "slots": count,
            "jobs": len(job_ids[model]),
            "busy_s": busy_s[model],
            "utilization": busy_s[model] / (count * history.end_s) if busy_s[model] else 0.0,
        }
        for model, count in sorted(slots.items())
    }


def _vlan_figures(events: list[Event], end_s: float) -> dict[str, Any]:
    totals = {key: sum(e[key] for e in events) for key in ("frames", "deliveries", "bytes", "lost")}
    throughput_bps = 8 * totals["bytes"] / end_s if end_s else 0.0
    return {**totals, "throughput_bps": throughput_bps, "kinds": _sum_counts(events, "kinds")}


def _sum_counts(events: list[Event], key: str) -> dict[str, int]:
    """Add up the counts by name that each event has under `key`."""
    total: Counter[str] = Counter()
    for event in events:
        total.update(event.get(key, {}))
    return dict(sorted(total.items()))


def rounded_figures(value: Any) -> Any:
    """Return `value` with every float in it rounded to six places."""
    if isinstance(value, dict):
        return {key: rounded_figures(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded_figures(item) for item in value]
    return round(value, 6) if isinstance(value, float) else value
