"""Replays one trace on several clusters, and prints and saves their comparison."""

import argparse
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from string import ascii_uppercase

from gpubus.cli.replays import LIVE, Replays, prepare_replays, terms_of
from gpubus.cli.tables import print_fields, print_json, print_line, print_wide_table
from gpubus.cli.terminal import say
from gpubus.model.errors import InputError
from gpubus.model.text import printable
from gpubus.model.units import counted
from gpubus.reports import folder
from gpubus.reports.clusters import tables
from gpubus.reports.clusters.conclusion import conclude
from gpubus.reports.clusters.options import AssumedSpeed, Comparison, Option, as_json, figures_of
from gpubus.reports.clusters.page import clusters_page
from gpubus.reports.clusters.words import gpus_in_words, time_in_words
from gpubus.sim.replay.cluster import Cluster, models_of, parse_hosts
from gpubus.sim.replay.model_names import closest, is_named, named
from gpubus.sim.replay.run import replay, runnable
from gpubus.sim.traces.trace import LeftOut, Trace, TraceJob

SAME_JOBS = "same-jobs"  # The folder of an option's second replay, inside that of its first.
_FOLDER_CHARS = 40
_LINE_CHARS = 100
_ORDER_IN_WORDS = {
    "auto": "jobs that are expected to be short go first",
    "fifo": "jobs start in the order in which they were sent in",
    "sjf": "the shortest job goes first",
    "backfill": "jobs start in order, but a short one may use a gap",
    "fair": "the person who has used the GPUs least goes first",
}


def run_folders(out: Path, specs: Sequence[str], orders: Sequence[str] | None) -> Iterator[Path]:
    """Yield every folder in which a comparison may write a run."""
    for letter, spec in zip(ascii_uppercase, specs, strict=False):
        for order in orders if orders and len(orders) > 1 else [None]:
            yield _folder_of(out, letter, spec, order)
            yield _folder_of(out, letter, spec, order) / SAME_JOBS


def _folder_of(out: Path, letter: str, spec: str, order: str | None) -> Path:
    words = re.findall(r"[A-Za-z0-9]+", Path(spec).stem if spec.endswith(".toml") else spec)
    return out / "-".join([letter, *words])[:_FOLDER_CHARS].rstrip("-") / (order or "")


def compare_clusters(arguments: argparse.Namespace) -> None:
    specs: list[str] = arguments.cluster
    if len(specs) > len(ascii_uppercase):
        raise InputError(
            f"--cluster is given {len(specs)} times, and the most is {len(ascii_uppercase)}."
        )
    if twice := [spec for spec in specs if specs.count(spec) > 1]:
        raise InputError(f"--cluster {twice[0]!r} is given twice.\nGive each cluster once.")
    out: Path | None = arguments.out
    if out:  # A bad folder is an error before the replays, and not after them.
        for path in (out, *run_folders(out, specs, arguments.queue)):
            folder.check_writable(path)
    comparison = _Comparer(arguments, prepare_replays(arguments, specs)).compare()

    for each in comparison.unusable:
        say(f"{counted(each['jobs'], 'job')} left out on every cluster: {each['reason']}.")
    for sentence in comparison.assumptions:
        say(sentence)
    if arguments.json:
        print_json(as_json(comparison))
        for sentence in conclude(comparison).cautions:
            say(sentence)
    else:
        _print_comparison(comparison)
    if out:
        page = out / folder.COMPARISON
        page.write_text(clusters_page(comparison), "utf-8")
        say(f"the page is {page}. Each cluster's run is in a folder beside it.")
    elif not arguments.json:
        say("add --out DIR for a page to take to a meeting.")


def _print_comparison(comparison: Comparison) -> None:
    print_fields(
        {option.letter: f"{option.hardware} ({option.spec})" for option in comparison.options}
    )
    print()
    header, rows = tables.side_by_side(comparison)
    print_wide_table((header[0].upper(), *header[1:]), rows)
    conclusion = conclude(comparison)
    width = min(shutil.get_terminal_size((_LINE_CHARS, 0)).columns, _LINE_CHARS)
    for paragraph in (conclusion.verdict, *conclusion.reasons, *conclusion.cautions):
        print()
        print_line(textwrap.fill(printable(paragraph), width, break_on_hyphens=False))


