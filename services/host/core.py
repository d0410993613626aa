"""The GPUHost's core, which announces its slots, runs each lease at most once, and reports its end.

The core has no socket, clock or disk. Frames from the bus and the events of `records.py` go in, and
actions for the workshops, changes for the ledger and frames come out. This file routes each event
to the part that deals with it, and sends the beacon:

    LeaseTable     the leases that are running
    Intake         starts a granted lease, keeps it for later, or hands it back
    Gates          holds a lease back until its gang is ready and it has a term
    GpuSlots       whether a lease fits on the GPUs
    UsageMonitor   warns or stops a job that misuses a GPU
    MemoryMonitor  warns a job that passes its --memory, and stops it when memory runs short
    IdleLimits     warns and then stops a job that leaves its GPUs idle for its --idle-limit
    Reporter       tells the scheduler of starts and ends
    HeadMemory     keeps the scheduler's mark and roster, and tells it the history of the leases

A beacon is the host's heartbeat, and lists all its GPUs and leases. The scheduler compares that
list with its own, so a frame that was lost in either direction is made good by the next beacon.
"""

from collections.abc import Callable, Sequence
from math import inf

from gpubus.messages import calls, copies, files, frames, recovery, streams
from gpubus.messages.frames import Beacon, Frame, JobStart, LeaseGrant, Refused, StopLease
from gpubus.messages.hosts import Health, HeldLease, Inventory
from gpubus.messages.job_keys import RequestChecked, port_address
from gpubus.messages.members import SCHEDULER, member_of
from gpubus.model import job_requests
from gpubus.model.ages import STEADY_CLOCK, Ages
from gpubus.model.effects import Effects, LinkUp, Send, answer, note, warning
from gpubus.model.ownership import refusal_for
from gpubus.services.host import records
from gpubus.services.host.gpus.monitor import Tolerance, UsageMonitor
from gpubus.services.host.gpus.slots import GpuSlots
from gpubus.services.host.lease_table import LeaseTable
from gpubus.services.host.leases import tunnels, verdicts
from gpubus.services.host.leases.deferred_writes import DeferredWrites
from gpubus.services.host.leases.gates import Gates
from gpubus.services.host.leases.head_memory import HeadMemory, LedgerArchive
from gpubus.services.host.leases.idle_limits import IdleLimits
from gpubus.services.host.leases.intake import Intake
from gpubus.services.host.leases.memory import MemoryMonitor
from gpubus.services.host.leases.reporting import Reporter
from gpubus.services.host.records import OWN_PLACE, AdoptJob, LeaseRecord, Spent, StopJob

UNREGISTERED_BEACON_S = 0.25  # The time between beacons until the scheduler has answered one.
RENEWALS_IN_A_TERM = 4
REGISTRATION_REF = 1  # A beacon with this ref asks for an answer. Later beacons have the ref 0.


