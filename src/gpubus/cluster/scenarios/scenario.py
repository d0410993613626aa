"""A scenario: a network of nodes, and the synthetic work that its clients make.

Each class is one table of the scenario file, and its fields are that table's keys.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from pathlib import Path
from typing import Annotated

from gpubus.bus.calls import RESEND_S
from gpubus.bus.link import Link, LinkModel
from gpubus.cluster.local.nodes import Node, nodes_of
from gpubus.home.settings import (
    DEFAULT_VLAN,
    HostSettings,
    Interval,
    Name,
    NodeSettings,
    SchedulerSettings,
    Seconds,
    VlanId,
)
from gpubus.home.tables import (
    boolean,
    fraction,
    interval,
    node_name,
    one_of,
    whole,
)
from gpubus.messages.hosts import UNNAMED_EMULATED_MODEL
from gpubus.messages.limits import MAX_GPUS, MAX_NAME_CHARS
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from gpubus.model.emulated_gpus import EmulatedGpu
from gpubus.model.errors import InputError
from gpubus.model.events import Event, Mode, run_started
from gpubus.model.gpu_sizes import is_allowed
from gpubus.model.synthetic_speeds import SPEED
from gpubus.model.timing import WORK_SHARE
from gpubus.model.units import parse_duration, parse_rate, parse_size
from gpubus.services.client.core import ClientCore
from gpubus.services.client.synthetic.generator import (
    RENEW_EVERY_S,
    SYNTHETIC_NAME,
    Arrival,
    GeneratorCore,
    JobKind,
    Workload,
    poisson_arrivals,
)

Gpus = Annotated[int, whole(0, MAX_GPUS)]
_LARGE_FRAME_BITS = 8 * 2000


@dataclass(frozen=True)
class Vlan:
    """The emulated link that a VLAN's frames cross."""

    id: VlanId
    rate: Annotated[float, parse_rate] = 100e6
    delay: Seconds = 0.0
    jitter: Seconds = 0.0
    loss: Annotated[float, fraction] = 0.0
    flood: Annotated[bool, boolean] = False


@dataclass(frozen=True)
class Scheduler(SchedulerSettings):
    """The scheduler's settings.

    The defaults are repeated, so that results do not move with a cluster's.
    """

    queue: Annotated[str, one_of(QUEUE_ORDERS)] = "fifo"
    placement: Annotated[str, one_of(PLACEMENTS)] = "least-loaded"
    prefer_own_vlan: Annotated[bool, boolean] = False


@dataclass(frozen=True)
class Host(HostSettings):
    slots: Annotated[int, whole(1, MAX_GPUS)] = 0  # Emulated. Left out, it offers real GPUs.
    start: Seconds = 0.0

    @property
    def emulated(self) -> int:
        """Return how many emulated GPUs the host has."""
        return len(self.emulated_gpus())

    def emulated_gpus(self) -> tuple[EmulatedGpu, ...]:
        return (EmulatedGpu(),) * self.slots or self.emulate_gpus


def _speeds(value: object) -> tuple[tuple[str, float], ...]:
    if not isinstance(value, dict) or not value:
        raise InputError(
            f"{value!r} is not a table of models and speeds.\n"
            'Write it as { V100 = 1, "RTX 3090" = 1.5 }.'
        )
    return tuple((" ".join(model.split()), float(SPEED.parse(s))) for model, s in value.items())


def _gpu_size(value: object) -> int:
    if (size_bytes := parse_size(value)) < 2**20:
        raise InputError(f'{value!r} is less than 1M.\nGive the size with its unit, as in "10G".')
    return size_bytes


def _short_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise InputError(f"{value!r} is not a name.\nWrite one in quotes.")
    if len(value) > MAX_NAME_CHARS:
        raise InputError(f"the name has over {MAX_NAME_CHARS} characters.")
    return value.strip()


@dataclass(frozen=True, kw_only=True)
class GpuKeys:
    """The keys that `[[client]]` and `[[job]]` both have: what a job needs, and its speeds."""

    gpus: Gpus = 1
    gpu_memory: Annotated[int, _gpu_size] = 0  # A share. This and the next two are as for `submit`.
    min_gpu_memory: Annotated[int, _gpu_size] = 0
    gpu_model: Annotated[str, _short_text] = ""
    speeds: Annotated[tuple[tuple[str, float], ...], _speeds] = ()  # By model.

    def kind(self, name: str = SYNTHETIC_NAME) -> JobKind:
        return JobKind(
            name=name,
            gpu_memory_bytes=self.gpu_memory,
            min_gpu_memory_bytes=self.min_gpu_memory,
            gpu_model=self.gpu_model,
            speeds={model.lower(): speed for model, speed in self.speeds},
        )

    def allows(self, gpu: EmulatedGpu) -> bool:
        """Return whether the job could run on that GPU, if the GPU were idle."""
        model = gpu.model or UNNAMED_EMULATED_MODEL
        has_room = self.gpu_memory <= (gpu.memory_bytes or 0)
        return has_room and is_allowed(model, gpu.memory_bytes, self.gpu_model, self.min_gpu_memory)


