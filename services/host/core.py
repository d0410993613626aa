"""The GPUHost's core: announces its slots, runs each lease at most once, and reports its end."""

from collections.abc import Callable, Sequence
from math import inf

from gpubus.messages import frames
from gpubus.messages.frames import Beacon, Frame, JobDone, JobStart, LeaseGrant, StopLease
from gpubus.messages.hosts import HeldLease, Inventory
from gpubus.messages.jobs import Outcome, Start
from gpubus.messages.members import SCHEDULER
from gpubus.model.effects import Effects, LinkUp, Send, note, warning
from gpubus.model.overruns import overrun_warnings
from gpubus.services.host import leases, verdicts
from gpubus.services.host.gates import Gates
from gpubus.services.host.leases import AdoptJob, LeaseRecord, Spent, StopJob
from gpubus.services.host.requests import for_a_workshop
from gpubus.services.host.room import Room
from gpubus.services.host.saving import Saving
from gpubus.services.host.watch import Tolerance, Watch

RESEND_S = 1.0
FIRST_BEACONS_S = 0.25  # Until the scheduler has answered one.
RENEWALS_IN_A_TERM = 4


class HostCore:
    def __init__(
        self,
        name: str,
        inventory: Inventory,
        spent: Spent,
        records: Sequence[LeaseRecord],
        place_of: Callable[[LeaseGrant], str] = lambda grant: "",
        tolerance: Tolerance | None = None,
    ) -> None:
        self.unregistered: str | None = "the scheduler has not answered."  # None once it has.
        self.spent = spent
        self.running = {lease.number: lease for lease in records if lease.outcome is None}
        self.unreported = {lease.number: lease for lease in records if lease.outcome}
        self.keepers: dict[int, int] = {}  # By lease.
        self.last_held_s: dict[int, float] = {}  # By GPU: when a job last let go of it.
        self._name, self._inventory, self._place_of = name, inventory, place_of
        self._to_adopt = list(self.running.values())
        self._gates = Gates(self.running)
        self._room = Room(inventory.gpus, self.running)
        self._watch = Watch(self.running, self._room, tolerance or Tolerance())
        self._starts: dict[int, tuple[Start, float]] = {}
        self._saving = Saving()
        self._away: tuple[str, ...] = ()
        self._closing = self._disk_full = False
        self._beacon_at_s = self._resend_at_s = -inf
        self._beacon_now = False

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        boot = self._inventory.boot
        effects = Effects(act=[AdoptJob(lease, lease.boot != boot) for lease in self._to_adopt])
        self._to_adopt = []
        for event in events:
            if isinstance(event, Frame):
                effects += self._on_frame(event, now_s)
            else:
                effects += self._on_local_event(event, now_s)
        effects += self._on_time(now_s)
        if effects.persist or now_s >= self._saving.due_s():
            effects.persist += self._saving.take()
        effects.wake_at_s = min(effects.wake_at_s, self._saving.due_s())
        return effects

    def _on_frame(self, frame: Frame, now_s: float) -> Effects:
        match body := frame.body:
            case LeaseGrant() if body.ledger in ("", self._inventory.ledger):
                return self._on_grant(body, now_s) if body.lease.host == self._name else Effects()
            case StopLease():
                return self._on_stop(body, now_s)
            case frames.DoneAck(number) if self.unreported.pop(number, None):
                self._saving.add_settled(number, now_s)
            case frames.Renewal():
                return Effects(act=self._gates.on_renewal(body))
            case frames.CheckPaths():
                return Effects(act=[body])
            case frames.RollCall():
                self._beacon_now, self._resend_at_s = True, -inf
            case frames.Ack() if frame.role == "scheduler":
                self.unregistered = None
            case frames.Refused(message) if frame.role in ("scheduler", "bus") and frame.ref <= 1:
                is_news, self.unregistered = self.unregistered != message, message
                return Effects(notes=[warning("refused", reason=message)] * is_news)
            case _:
                return for_a_workshop(frame)
        return Effects()

    def _on_local_event(self, event: object, now_s: float) -> Effects:
        match event:
            case LinkUp():
                self._beacon_now, self._resend_at_s = True, -inf
            case leases.JobStarted(number, start, age_s, keeper):
                lease = self.running[number]
                self._starts[number], self.keepers[number] = (start, now_s - age_s), keeper
                started = JobStart(lease.job_id, lease.user, number, start)
                notes = [note("job_started", job=lease.job_id, gpus=lease.gpus, warm=start.warm)]
                # After a restart it is old news, which only a beacon can date.
                effects = Effects(send=[] if age_s else [Send(SCHEDULER, started)], notes=notes)
                if lease.place and lease.keeper != keeper:
                    self.running[number] = lease._replace(keeper=keeper)
                    effects.persist.append(self.running[number])
                return effects
            case leases.JobExited():
                return self._on_exit(event, now_s)
            case leases.RankReady(number, port):
                self._gates.ports[number], self._beacon_now = port, True
            case leases.GpusSampled(use, footprints):
                self._beacon_now |= self._room.update(use)
                effects = self._watch.on_sample(footprints, now_s, may_save=not self._disk_full)
                self._beacon_now |= bool(effects.notes)
                return effects
            case leases.RunnersAway(users):
                self._beacon_now |= users != self._away
                self._away = users
            case leases.DiskSampled(full):
                self._disk_full = full
            case leases.Located(address):
                self._inventory = self._inventory._replace(address=address)
            case leases.Closing(closing, cancel):
                self._beacon_now |= closing != self._closing
                self._closing = closing
                return Effects(act=[StopJob(lease) for lease in self.running.values() if cancel])
        return Effects()

    def _on_exit(self, exited: leases.JobExited, now_s: float) -> Effects:
        number, outcome, age_s = exited
        lease = self.running.pop(number)
        if usage := self._watch.usage_of(lease):
            outcome = outcome._replace(usage=usage)
        self._starts.pop(number, None)
        self.keepers.pop(number, None)
        self._gates.forget(number)
        self._watch.forget(number)
        self.last_held_s.update(dict.fromkeys(lease.gpus, now_s))
        outcome = verdicts.judged(lease, outcome, self._inventory.boot, self._closing)
        effects = self._end(lease, outcome, now_s - age_s, now_s)
        self._saving.add_outcome(effects.persist.pop(), now_s)
        return effects

    def _on_grant(self, grant: LeaseGrant, now_s: float) -> Effects:
        number = grant.lease.number
        if number in self.running:
            return self._on_news(self.running[number], grant)
        if self.spent.has(number):
            return Effects()
        lease = LeaseRecord.of(grant, self._inventory.boot, self._place_of(grant))
        effects = self._spend(number)
        if self._room.fits(lease) and not self._closing and lease.user not in self._away:
            self.running[number] = lease
            self._beacon_now |= bool(lease.term_s)
            actions = [leases.StartJob(lease, grant), *self._gates.shut(lease, grant.rank)]
            effects += Effects(persist=[lease], act=actions)
        else:
            # The beacon goes first, or the scheduler would grant the same GPU again.
            effects.send.append(self._beacon(now_s))
            returned = Outcome("returned", detail="its host could no longer take it")
            effects += self._end(lease, returned, now_s, now_s)
        return effects

    def _on_news(self, lease: LeaseRecord, grant: LeaseGrant) -> Effects:
        effects = Effects(act=self._gates.on_news(lease, grant.rank))
        if grant.spec.time_s != lease.time_s:
            lease = lease._replace(time_s=grant.spec.time_s, amended=True)
            self.running[lease.number], self._beacon_now = lease, True
            effects += Effects(persist=[lease], act=[leases.Amend(lease)])
        return effects

    def _on_stop(self, stop: StopLease, now_s: float) -> Effects:
        if stop.number in self.running:
            self._watch.stopping.add(stop.number)
            return Effects(act=[StopJob(self.running[stop.number])])
        if self.spent.has(stop.number):
            return Effects()
        # The cancel overtook its grant, which must start nothing when it comes.
        effects = self._spend(stop.number)
        lease = LeaseRecord(stop.number, stop.job_id, stop.user, (), self._inventory.boot)
        effects += self._end(lease, Outcome("cancelled"), now_s, now_s)
        return effects

    def _spend(self, number: int) -> Effects:
        self.spent = self.spent.plus(number)
        return Effects(persist=[self.spent])

    def _end(self, lease: LeaseRecord, outcome: Outcome, ended_s: float, now_s: float) -> Effects:
        if not self.unreported:
            self._resend_at_s = now_s + RESEND_S
        lease = self.unreported[lease.number] = lease._replace(outcome=outcome, ended_s=ended_s)
        ended = note("job_done", job=lease.job_id, cause=outcome.cause, exit_code=outcome.exit_code)
        overruns = overrun_warnings(lease.job_id, outcome.work) if outcome.work else []
        return Effects(persist=[lease], send=[_report(lease, now_s)], notes=[ended, *overruns])

    def _on_time(self, now_s: float) -> Effects:
        effects = Effects()
        if self.unreported and now_s >= self._resend_at_s:
            self._resend_at_s = now_s + RESEND_S
            effects.send += [_report(lease, now_s) for lease in self.unreported.values()]
        if self._beacon_now or now_s >= self._beacon_at_s:
            self._beacon_at_s = now_s + min(
                self._inventory.beacon_s,
                FIRST_BEACONS_S if self.unregistered else inf,
                (self._gates.shortest_term_s() or inf) / RENEWALS_IN_A_TERM,
            )
            self._beacon_now = False
            effects += self._enforce(now_s)
            effects.send.append(self._beacon(now_s))
        effects.wake_at_s = min(self._beacon_at_s, self._resend_at_s if self.unreported else inf)
        return effects

    def _enforce(self, now_s: float) -> Effects:
        """With each beacon, since a stop can miss a runner that is away."""
        effects = Effects()
        for number, (_, started_s) in self._starts.items():
            lease = self.running[number]
            is_left_alone = not lease.verdict and number not in self._watch.stopping
            if is_left_alone and verdicts.is_overdue(lease, now_s - started_s):
                lease = self.running[number] = lease._replace(verdict=verdicts.OUT_OF_TIME)
                effects.persist.append(lease)
            if lease.verdict:
                effects.act.append(StopJob(lease))
        return effects

    def _held(self, lease: LeaseRecord, now_s: float) -> HeldLease:
        start, started_s = self._starts.get(lease.number, (None, now_s))
        return HeldLease(
            *(lease.number, lease.job_id, lease.user, lease.gpus),
            *(start, now_s - started_s, self._gates.ports.get(lease.number, 0)),
            *(lease.gpu_memory_bytes, lease.cpus, lease.memory_bytes),
            *(lease.time_s, self._watch.usage_of(lease)),
        )

    def _beacon(self, now_s: float) -> Send:
        beacon = Beacon(
            self._inventory,
            len(self._room.free()),
            self._room.use,
            tuple(self._held(lease, now_s) for lease in self.running.values()),
            self.spent.highest,
            self._closing or self._disk_full,
            self._away,
            self._gates.ask(now_s),
        )
        return Send(SCHEDULER, beacon, ref=1 if self.unregistered else 0)


def _report(lease: LeaseRecord, now_s: float) -> Send:
    assert lease.outcome is not None
    age_s = max(now_s - lease.ended_s, 0)
    return Send(SCHEDULER, JobDone(lease.job_id, lease.user, lease.number, lease.outcome, age_s))
