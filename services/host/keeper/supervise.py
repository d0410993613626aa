"""Watches one started job: copies its output, stops it when due, and leaves nothing alive."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any

from . import oom, processes, termination
from .exec.listener import ExecSocket
from .exec.server import ShellEnd
from .folder import LeaseFolder, uptime_s
from .logfiles import LogWriter
from .protocol import AMEND_SIGNAL, CANCEL_SIGNAL, LaunchSpec
from .stdin import CUT_OFF, StdinFeeder

# Once the main process is gone, helpers such as `tee` get a moment to finish by themselves,
# and then a short grace.
LINGER_S = 0.2
LEFTOVER_GRACE_S = 1.0
LASTING_S = 0.005
EXEC_SOCKET_AFTER_S = 0.1  # A job that ends sooner does not pay for one, unless it is a shell.
KILL_AGAIN_S = 0.05
LATE_STOP_S = 0.5
CHECK_TERM_S = 0.2  # Often, since a wait does not count the time that a machine sleeps.
TERM_OVER = "its lease was not renewed in time"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Supervision:
    def __init__(
        self,
        spec: LaunchSpec,
        pid: int,
        logs: dict[int, LogWriter],
        signals: int,
        stderr: LogWriter,
        oom_guard: oom.OomGuard,
        feeder: StdinFeeder | None,
        exec_socket: ExecSocket,
    ) -> None:
        """`logs` is keyed by the pipes' read ends. `signals` gives one byte for each signal."""
        self._spec = spec
        self._pid = pid
        self._logs = dict(logs)
        self._signals = signals
        self._status: int | None = None
        self._cause: str | None = None
        self._detail: str | None = None
        self._stderr = stderr
        self._oom_guard = oom_guard
        self._peak_memory_bytes = 0  # Of the largest process that has ended.
        self._noticed_bytes = 0
        self._started_s = time.monotonic()
        self._grace_s = spec.grace_s
        self._sigterm_at_s = self._started_s + (spec.time_s or math.inf)
        self._sigkill_at_s = math.inf
        self._termination = termination.Termination(has_container=spec.has_container)
        self._poller = select.poll()
        for fd in (*logs, signals):
            self._poller.register(fd, select.POLLIN)
        self._feeder = feeder
        if feeder:
            self._poller.register(feeder, select.POLLIN)
        self._exec_socket = exec_socket
        self._exec_fds: set[int] = set()  # Those of the exec socket's that the poller has.
        self._shell_end: ShellEnd | None = None
        self._lease_until_s = -math.inf
        self.told_to_quit = False

    def run(self, on_lasting: Callable[[], None]) -> dict[str, Any]:
        """Return the outcome once every descendant is dead. Call `on_lasting` if the job lasts."""
        self._read_limits()  # They may have changed while the job was being prepared.
        lasting_at_s = self._started_s + LASTING_S
        listen_at_s = self._started_s + (0 if self._spec.shell_argv else EXEC_SOCKET_AFTER_S)
        while self._reap():
            longest_s = self._check_lease() if self._spec.has_term else oom.COUNT_EVERY_S
            self._oom_guard.keep_counting()
            now_s = time.monotonic()
            if now_s >= lasting_at_s:
                lasting_at_s = math.inf
                on_lasting()
            if now_s >= listen_at_s:
                listen_at_s = math.inf
                self._exec_socket.listen()
            if self._feeder and self._feeder.is_cut_off():
                self._stop("fault", CUT_OFF)
            if self._cause or now_s >= self._sigterm_at_s:
                self._exec_socket.on_job_ending()
            self._watch_exec_socket()
            self._escalate(now_s)
            if not self._termination.is_complete():
                self._termination.proceed()
                longest_s = termination.CHECK_EVERY_S
            if self._spec.has_container and self._status is not None:
                self._end_the_runtime()
                longest_s = termination.CHECK_EVERY_S
            wait_s = min(self._sigterm_at_s, self._sigkill_at_s, lasting_at_s, listen_at_s) - now_s
            for fd, events in self._poller.poll(min(max(wait_s, 0), longest_s) * 1000):
                if fd == self._signals:
                    self._on_signals(os.read(fd, 256))
                elif self._feeder and fd == self._feeder.fileno():
                    self._feeder.proceed()
                elif fd in self._exec_fds:
                    self._serve_exec_socket(fd)
                elif events & select.POLLIN:
                    self._copy(fd)
                else:
                    self._forget(fd)
        for fd in list(self._logs):
            # A pipe holds one read's worth. Not until its end: it may have been passed on.
            self._copy(fd)
        outcome = self._outcome()
        if self._cause == "exited" and outcome["exit_code"] == 128 + signal.SIGTERM:
            self._heed_a_late_stop()
            return self._outcome()
        if self._cause == "exited" and outcome["exit_code"]:
            outcome["oom_kill"] = self._oom_guard.kill_behind(outcome["exit_code"])
        return outcome

    def _watch_exec_socket(self) -> None:
        fds = self._exec_socket.fds()
        for fd in self._exec_fds - fds:
            self._poller.unregister(fd)
        for fd in fds - self._exec_fds:
            self._poller.register(fd, select.POLLIN)
        self._exec_fds = fds

    def _serve_exec_socket(self, fd: int) -> None:
        listener = self._exec_socket.listener
        if listener and fd == listener.fileno():
            self._exec_socket.accept()
        elif (shell_end := self._exec_socket.on_server_gone()) and self._cause is None:
            self._shell_end = shell_end
            self._stop("exited", shell_end.detail)

    def _heed_a_late_stop(self) -> None:
        """Slurm and systemd signal every process in turn, and the job's turn may come first."""
        deadline_s = time.monotonic() + LATE_STOP_S
        while not self.told_to_quit and (left_s := deadline_s - time.monotonic()) > 0:
            if select.select([self._signals], [], [], left_s)[0]:
                self._on_signals(os.read(self._signals, 256))
        if self.told_to_quit:
            self._cause = None
            self._on_signals(bytes([signal.SIGTERM]))

    def _reap(self) -> bool:
        """Reap children, and return whether any is left. If none is, no descendant is either."""
        while True:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._peak_memory_bytes = max(self._peak_memory_bytes, used.ru_maxrss * 1024)
            if pid == self._pid and self._status is None:
                self._status = status
                if self._cause is None:
                    self._cause = "exited"
                    self._sigterm_at_s = time.monotonic() + LINGER_S

    def _on_signals(self, numbers: bytes) -> None:
        if AMEND_SIGNAL in numbers:
            self._read_limits()
            self._pass_on_notices()
        if any(number in numbers for number in STOP_SIGNALS):
            self.told_to_quit = True
            cause = "fenced" if self._spec.has_term else "fault"
            self._stop(cause, "its keeper was told to quit, as when the machine shuts down")
        elif CANCEL_SIGNAL in numbers:
            self._stop("cancelled")

    def _read_limits(self) -> None:
        with contextlib.suppress(OSError):
            if limits := LeaseFolder(self._spec.folder).read_limits():
                self._grace_s = limits["grace_s"]
                if self._cause is None:
                    self._sigterm_at_s = self._started_s + (limits["time_s"] or math.inf)
                elif self._sigkill_at_s < math.inf:
                    self._sigkill_at_s = min(self._sigkill_at_s, time.monotonic() + self._grace_s)

    def _pass_on_notices(self) -> None:
        with contextlib.suppress(OSError):
            if lines := LeaseFolder(self._spec.folder).read_notices(self._noticed_bytes):
                self._noticed_bytes += len(lines)
                self._stderr.write_lines(lines)

    def _check_lease(self) -> float:
        """End the job by the end of its term and its grace, and return how soon to look again."""
        if uptime_s() >= self._lease_until_s:
            self._lease_until_s = max(
                self._lease_until_s, LeaseFolder(self._spec.folder).read_term()
            )
        late_s = uptime_s() - self._lease_until_s
        if late_s >= 0:
            self._stop("fenced", TERM_OVER)
        if late_s >= self._spec.grace_s:
            self._kill_all()
        return CHECK_TERM_S

    def _stop(self, cause: str, detail: str | None = None) -> None:
        if self._cause is None:
            self._cause = cause
            self._detail = detail
            self._sigterm_at_s = -math.inf

    def _escalate(self, now_s: float) -> None:
        if now_s >= self._sigterm_at_s:
            self._cause = self._cause or "time_limit"
            grace_s = self._grace_s
            if self._cause == "exited":
                grace_s = min(grace_s, LEFTOVER_GRACE_S)
            self._sigterm_at_s = math.inf
            self._sigkill_at_s = now_s + grace_s
            self._termination.begin()
        elif now_s >= self._sigkill_at_s:
            self._sigkill_at_s = now_s + KILL_AGAIN_S
            self._kill_all()

    def _end_the_runtime(self) -> None:
        """Kill what an empty container leaves behind. Podman's pause process ignores SIGTERM."""
        left = processes.descendants([os.getpid()], processes.table())
        if not any(map(termination.is_in_a_container, left)):
            processes.send([each.pid for each in left], signal.SIGKILL)

    def _kill_all(self) -> None:
        job = processes.descendants([os.getpid()], processes.table())
        processes.send([each.pid for each in job], signal.SIGKILL)

    def _copy(self, fd: int) -> None:
        try:
            data = os.read(fd, 2**20)
        except BlockingIOError:
            return
        if data:
            self._logs[fd].write(data)
        else:
            self._forget(fd)

    def _forget(self, fd: int) -> None:
        self._poller.unregister(fd)
        del self._logs[fd]

    def _outcome(self) -> dict[str, Any]:
        assert self._status is not None
        code = os.waitstatus_to_exitcode(self._status)
        if self._shell_end:
            code = self._shell_end.exit_code
        return {
            "cause": self._cause,
            "detail": self._detail,
            "exit_code": code if code >= 0 else 128 - code,
            "signal": _signal_name(-code) if code < 0 else None,
            "usage": {"peak_memory_bytes": self._peak_memory_bytes},
        }


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
