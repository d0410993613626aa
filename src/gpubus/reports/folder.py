"""Reads and writes a run folder: `events.jsonl`, and the summary and job list drawn from it."""

import csv
import json
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from gpubus.model.errors import GpubusError, InputError
from gpubus.model.events import RUN_FORMAT, Event, Sink, line_of, rounded
from gpubus.model.history import History, JobStory
from gpubus.reports.learning import Learning
from gpubus.reports.summary import Summary, summarize

EVENTS = "events.jsonl"
SUMMARY = "summary.json"
JOBS = "jobs.csv"
SCENARIO = "scenario.toml"  # An emulated run keeps its scenario, for `simulate --like`.
PAGE = "report.html"
COMPARISON = "comparison.html"  # Beside the folders of the runs that it compares.
# A federated or a split run has these two as well.
CHECKPOINT = "checkpoint.pt"
MODEL = "model.pt"
JOB_COLUMNS = (
    "id",
    "client",
    "host",
    "gpus",
    "submitted_s",
    "started_s",
    "finished_s",
    "wait_s",
    "jct_s",
)


class Run(NamedTuple):
    history: History
    summary: Summary


def new_folder(name: str) -> Path:
    """Return the path `runs/NAME`, with a number added if that is taken."""
    paths = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(path for path in paths if not path.exists())


def check_writable(folder: Path) -> None:
    """Raise InputError if writing a run in `folder` would destroy something.

    An earlier run may be replaced. A trained model may not, nor may a user's own file that happens
    to have one of our names.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file.\nGive --out a folder.")
    if any((folder / name).exists() for name in (CHECKPOINT, MODEL)) and (folder / EVENTS).exists():
        raise InputError(f"{folder} holds a trained model.\nGive --out a new folder.")
    if not (folder / EVENTS).exists():
        for name in (SUMMARY, JOBS, SCENARIO):
            if (folder / name).exists():
                raise InputError(
                    f"{folder} has a {name} that is no run's.\nGive --out a new folder."
                )


def record(
    play: Callable[[Sink], None], folder: Path | None, scenario: str | None = None
) -> Summary:
    """Call `play` with a sink for its events, write the run in `folder`, and return its summary.

    With no folder, nothing is written. `scenario` is the text of the scenario file, to keep with
    the run.
    """
    return record_run(play, folder, scenario).summary


def record_run(
    play: Callable[[Sink], None], folder: Path | None, scenario: str | None = None
) -> Run:
    """Do as `record` does, and return the run's history too."""
    history = History()
    if folder is None:
        play(lambda event: history.add(rounded(event)))
        return Run(history, summarize(history))
    check_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / EVENTS).open("w") as lines:
        for name in (SUMMARY, JOBS, SCENARIO, PAGE):
            (folder / name).unlink(missing_ok=True)

        def keep(event: Event) -> None:
            event = rounded(event)
            history.add(event)
            lines.write(line_of(event))

        play(keep)
    summary = summarize(history)
    (folder / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    with (folder / JOBS).open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        _write_jobs(file, history)
    if scenario is not None:
        (folder / SCENARIO).write_text(scenario, "utf-8", "surrogateescape")
    return Run(history, summary)


def _write_jobs(file: TextIO, history: History) -> None:
    """Write a row for each job, with the further columns that a replay of this run would need."""
    jobs = history.jobs.values()
    further: dict[str, Callable[[JobStory], object]] = {}
    if any(job.share < 1 for job in jobs):
        further["gpu_share"] = lambda job: job.share
    if any(job.earlier for job in jobs):
        further["run_s"] = _run_s
    if history.is_mixed():
        further["name"] = lambda job: job.name
        further["model"] = lambda job: _models_of(job, history)
    rows = ((*_job_row(job), *(cell(job) for cell in further.values())) for job in jobs)
    write_csv(file, (*JOB_COLUMNS, *further), rows)


def _run_s(job: JobStory) -> float | None:
    """Return how long the job ran, over all its attempts."""
    return None if job.jct_s is None or job.wait_s is None else job.jct_s - job.wait_s


def _job_row(job: JobStory) -> tuple[object, ...]:
    hosts = " ".join(host for host, _ in job.places)
    times = (job.submitted_s, job.started_s, job.finished_s, job.wait_s, job.jct_s)
    return job.id, job.client, hosts, job.gpus, *times


def _models_of(job: JobStory, history: History) -> str:
    models = {history.model_of(host, gpu) for host, gpus in job.places for gpu in gpus}
    return " + ".join(sorted(filter(None, models)))


def write_csv(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, header))
    writer.writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: object) -> object:
    if type(value) is float:
        return f"{value:.6f}"
    if not isinstance(value, str):
        return value
    # A leading quote keeps a spreadsheet from running the text as a formula.
    if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")):
        value = f"'{value}"
    return value.replace("\r", "\n")  # The csv module does not quote a lone CR.


def read_run(folder: Path) -> History:
    """Read a cluster's run, and refuse a federated or a split one."""
    if isinstance(history := read_any_run(folder), Learning):
        raise InputError(f"{folder} is a {history.about['kind']} run, and not a cluster's.")
    return history


def read_any_run(folder: Path) -> History | Learning:
    """Read a cluster's run as a History, or a federated or split run as a Learning."""
    path = folder / EVENTS
    history: History | Learning = History()
    if not path.is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no {EVENTS}.\n"
            "`gpubus emulate` and `gpubus simulate` write them."
        )
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                history = _add_line(history, line, f"{path}, line {number}")
    if "mode" not in history.about:
        raise InputError(f"{path} has no run_started event.\nMake the run again.")
    return history


def _add_line(history: History | Learning, line: str, where: str) -> History | Learning:
    """Add one line's event to the run, and return the run.

    If the first event names a kind of training, the empty History is replaced by a Learning.
    """
    try:
        event: Any = json.loads(line, parse_constant=int)  # So NaN and Infinity raise ValueError.
        if event["event"] == "run_started" and event["format"] > RUN_FORMAT:
            raise GpubusError(
                f"{where}: the run has format {event['format']}, and this gpubus reads up to "
                f"format {RUN_FORMAT}.\nA newer gpubus wrote it: upgrade this one."
            )
        times = (value for key, value in event.items() if key.endswith("_s"))
        if any(isinstance(value, str | list | dict) for value in times):
            raise TypeError
        if event["event"] == "run_started" and "kind" in event and not history.about:
            history = Learning()
            history.about["members"] = list(event["members"])
        history.add(event)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{where}: this is not a whole event.\nMake the run again.") from None
    return history
