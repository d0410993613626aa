"""Sentences that say why a job waits, or what is unusual about one that runs.

A waiting job gets the first of these reasons that applies:

1. It is not in the queue: it is held, waits for other jobs, or its sweep is full.
2. It waits for its victims to stop, or for its user's limit on GPUs or on slots.
3. Something other than jobs is in its way, such as a silent host, a blocked GPU, the build of
   its environment, or files that have yet to be copied.
4. Room is short, for it or for the job that it is behind.
"""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

from gpubus.messages.jobs import Job, Pause
from gpubus.model.text import some_of
from gpubus.model.units import counted, format_duration, format_size
from gpubus.services.scheduler.builds.builds import Builds
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.shape import Shape, Spot
from gpubus.services.scheduler.explain.describe import describe_host, describe_shape
from gpubus.services.scheduler.explain.why_files import FilesWait, why_files
from gpubus.services.scheduler.files.logistics import Logistics
from gpubus.services.scheduler.granting.cycle import GrantingCycle
from gpubus.services.scheduler.granting.reservations import Reservation
from gpubus.services.scheduler.lifecycle.elastic import heard_leases
from gpubus.services.scheduler.lifecycle.liveness import fence_s
from gpubus.services.scheduler.lifecycle.metrics import with_latest_metrics, with_latest_usage
from gpubus.services.scheduler.queue.lanes import LaneKey
from gpubus.services.scheduler.state import user_limits
from gpubus.services.scheduler.state.attempts import unstarted
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.job_phases import phase_of

MOST_BLOCKAGES_NAMED = 4
_FOLDER_OUT_OF_SIGHT = (
    "waiting for the machine that it was submitted on: it runs in place, and no host is on that "
    "machine or shares its folder. Join that machine as a host, or cancel the job and submit it "
    "again from where its files are now"
)


class _Wait(NamedTuple):
    """Why the jobs of one shape wait."""

    first_id: int | None  # The job that the others are behind, if there is one.
    reason: str  # Why that job waits, or else why they all do.


