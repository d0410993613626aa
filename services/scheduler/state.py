"""The scheduler's memory, and the only moves that change a job.

Each move returns the change to journal together with the frames that may follow it.
"""

from collections import Counter

from gpubus.messages.files import SnapshotId
from gpubus.messages.frames import JobEnded, JobRequest
from gpubus.messages.jobs import Job, Lease, Meeting, Selection, State
from gpubus.messages.members import Roster
from gpubus.model import job_notes
from gpubus.model.choices import Policy
from gpubus.model.effects import Effects, Send, note
from gpubus.services.scheduler import changes, orders
from gpubus.services.scheduler.hosts import Host
from gpubus.services.scheduler.islands import Islands
from gpubus.services.scheduler.policies import QUEUE_ORDERS
from gpubus.services.scheduler.queue import Queue
from gpubus.services.scheduler.shapes import Shape

# `unknown` is not stored: it is how a running job is shown while its host is silent.
NEXT_STATES: dict[State, set[State]] = {
    "queued": {"running", "cancelled"},
    "running": {"running", "queued", "succeeded", "failed", "cancelled", "lost"},
}


class ClusterState:
    def __init__(
        self, policy: Policy, snapshot: changes.Snapshot, archive: changes.Archive, now_s: float
    ) -> None:
        self.policy, self.archive = policy, archive
        self.last_job_id = snapshot.last_job_id
        self.jobs: dict[int, Job] = {}  # The unfinished ones, in the order of their ids.
        self.queue = Queue(QUEUE_ORDERS[policy.queue]())
        self.hosts: dict[str, Host] = {}  # In the order of their names.
        self.islands = Islands(policy.gang_vlans)
        self.watchers: dict[int, set[str]] = {}
        self.pins: Counter[SnapshotId] = Counter()  # How many unfinished jobs need each.
        self.gathering: dict[int, float] = {}  # By job: since when its gang has been.
        self.retired: dict[str, int] = {}  # Hosts that were forgotten, with their last leases.
        self._open_hosts: list[Host] | None = None
        self.set_roster(snapshot.roster)
        self.begin_batch()
        for name, inventory, last_lease in snapshot.hosts:
            self.add_host(host := Host(name, inventory, last_lease, now_s))
            host.draining, host.forgotten = name in snapshot.draining, name in snapshot.forgotten
        for job in snapshot.unfinished:
            self._take_in(job)
            if job.is_gathering():
                self.gathering[job.id] = now_s
            for lease in job.open_leases():
                self.hosts[lease.host].hold(job.id, lease)
        for host in list(self.hosts.values()):
            host.forgotten |= self.is_an_outsider(host.name)
            self.retire_if_forgotten(host)

    def begin_batch(self) -> None:
        """The archive has the last batch now. These hold what it lacks of the next."""
        self.just_ended: dict[int, Job] = {}
        self._new_keys: dict[tuple[str, str], int] = {}
        self._new_envs: dict[int, bytes] = {}

    def set_roster(self, roster: Roster) -> None:
        self.roster, self._names = roster, {each.name for each in roster.members}
        self._accounts = {each.name: each.account for each in roster.members if each.account}

    def is_an_outsider(self, name: str) -> bool:
        """A replay of a trace has no roster, and so no outsiders."""
        return bool(self._names) and name not in self._names

    def open_hosts(self) -> list[Host]:
        """Those that take jobs now. Whatever opens or closes one must call `hosts_changed`."""
        if self._open_hosts is None:
            self._open_hosts = [host for host in self.hosts.values() if host.is_open()]
        return self._open_hosts

    def hosts_changed(self) -> None:
        self._open_hosts = None

    def add_host(self, host: Host) -> None:
        in_order = host.name > next(reversed(self.hosts), "")
        self.hosts[host.name] = host
        if not in_order:
            self.hosts = dict(sorted(self.hosts.items()))

    def retire_if_forgotten(self, host: Host) -> None:
        """A job with failover keeps its host in mind until its term is over."""
        if host.forgotten and not host.leases:
            self.retired[host.name] = self.hosts.pop(host.name).last_lease
            self.hosts_changed()

    def job(self, job_id: int) -> Job | None:
        in_memory = self.jobs.get(job_id) or self.just_ended.get(job_id)
        return in_memory or next(self.archive.finished(Selection(((job_id, job_id),)), 0), None)

    def job_id_of(self, user: str, key: str) -> int | None:
        return self._new_keys.get((user, key)) or self.archive.job_id_of(user, key)

    def env_of(self, job_id: int) -> bytes | None:
        return self._new_envs[job_id] if job_id in self._new_envs else self.archive.env_of(job_id)

    def notify(self, address: str, job_id: int) -> Effects:
        """Tells `address` how the job ended, now or when it does."""
        if job_id in self.jobs:
            self.watchers.setdefault(job_id, set()).add(address)
            return Effects()
        job = self.job(job_id)
        return Effects(send=[Send(address, JobEnded(job))] if job else [])

    def order_for(self, job: Job, lease: Lease) -> Send:
        if job.must_stop():
            return orders.stop_order(job, lease)
        inventory, env = self.hosts[lease.host].inventory, self.env_of(job.id) or b""
        return orders.grant_order(job, lease, inventory, env, self._accounts.get(job.user))

    def accept(self, user: str, request: JobRequest, env: bytes, now_s: float) -> Effects:
        """Queues a new job, whose id is `last_job_id` afterwards."""
        self.last_job_id += 1
        job = Job(self.last_job_id, user, request.spec, now_s, rerun_of=request.env_of)
        self._new_keys[user, request.key], self._new_envs[job.id] = job.id, env
        self._take_in(job)
        added = changes.JobAdded(job, request.key, env)
        return Effects(persist=[added], notes=[job_notes.queued(job)])

    def grant(self, job: Job, hosts: list[Host], now_s: float) -> Effects:
        shape = Shape.of(job.spec, job.user)
        self.queue.remove(job)
        job = job._replace(
            state="running",
            attempts=job.attempts + 1,
            leases=tuple(host.new_lease(job.id, shape) for host in hosts),
            granted_at=now_s,
            term_s=self.policy.failover_term_s if job.spec.failover else None,
            meeting=Meeting(hosts[0].inventory.address) if job.spec.gang else None,
        )
        if job.meeting:
            self.gathering[job.id] = now_s
        effects = self.change_and_tell(job)
        for lease in job.leases:
            effects.persist.append(changes.LeaseCounted(lease.host, lease.number))
            effects.notes.append(job_notes.granted(job, lease))
        public = orders.public_grant(job)
        effects.send += [Send(address, public) for address in self._watchers_of(job)]
        return effects

    def requeue(self, job: Job, why: str | None, *, it_ran: bool = False) -> Effects:
        """Only for a job that provably never started, or one with failover that is dead."""
        effects = self._disown_leases(job)
        job = Job(job.id, job.user, job.spec, job.submitted_at)._replace(
            attempts=job.attempts - (not it_ran),
            earlier=(*job.earlier, job.leases) if it_ran else job.earlier,
            rerun_of=job.rerun_of,
        )
        self.queue.add(job)
        effects += self.change(job)
        effects.notes.append(note("job_requeued", job=job.id, reason=why))
        return effects

    def close_lease(self, job: Job, lease: Lease) -> Job:
        """Nothing of it is alive. The job that this returns must go on to another move."""
        self.hosts[lease.host].release(lease.number)
        return job._replace(done_on=(*job.done_on, job.leases.index(lease)))

    def cancel(self, job: Job, by: str, now_s: float) -> Effects:
        job = job._replace(cancelled_by=job.cancelled_by or by)
        if job.state == "queued" or job.is_gathering():
            return self.finish(job, "cancelled", f"cancelled by {by} before it started", now_s)
        return self.change_and_tell(job)

    def finish(self, job: Job, state: State, reason: str | None, at_s: float) -> Effects:
        if job.state == "queued":
            self.queue.remove(job)
        if job.spec.snapshot:
            self._unpin(SnapshotId(job.user, job.spec.snapshot))
        effects = self._disown_leases(job)
        job = job._replace(state=state, reason=reason, finished_at=max(at_s, job.submitted_at))
        effects += self.change(job)
        self.just_ended[job.id] = self.jobs.pop(job.id)
        effects.send += [Send(address, JobEnded(job)) for address in self._watchers_of(job)]
        self.watchers.pop(job.id, None)
        effects.notes.append(job_notes.ended(job))
        return effects

    def change_and_tell(self, job: Job) -> Effects:
        effects = self.change(job)
        effects.send += [self.order_for(job, lease) for lease in job.open_leases()]
        return effects

    def change(self, job: Job) -> Effects:
        before = self.jobs[job.id].state
        assert job.state in NEXT_STATES[before], f"job {job.id}: {before} to {job.state}"
        self.jobs[job.id] = job
        return Effects(persist=[changes.JobChanged(job)])

    def _take_in(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.state == "queued":
            self.queue.add(job)
        if job.spec.snapshot:
            self.pins[SnapshotId(job.user, job.spec.snapshot)] += 1

    def _unpin(self, snapshot: SnapshotId) -> None:
        self.pins[snapshot] -= 1
        if not self.pins[snapshot]:
            del self.pins[snapshot]

    def _disown_leases(self, job: Job) -> Effects:
        self.gathering.pop(job.id, None)
        effects = Effects()
        for lease in job.open_leases():
            self.hosts[lease.host].disown(job.id, job.user, lease)
            effects.send.append(orders.stop_order(job, lease))
        return effects

    def _watchers_of(self, job: Job) -> list[str]:
        return sorted(self.watchers.get(job.id, ()))
