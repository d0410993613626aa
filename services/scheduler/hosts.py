"""One host in the scheduler's eyes. Its own leases, not the host's word, say what is free."""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from math import inf
from typing import NamedTuple

from gpubus.messages.hosts import Gpu, GpuUse, GpuView, HeldLease, HostView, Inventory
from gpubus.messages.jobs import JobSpec, Lease


class Shape(NamedTuple):
    """The part of a job that decides where it fits. Jobs of one shape are interchangeable."""

    gpus: int
    machine: str | None
    nodes: int

    @classmethod
    def of(cls, spec: JobSpec) -> "Shape":
        return cls(spec.gpus, spec.machine, spec.nodes)


class Host:
    def __init__(self, name: str, inventory: Inventory, last_lease: int, now_s: float) -> None:
        self.name = name
        self.last_lease = last_lease
        self.heard_s = now_s
        self.live = False  # Until its first beacon to this run of the scheduler.
        self.silent_since_s: float | None = None
        self.paused_until_s = -inf
        self.leases: dict[int, tuple[int, Lease]] = {}  # By number: the job's id and its lease.
        self.strays: dict[int, HeldLease] = {}  # Held there, yet ended here: they must die first.
        self.starts_journalled: set[int] = set()  # Ids of jobs here whose start is on disk.
        self.use: dict[int, GpuUse] = {}
        self.update(inventory, (), ())

    def update(
        self, inventory: Inventory, use: Iterable[GpuUse], held: Iterable[HeldLease]
    ) -> None:
        self.inventory = inventory
        self.use = {sample.gpu: sample for sample in use}
        self.strays = {lease.number: lease for lease in held if lease.number not in self.leases}
        blocked = {sample.gpu for sample in self.use.values() if sample.blocked}
        self.healthy = [gpu for gpu in inventory.gpus if gpu.index not in blocked]
        self._has_mig = any(gpu.mig for gpu in inventory.gpus)
        self._recount()

    def is_open(self, now_s: float) -> bool:
        return self.live and now_s >= self.paused_until_s

    def sees(self, shape: Shape) -> bool:
        return shape.machine in (None, self.inventory.machine)

    def could_ever_fit(self, shape: Shape) -> bool:
        return self._fits(shape, self.inventory.gpus, 0)

    def would_fit_if_idle(self, shape: Shape) -> bool:
        return self._fits(shape, self.healthy, 0)

    def has_room(self, shape: Shape) -> bool:
        return self._fits(shape, self.free, self.cpu_jobs)

    def _fits(self, shape: Shape, gpus: Iterable[Gpu], cpu_jobs: int) -> bool:
        if not self.sees(shape):
            return False
        if shape.gpus == 0:
            return cpu_jobs < self.inventory.cpu_jobs
        return len(usable_together(gpus, shape.gpus)) >= shape.gpus

    def new_lease(self, shape: Shape) -> Lease:
        self.last_lease += 1
        gpus = tuple(gpu.index for gpu in usable_together(self.free, shape.gpus)[: shape.gpus])
        return Lease(self.name, self.inventory.vlan, self.last_lease, gpus)

    def hold(self, job_id: int, lease: Lease) -> None:
        self.leases[lease.number] = (job_id, lease)
        self._recount()

    def release(self, number: int) -> None:
        self.leases.pop(number, None)
        self.strays.pop(number, None)
        self._recount()

    def job_ids(self) -> list[int]:
        return [job_id for job_id, _ in self.leases.values()]

    def blockages(self) -> list[str]:
        return [
            f"on {self.name}, GPU {use.gpu} {use.blocked}"
            for use in self.use.values()
            if use.blocked
        ]

    def view(self, now_s: float) -> HostView:
        gpus = tuple(
            GpuView(
                gpu,
                self.use.get(gpu.index, GpuUse(gpu.index)),
                tuple(job_id for job_id, lease in self.leases.values() if gpu.index in lease.gpus),
            )
            for gpu in self.inventory.gpus
        )
        is_open = self.is_open(now_s)
        return HostView(
            self.name,
            self.inventory.vlan,
            "up" if is_open else "draining" if self.live else "silent",
            len(self.free) if is_open else 0,
            gpus,
            tuple(self.job_ids()),
        )

    def _recount(self) -> None:
        held = [lease.gpus for _, lease in self.leases.values()]
        if self.strays:
            held += [stray.gpus for stray in self.strays.values()]
        taken = set(chain(*held))
        self.free = [gpu for gpu in self.healthy if gpu.index not in taken]
        self.free_count = len(self.free)
        self.free_whole = len(usable_together(self.free, 2)) if self._has_mig else self.free_count
        self.cpu_jobs = held.count(())


def with_room(hosts: Iterable[Host], shape: Shape) -> list[Host]:
    if shape.gpus == 0 or shape.machine:
        return [host for host in hosts if host.has_room(shape)]
    # The same test, spelled out: this is the scheduler's inner loop.
    if shape.gpus == 1:
        return [host for host in hosts if host.free_count]
    return [host for host in hosts if host.free_whole >= shape.gpus]


def enough(hosts: Iterable[Host], test: Callable[[Host, Shape], bool], shape: Shape) -> bool:
    """Whether as many hosts as the shape needs pass the test."""
    passing = (host for host in hosts if test(host, shape))
    return next(islice(passing, shape.nodes - 1, None), None) is not None


def usable_together(gpus: Iterable[Gpu], count: int) -> list[Gpu]:
    """CUDA shows a process one MIG slice at most, so only a one-GPU job can have one."""
    return list(gpus) if count == 1 else [gpu for gpu in gpus if not gpu.mig]
