"""Starts, restarts and stops a home's supervisor from another process."""

import os
import sys
import time
from collections.abc import Callable, Collection

from gpubus.cluster.local.early_start import EarlySupervisor
from gpubus.cluster.local.lost_files import check_nothing_is_lost
from gpubus.cluster.local.nodes import nodes_of
from gpubus.cluster.local.provision import provision
from gpubus.cluster.local.settings_file import Draft
from gpubus.cluster.local.stop_processes import PATIENCE_S, stop_services
from gpubus.home.files import write_durably
from gpubus.home.paths import Home
from gpubus.home.presence import (
    RESTART_SIGNAL,
    SUPERVISOR,
    all_running,
    last_error,
    running,
)
from gpubus.home.settings import parse_settings, read_settings
from gpubus.home.texts import read_text
from gpubus.model.errors import GpubusError
from gpubus.model.units import counted
from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.registry import LiveKeeper, live_keepers

READY_WITHIN_S = 60.0
CONNECT_WITHIN_S = 6.0


class NotConnected(GpubusError):
    """The services run, and keep trying to reach the head."""


def keepers(home: Home) -> list[tuple[str, LiveKeeper]]:
    """Return the home's live keepers, each with the name of its host."""
    folders = sorted(home.hosts.glob("*"))
    return [(folder.name, keeper) for folder in folders for keeper in live_keepers(str(folder))]


def configure(home: Home, draft: Draft) -> bool:
    """Save the settings and make any missing keys. Return whether they call for any service."""
    check_nothing_is_lost(home)
    text = draft.text()
    settings = parse_settings(text, home.settings)
    nodes = nodes_of(settings, home.settings)
    hosts = {node.name for node in nodes if node.role == "host"}
    busy = [name for name, keeper in keepers(home) if keeper.job_id]
    if dropped := [name for name in busy if name not in hosts and not settings.runner]:
        raise GpubusError(
            f"these settings leave out the host {dropped[0]}, which is running "
            f"{counted(dropped.count(dropped[0]), 'job')}.\n"
            "Keep it until they have ended; `gpubus down --drain` waits for them."
        )
    provision(home, settings, nodes)
    if not home.settings.exists() or text != read_text(home.settings):
        write_durably(home.settings, text)
    return bool(nodes)


def bring_up(home: Home, early: EarlySupervisor | None = None) -> None:
    """Start the services, or restart them if their settings have changed."""
    if running(home, SUPERVISOR) and has_unapplied_settings(home):
        restart(home)
    else:
        start(home, early)


def has_unapplied_settings(home: Home) -> bool:
    """Return whether the settings differ from those that the supervisor started with."""
    try:
        return read_settings(home.applied_settings) != read_settings(home.settings)
    except GpubusError:
        return True


def start(home: Home, early: EarlySupervisor | None = None) -> None:
    """Start the supervisor unless it is running, and wait until every service is ready."""
    if running(home, SUPERVISOR):
        _await_ready(home, lambda: running(home, SUPERVISOR) is not None)
        return
    supervisor = (early or EarlySupervisor(home)).cue()
    try:
        _await_ready(home, lambda: supervisor.poll() is None)
    finally:
        supervisor.returncode = 0  # It is meant to outlive us, so Popen must not warn.


def restart(home: Home) -> None:
    """Restart the services, and wait until they are ready.

    A supervisor that runs in our Python restarts itself in place. Any other is stopped and
    replaced.
    """
    supervisor = running(home, SUPERVISOR)
    process = supervisor and processes.find(supervisor.pid)
    if not supervisor or not process or supervisor.python != sys.executable:
        stop(home)
        start(home)
        return
    old_pids = {service.pid for service in all_running(home)} - {supervisor.pid}
    os.kill(supervisor.pid, RESTART_SIGNAL)
    _await_ready(home, lambda: processes.is_alive(process.pid, process.born), old_pids)


def stop(home: Home) -> None:
    """Stop the services. Running jobs go on under their keepers."""
    if supervisor := running(home, SUPERVISOR):
        stop_services([supervisor.pid], 3 * PATIENCE_S)
    stop_services([service.pid for service in all_running(home)])


def _await_ready(
    home: Home, supervisor_is_alive: Callable[[], bool], old_pids: Collection[int] = ()
) -> None:
    """Wait until every service is ready, and none of `old_pids` is left from before a restart."""
    deadline_s = time.monotonic() + READY_WITHIN_S
    connect_by_s: float | None = None  # Set once the supervisor has started every service.
    while True:
        services = all_running(home)
        supervisor = next((each for each in services if each.role == SUPERVISOR), None)
        waiting = [each for each in services if each.stage != "ready" or each.pid in old_pids]
        if supervisor and not waiting:
            return
        old_ones_remain = any(each.pid in old_pids for each in services)
        all_started = supervisor and supervisor.stage == "ready" and not old_ones_remain
        if all_started and connect_by_s is None:
            connect_by_s = time.monotonic() + CONNECT_WITHIN_S
        stuck = [each for each in services if each.stage == "connecting"]
        if stuck and connect_by_s is not None and time.monotonic() > connect_by_s:
            news = f"{supervisor.notice}\n" if supervisor and supervisor.notice else ""
            raise NotConnected(
                f"{news}{stuck[0].name} has started, but is not serving: {stuck[0].notice}\n"
                "It keeps trying. `gpubus status` shows how it goes, and `gpubus down` stops it."
            )
        if not supervisor_is_alive():
            raise GpubusError(last_error(home, SUPERVISOR) or "the supervisor was stopped.")
        if time.monotonic() > deadline_s:
            names = ", ".join(each.name for each in waiting)
            notices = "".join(f"{each.name}: {each.notice}\n" for each in waiting if each.notice)
            raise GpubusError(
                f"not ready after {READY_WITHIN_S:.0f} s: {names}.\n"
                f"{notices}The logs are in {home.logs}."
            )
        time.sleep(0.01)
