"""A frame is an envelope around a body. The bodies are here and in the files beside this.

A body's docstring starts with who sends it to whom; `bus/roles.py` enforces the sender. A "client"
is any port of a user's or the admin's, and any request may be answered with Refused. In every body,
`number` is a lease's number on its host.
"""

from typing import Literal, get_args

from gpubus.messages.asking import Asking
from gpubus.messages.audit import Audit
from gpubus.messages.calls import Calls
from gpubus.messages.copies import Copies, Folder, Source
from gpubus.messages.data import Data
from gpubus.messages.epochs import Epoch
from gpubus.messages.files import Files
from gpubus.messages.hosts import GpuUse, Health, HeldLease, Inventory, PathSeen
from gpubus.messages.job_keys import JobKeys, port_address
from gpubus.messages.jobs import Build, Lease, Meeting, Stream
from gpubus.messages.joining import Joining
from gpubus.messages.members import BUS, EVERYONE, BusAddress, Role
from gpubus.messages.outcomes import Outcome, Start
from gpubus.messages.records import Finite, Natural, Record
from gpubus.messages.recovery import Recovery, Sealed
from gpubus.messages.runs import Runs
from gpubus.messages.specs import JobSpec, Parameters
from gpubus.messages.speeds import Speeds
from gpubus.messages.standby import Standbys
from gpubus.messages.streams import Streams

# The five lifecycle frames are Beacon, JobRequest, LeaseGrant, JobStart and JobDone. A bus
# publishes these, less `env`, as well as switching them. Sibling and Rank are parts of them.


class Beacon(Record, frozen=True, kw_only=True):
    """Host to scheduler, every second or so: what the host has, and which leases it holds."""

    inventory: Inventory
    free_slots: Natural = 0
    use: tuple[GpuUse, ...] = ()
    leases: tuple[HeldLease, ...] = ()
    highest_lease: Natural = 0  # The highest lease number that the host has seen.
    closing: bool = False  # The host is shutting down, and takes no more jobs.
    away: tuple[str, ...] = ()  # Users whose runner there is not running.
    renewal: Natural = 0  # If not 0, the host wants a Renewal with this number.
    keep_version: Natural = 0  # Of the last KeepFolders that it heard.
    mark: Sealed | None = None  # The newest that it keeps; see recovery.py.
    roster_version: Natural = 0  # Of the sealed roster that it keeps.
    health: Health | None = None


class Sibling(Record, frozen=True, kw_only=True):
    """One more job in a JobRequest. It differs from the first only in these fields."""

    key: str
    argv: tuple[bytes, ...]
    name: str
    array_index: Natural | None = None
    parameters: Parameters = ()


class JobRequest(Record, frozen=True, kw_only=True):
    """Client to scheduler: queue this job and its siblings.

    The answer is Accepted or SnapshotNeeded.
    """

    key: str  # A request that repeats a key gets the first one's job.
    spec: JobSpec
    env: bytes = b""
    env_of: Natural | None = None  # Take the environment of this earlier job instead.
    follows: str | None = None  # The key of a request that must be accepted before this one.
    or_snapshot: bool = False  # If no host sees its folder, answer SnapshotNeeded.
    sweep: str | None = None  # The key of its sweep's first request. A rerun stays in its own.
    siblings: tuple[Sibling, ...] = ()
    quiet: bool = False  # Tell the sender when the job ends, but not when it is granted.
    parent: Natural | None = None  # The job that is submitting this one.
    age_s: Finite = 0.0  # In a resend: how long ago its client first sent it.


class Rank(Record, frozen=True, kw_only=True):
    """One lease's part in a gang."""

    number: Natural
    meeting: Meeting
    local_gpus: tuple[Natural, ...]  # Of all the gang's ranks on this host.
    local_number: Natural
    local_count: Natural
    elastic_size: Natural = 0  # In an elastic gang: how many ranks it has at the moment.
    is_rendezvous: bool = False  # The lease runs an elastic gang's rendezvous, and is not a rank.
    node: Natural | None = None  # In a fixed gang: its host's number among the gang's hosts.

    def picks_the_port(self) -> bool:
        """Return whether this lease's host chooses the port at which the gang meets."""
        return self.is_rendezvous if self.elastic_size else self.number == 0