class Explainer:
    """Describes jobs as they stand at one instant. Reasons are worked out only when asked."""

    def __init__(
        self,
        state: ClusterState,
        cycle: GrantingCycle,
        logistics: Logistics,
        builds: Builds,
        starts_at: Mapping[int, float],
        now_s: float,
    ) -> None:
        self._state = state
        self._pool = state.pool
        self._reservations = cycle.reservations
        self._limited = cycle.limited
        self._logistics = logistics
        self._builds = builds
        self._starts_at = starts_at
        self._now_s = now_s
        self._files_waits: dict[Shape, FilesWait | None] = {}
        self._waits: dict[Shape, _Wait] = {}
        # By the job's user, its shape, and how many ancestors it has.
        self._kept_slots: dict[tuple[str, Shape, int], str | None] = {}

    def describe(self, job: Job) -> Job:
        """Return the job as a user is shown it, with a reason. This record is never stored."""
        if job.state == "queued":
            return self._describe_waiting(job)
        if job.state == "running":
            return self._describe_running(job)
        return job

    def _describe_running(self, job: Job) -> Job:
        hosts = self._state.hosts
        job = with_latest_usage(self._state, with_latest_metrics(self._state, job))
        if silent := [lease for lease in job.open_leases() if hosts[lease.host].is_silent()]:
            fact = f"its host {silent[0].host} is silent"
            if (
                job.elastic
                and not job.must_stop()
                and not any(lease.is_rendezvous for lease in silent)
                and len(heard_leases(self._state, job)) >= job.spec.nodes
            ):
                return job._replace(reason=f"{fact}, and the rest go on")
            reason = f"{fact}, and it may still be running{_what_follows_silence(job)}"
            return job._replace(state="unknown", reason=reason)
        match phase_of(job):
            case "granted_ahead":
                reason = f"due to start on {job.leases[0].host} shortly"
                return unstarted(job)._replace(reason=reason)
            case "gathering":
                return job._replace(reason="gathering its ranks")
            case "preempted":
                return job._replace(reason=f"stopping: {job.why_preempted()}")
            case "stopping" if job.cancelled_by:
                return job._replace(reason=f"stopping: cancelled by {job.cancelled_by}")
            case "stopping":
                return job._replace(reason=f"stopping: {job.culprit()}it failed")
        return job._replace(reason=None)

    def _describe_waiting(self, job: Job) -> Job:
        shape = self._state.queue.shape_of(job)
        if job.move:
            files = self._why_files(job, shape)
            detail = f": {files.reason}" if files and files.reason else ""
            return job._replace(reason=f"moving {job.move.in_words()}{detail}", blocked=True)
        why = self._state.backlog.why_not_queued(job) or self._why_not_tried(job, shape)
        is_blocked = True
        if not why and job.environment_key:
            job = job.with_builds(self._builds.awaited_by(job))
            why = self._why_not_built(job, shape)
        if not why:
            files = self._why_files(job, shape)
            is_blocked = files is not None and files.is_blocked
            if files and files.reason and not self._pool.is_worth_waiting_for(shape):
                why = files.reason
            else:
                why = self._why_barred(job, shape) or self._why_no_room(job, shape)
                if files and files.reason:
                    why += f"; {files.reason}"
        if job.pause and job.paused_until() is not None and not job.held:
            why = f"{_describe_pause(job.pause, self._now_s)}; {why}"
        elif job.setback:
            why += f" (attempt {job.attempts}: {job.setback})"
        start_at = None if job.held else self._starts_at.get(job.id)
        return job._replace(reason=why, blocked=is_blocked, expected_start_at=start_at)

    def _why_not_built(self, job: Job, shape: Shape) -> str | None:
        """Return what the job's environment has to do with its wait, if anything."""
        if builds := self._builds.awaited_by(job):
            return f"building its environment on {some_of([build.host for build in builds])}"
        pool = self._pool
        is_only_obstacle = not pool.is_worth_waiting_for(shape) and pool.is_worth_waiting_for(
            shape.constrained(environment=b"")
        )
        if not is_only_obstacle:
            return None
        if failed_on := self._builds.failed_hosts_of(job):
            return f"its build on {some_of(failed_on)} failed, and it waits for another"
        return "waiting for its turn to build its environment"

    def _why_files(self, job: Job, shape: Shape) -> FilesWait | None:
        if job.is_tied():
            return why_files(self._state, self._logistics, job, shape)
        if shape not in self._files_waits:
            self._files_waits[shape] = why_files(self._state, self._logistics, job, shape)
        return self._files_waits[shape]

    def _why_barred(self, job: Job, shape: Shape) -> str | None:
        """Return why the job is kept from room that is free, if it is."""
        steering = self._state.health.steering
        barred = steering.shape_for(job, shape).barred
        offers = self._pool.offers(shape).values() if barred else ()
        for offer in offers:
            for gpu in (None, *offer.gpus):
                if (spot := Spot(offer.host_name, gpu)) in barred:
                    what = "host" if gpu is None else "GPU"
                    return f"waiting for another {what}: {steering.why_barred(job, spot)}"
        return None

    def _why_no_room(self, job: Job, shape: Shape) -> str:
        if shape not in self._waits:
            self._waits[shape] = self._explain(shape)
        wait = self._waits[shape]
        if wait.first_id in (None, job.id):
            return wait.reason
        return f"behind job {wait.first_id}, which is {wait.reason}"

    def _why_not_tried(self, job: Job, shape: Shape) -> str | None:
        """Return why a walk of the queue leaves the job out, if it does."""
        if job.id in self._state.queue.aside:
            return "waiting for the jobs that it preempts to stop"
        if not shape.gpus:
            return self._why_no_slot(job, shape)
        key = LaneKey(job.user, shape, job.spec.priority)
        if not self._is_limited(key):
            return None
        quotas = self._state.quotas
        most = counted(int(quotas.allowance(job.user).max_gpus), "GPU")
        if quotas.may_have(job.user, self._pool.gpu_count(shape)):
            return f"behind job {self._limited[key]}, within its owner's limit of {most}"
        return (
            f"waiting within its owner's limit of {most}: {quotas.in_use(job.user):.3g} in use; "
            f"the admin can raise {quotas.setting_of(job.user, 'max_gpus')}"
        )

    def _why_no_slot(self, job: Job, shape: Shape) -> str | None:
        """Return why a job without a GPU may not have a slot, if its owner's others are why."""
        state = self._state
        if user_limits.is_at_slot_limit(state, job, shape.nodes):
            most = counted(int(state.quotas.allowance(job.user).max_cpu_jobs), "job")
            return (
                f"waiting within its owner's limit of {most} without a GPU; "
                f"the admin can raise {state.quotas.setting_of(job.user, 'max_cpu_jobs')}"
            )
        if not self._has_room(shape):
            return None
        key = (job.user, shape, len(job.ancestors))
        if key not in self._kept_slots:
            self._kept_slots[key] = self._why_slot_is_kept(job, shape)
        return self._kept_slots[key]

    def _why_slot_is_kept(self, job: Job, shape: Shape) -> str | None:
        offers = self._pool.best_offers(shape)
        allowed = user_limits.without_kept_slots(self._state, job, offers)
        if allowed == offers or sum(offer.ranks for offer in allowed) >= shape.nodes:
            return None
        host = next(offer.host for offer in offers if offer not in allowed)
        return (
            f"waiting for room: {host.name} runs {counted(host.inventory.cpu_jobs, 'job')} without "
            "a GPU at most, and keeps the last slot for other users; "
            "the admin can raise its cpu_jobs"
        )

    def _lacks_a_slot(self, job: Job, shape: Shape) -> bool:
        return not shape.gpus and self._why_no_slot(job, shape) is not None

    def _is_limited(self, key: LaneKey) -> bool:
        may_have = self._state.quotas.may_have(key.user, self._pool.gpu_count(key.shape))
        return key in self._limited or (key.shape.gpus > 0 and not may_have)

    def _explain(self, shape: Shape) -> _Wait:
        if obstacle := self._obstacle(shape):
            return _Wait(None, obstacle)
        job_id, its_shape = self._first_in_the_way(shape)
        return _Wait(job_id, self._with_hosts_set_aside(self._shortage(its_shape), shape))

    def _with_hosts_set_aside(self, reason: str, shape: Shape) -> str:
        """Return the reason, followed by the set-aside hosts that could otherwise run the shape."""
        hosts = self._state.hosts.values()
        able = [h for h in hosts if h.is_set_aside() and not h.is_open() and h.ranks_ever(shape)]
        if len(able) > 1:
            return f"{reason}; {some_of([host.name for host in able])} are set aside"
        return f"{reason}; {able[0].name} is set aside: {able[0].reason()}" if able else reason

    def _first_in_the_way(self, shape: Shape) -> tuple[int | None, Shape]:
        """Return the id and shape of the job that this shape waits behind, or None and itself."""
        queue, pool = self._state.queue, self._pool

        def competes(other: Shape) -> bool:
            return (other.gpus > 0) == (shape.gpus > 0) and pool.is_worth_waiting_for(other)

        if self._has_room(shape):  # So the room must be reserved.
            against = list(self._reservations_against(shape))
            in_its_queue = [each for each in against if competes(each.shape)]
            found = in_its_queue or [each for each in against if not each.shape.gpus]
            return (found[0].job_id, found[0].shape) if found else (None, shape)
        rivals = queue.shapes_in_order() if queue.order.is_strict else [shape]
        for other in rivals:
            if competes(other) and pool.prospects(other).keys() >= pool.prospects(shape).keys():
                for lane in queue.shapes[other]:
                    if not (self._is_limited(lane.key) or self._lacks_a_slot(lane.head, other)):
                        return lane.head.id, other
        return None, shape

    def _reservations_against(self, shape: Shape) -> Iterator[Reservation]:
        """Yield the reservations for other shapes, on hosts that have room for this one."""
        offers = self._pool.offers(shape)
        for reservation in self._reservations:
            if reservation.shape != shape and any(map(reservation.covers, offers)):
                yield reservation

    def _has_room(self, shape: Shape) -> bool:
        return self._pool.islands.enough(self._pool.offers(shape), Host.ranks_now, shape)

    def _obstacle(self, shape: Shape) -> str | None:
        """Return why the shape could not start even if every other job were gone, if it is so."""
        if self._pool.is_worth_waiting_for(shape):
            return None
        hosts = self._state.hosts
        constraints = shape.constraints
        if self._has_lost_its_machine(shape):
            return _FOLDER_OUT_OF_SIGHT
        if shape.nodes > 1:
            suited = [host for host in hosts.values() if host.is_open() and host.suits(shape)]
            shortage = f"waiting for {describe_shape(shape)}: too few such hosts are serving"
            return self._with_hosts_set_aside(_with_blockages(shortage, suited, shape), shape)
        able = [host for host in hosts.values() if host.ranks_ever(shape)]
        if not able:
            return f"waiting for {describe_host(shape)}"
        serving = [host for host in able if host.is_open()]
        if not serving:
            host = next((host for host in able if host.is_set_aside()), able[0])
            if host.is_set_aside():
                return f"waiting for {host.name}, which is set aside: {host.reason()}"
            condition = "draining" if host.is_live() else "silent"
            reason = f"waiting for {host.name}, which is {condition}"
            if self._is_tied_to_its_folder(shape):
                reason += ": it runs in place, and no host that is serving has its folder"
            return reason
        if constraints and (away := [host for host in serving if constraints.away in host.away]):
            return f"waiting for its owner's runner on {away[0].name}: `gpubus up` there starts it"
        if blockages := _blockages(serving) or _outside_memory(serving, shape):
            return f"waiting for {describe_shape(shape)}: {blockages}"
        return f"waiting for {serving[0].name} to say whether it has the job's paths"

    def _is_tied_to_its_folder(self, shape: Shape) -> bool:
        """Whether the job runs in place, and a host that is serving lacks only its folder."""
        if shape.constraints is None or shape.constraints.machine is None:
            return False
        elsewhere = shape.anywhere()
        return any(h.is_open() and h.ranks_ever(elsewhere) for h in self._state.hosts.values())

    def _has_lost_its_machine(self, shape: Shape) -> bool:
        """Whether the job runs in place, and hosts could run it if only they saw its folder."""
        constraints = shape.constraints
        hosts = self._state.hosts.values()
        if constraints is None or any(h.sees_folder(constraints, if_unknown=True) for h in hosts):
            return False
        return self._pool.islands.enough(hosts, Host.ranks_ever, shape.anywhere())

    def _shortage(self, shape: Shape) -> str:
        """Return what the shape lacks, on the host that is nearest to having room for it."""
        if self._has_room(shape):
            if reservation := next(self._reservations_against(shape), None):
                return f"waiting for room kept for job {reservation.job_id}"
            return "about to start"
        prospects = self._pool.prospects(shape)
        hosts = [host for host in prospects if prospects[host].ranks]
        hosts.sort(key=lambda host: host.name)
        if shape.nodes > 1 or not hosts:
            ready = self._pool.islands.most(hosts, Host.ranks_now, shape)
            return f"waiting for {describe_shape(shape)}: {ready} of them free"
        best = min(hosts, key=lambda host: host.free.shortfall(shape, 1, prospects[host].gpus))
        return _with_blockages(f"waiting for {_lack(best, shape)}", hosts, shape)