class _Comparer:
    """Does the replays that `reports/clusters/options.py` describes."""

    def __init__(self, arguments: argparse.Namespace, replays: Replays) -> None:
        self._specs: list[str] = arguments.cluster
        self._orders: list[str] = arguments.queue or []
        self._placement: str | None = arguments.placement
        self._out: Path | None = arguments.out
        self._replays = replays
        self._trace = replays.trace
        self._clusters = replays.clusters
        usable = self._trace._replace(left_out=LeftOut())
        self._runnable = [runnable(usable, cluster) for cluster in self._clusters]
        self._cannot_run = [_missing(self._trace, each) for each in self._runnable]
        not_everywhere: frozenset[int] = frozenset().union(*self._cannot_run)
        self._same_jobs = [job for n, job in enumerate(usable.jobs) if n not in not_everywhere]

    def compare(self) -> Comparison:
        jobs = self._trace.jobs
        orders: Sequence[str | None] = self._orders or [None]
        rounds = [[self._option(n, order) for n in range(len(self._specs))] for order in orders]
        return Comparison(
            trace=self._trace.name,
            jobs=len(jobs),
            period_s=jobs[-1].submit_s - jobs[0].submit_s if jobs else 0.0,
            unusable=self._trace.left_out.as_fields(),
            rounds=rounds,
            speeds=[self._speed_on(model) for model in models_of(self._clusters)] if jobs else [],
            assumptions=[*map(_as_sentence, self._replays.notices), *self._assumptions(rounds)],
        )

    def _option(self, number: int, order: str | None) -> Option:
        letter, spec = ascii_uppercase[number], self._specs[number]
        cluster = self._clusters[number].under(order, self._placement)
        subfolder = order if len(self._orders) > 1 else None
        out = self._out and _folder_of(self._out, letter, spec, subfolder)
        if sys.stderr.isatty():
            say(f"replaying on {spec} under {cluster.policy.queue}.")
        run = self._replay(self._trace, cluster, out)
        own_jobs = same_jobs = figures_of(run.history)
        if len(self._same_jobs) < len(self._runnable[number].jobs):
            trace = self._trace._replace(jobs=self._same_jobs, left_out=LeftOut())
            same_jobs = figures_of(self._replay(trace, cluster, out and out / SAME_JOBS).history)
        cannot_run = self._cannot_run[number]
        jobs = self._trace.jobs
        machines = counted(len(cluster.hosts), "machine")
        all_work = sum(map(_work_of, jobs))
        return Option(
            letter=letter,
            spec=spec,
            gpus=_gpus_of(spec, cluster),
            hardware=f"{gpus_in_words(cluster.gpus())}, in {machines}",
            queue=cluster.policy.queue,
            cannot_run=cannot_run,
            why_not=self._runnable[number].left_out.as_fields(),
            work_left_out=sum(_work_of(jobs[n]) for n in cannot_run) / (all_work or 1),
            own_jobs=own_jobs,
            same_jobs=same_jobs,
            summary=run.summary,
        )

    def _replay(self, trace: Trace, cluster: Cluster, out: Path | None) -> folder.Run:
        play = partial(replay, trace, cluster, behaviour=self._replays.behaviour)
        return folder.record_run(play, out)

    def _speed_on(self, model: str) -> AssumedSpeed:
        jobs = self._trace.jobs
        speeds = [self._replays.behaviour.speeds.of(job, model) for job in jobs]
        time_s = sum(_work_of(job) / speed for job, speed in zip(jobs, speeds, strict=True))
        overall = sum(map(_work_of, jobs)) / time_s if time_s else speeds[0]
        return AssumedSpeed(
            model=model,
            overall=overall,
            slowest=min(speeds),
            fastest=max(speeds),
            is_guess=self._is_guess(model),
        )

    def _is_guess(self, model: str) -> bool:
        """Return whether neither a speeds file nor any job's recorded time speaks for the model."""
        speeds = self._replays.behaviour.speeds
        if not is_named(model) or any(model in row for row in speeds.by_name.values()):
            return False
        timed_on = {job.own_model() or speeds.usual_model for job in self._trace.jobs}
        return closest(model, named(timed_on)) is None

    def _assumptions(self, rounds: list[list[Option]]) -> Iterator[str]:
        orders = dict.fromkeys(option.queue for options in rounds for option in options)
        for order in filter(_ORDER_IN_WORDS.get, orders):
            yield f"Under the queue order {order}, {_ORDER_IN_WORDS[order]}."
        behaviour = self._replays.behaviour
        if behaviour.is_preemptible:
            yield "Every job can be stopped, and go on later or on another GPU."
        if behaviour.restart_cost_s:
            yield f"A job that is stopped needs {time_in_words(behaviour.restart_cost_s)} to go on."


def _missing(trace: Trace, part: Trace) -> frozenset[int]:
    """Return the positions of the trace's jobs that are not in `part`."""
    kept = set(map(id, part.jobs))
    return frozenset(n for n, job in enumerate(trace.jobs) if id(job) not in kept)


def _work_of(job: TraceJob) -> float:
    return job.gpus * job.share * job.duration_s


def _gpus_of(spec: str, cluster: Cluster) -> str:
    terms = terms_of(spec)
    if LIVE not in terms:
        return gpus_in_words(cluster.gpus())
    if added := parse_hosts([term for term in terms if term != LIVE]):
        return f"today's GPUs + {gpus_in_words(Cluster(added).gpus())}"
    return "today's GPUs"


def _as_sentence(notice: str) -> str:
    """Return a notice with a capital letter, unless it begins with a name such as a file's."""
    first_word = notice.partition(" ")[0]
    return (
        notice[0].upper() + notice[1:] if first_word.isalpha() and first_word.islower() else notice
    )
