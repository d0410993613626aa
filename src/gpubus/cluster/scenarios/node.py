"""Runs one of a scenario's nodes in this process, stopping and starting it as the scenario says.

Only the service stops. The process lives on, since honcho, which runs the Procfile, ends every
process when one exits.
"""

import asyncio
import os
from dataclasses import replace
from functools import partial
from math import inf

from gpubus.cluster.local.nodes import Node
from gpubus.cluster.local.serve import pick, service_of
from gpubus.cluster.scenarios.scenario import Host, Scenario
from gpubus.cluster.scenarios.shared_home import (
    Emulation,
    nodes_not_loaded,
    origin_s,
    scenario_home,
)
from gpubus.home.machine import now_s
from gpubus.home.paths import Home
from gpubus.runtime.process import Process, Serve, run_service

LOG_EVERY_S = 20.0


def run_node(
    base: Home, emulation: Emulation, role: str, name: str | None, *, console: bool
) -> None:
    node = pick(emulation.scenario.nodes(), role, name, emulation.path)
    serve = partial(_RUN_BY_ROLE.get(role, _run_service), scenario=emulation.scenario, node=node)
    with scenario_home(base, emulation) as home:
        run_service(serve, home, node.name, role, node.vlans[0], console=console, rotate=False)


async def _run_service(process: Process, scenario: Scenario, node: Node) -> None:
    serve = service_of(node, scenario, scenario.link(node.vlans[0]))
    if started := await _await_all_nodes(process, scenario):
        await _follow_spans(started, serve, scenario, connect_early=True)


async def _run_client(process: Process, scenario: Scenario, node: Node) -> None:
    from gpubus.services.client.synthetic import service as client

    if started := await _await_all_nodes(process, scenario):
        core = scenario.generator(node.name, os.urandom(8).hex(), started.origin_s)
        await _follow_spans(started, partial(client.serve, core=core), scenario, connect_early=True)
        for note in core.report():
            process.note(note)


async def _run_host(process: Process, scenario: Scenario, node: Node) -> None:
    from gpubus.services.host.service import HostDaemon

    settings: Host = next(host for host in scenario.host if host.name == node.name)
    settings = replace(settings, emulate_gpus=settings.emulated_gpus())
    daemon = HostDaemon(process.home, settings, scenario.work.share)
    try:
        await process.unless_stopped(daemon.preload_synthetic_jobs())
        if started := await _await_all_nodes(process, scenario):
            await _follow_spans(started, daemon.serve, scenario, connect_early=False)
            await daemon.cancel_jobs(process)
    finally:
        await daemon.close()


_RUN_BY_ROLE = {"client": _run_client, "host": _run_host}


async def _await_all_nodes(process: Process, scenario: Scenario) -> Process | None:
    """Wait until every node has loaded its code, which for a host includes torch.

    Return the process with the run's time 0 as its origin, or None if it was told to stop.
    """
    process.presence.reach("connecting")
    log_at_s = now_s() + LOG_EVERY_S
    while not process.stopping.is_set() and (names := nodes_not_loaded(process.home, scenario)):
        if now_s() > log_at_s:
            log_at_s += LOG_EVERY_S
            process.log.info("waiting_for", nodes=names)
        await process.stops_within(0.05)
    start_s = origin_s(process.home)
    if start_s is None or process.stopping.is_set():
        return None
    return replace(process, origin_s=start_s)


async def _follow_spans(
    process: Process, serve: Serve, scenario: Scenario, *, connect_early: bool
) -> None:
    """Run `serve` during each span of time in which the scenario has this node running.

    With `connect_early`, a node that runs from time 0 starts at once, to be connected by then.
    """
    for start_s, stop_s in scenario.spans(process.name):
        starts_at_once = connect_early and start_s == 0
        if not starts_at_once and await process.stops_within(process.origin_s + start_s - now_s()):
            break
        span = replace(process, stopping=asyncio.Event())
        await asyncio.gather(serve(span), _end_span(process, span, process.origin_s + stop_s))
    await process.stopping.wait()


async def _end_span(process: Process, span: Process, at_s: float) -> None:
    """Stop the span's service at `at_s`, or sooner if the whole process is told to stop."""
    if at_s == inf:
        await process.stopping.wait()
    elif not await process.stops_within(at_s - now_s()):
        process.log.info("stopped")
    if process.stopping.is_set():
        process.log.debug("told_to_stop")
    span.stopping.set()