class LeaseGrant(Record, frozen=True, kw_only=True):
    """Scheduler to host: run this job on these GPUs. A client that watches the job gets a copy."""

    job_id: Natural
    user: str
    lease: Lease
    spec: JobSpec
    attempt: Natural = 1
    env: bytes = b""
    ledger: str = ""  # Which host it is for, in case another has taken the same name.
    account: str | None = None
    term_s: Finite | None = None  # With failover: how long the lease lasts without a Renewal.
    rank: Rank | None = None
    peers: tuple[Lease, ...] = ()  # In a client's copy: all the job's leases.
    folder: Natural | None = None  # The earlier attempt in whose copy of the snapshot it goes on.
    waited_s: Finite = 0.0  # Since the job was submitted.
    sources: tuple[Source, ...] = ()  # What its folder gets besides the snapshot, if it is new.
    # The scheduler's level. It is 0 if the scheduler, or a router on the way, is of release 0.3.
    full_level: Natural = 0
    job_key: bytes = b""  # The lease's secret key. Only a host sets this, for its own workshops.
    origin: bytes = b""  # For the host's history: what the scheduler needs to adopt the job.
    is_admins: bool = False  # The job's owner is the cluster's admin.
    shared_paths: tuple[bytes, ...] = ()  # The cluster's, for a host that confines the job.
    # A host that lacks the job's environment hands the lease back, and does not build it there.
    builds_apart: bool = False
    builds: tuple[Build, ...] = ()  # In a client's copy: the job's, for their logs.
    is_handed_back: bool = False  # In a client's copy: the job is queued again, for a build.
    is_confined: bool = False  # Only a host sets this, for its own workshops.

    def earlier_folders(self) -> tuple[Folder, ...]:
        """Return the folders that a new folder goes on from. A kept folder has none."""
        if self.folder is not None:
            return ()
        return tuple(source.folder for source in self.sources if source.kind == "earlier")

    def runs_our_own_code(self) -> bool:
        """Return whether this is a synthetic job or a rendezvous, with no code of a user's."""
        return self.spec.budget_s is not None or self.lease.is_rendezvous


class JobStart(Record, frozen=True, kw_only=True):
    """Host to scheduler: the lease's process has started."""

    job_id: Natural
    user: str
    number: Natural
    start: Start


class JobDone(Record, frozen=True, kw_only=True):
    """Host to scheduler: the lease has ended. It is sent again until a DoneAck comes."""

    job_id: Natural
    user: str
    number: Natural
    outcome: Outcome
    age_s: Finite = 0.0  # How long ago the lease ended, so that no two clocks are compared.


# Answers.


class Ack(Record, frozen=True, kw_only=True):
    """An answer: the request has been carried out, and whatever it changed is on disk."""


class Refused(Record, frozen=True, kw_only=True):
    """An answer from any service, bus or router: the request was not carried out, and why."""

    message: str
    blame: Literal["input", "cluster", "link"] = "cluster"  # Picks the error that a caller raises.


# Between the scheduler and hosts.


class RollCall(Record, frozen=True, kw_only=True):
    """Scheduler to everyone, when it connects: send again whatever it may have missed."""


class StopLease(Record, frozen=True, kw_only=True):
    """Scheduler to host: stop this lease's job."""

    job_id: Natural
    user: str
    number: Natural


class DoneAck(Record, frozen=True, kw_only=True):
    """Scheduler to host: the JobDone of this lease is in the journal."""

    number: Natural


class Renewal(Record, frozen=True, kw_only=True):
    """Scheduler to host: these leases last another term, from when the beacon that asked left."""

    renewal: Natural
    numbers: tuple[Natural, ...]


class CheckPaths(Record, frozen=True, kw_only=True):
    """Scheduler to host: say whether you see these shared paths. The answer is PathsSeen."""

    paths: tuple[bytes, ...]


