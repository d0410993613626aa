"""A federated or split run in words, tables and charts, for the terminal and for its page."""

from collections.abc import Iterable

from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN
from gpubus.model.units import counted, format_duration, format_size
from gpubus.reports.charts import Panel
from gpubus.reports.figures import Table, seconds
from gpubus.reports.learning import Learning
from gpubus.reports.page import document, figure, table
from gpubus.reports.summary import Summary
from gpubus.reports.svg import number_axis, time_axis
from gpubus.reports.training import Line, curves, thinned

MOST_SET_ASIDE = 200
_ROUNDS = {"federated": "rounds", "split": "averagings"}


def title(summary: Summary) -> str:
    facts = [summary["kind"], summary["mode"], f"seed {summary['seed']}"]
    facts += [format_duration(summary["duration_s"]), *["interrupted"] * summary["interrupted"]]
    return f"{summary['name']} ({', '.join(facts)})"


def headline(summary: Summary) -> dict[str, str]:
    formats = {"accuracy": "{:.2%}", "loss": "{:.4g}", "mean_staleness": "{:.2f}", "resumes": "{}"}
    known = {key: form for key, form in formats.items() if summary[key]}
    figures = {key.replace("_", " "): form.format(summary[key]) for key, form in known.items()}
    return {_ROUNDS[summary["kind"]]: f"{summary['rounds']:,}", **figures}


def warnings(summary: Summary) -> list[str]:
    worker, receiver = summary["overruns"].values()
    advice = "Put fewer workers on a GPU, or add GPUs."
    lines = [f"{OVERRUN} {counted(worker, 'round')} computed for longer than the budget. {advice}"]
    late = [
        f"{OVERRUN_SEEN} {counted(receiver, 'update')} came later than budget and link explain."
    ]
    return lines * bool(worker) + late * bool(receiver)


def tables(summary: Summary) -> list[Table]:
    rows: list[tuple[object, ...]] = []
    for name, each in summary["members"].items():
        if summary["kind"] == "split":
            latency = f"{each['mean_latency_ms'] or 0:.1f} ms"
            own = (each["steps"], latency, _shares(each["encodings"]))
        else:
            own = (
                seconds(each["mean_compute_s"]),
                seconds(each["mean_duration_s"]),
                each["overruns"],
            )
        rows.append((name, each["rounds"], *own, format_size(each["bytes"]), each["set_aside"]))
    if summary["kind"] == "split":
        return [
            Table(
                ("Client", "Averagings", "Steps", "Latency", "Encodings", "Bytes", "Set aside"),
                rows,
            )
        ]
    return [
        Table(("Trainer", "Rounds", "Compute", "Duration", "Overruns", "Bytes", "Set aside"), rows)
    ]


def _shares(counts: dict[str, int]) -> str:
    """Those that round to nothing are left out."""
    percents = {name: round(100 * n / sum(counts.values())) for name, n in counts.items()}
    return ", ".join(f"{name} {percent}%" for name, percent in percents.items() if percent) or "-"


def page(run: Learning, summary: Summary) -> str:
    aside: list[tuple[object, ...]] = [
        (each["member"], format_duration(each["t"]), each["why"]) for each in run.set_aside
    ]
    every = [
        *tables(summary),
        *[Table(("Set aside", "At", "Why"), aside[:MOST_SET_ASIDE])] * bool(aside),
    ]
    sections = [*map(figure, panels(run)), *map(table, every)]
    return document(title(summary), headline(summary), warnings(summary), sections)


def panels(run: Learning) -> Iterable[Panel]:
    over_time, tests = time_axis(run.end_s, 6), run.evaluations.values()
    lines = {
        name: [(e["t"], e[name.lower()]) for e in tests if name.lower() in e]
        for name in ("Accuracy", "Loss")
    }
    rounds = _ROUNDS[run.about["kind"]].capitalize()
    lines[rounds] = [(each["t"], number) for number, each in run.aggregations.items()]
    if any(run.staleness()):
        lines["Mean staleness"] = [
            (each["t"], sum(each["staleness"]) / len(each["staleness"]))
            for each in run.aggregations.values()
        ]
    for name, line in lines.items():
        if line:
            yield curves(f"{name} over time", {name: thinned(line)}, over_time)
    if run.steps:
        by_step = number_axis(max(max(steps) for steps in run.steps.values()), least=1)
        latencies: dict[str, Line] = {
            name: thinned([(n, each.get("average_ms") or 0) for n, each in sorted(steps.items())])
            for name, steps in sorted(run.steps.items())
        }
        yield curves("Average latency in ms, by step", latencies, by_step, 0, has_legend=True)
