"""Gets each waiting job's files to a host that could run it.

The granting cycle knows nothing of copies. A job's shape has a files key, and a host suits that
shape only while it is marked as **ready** for the key. So a job whose files are on their way fits
nowhere, and neither reserves room nor holds up others. Once a host is ready, the job competes for
it like any other, from its old place in the queue.

The work has two halves, on either side of the granting cycle:

1. Before it, a **review** works out each key's need, and marks the hosts that are ready.
2. After it, the jobs that still wait have folders copied, and downloads begun.

Both run when a copy or a download has ended, when a new shape with a key is queued, and once a
second. Only finished copies are journalled. All else is asked of the hosts again after a restart.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from gpubus.messages.copies import (
    CommitCheckpoint,
    CopyFolder,
    DropOlderCheckpoint,
    FolderCopied,
    Staged,
)
from gpubus.messages.files import SnapshotId
from gpubus.messages.frames import Beacon, Frame
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.model.effects import Effects
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.files.checkpoints import Checkpoints
from gpubus.services.scheduler.files.early_inputs import EarlyInputs
from gpubus.services.scheduler.files.folder_copies import FolderCopies
from gpubus.services.scheduler.files.going_on import GoingOn
from gpubus.services.scheduler.files.kept_folders import KeptFolders
from gpubus.services.scheduler.files.needs import Need, Needs
from gpubus.services.scheduler.files.staging import WIDEN_S, Staging, Stagings
from gpubus.services.scheduler.files.store_requests import StoreRequests
from gpubus.services.scheduler.state import job_folders
from gpubus.services.scheduler.state.cluster import ClusterState

REVIEW_EVERY_S = 1.0
# A review that has more than a few things to look at is followed by a rest, so that reviews never
# take up all of the scheduler's time.
FEW_THINGS = 100
REST_PER_THING_S = 0.0002
HOSTS_IN_A_THING = 10  # A key counts once more for every so many hosts that it is checked against.


@dataclass
class Demand:
    """The jobs that wait for the files of one key."""

    job: Job  # Any one of them.
    jobs: dict[Shape, int] = field(default_factory=dict)  # How many wait, by shape.


@dataclass
class Supply:
    """How the hosts stand with the files of one key, as of the last review."""

    need: Need
    # The eligible hosts that could run the jobs. A host with None needs no download.
    stagings: dict[Host, Staging | None]
    widen_at_s: float


class Logistics:
    """Takes the frames about files, and decides what is copied and staged."""

    def __init__(self, state: ClusterState, store_refs: Iterator[int]) -> None:
        self._state = state
        self._store = StoreRequests(state.files, store_refs)
        self.copies = FolderCopies(state, self._store)
        self._checkpoints = Checkpoints(state, self._store)
        self._going_on = GoingOn(state, self.copies)
        self._early_inputs = EarlyInputs(state)
        self._needs = Needs(state, self.copies, self._store)
        self._stagings = Stagings(state.pool.islands)
        self._kept_folders = KeptFolders(state)
        self.supplies: dict[bytes, Supply] = {}  # By files key.
        self._reviewed_s = -inf
        self._has_news = False
        self._has_just_reviewed = False
        self._queue_version: int | None = None
        self._reviewed_shapes: set[Shape] = set()
        self._open_hosts: set[Host] = set()

    def is_busy(self) -> bool:
        """Whether there is anything to do. If not, the other methods need not be called."""
        return (
            self._state.files.is_busy()
            or bool(self.supplies)
            or self._store.is_busy()
            or self.copies.is_busy()
            or self._stagings.is_busy()
        )

    def being_pinned(self) -> list[SnapshotId]:
        return self._store.being_pinned()

    # Frames.

    def on_host_frame(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case FolderCopied() as copied:
                return self.copies.on_answer(frame.src, copied, now_s)
            case Staged() as staged:
                return self._stagings.on_answer(frame.src, staged, now_s)
            case CommitCheckpoint() as commit:
                return self._checkpoints.on_commit(frame, commit, now_s)
            case DropOlderCheckpoint() as drop:
                return self._checkpoints.on_drop_older(frame, drop)
        return Effects()

    def on_beacon(self, name: str, beacon: Beacon, now_s: float) -> Effects:
        host = self._state.hosts.get(name)
        if host and host.is_open() != (host in self._open_hosts):
            self._has_news = True
        return self._kept_folders.on_beacon(name, beacon.keep_version, now_s)

    def on_store_answer(self, frame: Frame, now_s: float) -> Effects:
        if self._store.being_pinned():
            self._has_news = True
        return self._store.on_answer(frame, now_s)

    # Before the granting cycle.

    def before_granting(self, now_s: float) -> Effects:
        """Review the jobs' files, if that is due."""
        state = self._state
        self._has_news |= self.copies.take_news() | self._stagings.take_news()
        if not self._has_news and state.queue.version != self._queue_version:
            self._queue_version = state.queue.version
            state.queue.rescore(now_s)
            self._has_news = any(map(_key_of, state.queue.shapes.keys() - self._reviewed_shapes))
        self._has_just_reviewed = now_s >= self._review_at_s()
        if not self._has_just_reviewed:
            return Effects()
        self._reviewed_s = now_s
        self._has_news = False
        self._open_hosts = {host for host in state.hosts.values() if host.is_open()}
        effects = self._going_on.drop_served_copies()
        effects += self._going_on.give_up_lost_folders(now_s)
        effects += state.settle_backlog(now_s)
        effects += self._review(now_s)
        return effects

    def _review_at_s(self) -> float:
        keys = len(self.supplies) * (1 + len(self._open_hosts) // HOSTS_IN_A_THING)
        things = keys + len(self._state.files.with_copies)
        rest_s = REST_PER_THING_S * max(things - FEW_THINGS, 0)
        return self._reviewed_s + (rest_s if self._has_news else max(rest_s, REVIEW_EVERY_S))

    def _review(self, now_s: float) -> Effects:
        before = self.supplies
        self.supplies = {}
        dooms = {}
        for key, demand in self._demands(now_s).items():
            need = self._needs.of(demand.job, now_s)
            stagings = self._stagings_for(need, demand, now_s)
            widen_at_s = before[key].widen_at_s if key in before else now_s + WIDEN_S
            self.supplies[key] = Supply(need, stagings, widen_at_s)
            for host, staging in stagings.items():
                host.on_files(key, is_ready=staging is None or staging.is_ready)
            if need.doom:
                dooms[key] = need.doom
        self._reviewed_shapes = set(self._state.queue.shapes)
        for key, supply in before.items():
            still_there = self.supplies[key].stagings if key in self.supplies else {}
            for host in supply.stagings:
                if host not in still_there:
                    host.on_files(key, is_ready=False)
        self._stagings.drop_unwanted(now_s)
        stalled = {key for key, supply in self.supplies.items() if self._is_stalled(supply)}
        self._state.backlog.windows.set_stalled(stalled)
        return self._fail(dooms, now_s) if dooms else Effects()

    def _is_stalled(self, supply: Supply) -> bool:
        """Whether a host is away, too old or failing, so that the files may be long in coming."""
        stagings = supply.stagings.values()
        have_all_failed = bool(stagings) and all(each and each.error for each in stagings)
        return have_all_failed or self.has_stalled_copies(supply.need)

    def has_stalled_copies(self, need: Need) -> bool:
        """Whether one of the need's folders cannot be copied at present."""
        for request in need.uncopied:
            host = self._state.hosts.get(request.folder.host)
            copying = self.copies.progress(request)
            if not (host and host.is_live() and host.moves_files()) or (copying and copying.error):
                return True
        return False

    def _demands(self, now_s: float) -> dict[bytes, Demand]:
        """Return the jobs that wait for files, by key, in the queue's order.

        An elastic gang that may grow counts as a job for each rank that it lacks. A job that is
        moving wants its files on its new hosts and no others, even before it has stopped.
        """
        state, queue = self._state, self._state.queue
        demands: dict[bytes, Demand] = {}

        def add(job: Job, shape: Shape, jobs: int) -> None:
            if key := _key_of(shape):
                demand = demands.setdefault(key, Demand(job))
                free_shape = shape.with_files_anywhere()
                demand.jobs[free_shape] = demand.jobs.get(free_shape, 0) + jobs

        for job in (state.jobs[job_id] for job_id in sorted(state.moving.job_ids)):
            for booking in job.move.bookings if job.move else ():
                add(job, queue.shape_of(job)._replace(nodes=1).constrained(host=booking.host), 1)
        for job in queue.aside.values():
            if not job.move:
                add(job, queue.shape_of(job), 1)
        queue.rescore(now_s)
        for shape in queue.shapes_in_order():
            lanes = queue.shapes[shape]
            add(lanes[0].head, shape, sum(len(lane.entries) for lane in lanes))
        for job_id in sorted(state.elastic_gangs):
            gang = state.jobs[job_id]
            if (lacking := gang.spec.max_nodes - len(gang.staying())) > 0:
                add(gang, queue.shape_of(gang).one_more_rank(), lacking)
        return demands

    def _able_hosts(self, demand: Demand) -> set[str]:
        """Return the serving hosts that could run a rank of the jobs, if they had the files."""
        return {
            host.name
            for shape in demand.jobs
            for host, prospect in self._state.pool.prospects(shape).items()
            if prospect.ranks
        }

    def _stagings_for(self, need: Need, demand: Demand, now_s: float) -> dict[Host, Staging | None]:
        hosts = self._state.hosts
        requests = need.stages_for(sorted(self._able_hosts(demand)))
        return {
            hosts[name]: self._stagings.on(hosts[name], request, now_s) if request else None
            for name, request in requests.items()
        }

    def _fail(self, dooms: dict[bytes, str], now_s: float) -> Effects:
        """End the queued jobs whose files are gone for good."""
        state = self._state
        doomed = [
            (entry.job, dooms[key])
            for shape, lanes in state.queue.shapes.items()
            if (key := _key_of(shape)) and key in dooms
            for lane in lanes
            for entry in lane.entries
        ]
        effects = Effects()
        for job, why in reversed(doomed):
            when = "could not run again" if job.attempts else "never started"
            effects += state.finish(job, "failed", f"{when}: {why}", now_s, now_s)
        if doomed:
            effects += state.settle_backlog(now_s)
            self._has_news = True  # A sweep with a limit has queued its next jobs.
        return effects

    # After the granting cycle.

    def after_granting(self, now_s: float) -> Effects:
        """Move the files of the jobs that still wait, and send whatever is due."""
        effects = self._drop_unneeded_copies()
        if self._has_just_reviewed:
            self._has_just_reviewed = False
            wanted = []
            for key, demand in self._demands(now_s).items():
                if supply := self.supplies.get(key):
                    wanted += self._folders_to_copy(supply.need, demand)
                    self._stage(supply, demand, now_s)
                else:
                    self._has_news = True
            wanted += self._going_on.wanted_copies(now_s)
            wanted += self._early_inputs.wanted_copies(now_s)
            self.copies.want(wanted, now_s)
        effects += self.copies.send_what_is_due(now_s)
        effects += self._stagings.send_what_is_due(now_s)
        effects += self._store.send_what_is_due(now_s)
        effects.wake_at_s = min(effects.wake_at_s, max(self._review_at_s(), now_s))
        if not self._state.backlog.windows.is_settled():
            effects.wake_at_s = now_s  # The next step queues the jobs that were parked.
        return effects

    def _folders_to_copy(self, need: Need, demand: Demand) -> list[CopyFolder]:
        """Return the need's folders that some host which could run the jobs does not have."""
        if not need.uncopied:
            return []
        able = self._able_hosts(demand)
        return [
            request
            for request in need.uncopied
            if need.is_in_doubt or able - {request.folder.host} or self._is_leaving(request)
        ]

    def _is_leaving(self, request: CopyFolder) -> bool:
        host = self._state.hosts.get(request.folder.host)
        return host is not None and host.is_emptying()

    def _stage(self, supply: Supply, demand: Demand, now_s: float) -> None:
        if all(each is None or each.is_ready for each in supply.stagings.values()):
            return
        if any(each and each.is_downloading() for each in supply.stagings.values()):
            supply.widen_at_s = now_s + WIDEN_S
        is_time_to_widen = now_s >= supply.widen_at_s
        quotas = self._state.quotas
        for shape, jobs in demand.jobs.items():
            gpus = self._state.pool.gpu_count(shape)
            gpus_left = quotas.allowance(demand.job.user).max_gpus - quotas.in_use(demand.job.user)
            may_start = (
                jobs if gpus_left >= gpus * jobs or not gpus else max(int(gpus_left / gpus), 0)
            )
            widen = is_time_to_widen and may_start > 0
            self._stagings.choose(supply.stagings, shape, may_start, now_s, widen=widen)
        if is_time_to_widen:
            supply.widen_at_s = now_s + WIDEN_S

    def _drop_unneeded_copies(self) -> Effects:
        """Drop the copies of the ended jobs that no unfinished job needs any more."""
        effects = Effects()
        for job_id in self._state.files.take_unneeded():
            self._needs.forget(job_id)
            job = self._state.job(job_id)
            if job and job.state in FINAL_STATES and (job.copies or job.checkpoint_stands_in):
                effects += self._state.change_files(
                    job_folders.on_end(job)._replace(checkpoint_stands_in=False)
                )
                # Hosts may be marked as ready for these copies, so review before the next grant.
                self._reviewed_s = -inf
        return effects


def _key_of(shape: Shape) -> bytes | None:
    return shape.constraints.files if shape.constraints else None
