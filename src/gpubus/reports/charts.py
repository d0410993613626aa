"""Draws the report page's charts from a run's history. The dashboard uses two of them."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

from gpubus.model.history import History, Steps
from gpubus.model.units import format_duration, format_size
from gpubus.reports.figures import NO_MODEL
from gpubus.reports.summary import BusySpan, Summary, busy_gpus, busy_spans, jcts_of
from gpubus.reports.svg import Axis, Chart, lane_axis, number_axis, time_axis, time_label

COLOURS = 7  # The style sheet has one more, in grey, for all the rest.
MAX_BOXES = 4000
MAX_LANES = 64
MAX_LANE_LABELS = 32
LABEL_CHARS = 20  # Of a lane's label. A longer one loses its beginning.
BINS = 200  # A chart with too many points shows the means of this many periods.
MODEL_BINS = 40
WIDE = 1080  # The width of a chart that spans the page.


class Panel(NamedTuple):
    """A chart with its title, and the names of its series in the order of their colours."""

    title: str
    svg: str
    legend: tuple[str, ...] = ()
    wide: bool = False


def panels(history: History, summary: Summary) -> list[Panel]:
    """Return the report's charts, in the order of the page."""
    found = [
        placement(history, time_axis(history.end_s, 10)),
        _level_panel("Queue length", history.queue, history.end_s),
        _utilization(history),
    ]
    if history.is_mixed():
        found.append(_utilization_by_model(history, summary))
    if summary["jct_histogram_edges_s"]:
        found += [_histogram(summary), _distribution(history, summary)]
    if history.traffic:
        found.append(_run_traffic(history))
    found.append(_level_panel("Live hosts", history.live_hosts, history.end_s))
    return found


