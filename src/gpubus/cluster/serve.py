"""Runs one node, of a home or of a scenario, in this process. It imports that role alone."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpubus.cluster.configure import Flags, settings_text
from gpubus.cluster.plan import Node, nodes_of, provision
from gpubus.cluster.scenario import Host, Scenario, read_scenario
from gpubus.cluster.stage import scenario_home
from gpubus.home.files import locked, read_record, write_durably
from gpubus.home.keys import read_key
from gpubus.home.network import Network
from gpubus.home.paths import Home
from gpubus.home.presence import all_running
from gpubus.home.settings import HostSettings, Settings, read_settings
from gpubus.model.errors import InputError
from gpubus.runtime.process import Process, Serve, run_service
from gpubus.services.client.generator import Arrival


def serve_home(home: Home, role: str, name: str | None, *, console: bool) -> None:
    if role == "client":
        raise InputError("a client's jobs come from a scenario.\nName one with --scenario.")
    with locked(home.run / "provision.lock"):
        if not home.settings.exists():
            write_durably(home.settings, settings_text(home, Flags()))
    settings = read_settings(home.settings)
    nodes = nodes_of(settings, home.settings)
    node = _pick(nodes, role, name, home.settings)
    provision(home, nodes)
    _run(home, node, settings, console=console)


def serve_scenario(base: Home, path: Path, role: str, name: str | None, *, console: bool) -> None:
    scenario = read_scenario(path)
    nodes = scenario.nodes(path)
    node = _pick(nodes, role, name, path)
    with scenario_home(base, path, nodes) as home:
        _run(home, node, scenario, console=console)


def _pick(nodes: Sequence[Node], role: str, name: str | None, path: Path) -> Node:
    of_role = [node for node in nodes if node.role == role]
    matches = [node for node in of_role if name in (None, node.name)]
    if len(matches) == 1:
        return matches[0]
    if not of_role:
        raise InputError(f"{path} has no {role}.")
    fact = f"has no {role} named {name}" if name else f"has more than one {role}"
    raise InputError(f"{path} {fact}.\nGive --name one of: {', '.join(n.name for n in of_role)}.")


def _run(home: Home, node: Node, settings: Settings, *, console: bool) -> None:
    serve = _service(node, settings)
    run_service(serve, home, node.name, node.role, node.vlans[0], console=console)


def _service(node: Node, settings: Settings) -> Serve:
    if node.role == "bus":
        return partial(_serve_bus, vlan=node.vlans[0])
    if node.role == "scheduler":
        from gpubus.services.scheduler import service as scheduler

        return partial(scheduler.serve, settings=settings.scheduler)
    if node.role == "router":
        from gpubus.services.router import service as router

        return router.serve
    if node.role == "host":
        return partial(_serve_host, settings=next(h for h in settings.host if h.name == node.name))
    assert isinstance(settings, Scenario)
    return partial(_serve_client, arrivals=settings.arrivals(node.name))


async def _serve_bus(process: Process, vlan: int) -> None:
    from gpubus.bus.server import VlanBus
    from gpubus.bus.switch import Switch

    network = read_record(process.home.network, Network)
    switch, address = Switch(vlan, network.members), network.bus(vlan)
    bus = VlanBus(switch, address, read_key(process.home.node_key(process.name)), process.note)
    process.log.info("listening", ports=address.endpoint, subscribers=address.publish_endpoint)
    process.presence.reach("ready")
    await process.stopping.wait()
    bus.close()
    process.log.info("statistics", **switch.report()._asdict())


async def _serve_host(process: Process, settings: HostSettings) -> None:
    from gpubus.services.host.service import HostDaemon

    if isinstance(settings, Host) and settings.slots:
        settings = replace(settings, emulate_gpus=(settings.slots, None))
    daemon = HostDaemon(process, settings)
    try:
        if isinstance(settings, Host):
            await process.unless_stopped(daemon.preload_synthetic_jobs())
            process.presence.reach("connecting")
            if settings.start:
                await process.unless_stopped(_curtain(process.home))
                await process.stops_within(settings.start)
        if not process.stopping.is_set():
            await daemon.serve(cancel_on_exit=isinstance(settings, Host))
    finally:
        await daemon.close()


async def _serve_client(process: Process, arrivals: Iterator[Arrival]) -> None:
    from gpubus.services.client import service as client

    await process.unless_stopped(_curtain(process.home))
    if not process.stopping.is_set():
        await client.serve(process, arrivals)


async def _curtain(home: Home) -> None:
    """A scenario's time starts once its hosts have loaded torch, which is no job's doing."""
    while True:
        stages = [service.stage for service in all_running(home) if service.role == "host"]
        if stages and "starting" not in stages:
            return
        await asyncio.sleep(0.02)
