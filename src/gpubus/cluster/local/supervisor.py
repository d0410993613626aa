"""The supervisor: starts a home's services, and starts each again when it dies."""

import os
import select
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from gpubus.cluster.local.backup_timer import BackupTimer
from gpubus.cluster.local.lost_files import check_nothing_is_lost, finish_interrupted_install
from gpubus.cluster.local.nodes import Node, nodes_of
from gpubus.cluster.local.stop_processes import stop_services
from gpubus.home import collector
from gpubus.home.epoch_file import may_be_fenced
from gpubus.home.logs import open_log
from gpubus.home.paths import Home, make_private
from gpubus.home.presence import (
    GPUBUS,
    RESTART_SIGNAL,
    SUPERVISOR,
    Presence,
    all_running,
    last_error,
)
from gpubus.home.settings import parse_settings
from gpubus.home.texts import read_text
from gpubus.model.errors import GpubusError

LONGEST_BACKOFF_S = 5.0


@dataclass
class _Child:
    """A node, and its process while it has one."""

    node: Node
    process: "subprocess.Popen[bytes] | None" = None
    start_at_s: float = 0.0  # When it was last started, or is next due to be.
    backoff_s: float = 0.0


def _signal_pipe() -> int:
    """Return a file descriptor from which each signal that we handle is read as one byte."""
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_end)
    handled = [signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, RESTART_SIGNAL]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        handled.append(signal.SIGHUP)
    for number in handled:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return read_end


class Supervisor:
    """Runs each of a home's nodes as a child process.

    A service that fails before all were ready stops the supervisor, with that service's error.
    After that, one that dies is started again. Signals arrive as bytes on a pipe, so one loop waits
    for all. On a head, that loop also starts the automatic backups.
    """

    def __init__(self, home: Home, *, console: bool) -> None:
        self._home = home
        self._console = console
        self._signals = _signal_pipe()
        self._presence = Presence(home, SUPERVISOR, SUPERVISOR)
        self._log = open_log(home, SUPERVISOR, console=console)
        self._run_folder = os.open(home.run, os.O_RDONLY)
        self._notice = None
        finish_interrupted_install(home)
        if may_be_fenced(home):
            from gpubus.cluster.local.step_down import step_down_if_fenced

            self._notice = step_down_if_fenced(home)
        check_nothing_is_lost(home)
        text = read_text(home.settings)
        settings = parse_settings(text, home.settings)
        nodes = nodes_of(settings, home.settings)
        # Away from the head, a service that cannot reach it yet has still started well.
        self._good_stages = ("ready", "connecting") if settings.joined else ("ready",)
        home.applied_settings.write_text(text, "utf-8")
        self._children = [_Child(node) for node in nodes]
        self._backups = BackupTimer(home, time.monotonic(), is_head=not settings.joined)
        self._ready = False

    def run(self) -> None:
        collector.settle()
        self._stop_services()  # Any that a killed supervisor left.
        try:
            received = self._supervise()
        finally:
            self._presence.reach("starting")  # So that nobody takes it for ready while it stops.
            self._backups.stop()
            self._stop_services()
        if received == RESTART_SIGNAL:
            # Exec keeps the environment, and a service manager sees no exit.
            console = [] if self._console else ["--quiet"]
            os.execv(sys.executable, [*GPUBUS, "serve", SUPERVISOR, *console])

    def _supervise(self) -> int:
        """Keep the services running until a signal asks for a stop or a restart, and return it."""
        while self._has_its_home():
            for child in self._children:
                self._keep_running(child)
            if not self._ready and self._all_ready():
                self._ready = True
                self._presence.reach("ready", self._notice)
                self._log.info("ready")
            settled = self._ready and all(child.process for child in self._children)
            wait_s = self._backups.tend(time.monotonic())
            readable, _, _ = select.select([self._signals], [], [], wait_s if settled else 0.01)
            if readable:
                for number in os.read(self._signals, 256):
                    if number != signal.SIGCHLD:
                        return number
        return signal.SIGTERM

    def _has_its_home(self) -> bool:
        """Return False once the home is deleted, emptied or moved.

        A service would start a new home there, and no command could find this process to stop it.
        """
        try:
            return os.path.samestat(os.fstat(self._run_folder), self._home.run.stat())
        except FileNotFoundError:
            return False

    def _keep_running(self, child: _Child) -> None:
        """Notice if the child has died, and start it once its backoff is over."""
        now_s = time.monotonic()
        if child.process and (code := child.process.poll()) is not None:
            why = last_error(self._home, child.node.name)
            if code > 0 and not self._ready:
                raise GpubusError(why or f"{child.node.name} could not start.")
            self._log.warning("service_died", service=child.node.name, code=code, detail=why)
            # One that was killed comes straight back; one that keeps failing, more slowly.
            failing = code > 0 and now_s - child.start_at_s < 2 * LONGEST_BACKOFF_S
            child.backoff_s = min(child.backoff_s * 2 + 0.1, LONGEST_BACKOFF_S) if failing else 0
            child.process = None
            child.start_at_s = now_s + child.backoff_s
        if child.process is None and now_s >= child.start_at_s:
            child.process = self._spawn(child.node)
            child.start_at_s = now_s

    def _spawn(self, node: Node) -> "subprocess.Popen[bytes]":
        quiet = [] if self._console else ["--quiet"]
        # A service that is started again later reads gpubus.toml as it is by then.
        applied = [] if self._ready else ["--applied"]
        with open(make_private(self._home.logs) / f"{node.name}.stderr", "wb") as stderr:
            return subprocess.Popen(
                [*GPUBUS, "serve", node.role, "--name", node.name, *quiet, *applied],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if self._console else stderr,
                env=self._home.environment(),
                cwd="/",
                process_group=0,  # Ctrl-C reaches only the supervisor, which stops them.
            )

    def _all_ready(self) -> bool:
        ready = {
            service.pid for service in all_running(self._home) if service.stage in self._good_stages
        }
        return all(child.process and child.process.pid in ready for child in self._children)

    def _stop_services(self) -> None:
        children = [child.process for child in self._children if child.process]
        children = [child for child in children if child.returncode is None]
        in_the_home = all_running(self._home) if self._has_its_home() else []
        left = [each.pid for each in in_the_home if each.role != SUPERVISOR]
        stop_services({*left, *(child.pid for child in children)})
        for child in children:
            child.wait()
