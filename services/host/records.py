"""The host core's vocabulary: its stored records, its events and the actions that it asks for.

The ledger stores the records by field name, and a runner of another release may be sent any event
or action that is a `Record`. So no field may be renamed, and a new one needs a default.
"""

from typing import Literal, NamedTuple

from gpubus.messages.frames import CheckPaths, Frame, LeaseGrant
from gpubus.messages.hosts import GpuUse, Unconfined
from gpubus.messages.jobs import Lease
from gpubus.messages.outcomes import Metrics, Outcome, Start, Usage
from gpubus.messages.records import Finite, Natural, Record
from gpubus.messages.recovery import PastLease, Sealed
from gpubus.messages.specs import DataSet
from gpubus.model.patterns import matches_from
from gpubus.model.ranges import merged

OWN_PLACE = ""  # A place names a workshop. This one is the daemon's own; see accounts/routing.py.
CHECKPOINT_EVERY_S = 300.0
IDLE_BELOW_UTILIZATION = 0.02


class CheckpointPlan(Record, frozen=True, kw_only=True):
    """Which of a job's files are copied to the Store, and how often."""

    patterns: tuple[str, ...]
    every_s: Finite = CHECKPOINT_EVERY_S
    subfolder: bytes = b""
    mounts: tuple[bytes, ...] = ()  # The links to its data sets, which are never copied.

    @classmethod
    def of(cls, grant: LeaseGrant) -> "CheckpointPlan | None":
        """Return the job's plan, if this lease is the one that copies its checkpoints."""
        spec = grant.spec
        if not (spec.checkpoint and spec.snapshot) or grant.runs_our_own_code():
            return None
        if grant.rank and grant.rank.number != 0:
            return None
        return cls(
            patterns=spec.checkpoint,
            every_s=spec.checkpoint_every_s or CHECKPOINT_EVERY_S,
            subfolder=spec.subfolder,
            mounts=tuple(mount.path for mount in spec.data),
        )

    def matches(self, path: bytes) -> bool:
        return matches_from(self.subfolder, path, self.patterns)


class LeaseRecord(Record, frozen=True, kw_only=True):
    """A lease, from when it is taken on until the scheduler has journalled its end."""

    number: Natural
    job_id: Natural
    user: str
    gpus: tuple[Natural, ...]
    boot: str  # The machine's boot id when the lease was taken on.
    outcome: Outcome | None = None
    ended_s: Finite = 0.0
    synthetic: bool = False  # It runs our own code, a synthetic job or a rendezvous: it has no log.
    place: str = OWN_PLACE  # The workshop that runs the job.
    attempt: Natural = 1
    has_snapshot: bool = False
    gang: bool = False
    term_s: Finite | None = None  # With failover: how long the job may run without a renewal.
    grace_s: Finite = 0.0
    keeper: Natural = 0  # The keeper's pid, for a runner's job. It is 0 until that job starts.
    gpu_memory_bytes: Natural = 0  # The job's share of each GPU, or 0 if it has them whole.
    cpus: Finite = 0.0
    memory_bytes: Natural = 0
    time_s: Finite | None = None
    amended: bool = False  # `time_s` or `grace_s` is no longer what the keeper was given.
    verdict: Outcome | None = None  # Why the host itself is stopping the job.
    usage: Usage | None = None  # The job's use of its GPUs, as last saved for the next daemon.
    samples: Natural = 0  # How many samples the mean utilization in `usage` is taken over.
    folder: Natural | None = None  # The earlier attempt in whose workspace the job goes on.
    resumable: bool = False  # A later attempt or rank may go on in its copy of the snapshot.
    has_sources: bool = False  # Its folder has more in it than its snapshot.
    data: tuple[DataSet, ...] = ()
    checkpoint: CheckpointPlan | None = None
    peak_memory_bytes: Natural = 0  # As last saved for the next daemon, or 0 if none has been.
    idle_limit_s: Finite | None = None
    is_build: bool = False  # As in the Lease.

    @classmethod
    def of(cls, grant: LeaseGrant, boot: str, place: str) -> "LeaseRecord":
        spec = grant.spec
        synthetic = grant.runs_our_own_code()
        may_run_again = spec.preemptible or spec.retries > 0 or spec.max_nodes > 0
        return cls(
            number=grant.lease.number,
            job_id=grant.job_id,
            user=grant.user,
            gpus=grant.lease.gpus,
            boot=boot,
            synthetic=synthetic,
            place=place,
            attempt=grant.attempt,
            has_snapshot=bool(spec.snapshot) and not synthetic,
            gang=grant.rank is not None,
            term_s=grant.term_s,
            grace_s=spec.grace_s,
            gpu_memory_bytes=grant.lease.gpu_memory_bytes,
            cpus=grant.lease.cpus,
            memory_bytes=grant.lease.memory_bytes,
            time_s=spec.time_s,
            folder=grant.folder,
            resumable=may_run_again or grant.folder is not None,
            has_sources=bool(grant.sources),
            data=tuple(mount.data for mount in spec.data) if spec.data and not synthetic else (),
            checkpoint=CheckpointPlan.of(grant),
            is_build=grant.lease.is_build,
            idle_limit_s=spec.idle_limit_s if grant.lease.gpus else None,
        )

    def facts(self) -> PastLease:
        """Return what a history can say of the lease when its grant is not at hand."""
        lease = Lease(
            host="",  # The core fills in the host's name and VLAN.
            vlan=0,
            number=self.number,
            gpus=self.gpus,
            gpu_memory_bytes=self.gpu_memory_bytes,
            cpus=self.cpus,
            memory_bytes=self.memory_bytes,
            is_build=self.is_build,
        )
        return PastLease(
            job_id=self.job_id,
            user=self.user,
            attempt=self.attempt,
            lease=lease,
            term_s=self.term_s,
        )

    def is_gated(self) -> bool:
        """Return whether the job must wait for a `UpdateGate` with `go` set before it starts."""
        return self.gang or bool(self.term_s)


