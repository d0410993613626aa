"""Records that describe a host and its GPUs. None means unknown, never zero."""

from typing import Literal

from gpubus.messages.outcomes import Metrics, Start, Usage
from gpubus.messages.records import Finite, Natural, Record

UNNAMED_EMULATED_MODEL = "emulated"  # The model of an emulated GPU that was given none.


class Gpu(Record, frozen=True, kw_only=True):
    """One slot: a whole GPU, a MIG slice or an emulated GPU."""

    index: Natural
    uuid: str | None = None
    model: str | None = None
    memory_bytes: Natural | None = None
    emulated: bool = False
    mig: bool = False
    driver_bytes: Natural = 0  # The part of its memory that the driver keeps for itself.
    exclusive: bool = False  # Its compute mode lets only one process use it at a time.
    by_uuid: bool = False  # CUDA may number this host's GPUs differently from NVML.
    rated_speed: Finite | None = None  # What NVML's figures suggest, with a V100 as 1.

    @classmethod
    def emulated_as(
        cls, host: str, index: int, memory_bytes: int | None = None, model: str | None = None
    ) -> "Gpu":
        return cls(
            index=index,
            uuid=f"EMU-{host}-{index}",
            model=model or UNNAMED_EMULATED_MODEL,
            memory_bytes=memory_bytes,
            emulated=True,
        )

    def model_name(self) -> str:
        """Return the model, or the empty string if it is unknown."""
        return self.model or ""

    def model_in_words(self) -> str | None:
        """Return the model as people are shown it, so that none takes an emulated GPU for real."""
        if self.emulated and self.model != UNNAMED_EMULATED_MODEL:
            return f"emulated {self.model}"
        return self.model

    def cuda_name(self) -> str:
        """Return the entry of CUDA_VISIBLE_DEVICES that gives a job this GPU."""
        return self.uuid if self.uuid and (self.mig or self.by_uuid) else str(self.index)

    def allocatable_bytes(self) -> int:
        """Return the memory that processes can allocate on the GPU, or 0 if that is unknown."""
        return max((self.memory_bytes or 0) - self.driver_bytes, 0)


class GpuUse(Record, frozen=True, kw_only=True):
    """The latest sample of one GPU."""

    gpu: Natural
    used_bytes: Natural | None = None
    utilization: Finite | None = None  # From 0 to 1.
    blocked: str | None = None  # Why it cannot be handed out whole, such as an outsider on it.
    # The memory that is not held by gpubus's jobs; shares must fit in the rest. It includes the
    # GPU's `driver_bytes`, of which a scheduler of release 0.3 knows nothing.
    outside_bytes: Natural | None = None
    intruders: tuple[Natural, ...] = ()  # The ids of jobs that use it without a lease on it.
    faulty: bool = False  # It is blocked for its own state or its driver's, and not by an outsider.

    def shareable_bytes(self, gpu: Gpu) -> int:
        """Return the memory that jobs sharing this GPU may reserve between them."""
        if self.blocked and self.outside_bytes is None:
            return 0
        return max((gpu.memory_bytes or 0) - max(self.outside_bytes or 0, gpu.driver_bytes), 0)


class Unconfined(Record, frozen=True, kw_only=True):
    """The only users whose jobs a host does not confine. No other's job can have a container."""

    users: tuple[str, ...] = ()
    has_admins: bool = False  # The admins are among them, whose names the host does not know.
    has_accounts: bool = False  # So is each user whose invitation names a Unix account.


