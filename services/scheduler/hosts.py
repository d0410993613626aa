"""One host in the scheduler's eyes. Its own leases, not the host's word, say what is free."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from gpubus.messages.hosts import Gpu, GpuUse, GpuView, HeldLease, HostView, Inventory
from gpubus.messages.jobs import Lease
from gpubus.services.scheduler.shapes import Limits, Shape


class Sighting(NamedTuple):
    proof: str | None  # As in PathSeen.
    at_s: float


class Host:
    def __init__(self, name: str, inventory: Inventory, last_lease: int, now_s: float) -> None:
        self.name = name
        self.last_lease = last_lease
        self.heard_s = now_s
        self.live = False  # Until its first beacon to this run of the scheduler.
        self.silent_since_s: float | None = None
        self.draining = False  # By the admin's order, which is journalled.
        self.closing = False  # By its own word.
        self.forgotten = False
        self.away: tuple[str, ...] = ()
        self.paths: dict[bytes, Sighting] = {}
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

    def is_open(self) -> bool:
        return self.live and not self.draining and not self.closing

    def is_silent(self) -> bool:
        return self.silent_since_s is not None

    def is_named_by(self, limits: Limits) -> bool:
        return limits.host in (None, self.name) and limits.vlan in (None, self.inventory.vlan)

    def sees_folder(self, limits: Limits, *, if_unknown: bool) -> bool:
        if limits.machine in (None, self.inventory.machine):
            return True
        if limits.shared is None:
            return False
        seen = self.paths.get(limits.shared.path)
        return seen.proof == limits.shared.proof if seen else if_unknown

    def lacks(self, limits: Limits, *, if_unknown: bool) -> list[bytes]:
        seen = ((path, self.paths.get(path)) for path in limits.needs)
        return [path for path, s in seen if (s.proof is None if s else if_unknown)]

    def suits(self, shape: Shape, *, perhaps: bool = False) -> bool:
        """With `perhaps`, whatever it has yet to tell, or may put right, counts in its favour."""
        limits = shape.limits
        return limits is None or (
            self.is_named_by(limits)
            and self.sees_folder(limits, if_unknown=perhaps)
            and not (limits.needs and self.lacks(limits, if_unknown=not perhaps))
            and (perhaps or limits.user not in self.away)
        )

    # These three count the ranks of the shape that it could take.

    def could_ever_fit(self, shape: Shape) -> int:
        return self.suits(shape, perhaps=True) and self.ranks_on(shape, self.inventory.gpus, 0)

    def would_fit_if_idle(self, shape: Shape) -> int:
        return self.suits(shape) and self.ranks_on(shape, self.healthy, 0)

    def has_room(self, shape: Shape) -> int:
        return self.suits(shape) and self.ranks_on(shape, self.free, self.cpu_jobs)

    def ranks_on(self, shape: Shape, gpus: Iterable[Gpu], cpu_jobs: int) -> int:
        if shape.gpus == 0:
            room = max(self.inventory.cpu_jobs - cpu_jobs, 0)
        else:
            room = len(usable_by(shape, gpus)) // shape.gpus
        return room if shape.gang == "ranks" else min(room, 1)

    def new_lease(self, job_id: int, shape: Shape) -> Lease:
        self.last_lease += 1
        gpus = tuple(gpu.index for gpu in usable_by(shape, self.free)[: shape.gpus])
        lease = Lease(self.name, self.inventory.vlan, self.last_lease, gpus)
        self.hold(job_id, lease)
        return lease

    def hold(self, job_id: int, lease: Lease) -> None:
        self.leases[lease.number] = (job_id, lease)
        self._recount()

    def release(self, number: int) -> None:
        self.leases.pop(number, None)
        self.strays.pop(number, None)
        self._recount()

    def disown(self, job_id: int, user: str, lease: Lease) -> None:
        """Its job has no more use for the lease, and yet the host may hold it still."""
        del self.leases[lease.number]
        self.strays[lease.number] = HeldLease(lease.number, job_id, user, lease.gpus)

    def job_ids(self) -> list[int]:
        return list(dict.fromkeys(job_id for job_id, _ in self.leases.values()))

    def blockages(self) -> list[str]:
        return [
            f"on {self.name}, GPU {use.gpu} {use.blocked}"
            for use in self.use.values()
            if use.blocked
        ]

    def view(self) -> HostView:
        gpus = tuple(
            GpuView(
                gpu,
                self.use.get(gpu.index, GpuUse(gpu.index)),
                tuple(job_id for job_id, lease in self.leases.values() if gpu.index in lease.gpus),
            )
            for gpu in self.inventory.gpus
        )
        return HostView(
            self.name,
            self.inventory.vlan,
            "up" if self.is_open() else "draining" if self.live else "silent",
            len(self.free) if self.is_open() else 0,
            gpus,
            tuple(self.job_ids()),
            self.inventory.machine,
            self.inventory.uid,
        )

    def _recount(self) -> None:
        held = [lease.gpus for _, lease in self.leases.values()]
        if self.strays:
            held += [stray.gpus for stray in self.strays.values()]
        taken = set(chain(*held))
        self.free = [gpu for gpu in self.healthy if gpu.index not in taken]
        self.free_count = len(self.free)
        self.free_whole = len(whole(self.free)) if self._has_mig else self.free_count
        self.cpu_jobs = held.count(())


def with_room(hosts: Iterable[Host], shape: Shape) -> list[Host]:
    if shape.gpus == 0 or shape.limits or shape.gang:
        return [host for host in hosts if host.has_room(shape)]
    # The same test, spelled out: this is the scheduler's inner loop.
    if shape.gpus == 1:
        return [host for host in hosts if host.free_count]
    return [host for host in hosts if host.free_whole >= shape.gpus]


def usable_by(shape: Shape, gpus: Iterable[Gpu]) -> list[Gpu]:
    """CUDA shows a process one MIG slice at most, and NCCL takes none."""
    return list(gpus) if shape.gpus == 1 and not shape.gang else whole(gpus)


def whole(gpus: Iterable[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if not gpu.mig]
