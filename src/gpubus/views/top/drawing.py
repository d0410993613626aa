"""Draws `top`. Only the rows in sight are put into words, so a long queue costs nothing."""

import time
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from gpubus.messages.hosts import GpuView, HostView
from gpubus.model.text import printable
from gpubus.views.board import ENDED_HEADER, Board, ended_row
from gpubus.views.rows import (
    HOST_HEADER,
    STATE_STYLES,
    Row,
    gpu_memory,
    host_row,
    memory_share,
    percent,
    row_of,
)
from gpubus.views.top.state import Log, Pane, State, items_of

KEYS = "↑↓ choose   Tab next list   Enter log   c cancel   q quit"
LOG_KEYS = "↑↓ scroll   e stdout/stderr   c cancel   q back"
BAR_CELLS = 8
MIN_WIDTH_FOR_BARS = 110
MIN_WIDTH_FOR_ALL_TIMES = 100
MAX_NAME_WIDTH = 24
_LINES_ABOVE_ROWS = 3  # A pane's gap, title and header.
_HEADERS: dict[Pane, Sequence[str]] = {
    "hosts": HOST_HEADER,
    "gpus": ("gpu", "model", "memory", "util", "use"),
    "queue": Row._fields,
    "ended": ENDED_HEADER,
}
_TITLES: dict[Pane, str] = {"hosts": "Hosts", "gpus": "GPUs", "queue": "Queue", "ended": "Ended"}
_EMPTY: dict[Pane, str] = {
    "hosts": "No host has joined.",
    "gpus": "No host has a GPU. Add this machine with: gpubus up --host",
    "queue": "Nothing is running or waiting. Try: gpubus run -- python train.py",
    "ended": "No job has ended yet.",
}


def screen(state: State, width: int, height: int) -> Text:
    """Return the whole screen: a heading, the panes or a log, and a footer."""
    body_height = max(height - 2, 0)
    body = _log(state.log, body_height) if state.log else _panes(state, width, body_height)
    padding = [Text()] * (body_height - len(body))
    lines = [_heading(state.board), *body[:body_height], *padding, _footer(state)]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines)


def _heading(board: Board) -> Text:
    if board.trouble:
        return Text(printable(f"Out of date: {board.trouble}"), "bold red")
    facts = "   ".join(f"{value} {label}" for label, value in board.headline().items())
    return Text.assemble((f"gpubus {time.strftime('%H:%M:%S')}   ", "bold"), facts)


def _footer(state: State) -> Text:
    if group := state.to_confirm:
        row = row_of(group)
        first = group.first
        what = f"job {first.id}" if group.is_one_job() else f"all of sweep {first.sweep}"
        return Text(printable(f"Cancel {what} ({row.name[:30]}) of {row.user}? y/n"), "bold yellow")
    if state.message:
        return Text(printable(state.message), "bold")
    return Text(LOG_KEYS if state.log else KEYS, "dim")


def _log(log: Log, height: int) -> list[Text]:
    job = log.job
    title = f"The {log.stream} of job {job.id} {job.spec.name}: {job.state}"
    if job.reason:
        title += f", {job.reason}"
    heading = Text(printable(title), "bold")
    if not log.lines:
        return [heading, Text("Reading…" if log.lines is None else "It has nothing here.", "dim")]
    shown = height - 1
    end = max(len(log.lines) - log.lines_from_end, shown)
    return [heading, *map(Text, log.lines[end - shown : end])]


def _panes(state: State, width: int, height: int) -> list[Text]:
    if not state.board.is_loaded():
        return [Text("Asking the scheduler…", "dim")]
    heights = _share_out_rows(state, height)
    shown = [pane for pane in _HEADERS if pane in heights]
    return [line for pane in shown for line in _pane(state, pane, width, heights[pane])]


