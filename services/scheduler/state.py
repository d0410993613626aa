"""The scheduler's memory, and the only moves that change a job.

Each move returns the change to journal together with the frames that may follow it.
"""

from collections.abc import Collection

from gpubus.messages.frames import JobEnded, JobRequest, LeaseGrant, StopLease
from gpubus.messages.jobs import Job, Lease, Selection, State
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
        self.begin_batch()
        for name, inventory, last_lease in snapshot.hosts:
            self.add_host(Host(name, inventory, last_lease, now_s))
        for job in snapshot.unfinished:
            self.jobs[job.id] = job
            if job.state == "queued":
                self.queue.add(job)
            for lease in job.leases:
                self.hosts[lease.host].hold(job.id, lease)

    def begin_batch(self) -> None:
        """The archive has the last batch now. These hold what it lacks of the next."""
        self.just_ended: dict[int, Job] = {}
        self._new_keys: dict[tuple[str, str], int] = {}
        self._new_envs: dict[int, bytes] = {}

    def add_host(self, host: Host) -> None:
        self.hosts = dict(sorted({**self.hosts, host.name: host}.items()))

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
            notes=[note("job_queued", job=job.id, user=user, gpus=spec.gpus)],
        )

    def grant(self, job: Job, host: Host, now_s: float) -> Effects:
        lease = host.new_lease(Shape.of(job.spec))
        host.hold(job.id, lease)
        self.queue.remove(job)
        job = job._replace(
            state="running", attempts=job.attempts + 1, leases=(lease,), granted_at=now_s
        )
        effects = self.change(job)
        effects.persist.append(LeaseCounted(host.name, lease.number))
        order = self.order_for(job, lease)
        effects.send.append(order)
        public = LeaseGrant(job.id, job.user, lease, job.spec, job.attempts)
        effects.send += [Send(address, public) for address in self._watchers_of(job)]
        effects.notes.append(note("lease_granted", job=job.id, host=host.name, gpus=lease.gpus))
        return effects

    def order_for(self, job: Job, lease: Lease) -> Send:
        """What the lease's host should be doing with it. Repeating this is always safe."""
        if job.cancelled_by:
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

    def finish(self, job: Job, state: State, reason: str | None, at_s: float) -> Effects:
        if job.state == "queued":
            self.queue.remove(job)
        self._release(job)
        job = job._replace(state=state, reason=reason, finished_at=max(at_s, job.submitted_at))
        effects = self.change(job)
        self.just_ended[job.id] = self.jobs.pop(job.id)
        effects.send += [Send(address, JobEnded(job)) for address in self._watchers_of(job)]
        self.watchers.pop(job.id, None)
        effects.notes.append(note("job_ended", job=job.id, state=state, reason=reason))
        return effects

    def change(self, job: Job) -> Effects:
        before = self.jobs[job.id].state
        assert job.state in NEXT_STATES[before], f"job {job.id}: {before} to {job.state}"
        self.jobs[job.id] = job
        return Effects(persist=[JobChanged(job)])

    def _release(self, job: Job) -> None:
        for lease in job.leases:
            self.hosts[lease.host].release(lease.number)

    def _watchers_of(self, job: Job) -> list[str]:
        return sorted(self.watchers.get(job.id, ()))
