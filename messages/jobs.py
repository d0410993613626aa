"""Records that describe a job: what was asked for, where it runs and how it ended.

Records are NamedTuples because the command line defines them all at every start, and a
dataclass costs several times as much to define. A field added later must have a default.
"""

from typing import Literal, NamedTuple

State = Literal["queued", "running", "unknown", "succeeded", "failed", "cancelled", "lost"]
FINAL_STATES: frozenset[State] = frozenset({"succeeded", "failed", "cancelled", "lost"})

Stream = Literal["stdout", "stderr"]


class SharedPath(NamedTuple):
    """A folder that several machines mount. Those that find the same proof there share it."""

    path: bytes
    proof: str


class JobSpec(NamedTuple):
    """What to run. The environment is private, so it travels beside this record."""

    argv: tuple[bytes, ...]
    cwd: bytes = b"/"
    name: str = ""
    gpus: int = 1  # For each of its ranks.
    machine: str | None = None  # In place: the machine that has `cwd`.
    umask: int = 0o022
    time_s: float | None = None
    grace_s: float = 10.0
    warm: bool = False
    wait_for_host: bool = False
    budget_s: float | None = None  # Makes it a synthetic job, with this time budget.
    nodes: int = 1  # How many ranks it has. Each gets a lease.
    estimate_s: float | None = None
    origin: str | None = None  # The machine that it was submitted from.
    shared: SharedPath | None = None  # In place, but also wherever this is mounted.
    snapshot: bytes | None = None
    env_names: tuple[bytes, ...] = ()  # The variables that go with it to any machine.
    requirements: bytes | None = None  # Relative to its folder.
    setup: bytes | None = None
    needs: tuple[bytes, ...] = ()
    host: str | None = None
    vlan: int | None = None
    gang: Literal["nodes", "ranks"] | None = None  # With `ranks`, several may share a host.
    failover: bool = False

    def keeps_environment_on(self, machine: str) -> bool:
        return self.snapshot is None or machine == self.origin


class Lease(NamedTuple):
    """The right to run one job, once, on some of a host's GPUs."""

    host: str
    vlan: int
    number: int  # Counted per host, and never reused.
    gpus: tuple[int, ...]


class Start(NamedTuple):
    """How a job's process was started."""

    warm: bool = False
    why_cold: str | None = None  # Set when a warm start was asked for and not given.
    account: str | None = None


class Work(NamedTuple):
    """What a synthetic job reports. Its budget travels with it, so the receiver can judge too."""

    training_budget_s: float
    compute_s: float  # From its start until its computing was done, start-up included.
    startup_s: float


class Outputs(NamedTuple):
    """What a job made or changed in its snapshot."""

    files: int
    size_bytes: int


class Outcome(NamedTuple):
    """How a lease ended.

    `returned` means that its job provably never started. `fenced` is for a job with failover:
    it is dead, through no fault of its own.
    """

    cause: Literal["exited", "cancelled", "time_limit", "fault", "returned", "fenced"]
    exit_code: int | None = None
    signal: str | None = None
    detail: str | None = None
    start: Start | None = None
    run_s: float | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    work: Work | None = None
    outputs: Outputs | None = None
    unseen: bool = False  # Concluded from afar, so its sizes and outputs are not known.

    def is_success(self) -> bool:
        return self.cause == "exited" and self.exit_code == 0


class Meeting(NamedTuple):
    """Where a gang's ranks find each other: on the host of rank 0."""

    address: str
    port: int = 0  # Until that host has picked one.
    go: bool = False  # Every rank is ready, and has reached that port.


class Job(NamedTuple):
    """All that the scheduler knows of a job. Instants are Unix times on its clock."""

    id: int
    user: str
    spec: JobSpec
    submitted_at: float
    state: State = "queued"
    reason: str | None = None
    attempts: int = 0
    leases: tuple[Lease, ...] = ()  # In the order of their ranks.
    cancelled_by: str | None = None
    granted_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    start: Start | None = None
    outcome: Outcome | None = None
    rerun_of: int | None = None
    done_on: tuple[int, ...] = ()  # The ranks that have ended while others run.
    earlier: tuple[tuple[Lease, ...], ...] = ()  # The leases of the attempts before this one.
    term_s: float | None = None  # With failover: how long its leases last without a renewal.
    meeting: Meeting | None = None
    blamed: int = 0  # The rank whose `outcome` that is.
    outputs: Outputs | None = None
    fetched: bool = False

    def open_leases(self) -> list[Lease]:
        return [lease for rank, lease in enumerate(self.leases) if rank not in self.done_on]

    def leases_of(self, attempt: int) -> tuple[Lease, ...]:
        return self.earlier[attempt - 1] if 0 < attempt <= len(self.earlier) else self.leases

    def knows_its_files(self) -> bool:
        """Whether `outcome` and `outputs` tell of all that its last attempt wrote."""
        return (
            self.state in FINAL_STATES
            and self.state != "lost"
            and not (self.outcome and self.outcome.unseen)
        )

    def has_unfetched_outputs(self) -> bool:
        may_have_some = self.outputs or self.earlier or not self.knows_its_files()
        return bool(self.spec.snapshot and may_have_some and not self.fetched)

    def culprit(self) -> str:
        """Goes before a sentence about its outcome."""
        return f"rank {self.blamed} on {self.leases[self.blamed].host}: " if self.spec.gang else ""

    def is_gathering(self) -> bool:
        """A gang that has its leases, and none of whose ranks may start yet."""
        return self.meeting is not None and not self.meeting.go

    def must_stop(self) -> bool:
        """It was cancelled, or has failed on one of its ranks."""
        return bool(self.cancelled_by or (self.outcome and not self.outcome.is_success()))


class Selection(NamedTuple):
    """Which jobs a request means. Every condition that is set must hold."""

    ranges: tuple[tuple[int, int], ...] = ()  # Of ids, inclusive.
    name: str | None = None
    user: str | None = None
    unfinished: bool = False

    def matches(self, job: Job) -> bool:
        return (
            self.name in (None, job.spec.name)
            and self.user in (None, job.user)
            and not (self.unfinished and job.state in FINAL_STATES)
            and (not self.ranges or any(low <= job.id <= high for low, high in self.ranges))
        )


def pack_env(env: dict[bytes, bytes]) -> bytes:
    """An environment as one opaque value, which is cheap to carry, compare and share."""
    return b"\0".join([b"=".join(item) for item in env.items()])


def unpack_env(packed: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in packed.split(b"\0"))
    return {key: value for key, _, value in entries if key}
