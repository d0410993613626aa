"""What a workshop is told of its host."""

from gpubus.messages.hosts import Gpu
from gpubus.messages.members import BusAddress
from gpubus.messages.records import Finite, Natural, Record

REF_BITS = 40  # The bits of a request's ref above these are the `slot` of its workshop.


class ConfinementPolicy(Record, frozen=True, kw_only=True):
    """How a host confines the jobs that it runs for other users. See launch/confinement/."""

    landlock_version: Natural = 0  # With 0, a job gets a private HOME and TMPDIR and no more.
    is_shared_account: bool = False  # The account exists for jobs, and has no files of its own.
    hidden: tuple[bytes, ...] = ()  # No job may read or write these, whatever else it is given.
    code: tuple[bytes, ...] = ()  # Every job may read these, and none may write them.
    readable: tuple[bytes, ...] = ()  # These two are what the admin allows.
    writable: tuple[bytes, ...] = ()


class HostFacts(Record, frozen=True, kw_only=True):
    """A host's identity and settings. A runner is sent them when it connects."""

    name: str
    ledger: str  # The id of the host's first ledger, which names its runners' folders and tokens.
    machine: str
    gpus: tuple[Gpu, ...]
    log_limit_bytes: Natural
    work_share: Finite  # The part of its budget for which a synthetic job computes.
    gang_ports: tuple[Natural, Natural]  # The first and the last.
    cache_limit_bytes: Natural
    keep_fetched_s: Finite | None  # For both of these, None means for ever.
    keep_logs_s: Finite | None
    slot: Natural = 1  # The number by which the Store's answers find this workshop.
    cpus: Natural = 0  # A host of release 0.2 leaves this and `cpu_jobs` at 0.
    cpu_jobs: Natural = 0
    bus: str = ""  # The bus's address, in the form that a job's environment has it.
    gateway: BusAddress | None = None  # The host's socket for its jobs.
    cluster: str = ""  # The scheduler's public key.
    # Busy keepers whose leases the host has no record of, each as its pid and its time of birth.
    stray_keepers: tuple[tuple[Natural, Natural], ...] = ()
    confinement: ConfinementPolicy = ConfinementPolicy()
    tools: tuple[tuple[str, str], ...] = ()  # Each tool of model/software.py, with its path.

    def path_of(self, tool: str) -> str | None:
        """Return the program that stands for the tool on this host, if it has one."""
        return dict(self.tools).get(tool)

    def with_gpus(self, gpus: tuple[Gpu, ...]) -> "HostFacts":
        """Return the facts with these GPUs, in terms that a runner of release 0.3 follows too.

        Such a runner gives a job a GPU's UUID only if `mig` is set. A workshop reads `mig` for
        nothing else, so it is set on every GPU that must go by its UUID.
        """
        marked = (gpu._replace(mig=True) if gpu.by_uuid and gpu.uuid else gpu for gpu in gpus)
        return self._replace(gpus=tuple(marked))
