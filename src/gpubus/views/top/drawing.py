"""Draws `top`. Only the rows in sight are put into words, so a long queue costs nothing."""

import time
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from gpubus.messages.hosts import GpuView, HostView
from gpubus.model.text import printable
from gpubus.views.board import ENDED_HEADER, Board, ended_row
from gpubus.views.rows import STATE_STYLES, Row, gpu_memory, memory_share, percent, row_of
from gpubus.views.top.state import PANES, Log, Pane, State, items_of

KEYS = "↑↓ choose   Tab next list   Enter log   c cancel   q quit"
LOG_KEYS = "↑↓ scroll   e stdout/stderr   c cancel   q back"
BAR_CELLS = 8
WIDE_CELLS = 110  # A narrower terminal has no room for bars.
WIDEST_CELL = 24
_HEADERS: dict[Pane, Sequence[str]] = {
    "gpus": ("gpu", "model", "memory", "util", "use"),
    "queue": Row._fields,
    "ended": ENDED_HEADER,
}
_EMPTY: dict[Pane, str] = {
    "gpus": "No host has a GPU. Add this machine with: gpubus up --host",
    "queue": "Nothing is running or waiting. Try: gpubus run -- python train.py",
    "ended": "No job has ended yet.",
}


def screen(state: State, width: int, height: int) -> Text:
    room = max(height - 2, 0)
    body = _log(state.log, room) if state.log else _panes(state, width, room)
    lines = [_heading(state.board), *body[:room], *[Text()] * (room - len(body)), _footer(state)]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines)


def _heading(board: Board) -> Text:
    if board.trouble:
        return Text(printable(f"Out of date: {board.trouble}"), "bold red")
    facts = "   ".join(f"{value} {label}" for label, value in board.headline().items())
    return Text.assemble((f"gpubus {time.strftime('%H:%M:%S')}   ", "bold"), facts)


def _footer(state: State) -> Text:
    if group := state.asked:
        row, first = row_of(group), group.first
        what = f"job {first.id}" if group.is_one_job() else f"all of sweep {first.sweep}"
        return Text(printable(f"Cancel {what} ({row.name[:30]}) of {row.user}? y/n"), "bold yellow")
    if state.message:
        return Text(printable(state.message), "bold")
    return Text(LOG_KEYS if state.log else KEYS, "dim")


def _log(log: Log, room: int) -> list[Text]:
    job, lines = log.job, log.lines
    title = f"The {log.stream} of job {job.id} {job.spec.name}: {job.state}"
    shown = [Text(printable(title + f", {job.reason}" * bool(job.reason)), "bold")]
    if not lines:
        return [*shown, Text("Reading…" if lines is None else "It has nothing here.", "dim")]
    end = max(len(lines) - log.back, room - 1)
    return [*shown, *map(Text, lines[end - room + 1 : end])]


def _panes(state: State, width: int, room: int) -> list[Text]:
    if not state.board.now_at:
        return [Text("Asking the scheduler…", "dim")]
    wanted = {pane: max(len(items_of(state.board, pane)), 1) for pane in PANES}
    heights, spare = dict.fromkeys(PANES, 0), room - 3 * len(PANES)  # A gap, a title, a header.
    turns: list[Pane] = [state.pane, "queue", "gpus", "ended", "gpus"]
    for pane in turns * max(spare, 0):
        if spare and heights[pane] < wanted[pane]:
            heights[pane], spare = heights[pane] + 1, spare - 1
    return [line for pane in _HEADERS for line in _pane(state, pane, width, heights[pane])]


def _pane(state: State, pane: Pane, width: int, height: int) -> list[Text]:
    board, at, total = state.board, state.places[pane], len(items_of(state.board, pane))
    first = max(min(at - height // 2, total - height), 0)
    part = slice(first, first + height)
    rows: Sequence[Sequence[object]] = (
        [_gpu_row(board, *each, has_bars=width >= WIDE_CELLS) for each in board.gpus[part]]
        if pane == "gpus"
        else [*map(row_of, board.queue[part])]
        if pane == "queue"
        else [*map(ended_row, board.ended[part])]
    )
    title = Text({"gpus": "GPUs", "queue": "Queue", "ended": "Ended"}[pane], "bold")
    notes = [f"{first + 1:,} to {first + len(rows):,} of {total:,}"] * (total > height > 0)
    notes += [board.recent_jcts()] * (pane == "ended")
    title.append("".join(f"   {note}" for note in notes), "not bold dim")
    if not total:
        return [Text(), title, Text(_EMPTY[pane], "dim")]
    header, *lines = _table(_HEADERS[pane], rows, min(WIDEST_CELL, max(width // 7, 8)))
    if pane == state.pane and lines:
        lines[at - first].pad_right(width)
        lines[at - first].truncate(width)
        lines[at - first].stylize("reverse")
    return [Text(), title, header, *lines]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], widest: int) -> list[Text]:
    """The last column has what is left, and one that is empty is left out."""
    cells = [[Text(title.upper(), "dim") for title in header]]
    cells += [[*map(_cell, header, row)] for row in rows]
    lines = [Text() for _ in cells]
    for title, column in zip(header, zip(*cells, strict=True), strict=True):
        if title == "starts" and all(cell.plain == "-" for cell in column[1:]):
            continue
        cells_wide = max(cell_len(cell.plain) for cell in column)
        for line, cell in zip(lines, column, strict=True):
            if title != header[-1]:
                most = widest if title in ("name", "model", "user", "gpus") else cells_wide
                cell.truncate(min(cells_wide, most), overflow="ellipsis", pad=True)
            line.append(cell).append("  " * (title != header[-1]))
    return lines


def _cell(title: str, value: object) -> Text:
    if isinstance(value, Text):
        return value
    style = STATE_STYLES.get(str(value), "") if title == "state" else ""
    return Text("-" if value is None else printable(str(value)), style)


def _gpu_row(board: Board, host: HostView, view: GpuView, *, has_bars: bool) -> tuple[object, ...]:
    gpu, use = view.gpu, view.use
    full = memory_share(view)
    memory, load = gpu_memory(view), percent(use.utilization)
    who = [host.state] * (host.state != "up") + [board.who_is_on(host, view) or ""]
    style = "yellow" if use.blocked or use.intruders or who[1:] else "" if view.jobs else "green"
    return (
        *(f"{host.name}:{gpu.index}", gpu.model),
        _bar(full, memory) if has_bars and full is not None else memory,
        _bar(use.utilization, load) if has_bars and use.utilization is not None else load,
        Text(printable("; ".join(filter(None, who))), style),
    )


def _bar(share: float, label: str | None) -> Text:
    filled = round(BAR_CELLS * min(share, 1))
    return Text.assemble(("━" * filled, "cyan"), ("─" * (BAR_CELLS - filled), "dim"), f" {label}")
