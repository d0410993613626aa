"""Runs one of a home's nodes in this process, and imports only the code of that node's role."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpubus.bus.link import Link
from gpubus.cluster.local.lost_files import Part, check_nothing_is_lost, finish_interrupted_install
from gpubus.cluster.local.nodes import Node, nodes_of
from gpubus.cluster.local.provision import listen_address, provision
from gpubus.home.epoch_file import may_be_fenced
from gpubus.home.files import locked, write_durably
from gpubus.home.paths import Home
from gpubus.home.settings import NodeSettings, Settings, parse_settings
from gpubus.home.texts import read_text
from gpubus.model.errors import InputError
from gpubus.runtime.process import Process, Serve, run_service

if TYPE_CHECKING:
    from gpubus.services.host.service import HostDaemon

# The database that a service needs. The others go on without it.
_DATABASES: dict[str, tuple[Part, ...]] = {"scheduler": ("journal",), "store": ("store",)}


def serve_home(home: Home, role: str, name: str | None, *, console: bool, applied: bool) -> None:
    """Run the home's node that has this role and name, until it is told to stop.

    With `applied`, the settings are those that the supervisor has just read. Its copy is always
    UTF-8, so the service need not load the library that decodes users' files.
    """
    if role == "client":
        raise InputError("a client's jobs come from a scenario.\nName one with --scenario.")
    if applied:
        text = home.applied_settings.read_text("utf-8")
    else:
        finish_interrupted_install(home)
        if may_be_fenced(home):
            from gpubus.cluster.local.step_down import step_down_if_fenced

            step_down_if_fenced(home)
        check_nothing_is_lost(home, ("network", "key", *_DATABASES.get(role, ())))
        _ensure_settings_file(home)
        text = read_text(home.settings)
    settings = parse_settings(text, home.settings)
    nodes = nodes_of(settings, home.settings)
    node = pick(nodes, role, name, home.settings)
    provision(home, settings, nodes)
    vlan = next(iter(node.vlans), None)
    service = service_of(node, settings, settings_text=text)
    run = partial(run_service, service, home, node.name, role, vlan, console=console)
    if role == "scheduler":
        from gpubus.cluster.local.journal_repair import run_on_a_sound_journal

        run_on_a_sound_journal(home, run)
    else:
        run()


def _ensure_settings_file(home: Home) -> None:
    home.refuse_in_a_job()
    with locked(home.run / "provision.lock"):
        if not home.settings.exists():
            from gpubus.cluster.local.settings_file import Draft

            write_durably(home.settings, Draft(home).text())


def pick(nodes: Sequence[Node], role: str, name: str | None, path: Path) -> Node:
    """Return the one node that has this role, and this name if a name is given."""
    of_role = [node for node in nodes if node.role == role]
    matches = [node for node in of_role if name in (None, node.name)]
    if len(matches) == 1:
        return matches[0]
    if not of_role:
        raise InputError(f"{path} has no {role}.")
    fact = f"has no {role} named {name}" if name else f"has more than one {role}"
    raise InputError(f"{path} {fact}.\nGive --name one of: {', '.join(n.name for n in of_role)}.")


def service_of(
    node: Node, settings: NodeSettings, link: Link | None = None, settings_text: str = ""
) -> Serve:
    """Return the coroutine function that runs `node`. A scenario gives its buses a `link`.

    `settings_text` is the settings file as it was read, for the scheduler's audit trail.
    """
    if node.role == "bus":
        from gpubus.cluster.local import bus_service

        vlan = node.vlans[0]
        listen = listen_address(settings, vlan)
        return partial(bus_service.serve, vlan=vlan, listen=listen, link=link)
    if node.role == "scheduler":
        from gpubus.services.scheduler import service as scheduler

        return partial(scheduler.serve, settings=settings.scheduler, settings_text=settings_text)
    if node.role == "store" and isinstance(settings, Settings):
        from gpubus.services.store import service as store

        return partial(store.serve, settings=settings.store)
    if node.role == "router":
        from gpubus.services.router import service as router

        return partial(
            router.serve, settings=next(r for r in settings.router if r.name == node.name)
        )
    if node.role == "runner":
        from gpubus.services.host.accounts import runner

        return runner.serve
    from gpubus.services.host.service import HostDaemon

    host_settings = next(host for host in settings.host if host.name == node.name)
    return partial(_serve_host, make_daemon=partial(HostDaemon, settings=host_settings))


async def _serve_host(process: Process, make_daemon: Callable[[Home], "HostDaemon"]) -> None:
    daemon = make_daemon(process.home)
    try:
        await daemon.serve(process)
    finally:
        await daemon.close()