class Inventory(Record, frozen=True, kw_only=True):
    """Who a host is and what it offers."""

    machine: str
    boot: str
    ledger: str  # Names the host's record of leases; a new one has forgotten them all.
    vlan: Natural
    gpus: tuple[Gpu, ...]
    cpu_jobs: Natural = 16  # How many jobs that need no GPU it runs at once.
    beacon_s: Finite = 1.0
    address: str = ""  # Numeric: where a gang's other ranks reach it.
    uid: Natural = 0  # Of the host's process.
    level: Natural = 0  # See levels.py, for this and `full_level`.
    cpus: Natural = 0
    memory_bytes: Natural = 0
    # The host takes leases that are granted ahead. An older router drops this field, just as it
    # would drop the fields that mark such a lease.
    lines_up: bool = False
    version: str = ""
    full_level: Natural = 0
    # Set if `ledger` has taken the place of a lost one: the id of the first ledger of that line.
    # The beacon's leases are then those that the host has adopted, and no other job of its runs.
    first_ledger: str = ""
    has_cgroups: bool | None = None  # Each job's memory is counted by a cgroup. None is unknown.
    tools: tuple[str, ...] = ()  # Those of model/software.py that its jobs can use.
    network: str | None = None  # A client with the same `network_id` shares its loopback.
    unconfined: Unconfined | None = None  # None if it confines nobody, or does not say.

    def known_level(self) -> int:
        return max(self.level, self.full_level)


class Health(Record, frozen=True, kw_only=True):
    """How a host's machine stands at the moment."""

    disk_free_bytes: Natural | None = None  # On the disk of its jobs' folders.
    memory_free_bytes: Natural | None = None
    # Why it can start no job, in words that follow "set aside: ". Its beacon then says `closing`
    # too, which is all that a scheduler of release 0.3 understands.
    problem: str | None = None


class HeldLease(Record, frozen=True, kw_only=True):
    """A lease that a host holds and that has not ended."""

    number: Natural
    job_id: Natural
    user: str
    gpus: tuple[Natural, ...]
    start: Start | None = None
    running_s: Finite = 0.0
    port: Natural = 0  # Of its gang's meeting, once this rank is ready to start.
    gpu_memory_bytes: Natural = 0  # This field and the next two are as in the Lease.
    cpus: Finite = 0.0
    memory_bytes: Natural = 0
    time_s: Finite | None = None  # The limit that its keeper holds it to.
    usage: Usage | None = None
    metrics: Metrics | None = None
    checkpoint_problem: str | None = None  # Why its checkpoint could not be copied the last time.
    is_build: bool = False  # As in the Lease.


class PathSeen(Record, frozen=True, kw_only=True):
    """What a host found at one shared path."""

    path: bytes
    proof: str | None  # None: it is not there. Empty: it is, and nothing shows it to be shared.


class GpuView(Record, frozen=True, kw_only=True):
    """A GPU as the scheduler sees it, with the ids of the jobs on it."""

    gpu: Gpu
    use: GpuUse
    jobs: tuple[Natural, ...]
    reserved_bytes: Natural = 0  # By the jobs that share it.
    reason: str | None = None  # Why it is set aside. `use.blocked` says so too, for older clients.


class HostView(Record, frozen=True, kw_only=True):
    """A host as the scheduler sees it."""

    name: str
    vlan: Natural
    # Release 0.3 can read no other state. A host that is alive and takes no jobs is "draining".
    state: Literal["up", "draining", "silent"]
    free_slots: Natural
    gpus: tuple[GpuView, ...]
    jobs: tuple[Natural, ...]
    machine: str = ""
    uid: Natural = 0
    cpus: Natural = 0
    reserved_cpus: Finite = 0.0
    memory_bytes: Natural = 0
    reserved_memory_bytes: Natural = 0
    version: str = ""  # Empty before release 0.3.
    level: Natural = 0  # Below 2 if the host, the head or a router on the way is of release 0.3.
    is_set_aside: bool = False  # It gets no jobs, or one at a time, because they fail there.
    reason: str | None = None  # Why it takes no jobs, or why some jobs are kept from it.
    address: str = ""
    disk_free_bytes: Natural | None = None  # This field and the next are as in Health.
    memory_free_bytes: Natural | None = None
    has_cgroups: bool | None = None  # This field and the next two are as in Inventory.
    tools: tuple[str, ...] = ()
    network: str | None = None

    def condition(self) -> str:
        """Return the state as people are shown it."""
        return "set aside" if self.is_set_aside else self.state
