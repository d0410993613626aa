"""Every kind of frame. A frame is an envelope around one of these bodies."""

from typing import Literal, NamedTuple, get_args

from gpubus.messages.hosts import GpuUse, HeldLease, HostView, Inventory
from gpubus.messages.jobs import Job, JobSpec, Lease, Outcome, Selection, Start, Stream
from gpubus.messages.members import EVERYONE, Role

# The five lifecycle frames. A bus publishes these, less `env`, as well as switching them.


class Beacon(NamedTuple):
    inventory: Inventory
    free_slots: int = 0
    use: tuple[GpuUse, ...] = ()
    leases: tuple[HeldLease, ...] = ()
    highest_lease: int = 0


class JobRequest(NamedTuple):
    key: str  # A request that repeats a key gets the first one's job.
    spec: JobSpec
    env: bytes = b""
    env_of: int | None = None  # Take the environment of this earlier job instead.
    follows: str | None = None  # The key of a request that must be accepted before this one.


class LeaseGrant(NamedTuple):
    job_id: int
    user: str
    lease: Lease
    spec: JobSpec
    attempt: int = 1
    env: bytes = b""


class JobStart(NamedTuple):
    job_id: int
    user: str
    number: int
    start: Start


class JobDone(NamedTuple):
    job_id: int
    user: str
    number: int
    outcome: Outcome
    age_s: float = 0.0  # How long ago it ended, so that no two clocks are compared.


# Answers.


class Ack(NamedTuple):
    """The request is carried out, durably where it changed anything."""


class Refused(NamedTuple):
    message: str
    blame: Literal["input", "cluster", "link"] = "cluster"


# Between the scheduler and hosts.


class RollCall(NamedTuple):
    """The scheduler is back: send again whatever it may have missed."""


class StopLease(NamedTuple):
    job_id: int
    user: str
    number: int


class DoneAck(NamedTuple):
    number: int


# Between clients and the scheduler.


class Accepted(NamedTuple):
    job_id: int


class WatchJobs(NamedTuple):
    """Asks for a JobEnded for each job, now or when it ends. A submitter watches already."""

    job_ids: tuple[int, ...]


class JobEnded(NamedTuple):
    job: Job


class ListJobs(NamedTuple):
    selection: Selection
    after_id: int = 0


class JobList(NamedTuple):
    jobs: tuple[Job, ...]
    more: bool = False


class CancelJobs(NamedTuple):
    selection: Selection


class Cancelled(NamedTuple):
    total: int
    stopping: tuple[int, ...]  # Those that were running, and end after their grace time.


class ListHosts(NamedTuple):
    pass


class HostList(NamedTuple):
    hosts: tuple[HostView, ...]
    queued: int = 0


class PauseHosts(NamedTuple):
    """Grants these hosts nothing for a while. It lapses, in case the asker dies."""

    names: tuple[str, ...]
    for_s: float


# Between clients and hosts.


class ReadLog(NamedTuple):
    job_id: int
    user: str
    number: int
    stream: Stream
    offset: int = 0
    tail_lines: int | None = None  # Start this many lines before the end instead.
    follow: bool = False  # With nothing new, hold the answer for a moment.


class LogChunk(NamedTuple):
    offset: int
    data: bytes
    size: int  # Of the whole stream so far, cuts included.
    cut_bytes: int = 0  # Dropped just before `offset` to keep the log within its cap.
    closed: bool = False  # The stream will not grow.


# Between a port and its own bus.


class Hello(NamedTuple):
    pass


class BusQuery(NamedTuple):
    pass


class BusReport(NamedTuple):
    frames: int
    refused: dict[str, int]


Lifecycle = Beacon | JobRequest | LeaseGrant | JobStart | JobDone
Body = (
    Lifecycle
    | (Ack | Refused | RollCall | StopLease | DoneAck)
    | (Accepted | WatchJobs | JobEnded | ListJobs | JobList | CancelJobs | Cancelled)
    | (ListHosts | HostList | PauseHosts | ReadLog | LogChunk | Hello | BusQuery | BusReport)
)


class Frame(NamedTuple):
    src: str
    role: Role
    dst: str
    body: Body
    path: tuple[int, ...]  # The VLANs that it has been on, this one last.
    ref: int = 0  # An answer carries its request's.

    def is_for(self, address: str, role: Role) -> bool:
        """A bus that floods gives every port the frames of all the others too."""
        return self.dst in (address, EVERYONE) or role == "router" or self.role == "bus"


def _snake_case(name: str) -> str:
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name)[1:]


KIND_OF: dict[type, str] = {body: _snake_case(body.__name__) for body in get_args(Body)}
