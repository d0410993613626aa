"""The exec server: the process that runs the commands and shells which a job's owner adds to a job.

It is a fork of the job's keeper (see `listener.py`), so all that it starts counts as the job's,
and ends with the job. It is a process of its own so that nothing it does can hold the keeper up.
`protocol.py` has what it says to clients.

The keeper hands it each connection on the socket `keeper`, and shuts that socket when the job is
ending. The server exits once its commands have ended and their clients know. In a job of
`gpubus shell` it also exits when the **main shell** does, and first sends the keeper that shell's
exit code, which becomes the job's.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ..protocol import LaunchSpec
from . import protocol
from .command import Command
from .protocol import Message
from .surroundings import ReportLost, Surroundings, surroundings_of

UNOPENED_S = 300.0  # A shell job ends if nobody has opened its shell in this time.
LAST_WORDS_S = 5.0  # How long the main shell's client has to take the last of its output.
PARTING_S = 0.5  # How long the other clients have.
LOOK_EVERY_S = 1.0
LOOK_AT_REPORT_EVERY_S = 0.05
_TAKEN_OVER = "another terminal has attached to this shell"
_BAD_MESSAGE = (ValueError, KeyError, TypeError, IndexError, AttributeError, struct.error)


class ShellEnd(NamedTuple):
    """How a job's main shell has ended, and so the job."""

    exit_code: int
    detail: str | None


class _Connection:
    """One client's socket, which never blocks."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.setblocking(False)
        self.decoder = protocol.Decoder()
        self.unsent = bytearray()
        self.hello: dict[str, Any] | None = None  # While it has no answer.
        self.command: Command | None = None
        self.sent = 0  # How many of the command's messages have gone into `unsent`.
        self.told_status: tuple[int, int] | None = None
        self.is_closing = False  # It is closed once `unsent` is empty.

    def send(self, message: Message) -> None:
        self.unsent += message.encode()

    def refuse(self, cause: str, reason: str) -> None:
        self.send(protocol.with_fields(protocol.REFUSED, cause=cause, reason=reason))
        self.release()

    def release(self) -> None:
        self.hello = None
        self.command = None
        self.is_closing = True

    def flush(self) -> None:
        """Send the command's news, as far as the socket takes it."""
        if command := self.command:
            status = (command.received, len(command.input))
            if status != self.told_status:
                self.told_status = status
                self.send(
                    protocol.with_fields(
                        protocol.STATUS, received=command.received, backlog_bytes=len(command.input)
                    )
                )
            for message in islice(command.unconfirmed, max(self.sent - command.confirmed, 0), None):
                self.send(message)
            self.sent = command.confirmed + len(command.unconfirmed)
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The client has gone, but its last messages are still to be read.
            self.unsent.clear()