class Spent(Record, frozen=True, kw_only=True):
    """Every lease number that this host has seen. None of them can start a job again."""

    # The ranges are inclusive and sorted. There is nearly always just one.
    ranges: tuple[tuple[Natural, Natural], ...] = ()

    def has(self, number: int) -> bool:
        return number <= self.highest and any(low <= number <= high for low, high in self.ranges)

    def plus(self, number: int) -> "Spent":
        if self.ranges and number == self.highest + 1:
            return Spent(ranges=(*self.ranges[:-1], (self.ranges[-1][0], number)))
        return Spent(ranges=merged([*self.ranges, (number, number)]))

    def through(self, highest: int) -> "Spent":
        """Return these numbers, and every number up to `highest`."""
        return Spent(ranges=merged([*self.ranges, (1, highest)])) if highest else self

    @property
    def highest(self) -> int:
        return self.ranges[-1][1] if self.ranges else 0


class Settled(NamedTuple):
    """A change to the ledger: the scheduler has journalled these leases' ends, so forget them."""

    numbers: tuple[int, ...]


class Granted(NamedTuple):
    """A change to the ledger: add this grant, less its environment, to the history."""

    grant: LeaseGrant
    at_s: float

    def facts(self) -> PastLease:
        """Return the lease's entry in the history, without its spec and its origin."""
        grant = self.grant
        return PastLease(
            job_id=grant.job_id,
            user=grant.user,
            attempt=grant.attempt,
            lease=grant.lease,
            rank=grant.rank.number if grant.rank else None,
            term_s=grant.term_s,
        )


class Ended(NamedTuple):
    """A change to the ledger: add the outcome of this lease, now settled, to the history."""

    lease: LeaseRecord


class CommandsErased(NamedTuple):
    """A change to the ledger: erase the commands of ended leases from the history."""

    user: str | None  # None is everyone.
    ended_before_s: float


SealedKind = Literal["mark", "roster"]


class KeptForHead(NamedTuple):
    """A change to the ledger: keep this mark or roster in place of the last."""

    kind: SealedKind
    sealed: Sealed


Change = LeaseRecord | Spent | Settled | Granted | Ended | CommandsErased | KeptForHead

# The outcomes of an adopted lease that no keeper has.
UNCLAIMED = Outcome(cause="returned", detail="its host restarted just before it began")
REBOOTED = Outcome(cause="fault", detail="its host rebooted while it ran")

# Events, which the shell and the workshops give to the core.


class JobStarted(Record, frozen=True, kw_only=True):
    number: Natural
    start: Start
    age_s: Finite = 0.0  # How long ago the job started, if it was adopted.
    keeper: Natural = 0  # The keeper's pid.


class RankReady(Record, frozen=True, kw_only=True):
    """A rank has its files, and has opened or reached its gang's port."""

    number: Natural
    port: Natural


class JobProgressed(Record, frozen=True, kw_only=True):
    """This is all that beacons should now say of how a running job is getting on."""

    number: Natural
    metrics: Metrics | None = None
    checkpoint_problem: str | None = None


