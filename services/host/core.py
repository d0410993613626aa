"""The GPUHost's core: announces its slots, runs each lease at most once, and reports its end."""

from collections.abc import Iterable, Sequence
from math import inf

from gpubus.messages.frames import (
    Ack,
    Beacon,
    DoneAck,
    Frame,
    JobDone,
    JobStart,
    LeaseGrant,
    ReadLog,
    Refused,
    RollCall,
    StopLease,
)
from gpubus.messages.hosts import GpuUse, HeldLease, Inventory
from gpubus.messages.jobs import Outcome, Start
from gpubus.messages.members import SCHEDULER, is_name, member_of
from gpubus.model.effects import Effects, LinkUp, Send, answer, note, warning
from gpubus.model.overruns import overrun_warnings
from gpubus.services.host.leases import (
    AdoptJob,
    CancelEverything,
    GpusSampled,
    JobExited,
    JobStarted,
    LeaseRecord,
    ServeLog,
    Settled,
    Spent,
    StartJob,
    StopJob,
)

RESEND_S = 1.0
FIRST_BEACONS_S = 0.25  # Until the scheduler has answered one.


class HostCore:
    def __init__(
        self, name: str, inventory: Inventory, spent: Spent, records: Sequence[LeaseRecord]
    ) -> None:
        self.registered = False
        self.running = {lease.number: lease for lease in records if lease.outcome is None}
        self.last_held_s: dict[int, float] = {}  # By GPU: when a job last let go of it.
        self._name, self._inventory, self._spent = name, inventory, spent
        self._unreported = {lease.number: lease for lease in records if lease.outcome}
        self._to_adopt = list(self.running.values())
        self._starts: dict[int, tuple[Start, float]] = {}
        self._settled: list[int] = []
        self._use: tuple[GpuUse, ...] = ()
        self._closing = False
        self._beacon_at_s = self._resend_at_s = -inf
        self._beacon_now = False

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        boot = self._inventory.boot
        effects = Effects(act=[AdoptJob(lease, lease.boot != boot) for lease in self._to_adopt])
        self._to_adopt = []
        for event in events:
            effects += self._on_event(event, now_s)
        effects += self._on_time(now_s)
        # Forgetting a settled lease is never urgent, so it rides on some other commit.
        if self._settled and (effects.persist or not events):
            effects.persist.append(Settled(tuple(self._settled)))
            self._settled = []
        return effects

    def _on_event(self, event: object, now_s: float) -> Effects:
        match event:
            case Frame(body=LeaseGrant() as grant) if grant.lease.host == self._name:
                return self._on_grant(grant, now_s)
            case Frame(body=StopLease() as stop):
                return self._on_stop(stop, now_s)
            case Frame(body=DoneAck(number)) if self._unreported.pop(number, None):
                self._settled.append(number)
            case Frame(body=ReadLog() as request):
                return self._on_read_log(event, request)
            case Frame(body=Ack()):
                self.registered = True
            case Frame(body=Refused(message), role="scheduler"):
                return Effects(notes=[warning("refused", reason=message)])
            case Frame(body=RollCall()) | LinkUp():
                self._beacon_now, self._resend_at_s = True, -inf
            case JobStarted(number, start, age_s):
                lease = self.running[number]
                self._starts[number] = (start, now_s - age_s)
                started = JobStart(lease.job_id, lease.user, number, start)
                notes = [note("job_started", job=lease.job_id, gpus=lease.gpus, warm=start.warm)]
                # After a restart it is old news, which only a beacon can date.
                return Effects(send=[] if age_s else [Send(SCHEDULER, started)], notes=notes)
            case JobExited(number, outcome, age_s):
                self._starts.pop(number, None)
                lease = self.running.pop(number)
                self.last_held_s.update(dict.fromkeys(lease.gpus, now_s))
                return self._end(lease, outcome, now_s - age_s, now_s)
            case GpusSampled(use):
                self._beacon_now |= _blocked(use) != _blocked(self._use)
                self._use = use
            case CancelEverything():
                self._closing = True
                return Effects(act=[StopJob(lease) for lease in self.running.values()])
        return Effects()

    def _on_grant(self, grant: LeaseGrant, now_s: float) -> Effects:
        number, gpus = grant.lease.number, grant.lease.gpus
        if self._spent.has(number) or self._closing:
            return Effects()
        lease = LeaseRecord(
            number,
            grant.job_id,
            grant.user,
            gpus,
            self._inventory.boot,
            synthetic=grant.spec.budget_s is not None,
        )
        effects = self._spend(number)
        if self._free().issuperset(gpus):
            self.running[number] = lease
            effects += Effects(persist=[lease], act=[StartJob(lease, grant)])
        else:
            # The beacon goes first, or the scheduler would grant the same GPU again.
            effects.send.append(self._beacon(now_s))
            returned = Outcome("returned", detail="its GPU was no longer free")
            effects += self._end(lease, returned, now_s, now_s)
        return effects

    def _on_stop(self, stop: StopLease, now_s: float) -> Effects:
        if stop.number in self.running:
            return Effects(act=[StopJob(self.running[stop.number])])
        if self._spent.has(stop.number):
            return Effects()
        # The cancel overtook its grant, which must start nothing when it comes.
        effects = self._spend(stop.number)
        lease = LeaseRecord(stop.number, stop.job_id, stop.user, (), self._inventory.boot)
        effects += self._end(lease, Outcome("cancelled"), now_s, now_s)
        return effects

    def _on_read_log(self, frame: Frame, request: ReadLog) -> Effects:
        if is_name(request.user) and (
            request.user == member_of(frame.src) or frame.role == "admin"
        ):
            return Effects(act=[ServeLog(frame)])
        message = (
            f"job {request.job_id} is not yours: only its owner or the admin may read its log."
        )
        return answer(frame, Refused(message))

    def _spend(self, number: int) -> Effects:
        self._spent = self._spent.plus(number)
        return Effects(persist=[self._spent])

    def _end(self, lease: LeaseRecord, outcome: Outcome, ended_s: float, now_s: float) -> Effects:
        if not self._unreported:
            self._resend_at_s = now_s + RESEND_S
        lease = self._unreported[lease.number] = lease._replace(outcome=outcome, ended_s=ended_s)
        ended = note("job_done", job=lease.job_id, cause=outcome.cause, exit_code=outcome.exit_code)
        overruns = overrun_warnings(lease.job_id, outcome.work) if outcome.work else []
        return Effects(persist=[lease], send=[_report(lease, now_s)], notes=[ended, *overruns])

    def _on_time(self, now_s: float) -> Effects:
        effects = Effects()
        if self._unreported and now_s >= self._resend_at_s:
            self._resend_at_s = now_s + RESEND_S
            effects.send += [_report(lease, now_s) for lease in self._unreported.values()]
        if self._beacon_now or now_s >= self._beacon_at_s:
            period_s = self._inventory.beacon_s
            self._beacon_at_s = now_s + (
                period_s if self.registered else min(period_s, FIRST_BEACONS_S)
            )
            self._beacon_now = False
            effects.send.append(self._beacon(now_s))
        effects.wake_at_s = min(self._beacon_at_s, self._resend_at_s if self._unreported else inf)
        return effects

    def _free(self) -> set[int]:
        held = {gpu for lease in self.running.values() for gpu in lease.gpus}
        return {gpu.index for gpu in self._inventory.gpus} - held - _blocked(self._use)

    def _beacon(self, now_s: float) -> Send:
        held = []
        for number, job_id, user, gpus, *_ in self.running.values():
            start, started_s = self._starts.get(number, (None, now_s))
            held.append(HeldLease(number, job_id, user, gpus, start, now_s - started_s))
        free = len(self._free())
        beacon = Beacon(self._inventory, free, self._use, tuple(held), self._spent.highest)
        return Send(SCHEDULER, beacon, ref=0 if self.registered else 1)


def _report(lease: LeaseRecord, now_s: float) -> Send:
    assert lease.outcome is not None
    age_s = max(now_s - lease.ended_s, 0)
    return Send(SCHEDULER, JobDone(lease.job_id, lease.user, lease.number, lease.outcome, age_s))


def _blocked(use: Iterable[GpuUse]) -> set[int]:
    return {sample.gpu for sample in use if sample.blocked}
