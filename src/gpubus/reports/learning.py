"""What happened in a federated or a split run, gathered from its events, and its summary."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from gpubus.model.events import RUN_FORMAT, Event
from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN
from gpubus.model.timing import overran
from gpubus.reports.summary import Summary, rounded_figures


class Learning:
    """What a resumed run does again takes the place of the first time."""

    def __init__(self) -> None:
        self.about: Event = {}
        self.end_s = 0.0
        self.sent_s: dict[int, float] = {}  # By unit.
        self.updates: dict[int, Event] = {}  # Likewise.
        self.picked: dict[int, set[str]] = defaultdict(set)  # These three by round.
        self.aggregations: dict[int, Event] = {}
        self.evaluations: dict[int, Event] = {}
        self.steps: dict[str, dict[int, Event]] = defaultdict(dict)  # By client and step.
        self.set_aside: list[Event] = []
        self.overruns: Counter[str] = Counter()
        self.resumes = 0

    def add(self, event: Event) -> None:
        self.end_s = max(self.end_s, event["t"])
        match event["event"]:
            case "run_started" | "run_ended":
                self.about |= event
            case "task_sent":
                self.sent_s[event["unit"]] = event["t"]
                self.updates.pop(event["unit"], None)
            case "task_recv":
                self.updates[event["unit"]] = _with(
                    event, "trainer", "compute_s", "staleness", "used"
                )
            case "selection":
                self.picked[event["round"]].update(event["picked"])
            case "aggregation":
                self.aggregations[event["round"]] = _with(event, "contributors", "staleness")
            case "evaluation":
                self.evaluations[event["round"]] = event
            case "step" if event["status"] == "TRAIN":
                self.steps[event["member"]][event["step"]] = _with(
                    event, "latency_ms", "encoding", "bytes"
                )
            case "set_aside":
                self.set_aside.append(_with(event, "member", "why"))
            case "resumed":
                self.resumes += 1
                for by_round in (self.picked, self.aggregations, self.evaluations):
                    for number in [number for number in by_round if number > event["round"]]:
                        del by_round[number]
            case name if name in (OVERRUN, OVERRUN_SEEN):
                self.overruns[name] += 1

    def last(self, figure: str) -> float | None:
        value: float | None = (
            self.evaluations[max(self.evaluations)].get(figure) if self.evaluations else None
        )
        return value

    def staleness(self) -> list[int]:
        return [value for each in self.aggregations.values() for value in each["staleness"]]

    def contributions(self) -> Counter[str]:
        return Counter(name for each in self.aggregations.values() for name in each["contributors"])

    def timings(self) -> dict[int, tuple[str, float, float]]:
        """Each unit's trainer, compute time and budget."""
        return {
            unit: (each["trainer"], each["compute_s"], each["training_budget_s"])
            for unit, each in self.updates.items()
            if each.get("training_budget_s")
        }

    def duration_s(self, unit: int) -> float | None:
        return self.updates[unit]["t"] - self.sent_s[unit] if unit in self.sent_s else None


def _with(event: Event, *keys: str) -> Event:
    """A damaged line is found out as it is read."""
    return event | {key: event[key] for key in keys}


def summarize(run: Learning) -> Summary:
    about, contributions = run.about, run.contributions()
    set_aside = Counter(each["member"] for each in run.set_aside)
    units = defaultdict(list)
    for unit, each in run.updates.items():
        units[each["trainer"]].append(unit)
    is_split = about["kind"] == "split"
    summary = {
        "format": RUN_FORMAT,
        **{key: about.get(key) for key in ("kind", "mode", "name", "seed")},
        "duration_s": run.end_s,
        "interrupted": about.get("interrupted", True),
        "rounds": len(run.aggregations),
        "resumes": run.resumes,
        "accuracy": run.last("accuracy"),
        "loss": run.last("loss"),
        "mean_staleness": _mean(run.staleness()),
        "overruns": {"worker": run.overruns[OVERRUN], "receiver": run.overruns[OVERRUN_SEEN]},
        "members": {
            name: {"rounds": contributions[name], "set_aside": set_aside[name]}
            | (_of_a_client(run, name) if is_split else _of_a_trainer(run, units[name]))
            for name in about["members"]
        },
    }
    figures: Summary = rounded_figures(summary)
    return figures


def _of_a_trainer(run: Learning, units: list[int]) -> dict[str, Any]:
    updates, timings = [run.updates[unit] for unit in units], run.timings()
    return {
        "mean_compute_s": _mean([each["compute_s"] for each in updates]),
        "mean_duration_s": _mean(list(filter(None, map(run.duration_s, units)))),
        "overruns": sum(overran(*timings[unit][1:]) for unit in units if unit in timings),
        "bytes": sum(each.get("bytes", 0) for each in updates),
    }


def _of_a_client(run: Learning, name: str) -> dict[str, Any]:
    steps = run.steps.get(name, {}).values()
    return {
        "steps": len(steps),
        "mean_latency_ms": _mean([each["latency_ms"] for each in steps]),
        "encodings": dict(Counter(each["encoding"] for each in steps).most_common()),
        "bytes": sum(each["bytes"] for each in steps),
    }


def _mean(values: list[Any]) -> float | None:
    return fmean(values) if values else None