def _share_out_rows(state: State, height: int) -> dict[Pane, int]:
    """Deal rows to the panes that want more. The GPUs and the focused pane get an extra turn.

    A short screen has only the panes that can each have a row, and always the focused one.
    """
    turns: list[Pane] = [state.pane, "queue", "gpus", "ended", "gpus", "hosts"]
    most_panes = max(height // (_LINES_ABOVE_ROWS + 1), 1)
    panes = list(dict.fromkeys(turns))[:most_panes]
    wanted = {pane: max(len(items_of(state.board, pane)), 1) for pane in panes}
    heights = dict.fromkeys(panes, 1)
    spare = max(height - (_LINES_ABOVE_ROWS + 1) * len(panes), 0)
    for pane in turns * spare:
        if spare and pane in heights and heights[pane] < wanted[pane]:
            heights[pane] += 1
            spare -= 1
    return heights


def _pane(state: State, pane: Pane, width: int, height: int) -> list[Text]:
    """Draw one pane, scrolled so that its cursor is near the middle of its `height` rows."""
    at = state.cursors[pane]
    total = len(items_of(state.board, pane))
    first = max(min(at - height // 2, total - height), 0)
    rows = _rows(state.board, pane, slice(first, first + height), width)
    notes = []
    if total > height > 0:
        notes.append(f"{first + 1:,} to {first + len(rows):,} of {total:,}")
    if pane == "ended":
        notes.append(state.board.recent_jcts())
    title = Text(_TITLES[pane], "bold")
    title.append("".join(f"   {note}" for note in notes), "not bold dim")
    if not total:
        return [Text(), title, Text(_EMPTY[pane], "dim")]
    header, *lines = _table(_HEADERS[pane], rows, width)
    if pane == state.pane and lines:
        chosen = lines[at - first]
        chosen.pad_right(width)
        chosen.truncate(width)
        chosen.stylize("reverse")
    return [Text(), title, header, *lines]


def _rows(board: Board, pane: Pane, in_sight: slice, width: int) -> Sequence[Sequence[object]]:
    if pane == "queue":
        return [row_of(group) for group in board.queue[in_sight]]
    if pane == "ended":
        return [ended_row(job) for job in board.ended[in_sight]]
    if pane == "hosts":
        return [host_row(host) for host in board.troubled_hosts_first[in_sight]]
    has_bars = width >= MIN_WIDTH_FOR_BARS
    return [_gpu_row(board, host, view, has_bars=has_bars) for host, view in board.gpus[in_sight]]


def _table(
    header: Sequence[str], rows: Sequence[Sequence[object]], screen_width: int
) -> list[Text]:
    """Return the header and the rows as aligned lines.

    Columns of names are cut, and the last column takes whatever width is left.
    """
    name_width = min(MAX_NAME_WIDTH, max(screen_width // 7, 8))
    left_out = _columns_left_out(header, rows, screen_width)
    cells = [[Text(title.upper(), "dim") for title in header]]
    cells += [[*map(_cell, header, row)] for row in rows]
    lines = [Text() for _ in cells]
    for title, column in zip(header, zip(*cells, strict=True), strict=True):
        if title in left_out:
            continue
        width = max(cell_len(cell.plain) for cell in column)
        if title in ("name", "model", "user", "gpus"):
            width = min(width, name_width)
        for line, cell in zip(lines, column, strict=True):
            if title == header[-1]:
                line.append(cell)
            else:
                cell.truncate(width, overflow="ellipsis", pad=True)
                line.append(cell).append("  ")
    return lines


def _columns_left_out(
    header: Sequence[str], rows: Sequence[Sequence[object]], screen_width: int
) -> set[str]:
    """Return the optional columns that are empty, and those that must make room for others."""
    filled = {
        title for row in rows for title, value in zip(header, row, strict=True) if value is not None
    }
    left_out = {"progress", "starts"} - filled
    if "progress" in filled and screen_width < MIN_WIDTH_FOR_ALL_TIMES:
        left_out |= {"wait", "run"}
    if screen_width < MIN_WIDTH_FOR_BARS:  # A host's reason needs the room.
        left_out.add("address")
    return left_out


def _cell(title: str, value: object) -> Text:
    if isinstance(value, Text):
        return value
    style = STATE_STYLES.get(str(value), "") if title == "state" else ""
    return Text("-" if value is None else printable(str(value)), style)


def _gpu_row(board: Board, host: HostView, view: GpuView, *, has_bars: bool) -> tuple[object, ...]:
    use = view.use
    used_share = memory_share(view)
    memory = gpu_memory(view)
    load = percent(use.utilization)
    if use.blocked or use.intruders or host.state != "up":
        style = "yellow"
    else:
        style = "" if view.jobs else "green"
    return (
        f"{host.name}:{view.gpu.index}",
        view.gpu.model_in_words(),
        _bar(used_share, memory) if has_bars and used_share is not None else memory,
        _bar(use.utilization, load) if has_bars and use.utilization is not None else load,
        Text(printable(board.describe_gpu(host, view)), style),
    )


def _bar(share: float, label: str | None) -> Text:
    filled = round(BAR_CELLS * min(share, 1))
    return Text.assemble(("━" * filled, "cyan"), ("─" * (BAR_CELLS - filled), "dim"), f" {label}")
