"""`jobs`: a row for each job, and one for each sweep."""

import argparse
import time
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from gpubus.api.results import fields_of
from gpubus.cli.arguments import add_json
from gpubus.cli.main import Action
from gpubus.cli.selecting import add_selection, named_by
from gpubus.cli.tables import print_json, print_table
from gpubus.cli.terminal import by_state, connect, say
from gpubus.messages.jobs import FINAL_STATES, Job, Selection
from gpubus.model.units import format_duration, format_size
from gpubus.services.client import operations
from gpubus.services.client.folds import Group, list_groups
from gpubus.services.client.ids import format_ids

_MOST_TELLING = ("running", "unknown", "queued", "lost", "failed", "cancelled", "succeeded")
ID_CELLS = 15


class Row(NamedTuple):
    """Its fields are the table's headings."""

    id: object
    name: str
    user: str
    state: str
    gpus: object
    wait: str
    run: str | None
    starts: str | None
    reason: str


def define_jobs(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "List the jobs that are queued or running, with one row for a sweep.\n"
        "Jobs that you name are listed even if they have ended; by id or --sweep, a row each."
    )
    add_selection(parser, all_help="those that have ended too")
    add_json(parser)
    return _jobs


def _jobs(arguments: argparse.Namespace) -> int:
    named = named_by(arguments)
    unfolded = bool(arguments.ids) or named.in_sweep is not None
    with connect() as session:
        selection = Selection(unfinished=not arguments.all)
        if unfolded or arguments.name:
            selection = session.run(named.resolve(session))
        if unfolded or arguments.json:
            jobs = session.run(operations.list_jobs(session.core, selection, foresee=True))
            if arguments.json:
                print_json([fields_of(job) for job in jobs])
                return 0
            groups = [Group.of(job) for job in jobs]
        else:
            groups = session.run(list_groups(session.core, selection))
    if groups:
        _print(groups, with_index=unfolded)
    elif unfolded or arguments.name:
        say("no job matches. `gpubus jobs --all` lists them.")
    elif arguments.all:
        say("no job was submitted yet. Try: gpubus run -- python train.py")
    else:
        say("no job is queued or running. `gpubus jobs --all` lists those that have ended.")
    return 0


def _print(groups: list[Group], *, with_index: bool) -> None:
    rows = [_job_row(each.first) if each.is_one_job() else _sweep_row(each) for each in groups]
    columns = dict(zip(map(str.upper, Row._fields), zip(*rows, strict=True), strict=True))
    if not any(columns["STARTS"]):
        del columns["STARTS"]
    index = tuple(each.first.spec.array_index for each in groups)
    if with_index and any(each is not None for each in index):
        columns = {"ID": columns["ID"], "INDEX": index, **columns}
    print_table(list(columns), list(zip(*columns.values(), strict=True)))
    if folded := next((each.first for each in groups if not each.is_one_job()), None):
        say(f"for a sweep's jobs one by one: gpubus jobs --sweep {folded.id}")


def _job_row(job: Job) -> Row:
    gpus: dict[str, list[int]] = {}
    for lease in job.members():
        gpus.setdefault(lease.host, []).extend(lease.gpus)
    places = [f"{host}:{indexes(numbers)}".removesuffix(":") for host, numbers in gpus.items()]
    where = " ".join(places) or str(job.spec.total_gpus())
    if share_bytes := job.spec.gpu_memory_bytes:
        where += f" ({format_size(share_bytes)})"
    warning = job.usage and job.usage.warning and f"warning: {job.usage.warning}"
    starts = None if job.expected_start_at is None else starts_in(job.expected_start_at)
    reason = job.reason or warning or ""
    return Row(
        job.id, job.spec.name, job.user, job.state, where, *wait_and_run(job), starts, reason
    )


def _sweep_row(sweep: Group) -> Row:
    """It waits until its first job starts, and runs until its last one ends."""
    first, every, standing = sweep.first, [fold.job for fold in sweep.folds], sweep.standing()
    jobs = [job for job, _ in standing]
    states, names = {job.state for job in jobs}, {n for fold in sweep.folds for n in fold.names}
    ends = [job.finished_at for job in every if job.finished_at]
    span = first._replace(
        started_at=min((job.started_at for job in every if job.started_at), default=None),
        finished_at=max(ends) if states <= FINAL_STATES and ends else None,
        outcome=None,
        earlier_s=0.0,
    )
    ids = format_ids(sweep.ids)
    in_use = sum(job.gpu_count or 0 for job in jobs if job.state in ("running", "unknown"))
    expected = [job.expected_start_at for job in jobs if job.expected_start_at is not None]
    why = next((job.reason for job in jobs if job.state == "queued" and not job.held), None)
    warned = sum(bool(job.usage and job.usage.warning) for job in jobs)
    notes = [
        by_state(standing),
        f"{warned:,} with a warning" * bool(warned),
        "running" not in states and why,
    ]
    return Row(
        ids if len(ids) <= ID_CELLS else f"{first.id},...",
        first.spec.name if len(names) == 1 else _stem(min(names), max(names)) + "*",
        first.user,
        next(state for state in _MOST_TELLING if state in states),
        f"{round(in_use, 2):g} in use" if in_use else None,
        *wait_and_run(span),
        starts_in(min(expected)) if expected else None,
        "; ".join(note for note in notes if note),
    )


def _stem(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(letter for letter, _ in pairs)


def wait_and_run(job: Job) -> tuple[str, str | None]:
    """So far, for a job that has not ended. The run includes its earlier attempts."""
    end_s = job.finished_at or time.time()
    wait_s = max((job.started_at or end_s) - job.submitted_at - job.earlier_s, 0)
    run_s = (job.outcome and job.outcome.run_s) or max(end_s - (job.started_at or end_s), 0)
    has_run = job.started_at or job.earlier_s
    return format_duration(wait_s), format_duration(run_s + job.earlier_s) if has_run else None


def starts_in(at_s: float) -> str:
    left_s = at_s - time.time()
    return "soon" if left_s < 1 else f"in {format_duration(round(left_s))}"


def indexes(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))