def _lack(host: Host, shape: Shape) -> str:
    """Return the first thing that the host has too little of for one rank."""
    free = host.free
    resources = shape.resources
    if not shape.gpus and free.cpu_jobs < 1:
        limit = counted(host.inventory.cpu_jobs, "job")
        return f"room: {host.name} runs {limit} without a GPU at most"
    if (free_gpus := len(free.gpus_for(shape))) < shape.gpus:
        gpus = host.bare.gpus_for(shape)
        if resources.gpu_memory_bytes and shape.gpus == 1:
            most = format_size(max(0, *(free.left_bytes[gpu] for gpu in gpus)))
            why = f"{describe_shape(shape)}: {most} free on {host.name}"
            if exclusive := [gpu for gpu in gpus if free.gpus[gpu].exclusive]:
                why += f", whose GPU {exclusive[0]} is in exclusive compute mode and is not shared"
            return why
        return f"{describe_shape(shape)}: {free_gpus} of {len(gpus)} free on {host.name}"
    if free.memory_bytes < resources.memory_bytes:
        left = format_size(max(free.memory_bytes, 0))
        return f"{format_size(resources.memory_bytes)} of memory: {left} unreserved on {host.name}"
    return f"{resources.cpus:g} CPUs: {max(free.millicpus, 0) / 1000:g} unreserved on {host.name}"