def legend_of(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names that get a colour of their own, and "others" if there are more."""
    return (*names[:COLOURS], "others") if len(names) > COLOURS else tuple(names)


def _lane_chart(labels: list[str], x: Axis, label_chars: int = LABEL_CHARS) -> Chart:
    lanes = lane_axis([label[-label_chars:] for label in labels])
    every = ceil(len(labels) / MAX_LANE_LABELS) or 1
    height = 36 + max(min(24 * len(labels), 520), 48)
    return Chart(
        x, lanes._replace(ticks=lanes.ticks[::every]), WIDE, height, left=10 + 6 * label_chars
    )


def placement(history: History, x: Axis) -> Panel:
    """Draw a lane for each GPU, with a box for each job in the colour of its client."""
    spans = list(busy_spans(history))
    slots = {(host, gpu) for host, gpus in history.hosts.items() for gpu in gpus}
    slots |= {(span.host, gpu) for span in spans for gpu in span.gpus}
    if len(slots) > MAX_LANES or sum(len(span.gpus) for span in spans) > MAX_BOXES:
        return _load_by_host(history, spans, x)
    # Lanes are numbered from the bottom, and the first GPU goes at the top.
    lanes = {slot: len(slots) - n - 1 for n, slot in enumerate(sorted(slots))}
    if history.is_mixed():
        labels = [f"{host}:{n} {history.model_of(host, n)[-LABEL_CHARS:]}" for host, n in lanes]
        longest = max(map(len, labels))
        chart = _lane_chart(labels, x, label_chars=min(longest + 4, 2 * LABEL_CHARS))
    else:
        chart = _lane_chart([f"{host}:{gpu}" for host, gpu in lanes], x)
    busiest = [name for name, _ in Counter(span.job.client for span in spans).most_common()]
    coloured = sorted(busiest[:COLOURS])
    for span in spans:
        job = span.job
        series = coloured.index(job.client) if job.client in coloured else COLOURS
        tip = f"job {job.id} {job.name} of {job.client}: waited {format_duration(job.wait_s or 0)}"
        tip += f", ran {format_duration(span.end_s - span.start_s)}, {job.state or 'unfinished'}"
        opacity = 1 if job.completed or job.state is None else 0.45
        times_s = (max(span.start_s, 0), span.end_s)
        for gpu in span.gpus:
            lane = lanes[span.host, gpu]
            chart.box(times_s, (lane + 0.12, lane + 0.88), series, tip, opacity)
    title = "Jobs on GPUs over time"
    legend = legend_of(coloured + busiest[COLOURS:])
    return Panel(title, chart.render(title, grid=False), legend, wide=True)


def _load_by_host(history: History, spans: list[BusySpan], x: Axis) -> Panel:
    """Draw a lane for each group of hosts, shaded by its load, when the jobs are too many."""
    hosts = sorted(history.hosts)
    hosts_per_lane = ceil(len(hosts) / MAX_LANES) or 1
    groups = [hosts[at : at + hosts_per_lane] for at in range(0, len(hosts), hosts_per_lane)]
    group_of = {host: n for n, group in enumerate(groups) for host in group}
    spans_by_group = defaultdict(list)
    for span in spans:
        spans_by_group[group_of.get(span.host)].append(span)
    chart = _lane_chart([group[0] for group in groups], x)
    width_s = history.end_s / BINS
    for n, group in enumerate(groups):
        slots = sum(len(history.hosts[host]) for host in group)
        lane = len(groups) - n - 1
        for at, busy in enumerate(busy_gpus(spans_by_group[n]).means(history.end_s, BINS)):
            if slots and busy > 0.01 * slots:
                times_s = (at * width_s, (at + 1) * width_s)
                chart.box(times_s, (lane + 0.06, lane + 0.94), series=0, opacity=busy / slots)
    title = "Jobs on GPUs over time: the share of each host's GPUs in use"
    return Panel(title, chart.render(title, grid=False), wide=True)


def _points(steps: Steps, end_s: float) -> list[tuple[float, float]]:
    """Return the steps' own points or, if they are too many to draw, their means over BINS."""
    if len(steps.points) <= 2 * BINS:
        return steps.points
    return [(end_s * n / BINS, mean) for n, mean in enumerate(steps.means(end_s, BINS))]


def _level_panel(title: str, steps: Steps, end_s: float) -> Panel:
    points = _points(steps, end_s)
    chart = Chart(time_axis(end_s, 6), number_axis(max(level for _, level in points), min_step=1))
    chart.steps(points)
    return Panel(title, chart.render(title))


def share_axis() -> Axis:
    """Return an axis from 0% to 100%."""
    return Axis(1, [(n / 4, f"{n / 4:.0%}") for n in range(5)])


def _utilization(history: History) -> Panel:
    slots = sum(map(len, history.hosts.values())) or 1
    busy = busy_gpus(busy_spans(history))
    chart = Chart(time_axis(history.end_s, 6), share_axis())
    chart.steps((t, min(level / slots, 1)) for t, level in _points(busy, history.end_s))
    return Panel("Utilization", chart.render("Utilization"))


def _utilization_by_model(history: History, summary: Summary) -> Panel:
    """Draw a line for each of the most numerous models."""
    slots = Counter({model: each["slots"] for model, each in summary["models"].items()})
    models = sorted(model for model, _ in slots.most_common(COLOURS))
    spans_by_model = defaultdict(list)
    for span in busy_spans(history):
        for gpu in span.gpus:
            spans_by_model[history.model_of(span.host, gpu)].append(span._replace(gpus=(gpu,)))
    chart = Chart(time_axis(history.end_s, 6), share_axis())
    for series, model in enumerate(models):
        # Means over periods, since the lines of a few GPUs each would hide one another.
        means = busy_gpus(spans_by_model[model]).means(history.end_s, MODEL_BINS)
        levels = (min(mean / slots[model], 1) for mean in means)
        points = ((history.end_s * n / MODEL_BINS, level) for n, level in enumerate(levels))
        chart.steps(points, series, filled=False)
    title = "Utilization of each model"
    return Panel(title, chart.render(title), tuple(model or NO_MODEL for model in models))


def _jct_axis(edges_s: list[float]) -> Axis:
    """Return an axis with one unit for each bin, which is logarithmic if the bins are."""
    every = ceil(len(edges_s) / 7)
    return Axis(len(edges_s) - 1, [(n, time_label(s)) for n, s in enumerate(edges_s)][::every])


def _histogram(summary: Summary) -> Panel:
    edges_s = summary["jct_histogram_edges_s"]
    counts = summary["jobs"]["jct_histogram"]
    chart = Chart(_jct_axis(edges_s), number_axis(max(counts), min_step=1))
    for n, count in enumerate(counts):
        tip = f"{count:,} from {time_label(edges_s[n])} to {time_label(edges_s[n + 1])}"
        chart.box((n + 0.04, n + 0.96), (0, count), series=0, tip=tip)
    return Panel("JCT histogram: jobs in each range", chart.render("JCT histogram"))


def _distribution(history: History, summary: Summary) -> Panel:
    """Draw the share of jobs that completed within each time, on the histogram's axis."""
    edges_s = summary["jct_histogram_edges_s"]
    jcts_s = jcts_of(history.jobs.values())

    def place(jct_s: float) -> float:
        n = min(bisect_right(edges_s, jct_s), len(edges_s) - 1) - 1
        return n + float((jct_s - edges_s[n]) / (edges_s[n + 1] - edges_s[n]))

    ranks = sorted({*range(0, len(jcts_s), ceil(len(jcts_s) / BINS)), len(jcts_s) - 1})
    chart = Chart(_jct_axis(edges_s), share_axis())
    chart.steps([(0, 0), *((place(jcts_s[n]), (n + 1) / len(jcts_s)) for n in ranks)], filled=False)
    return Panel("JCT distribution: jobs done within", chart.render("JCT distribution"))


def _run_traffic(history: History) -> Panel:
    lines = {}
    for vlan, events in sorted(history.traffic.items()):
        rate = Steps()
        for event in events:  # Each counts the bytes of the `over_s` seconds before it.
            if event["over_s"] > 0:
                began_s = max(event["t"] - event["over_s"], 0)
                rate.set(began_s, event["bytes"] / max(event["over_s"], 1))
                rate.set(event["t"], 0)
        lines[vlan] = [(t, level) for t, level in _points(rate, history.end_s) if t < history.end_s]
    return traffic(lines, time_axis(history.end_s, 6))


def traffic(lines: Mapping[int, Sequence[tuple[float, float]]], x: Axis) -> Panel:
    """Draw each VLAN's bytes a second. `lines` has the (time, rate) points, by VLAN."""
    peak = max((level for line in lines.values() for _, level in line), default=0)
    # Ticks are round numbers of the largest unit (B, KiB, MiB...) that the peak reaches.
    unit = 1024 ** (max(int(peak).bit_length() - 1, 0) // 10)
    scaled = number_axis(peak / unit, lambda value: format_size(int(value * unit)))
    chart = Chart(x, scaled)
    for series, line in enumerate(lines.values()):
        chart.steps(((t, level / unit) for t, level in line), min(series, COLOURS), filled=False)
    legend = legend_of([f"VLAN {vlan}" for vlan in lines])
    return Panel("Traffic per VLAN, each second", chart.render("Traffic per VLAN"), legend)
