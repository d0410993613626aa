"""Draws the parts of the page as HTML. All text from users is escaped, by `text`."""

import shlex
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from gpubus.api.results import result_of
from gpubus.messages.hosts import GpuView, HostView
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.reports.page import figure, tiles
from gpubus.reports.svg import text
from gpubus.reports.usage import usage_by_user
from gpubus.services.client.sweep_listing import Group
from gpubus.views import rows
from gpubus.views.board import ENDED_HEADER, Board, ended_row, job_to_read
from gpubus.views.dashboard import timeline
from gpubus.views.dashboard.curves import curves_in
from gpubus.views.dashboard.source import MAX_ENDED, SPANS_S, ClusterView, JobDetails
from gpubus.views.dashboard.topology import topology
from gpubus.views.poller import lines_of

MAX_ROWS = 200
LOG_LINES = 300


class Choices(NamedTuple):
    """What the viewer has chosen at the top of the page."""

    span: str = "1 hour"
    search: str = ""


def cluster_sections(cluster: ClusterView, choices: Choices) -> dict[str, str]:
    """Return the HTML of each part of the page that shows the whole cluster, by its id."""
    board = cluster.board
    return {
        "trouble": warning(f"This is out of date: {board.trouble}") if board.trouble else "",
        "tiles": tiles(board.headline()),
        "gpus": _gpus(board),
        "hosts": _hosts(board),
        "queue": _queue(board, choices.search),
        "timeline": _timeline(board, choices.span),
        "ended": _ended(board, choices.search),
        "network": figure(topology(cluster)) + figure(timeline.traffic(cluster)),
        "usage": _usage(board, choices.span),
    }


def job_section(details: JobDetails) -> str:
    """Return the part that shows one job: its facts, its buttons, its logs and their curves."""
    job = details.job
    row = rows.job_row(job)
    ran = f"ran {row.run}" if row.run else None
    facts = [f"GPUs {row.gpus}", f"waited {row.wait}", ran, row.progress, row.reason]
    buttons = ""
    if job.state not in FINAL_STATES:
        buttons += _button("cancel", job.id, "Cancel")
    if job.sweep:
        buttons += _button("cancel-sweep", job.sweep, "Cancel its sweep")
    logs = "".join(
        f"<h3>{stream}</h3><pre class=scroll>{_lines(log)}</pre>"
        for stream, log in details.logs.items()
        if log
    )
    nothing = '<p class="faint">It has printed nothing.</p>'
    curves = curves_in("\n".join(details.logs.values()))
    return (
        f'<section class="wide"><header><h2>Job {job.id}: {text(row.name)} ({text(row.user)})</h2>'
        f"{_state(job.state)}<nav>{buttons}{_button('job', '', 'Close')}</nav></header>"
        f"<p>{text('; '.join(filter(None, facts)))}</p>"
        f"<p><code>{text(shlex.join(result_of(job).argv)[:2000])}</code></p>"
        f"{warning(details.trouble) or logs or nothing}</section>{''.join(map(figure, curves))}"
    )


def warning(message: str | None) -> str:
    return f'<p class="warning wide">{text(" ".join(message.split()))}</p>' if message else ""


@lru_cache(len(SPANS_S))  # Every viewer, and every letter of a search, asks again.
def _timeline(board: Board, span: str) -> str:
    return figure(timeline.placement(board, SPANS_S[span]))


def _hosts(board: Board) -> str:
    lines = ((None, rows.host_row(host)) for host in board.troubled_hosts_first)
    return _table("Hosts", rows.HOST_HEADER, lines, len(board.hosts), "No host has joined.")


def _gpus(board: Board) -> str:
    gpu_tiles = "".join(_gpu_tile(board, host, view) for host, view in board.gpus)
    empty = '<p class="faint">No host has a GPU. Add this machine with: gpubus up --host</p>'
    body = f'<div class="cards scroll">{gpu_tiles}</div>' if gpu_tiles else empty
    return f'<section class="wide"><h2>GPUs</h2>{body}</section>'


def _gpu_tile(board: Board, host: HostView, view: GpuView) -> str:
    link = f' data-job="{view.jobs[0]}"' if view.jobs else ""
    utilization = view.use.utilization
    busy = None if utilization is None else f"{utilization:.0%} busy"
    return (
        f'<div class="card {_colour_class(host, view)}"{link}>'
        f"<p><b>{text(host.name)}:{view.gpu.index}</b> "
        f"<span class=faint>{text(view.gpu.model_in_words() or '')}</span></p>"
        f"{_meter(rows.memory_share(view), rows.gpu_memory(view))}"
        f"{_meter(utilization, busy)}"
        f"<p>{text(board.describe_gpu(host, view))}</p></div>"
    )