@dataclass(frozen=True)
class Client(GpuKeys):
    """A client that submits jobs at random times, with random durations."""

    name: Name
    vlan: VlanId = DEFAULT_VLAN
    interarrival_mean: Interval = 5.0
    duration_mean: Interval = 3.0
    max_jobs: Annotated[int, whole(0)] = 10
    start: Annotated[float | None, parse_duration] = None

    def workload(self) -> Workload:
        return Workload(
            interarrival_mean_s=self.interarrival_mean,
            duration_mean_s=self.duration_mean,
            gpus=self.gpus,
            max_jobs=self.max_jobs,
            start_s=self.start,
            kind=self.kind(),
        )


@dataclass(frozen=True)
class ScriptedJob(GpuKeys):
    """One job that is submitted at a given time."""

    client: Name
    duration: Seconds
    at: Seconds = 0.0
    name: Annotated[str, _short_text] = SYNTHETIC_NAME

    def arrival(self) -> Arrival:
        kind = self.kind(self.name)
        return Arrival(at_s=self.at, budget_s=self.duration, gpus=self.gpus, kind=kind)


@dataclass(frozen=True)
class NodeEvent:
    """Stops or starts the named node at a given time."""

    at: Seconds
    stop: Annotated[str | None, node_name] = None
    start: Annotated[str | None, node_name] = None


@dataclass(frozen=True)
class Work:
    """What a synthetic job costs. Emulation uses only `share`, and pays the rest for real."""

    share: Annotated[float, fraction] = WORK_SHARE
    startup: Seconds = 0.0  # Start-up time, which is part of the job's duration.
    overhead: Seconds = 0.0  # How long a job holds its slot beyond its duration.
    devices: Annotated[int, whole(0)] = 0  # The processors that all slots share. 0: one for each.


@dataclass(frozen=True)
class Scenario(NodeSettings):
    duration: Annotated[float | None, interval] = None
    seed: Annotated[int, whole(0, 2**63)] = 1
    scheduler: Scheduler = Scheduler()
    work: Work = Work()
    vlan: tuple[Vlan, ...] = ()
    host: tuple[Host, ...] = ()
    client: tuple[Client, ...] = ()
    job: tuple[ScriptedJob, ...] = ()
    event: tuple[NodeEvent, ...] = ()

    def nodes(self, path: Path = Path("the scenario")) -> list[Node]:
        clients = [Node("client", client.name, (client.vlan,)) for client in self.client]
        scripted = sorted({job.client for job in self.job} - {c.name for c in self.client})
        clients += [Node("client", name, (self.scheduler.vlan,)) for name in scripted]
        return nodes_of(self, path, clients)

    def spans(self, name: str) -> list[tuple[float, float]]:
        """Return each (start_s, stop_s) in which the node runs. The last may stop at infinity.

        A node whose first event starts it does not run before then.
        """
        events = sorted((e for e in self.event if name in (e.stop, e.start)), key=lambda e: e.at)
        times = [event.at for event in events]
        if not events or events[0].stop:
            times.insert(0, next((host.start for host in self.host if host.name == name), 0.0))
        return list(zip(times[::2], [*times[1::2], inf], strict=False))

    def link(self, vlan_id: int) -> Link:
        vlan = next((vlan for vlan in self.vlan if vlan.id == vlan_id), Vlan(vlan_id))
        model = LinkModel(
            rate_bps=vlan.rate,
            delay_s=vlan.delay,
            jitter_s=vlan.jitter,
            loss=vlan.loss,
            flood=vlan.flood,
        )
        return Link(model, f"{self.seed}/vlan{vlan_id}")

    def arrivals(self, name: str) -> Iterator[Arrival]:
        """Return one client's jobs, in order.

        It makes none while stopped, or after the duration.
        """
        scripted = [job.arrival() for job in self.job if job.client == name]
        drawn = [
            poisson_arrivals(client.workload(), self.seed, name)
            for client in self.client
            if client.name == name
        ]
        merged = heapq.merge(sorted(scripted, key=lambda job: job.at_s), *drawn)
        spans = self.spans(name)
        return (
            job
            for job in takewhile(lambda job: job.at_s < (self.duration or inf), merged)
            if any(start_s <= job.at_s < stop_s for start_s, stop_s in spans)
        )

    def generator(self, name: str, nonce: str, start_s: float) -> GeneratorCore:
        """Return the core of the named client, told how much delay the links can add to a job."""
        # Request, grant, report and notice can each cross every VLAN, and be lost on the way.
        link_s = sum(4 * (v.delay + v.jitter + _LARGE_FRAME_BITS / v.rate) for v in self.vlan)
        if any(vlan.loss for vlan in self.vlan):
            link_s += RENEW_EVERY_S + 4 * RESEND_S
        return GeneratorCore(ClientCore(nonce, inf), self.arrivals(name), start_s, link_s)

    def opening(self, mode: Mode, name: str, **facts: object) -> Event:
        """Return the first event of a run of this scenario."""
        slots = {host.name: host.emulated for host in self.host if host.enabled}
        clients = [node.name for node in self.nodes() if node.role == "client"]
        return run_started(
            mode,
            name,
            seed=self.seed,
            queue=self.scheduler.queue,
            placement=self.scheduler.placement,
            slots=slots,
            clients=clients,
            **facts,
        )
