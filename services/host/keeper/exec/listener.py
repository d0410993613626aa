"""The keeper's side of `gpubus exec`: a socket in the lease's folder, and the exec server's start.

The keeper accepts each connection, and hands it to the job's exec server (`server.py`). Most
jobs never get one, so the server is forked only at the first.

A confined job is the exception. No process can enter a Landlock domain from outside, and a command
in another domain could neither signal the job's processes nor reach their sockets. So the job's own
process forks the server as soon as it is confined, and before it runs anything of its user's.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
from typing import NoReturn

from .. import landlock, oom, processes, sockets
from ..protocol import LaunchSpec
from .protocol import JOB_ENDED, REFUSED, SOCKET, with_fields
from .server import ExecServer, ShellEnd
from .surroundings import open_report

SERVER_NAME = b"gpubus-exec"  # As `ps` shows it. So `pkill python` spares it.
_SURVIVED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
_ENDING = with_fields(REFUSED, cause=JOB_ENDED, reason="it is ending")
_SERVER_KILLED = ShellEnd(exit_code=1, detail="the process that held its terminal was killed")


class ExecSocket:
    """Serves one job. It must be made before the job is launched."""

    def __init__(self, spec: LaunchSpec) -> None:
        """`spec` must have all the variables that the job gets."""
        self._spec = spec
        self.listener: socket.socket | None = None
        self.server: socket.socket | None = None  # Our end of the socket to the exec server.
        self._servers_end: socket.socket | None = None  # Until a confined job has been launched.
        self._is_job_ending = False
        self._report = None
        with contextlib.suppress(OSError):  # The server then says so to each client.
            self._report = open_report(spec)
        if spec.rules:
            self.server, self._servers_end = socket.socketpair()

    def when_confined(self) -> None:
        """Start the server. This runs in the job's process, which must not become its parent."""
        assert self.server is not None and self._servers_end is not None
        self.server.close()
        if (middle := os.fork()) == 0:
            with contextlib.suppress(OSError):
                os.setpgid(0, 0)
                processes.hide_memory()  # It has what is left of the keeper's earlier jobs.
                if os.fork() == 0:
                    self._become_server(self._servers_end, is_confined=True)
            os._exit(0)
        self._servers_end.close()
        os.waitpid(middle, 0)

    def after_launch(self) -> None:
        if self._servers_end:
            self._servers_end.close()

    def fds(self) -> set[int]:
        """Return the descriptors for the keeper to watch."""
        return {each.fileno() for each in (self.listener, self.server) if each}

    def listen(self) -> None:
        """Open the socket. If the disk is too full for that, the job goes without."""
        with contextlib.suppress(OSError):
            if self._spec.shell_argv and self.server is None:
                self._fork_server()
            self.listener = sockets.listen_in(self._spec.folder, SOCKET)

    def accept(self) -> None:
        """Hand a new connection to the server. After a failure, its client tries again."""
        assert self.listener is not None
        with contextlib.suppress(OSError):
            connection, _ = self.listener.accept()
            if self._is_job_ending:
                connection.send(_ENDING.encode(), socket.MSG_DONTWAIT)
            elif not sockets.is_from_a_confined_job(connection):
                server = self.server or self._fork_server()
                server.setblocking(False)  # The job may have stopped the server.
                socket.send_fds(server, [b"c"], [connection.fileno()])
            connection.close()

    def on_server_gone(self) -> ShellEnd | None:
        """Return how the job's main shell has ended, if the job has one."""
        assert self.server is not None
        end = _SERVER_KILLED
        with contextlib.suppress(OSError, ValueError):
            end = ShellEnd(*json.loads(self.server.recv(4096)))
        self.server.close()
        self.server = None
        return end if self._spec.shell_argv else None

    def on_job_ending(self) -> None:
        """Refuse new connections from now on, and tell the server by closing its socket."""
        self._is_job_ending = True
        if self.server:
            self.server.close()
            self.server = None

    def close(self) -> None:
        self.on_job_ending()
        if self.listener:
            self.listener.close()
            self.listener = None
            with contextlib.suppress(OSError):
                os.unlink(f"{self._spec.folder}/{SOCKET}")
        if self._report is not None:
            os.close(self._report)
            self._report = None

    def _fork_server(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        # Blocked, since the child's signals go to the keeper until the child has its own pipe.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if os.fork() == 0:
                self._become_server(theirs, is_confined=False)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            theirs.close()
        self.server = ours
        return ours

    def _become_server(self, keeper: socket.socket, *, is_confined: bool) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for number in _SURVIVED_SIGNALS:
                signal.signal(number, lambda *_: None)
            os.setpgid(0, 0)
            _close_all_but(keeper.fileno(), self._report)
            processes.set_name(SERVER_NAME)
            if not is_confined:
                with processes.owning_proc_files():
                    oom.set_score(os.getpid(), self._spec.oom_score, oom.own_adjustment())
            if self._spec.rules and not is_confined:  # The job has killed its first server.
                processes.hide_memory()
                ruleset = landlock.make_ruleset(self._spec.rules)
                landlock.enter(ruleset)
                os.close(ruleset)
            # Most confined jobs end with no connection, and their servers need do no more.
            if self._spec.shell_argv or keeper.recv(1, socket.MSG_PEEK):
                server = ExecServer(self._spec, keeper, self._report)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
                server.serve()
        finally:
            os._exit(0)


def _close_all_but(*kept: int | None) -> None:
    """Let go of the job's logs, the keeper's daemon, and all else that came with the fork."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {nothing, *kept}:
        # Objects of the keeper's still own these numbers, so no new file may get one.
        os.dup2(nothing, fd, inheritable=fd <= 2)
