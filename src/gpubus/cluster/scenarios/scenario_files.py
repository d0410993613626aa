"""Reads a scenario file, and checks that it can be run."""

from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any

from gpubus.cluster.local.nodes import Node
from gpubus.cluster.scenarios.scenario import Scenario
from gpubus.home.settings import parse_document
from gpubus.home.tables import Place, read_table, suggestion
from gpubus.home.texts import read_text
from gpubus.messages.limits import MAX_GPUS
from gpubus.model.errors import InputError
from gpubus.model.units import counted

MAX_LOSS = 0.9


def read_document(path: Path) -> dict[str, Any]:
    return parse_document(read_text(path), path)


def read_scenario(path: Path, *, needs_work: bool = True) -> Scenario:
    return scenario_of(read_document(path), path, needs_work=needs_work)


def scenario_of(document: dict[str, Any], path: Path, *, needs_work: bool = True) -> Scenario:
    """Build a scenario from a parsed file, and raise InputError at its first mistake."""
    scenario = read_table(Scenario, document, Place(path))
    if not any(host.enabled for host in scenario.host):
        raise InputError(f'{path} has no host.\nAdd a [[host]] with name = "host0" and slots = 2.')
    if needs_work and not scenario.client and not scenario.job:
        raise InputError(f"{path} has no work.\nAdd a [[client]] or a [[job]].")
    nodes = scenario.nodes(path)
    if faults := [*_network_faults(scenario), *_event_faults(scenario, nodes)]:
        raise InputError(f"{path}: {faults[0]}")
    return scenario


def _network_faults(scenario: Scenario) -> Iterator[str]:
    declared = [vlan.id for vlan in scenario.vlan]
    for vlan in scenario.vlan:
        if declared.count(vlan.id) > 1:
            yield f"VLAN {vlan.id} is declared twice."
        if vlan.loss > MAX_LOSS:
            yield f"VLAN {vlan.id} loses over {MAX_LOSS:.0%} of its frames.\nStop its bus instead."
    hosts = [host for host in scenario.host if host.enabled]
    for host in hosts:
        if host.slots and host.emulate_gpus:
            yield f"{host.name} has both slots and emulate_gpus.\nKeep one."
    asked = [each.gpus for each in scenario.client] + [each.gpus for each in scenario.job]
    most = max(host.emulated or MAX_GPUS for host in hosts)
    if max(asked, default=0) > most:
        yield f"a job asks for {counted(max(asked), 'GPU')}, and the largest host has {most}."
    if 0 in asked and not any(host.cpu_jobs for host in hosts):
        yield "a job asks for no GPU, and every host has cpu_jobs = 0."


def _event_faults(scenario: Scenario, nodes: list[Node]) -> Iterator[str]:
    names = [node.name for node in nodes]
    # For each node, whether it last started or stopped, and when.
    last = {host.name: ("start", host.start) for host in scenario.host if host.start}
    for event in sorted(scenario.event, key=lambda event: event.at):
        verb, name = ("stop", event.stop) if event.stop else ("start", event.start)
        if name is None or (event.stop and event.start):
            yield f"the event at {event.at:g} s needs one of stop and start."
        elif name not in names:
            yield f"an event names {name!r}, which is no node.\n{suggestion(name, names)}"
        else:
            last_verb, last_s = last.get(name, (None, -inf))
            if last_verb == verb or last_s >= event.at:
                yield f"{name} cannot {verb} at {event.at:g} s: it {last_verb}s at {last_s:g} s."
            else:
                last[name] = (verb, event.at)


def check_ends(scenario: Scenario, path: Path) -> None:
    """Raise InputError if the scenario might run for ever."""
    if scenario.duration is None:
        for client in scenario.client:
            if not client.max_jobs:
                raise InputError(
                    f"{path} never ends: {client.name} has no max_jobs.\nGive a duration."
                )
        for node in scenario.nodes(path):
            _, last_stop_s = scenario.spans(node.name)[-1]
            if last_stop_s < inf:
                raise InputError(
                    f"{path} may never end: {node.name} is stopped for good.\nGive a duration."
                )
