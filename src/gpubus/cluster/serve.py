"""Runs one of a home's nodes in this process. It imports that node's role alone."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gpubus.bus.link import Link
from gpubus.cluster.configure import Flags, settings_text
from gpubus.cluster.plan import Node, nodes_of, provision
from gpubus.home.files import locked, read_record, write_durably
from gpubus.home.keys import read_key
from gpubus.home.network import Network
from gpubus.home.paths import Home
from gpubus.home.settings import HostSettings, Settings, read_settings
from gpubus.model.errors import InputError
from gpubus.runtime.process import Process, Serve, run_service


def serve_home(home: Home, role: str, name: str | None, *, console: bool) -> None:
    if role == "client":
        raise InputError("a client's jobs come from a scenario.\nName one with --scenario.")
    with locked(home.run / "provision.lock"):
        if not home.settings.exists():
            write_durably(home.settings, settings_text(home, Flags()))
    settings = read_settings(home.settings)
    nodes = nodes_of(settings, home.settings)
    node = pick(nodes, role, name, home.settings)
    provision(home, nodes)
    run_service(service_of(node, settings), home, node.name, role, node.vlans[0], console=console)


def pick(nodes: Sequence[Node], role: str, name: str | None, path: Path) -> Node:
    of_role = [node for node in nodes if node.role == role]
    matches = [node for node in of_role if name in (None, node.name)]
    if len(matches) == 1:
        return matches[0]
    if not of_role:
        raise InputError(f"{path} has no {role}.")
    fact = f"has no {role} named {name}" if name else f"has more than one {role}"
    raise InputError(f"{path} {fact}.\nGive --name one of: {', '.join(n.name for n in of_role)}.")


def service_of(node: Node, settings: Settings, link: Link | None = None) -> Serve:
    if node.role == "bus":
        return partial(_serve_bus, vlan=node.vlans[0], link=link)
    if node.role == "scheduler":
        from gpubus.services.scheduler import service as scheduler

        return partial(scheduler.serve, settings=settings.scheduler)
    if node.role == "router":
        from gpubus.services.router import service as router

        return router.serve
    return partial(_serve_host, settings=next(h for h in settings.host if h.name == node.name))


async def _serve_bus(process: Process, vlan: int, link: Link | None) -> None:
    from gpubus.bus.server import VlanBus
    from gpubus.bus.switch import Switch

    network = read_record(process.home.network, Network)
    switch, address = Switch(vlan, network.members, process.origin_s, link), network.bus(vlan)
    bus = VlanBus(switch, address, read_key(process.home.node_key(process.name)), process.note)
    process.log.info("listening", ports=address.endpoint, subscribers=address.publish_endpoint)
    process.presence.reach("ready")
    await process.stopping.wait()
    bus.close()


async def _serve_host(process: Process, settings: HostSettings) -> None:
    from gpubus.services.host.service import HostDaemon

    daemon = HostDaemon(process.home, settings)
    try:
        await daemon.serve(process)
    finally:
        await daemon.close()
