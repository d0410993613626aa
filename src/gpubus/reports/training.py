"""A training run's dashboard, drawn from its events."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from math import ceil
from typing import Any, TypeVar

from gpubus.model.units import format_duration
from gpubus.reports.charts import COLOURS, WIDE, Panel
from gpubus.reports.figures import Table
from gpubus.reports.page import document, figure, table
from gpubus.reports.svg import Axis, Chart, number_axis, spanning_axis, time_axis

Event = dict[str, Any]
Line = list[tuple[float, float]]
T = TypeVar("T")
LAST_WINDOWS = 12
POINTS = 400


def dashboard(
    title: str, kinds: Mapping[str, Sequence[Event]], latest: Sequence[Event], theme: str
) -> str:
    """`kinds` samples the whole run, and `latest` has every recent event."""
    rounds, members = kinds.get("sync_end", []), kinds.get("members", [])
    drawn = [*panels(kinds), *_last_windows(latest)]
    headline = _headline(rounds, members)
    for name, line in list(_curves(kinds.get("eval", [])).items())[:3]:
        headline[name] = f"{line[-1][1]:.4g}"
    rows: list[tuple[object, ...]] = [
        (format_duration(each["t"]), ", ".join(map(str, each["ranks"])), each["dropped"])
        for each in members
    ]
    sections = [*map(figure, drawn), table(Table(("From", "Ranks", "Dropped so far"), rows))]
    return document(title, headline, [], sections, theme)


def panels(kinds: Mapping[str, Sequence[Event]]) -> list[Panel]:
    rounds = kinds.get("sync_end", [])
    scalars, evaluations = (_curves(kinds.get(kind, [])) for kind in ("metrics", "eval"))
    epochs = max((each["epoch"] for each in rounds), default=0)
    found = [_over_epochs(name, {name: line}, epochs) for name, line in scalars.items()]
    found += [_over_epochs(f"Evaluation: {k}", {k: v}, epochs) for k, v in evaluations.items()]
    return [*found, *(_of_rounds(rounds, epochs) if rounds else ())]


def thinned(items: list[T]) -> list[T]:
    """Evenly spaced ones, which end with the last."""
    return items[:: -(ceil(len(items) / POINTS) or 1)][::-1]


def _headline(rounds: Sequence[Event], members: Sequence[Event]) -> dict[str, str]:
    if not rounds:
        return {"epochs": "0"}
    first, last = rounds[0], rounds[-1]
    steps = last["step"] - first["step"] + sum(first["batches"].values())
    elapsed_s = last["t"] - members[0]["t"]
    return {
        "epochs": f"{last['epoch']:.2f}",
        "steps": f"{last['step']:,}, in {last['averaging']:,} averagings",
        "time": format_duration(elapsed_s),
        "steps a second": f"{steps / (elapsed_s or 1):,.1f}",
        "ranks": str(len(members[-1]["ranks"])),
    }


def _curves(events: Iterable[Event]) -> dict[str, Line]:
    lines: dict[str, Line] = {}
    for values in (each["values"] for each in events):
        for name in (name for name in values if name not in ("epoch", "step")):
            lines.setdefault(name, []).append((values["epoch"], values[name]))
    return lines


def _of_rounds(rounds: Sequence[Event], epochs: float) -> Iterable[Panel]:
    def line(value_of: Callable[[Event], float | None]) -> Line:
        return [(e["epoch"], value) for e in rounds if (value := value_of(e)) is not None]

    def by_rank(key: str) -> dict[str, Line]:
        lines: dict[str, Line] = {f"rank {rank}": [] for rank in _ranks(rounds)}
        for each in rounds:
            for rank, value in each[key].items():
                lines[f"rank {rank}"].append((each["epoch"], value))
        return lines

    yield _over_epochs("Milliseconds a step", by_rank("step_ms"), epochs, 0, has_legend=True)
    yield _over_epochs("Learning rate", {"": line(lambda each: each["lr"])}, epochs, 0)
    if divergence := line(lambda each: each["divergence"]):
        yield _over_epochs("Steps in a window", by_rank("batches"), epochs, 0, has_legend=True)
        yield _over_epochs("Divergence", {"": divergence}, epochs, 0)


def _ranks(rounds: Iterable[Event]) -> list[str]:
    return sorted({rank for each in rounds for rank in each["batches"]}, key=int)


def _over_epochs(
    title: str, lines: Mapping[str, Line], epochs: float, *also: float, has_legend: bool = False
) -> Panel:
    return curves(f"{title}, by epoch", lines, number_axis(epochs), *also, has_legend=has_legend)


def curves(
    title: str, lines: Mapping[str, Line], x: Axis, *also: float, has_legend: bool = False
) -> Panel:
    """The y axis takes in `also`, such as 0."""
    values = [*also, *(value for line in lines.values() for _, value in line)]
    chart = Chart(x, spanning_axis(min(values), max(values)))
    for series, line in enumerate(lines.values()):
        chart.line(line, min(series, COLOURS), dotted=len(line) < 30)
    names = list(lines) if has_legend else []
    legend = (*names[:COLOURS], *["others"] * (len(names) > COLOURS))
    return Panel(title, chart.render(title), legend)


def _last_windows(latest: Sequence[Event]) -> Iterable[Panel]:
    """A rank's bar is its steps times their length. The rest is waiting and averaging."""
    rounds = [each for each in latest if each["event"] == "sync_end"][-LAST_WINDOWS - 1 :]
    if len(rounds) < 2:
        return
    ranks, from_s = _ranks(rounds[1:]), rounds[0]["t"]
    ticks = [(len(ranks) - n - 0.5, f"rank {rank}") for n, rank in enumerate(ranks)]
    x, y = time_axis(rounds[-1]["t"] - from_s, 10), Axis(len(ranks), ticks)
    chart = Chart(x, y, WIDE, 36 + 24 * max(len(ranks), 2), left=80)
    for before, each in pairwise(rounds):
        start_s = before["t"] - from_s
        for rank, steps in each["batches"].items():
            busy_s = min(steps * each["step_ms"].get(rank, 0) / 1000, each["t"] - before["t"])
            lane, tip = len(ranks) - ranks.index(rank) - 1, f"{steps} steps"
            chart.box((start_s, start_s + busy_s), (lane + 0.12, lane + 0.88), 0, tip)
    title = "The last windows: time spent on steps"
    yield Panel(title, chart.render(title, grid=False), wide=True)
