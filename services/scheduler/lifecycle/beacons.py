"""What the scheduler makes of the hosts' reports: beacons, and the starts and ends of jobs.

Any frame may be lost, so each beacon lists all the leases that its host holds. The scheduler
compares that list with its own, and sends again whatever grant or stop the host has missed.
"""

from math import inf

from gpubus.messages import levels
from gpubus.messages.frames import (
    Ack,
    Beacon,
    DoneAck,
    Frame,
    JobDone,
    JobStart,
    Refused,
    Renewal,
    StopLease,
)
from gpubus.messages.hosts import HeldLease, Inventory
from gpubus.messages.jobs import Job, Lease
from gpubus.messages.outcomes import Outcome
from gpubus.model import host_notes
from gpubus.model.effects import Effects, Send, answer, warning
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.journal.changes import (
    HostChanged,
    HostMarked,
    JobChanged,
    LeaseCounted,
)
from gpubus.services.scheduler.lifecycle.gang_start import GangStart
from gpubus.services.scheduler.lifecycle.liveness import lose_jobs
from gpubus.services.scheduler.lifecycle.outcomes import end_lease
from gpubus.services.scheduler.state.cluster import ClusterState

SETTLE_S = 0.005


class HostReports:
    """Handles the frames that hosts send."""

    def __init__(self, state: ClusterState, gang_start: GangStart) -> None:
        self._state = state
        self._gang_start = gang_start
        # Hosts tend to appear together. Without a pause in granting, the first would get every job.
        self.settling_until_s = -inf

    def on_frame(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case Beacon() as beacon:
                return self._on_beacon(frame, beacon, now_s)
            case JobStart() as start:
                self._on_job_start(frame.src, start, now_s)
            case JobDone() as done:
                return self._on_job_done(frame.src, done, now_s)
        return Effects()

    def _on_beacon(self, frame: Frame, beacon: Beacon, now_s: float) -> Effects:
        if self._state.is_an_outsider(frame.src):  # It was on its way when its host was revoked.
            return Effects()
        if self.must_refuse(frame.src, beacon):
            return answer(
                frame, Refused(message=f"another host is already serving as {frame.src}.")
            )
        effects = self._lose_unrecorded_jobs(frame.src, beacon, now_s)
        effects += self.take_presence(frame.src, beacon, now_s)
        effects += self._compare_leases(self._state.hosts[frame.src], beacon, now_s)
        if frame.ref:
            effects += answer(frame, Ack())
        return effects

    def must_refuse(self, name: str, beacon: Beacon) -> bool:
        """Whether the beacon is from a namesake of a host that may still be alive."""
        known = self._state.hosts.get(name)
        if known is None or not is_another_host(known.inventory, beacon.inventory):
            return False
        return _may_be_alive(known) and not is_successor(known.inventory, beacon.inventory)

    def _lose_unrecorded_jobs(self, name: str, beacon: Beacon, now_s: float) -> Effects:
        """Give up on the jobs of a host that has a new ledger, except those that it has adopted.

        The host cannot know which grants already ran, so none of them may be sent again.
        """
        known = self._state.hosts.get(name)
        if known is None or not is_another_host(known.inventory, beacon.inventory):
            return Effects()
        adopted = set()
        if is_successor(known.inventory, beacon.inventory):
            adopted = {(held.number, held.job_id) for held in beacon.leases}
        unrecorded = {
            entry.job_id for n, entry in known.leases.items() if (n, entry.job_id) not in adopted
        }
        why = f"its host {name} came back without its records"
        return lose_jobs(self._state, known, why, now_s, even_with_failover=True, among=unrecorded)

    def take_presence(self, name: str, beacon: Beacon, now_s: float) -> Effects:
        """Record that the host is alive, and what it has. No job changes, and nothing is sent."""
        effects = self._register(name, beacon.inventory, now_s)
        host = self._state.hosts[name]
        if beacon.highest_lease > host.last_lease:  # Or the next start would see a rollback.
            effects.persist.append(LeaseCounted(name, beacon.highest_lease))
        if not host.is_live():
            effects.notes.append(host_notes.up(host.name, beacon.inventory.gpus))
            if now_s >= self.settling_until_s:
                self.settling_until_s = now_s + SETTLE_S
        self._state.on_beacon(host, beacon, now_s)
        return effects

    def _register(self, name: str, inventory: Inventory, now_s: float) -> Effects:
        """Journal a host that is new, that is back from being forgotten, or that has changed."""
        state = self._state
        known = state.hosts.get(name)
        if known and known.inventory == inventory and not known.is_forgotten():
            return Effects()
        effects = Effects(persist=[HostChanged(name, inventory)])
        if known is None or known.is_forgotten():
            effects.persist.append(HostMarked(name, ""))
        if known is None:
            state.register_host(name, inventory, now_s)
        elif known.inventory.ledger == inventory.ledger and known.inventory.boot != inventory.boot:
            effects.notes.append(warning("host_rebooted", host=name))  # It ends its own leases.
        return effects

    def _compare_leases(self, host: Host, beacon: Beacon, now_s: float) -> Effects:
        """Bring the host's leases into line with the scheduler's, and renew them if it asks."""
        effects = Effects()
        held = {lease.number: lease for lease in beacon.leases}
        for number, ours in host.leases.items():
            job = self._state.jobs[ours.job_id]
            effects += self._compare(host, job, ours.lease, held.get(number), now_s)
            if (metrics := host.metrics.get(number)) and ours.lease == job.leases[0]:
                effects += self._state.on_progress(self._state.jobs[job.id], metrics, now_s)
        host.forget_old_starts()
        spared = self._state.rollback.record.spared if self._state.rollback.record else ()
        for stray in host.strays.values():
            if (host.name, stray.number) in spared:
                continue
            stop = StopLease(job_id=stray.job_id, user=stray.user, number=stray.number)
            effects.send.append(Send(host.name, stop))
        if beacon.renewal:
            numbers = tuple(number for number in held if number in host.leases)
            effects.send.append(Send(host.name, Renewal(renewal=beacon.renewal, numbers=numbers)))
        return effects

    def _compare(
        self, host: Host, job: Job, lease: Lease, held: HeldLease | None, now_s: float
    ) -> Effects:
        """Compare one lease with the host's account of it, which is None if the host lacks it."""
        if held and held.port and job.is_gathering():
            return self._gang_start.on_ready(job, lease, held.port)
        can_retime = levels.JOB_UPDATES.is_known_at(host.inventory.level)
        is_retimed = held and can_retime and held.time_s != job.spec.time_s
        if held is None or job.must_end(lease) or (job.meeting and not held.start) or is_retimed:
            return Effects(send=[self._state.frame_for(job, lease)])
        is_journalled = host.has_journalled_start(job.id, job.attempts)
        if held.start and not is_journalled and not lease.is_rendezvous:
            host.on_start_journalled(job.id, job.attempts)
            job = self._state.on_started(job, held.start, now_s - held.running_s)
            return Effects(persist=[JobChanged(job)])
        return Effects()

    def _on_job_start(self, host_name: str, start: JobStart, now_s: float) -> None:
        """Note a start, which is not worth a commit. The next beacon or the end journals it."""
        job = self._holder(host_name, start.number, start.job_id)
        if job and not self._state.hosts[host_name].leases[start.number].lease.is_rendezvous:
            self._state.on_started(job, start.start, now_s)

    def _on_job_done(self, host_name: str, done: JobDone, now_s: float) -> Effects:
        effects = Effects(send=[Send(host_name, DoneAck(number=done.number))])
        host = self._state.hosts.get(host_name)
        job = self._holder(host_name, done.number, done.job_id)
        if host is None or job is None:  # A resend or a stray: acknowledge it, so that it stops.
            if host and done.number in host.strays:
                host.release(done.number)
            return effects
        lease = host.leases[done.number].lease
        if done.outcome.cause == "exited" and host.inventory.lines_up:
            self._state.on_gpus_freed(host, lease.gpus)
        ended_s = now_s - max(done.age_s, 0)
        effects += end_as_reported(self._state, job, lease, done.outcome, ended_s, now_s)
        return effects

    def _holder(self, host_name: str, number: int, job_id: int) -> Job | None:
        """Return the job if that lease is its own. So only a lease's host can start or end it."""
        host = self._state.hosts.get(host_name)
        if host and number in host.leases and host.leases[number].job_id == job_id:
            return self._state.jobs[job_id]
        return None


def end_as_reported(
    state: ClusterState, job: Job, lease: Lease, outcome: Outcome, ended_s: float, now_s: float
) -> Effects:
    """End a lease with the outcome that its host has reported."""
    ended_s = max(ended_s, job.granted_at or 0)
    has_begun = job.elastic and (job.started_at or lease.is_rendezvous)
    if outcome.start and outcome.run_s is not None and not has_begun:
        # The keeper's measure is exact, and a JobStart may have come late or never.
        started_s = max(ended_s - max(outcome.run_s, 0), job.granted_at or 0)
        job = job._replace(started_at=started_s, start=outcome.start)
    return end_lease(state, job, lease, outcome, ended_s, now_s)


def is_another_host(known: Inventory, heard: Inventory) -> bool:
    """Whether a beacon comes from another machine of that name, or one that lost its ledger."""
    if not known.ledger:  # It is known only as the host of a rank that was adopted.
        return False
    return (known.machine, known.ledger) != (heard.machine, heard.ledger)


def is_successor(known: Inventory, heard: Inventory) -> bool:
    """Whether a beacon comes from the same host, which has replaced a ledger that it lost."""
    first_ledger = known.first_ledger or known.ledger
    return (heard.machine, heard.first_ledger) == (known.machine, first_ledger)


def _may_be_alive(host: Host) -> bool:
    """Whether the host must keep its name. One with leases does until it has fallen silent."""
    if host.leases:
        return not host.is_silent()
    return host.phase in ("serving", "draining")
