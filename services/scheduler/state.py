"""The scheduler's memory, and the only moves that change a job.

Each move returns the change to journal together with the frames that may follow it.
"""

from collections.abc import Collection
from math import inf

from gpubus.messages.frames import JobEnded, JobRequest, LeaseGrant, StopLease
from gpubus.messages.jobs import Job, Lease, Selection, State
from gpubus.model import job_notes
from gpubus.model.effects import Effects, Send, note
from gpubus.services.scheduler.changes import (
    Archive,
    JobAdded,
    JobChanged,
    LeaseCounted,
    Snapshot,
)
from gpubus.services.scheduler.hosts import Host, Shape
from gpubus.services.scheduler.policies import QueueOrder
from gpubus.services.scheduler.queue import Queue

# `unknown` is not stored: it is how a running job is shown while its host is silent.
NEXT_STATES: dict[State, set[State]] = {
    "queued": {"running", "cancelled"},
    "running": {"running", "queued", "succeeded", "failed", "cancelled", "lost"},
}


class ClusterState:
    def __init__(
        self, order: QueueOrder, snapshot: Snapshot, archive: Archive, now_s: float
    ) -> None:
        self.archive = archive
        self.last_job_id = snapshot.last_job_id
        self.jobs: dict[int, Job] = {}  # The unfinished ones, in the order of their ids.
        self.queue = Queue(order)
        self.hosts: dict[str, Host] = {}  # In the order of their names.
        self.watchers: dict[int, set[str]] = {}
        self.open_hosts_until_s = -inf
        self._open_hosts: list[Host] = []
        self.begin_batch()
        for name, inventory, last_lease in snapshot.hosts:
            self.add_host(Host(name, inventory, last_lease, now_s))
        for job in snapshot.unfinished:
            self.jobs[job.id] = job
            if job.state == "queued":
                self.queue.add(job)
            for lease in job.open_leases():
                self.hosts[lease.host].hold(job.id, lease)

    def begin_batch(self) -> None:
        """The archive has the last batch now. These hold what it lacks of the next."""
        self.just_ended: dict[int, Job] = {}
        self._new_keys: dict[tuple[str, str], int] = {}
        self._new_envs: dict[int, bytes] = {}

    def open_hosts(self, now_s: float) -> list[Host]:
        """Those that take jobs now. Whatever opens or closes one must call `hosts_changed`."""
        if now_s >= self.open_hosts_until_s:
            hosts = self.hosts.values()
            self._open_hosts = [host for host in hosts if host.is_open(now_s)]
            pauses = [host.paused_until_s for host in hosts if host.paused_until_s > now_s]
            self.open_hosts_until_s = min(pauses, default=inf)
        return self._open_hosts

    def hosts_changed(self) -> None:
        self.open_hosts_until_s = -inf

    def add_host(self, host: Host) -> None:
        in_order = host.name > next(reversed(self.hosts), "")
        self.hosts[host.name] = host
        if not in_order:
            self.hosts = dict(sorted(self.hosts.items()))

    def keep_hosts(self, members: Collection[str]) -> None:
        """Forgets the hosts that have left the cluster, unless a job may still be on them."""
        self.hosts = {name: h for name, h in self.hosts.items() if name in members or h.leases}

    def job(self, job_id: int) -> Job | None:
        in_memory = self.jobs.get(job_id) or self.just_ended.get(job_id)
        return in_memory or next(self.archive.finished(Selection(((job_id, job_id),)), 0), None)

    def job_id_of(self, user: str, key: str) -> int | None:
        return self._new_keys.get((user, key)) or self.archive.job_id_of(user, key)

    def env_of(self, job_id: int) -> bytes | None:
        return self._new_envs[job_id] if job_id in self._new_envs else self.archive.env_of(job_id)

    def watch(self, job_id: int, address: str) -> None:
        self.watchers.setdefault(job_id, set()).add(address)

    def accept(self, user: str, request: JobRequest, env: bytes, now_s: float) -> Effects:
        """Queues a new job, whose id is `last_job_id` afterwards."""
        self.last_job_id += 1
        key, spec = request.key, request.spec
        job = self.jobs[self.last_job_id] = Job(
            self.last_job_id, user, spec, now_s, rerun_of=request.env_of
        )
        self._new_keys[user, key], self._new_envs[job.id] = job.id, env
        self.queue.add(job)
        return Effects(
            persist=[JobAdded(job, key, env)],
            notes=[job_notes.queued(job)],
        )

    def grant(self, job: Job, hosts: list[Host], now_s: float) -> Effects:
        leases = tuple(host.new_lease(Shape.of(job.spec)) for host in hosts)
        self.queue.remove(job)
        job = job._replace(
            state="running", attempts=job.attempts + 1, leases=leases, granted_at=now_s
        )
        effects = self.change(job)
        for host, lease in zip(hosts, leases, strict=True):
            host.hold(job.id, lease)
            effects.persist.append(LeaseCounted(host.name, lease.number))
            effects.send.append(self.order_for(job, lease))
            effects.notes.append(job_notes.granted(job, lease))
        public = LeaseGrant(job.id, job.user, leases[0], job.spec, job.attempts)
        effects.send += [Send(address, public) for address in self._watchers_of(job)]
        return effects

    def order_for(self, job: Job, lease: Lease) -> Send:
        """What the lease's host should be doing with it. Repeating this is always safe."""
        if job.must_stop():
            return Send(lease.host, StopLease(job.id, job.user, lease.number))
        env = self.env_of(job.id) or b""
        return Send(lease.host, LeaseGrant(job.id, job.user, lease, job.spec, job.attempts, env))

    def requeue(self, job: Job, why: str | None) -> Effects:
        """Only for a job that provably never started."""
        self._release(job)
        job = job._replace(state="queued", attempts=job.attempts - 1, leases=(), granted_at=None)
        self.queue.add(job)
        effects = self.change(job)
        effects.notes.append(note("job_requeued", job=job.id, reason=why))
        return effects

    def end_on(self, job: Job, lease: Lease) -> Effects:
        """One lease of several has ended. If it failed, the others are stopped."""
        self.hosts[lease.host].release(lease.number)
        job = job._replace(done_on=(*job.done_on, lease.host))
        effects = self.change(job)
        if job.must_stop():
            effects.send += [self.order_for(job, other) for other in job.open_leases()]
        return effects

    def finish(self, job: Job, state: State, reason: str | None, at_s: float) -> Effects:
        if job.state == "queued":
            self.queue.remove(job)
        self._release(job)
        job = job._replace(state=state, reason=reason, finished_at=max(at_s, job.submitted_at))
        effects = self.change(job)
        self.just_ended[job.id] = self.jobs.pop(job.id)
        effects.send += [Send(address, JobEnded(job)) for address in self._watchers_of(job)]
        self.watchers.pop(job.id, None)
        effects.notes.append(job_notes.ended(job))
        return effects

    def change(self, job: Job) -> Effects:
        before = self.jobs[job.id].state
        assert job.state in NEXT_STATES[before], f"job {job.id}: {before} to {job.state}"
        self.jobs[job.id] = job
        return Effects(persist=[JobChanged(job)])

    def _release(self, job: Job) -> None:
        for lease in job.open_leases():
            self.hosts[lease.host].release(lease.number)

    def _watchers_of(self, job: Job) -> list[str]:
        return sorted(self.watchers.get(job.id, ()))
