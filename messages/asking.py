"""The bodies of what clients ask the scheduler, and of its answers."""

from gpubus.messages.hosts import HostView
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.records import Finite, Natural, Record, Signed
from gpubus.messages.recovery import RecoveryReport
from gpubus.messages.specs import Ranges


class Accepted(Record, frozen=True, kw_only=True):
    """Scheduler to client: the job of a JobRequest is in the journal."""

    job_id: Natural
    left_out: tuple[str, ...] = ()  # Hosts that could run it, if only they saw its folder.
    # How many siblings were accepted too, with the ids that follow `job_id`. It is all or none.
    # With none, the client must send them one by one.
    siblings: Natural = 0


class SnapshotNeeded(Record, frozen=True, kw_only=True):
    """Scheduler to client: no host sees the job's folder, so send the job with a snapshot."""


class WatchJobs(Record, frozen=True, kw_only=True):
    """Client to scheduler: send a JobEnded for each job, now or when it ends.

    A job's submitter is watching it already.
    """

    job_ids: tuple[Natural, ...]
    quiet: bool = False  # As in a JobRequest.


class JobEnded(Record, frozen=True, kw_only=True):
    """Scheduler to each client that watches a job: the job has reached a final state."""

    job: Job


class ListJobs(Record, frozen=True, kw_only=True):
    """Client to scheduler: send a JobList of the selected jobs whose ids are above `after_id`."""

    selection: Selection
    after_id: Natural = 0
    foresee: bool = False  # Give waiting jobs their expected starts, which takes a moment.
    fold: bool = False  # A sweep's jobs may come as Folds.
    must_be_whole: bool = False  # Refuse if a rollback may have lost some of the selected jobs.


class ListEnded(Record, frozen=True, kw_only=True):
    """Client to scheduler: send a JobList of the jobs that ended since then, the latest first."""

    since_at: Finite
    # The end and the id of the last page's last job. A router of 0.3 passes the id on as a float.
    before: tuple[Finite, Finite] | None = None


class Fold(Record, frozen=True, kw_only=True):
    """One entry of a JobList that stands for all of a sweep's jobs in one state.

    Reruns and jobs with a warning are never folded.
    """

    job: Job  # The first, less its command, with the earliest starts and the latest end of all.
    ids: Ranges
    names: tuple[str, str]  # The least and the greatest.


class JobList(Record, frozen=True, kw_only=True):
    """Scheduler to client: one page of the answer to ListJobs or ListEnded."""

    jobs: tuple[Job, ...]
    more: bool = False  # There is another page.
    level: Natural = 0  # The scheduler's, as in levels.py.
    folds: tuple[Fold, ...] = ()
    full_level: Natural = 0


class CancelJobs(Record, frozen=True, kw_only=True):
    """Client to scheduler: cancel the selected jobs. The answer is Cancelled."""

    selection: Selection
    hears_progress: bool = False  # The sender knows UnderWay, as clients of release 0.3 do not.


class Cancelled(Record, frozen=True, kw_only=True):
    """Scheduler to client: how many jobs a CancelJobs cancelled."""

    total: Natural
    stopping: tuple[Natural, ...]  # Those that were running, and end after their grace time.


class UpdateJobs(Record, frozen=True, kw_only=True):
    """Client to scheduler: change all the selected jobs that have not ended, or none of them.

    None leaves a field as it is. The answer is Updated.
    """

    selection: Selection
    held: bool | None = None  # A job that is running is not held.
    priority: Signed | None = None
    time_s: Finite | None = None
    max_parallel: Natural | None = None  # Of the whole of each sweep that the selection touches.
    hears_progress: bool = False  # As in CancelJobs.
    age_s: Finite = 0.0  # In the resend of a release: how long ago its client first sent it.

    def is_a_release(self) -> bool:
        return self.held is False


class Updated(Record, frozen=True, kw_only=True):
    """Scheduler to client: how many jobs an UpdateJobs changed."""

    queued: Natural
    running: Natural

    def total(self) -> int:
        return self.queued + self.running


class UnderWay(Record, frozen=True, kw_only=True):
    """Scheduler to client, on a resend: the request is being carried out, so go on waiting."""

    ref: Natural  # The request's. The frame itself has none, since it is not the answer.


class ListHosts(Record, frozen=True, kw_only=True):
    """Client to scheduler: send a HostList."""


class HostList(Record, frozen=True, kw_only=True):
    """Scheduler to client: every host, and how many jobs are queued."""

    hosts: tuple[HostView, ...]
    queued: Natural = 0
    now_at: Finite = 0.0  # By the scheduler's clock.
    version: str = ""
    recovery: RecoveryReport | None = None  # None if the journal has never been rolled back.


class DrainHost(Record, frozen=True, kw_only=True):
    """Admin to scheduler: stop granting to this host, or start again. The answer is HostJobs."""

    name: str
    draining: bool


class ForgetHost(Record, frozen=True, kw_only=True):
    """Admin to scheduler: this host is gone for good. The answer is HostJobs."""

    name: str


class HostJobs(Record, frozen=True, kw_only=True):
    """Scheduler to admin: the jobs that a drained host still runs, or that a forgotten one lost."""

    job_ids: tuple[Natural, ...]


Asking = (
    Accepted
    | SnapshotNeeded
    | WatchJobs
    | JobEnded
    | ListJobs
    | ListEnded
    | JobList
    | CancelJobs
    | Cancelled
    | UpdateJobs
    | Updated
    | UnderWay
    | ListHosts
    | HostList
    | DrainHost
    | ForgetHost
    | HostJobs
)