class HostCore:
    """All of a host's decisions. A new core takes over from the last through the ledger.

    `spent` and `stored_leases` are the ledger's contents, and `archive` reads the rest of it.
    `place_of` names the workshop that should run a grant. `keep_version` is that of the KeepFolders
    which the workshops have.
    """

    def __init__(
        self,
        name: str,
        inventory: Inventory,
        spent: Spent,
        stored_leases: Sequence[LeaseRecord],
        place_of: Callable[[LeaseGrant], str] = lambda grant: OWN_PLACE,
        tolerance: Tolerance | None = None,
        keep_version: int = 0,
        archive: LedgerArchive | None = None,
        ages: Ages = STEADY_CLOCK,
    ) -> None:
        # Why the host is not registered with the scheduler, or None once it is.
        self.unregistered: str | None = "the scheduler has not answered."
        self.leases = LeaseTable(lease for lease in stored_leases if lease.outcome is None)
        self._name = name
        self._inventory = inventory
        self._to_adopt = list(self.leases.running.values())
        self._gates = Gates(self.leases.running)
        self._slots = GpuSlots(inventory.gpus, self.leases.running)
        tolerance = tolerance or Tolerance()
        self._monitor = UsageMonitor(self.leases, self._slots, tolerance)
        self._memory_monitor = MemoryMonitor(
            self.leases, offered_bytes=inventory.memory_bytes, longest_grace_s=tolerance.overuse_s
        )
        self._idle_limits = IdleLimits(self.leases)
        self._deferred_writes = DeferredWrites()
        ended = (lease for lease in stored_leases if lease.outcome)
        self._reporter = Reporter(ended, self._deferred_writes)
        self._intake = Intake(
            spent,
            leases=self.leases,
            slots=self._slots,
            gates=self._gates,
            reporter=self._reporter,
            record_of=lambda grant: LeaseRecord.of(grant, inventory.boot, place_of(grant)),
        )
        self._head_memory = HeadMemory(
            archive,
            leases=self.leases,
            reporter=self._reporter,
            deferred_writes=self._deferred_writes,
        )
        self._keep_version = keep_version
        self._ages = ages
        self._room = records.RoomSampled(disk_free_bytes=None, memory_free_bytes=None)
        self._beacon_now = False
        self._beacon_at_s = -inf

    @property
    def spent(self) -> Spent:
        return self._intake.spent

    def unacknowledged_ends(self) -> int:
        """Return how many leases have ended that the scheduler has yet to journal."""
        return self._reporter.unacknowledged_ends()

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects()
        memory = self._head_memory
        if memory.has_requests():
            effects += memory.answer_requests(
                self._name, self._inventory, self.spent.highest, now_s
            )
        if self._to_adopt:
            boot = self._inventory.boot
            effects.act += [
                AdoptJob(lease=lease, rebooted=lease.boot != boot) for lease in self._to_adopt
            ]
            self._to_adopt = []
        for event in events:
            if isinstance(event, Frame):
                effects += self._on_frame(event, now_s)
            else:
                effects += self._on_local_event(event, now_s)
        effects += self._on_time(now_s)
        effects.act = self._memory_monitor.with_scores(effects.act)
        if memory.has_requests():
            effects.wake_at_s = now_s
        if effects.persist or memory.has_requests() or now_s >= self._deferred_writes.due_s():
            effects.persist += self._deferred_writes.take()
        effects.wake_at_s = min(effects.wake_at_s, self._deferred_writes.due_s())
        return effects

    def _on_frame(self, frame: Frame, now_s: float) -> Effects:
        if port_address(frame.dst) != frame.dst:
            return Effects(act=[records.DeliverToJob(frame)])
        if frame.role == "job":
            return job_requests.have_checked(frame)
        match body := frame.body:
            case LeaseGrant() if body.ledger in ("", self._inventory.ledger):
                if body.lease.host == self._name:
                    return self._on_grant(body, now_s)
            case StopLease():
                return self._on_stop(body, now_s)
            case frames.DoneAck(number=number):
                self._reporter.on_acknowledged(number, now_s)
            case frames.Renewal():
                return Effects(act=self._gates.on_renewal(body))
            case recovery.KeepMark():
                return self._head_memory.on_keep_mark(body, now_s)
            case recovery.AskHistory():
                self._head_memory.on_ask_history(frame, body)
                return self._intake.refuse_through(body.refuse_through)
            case files.Prune():
                return _on_prune(frame, body, self._ages.prune_cutoff(body.older_than_s, now_s))
            case streams.OpenTunnel():
                return tunnels.on_open_tunnel(frame, body, self.leases.running, self._intake)
            case frames.CheckPaths():
                return Effects(act=[body])
            case RequestChecked():
                return job_requests.on_checked(body, _pass_to_workshop)
            case frames.RollCall():
                self._report_everything_again()
            case copies.KeepFolders(version=version):
                self._keep_version = version
                return Effects(act=[records.ServeFrame(frame)])
            case frames.Ack() if frame.role == "scheduler" and _answers_a_beacon(frame):
                self.unregistered = None
            case Refused(message=message) if _answers_a_beacon(frame):
                if message != self.unregistered:
                    self.unregistered = message
                    return Effects(notes=[warning("refused", reason=message)])
            case _:
                return _pass_to_workshop(frame)
        return Effects()

    def _on_local_event(self, event: object, now_s: float) -> Effects:
        match event:
            case LinkUp():
                self._report_everything_again()
            case records.JobStarted():
                return self._on_start(event, now_s)
            case records.JobExited():
                return self._on_exit(event, now_s)
            case records.JobProgressed():
                self.leases.on_job_progressed(event)
            case records.RankReady(number=number, port=port):
                self._gates.on_rank_ready(number, port)
                self._beacon_now = True
            case records.GpusSampled():
                return self._on_gpus_sampled(event, now_s)
            case records.CpusSampled(used_s=used_s):
                return self._idle_limits.on_cpus_sampled(used_s, now_s)
            case records.RunnersAway(users=users) if users != self._intake.away:
                self._intake.on_runners_away(users)
                self._beacon_now = True
            case records.SelfChecked() if event != self._intake.check:
                self._intake.on_self_checked(event)
            case records.StraysSampled(pids=pids) if pids != self._intake.stray_pids:
                self._intake.on_strays_sampled(pids)
                self._beacon_now = True
            case records.MemoryRoom():
                self._memory_monitor.on_room(event)
            case records.MemorySampled():
                return self._on_memory_sampled(event, now_s)
            case records.RoomSampled():
                self._room = event
            case records.TrustChanged(unconfined=unconfined):
                self._inventory = self._inventory._replace(unconfined=unconfined)
                self._beacon_now = True
            case records.Located(address=address):
                self._inventory = self._inventory._replace(address=address)
            case records.Closing():
                return self._on_closing(event)
        return Effects()

    def _report_everything_again(self) -> None:
        self._beacon_now = True
        self._reporter.resend_now()

    def _on_grant(self, grant: LeaseGrant, now_s: float) -> Effects:
        if lease := self.leases.running.get(grant.lease.number):
            return self._on_repeated_grant(lease, grant)
        return self._intake.on_grant(grant, now_s)

    def _on_repeated_grant(self, lease: LeaseRecord, grant: LeaseGrant) -> Effects:
        """Take up what is new in a running lease's grant: its gang's progress or its time limit."""
        effects = Effects(act=self._gates.on_repeated_grant(lease, grant.rank))
        if grant.spec.time_s != lease.time_s:
            lease = self.leases.on_time_limit_changed(lease.number, grant.spec.time_s)
            self._beacon_now = True
            effects += Effects(persist=[lease], act=[records.AmendJob(lease=lease)])
        return effects

    def _on_stop(self, stop: StopLease, now_s: float) -> Effects:
        if lease := self.leases.running.get(stop.number):
            self.leases.on_cancel(lease.number)
            return Effects(act=[StopJob(lease=lease)])
        return self._intake.on_stop(stop, self._inventory.boot, now_s)

    def _on_start(self, event: records.JobStarted, now_s: float) -> Effects:
        lease = self.leases.running[event.number]
        started = note("job_started", job=lease.job_id, gpus=lease.gpus, warm=event.start.warm)
        effects = Effects(notes=[started])
        if changed := self.leases.on_job_started(event, now_s):
            effects.persist.append(changed)
        # An adopted job started some time ago. Only a beacon can say when, so it gets no JobStart.
        if not event.age_s:
            frame = JobStart(
                job_id=lease.job_id, user=lease.user, number=lease.number, start=event.start
            )
            can_wait = self._intake.has_enough_granted_ahead(lease.gpus)
            self._reporter.add_start(frame, now_s, can_wait=can_wait)
        return effects

    def _on_exit(self, event: records.JobExited, now_s: float) -> Effects:
        lease = self.leases.on_job_exited(event.number, now_s)
        gpu_usage = self._monitor.usage_of(lease)
        outcome = self._memory_monitor.on_exit(lease, event.outcome, gpu_usage)
        self._gates.forget(lease.number)
        self._monitor.forget(lease.number)
        self._idle_limits.forget(lease.number)
        outcome = verdicts.final_outcome(lease, outcome, self._inventory.boot, self._intake.closing)
        return self._intake.on_exit(lease, outcome, ended_s=now_s - event.age_s, now_s=now_s)

    def _on_gpus_sampled(self, event: records.GpusSampled, now_s: float) -> Effects:
        has_changed_much = self._slots.on_sample(event.use)
        may_save = not self._intake.check.is_disk_full
        effects = self._monitor.on_sample(event.footprints, now_s, may_save=may_save)
        effects += self._monitor.warn_of_faults(event.use)
        effects += self._idle_limits.on_gpus_sampled(event.footprints, now_s)
        if has_changed_much or effects.notes:  # Each note is of a job that was warned or stopped.
            self._beacon_now = True
        return effects

    def _on_memory_sampled(self, event: records.MemorySampled, now_s: float) -> Effects:
        may_save = not self._intake.check.is_disk_full
        effects = self._memory_monitor.on_sample(event, now_s, may_save=may_save)
        if effects.notes:  # Each note is of a job that was warned or stopped.
            self._beacon_now = True
        return effects

    def _on_closing(self, event: records.Closing) -> Effects:
        if event.closing != self._intake.closing:
            self._intake.on_closing(event.closing)
            self._beacon_now = True
        if event.cancel:
            return Effects(act=[StopJob(lease=lease) for lease in self.leases.running.values()])
        return Effects()

    def _on_time(self, now_s: float) -> Effects:
        """Send whatever is due, and say when the core must next be woken."""
        effects = Effects()
        intake = self._intake
        reporter = self._reporter
        if intake.closing or now_s >= intake.granted_ahead.due_s():
            effects += intake.hand_back_overdue(now_s)
        if intake.needs_beacon_first or self._beacon_now or now_s >= self._beacon_at_s:
            self._beacon_at_s = now_s + self._beacon_interval_s()
            effects += self._enforce_verdicts(now_s)
            beacon = self._beacon(now_s)
            reports = reporter.take(now_s)
            effects.send += [beacon, *reports] if intake.needs_beacon_first else [*reports, beacon]
            intake.on_beacon_sent()
            self._beacon_now = False
        elif now_s >= reporter.due_s():
            effects.send += reporter.take(now_s)
        effects.wake_at_s = min(self._beacon_at_s, reporter.due_s(), intake.granted_ahead.due_s())
        return effects

    def _beacon_interval_s(self) -> float:
        interval_s = self._inventory.beacon_s
        if self.unregistered:
            interval_s = min(interval_s, UNREGISTERED_BEACON_S)
        if term_s := self._gates.shortest_term_s():
            interval_s = min(interval_s, term_s / RENEWALS_IN_A_TERM)
        return interval_s

    def _enforce_verdicts(self, now_s: float) -> Effects:
        """Stop each job that the host itself has decided to stop, or that is overdue.

        The stop is repeated with each beacon, since a runner that is away misses it.
        """
        effects = Effects()
        for number, job in self.leases.started.items():
            lease = self.leases.running[number]
            is_being_stopped = lease.verdict or number in self.leases.cancelled
            if not is_being_stopped and verdicts.is_overdue(lease, now_s - job.started_s):
                lease = self.leases.on_out_of_time(number)
                effects.persist.append(lease)
            if lease.verdict:
                effects.act.append(StopJob(lease=lease))
        return effects

    def _beacon(self, now_s: float) -> Send:
        leases = (*self.leases.running.values(), *self._intake.granted_ahead)
        problem = self._intake.problem()
        beacon = Beacon(
            inventory=self._inventory,
            free_slots=len(self._slots.free()),
            use=self._slots.use_for_beacon(),
            leases=tuple(self._describe(lease, now_s) for lease in leases),
            highest_lease=self.spent.highest,
            closing=self._intake.closing or problem is not None,
            away=self._intake.away,
            renewal=self._gates.request_renewal(now_s),
            keep_version=self._keep_version,
            mark=self._head_memory.mark,
            roster_version=self._head_memory.roster_version(),
            health=Health(
                disk_free_bytes=self._room.disk_free_bytes,
                memory_free_bytes=self._room.memory_free_bytes,
                problem=problem,
            ),
        )
        return Send(SCHEDULER, beacon, ref=REGISTRATION_REF if self.unregistered else 0)

    def _describe(self, lease: LeaseRecord, now_s: float) -> HeldLease:
        job = self.leases.started.get(lease.number)
        progress = self.leases.progress.get(lease.number)
        usage = self._memory_monitor.usage_with_memory(lease, self._monitor.usage_of(lease))
        return HeldLease(
            number=lease.number,
            job_id=lease.job_id,
            user=lease.user,
            gpus=lease.gpus,
            start=job.start if job else None,
            running_s=now_s - job.started_s if job else 0.0,
            port=self._gates.port_for_beacon(lease.number),
            gpu_memory_bytes=lease.gpu_memory_bytes,
            cpus=lease.cpus,
            memory_bytes=lease.memory_bytes,
            time_s=lease.time_s,
            usage=self._idle_limits.with_warning(lease, usage),
            metrics=progress.metrics if progress else None,
            checkpoint_problem=progress.checkpoint_problem if progress else None,
            is_build=lease.is_build,
        )