class PathsSeen(Record, frozen=True, kw_only=True):
    """Host to scheduler: what the host found at each path of a CheckPaths."""

    paths: tuple[PathSeen, ...]


# Between clients and hosts.


class ReadLog(Record, frozen=True, kw_only=True):
    """Client to host or Store: send part of a lease's output. The answer is a LogChunk."""

    job_id: Natural
    user: str
    number: Natural
    stream: Stream
    offset: Natural = 0
    tail_lines: Natural | None = None  # Start this many lines before the end instead.
    follow: bool = False  # With nothing new, hold the answer for a moment.
    host: str = ""  # Needed only by the Store, which has copies from every host.


class LogChunk(Record, frozen=True, kw_only=True):
    """Host or Store to client: the bytes that a ReadLog or a ReadResult asked for."""

    offset: Natural
    data: bytes
    size: Natural  # Of the whole stream so far, cuts included.
    cut_bytes: Natural = 0  # Dropped just before `offset` to keep the log within its cap.
    closed: bool = False  # The stream will not grow.


class OfferRunner(Record, frozen=True, kw_only=True):
    """Runner to the host on its machine: a process of this uid is about to connect.

    The answer is a RunnerLine.
    """

    uid: Natural
    home: str  # Identifies the runner's home. Another home would not know this one's jobs.


class RunnerLine(Record, frozen=True, kw_only=True):
    """Host to runner: where to connect, and which uid and ledger the host has."""

    address: str  # Of a Unix socket.
    uid: Natural
    ledger: str


# Between a port and its own bus.


class Hello(Record, frozen=True, kw_only=True):
    """Port to its own bus, every few seconds: the port is alive."""

    bundles: bool = False  # The sender takes bundles. A bus that does too answers the same way.
    # From a port: the newest epoch that it knows. From a head's bus: its own. See epochs.py.
    epoch: Epoch | None = None
    standby: tuple[BusAddress, ...] = ()  # From a head's bus: where its successor would listen.
    only_asks: bool = False  # The sender wants the bus's answer, and takes no place on the bus.


class BusQuery(Record, frozen=True, kw_only=True):
    """Any member to its own bus, or by name to another: send a BusReport."""


class BusReport(Record, frozen=True, kw_only=True):
    """Bus to whoever asked: how much it has switched and refused since it started."""

    frames: Natural
    refused: dict[str, Natural]  # By cause.
    size_bytes: Natural = 0


Lifecycle = Beacon | JobRequest | LeaseGrant | JobStart | JobDone
Body = (
    Lifecycle
    | Ack
    | Refused
    | RollCall
    | StopLease
    | DoneAck
    | Renewal
    | CheckPaths
    | PathsSeen
    | Asking
    | ReadLog
    | LogChunk
    | OfferRunner
    | RunnerLine
    | Hello
    | BusQuery
    | BusReport
    | Files
    | Joining
    | Runs
    | Audit
    | Calls
    | Copies
    | Data
    | JobKeys
    | Recovery
    | Speeds
    | Standbys
    | Streams
)


class Frame(Record, frozen=True, kw_only=True):
    """A body with its addresses. `role` is the sender's."""

    src: str
    role: Role
    dst: str
    body: Body
    path: tuple[Natural, ...]  # The VLANs that it has been on, this one last.
    ref: Natural = 0  # An answer carries its request's.
    serial: Natural = 0  # With `src`, tells two copies of a frame from two frames.

    def is_for(self, address: str, role: Role) -> bool:
        """Return whether a port should take this frame. A bus that floods sends it others' too."""
        if self.dst in (address, EVERYONE) or role == "router" or self.src == BUS:
            return True
        return port_address(self.dst) == address


def _snake_case(name: str) -> str:
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name)[1:]


# A body's class name is its kind on the wire, so no body can be renamed.
KIND_OF: dict[type, str] = {body: _snake_case(body.__name__) for body in get_args(Body)}
