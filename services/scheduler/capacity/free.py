"""What is free on one host: whole GPUs, the memory of shared ones, cores and memory."""

from collections.abc import Iterable, Mapping
from math import ceil

from gpubus.messages import levels
from gpubus.messages.hosts import Gpu, GpuUse, HeldLease, Inventory
from gpubus.messages.jobs import Lease
from gpubus.model.gpu_sizes import is_allowed, nominal_bytes
from gpubus.services.scheduler.capacity.shape import PLAIN, Resources, Shape, Spot

Claim = Lease | HeldLease  # Whatever takes capacity: a job's lease, a stray, or a hold.
_WHOLE_GPU_BYTES = 2**62  # What a whole-GPU lease takes: so much that no share fits beside it.


def is_wanted(gpu: Gpu, resources: Resources) -> bool:
    """Whether the GPU is of the model and the size that a job asks for."""
    return is_allowed(
        gpu.model, gpu.memory_bytes, resources.gpu_model, resources.min_gpu_memory_bytes
    )


def _size_bytes(gpu: Gpu) -> int:
    return nominal_bytes(gpu.memory_bytes, gpu.model)


def to_millicpus(cpus: float) -> int:
    """Return the cores in thousandths, because whole numbers add up exactly."""
    return ceil(round(cpus * 1000, 3))


