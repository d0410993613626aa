"""Training curves: from the numbers that any job prints, and from runs' own records."""

import json
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpubus.model.errors import GpubusError
from gpubus.reports import learning_page, training
from gpubus.reports.charts import Panel
from gpubus.reports.folder import EVENTS, read_any_run
from gpubus.reports.learning import Learning
from gpubus.reports.svg import spanning_axis

MOST_CURVES, MOST_RUNS, CURVES_OF_A_RUN = 6, 4, 2
REST_FACTOR = 20
_CLOCKS = ("step", "iter", "iteration", "epoch", "round")
_FIGURE = re.compile(
    r"""(?<![\w./-])([A-Za-z][\w/]{0,40})(["']? ?[=:] ?| )"""
    r"(-?[0-9]{1,15}(?:\.[0-9]{1,20})?(?:e[-+]?[0-9]{1,2})?)(?![\w:-]|\.[0-9])"
)
_KNOWN = re.compile(r"loss|acc|error|perplexity|ppl|reward|score|^lr$")
_RANK = re.compile(r"\[rank [0-9]+\]")


def curves_in(log: str) -> list[Panel]:
    """Of each `name=1.5` or `name: 1.5` that is printed again and again; `loss 1.5` will do too."""
    seen: dict[tuple[str, str], list[tuple[float, dict[str, float]]]] = defaultdict(list)
    for line in re.split(r"[\r\n]", log):
        found = [(name, sign, float(value)) for name, sign, value in _FIGURE.findall(line[:1000])]
        clocks = {name.lower(): value for name, _, value in found if name.lower() in _CLOCKS}
        rank = match[0][1:-1] if (match := _RANK.match(line)) else ""
        for name, sign, value in found:
            if name.lower() not in _CLOCKS and (sign != " " or _KNOWN.search(name.lower())):
                seen[name, rank].append((value, clocks))
    lines: dict[str, dict[str, training.Line]] = defaultdict(dict)
    units = {}
    for (name, rank), points in seen.items():
        if len(points) > 1:
            units[name], places = _places([clocks for _, clocks in points])
            values = (value for value, _ in points)
            lines[name][rank] = training.thinned(list(zip(places, values, strict=True)))
    names = sorted(lines, key=lambda name: not _KNOWN.search(name.lower()))[:MOST_CURVES]
    return [_panel(f"{name}, by {units[name]}", lines[name]) for name in names]


def _places(clocks: list[dict[str, float]]) -> tuple[str, list[float]]:
    for clock in _CLOCKS:
        places = [each[clock] for each in clocks if clock in each]
        if len(places) == len(clocks) and places == sorted(set(places)):
            return clock, places
    return "line", list(range(1, len(clocks) + 1))


def _panel(title: str, lines: dict[str, training.Line]) -> Panel:
    places = [x for line in lines.values() for x, _ in line]
    x = spanning_axis(min(places), max(places))
    return training.curves(title, lines, x, has_legend=len(lines) > 1)


class _Drawn(NamedTuple):
    stamp: int
    until_s: float
    panels: list[Panel]


class Runs:
    """Federated and split runs' folders, folders of those, and cadence's record logs."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self._lock = paths, threading.Lock()
        self._drawn: dict[Path, _Drawn] = {}

    def panels(self) -> list[Panel]:
        """Of those that were written to last."""
        with self._lock:
            latest = sorted(self._records(), reverse=True)[:MOST_RUNS]
            self._drawn = {path: self._draw(path, stamp) for stamp, path in latest}
            return [panel for each in self._drawn.values() for panel in each.panels]

    def _records(self) -> Iterator[tuple[int, Path]]:
        for top in self._paths:
            for path in (top, top / EVENTS, *top.glob(f"*/{EVENTS}")):
                with suppress(OSError), path.open("rb") as file:
                    if path.name != EVENTS or b'"kind"' in file.readline(2**16):
                        yield path.stat().st_mtime_ns, path

    def _draw(self, path: Path, stamp: int) -> _Drawn:
        last, began_s = self._drawn.get(path, _Drawn(0, 0, [])), time.monotonic()
        if last.stamp == stamp or began_s < last.until_s:
            return last
        name, panels = (path.parent if path.name == EVENTS else path).resolve().name, last.panels
        with suppress(
            GpubusError, OSError, ValueError, KeyError, TypeError
        ):  # It is being written.
            found = _panels_of(path)[:CURVES_OF_A_RUN]
            panels = [each._replace(title=f"{name}: {each.title}") for each in found]
        return _Drawn(stamp, began_s + REST_FACTOR * (time.monotonic() - began_s), panels)


def _panels_of(path: Path) -> list[Panel]:
    if path.name == EVENTS:
        run = read_any_run(path.parent)
        return list(learning_page.panels(run)) if isinstance(run, Learning) else []
    kinds = defaultdict(list)
    with path.open("rb") as lines:
        for event in (json.loads(line) for line in lines if line.endswith(b"\n")):
            kinds[event["event"]].append(event)
    return training.panels({kind: training.thinned(events) for kind, events in kinds.items()})
