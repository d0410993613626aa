"""A scenario file: a network of nodes, and the synthetic work that its clients make."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from gpubus.cluster.plan import Node, nodes_of
from gpubus.home.files import read_text
from gpubus.home.settings import (
    DEFAULT_VLAN,
    HostSettings,
    Interval,
    Name,
    Seconds,
    Settings,
    VlanId,
    parse_document,
)
from gpubus.home.tables import interval, read_table, whole
from gpubus.messages.limits import MAX_GPUS
from gpubus.model.errors import InputError
from gpubus.model.units import counted, parse_duration
from gpubus.services.client.generator import Arrival, Workload, poisson_arrivals

Gpus = Annotated[int, whole(0, MAX_GPUS)]


@dataclass(frozen=True)
class Vlan:
    id: VlanId


@dataclass(frozen=True)
class Host(HostSettings):
    slots: Annotated[int, whole(1, MAX_GPUS)] = 0  # Emulated. Left out, it offers real GPUs.
    start: Seconds = 0.0


@dataclass(frozen=True)
class Client:
    name: Name
    vlan: VlanId = DEFAULT_VLAN
    interarrival_mean: Interval = 5.0
    duration_mean: Interval = 3.0
    gpus: Gpus = 1
    max_jobs: Annotated[int, whole(0)] = 10
    start: Annotated[float | None, parse_duration] = None


@dataclass(frozen=True)
class ScriptedJob:
    client: Name
    duration: Seconds
    at: Seconds = 0.0
    gpus: Gpus = 1


@dataclass(frozen=True)
class Scenario(Settings):
    duration: Annotated[float | None, interval] = None
    seed: Annotated[int, whole(0, 2**63)] = 1
    vlan: tuple[Vlan, ...] = ()
    host: tuple[Host, ...] = ()
    client: tuple[Client, ...] = ()
    job: tuple[ScriptedJob, ...] = ()

    def nodes(self, path: Path) -> list[Node]:
        vlans = {job.client: self.scheduler.vlan for job in self.job}
        clients = [Node("client", client.name, (client.vlan,)) for client in self.client]
        only_scripted = sorted(vlans.keys() - {client.name for client in self.client})
        clients += [Node("client", name, (vlans[name],)) for name in only_scripted]
        return nodes_of(self, path, clients)

    def arrivals(self, name: str) -> Iterator[Arrival]:
        """One client's jobs, in order, up to the scenario's duration."""
        scripted = [
            Arrival(job.at, job.duration, job.gpus) for job in self.job if job.client == name
        ]
        drawn = [
            poisson_arrivals(
                Workload(c.interarrival_mean, c.duration_mean, c.gpus, c.max_jobs, c.start),
                self.seed,
                name,
            )
            for c in self.client
            if c.name == name
        ]
        merged = heapq.merge(sorted(scripted), *drawn)
        return takewhile(lambda job: self.duration is None or job.at_s < self.duration, merged)


def read_scenario(path: Path) -> Scenario:
    scenario = read_table(Scenario, parse_document(read_text(path), path), str(path))
    if not scenario.host:
        raise InputError(f'{path} has no host.\nAdd a [[host]] with name = "host0" and slots = 2.')
    if not scenario.client and not scenario.job:
        raise InputError(f"{path} has no work.\nAdd a [[client]] or a [[job]].")
    for host in scenario.host:
        if host.slots and host.emulate_gpus[0]:
            raise InputError(f"{path}: {host.name} has both slots and emulate_gpus.\nKeep one.")
    declared = {vlan.id for vlan in scenario.vlan}
    for node in scenario.nodes(path):
        if declared and node.role != "bus" and (others := set(node.vlans) - declared):
            raise InputError(
                f"{path}: {node.name} is on VLAN {min(others)}, which no [[vlan]] declares."
            )
    if all(host.slots for host in scenario.host):
        most = max(host.slots for host in scenario.host)
        asked = max([each.gpus for each in scenario.client] + [each.gpus for each in scenario.job])
        if asked > most:
            raise InputError(
                f"{path}: a job asks for {counted(asked, 'GPU')}, and the largest host has {most}."
            )
    return scenario
