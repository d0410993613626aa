"""The cluster as the scheduler holds it in memory: its unfinished jobs and its hosts.

One fact shows in many places. A running job is in its hosts' leases, its user's quota, its sweep's
count and the queue order's memory. `ClusterState` keeps all those in step, and so it alone changes
its fields. Other files read them, and call the method that is named for what has happened. Each
such method returns the changes to journal, with the frames that may be sent once they are on disk.

A `Job` is a frozen record. To change one, a caller makes a new record and passes it to a method
here, which checks the change against the table in `job_phases.py`.

Jobs that have ended are not kept in memory. They are read from the `Archive`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from itertools import chain, islice
from typing import NamedTuple

from gpubus.messages import levels
from gpubus.messages.asking import JobEnded
from gpubus.messages.frames import Beacon, LeaseGrant
from gpubus.messages.hosts import Gpu, Inventory
from gpubus.messages.jobs import (
    Build,
    Elastic,
    Job,
    Lease,
    Meeting,
    PreemptionCause,
    Selection,
    State,
)
from gpubus.messages.limits import text_bytes
from gpubus.messages.members import PEOPLE, Roster
from gpubus.messages.outcomes import Metrics, Start
from gpubus.model import job_notes
from gpubus.model.choices import SchedulerConfig
from gpubus.model.effects import Effects, Send, note
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.placement import Place
from gpubus.services.scheduler.capacity.pool import Pool
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.health.monitor import HostHealth
from gpubus.services.scheduler.journal import changes
from gpubus.services.scheduler.journal.changes import Archive, Recovered
from gpubus.services.scheduler.journal.seals import Seals
from gpubus.services.scheduler.journal.siblings import LARGE_BYTES, LargeSpecs
from gpubus.services.scheduler.queue.backlog import SLICE_JOBS, Backlog
from gpubus.services.scheduler.queue.job_queue import JobQueue
from gpubus.services.scheduler.queue.large_gpus import LargeGpus
from gpubus.services.scheduler.queue.orders.base import OrderInputs
from gpubus.services.scheduler.queue.orders.prediction import RunTimePredictor
from gpubus.services.scheduler.queue.orders.registry import order_class
from gpubus.services.scheduler.queue.quotas import Quotas
from gpubus.services.scheduler.speeds.knowledge import SpeedKnowledge
from gpubus.services.scheduler.speeds.restarts import RestartCosts
from gpubus.services.scheduler.state import job_folders, lease_frames, notice_specs
from gpubus.services.scheduler.state.attempts import unstarted
from gpubus.services.scheduler.state.doubts import NO_ENVIRONMENT
from gpubus.services.scheduler.state.file_uses import FileUses
from gpubus.services.scheduler.state.job_phases import check_transition
from gpubus.services.scheduler.state.moving import MovingJobs
from gpubus.services.scheduler.state.origins import sealed_origin
from gpubus.services.scheduler.state.rollback import RollbackState
from gpubus.services.scheduler.state.sources import sources_for

_PriorityAndVlan = tuple[int, int | None]


class Watcher(NamedTuple):
    """A client that waits to hear how a job ends."""

    address: str
    quiet: bool  # As in a JobRequest.


def leases_counted(leases: Iterable[Lease]) -> list[changes.Change]:
    """Return the changes that keep the numbers of new leases from ever being used again."""
    return [changes.LeaseCounted(lease.host, lease.number) for lease in leases]


class ClusterState:
    """Owns the jobs and the hosts. Its public collections are read-only views of its own."""

    def __init__(
        self,
        config: SchedulerConfig,
        recovered: Recovered,
        archive: Archive,
        now_s: float,
        seals: Seals | None = None,
        speeds: SpeedKnowledge | None = None,
    ) -> None:
        """Build the state from a journal. A forecast's twin is given the real state's `speeds`."""
        self.config = config
        self.archive = archive
        self._last_accepted_id = recovered.last_job_id
        self.commits = recovered.mark.commits
        self.seals = seals  # With none, hosts are given no marks, and grants have no origins.
        self.rollback = RollbackState(self.is_gone)
        self.why_not_granting: str | None = None  # It is the reason of every job in the queue.

        # The unfinished jobs in the order of their ids, and the hosts in the order of their names.
        self._jobs: dict[int, Job] = {}
        self.jobs: Mapping[int, Job] = self._jobs
        self._hosts: dict[str, Host] = {}
        self.hosts: Mapping[str, Host] = self._hosts
        self._retired: dict[str, int] = {}  # The last lease number of each host that was dropped.
        self.retired: Mapping[str, int] = self._retired
        self._users_away: set[str] = set()  # Those whose runner on some host is not running.
        self._watchers: dict[int, tuple[Watcher, ...]] = {}
        self._large_specs = LargeSpecs()

        self.pool = Pool(config)
        self.quotas = Quotas(config)
        self.speeds = speeds or SpeedKnowledge(config, recovered)
        self._learns_speeds = speeds is None
        self.restarts = RestartCosts(config.move_times.unmeasured_start_s)
        self.predictor = RunTimePredictor(self.speeds)
        self.health = HostHealth(self._hosts, self._jobs, self.pool, self.predictor)
        inputs = OrderInputs(
            config=config, quotas=self.quotas, predictor=self.predictor, pool=self.pool
        )
        order = order_class(config)(inputs, recovered, now_s)
        self.queue = JobQueue(order, self._users_away)
        self.backlog = Backlog(self.queue, self._jobs)
        self.large_gpus = LargeGpus(self.queue, self.pool, self.quotas)
        self.moving = MovingJobs(self._hosts, self.quotas)

        # How many leases of preemptible jobs each host has, by the jobs' priority and own VLAN.
        self._preemptible: dict[_PriorityAndVlan, Counter[str]] = {}
        self.preemptible: Mapping[_PriorityAndVlan, Collection[str]] = self._preemptible
        # The ids of the elastic gangs that have leases.
        self._elastic_gangs: set[int] = set()
        self.elastic_gangs: Set[int] = self._elastic_gangs
        # The elastic gangs that were just granted. Their hosts are told once they have grown.
        self._unannounced_gangs: set[int] = set()
        self.unannounced_gangs: Set[int] = self._unannounced_gangs
        # When each gathering gang began to gather.
        self._gathering: dict[int, float] = {}
        self.gathering: Mapping[int, float] = self._gathering
        self.files = FileUses(self.job)
        self.pins = self.files.pins
        # The hosts and GPUs on which a job has run to its end, since the last granting cycle.
        self._just_freed: dict[tuple[Host, tuple[int, ...]], None] = {}
        self.just_freed: Collection[tuple[Host, tuple[int, ...]]] = self._just_freed
        # The jobs with `--notify` that have ended, and whose notices are not queued yet.
        self._pending_notices: list[Job] = []
        self.pending_notices: Sequence[Job] = self._pending_notices

        self.begin_batch()
        self.set_roster(recovered.roster)
        if recovered.recovery:
            self.rollback.store(recovered.recovery)
        self._recover(recovered, now_s)

    def _recover(self, recovered: Recovered, now_s: float) -> None:
        for known in recovered.hosts:
            host = Host(
                known.name,
                known.inventory,
                known.last_lease,
                self.pool,
                now_s,
                is_drained=known.name in recovered.draining,
                is_forgotten=known.name in recovered.forgotten or self.is_an_outsider(known.name),
            )
            self._add_host(host)
        for job in recovered.recent:
            self.predictor.learn(job)
            self.restarts.learn(job)
            self.large_gpus.on_submitted(job)
        dooms = {job_id: doom.why for doom in recovered.dooms for job_id in doom.job_ids}
        for job in recovered.unfinished:
            self.restarts.learn(job)
            if job.id in dooms:
                self.backlog.restore_doom(job, dooms[job.id])
            self.add_job(job, now_s)
        for host in list(self._hosts.values()):
            self.retire_if_forgotten(host)
        self.backlog.top_up_sweeps()
        self.queue.rescore(now_s)

    # Batches.

    def begin_batch(self) -> None:
        """Forget what the last batch added, since the archive has it now."""
        self._just_ended: dict[int, Job] = {}
        self._changed_after_end: dict[int, Job] = {}
        self._new_keys: dict[tuple[str, str], int] = {}
        self._keys_of_new: dict[int, str] = {}
        self._new_envs: dict[int, bytes] = {}

    def on_commit(self) -> None:
        self.commits += 1

    def settle_backlog(self, now_s: float) -> Effects:
        """Fail the jobs whose dependencies have failed, and theirs in turn. Top up the sweeps.

        This does one slice of each, and asks for another step if more is left.
        """
        effects = Effects()
        for job_id, why in islice(iter(self.backlog.pop_doomed, None), SLICE_JOBS):
            job = self._jobs[job_id]
            # One that an unreached host may be running stays held, and is doomed again later.
            if not (job.doubt and job.doubt.unreached):
                effects += self.finish(job, "failed", why, now_s, now_s)
        self.backlog.top_up_sweeps()
        if not self.backlog.is_settled():
            effects.wake_at_s = now_s
        return effects

    def on_granting_stopped(self, why: str | None) -> None:
        """Record why no job at all may be granted for now, or with None that they may be."""
        self.why_not_granting = why

    def end_cycle(self, now_s: float) -> None:
        """Close a granting cycle, leaving the queue in order for whoever lists it."""
        self._just_freed.clear()
        self.queue.rescore(now_s)

    # Looking things up.

    @property
    def last_job_id(self) -> int:
        """The highest id that is used up. New ids go on after those that a rollback has skipped."""
        return max(self._last_accepted_id, self.rollback.last_skipped_id)

    def job(self, job_id: int) -> Job | None:
        """Return the job, finished or not, or None if it is unknown or has been pruned."""
        if job := self._jobs.get(job_id) or self._just_ended.get(job_id):
            return job
        if job := self._changed_after_end.get(job_id):
            return job
        return next(self.archive.finished(Selection(ranges=((job_id, job_id),)), 0), None)

    def just_ended(self) -> Iterable[Job]:
        """Return the jobs that have ended in this batch, which the archive lacks."""
        return self._just_ended.values()

    def job_id_of(self, user: str, key: str) -> int | None:
        """Return the id of the job that the user submitted with this idempotency key."""
        return self._new_keys.get((user, key)) or self.archive.job_id_of(user, key)

    def knows_any(self, user: str, keys: list[str]) -> bool:
        """Whether the user has submitted a job with any of these keys."""
        is_new = any((user, key) in self._new_keys for key in keys)
        return is_new or self.archive.knows_any(user, keys)

    def key_of(self, job_id: int) -> str:
        """Return the idempotency key of a job that has not been pruned."""
        return self._keys_of_new.get(job_id) or self.archive.key_of(job_id) or ""

    def env_of(self, job_id: int) -> bytes | None:
        """Return the job's packed environment, or None if it has been erased."""
        return self._new_envs[job_id] if job_id in self._new_envs else self.archive.env_of(job_id)

    def may_move_jobs(self) -> bool:
        """Whether a preemptible job could ever be moved to a faster GPU."""
        return self.speeds.is_mixed and self.config.move_jobs

    def gpus_of(self, lease: Lease) -> float:
        """Return the lease's number of GPUs. A shared one counts as a fraction."""
        if not (share_bytes := lease.gpu_memory_bytes):
            return float(len(lease.gpus))
        free = self._hosts[lease.host].free
        return sum(free.fraction_of(gpu, share_bytes) for gpu in lease.gpus if gpu in free.gpus)

    def frame_for(self, job: Job, lease: Lease) -> Send:
        """Return the frame that tells a lease's host what to do with it: run it, or stop it."""
        if job.must_end(lease):
            return lease_frames.stop_frame(job, lease)
        return Send(lease.host, self._grant_for(job, lease))

    def _grant_for(self, job: Job, lease: Lease) -> LeaseGrant:
        inventory = self._hosts[lease.host].inventory
        env = notice_specs.environment_for(job.spec, self.env_of(job.id) or b"")
        sources = sources_for(job, lease, self.files) if job.spec.snapshot else ()
        account = self.account_of(job.user)
        grant = lease_frames.grant_for(job, lease, inventory, env, account, sources)
        is_admins = job.user in self._admin_names
        shared_paths = () if is_admins else self.config.shared_paths
        origin = b""
        if self.seals and levels.RECOVERY.is_known_at(inventory.known_level()):
            origin = sealed_origin(self.seals, job, lease, self.key_of(job.id), self.commits)
        return grant._replace(is_admins=is_admins, shared_paths=shared_paths, origin=origin)

    # Members and hosts.

    def set_roster(self, roster: Roster) -> None:
        self.roster = roster
        self._member_names = {member.name for member in roster.members}
        self._admin_names = {member.name for member in roster.members if member.role == "admin"}
        self.has_several_users = len({m.name for m in roster.members if m.role in PEOPLE}) > 1
        self._logins = {member.name: member.account for member in roster.members if member.account}
        for host in self._hosts.values():
            host.on_members(self._admin_names, self._logins)

    def account_of(self, user: str) -> str | None:
        """Return the Unix account that the user's invitation named, if it named one."""
        return self._logins.get(user)

    def is_an_outsider(self, name: str) -> bool:
        """Whether the roster lacks that name. A trace's replay has no roster, and no outsiders."""
        return bool(self._member_names) and name not in self._member_names

    def is_gone(self, name: str) -> bool:
        """Whether the admin has given up on that host, with `forget` or `revoke`."""
        host = self._hosts.get(name)
        if host and host.is_forgotten():
            return True
        return self.is_retired(name) or self.is_an_outsider(name)

    def register_host(self, name: str, inventory: Inventory, now_s: float) -> None:
        """Add a host. If one of its name was retired, its lease numbers go on from that one's."""
        self._add_host(Host(name, inventory, self._retired.pop(name, 0), self.pool, now_s))

    def add_copy_of(self, host: Host, now_s: float) -> None:
        """Add an empty copy of another state's host, for a forecast."""
        self._add_host(host.empty_copy(self.pool, now_s))
        if host.away:
            self._update_users_away()

    def on_beacon(self, host: Host, beacon: Beacon, now_s: float) -> None:
        away_before = host.away
        if host.on_beacon(beacon, now_s):
            self._note_gpus(host.name, host.inventory.gpus)
            for job_id in self._elastic_gangs.intersection(host.job_ids()):
                self._on_spare_ranks_changed(self._jobs[job_id])
        host.on_members(self._admin_names, self._logins)
        if host.away != away_before:
            self._update_users_away()
        self.health.on_beacon(host)

    def retire_if_forgotten(self, host: Host) -> None:
        """Drop a forgotten host, unless a job with failover still waits out its term there."""
        if host.is_forgotten() and not host.leases:
            self._retired[host.name] = self._hosts.pop(host.name).last_lease
            self._note_gpus(host.name, ())

    def is_retired(self, name: str) -> bool:
        return name in self._retired

    def erase_retired(self, name: str) -> Effects:
        """Erase what is left of a retired host, once its key has been revoked."""
        if self._retired.pop(name, None) is None:
            return Effects()
        return Effects(persist=[changes.HostRemoved(name)])

    def _add_host(self, host: Host) -> None:
        is_in_order = host.name > next(reversed(self._hosts), "")
        self._hosts[host.name] = host
        self._note_gpus(host.name, host.inventory.gpus)
        if not is_in_order:
            in_order = sorted(self._hosts.items())
            self._hosts.clear()
            self._hosts.update(in_order)

    def _note_gpus(self, host_name: str, gpus: Sequence[Gpu]) -> None:
        if self._learns_speeds:
            self.speeds.on_gpus(host_name, gpus)

    def _update_users_away(self) -> None:
        away = {user for host in self._hosts.values() for user in host.away}
        changed = self._users_away ^ away
        self._users_away ^= changed  # In place, because the queue reads the same set.
        for user in sorted(changed):
            self.queue.reshape(user)

    # Watchers.

    def watch(self, watcher: Watcher, job_ids: Iterable[int]) -> Effects:
        """Tell the watcher how each job ended, now or when it does. A pruned job is skipped."""
        effects = Effects()
        alone = (watcher,)  # A sweep's jobs all share this one tuple.
        for job_id in job_ids:
            if job_id in self._jobs:
                watchers = self._watchers.setdefault(job_id, alone)
                if watcher not in watchers:
                    self._watchers[job_id] = (*watchers, watcher)
            elif job := self.job(job_id):
                effects.send.append(Send(watcher.address, JobEnded(job=job)))
        return effects

    def is_watching(self, watcher: Watcher, job_id: int) -> bool:
        return watcher in self._watchers.get(job_id, ())

    # A job arrives.

    def accept(self, jobs: Sequence[tuple[str, Job]], env: bytes, now_s: float) -> Effects:
        """Queue new jobs, each with its key. Their ids must count on from `last_job_id`."""
        effects = Effects()
        are_large = bool(jobs) and text_bytes(jobs[0][1].spec) >= LARGE_BYTES
        for key, job in jobs:
            if are_large:
                job = self._large_specs.shared(job)
            self._last_accepted_id = job.id
            self._new_keys[job.user, key] = job.id
            self._keys_of_new[job.id] = key
            self._new_envs[job.id] = env
            self.add_job(job, now_s)
            effects.persist.append(changes.JobAdded(job, key, env))
            effects.notes.append(job_notes.queued(job))
        return effects

    def add_job(self, job: Job, now_s: float) -> None:
        """Take an unfinished job into memory as it stands, and journal nothing."""
        self._jobs[job.id] = job
        self.large_gpus.on_submitted(job)
        if job.spec.snapshot:
            self.files.add(job)
        if job.move:
            self.moving.on_job_changed(job)
        if job.state == "queued":
            self._recall_dependencies(job)
            self.backlog.add(job)
            if job.doubt:
                self.rollback.on_job_changed(job)
            return
        for lease in job.open_leases():
            self._hosts[lease.host].add_lease(job.id, lease)
        self._list_as_running(job)
        if not job.is_behind():
            self._begin_attempt(job, now_s)

    # The journal was rolled back.

    def _recall_dependencies(self, job: Job) -> None:
        """Tell the gate of a job in doubt how its jobs ended, as its doom may have been put off."""
        awaited = Selection(ranges=job.spec.after + job.spec.after_any) if job.doubt else None
        if awaited and awaited.ranges and not job.attempts:
            ended = chain(self._just_ended.values(), self.archive.finished(awaited, 0))
            self.backlog.dependencies.gate_of(job.spec, filter(awaited.matches, ended))

    def on_commits_heard(self, commits: int) -> None:
        """Count on from a commit of the lost history."""
        self.commits = max(self.commits, commits)

    def add_adopted(self, job: Job, key: str, now_s: float) -> Effects:
        """Take in a running job, as a new one with `key`, or in the place of a waiting one.

        This is a step of `adoption.adopt`.
        """
        if before := self._jobs.get(job.id):
            self.backlog.remove(before)
            job = job._replace(move=None)
            self.moving.on_job_changed(job)
            self.rollback.on_job_changed(job)
            if before.spec.snapshot:
                self.files.remove(before)
            effects = Effects(persist=[changes.JobChanged(job)])
        else:
            self._new_keys[job.user, key] = job.id
            self._keys_of_new[job.id] = key
            self._new_envs[job.id] = b""
            effects = Effects(persist=[changes.JobAdded(job, key, b"")])
            effects.notes.append(job_notes.queued(job))
        self.add_job(job, now_s)
        return effects

    def put_jobs_in_order(self) -> None:
        in_order = sorted(self._jobs.items())
        self._jobs.clear()
        self._jobs.update(in_order)

    # A job is granted, and starts.

    def grant(self, job: Job, shape: Shape, places: Sequence[Place], now_s: float) -> Effects:
        """Give a queued job a lease at each place. A gang gets all its leases at once."""
        leases = self.take_leases(job, shape, places)
        effects = Effects(persist=leases_counted(leases))
        if job.spec.max_nodes:
            host = places[0].host
            rendezvous = host.next_lease((), Shape(gpus=0))._replace(is_rendezvous=True)
            host.add_lease(job.id, rendezvous)
            effects.persist.append(changes.LeaseCounted(host.name, rendezvous.number))
            job = job._replace(elastic=Elastic(rendezvous=rendezvous))
            self._unannounced_gangs.add(job.id)
        effects += self._record_grant(job, leases, sum(map(self.gpus_of, leases)), now_s)
        effects += self._on_turn_come(self._jobs[job.id], now_s)
        return effects

    def grant_ahead(self, job: Job, lease: Lease, now_s: float) -> Effects:
        """Give a queued job a lease that waits on its host for another to end.

        Until then the job does not count against its user's limit.
        """
        self._hosts[lease.host].add_lease(job.id, lease)
        effects = self._record_grant(job, [lease], float(len(lease.gpus)), now_s)
        effects.persist.append(changes.LeaseCounted(lease.host, lease.number))
        return effects

    def grant_build(self, granted: Job, host: Host, environment: str) -> tuple[Build, Effects]:
        """Have a host build a queued job's environment.

        `granted` is the job as it was when it had a lease on that host, which has been handed back.
        """
        lease = host.take_build_lease()
        build = Build(
            job_id=granted.id,
            host=host.name,
            number=lease.number,
            attempt=granted.attempts,
            environment=environment,
        )
        effects = self.amend(self._jobs[granted.id].with_builds([build]))
        effects.persist += leases_counted([lease])
        returned = next(each for each in granted.leases if each.host == host.name)
        grant = lease_frames.as_a_build(self._grant_for(granted, returned), lease)
        effects.send.append(Send(host.name, grant))
        return build, effects

    def take_leases(self, job: Job, shape: Shape, places: Sequence[Place]) -> list[Lease]:
        """Take a lease at each place.

        The caller must go on to put them in the job's record, and to journal `leases_counted`.
        """
        leases = []
        for place in places:
            lease = place.host.next_lease(place.gpus, shape)
            place.host.add_lease(job.id, lease)
            leases.append(lease)
        return leases

    def announce_gangs(self) -> Effects:
        """Send the grants of the new elastic gangs, whose first sizes are settled."""
        effects = Effects()
        for job_id in sorted(self._unannounced_gangs & self._elastic_gangs):
            effects += self.update_and_tell(self._jobs[job_id])
        self._unannounced_gangs.clear()
        return effects

    def on_meeting_changed(self, job: Job, meeting: Meeting) -> Effects:
        """Tell a gathering gang's hosts the port of its meeting, or that all ranks may start."""
        if meeting.go:
            del self._gathering[job.id]
            self._on_spare_ranks_changed(job)
        return self.update_and_tell(job._replace(meeting=meeting))

    def skip_gathering(self, job: Job) -> Job:
        """Let a gang run at once. This is for a forecast, whose hosts never report."""
        job = job._replace(meeting=None)
        self._store(job)
        return job

    def on_started(self, job: Job, start: Start, at_s: float) -> Job:
        """Record the job's start in memory, unless one is known. Return the job as it now is."""
        if job.started_at is None:
            job = job._replace(started_at=max(at_s, job.granted_at or 0), start=start)
            self._store(job)
        return job

    def on_progress(self, job: Job, metrics: Metrics, now_s: float) -> Effects:
        """Learn from the pace, the time left and the start-up that a running job reports."""
        is_news = bool(metrics.steps_per_s and self.speeds.on_pace(job, metrics.steps_per_s))
        if self.predictor.on_progress(job, metrics.left_s, now_s):
            is_news = True
        if is_news:
            self.queue.order.on_prediction_changed(job)
        if restart := self.restarts.on_progress(job, metrics, now_s):
            job = job._replace(restart=restart)
            self.restarts.learn(job)
            return self.update(job)
        return Effects()

    def _record_grant(
        self, job: Job, leases: list[Lease], gpu_count: float, now_s: float
    ) -> Effects:
        self.backlog.remove(job)
        address = self._hosts[leases[0].host].inventory.address
        if job.spec.snapshot:
            job = job_folders.on_grant(job, [self._hosts[lease.host] for lease in leases])
        job = job._replace(
            state="running",
            attempts=job.attempts + 1,
            leases=tuple(leases),
            granted_at=now_s,
            term_s=self.config.failover_term_s if job.spec.failover else None,
            meeting=Meeting(address=address) if job.spec.gang else None,
            gpu_count=gpu_count,
            gpu_models=self._models_of(job, leases),
            outputs=None,  # An attempt that resumes counts the whole folder again.
        )
        self._list_as_running(job)
        return self.update(job) if job.elastic else self.update_and_tell(job)

    def _models_of(self, job: Job, leases: Iterable[Lease]) -> tuple[str, ...]:
        """Return the models of the leases' GPUs, the slowest for the job first."""
        models = {
            self._hosts[lease.host].free.gpus[gpu].model_name()
            for lease in leases
            for gpu in lease.gpus
        }
        if len(models) < 2:
            return tuple(models)
        return tuple(model for model in reversed([*self.speeds.of(job).speeds]) if model in models)

    def _on_turn_come(self, job: Job, now_s: float) -> Effects:
        """Begin the attempt of a job whose GPUs are its own now, and tell its watchers."""
        self._begin_attempt(job, now_s)
        effects = Effects()
        for lease in job.leases:
            effects.notes.append(job_notes.granted(job, lease))
        effects.send += self.notices_of_grant(job)
        return effects

    def notices_of_grant(self, job: Job, *, is_handed_back: bool = False) -> list[Send]:
        """Return the frames that tell the job's watchers of its grant."""
        return [
            Send(watcher.address, lease_frames.public_grant(job, is_handed_back=is_handed_back))
            for watcher in self._watchers.get(job.id, ())
            if not watcher.quiet
        ]

    # A job changes.

    def update(self, job: Job) -> Effects:
        """Store and journal a job's new record, where the change affects nothing else."""
        self._store(job)
        return Effects(persist=[changes.JobChanged(job)])

    def update_and_tell(self, job: Job) -> Effects:
        """Do as `update` does, and tell each of the job's hosts what it should now be doing."""
        effects = self.update(job)
        for lease in job.open_leases():
            effects.send.append(self.frame_for(job, lease))
        if job.must_stop():
            self._refresh_hosts_of(job)  # An eviction may count on the job's room now.
        return effects

    def amend(self, job: Job) -> Effects:
        """Replace a job with one that has other options, or that is held or released."""
        before = self._jobs[job.id]
        if job.state == "queued":
            self._recall_dependencies(before)
            self.backlog.replace(before, job)
            return self.update(job)
        self._unlist_as_running(before)
        self._list_as_running(job)
        self._refresh_hosts_of(job)
        has_new_time_limit = job.spec.time_s != before.spec.time_s
        return self.update_and_tell(job) if has_new_time_limit else self.update(job)

    def change_files(self, job: Job) -> Effects:
        """Replace a job, in any state, with one that has other copies or checkpoints."""
        if job.id in self._jobs:
            return self.amend(job) if job.state == "queued" else self.update(job)
        return self.change_ended(job)

    def change_ended(self, job: Job) -> Effects:
        """Journal a new record of a job that has ended."""
        before = self.job(job.id)
        assert before is not None
        self.files.on_changed_after_end(before, job)
        if job.id in self._just_ended:
            self._just_ended[job.id] = job
        else:
            self._changed_after_end[job.id] = job
        return Effects(persist=[changes.JobChanged(job)])

    def resize(self, job: Job, now_s: float) -> Effects:
        """Replace a running elastic gang with one that has other ranks."""
        before = self._jobs[job.id]
        self._unlist_as_running(before)
        self._list_as_running(job)
        self.quotas.charge(job.user, job.gpus_held() - before.gpus_held())
        self._count_slots(job)
        effects = self.update(job)
        effects.persist += self.queue.order.on_resize(job, now_s)
        self._on_spare_ranks_changed(job)
        return effects

    def _store(self, job: Job) -> None:
        before = self._jobs[job.id]
        check_transition(before, job)
        self._jobs[job.id] = job
        if job.doubt or before.doubt:
            self.rollback.on_job_changed(job)
        if job.spec.snapshot:
            self.files.on_changed(before, job)
        if job.move or before.move:
            self.moving.on_job_changed(job)

    # A job stops.

    def cancel(self, job: Job, by: str, now_s: float) -> Effects:
        """End a job at once if nothing of it can be running, and otherwise ask it to stop."""
        job = job._replace(cancelled_by=job.cancelled_by or by)
        if job.state == "queued" or job.is_gathering():
            when = "while it waited to run again" if job.earlier else "before it started"
            return self.finish(job, "cancelled", f"cancelled by {by} {when}", now_s, now_s)
        return self.update_and_tell(job)

    def preempt(
        self, job: Job, for_id: int, now_s: float, cause: PreemptionCause = "room"
    ) -> Effects:
        """Ask a job to stop for the sake of the job `for_id`, and to go on later."""
        stopping = job._replace(preempted_for=for_id, preemption_cause=cause, preempted_at=now_s)
        if job.is_gathering():
            return self.requeue(job, unstarted(job), stopping.why_preempted(), now_s)
        effects = self.update_and_tell(stopping)
        effects.notes.append(note("job_preempted", job=job.id, by=for_id, cause=cause))
        return effects

    def close_lease(self, job: Job, lease: Lease) -> Job:
        """Free a lease of which no process is alive, and return the job without it.

        The caller must pass that job on to another method, which stores it.
        """
        self._hosts[lease.host].release(lease.number)
        if job.elastic and lease.is_rendezvous:
            return job._replace(elastic=job.elastic._replace(has_rendezvous=False))
        return job._replace(done_on=(*job.done_on, job.leases.index(lease)))

    def abandon_rank(self, job: Job, lease: Lease) -> Job:
        """Do as `close_lease` does, for a rank that may be alive. Its lease becomes a stray."""
        self._hosts[lease.host].make_stray(job.id, job.user, lease)
        return job._replace(done_on=(*job.done_on, job.leases.index(lease)))

    def on_gpus_freed(self, host: Host, gpus: tuple[int, ...]) -> None:
        """Note GPUs on which a job has run to its end, so that more may be granted ahead there."""
        self._just_freed[host, gpus] = None

    def requeue(self, job: Job, again: Job, why: str | None, now_s: float) -> Effects:
        """Put a job back in the queue as `again`, which a function of `attempts.py` has made.

        A job that may have run again before a rollback is held there. One that was adopted with no
        environment ends instead, unless a host may yet show that it has had another attempt.
        """
        if again.lacks_environment and not (again.doubt and again.doubt.unreached):
            reason = f"{why}; {NO_ENVIRONMENT}" if why else NO_ENVIRONMENT
            return self.finish(job, "failed", reason, now_s, now_s)
        effects = self.take_back(job, again, now_s)
        if again.doubt:
            effects += self.amend(again._replace(held=True))
        ran_s = again.earlier_s - job.earlier_s
        effects.notes.append(note("job_requeued", job=job.id, reason=why, ran_s=ran_s))
        return effects

    def take_back(self, job: Job, again: Job, now_s: float) -> Effects:
        """Undo a job's grant, and queue it as `again`."""
        effects = self._stop_running(job, now_s, now_s)
        self.backlog.add(again)
        effects += self.update(again)
        return effects

    def finish(
        self, job: Job, state: State, reason: str | None, at_s: float, now_s: float
    ) -> Effects:
        """End a job for good, as of `at_s`, and tell its watchers."""
        if job.state == "queued":
            assert state in ("cancelled", "failed"), f"job {job.id}: queued to {state}"
            self.backlog.remove(job)
            effects = Effects()
        else:
            effects = self._stop_running(job, at_s, now_s)
        job = job._replace(state=state, reason=reason, finished_at=max(at_s, job.submitted_at))
        if job.copies or job.checkpoints:
            job = job_folders.on_end(job)
        if job.move:
            job = job._replace(move=None)
        effects += self.update(job)
        self._remove_job(job)
        if job.spec.notify:
            self._pending_notices.append(job)
        for watcher in self._watchers.pop(job.id, ()):
            effects.send.append(Send(watcher.address, JobEnded(job=job)))
        effects.notes.append(job_notes.ended(job))
        return effects

    def take_pending_notices(self) -> list[Job]:
        """Return the ended jobs that await their notices, and forget them."""
        jobs = list(self._pending_notices)
        self._pending_notices.clear()
        return jobs

    def _stop_running(self, job: Job, at_s: float, now_s: float) -> Effects:
        """Undo a grant. Any lease that is still open becomes a stray, and is told to stop."""
        stored = self._jobs[job.id]
        effects = Effects()
        self._unlist_as_running(stored)
        for lease in job.open_leases():
            self._hosts[lease.host].make_stray(job.id, job.user, lease)
            effects.send.append(lease_frames.stop_frame(job, lease))
        first = job.leases[0]
        if stored.is_behind():
            if job.started_at:  # It has run, so the report of the job before it is late.
                effects.notes.append(job_notes.granted(job, first))
            return effects
        effects.persist += self._end_attempt(stored, now_s)
        if self._learns_speeds:
            effects.persist += self.speeds.on_attempt_over(job)
        host = self._hosts.get(first.host)
        if host and not job.spec.gang and host.count_granted_ahead(first.gpus):
            effects += self._promote_next(host, first.gpus, at_s, now_s)
        return effects

    def _promote_next(
        self, host: Host, gpus: tuple[int, ...], at_s: float, now_s: float
    ) -> Effects:
        """Give GPUs that came free at `at_s` to the first job that was granted ahead on them."""
        promoted = host.promote_next(gpus)
        job = self._jobs[promoted.job_id]
        job = job._replace(leases=(promoted.lease,), granted_at=max(at_s, job.granted_at or 0))
        effects = self.update(job)
        effects += self._on_turn_come(job, now_s)
        return effects

    # Keeping the counts and caches in step.

    def _remove_job(self, job: Job) -> None:
        self._just_ended[job.id] = self._jobs.pop(job.id)
        self.predictor.learn(job)
        self.backlog.on_end(job)
        if job.spec.snapshot:
            self.files.remove(job)

    def _begin_attempt(self, job: Job, now_s: float) -> None:
        if job.is_gathering():
            self._gathering[job.id] = now_s
        self.quotas.charge(job.user, job.gpus_held())
        self._count_slots(job)
        self.moving.on_attempt_begun(job)
        self.queue.order.on_start(job, now_s)

    def _count_slots(self, job: Job) -> None:
        if not job.spec.gpus and not notice_specs.is_a_notice(job.spec):
            self.quotas.set_slots(job, [lease.host for lease in job.open_ranks()])

    def _end_attempt(self, job: Job, now_s: float) -> list[changes.Change]:
        self._gathering.pop(job.id, None)
        self.predictor.on_attempt_over(job)
        self.restarts.on_attempt_over(job)
        self.moving.on_attempt_over(job)
        self.quotas.charge(job.user, -job.gpus_held())
        if not job.spec.gpus:
            self.quotas.set_slots(job, ())
        return self.queue.order.on_stop(job, now_s)

    def _list_as_running(self, job: Job) -> None:
        self.backlog.join_sweep(job)
        if job.elastic:
            self._elastic_gangs.add(job.id)
            self.queue.note_paths_of(job)
        if job.spec.preemptible:
            hosts = self._preemptible.setdefault((job.spec.priority, job.own_vlan), Counter())
            hosts.update(lease.host for lease in job.leases)

    def _unlist_as_running(self, job: Job) -> None:
        self.backlog.leave_sweep(job)
        self._elastic_gangs.discard(job.id)
        if job.spec.preemptible:
            key = (job.spec.priority, job.own_vlan)
            hosts = self._preemptible[key]
            for lease in job.leases:  # A Counter's own subtraction would visit every host.
                hosts[lease.host] -= 1
                if not hosts[lease.host]:
                    del hosts[lease.host]
            if not hosts:
                del self._preemptible[key]

    def _on_spare_ranks_changed(self, job: Job) -> None:
        if job.elastic:
            self._refresh_hosts_of(job)

    def _refresh_hosts_of(self, job: Job) -> None:
        """Drop the pool's cached answers about the job's hosts, as some depend on the job."""
        for lease in job.open_leases():
            self.pool.on_leases_changed(self._hosts[lease.host])
