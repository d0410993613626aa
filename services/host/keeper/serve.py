"""A keeper's life: take a launch spec, claim its lease, run the job, report, and wait for the next.

A warm job runs on top of this code's stack, in a fork, and leaves by SystemExit. So nothing
around `launch` may use `finally` or `with`: the job would run that clean-up too.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any, Protocol

from . import denials, processes
from .exec.listener import ExecSocket
from .folder import LeaseFolder, uptime_s
from .logfiles import LogWriter
from .oom import OomGuard
from .protocol import AMEND_SIGNAL, CANCEL_SIGNAL, LaunchSpec, line
from .registry import Registration
from .stdin import StdinFeeder
from .supervise import STOP_SIGNALS, TERM_OVER, Supervision

HANDLED_SIGNALS = (*STOP_SIGNALS, CANCEL_SIGNAL, AMEND_SIGNAL, signal.SIGCHLD)
FULL_DISK_RETRY_S = 0.5
_STOPS = frozenset(map(int, STOP_SIGNALS))
_MACHINES_FAULTS = (errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EIO, errno.ESTALE)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)  # Popen restores these for a job.


class Launcher(Protocol):
    """A way of starting jobs: `cold.Spawner` or `warm.Forker`."""

    warm: bool

    def fault(self) -> str | None:
        """Return why this keeper is no good for any job, if it is not."""

    def objection(self, spec: LaunchSpec) -> str | None:
        """Return why another kind of keeper should have this job, if one should."""

    def launch(
        self,
        spec: LaunchSpec,
        feeder: StdinFeeder | None,
        stdout: int,
        stderr: int,
        when_confined: Callable[[], None],
    ) -> int:
        """Start the job in a process group of its own, and return its pid.

        With no `feeder`, the job reads /dev/null. A confined job's process calls `when_confined`
        before its program starts.
        """


class Keeper:
    """Runs the jobs that come on the socket `link`, one at a time, until that socket closes."""

    def __init__(self, link: int, host_folder: str, launcher: Launcher) -> None:
        self._link = link
        self._launcher = launcher
        self._serving = True
        self._unsent_start = b""  # Kept a moment, so that a very short job needs only one write.
        self._signals = _catch_signals()
        processes.adopt_orphans()
        self._oom_guard = OomGuard()
        self._registration = Registration(host_folder)

    def serve(self) -> None:
        while self._serving and (spec := self._next_spec()):
            self._registration.show_job(spec.job_id)
            self._take(spec)
        self._registration.remove()

    def _next_spec(self) -> LaunchSpec | None:
        data = b""
        while not data.endswith(b"\n"):
            ready, _, _ = select.select([self._link, self._signals], [], [])
            if self._link not in ready:
                if self._is_told_to_quit():
                    return None
                continue
            try:
                more = os.read(self._link, 2**20)
            except OSError:
                more = b""
            if not more:  # The daemon is gone, and an idle keeper has no reason to stay.
                return None
            data += more
        # A cancel of the last job may have been delivered only as `select` returned.
        return None if self._is_told_to_quit() else LaunchSpec.decode(data)

    def _is_told_to_quit(self) -> bool:
        """Return whether a stop signal has come, and drop all others: none is for the next job."""
        try:
            return not _STOPS.isdisjoint(os.read(self._signals, 2**16))
        except BlockingIOError:
            return False

    def _take(self, spec: LaunchSpec) -> None:
        folder = LeaseFolder(spec.folder)
        start = {"warm": self._launcher.warm, "why_cold": spec.why_cold}
        if spec.rules:
            start["confined"] = True
        started_s = uptime_s()
        claim = {
            "pid": os.getpid(),
            "born": self._registration.born,
            "start": start,
            "at_s": started_s,
            "has_exec": True,
        }
        fault = self._launcher.fault()
        objection = fault or self._launcher.objection(spec)
        try:
            if not objection:
                folder.keep_room_for_outcome()
                objection = None if folder.claim(claim) else "its lease is over"
        except OSError as error:
            objection = f"cannot write in {spec.folder}: {error.strerror}"
        if objection:
            self._registration.show_job(None)
            self._tell({"declined": objection, "for_good": bool(fault)})
            return
        self._unsent_start = line({"started": claim})
        is_late = spec.has_term and folder.read_term() <= uptime_s()
        fenced: dict[str, Any] = {"cause": "fenced", "detail": TERM_OVER}
        outcome = fenced if is_late else self._run(spec)
        if outcome.get("is_hosts_fault"):
            self._unsent_start = b""
        outcome.update(start=start, run_s=uptime_s() - started_s, at_s=uptime_s())
        self._registration.show_job(None)
        self._report(folder, outcome)

    def _run(self, spec: LaunchSpec) -> dict[str, Any]:
        # Pipes, not the files themselves: `echo >/dev/stderr` would truncate a file.
        (out, job_out), (err, job_err) = os.pipe(), os.pipe()
        logs = {
            out: LogWriter(spec.folder, "stdout", spec.log_limit_bytes),
            err: LogWriter(spec.folder, "stderr", spec.log_limit_bytes),
        }
        pid = None
        feeder = None
        outcome = {}
        # A warm job also has the variables of its template, which are this keeper's.
        whole = spec._replace(env={**os.environb, **spec.env}) if self._launcher.warm else spec
        exec_socket = ExecSocket(whole)
        self._oom_guard.before_launch(spec)
        try:
            if spec.stdin_patience_s is not None:
                feeder = StdinFeeder(spec.folder, spec.stdin_patience_s)
            pid = self._launcher.launch(spec, feeder, job_out, job_err, exec_socket.when_confined)
        except OSError as error:
            outcome = _failure_to_start(spec, error)
        self._oom_guard.after_launch()
        exec_socket.after_launch()
        for fd in (job_out, job_err):
            os.close(fd)
        if feeder:
            os.close(feeder.jobs_end)
        if pid is not None:
            for fd in logs:
                os.set_blocking(fd, False)
            supervision = Supervision(
                spec, pid, logs, self._signals, logs[err], self._oom_guard, feeder, exec_socket
            )
            outcome = supervision.run(on_lasting=self._tell)
            self._serving = self._serving and not supervision.told_to_quit
            has_failed = outcome["cause"] == "exited" and outcome["exit_code"]
            if spec.rules and has_failed:
                hint = denials.hint_for(spec.folder, spec.rules, spec.env.get(b"HOME"))
                if hint:
                    logs[err].write_lines(f"gpubus: {hint}.\n".encode())
        exec_socket.close()
        if feeder:
            feeder.close()
        for fd, log in logs.items():
            os.close(fd)
            log.close()
        return {**outcome, "stdout_bytes": logs[out].size, "stderr_bytes": logs[err].size}

    def _report(self, folder: LeaseFolder, outcome: dict[str, Any]) -> None:
        if _try_to_write(folder, outcome):
            self._tell({"ended": outcome})
        else:  # A file system that copies on write has no use for the room that was kept.
            self._tell({"ended": outcome, "is_leaving": True})
            self._serving = False
            while not _try_to_write(folder, outcome):
                time.sleep(FULL_DISK_RETRY_S)
        if not self._serving:  # No daemon may be there to put it in the ledger.
            with contextlib.suppress(OSError):
                folder.sync()

    def _tell(self, message: dict[str, Any] | None = None) -> None:
        """Send the start if that is still unsent, and then the message if there is one."""
        data = self._unsent_start + (line(message) if message else b"")
        self._unsent_start = b""
        try:
            while data:
                data = data[os.write(self._link, data) :]
        except OSError:
            self._serving = False


def _try_to_write(folder: LeaseFolder, outcome: dict[str, Any]) -> bool:
    """Return False while the disk is full."""
    try:
        folder.write_outcome(outcome)
    except OSError as error:
        return error.errno not in (errno.ENOSPC, errno.EDQUOT)
    return True


def _catch_signals() -> int:
    """Return a pipe that gives each signal's number. No inherited setting reaches a job."""
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    for number in signal.valid_signals():
        if number in HANDLED_SIGNALS:
            signal.signal(number, lambda *_: None)
        elif signal.getsignal(number) == signal.SIG_IGN and number not in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return read_end


