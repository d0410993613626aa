"""`up`, `down` and `restart`: the commands that start and stop a home's services."""

import argparse
from collections import Counter
from contextlib import closing, suppress

from gpubus.api.session import Session
from gpubus.cli.arguments import checked
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.cluster import control
from gpubus.cluster.configure import Flags
from gpubus.cluster.logout import logout_warning
from gpubus.home.files import locked
from gpubus.home.network import credentials
from gpubus.home.paths import Home, make_private
from gpubus.home.presence import SUPERVISOR, all_running, running
from gpubus.messages.frames import Ack, HostList, ListHosts, PauseHosts
from gpubus.messages.jobs import Selection
from gpubus.messages.members import SCHEDULER
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.model.units import counted, format_size, parse_gpu_shape
from gpubus.services.client import operations

PAUSE_S = 15.0  # Renewed while `down` waits, so that it lapses if `down` is killed.


def define_up(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Start this home's services, and return when they are ready.\n"
        "The options, but for --foreground, are saved in the home's gpubus.toml."
    )
    add = parser.add_argument
    add(
        "--emulate-gpus",
        type=checked(_gpu_shape),
        metavar="N[xMEM]",
        help="offer N GPUs that compute on the CPU; 0 goes back to the real ones",
    )
    add("--host", action=argparse.BooleanOptionalAction, help="run jobs on this machine, or not")
    add("--queue", choices=QUEUE_ORDERS, help="which job goes first")
    add("--placement", choices=PLACEMENTS, help="which host gets it")
    add("--foreground", action="store_true", help="stay, and log to the terminal, until Ctrl-C")
    return _up


def define_down(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Stop this home's services. Queued jobs are kept for the next `gpubus up`.\n"
        "It refuses while jobs run here, unless told what to do with them."
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--drain", action="store_true", help="wait for the running jobs first")
    choice.add_argument("--cancel", action="store_true", help="cancel the running jobs first")
    return _down


def define_restart(parser: argparse.ArgumentParser) -> Action:
    return _restart


def _gpu_shape(text: str) -> str:
    parse_gpu_shape(text)
    return text


def _up(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    make_private(home.state)
    flags = Flags(arguments.emulate_gpus, arguments.host, arguments.queue, arguments.placement)
    with locked(home.run / "control.lock"):
        was_running = running(home, SUPERVISOR)
        if arguments.foreground and was_running:
            raise GpubusError("the cluster is already running.\nStop it first: gpubus down")
        control.configure(home, flags)
        if arguments.foreground:
            from gpubus.cluster.supervisor import Supervisor

            supervisor = Supervisor(home, console=True)
        elif was_running and control.has_unapplied_settings(home):
            control.restart(home)
        else:
            control.start(home)
    if arguments.foreground:
        supervisor.run()
    else:
        _describe(home)
    return 0


def _restart(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    if not home.settings.exists():
        raise GpubusError(f"there is no cluster in {home.state}.\nStart one with: gpubus up")
    with locked(home.run / "control.lock"):
        control.configure(home, Flags())  # A mistake in the settings then stops nothing.
        control.restart(home)
    _describe(home)
    return 0


def _describe(home: Home) -> None:
    services = all_running(home)
    with closing(Session(credentials(home))) as session:
        hosts, queued = session.run(operations.call(session.core, SCHEDULER, ListHosts(), HostList))
    lines = [service.notice for service in services if service.notice]
    for host in (host for host in hosts if host.state != "silent"):
        kinds = Counter((view.gpu.model or "unnamed", view.gpu.memory_bytes) for view in host.gpus)
        parts = [
            f"{number} x {model}" + (f" ({format_size(size)})" if size else "")
            for (model, size), number in kinds.items()
        ]
        lines.append(
            f"{host.name} is up, with {counted(len(host.gpus), 'GPU')}: {', '.join(parts)}."
        )
    if not any(service.role == "host" for service in services):
        lines.append("the cluster is up, with no host: `gpubus up --host` adds this machine.")
    if queued:
        lines.append(f"the queue holds {counted(queued, 'job')}: see `gpubus jobs`.")
    say("\n".join(filter(None, [*lines, logout_warning()])))


def _down(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    if not all_running(home) and not _busy(home):
        say("the cluster is not running.")
        return 0
    if _busy(home) and not running(home, SUPERVISOR) and (arguments.drain or arguments.cancel):
        with locked(home.run / "control.lock"):
            control.start(home)  # Jobs outlived the services, which must record how they end.
    queued = 0
    try:
        if running(home, SCHEDULER) or _busy(home):
            with closing(Session(credentials(home), patience_s=5)) as session:
                queued = _settle_jobs(home, session, arguments)
    except Unreachable:
        if _busy(home):
            raise
    with locked(home.run / "control.lock"):
        control.stop(home)
    kept = f" It keeps {counted(queued, 'queued job')} for the next `gpubus up`." if queued else ""
    say(f"the cluster is down.{kept}")
    return 0


def _busy(home: Home) -> list[int]:
    return sorted(keeper.job_id for _, keeper in control.keepers(home) if keeper.job_id)


def _settle_jobs(home: Home, session: Session, arguments: argparse.Namespace) -> int:
    """Returns once no job runs here and none can start, with the number still queued."""
    core = session.core
    names = tuple(member.name for member in session.network.members if member.role == "host")

    def pause(for_s: float) -> None:
        session.run(operations.call(core, SCHEDULER, PauseHosts(names, for_s), Ack))

    def running_here() -> list[int]:
        pause(PAUSE_S)
        hosts = session.run(operations.list_hosts(core))
        return sorted(job_id for host in hosts if host.name in names for job_id in host.jobs)

    if not (arguments.drain or arguments.cancel) and _busy(home):
        raise _refusal(_busy(home))
    try:
        if ids := running_here():
            if not (arguments.drain or arguments.cancel):
                raise _refusal(ids)
            say(f"{'cancelling' if arguments.cancel else 'waiting for'} {_listed(ids)}.")
        while ids:
            if arguments.cancel:
                session.run(operations.cancel(core, Selection(tuple((n, n) for n in ids[:500]))))
            with suppress(TimeoutError):
                session.run(operations.wait(core, [core.watch(n) for n in ids]), PAUSE_S / 5)
            ids = running_here()
    except (GpubusError, KeyboardInterrupt) as error:
        if not isinstance(error, Unreachable):
            pause(0)
        raise
    return session.run(operations.call(core, SCHEDULER, ListHosts(), HostList)).queued


def _refusal(ids: list[int]) -> GpubusError:
    return GpubusError(
        f"the cluster is running {_listed(ids)}.\n"
        "Wait with `gpubus down --drain`, or cancel with `gpubus down --cancel`."
    )


def _listed(ids: list[int]) -> str:
    shown = ", ".join(map(str, ids[:10])) + ", ..." * (len(ids) > 10)
    return f"{counted(len(ids), 'job')} ({shown})"
