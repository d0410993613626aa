"""The bodies of what clients ask the scheduler, and of its answers."""

from gpubus.messages.hosts import HostView
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.records import Signed
from gpubus.messages.specs import Ranges
from gpubus.messages.tuples import Record


class Accepted(Record):
    job_id: int
    left_out: tuple[str, ...] = ()  # Hosts that could run it, if only they saw its folder.
    siblings: int = 0  # All, with the ids after its own; or none, and they must come one by one.


class SnapshotNeeded(Record):
    pass


class WatchJobs(Record):
    """Asks for a JobEnded for each job, now or when it ends. A submitter watches already."""

    job_ids: tuple[int, ...]
    quiet: bool = False  # As in a JobRequest.


class JobEnded(Record):
    job: Job


class ListJobs(Record):
    selection: Selection
    after_id: int = 0
    foresee: bool = False  # Give waiting jobs their expected starts, which takes a moment.
    fold: bool = False  # A sweep's jobs may come as Folds.


class ListEnded(Record):
    """The jobs that have ended since then, the latest first."""

    since_at: float
    before: tuple[float, int] | None = None  # The end and the id of the last page's last job.


class Fold(Record):
    """A sweep's jobs that are in one state, and of which none is a rerun or has a warning."""

    job: Job  # The first, less its command, with the earliest starts and the latest end of all.
    ids: Ranges
    names: tuple[str, str]  # The least and the greatest.


class JobList(Record):
    jobs: tuple[Job, ...]
    more: bool = False
    level: int = 0  # The scheduler's, as limits.LEVEL.
    folds: tuple[Fold, ...] = ()


class CancelJobs(Record):
    selection: Selection


class Cancelled(Record):
    total: int
    stopping: tuple[int, ...]  # Those that were running, and end after their grace time.


class UpdateJobs(Record):
    """Changes those that have not ended, all or none. None leaves a field as it is."""

    selection: Selection
    held: bool | None = None  # Passes over a job that is running.
    priority: Signed | None = None
    time_s: float | None = None
    max_parallel: int | None = None  # Of the whole of each sweep that the selection touches.


class Updated(Record):
    queued: int
    running: int


class ListHosts(Record):
    pass


class HostList(Record):
    hosts: tuple[HostView, ...]
    queued: int = 0
    now_at: float = 0.0  # By the scheduler's clock.
    version: str = ""


class DrainHost(Record):
    name: str
    draining: bool


class ForgetHost(Record):
    name: str


class HostJobs(Record):
    """The answer to both: the jobs that it still runs, or that were lost with it."""

    job_ids: tuple[int, ...]


Asking = (
    (Accepted | SnapshotNeeded | WatchJobs | JobEnded | ListJobs | ListEnded | JobList)
    | (CancelJobs | Cancelled | UpdateJobs | Updated)
    | (ListHosts | HostList | DrainHost | ForgetHost | HostJobs)
)