class ExecServer:
    def __init__(self, spec: LaunchSpec, keeper: socket.socket, report: int | None) -> None:
        self._spec = spec
        self._keeper = keeper
        self._report = report
        self._surroundings: Surroundings | None = None
        self._connections: list[_Connection] = []
        self._commands: dict[str, Command] = {}  # By id.
        self._main: Command | None = None
        self._shells_made = 0
        self._is_job_ending = False
        self._unopened_at_s = math.inf
        self._leave_at_s = math.inf
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)

    def serve(self) -> None:
        while True:
            due_s = self._advance()
            if self._is_done():
                break
            self._wait(min(due_s, self._leave_at_s, time.monotonic() + LOOK_EVERY_S))
        if self._spec.shell_argv and not self._is_job_ending:
            self._keeper.sendall(json.dumps(self._main_shells_end()).encode())

    def _main_shells_end(self) -> ShellEnd:
        if self._main is None:
            return ShellEnd(exit_code=1, detail="nobody opened its shell in five minutes")
        assert self._main.exit_code is not None
        if self._main.is_abandoned:
            detail = "its shell was left, and nobody attached to it in time (--keep-for)"
            return ShellEnd(exit_code=self._main.exit_code or 1, detail=detail)
        return ShellEnd(exit_code=self._main.exit_code, detail=self._main.detail)

    def _advance(self) -> float:
        """Do all that needs no waiting, and return the time at which more will be due."""
        due_s = math.inf
        is_unopened = bool(self._spec.shell_argv) and self._main is None
        if is_unopened and self._unopened_at_s == math.inf:
            with contextlib.suppress(ReportLost):
                if self._is_ready():
                    self._unopened_at_s = time.monotonic() + UNOPENED_S
        for connection in self._connections:
            if connection.hello is not None:
                self._guarded(connection, partial(self._answer, connection, connection.hello))
                due_s = time.monotonic() + LOOK_AT_REPORT_EVERY_S
        for command in list(self._commands.values()):
            due_s = min(due_s, command.advance())
            if command.client is None:
                self._turn_away(command)
            if command.is_finished():
                del self._commands[command.id]
                self._turn_away(command)
        for connection in list(self._connections):
            connection.flush()
            if connection.is_closing and not connection.unsent:
                connection.socket.close()
                self._connections.remove(connection)
        return due_s

    def _is_done(self) -> bool:
        now_s = time.monotonic()
        if self._is_job_ending:
            if any(command.exit_code is None for command in self._commands.values()):
                return False
            self._leave_at_s = min(self._leave_at_s, now_s + PARTING_S)
            return now_s >= self._leave_at_s or not any(
                each.command or each.unsent for each in self._connections
            )
        if self._main is None:
            return now_s >= self._unopened_at_s
        if self._main.exit_code is None:
            return False
        self._leave_at_s = min(self._leave_at_s, now_s + LAST_WORDS_S)
        return now_s >= self._leave_at_s or self._main.is_finished()

    def _wait(self, until_s: float) -> None:
        """Wait until a descriptor is ready, and deal with each that is."""
        readers: dict[int, Callable[[], object]] = {
            self._signals: partial(os.read, self._signals, 256)
        }
        writers: dict[int, Callable[[], object]] = {}
        if not self._is_job_ending:
            readers[self._keeper.fileno()] = self._hear_keeper
        for command in self._commands.values():
            readers.update(
                {fd: partial(command.read_output, fd) for fd in command.outputs_to_read()}
            )
            if command.input and command.process and command.process.input is not None:
                writers[command.process.input] = command.write_input
        for connection in self._connections:
            fd = connection.socket.fileno()
            readers[fd] = partial(self._guarded, connection, partial(self._hear, connection))
            if connection.unsent:
                writers[fd] = connection.flush
        poller = select.poll()
        for fd in {*readers, *writers}:
            wanted = select.POLLIN if fd in readers else 0
            poller.register(fd, wanted | (select.POLLOUT if fd in writers else 0))
        ready = poller.poll(max(until_s - time.monotonic(), 0) * 1000)
        # Writers go first, since a message that is read may close a process's input.
        for fd, events in ready:
            if fd in writers and events != select.POLLIN:
                writers[fd]()
        for fd, events in ready:
            if fd in readers and events != select.POLLOUT:
                readers[fd]()

    def _hear_keeper(self) -> None:
        _, fds, _, _ = socket.recv_fds(self._keeper, 1, 1)
        if fds:
            self._connections.append(_Connection(fds[0]))
            return
        self._is_job_ending = True
        for command in self._commands.values():
            command.on_job_ending()

    def _guarded(self, connection: _Connection, step: Callable[[], None]) -> None:
        """Take the step. What goes wrong with one client must not end the others' commands."""
        try:
            step()
        except (*_BAD_MESSAGE, OSError, subprocess.SubprocessError) as error:
            connection.refuse(protocol.FAULT, f"its keeper could not do that: {error}")

    def _hear(self, connection: _Connection) -> None:
        try:
            data = connection.socket.recv(2**20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            connection.unsent.clear()
            connection.release()
        for message in connection.decoder.feed(data):
            if connection.command:
                self._on_message(connection, connection.command, message)
            elif message.kind == protocol.HELLO and not connection.is_closing:
                connection.hello = message.fields()
                self._answer(connection, connection.hello)
                if connection.hello is not None:
                    connection.send(Message(protocol.WAITING))

    def _on_message(self, connection: _Connection, command: Command, message: Message) -> None:
        command.heard_s = time.monotonic()
        if message.kind == protocol.ACK:
            command.on_confirmed(message.fields()["consumed"])
            connection.told_status = None
        elif message.kind in (protocol.INPUT, protocol.RESIZE, protocol.SIGNAL):
            command.on_message(message)
        elif message.kind == protocol.LEAVE:
            command.on_left()
            connection.release()
        elif message.kind == protocol.HANG_UP:
            command.hang_up()
            connection.release()

    def _is_ready(self) -> bool:
        self._surroundings = self._surroundings or surroundings_of(self._spec, self._report)
        return self._surroundings is not None

    def _answer(self, connection: _Connection, hello: dict[str, Any]) -> None:
        """Answer the HELLO, unless it must wait for the job's command to start."""
        client = hello["client"]
        held = next((each for each in self._commands.values() if each.client == client), None)
        if "resume" in hello:
            self._resume(connection, client, hello["resume"])
        elif held:
            self._welcome(connection, held)  # The first answer was lost.
        elif self._is_job_ending:
            connection.refuse(protocol.JOB_ENDED, "it is ending")
        elif "start" in hello:
            self._start(connection, client, hello["start"])
        else:
            self._attach(connection, client, hello["attach"])

    def _start(self, connection: _Connection, client: str, start: dict[str, Any]) -> None:
        try:
            if not self._is_ready():
                return
        except ReportLost:
            reason = "its variables were not recorded as it started; its host's disk may be full"
            connection.refuse(protocol.FAULT, reason)
            return
        assert self._surroundings is not None
        argv = [word.encode("latin-1") for word in start["argv"]]
        if start.get("is_main"):
            if self._main:
                connection.refuse(protocol.TAKEN_OVER, "another terminal has opened its shell")
                return
            argv = [word.encode("latin-1") for word in self._spec.shell_argv or ()]
        env = {k.encode("latin-1"): v.encode("latin-1") for k, v in start["env"].items()}
        if start.get("is_shell"):
            self._shells_made += 1
        command = Command(start, client, self._shells_made if start.get("is_shell") else None)
        command.start(self._spec, self._surroundings, argv, env)
        self._commands[command.id] = command
        if command.is_main:
            self._main = command
        self._welcome(connection, command)

    def _attach(self, connection: _Connection, client: str, attach: dict[str, Any]) -> None:
        wanted = attach["shell"]
        shells = [each for each in self._shells() if wanted in (None, each.shell)]
        if shells:
            # A shell that was left comes before one in use, and then the last one used.
            shell = max(shells, key=lambda each: (each.is_away(), each.heard_s))
            self._turn_away(shell, is_taken_over=True)
            shell.on_attached(client, attach["size"])
            self._welcome(connection, shell)
        elif self._spec.shell_argv and self._main is None:
            self._start(connection, client, {**attach["or_start"], "size": attach["size"]})
        else:
            numbers = ", ".join(str(each.shell) for each in self._shells())
            reason = f"it has no shell {wanted}, only {numbers}" if numbers else "it has no shell"
            connection.refuse(protocol.NO_SHELL, reason)

    def _resume(self, connection: _Connection, client: str, resume: dict[str, Any]) -> None:
        command = self._commands.get(resume["id"])
        if command is None or command.is_abandoned:
            connection.refuse(protocol.GONE, "the command ended while this machine was cut off")
        elif command.client not in (None, client):
            connection.refuse(protocol.TAKEN_OVER, _TAKEN_OVER)
        elif command.client is None:  # Output was dropped while the client was away.
            command.on_attached(client, resume["size"])
            self._welcome(connection, command, is_fresh=True)
        else:
            command.on_confirmed(resume["received"])
            self._welcome(connection, command)

    def _welcome(self, connection: _Connection, command: Command, is_fresh: bool = False) -> None:
        self._turn_away(command)
        command.heard_s = time.monotonic()
        connection.hello = None
        connection.command = command
        connection.sent = command.confirmed
        connection.send(
            protocol.with_fields(
                protocol.WELCOME,
                id=command.id,
                shell=command.shell,
                other_shells=[each.shell for each in self._shells() if each is not command],
                is_main=command.is_main,
                keep_s=command.keep_s,
                received=command.received,
                is_fresh=is_fresh,
            )
        )

    def _turn_away(self, command: Command, *, is_taken_over: bool = False) -> None:
        """Close the command's connection, if it has one."""
        for connection in self._connections:
            if connection.command is command:
                if is_taken_over:
                    connection.refuse(protocol.TAKEN_OVER, _TAKEN_OVER)
                connection.release()

    def _shells(self) -> list[Command]:
        return [each for each in self._commands.values() if each.is_live_shell()]