def _answers_a_beacon(frame: Frame) -> bool:
    """Return whether an answer is to a beacon. A workshop's requests have far higher refs."""
    return frame.role in ("scheduler", "bus") and frame.ref <= REGISTRATION_REF


def _on_prune(frame: Frame, prune: files.Prune, ended_before_s: float) -> Effects:
    if refusal := refusal_for(frame, prune.user, "that history", "prune it"):
        return answer(frame, refusal)
    effects = Effects(act=[records.ServeFrame(frame)])
    if prune.history:
        effects.persist.append(records.CommandsErased(prune.user, ended_before_s))
    return effects


def _pass_to_workshop(frame: Frame) -> Effects:
    """Pass on a request or the answer to a call, unless its sender has no right to send it."""
    refusal = None
    match body := frame.body:
        case frames.ReadLog():
            refusal = refusal_for(frame, body.user, f"job {body.job_id}", "read its log")
        case files.ListOutputs() | files.ReadOutput() | files.Fetched():
            refusal = refusal_for(frame, body.user, f"job {body.job_id}", "fetch its files")
        case calls.Relay() | calls.ReadResult():
            if body.user != member_of(frame.src):
                refusal = Refused(message=f"only its owner may talk to job {body.job_id}.")
        case streams.Packet() | streams.TunnelClosed() if frame.role in ("user", "admin"):
            pass  # A workshop takes these only from the port that opened the tunnel.
        case frames.OfferRunner() | copies.CopyFolder() | copies.Stage():
            pass
        case files.Room() | files.Missing() | frames.Ack() if frame.role in ("store", "scheduler"):
            pass
        case files.Chunks() | files.LogKept() | Refused() if frame.role != "host":
            pass
        case _:
            return Effects()
    if refusal:
        return answer(frame, refusal)
    return Effects(act=[records.ServeFrame(frame)])
