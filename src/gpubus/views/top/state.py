"""What `top` is showing, and what each key does to that. It has no terminal and no socket."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpubus.messages.jobs import FINAL_STATES, Job, Stream
from gpubus.services.client.sweep_listing import Group
from gpubus.views.board import Board, job_to_read

Pane = Literal["queue", "ended", "gpus", "hosts"]
PANES: tuple[Pane, ...] = ("queue", "ended", "gpus", "hosts")
TO_THE_END = 10**9
_CTRL_C = b"\x03"
_ESCAPE = b"\x1b"
# One key: an escape sequence, or any other single byte.
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
# By how many rows each key moves the cursor.
_MOVES = {
    **dict.fromkeys((b"k", b"\x1b[A", b"\x1bOA"), -1),  # Up
    **dict.fromkeys((b"j", b"\x1b[B", b"\x1bOB"), 1),  # Down
    **dict.fromkeys((b"g", b"\x1b[H", b"\x1bOH", b"\x1b[1~"), -TO_THE_END),  # Home
    **dict.fromkeys((b"G", b"\x1b[F", b"\x1bOF", b"\x1b[4~"), TO_THE_END),  # End
    b"\x1b[5~": -10,  # Page Up
    b"\x1b[6~": 10,  # Page Down
}


@dataclass
class Log:
    """A job's log, which is shown in place of the panes."""

    job: Job
    stream: Stream = "stdout"
    lines: list[str] | None = None  # None until they have been read.
    lines_from_end: int = 0  # How far it is scrolled back.


@dataclass
class State:
    """All that is on the screen. `pane` has the focus, and each pane has its own cursor."""

    board: Board = field(default_factory=Board)
    pane: Pane = "queue"
    cursors: dict[Pane, int] = field(default_factory=lambda: dict.fromkeys(PANES, 0))
    log: Log | None = None
    to_confirm: Group | None = None  # The job or sweep whose cancel awaits a y or an n.
    message: str = ""
    has_quit: bool = False

    def update(self, board: Board) -> None:
        """Show a new board. The cursor follows its job, so that a key acts on the job meant."""
        before = _row_keys(self.board, self.pane)
        after = _row_keys(board, self.pane)
        self.board = board
        at = self.cursors[self.pane]
        stays_on_the_latest = self.pane == "ended" and at == 0
        if at < len(before) and before[at] in after and not stays_on_the_latest:
            self.cursors[self.pane] = after.index(before[at])
        for pane in PANES:
            self._move(pane, 0)  # Keeps its cursor within a list that has shrunk.

    def press(self, keys: bytes) -> list[Group]:
        """Act on the keys, and return the jobs and sweeps to cancel. No keys at all means quit."""
        if not keys:
            self.has_quit = True
        return [to_cancel for key in _KEY.findall(keys) if (to_cancel := self._press(key))]

    def _press(self, key: bytes) -> Group | None:
        asked = self.to_confirm
        self.to_confirm = None
        self.message = ""
        if key == _CTRL_C or (key == b"q" and not (self.log or asked)):
            self.has_quit = True
        elif asked:
            return asked if key in b"yY" else None
        elif key == b"c":
            self._ask_to_cancel()
        elif self.log:
            self._press_in_log(self.log, key)
        elif key in _MOVES:
            self._move(self.pane, _MOVES[key])
        elif key == b"\t":
            self.pane = PANES[(PANES.index(self.pane) + 1) % len(PANES)]
        elif key in (b"\r", b"\n", b"l") and (group := self._chosen()):
            self.log = Log(job_to_read(group))
        return None

    def _press_in_log(self, log: Log, key: bytes) -> None:
        if key in (b"q", _ESCAPE):
            self.log = None
        elif key == b"e":
            self.log = Log(log.job, "stderr" if log.stream == "stdout" else "stdout")
        elif key in _MOVES:
            log.lines_from_end = min(max(log.lines_from_end - _MOVES[key], 0), len(log.lines or ()))

    def _ask_to_cancel(self) -> None:
        group = Group.of(self.log.job) if self.log else self._chosen()
        if group and group.is_one_job() and group.first.state in FINAL_STATES:
            self.message = f"job {group.first.id} has ended."
        else:
            self.to_confirm = group

    def _chosen(self) -> Group | None:
        """Return the job or sweep under the cursor. On a GPU, that is its first job."""
        board = self.board
        at = self.cursors[self.pane]
        if self.pane == "queue":
            return board.queue[at] if board.queue else None
        if self.pane == "ended":
            return Group.of(board.ended[at]) if board.ended else None
        if self.pane == "hosts" or not board.gpus:
            return None
        _, view = board.gpus[at]
        jobs = (board.running.get(job_id) for job_id in view.jobs)
        return next((Group.of(job) for job in jobs if job), None)

    def _move(self, pane: Pane, rows: int) -> None:
        last = len(items_of(self.board, pane)) - 1
        self.cursors[pane] = max(min(self.cursors[pane] + rows, last), 0)


def _row_keys(board: Board, pane: Pane) -> list[object]:
    """Return what identifies each row of a pane from one board to the next. GPUs do not move."""
    if pane == "queue":
        return [(group.first.id, group.is_one_job()) for group in board.queue]
    return [job.id for job in board.ended] if pane == "ended" else []


def items_of(board: Board, pane: Pane) -> Sequence[object]:
    if pane == "queue":
        return board.queue
    if pane == "hosts":
        return board.troubled_hosts_first
    return board.ended if pane == "ended" else board.gpus