def _failure_to_start(spec: LaunchSpec, error: OSError) -> dict[str, Any]:
    """Return the outcome of a job that could not start, with the exit code that a shell gives."""
    program = _shown(spec.argv[0])
    outcome: dict[str, Any] = {"cause": "exited", "exit_code": 126}
    if error.errno in _MACHINES_FAULTS:
        outcome["is_hosts_fault"] = True
    if error.filename == spec.cwd:
        outcome["detail"] = f"cannot enter {_shown(spec.cwd)}: {error.strerror}"
        outcome["cwd_denied"] = error.errno == errno.EACCES
    elif error.errno == errno.ENOENT or (error.errno == errno.EACCES and _is_on_no_path(spec)):
        outcome["exit_code"] = 127
        outcome["detail"] = f"command not found: {program}{_why_not_found(spec)}"
    else:
        hint = " (a script needs a #! line)" if error.errno == errno.ENOEXEC else ""
        if spec.rules and error.errno == errno.EACCES:
            hint = f" ({denials.HINT})"
        outcome["detail"] = f"cannot run {program}: {error.strerror}{hint}"
    return outcome


def _is_on_no_path(spec: LaunchSpec) -> bool:
    """Return whether no folder of PATH has the program.

    A search that passes a folder closed to this account fails with EACCES, whatever it sought.
    """
    program, path = spec.argv[0], spec.env.get(b"PATH", os.fsencode(os.defpath))
    places = (os.path.join(spec.cwd, folder, program) for folder in path.split(b":"))
    return b"/" not in program and not any(map(os.path.exists, places))


def _why_not_found(spec: LaunchSpec) -> str:
    program = spec.argv[0]
    if os.path.isfile(os.path.join(spec.cwd, program)):
        if b"/" in program:
            return " (its #! line names a missing program, or has a Windows line end)"
        return " (for the file in this folder, put python or ./ before it)"
    return " (a whole command line needs --shell)" if b" " in program else ""


def _shown(name: bytes) -> str:
    return name[:200].decode(errors="backslashreplace")
