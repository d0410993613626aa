"""The scheduler's side of its dealings with hosts: beacons, starts, ends and silence."""

from math import inf

from gpubus.messages.frames import (
    Ack,
    Beacon,
    DoneAck,
    Frame,
    JobDone,
    JobStart,
    Refused,
    StopLease,
)
from gpubus.messages.hosts import Inventory
from gpubus.messages.jobs import Job, Start
from gpubus.model.effects import Effects, Send, answer, note, warning
from gpubus.model.units import format_duration
from gpubus.services.scheduler.changes import HostChanged, JobChanged
from gpubus.services.scheduler.endings import ending
from gpubus.services.scheduler.hosts import Host
from gpubus.services.scheduler.state import ClusterState

GATHER_S = 0.005
MISSED_BEACONS = 3


class Reconciler:
    def __init__(self, state: ClusterState, silent_after_s: float, lost_after_s: float) -> None:
        self._state = state
        self._silent_after_s, self._lost_after_s = silent_after_s, lost_after_s
        # Hosts tend to appear together; without a pause the first would get every job.
        self.gathering_until_s = -inf
        self._check_at_s = -inf

    def on_frame(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case Beacon() as beacon:
                return self._on_beacon(frame, beacon, now_s)
            case JobStart() as start:
                self._on_job_start(frame.src, start, now_s)
            case JobDone() as done:
                return self._on_job_done(frame.src, done, now_s)
        return Effects()

    def check_silence(self, now_s: float) -> Effects:
        effects = Effects()
        if now_s >= self._check_at_s:
            self._check_at_s = now_s + min(self._silent_after_s, self._lost_after_s)
            for host in self._state.hosts.values():
                effects += self._check(host, now_s)
        effects.wake_at_s = self._check_at_s
        return effects

    def _check(self, host: Host, now_s: float) -> Effects:
        if host.silent_since_s is None:
            patience_s = max(self._silent_after_s, MISSED_BEACONS * host.inventory.beacon_s)
            due_s = host.heard_s + patience_s
        else:
            due_s = host.silent_since_s + self._lost_after_s
        if now_s < due_s:
            self._check_at_s = min(self._check_at_s, due_s)
            return Effects()
        if host.silent_since_s is None:
            host.live, host.silent_since_s = False, now_s
            self._state.hosts_changed()
            return Effects(notes=[warning("host_silent", host=host.name)])
        why = f"its host {host.name} was silent for {format_duration(self._lost_after_s)}"
        return self._lose_jobs(host, why, now_s)

    def _on_beacon(self, frame: Frame, beacon: Beacon, now_s: float) -> Effects:
        known = self._state.hosts.get(frame.src)
        if known and _is_another(known.inventory, beacon.inventory) and _may_be_alive(known):
            return answer(frame, Refused(f"another host is already serving as {frame.src}."))
        effects = self._register(frame.src, beacon.inventory, now_s)
        host = self._state.hosts[frame.src]
        if not host.live:
            gpus = [gpu.index for gpu in beacon.inventory.gpus]
            effects.notes.append(note("host_up", host=host.name, gpus=gpus))
            self._state.hosts_changed()
            if now_s >= self.gathering_until_s:
                self.gathering_until_s = now_s + GATHER_S
        host.live, host.silent_since_s, host.heard_s = True, None, now_s
        host.last_lease = max(host.last_lease, beacon.highest_lease)
        host.update(beacon.inventory, beacon.use, beacon.leases)
        effects += self._compare_leases(host, beacon, now_s)
        if frame.ref:
            effects += answer(frame, Ack())
        return effects

    def _register(self, name: str, inventory: Inventory, now_s: float) -> Effects:
        known = self._state.hosts.get(name)
        if known and known.inventory == inventory:
            return Effects()
        effects = Effects(persist=[HostChanged(name, inventory)])
        if known is None:
            self._state.add_host(Host(name, inventory, 0, now_s))
        elif _is_another(known.inventory, inventory):
            # It cannot know which grants already ran, so none of them may be sent again.
            why = f"its host {name} came back without its records"
            effects += self._lose_jobs(known, why, now_s)
        elif known.inventory.boot != inventory.boot:
            effects.notes.append(warning("host_rebooted", host=name))  # It ends its own leases.
        return effects

    def _compare_leases(self, host: Host, beacon: Beacon, now_s: float) -> Effects:
        effects = Effects()
        held = {lease.number: lease for lease in beacon.leases}
        for number, (job_id, lease) in host.leases.items():
            job = self._state.jobs[job_id]
            if number not in held or job.must_stop():
                effects.send.append(self._state.order_for(job, lease))
            elif (start := held[number].start) and job_id not in host.starts_journalled:
                job = self._started(job, start, now_s - held[number].running_s)
                effects.persist.append(JobChanged(job))
                host.starts_journalled.add(job_id)
        host.starts_journalled.intersection_update(host.job_ids())
        for stray in host.strays.values():
            effects.send.append(Send(host.name, StopLease(stray.job_id, stray.user, stray.number)))
        return effects

    def _on_job_start(self, host_name: str, start: JobStart, now_s: float) -> None:
        # Not worth a commit of its own: the next beacon or the JobDone brings it to the journal.
        if job := self._holder(host_name, start.number, start.job_id):
            self._started(job, start.start, now_s)

    def _started(self, job: Job, start: Start, at_s: float) -> Job:
        if job.started_at is None:
            job = job._replace(started_at=max(at_s, job.granted_at or 0), start=start)
            self._state.jobs[job.id] = job
        return job

    def _on_job_done(self, host_name: str, done: JobDone, now_s: float) -> Effects:
        effects = Effects(send=[Send(host_name, DoneAck(done.number))])
        job = self._holder(host_name, done.number, done.job_id)
        outcome = done.outcome
        if job is None:  # A resend or a stray: acknowledge it so that the host stops.
            host = self._state.hosts.get(host_name)
            if host and done.number in host.strays:
                host.release(done.number)
        elif outcome.cause == "returned" and not job.cancelled_by and len(job.leases) == 1:
            effects += self._state.requeue(job, outcome.detail)
        else:
            ended_s = max(now_s - max(done.age_s, 0), job.granted_at or 0)
            if outcome.start and outcome.run_s is not None:
                # The keeper's measure is exact, and a JobStart may have come late or never.
                job = job._replace(started_at=None)
                job = self._started(job, outcome.start, ended_s - max(outcome.run_s, 0))
            if (
                job.outcome and not job.outcome.is_success()
            ):  # On several hosts, the first failure counts.
                outcome = job.outcome
            job = job._replace(outcome=outcome)
            if len(job.leases) - len(job.done_on) > 1:
                effects += self._state.end_on(
                    job, self._state.hosts[host_name].leases[done.number][1]
                )
            else:
                effects += self._state.finish(job, *ending(job, outcome), ended_s)
        return effects

    def _holder(self, host_name: str, number: int, job_id: int) -> Job | None:
        """The job, if it holds that lease. So only a lease's own host can start or end it."""
        host = self._state.hosts.get(host_name)
        if host and number in host.leases and host.leases[number][0] == job_id:
            return self._state.jobs[job_id]
        return None

    def _lose_jobs(self, host: Host, why: str, now_s: float) -> Effects:
        effects = Effects()
        for job_id in host.job_ids():
            effects += self._state.finish(self._state.jobs[job_id], "lost", why, now_s)
        return effects


def _is_another(known: Inventory, heard: Inventory) -> bool:
    return (known.machine, known.ledger) != (heard.machine, heard.ledger)


def _may_be_alive(host: Host) -> bool:
    return host.live or (bool(host.leases) and host.silent_since_s is None)