def _colour_class(host: HostView, view: GpuView) -> str:
    """Return the state whose colour, in live.css, a GPU's tile takes."""
    if host.state != "up":
        return host.state
    if view.jobs:
        return "running"
    return "draining" if view.use.blocked else "up"


def _meter(share: float | None, label: str | None) -> str:
    bar = "" if share is None else f'<meter value="{share:.2f}"></meter>'
    return f'<p class="faint">{bar}{text(label)}</p>' if label else ""


def _matches(job: Job, search: str) -> bool:
    known = f"{job.id} {job.spec.name} {job.user} {job.state}".lower()
    return all(word in known for word in search.lower().split())


def _queue(board: Board, search: str) -> str:
    """Draw the queue. A search for a job's id also finds the sweep that has that job."""
    wanted_id = int(search) if search.isascii() and search.isdigit() else None

    def has_wanted_id(group: Group) -> bool:
        return wanted_id is not None and any(low <= wanted_id <= high for low, high in group.ids)

    def matches(group: Group) -> bool:
        return has_wanted_id(group) or any(_matches(fold.job, search) for fold in group.folds)

    def job_to_open(group: Group) -> int | None:
        return wanted_id if has_wanted_id(group) else job_to_read(group).id

    groups = list(filter(matches, board.queue)) if search else board.queue
    shown = [(job_to_open(group), rows.row_of(group)) for group in groups[:MAX_ROWS]]
    has_progress = any(row.progress for _, row in shown)
    header = [field for field in rows.Row._fields if has_progress or field != "progress"]
    cells = [(job_id, [getattr(row, field) for field in header]) for job_id, row in shown]
    empty = "Nothing is running or waiting. Try: gpubus run -- python train.py"
    return _table("Queue", header, cells, len(groups), "No match." if search else empty)


def _ended(board: Board, search: str) -> str:
    jobs = [job for job in board.ended if not search or _matches(job, search)]
    cells = ((job.id, ended_row(job)) for job in jobs)
    empty = "No match." if search else "No job has ended in the last 24 hours."
    return _table("Ended", ENDED_HEADER, cells, len(jobs), empty, board.recent_jcts())


@lru_cache(len(SPANS_S))
def _usage(board: Board, span: str) -> str:
    """Draw each user's usage over the span.

    The board has only the first of a sweep's waiting jobs, so the others add to the counts alone.
    """
    since_at = board.now_at - SPANS_S[span]
    lines = []
    unfinished = (fold.job for group in board.groups for fold in group.folds)
    jobs = {job.id: job for job in (*unfinished, *board.ended)}.values()
    for usage in usage_by_user(jobs, since_at, board.now_at):
        folded = board.counts[usage.user, "queued"] - usage.waiting
        whole = usage._replace(jobs=usage.jobs + folded, waiting=usage.waiting + folded)
        lines.append((None, rows.usage_row(whole)))
    is_cut = len(board.ended) >= MAX_ENDED and (board.ended[-1].finished_at or 0) > since_at
    note = (
        f"the last {MAX_ENDED:,} jobs to end" if is_cut else f"the last {span.removeprefix('1 ')}"
    )
    return _table("Usage", rows.USAGE_HEADER, lines, len(lines), "Nobody has had a job.", note)


def _table(
    title: str,
    header: Sequence[str],
    lines: Iterable[tuple[int | None, Sequence[object]]],
    total: int,
    empty: str,
    note: str = "",
) -> str:
    """Draw a table of the first MAX_ROWS `lines`, or the text `empty` if `total` is 0.

    Each line comes with the id of the job that a click on it opens, or with None.
    """
    notes = [f"the first {MAX_ROWS} of {total:,}" if total > MAX_ROWS else "", note]
    head = "".join(f"<th>{text(name)}</th>" for name in header)
    body = "".join(
        ("<tr>" if job_id is None else f'<tr data-job="{job_id}" tabindex="0">')
        + "".join(map(_cell, header, cells))
        + "</tr>"
        for job_id, cells in islice(lines, MAX_ROWS)
    )
    table = f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'
    return (
        f'<section class="wide"><header><h2>{title}</h2>'
        f'<span class="faint">{text("; ".join(filter(None, notes)))}</span></header>'
        + (table if total else f'<p class="faint">{empty}</p>')
        + "</section>"
    )


def _cell(title: str, value: object) -> str:
    inner = _state(str(value)) if title == "state" else text("-" if value is None else value)
    return (
        f'<td class="{title}">{inner}</td>' if title in ("name", "reason") else f"<td>{inner}</td>"
    )


def _state(state: str) -> str:
    return f'<span class="state {text(state.replace(" ", "-"))}">{text(state)}</span>'


def _button(action: str, value: object, label: str) -> str:
    return f'<button data-{action}="{value}">{label}</button>'


def _lines(log: str) -> str:
    return "\n".join(map(text, lines_of(log, LOG_LINES)))