class JobExited(Record, frozen=True, kw_only=True):
    """Every process of the lease is gone."""

    number: Natural
    outcome: Outcome
    age_s: Finite = 0.0  # How long ago the job ended.


class JobMemory(Record, frozen=True, kw_only=True):
    """How much memory one job holds."""

    number: Natural
    used_bytes: Natural
    largest_process_bytes: Natural


class MemorySampled(Record, frozen=True, kw_only=True):
    """One workshop has measured these jobs."""

    jobs: tuple[JobMemory, ...]


class MemoryRoom(NamedTuple):
    """This is how much memory there is for jobs, and how much of it they could still take."""

    total_bytes: int
    available_bytes: int

    def reserve_bytes(self) -> int:
        """Return the least that may be available before memory counts as short."""
        return min(self.total_bytes // 20, 2 * 2**30)

    def is_short(self) -> bool:
        return self.available_bytes < self.reserve_bytes()


class Footprint(NamedTuple):
    """What one lease is doing on one GPU, which may not be its own. None means unknown."""

    number: int
    gpu: int
    used_bytes: int | None = None
    utilization: float | None = None
    sizes: tuple[int, ...] = ()  # The bytes held by each process that is provably the lease's.

    def is_busy(self) -> bool:
        """Return whether the lease is known to be computing on the GPU."""
        return self.utilization is not None and self.utilization >= IDLE_BELOW_UTILIZATION


class GpusSampled(NamedTuple):
    use: tuple[GpuUse, ...]
    footprints: tuple[Footprint, ...] = ()


class CpusSampled(NamedTuple):
    """This is the CPU time that each job with an idle limit has used, by lease number."""

    used_s: dict[int, float]


class Closing(NamedTuple):
    """The host has been told to stop taking jobs, or to take them again."""

    closing: bool
    cancel: bool = False  # Whether the running jobs must be stopped too.


class SelfChecked(NamedTuple):
    """The host has looked for what would keep it from starting any job."""

    is_disk_full: bool = False
    can_record: bool = True  # It is False once a full disk has used up the ledger's reserve too.
    problem: str | None = None  # Anything else that is wrong, as `Health.problem` words it.


class RoomSampled(NamedTuple):
    """This is how much disk and memory the machine now has free. None means unknown."""

    disk_free_bytes: int | None
    memory_free_bytes: int | None


class StraysSampled(NamedTuple):
    """These processes are of jobs that the host has no lease for, and may be using any GPU."""

    pids: tuple[int, ...]


class RunnersAway(NamedTuple):
    """These users' own runners are away or closing, so their jobs cannot start here."""

    users: tuple[str, ...]


class TrustChanged(NamedTuple):
    """These are now the users whose jobs the host does not confine."""

    unconfined: Unconfined | None


class Located(NamedTuple):
    """This is the address at which other hosts can now reach this one."""

    address: str


# Actions, which the core gives to the workshops.


class StartJob(Record, frozen=True, kw_only=True):
    lease: LeaseRecord
    grant: LeaseGrant
    oom_score: Natural = 0  # See leases/memory.py. With 0, the job is as the workshop is.


class SetOomScore(Record, frozen=True, kw_only=True):
    lease: LeaseRecord
    oom_score: Natural


class StopJob(Record, frozen=True, kw_only=True):
    lease: LeaseRecord


class AdoptJob(Record, frozen=True, kw_only=True):
    """Find out what became of a lease that an earlier daemon took on."""

    lease: LeaseRecord
    rebooted: bool


class AmendJob(Record, frozen=True, kw_only=True):
    """Apply the time limit and the grace that the lease's record now has."""

    lease: LeaseRecord
    notice: str = ""  # A line for the job's stderr, if it is not empty.


class UpdateGate(Record, frozen=True, kw_only=True):
    """Tell a gated lease where its gang meets, and whether its job may start."""

    lease: LeaseRecord
    port: Natural  # The gang's port, or 0 while that is not known.
    go: bool


class RenewTerm(Record, frozen=True, kw_only=True):
    """Let a job with failover run until `until_s`, when its keeper will stop it."""

    lease: LeaseRecord
    until_s: Finite


class ServeFrame(NamedTuple):
    """Handle a request that the core has allowed, or the answer to a workshop's own call."""

    request: Frame


class DeliverToJob(NamedTuple):
    """Pass a frame on to the job that it is addressed to."""

    frame: Frame


Work = StartJob | StopJob | AdoptJob | AmendJob | UpdateGate | RenewTerm | SetOomScore | ServeFrame
Action = Work | CheckPaths