def _describe_pause(pause: Pause, now_s: float) -> str:
    if pause.ends_at <= now_s:
        return f"first in the queue, since its pause for job {pause.for_id} is over"
    left = format_duration(ceil(pause.ends_at - now_s))
    return f"paused for job {pause.for_id}, and first in the queue in {left} at the latest"


def _what_follows_silence(job: Job) -> str:
    if job.cancelled_by:
        return "; it is cancelled when the host returns"
    if job.term_s:
        return f"; it starts elsewhere after {format_duration(fence_s(job))} of silence"
    return ""


def _with_blockages(reason: str, hosts: list[Host], shape: Shape) -> str:
    """Return the reason, followed by the hosts' blocked GPUs if the shape needs a GPU."""
    blockages = _blockages(hosts) if shape.gpus else ""
    return f"{reason}; {blockages}" if blockages else reason


def _blockages(hosts: list[Host]) -> str:
    blockages = [blockage for host in hosts for blockage in host.blockages()]
    return "; ".join(blockages[:MOST_BLOCKAGES_NAMED])


def _outside_memory(hosts: list[Host], shape: Shape) -> str | None:
    """Name memory in outsiders' use that is too little to block a GPU, and yet stops a share."""
    if not shape.resources.gpu_memory_bytes:
        return None
    for host in hosts:
        for gpu in host.bare.gpus_for(shape):
            if outside_bytes := host.bare.shareable_bytes[gpu] - host.idle.shareable_bytes[gpu]:
                size = format_size(outside_bytes)
                return f"on {host.name}, {size} of GPU {gpu} is in use outside gpubus"
    return None
