"""One command in the exec server: its process, its unconfirmed output, and who may have it."""

from __future__ import annotations

import errno
import math
import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..protocol import LaunchSpec
from . import protocol
from .process import ExecProcess
from .protocol import Message
from .surroundings import Surroundings
from .terminal_modes import TerminalModes, without_questions

REPLAY_BYTES = 2**16  # How much of a shell's newest output `attach` shows again.
AWAY_S = 30.0  # A client that is silent for so long no longer holds a shell's output up.
QUIET_S = 0.2  # After an exit, the children that hold its output get this long to say more.
KILL_AFTER_S = 5.0  # From a hang-up to SIGKILL.
# To have a program redraw, its terminal is made wider until this long after its next output.
REDRAW_S = 0.15
LONGEST_REDRAW_S = 3.0


class Command:
    """Its `client` is the one that may resume it. Only a shell can pass to another."""

    def __init__(self, start: dict[str, Any], client: str, shell: int | None) -> None:
        self.id = client  # The client that started it. So a repeated HELLO starts nothing.
        self.client: str | None = client
        self.shell = shell  # Its number among the job's shells, if it is one.
        self.is_main = bool(start.get("is_main"))
        self.process: ExecProcess | None = None
        self.exit_code: int | None = None  # Set once the EXIT message is in `unconfirmed`.
        self.detail: str | None = None  # Why it could not start.
        self.heard_s = time.monotonic()
        self.is_abandoned = False  # It was hung up, and nobody wants its output.
        self.unconfirmed: deque[Message] = deque()
        self.confirmed = 0  # How many of its messages the client has dealt with.
        self.received = 0  # How many numbered messages have come from the client.
        self.input = bytearray()  # Received, and not yet written.
        self.keep_s = float(start["keep_s"])
        self._unconfirmed_bytes = 0
        self._input_ends = False
        self._recent = bytearray()
        self._modes = TerminalModes()
        self._size: Sequence[int] | None = start.get("size")
        self._quiet_at_s: float | None = None
        self._kill_at_s = math.inf
        self._redraw_at_s = math.inf
        self._has_job_ended = False

    def start(
        self,
        spec: LaunchSpec,
        surroundings: Surroundings,
        argv: list[bytes],
        env: dict[bytes, bytes],
    ) -> None:
        """Start the process. If that fails, end with the exit code that a shell gives."""
        try:
            self.process = ExecProcess(spec, surroundings, argv, env, self._size)
        except OSError as error:
            if error.filename == surroundings.cwd:
                self._end(126, f"cannot enter the job's folder: {error.strerror}")
            else:
                program = argv[0][:200].decode(errors="backslashreplace")
                code = 127 if error.errno == errno.ENOENT else 126
                self._end(code, f"cannot run {program}: {error.strerror}")

    def is_away(self) -> bool:
        return self.client is None or time.monotonic() > self.heard_s + AWAY_S

    def is_live_shell(self) -> bool:
        return self.shell is not None and self.exit_code is None and not self.is_abandoned

    def is_finished(self) -> bool:
        """Return whether it has ended, and no client is still to be told."""
        return self.exit_code is not None and not self.unconfirmed

    def on_message(self, message: Message) -> None:
        """Take one of the client's numbered messages."""
        self.received += 1
        if self.process is None or self.exit_code is not None:
            return
        if message.kind == protocol.RESIZE:
            self._size = message.fields()["size"]
            self.process.resize(self._size or ())
        elif message.kind == protocol.SIGNAL:
            if number := signal.Signals.__members__.get(message.fields()["name"]):
                self.process.signal(number)
        elif self.process.input is not None:
            self.input += message.body
            self._input_ends = not message.body
            self.write_input()

    def on_confirmed(self, count: int) -> None:
        while self.confirmed < count and self.unconfirmed:
            self._unconfirmed_bytes -= self.unconfirmed.popleft().cost_bytes()
            self.confirmed += 1

    def on_attached(self, client: str, size: Sequence[int]) -> None:
        """Give the shell to a client that has seen none of its output."""
        self._forget_client()
        self.client = client
        replay = bytes(self._recent)
        if len(replay) >= REPLAY_BYTES:  # It may start inside a character or an escape sequence.
            replay = replay[replay.find(b"\n") + 1 :]
        replay_modes = TerminalModes()
        replay_modes.feed(replay)
        replay = without_questions(replay)
        if replay_modes.setting() != self._modes.setting():
            replay += self._modes.setting()
        self._add(Message(protocol.STDOUT, replay))
        self._size = size
        assert self.process is not None
        if self._modes.is_full_screen():  # Such a program redraws only if its size has changed.
            rows, columns = size
            self.process.resize((rows, columns + 1))
            self._redraw_at_s = time.monotonic() + LONGEST_REDRAW_S
        else:
            self.process.resize(size)
            self.process.signal(signal.SIGWINCH)

    def on_left(self) -> None:
        self._forget_client()

    def on_job_ending(self) -> None:
        """The keeper sends SIGTERM to every process, but an interactive shell ignores that."""
        self._has_job_ended = True
        if self.process and self.process.has_terminal and self.exit_code is None:
            self.process.hang_up()

    def hang_up(self) -> None:
        self._forget_client()
        if self.process and self.exit_code is None and not self.is_abandoned:
            self.process.hang_up()
            self._kill_at_s = time.monotonic() + KILL_AFTER_S
        self.is_abandoned = True

    def outputs_to_read(self) -> list[int]:
        """Return the descriptors to read. With none, the process waits for its client."""
        if self.process is None:
            return []
        if self._unconfirmed_bytes >= protocol.window_bytes(has_terminal=self.process.has_terminal):
            if self.shell is None or not self.is_away():
                return []
            self._forget_client()  # If it comes back, it attaches afresh.
        return list(self.process.outputs)

    def read_output(self, fd: int) -> None:
        assert self.process is not None
        try:
            data = os.read(fd, protocol.CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:  # The terminal's last user has closed it.
            data = b""
        if not data:
            self.process.close_output(fd)
            return
        self._quiet_at_s = None
        if self._redraw_at_s < math.inf:
            self._redraw_at_s = min(self._redraw_at_s, time.monotonic() + REDRAW_S)
        if self.shell is not None:
            self._modes.feed(data)
            self._recent += data
            del self._recent[:-REPLAY_BYTES]
        self._add(Message(self.process.outputs[fd], data))

    def write_input(self) -> None:
        assert self.process is not None and self.process.input is not None
        try:
            if self.input:
                del self.input[: os.write(self.process.input, self.input)]
        except BlockingIOError:
            return
        except OSError:  # The process has closed its input.
            self.input.clear()
        if self._input_ends and not self.input:
            self._input_ends = False
            self.process.end_input()

    def advance(self) -> float:
        """Do what is due, and return the time at which more will be."""
        now_s = time.monotonic()
        if now_s >= self.heard_s + self.keep_s and (self.is_away() or self.shell is None):
            self.hang_up()
        if self.process is None or self.exit_code is not None:
            return math.inf
        if now_s >= self._redraw_at_s:
            self._redraw_at_s = math.inf
            self.process.resize(self._size or ())
        if now_s >= self._kill_at_s:
            self._kill_at_s = math.inf
            self.process.signal(signal.SIGKILL)
        code = self.process.poll()
        if code is None:
            return min(self._redraw_at_s, self._kill_at_s)
        if self.process.outputs:
            if not self.outputs_to_read():  # Nobody is reading, so silence proves nothing.
                self._quiet_at_s = None
                return math.inf
            if self._quiet_at_s is None:
                self._quiet_at_s = now_s + QUIET_S
            if now_s < self._quiet_at_s:
                return self._quiet_at_s
        if self.is_abandoned:  # Some of its group may have outlived the hang-up.
            self.process.signal(signal.SIGKILL)
        self.process.close()
        self._end(code, None)
        return math.inf

    def _end(self, code: int, detail: str | None) -> None:
        self.input.clear()
        self.detail = detail
        self.exit_code = code if code >= 0 else 128 - code
        names = {-number: number.name for number in signal.Signals}
        self._add(
            protocol.with_fields(
                protocol.EXIT,
                exit_code=self.exit_code,
                signal=names.get(code),
                detail=detail,
                has_job_ended=self._has_job_ended,
            )
        )

    def _add(self, message: Message) -> None:
        if self.client is not None:
            self.unconfirmed.append(message)
            self._unconfirmed_bytes += message.cost_bytes()

    def _forget_client(self) -> None:
        self.client = None
        self.unconfirmed.clear()
        self._unconfirmed_bytes = 0
        self.confirmed = 0
        self.received = 0
