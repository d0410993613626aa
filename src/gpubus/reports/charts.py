"""The report page's charts, each drawn from a run's history."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from gpubus.model.history import History, Steps
from gpubus.model.units import format_duration, format_size
from gpubus.reports.summary import Summary, busy_gpus, busy_spans, jcts_of
from gpubus.reports.svg import Axis, Chart, number_axis, time_axis, time_label

COLOURS = 7  # The style sheet has one more, in grey, for all the rest.
MOST_BOXES, MOST_LANES = 4000, 64
BINS = 200
WIDE = 1080


class Panel(NamedTuple):
    title: str
    svg: str
    legend: tuple[str, ...] = ()
    wide: bool = False


def panels(history: History, summary: Summary) -> list[Panel]:
    found = [
        placement(history, time_axis(history.end_s, 10)),
        _queue(history),
        _utilization(history),
    ]
    if summary["jct_histogram_edges_s"]:
        found += [_histogram(summary), _distribution(history, summary)]
    return [*found, *([_traffic(history)] if history.traffic else []), _hosts(history)]


def _lanes(labels: list[str], x: Axis) -> Chart:
    every = ceil(len(labels) / 32) or 1
    ticks = [
        (len(labels) - n - 0.5, label[-20:]) for n, label in enumerate(labels) if n % every == 0
    ]
    height = 36 + max(min(24 * len(labels), 520), 48)
    return Chart(x, Axis(len(labels) or 1, ticks), WIDE, height, left=130)


def placement(history: History, x: Axis) -> Panel:
    spans = list(busy_spans(history))
    slots = {(host, gpu) for host, gpus in history.hosts.items() for gpu in gpus}
    slots |= {(host, gpu) for _, host, gpus, _, _ in spans for gpu in gpus}
    if len(slots) > MOST_LANES or sum(len(span[2]) for span in spans) > MOST_BOXES:
        return _load_by_host(history, x)
    lanes = {slot: len(slots) - n - 1 for n, slot in enumerate(sorted(slots))}
    chart = _lanes([f"{host}:{gpu}" for host, gpu in lanes], x)
    clients = [name for name, _ in Counter(job.client for job, *_ in spans).most_common()]
    named = sorted(clients[:COLOURS])
    for job, host, gpus, start_s, end_s in spans:
        series = named.index(job.client) if job.client in named else COLOURS
        tip = f"job {job.id} {job.name} of {job.client}: waited {format_duration(job.wait_s or 0)}"
        tip += f", ran {format_duration(end_s - start_s)}, {job.state or 'unfinished'}"
        for lane in (lanes[host, gpu] for gpu in gpus):
            chart.box(
                (max(start_s, 0), end_s),
                (lane + 0.12, lane + 0.88),
                series,
                tip,
                1 if job.completed or job.state is None else 0.45,
            )
    title = "Jobs on GPUs over time"
    legend = (*named, *["others"] * (len(clients) > COLOURS))
    return Panel(title, chart.render(title, grid=False), legend, wide=True)


def _load_by_host(history: History, x: Axis) -> Panel:
    """With too many jobs to draw each, a lane shows how busy a few hosts are."""
    hosts = sorted(history.hosts)
    size = ceil(len(hosts) / MOST_LANES) or 1
    groups = [hosts[at : at + size] for at in range(0, len(hosts), size)]
    group_of = {host: n for n, group in enumerate(groups) for host in group}
    spans = defaultdict(list)
    for job, host, gpus, start_s, end_s in busy_spans(history):
        spans[group_of.get(host)].append((job.share * len(gpus), start_s, end_s))
    chart = _lanes([group[0] for group in groups], x)
    width_s = history.end_s / BINS
    for n, group in enumerate(groups):
        slots, lane = sum(len(history.hosts[host]) for host in group), len(groups) - n - 1
        for at, busy in enumerate(busy_gpus(spans[n]).means(history.end_s, BINS)):
            if busy > 0.01 * slots > 0:
                chart.box(
                    (at * width_s, (at + 1) * width_s),
                    (lane + 0.06, lane + 0.94),
                    0,
                    "",
                    busy / slots,
                )
    title = "Jobs on GPUs over time: the share of each host's GPUs in use"
    return Panel(title, chart.render(title, grid=False), wide=True)


def _points(steps: Steps, end_s: float) -> list[tuple[float, float]]:
    if len(steps.points) <= 2 * BINS:
        return steps.points
    return [(end_s * n / BINS, mean) for n, mean in enumerate(steps.means(end_s, BINS))]


def _level(title: str, steps: Steps, end_s: float) -> Panel:
    points = _points(steps, end_s)
    chart = Chart(time_axis(end_s, 6), number_axis(max(level for _, level in points), least=1))
    chart.steps(points)
    return Panel(title, chart.render(title))


def _queue(history: History) -> Panel:
    return _level("Queue length", history.queue, history.end_s)


def _hosts(history: History) -> Panel:
    return _level("Live hosts", history.live_hosts, history.end_s)


def share_axis() -> Axis:
    return Axis(1, [(n / 4, f"{n / 4:.0%}") for n in range(5)])


def _utilization(history: History) -> Panel:
    slots = sum(map(len, history.hosts.values())) or 1
    busy = busy_gpus((job.share * len(gpus), a, b) for job, _, gpus, a, b in busy_spans(history))
    chart = Chart(time_axis(history.end_s, 6), share_axis())
    chart.steps((t, min(level / slots, 1)) for t, level in _points(busy, history.end_s))
    return Panel("Utilization", chart.render("Utilization"))


def _jct_axis(edges_s: list[float]) -> Axis:
    """One unit for each bin, which makes it logarithmic where the bins are."""
    every = ceil(len(edges_s) / 7)
    return Axis(len(edges_s) - 1, [(n, time_label(s)) for n, s in enumerate(edges_s)][::every])


def _histogram(summary: Summary) -> Panel:
    edges_s, counts = summary["jct_histogram_edges_s"], summary["jobs"]["jct_histogram"]
    chart = Chart(_jct_axis(edges_s), number_axis(max(counts), least=1))
    for n, count in enumerate(counts):
        tip = f"{count:,} from {time_label(edges_s[n])} to {time_label(edges_s[n + 1])}"
        chart.box((n + 0.04, n + 0.96), (0, count), 0, tip)
    return Panel("JCT histogram: jobs in each range", chart.render("JCT histogram"))


def _distribution(history: History, summary: Summary) -> Panel:
    edges_s, jcts_s = summary["jct_histogram_edges_s"], jcts_of(history.jobs.values())

    def place(jct_s: float) -> float:
        n = min(bisect_right(edges_s, jct_s), len(edges_s) - 1) - 1
        return n + float((jct_s - edges_s[n]) / (edges_s[n + 1] - edges_s[n]))

    ranks = sorted({*range(0, len(jcts_s), ceil(len(jcts_s) / BINS)), len(jcts_s) - 1})
    chart = Chart(_jct_axis(edges_s), share_axis())
    chart.steps([(0, 0), *((place(jcts_s[n]), (n + 1) / len(jcts_s)) for n in ranks)], filled=False)
    return Panel("JCT distribution: jobs done within", chart.render("JCT distribution"))


def _traffic(history: History) -> Panel:
    lines = []
    for _, events in sorted(history.traffic.items()):
        rate = Steps()
        for event in events:
            if event["over_s"] > 0:
                rate.set(
                    max(event["t"] - event["over_s"], 0), event["bytes"] / max(event["over_s"], 1)
                )
                rate.set(event["t"], 0)
        lines.append([point for point in _points(rate, history.end_s) if point[0] < history.end_s])
    return traffic(
        dict(zip(sorted(history.traffic), lines, strict=True)), time_axis(history.end_s, 6)
    )


def traffic(lines: Mapping[int, Sequence[tuple[float, float]]], x: Axis) -> Panel:
    """Each VLAN's bytes a second."""
    peak = max((level for line in lines.values() for _, level in line), default=0)
    unit = 1024 ** (max(int(peak).bit_length() - 1, 0) // 10)
    scaled = number_axis(peak / unit, lambda value: format_size(int(value * unit)))
    chart = Chart(x, scaled)
    for series, line in enumerate(lines.values()):
        chart.steps(((t, level / unit) for t, level in line), min(series, COLOURS), filled=False)
    legend = tuple(f"VLAN {vlan}" for vlan in lines)
    return Panel(
        "Traffic per VLAN, each second", chart.render("Traffic per VLAN"), legend[: COLOURS + 1]
    )