class Capacity:
    """What a host has left after some claims. GPUs are named by their indexes.

    A new one has no claims, and lacks only what `use` shows to be blocked or used by outsiders.
    """

    def __init__(self, host_name: str, inventory: Inventory, use: Mapping[int, GpuUse]) -> None:
        self.host_name = host_name
        self.inventory = inventory
        self.gpus = {gpu.index: gpu for gpu in sorted(inventory.gpus, key=_size_bytes)}
        self.gpu_bytes = {index: _size_bytes(gpu) for index, gpu in self.gpus.items()}
        self.models = frozenset(gpu.model_name() for gpu in inventory.gpus)
        self._has_mig = any(gpu.mig for gpu in inventory.gpus)
        self._exclusive = {gpu.index for gpu in inventory.gpus if gpu.exclusive}
        self._blocked = {index for index, sample in use.items() if sample.blocked}
        can_share = levels.RESERVATIONS.is_known_at(inventory.level)
        self.shareable_bytes = {
            index: use.get(index, GpuUse(gpu=index)).shareable_bytes(gpu) if can_share else 0
            for index, gpu in self.gpus.items()
        }
        # Claims change the rest.
        self.whole_gpus = self.gpus.keys() - self._blocked  # Those that can be given out whole.
        self.left_bytes = dict(self.shareable_bytes)  # By GPU: the memory that is left for shares.
        self.cpu_jobs = inventory.cpu_jobs
        self.millicpus = to_millicpus(inventory.cpus)
        self.memory_bytes = inventory.memory_bytes

    def copy(self) -> "Capacity":
        """Return a copy whose claims can change without changing this one's."""
        other = object.__new__(Capacity)
        vars(other).update(
            vars(self), whole_gpus=set(self.whole_gpus), left_bytes=dict(self.left_bytes)
        )
        return other

    def take(self, claim: Claim, times: int = 1) -> None:
        left_bytes = self.left_bytes
        asked_bytes = claim.gpu_memory_bytes or _WHOLE_GPU_BYTES
        for gpu in claim.gpus:
            if gpu not in left_bytes:  # The host has lost the GPU since the grant.
                continue
            # A share of a GPU in exclusive compute mode leaves no room for another.
            left_bytes[gpu] -= times * (_WHOLE_GPU_BYTES if gpu in self._exclusive else asked_bytes)
            if left_bytes[gpu] == self.shareable_bytes[gpu] and gpu not in self._blocked:
                self.whole_gpus.add(gpu)
            else:
                self.whole_gpus.discard(gpu)
        if not claim.gpus and not (isinstance(claim, Lease) and claim.is_rendezvous):
            self.cpu_jobs -= times
        if claim.cpus or claim.memory_bytes:
            self.millicpus -= times * to_millicpus(claim.cpus)
            self.memory_bytes -= times * claim.memory_bytes

    def give_back(self, claim: Claim) -> None:
        self.take(claim, times=-1)

    def set_aside(self, gpus: Iterable[int]) -> None:
        """Take those GPUs out of use, even once their claims are given back."""
        for gpu in self.gpus.keys() & gpus:
            self.whole_gpus.discard(gpu)
            self.left_bytes[gpu] -= _WHOLE_GPU_BYTES

    def fraction_of(self, gpu: int, size_bytes: int) -> float:
        """Return the part of the GPU that so much of its memory is."""
        return size_bytes / (self.gpus[gpu].memory_bytes or size_bytes)

    def has_some_gpu(self) -> bool:
        """Whether a GPU, or any part of one, is free."""
        return bool(self.whole_gpus) or max(self.left_bytes.values(), default=0) > 0

    def free_models(self) -> frozenset[str]:
        """Return the models of which a GPU, or any part of one, is free."""
        if len(self.models) == 1:
            return self.models if self.has_some_gpu() else frozenset()
        return frozenset(
            gpu.model_name()
            for index, gpu in self.gpus.items()
            if index in self.whole_gpus or self.left_bytes[index] > 0
        )

    def gpus_for(self, shape: Shape) -> list[int]:
        """Return the GPUs that a job of this shape could have, the best first.

        The best is the smallest, and then the fullest, so that large and empty ones are left.
        """
        resources = shape.resources
        if share_bytes := resources.gpu_memory_bytes:
            left, sizes = self.left_bytes, self.gpu_bytes
            blocked, exclusive = self._blocked, self._exclusive
            gpus = [gpu for gpu in self.gpus if left[gpu] >= share_bytes]
            gpus.sort(key=lambda gpu: (gpu in blocked, gpu in exclusive, sizes[gpu], left[gpu]))
        else:
            gpus = [gpu for gpu in self.gpus if gpu in self.whole_gpus] if shape.gpus else []
        if resources.min_gpu_memory_bytes or resources.gpu_model:
            gpus = [gpu for gpu in gpus if is_wanted(self.gpus[gpu], resources)]
        if self._has_other_models_than(shape):
            gpus = [gpu for gpu in gpus if self.gpus[gpu].model_name() in shape.models]
        if shape.barred:
            gpus = [gpu for gpu in gpus if Spot(self.host_name, gpu) not in shape.barred]
        if self._has_mig and (shape.gpus > 1 or shape.gang):
            # CUDA shows a process one MIG slice at most, and NCCL takes none.
            gpus = [gpu for gpu in gpus if not self.gpus[gpu].mig]
        return gpus

    def _has_other_models_than(self, shape: Shape) -> bool:
        return bool(shape.models) and not self.models <= shape.models

    def smallest_gpu_bytes(self, shape: Shape) -> int | None:
        """Return the memory of the smallest GPU that the shape could have, if there is one."""
        return min((self.gpus[gpu].memory_bytes or 0 for gpu in self.gpus_for(shape)), default=None)

    def ranks(self, shape: Shape) -> int:
        """Return how many of the shape's ranks fit."""
        resources = shape.resources
        if not shape.gpus:
            ranks = self.cpu_jobs
        elif resources is PLAIN and not (self._has_mig or shape.barred or shape.models):
            ranks = len(self.whole_gpus) // shape.gpus
        else:
            ranks = len(self.gpus_for(shape)) // shape.gpus
        if resources.cpus:
            ranks = min(ranks, self.millicpus // max(to_millicpus(resources.cpus), 1))
        if resources.memory_bytes:
            ranks = min(ranks, self.memory_bytes // resources.memory_bytes)
        return min(ranks, shape.most_ranks_on(self.host_name)) if ranks > 0 else 0

    def shortfall(self, shape: Shape, ranks: int, among: Iterable[int]) -> float:
        """Return the missing part, from 0 to 1, of whatever so many ranks lack most.

        Only the GPUs in `among` count.
        """
        resources = shape.resources
        if share_bytes := resources.gpu_memory_bytes:
            parts = sorted(max(self.left_bytes[gpu], 0) / share_bytes for gpu in among)
            free_gpus = sum(min(part, 1) for part in parts[-shape.gpus * ranks :])
        else:
            free_gpus = len(self.whole_gpus.intersection(among))
        supply_and_need = (
            (free_gpus, shape.gpus) if shape.gpus else (self.cpu_jobs, 1),
            (self.millicpus, to_millicpus(resources.cpus)),
            (self.memory_bytes, resources.memory_bytes),
        )
        return max(0, *(1 - supply / (need * ranks) for supply, need in supply_and_need if need))

    def ends_needed(self, shape: Shape, claims: Iterable[Claim]) -> list[int]:
        """Return, for each rank that could come to fit, how many of `claims` must end first.

        The claims end in the order given. So [0, 2] means that one rank fits now, and a second
        once the first two claims have ended.
        """
        future = self.copy()
        counts = [0] * self.ranks(shape)
        for ended, claim in enumerate(claims, 1):
            if len(counts) == shape.most_ranks_on(self.host_name):
                break
            future.give_back(claim)
            counts += [ended] * (future.ranks(shape) - len(counts))
        return counts
