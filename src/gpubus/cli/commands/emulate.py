"""`emulate`: runs a scenario as real processes, in real time."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gpubus.cli.arguments import add_json
from gpubus.cli.main import Action
from gpubus.cli.scenario_runs import load_scenario_run
from gpubus.cli.signals import treat_termination_as_ctrl_c
from gpubus.cli.summaries import add_seed, print_summary
from gpubus.cli.terminal import say
from gpubus.cluster.scenarios import emulate
from gpubus.cluster.scenarios.scenario_files import (
    check_ends,
    keys_not_emulated,
    notices_of_unused_speeds,
)
from gpubus.reports.folder import check_writable
from gpubus.reports.summary import Summary

SAY_EVERY_S = 5.0


def define_emulate(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("scenario", type=Path, metavar="SCENARIO", help="a TOML file")
    add_seed(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: in runs/)"
    )
    add_json(parser)
    return _emulate


def _emulate(arguments: argparse.Namespace) -> int:
    saved: dict[Path, Summary] = {}  # The run's folder and its summary, once it has ended.

    def on_saved(folder: Path, summary: Summary) -> None:
        saved[folder] = summary

    run = load_scenario_run(arguments.scenario, arguments.seed, arguments.out, on_saved)
    check_ends(run.scenario, run.path)
    if keys := keys_not_emulated(run.scenario):
        say(f"an emulation has its real costs, so it does not use [work]'s {', '.join(keys)}.")
    for notice in notices_of_unused_speeds(run.scenario):
        say(notice)
    if arguments.out:  # A bad folder is an error before the run, and not after it.
        check_writable(arguments.out)
        arguments.out.mkdir(parents=True, exist_ok=True)
    treat_termination_as_ctrl_c()
    try:
        with _progress(run.scenario.duration) as show:
            emulate.emulate(run, show)
    finally:
        for folder, summary in saved.items():
            print_summary(summary, as_json=arguments.json, folder=folder)
    return 1 if any(summary["jobs"]["failed"] for summary in saved.values()) else 0


@contextmanager
def _progress(duration_s: float | None) -> Iterator[Callable[[emulate.Progress], None]]:
    """Yield a function that shows the progress: as a bar on a terminal, and else as lines."""
    console = Console(stderr=True)
    columns = (BarColumn(), TextColumn("{task.description}"))
    periods_said: set[int | None] = set()  # None stands for the time before the run begins.

    def show(progress: emulate.Progress) -> None:
        elapsed_s = progress.elapsed_s
        if elapsed_s is None:
            period = None
            words = "starting the nodes, and loading torch"
        else:
            period = int(elapsed_s / SAY_EVERY_S)
            of = f" of {duration_s:g}" if duration_s else ""
            jobs = f"{progress.submitted} jobs submitted, {progress.ended} ended"
            words = f"{elapsed_s:.0f}{of} s: {jobs}"
        if console.is_terminal:
            bar.update(task, description=words, completed=elapsed_s or 0)
        elif period not in periods_said:
            periods_said.add(period)
            say(words)

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=duration_s)
        yield show
