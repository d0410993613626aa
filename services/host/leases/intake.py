"""Takes each lease on at most once: it is started, kept for later, or ended without having run.

A lease's number is spent in the same commit that records the lease, and that commit comes before
the job starts. So a grant that is repeated, even after a restart, can start nothing.
"""

from collections.abc import Callable, Iterable
from math import inf

from gpubus.messages.frames import LeaseGrant, StopLease
from gpubus.messages.outcomes import Outcome
from gpubus.model.effects import Effects, note
from gpubus.model.overruns import overrun_warnings
from gpubus.services.host.gpus.slots import GpuSlots
from gpubus.services.host.lease_table import LeaseTable
from gpubus.services.host.leases.gates import Gates
from gpubus.services.host.leases.granted_ahead import GpuIndexes, GrantedAhead
from gpubus.services.host.leases.reporting import Reporter
from gpubus.services.host.records import Granted, LeaseRecord, SelfChecked, Spent, StartJob

_NO_ROOM = Outcome(cause="returned", detail="its host could no longer take it")
_NO_TURN = Outcome(cause="returned", detail="its turn on its GPU did not come soon enough")
_CANCELLED = Outcome(cause="cancelled")
ENOUGH_GRANTED_AHEAD = 2


class Intake:
    """Decides what becomes of each new grant, and what follows each job on its GPUs."""

    def __init__(
        self,
        spent: Spent,
        *,
        leases: LeaseTable,
        slots: GpuSlots,
        gates: Gates,
        reporter: Reporter,
        record_of: Callable[[LeaseGrant], LeaseRecord],
    ) -> None:
        self.spent = spent
        self.granted_ahead = GrantedAhead()
        self.closing = False
        self.stray_pids: tuple[int, ...] = ()  # While there are any, no GPU is known to be free.
        self.check = SelfChecked()
        self.away: tuple[str, ...] = ()  # The users whose own runners cannot take a job.
        # Whether a beacon must go out at once, ahead of the reports. A scheduler that heard first
        # of a lease that was handed back would grant the same GPU again.
        self.needs_beacon_first = False
        self._leases = leases
        self._slots = slots
        self._gates = gates
        self._reporter = reporter
        self._record_of = record_of

    def has_enough_granted_ahead(self, gpus: GpuIndexes) -> bool:
        """Return whether the GPUs will stay busy even if the scheduler hears of them late."""
        return self.granted_ahead.count_on(gpus) >= ENOUGH_GRANTED_AHEAD

    def on_closing(self, closing: bool) -> None:
        self.closing = closing

    def on_runners_away(self, users: tuple[str, ...]) -> None:
        self.away = users

    def on_strays_sampled(self, pids: tuple[int, ...]) -> None:
        self.stray_pids = pids

    def on_self_checked(self, check: SelfChecked) -> None:
        self.check = check
        self.needs_beacon_first = True

    def problem(self) -> str | None:
        """Return why the host can start no job, or None if it can."""
        if pids := self.stray_pids:
            return f"it lost its ledger, and a job from before is still running (pid {pids[0]})"
        return "its disk is full" if self.check.is_disk_full else self.check.problem

    def refuse_through(self, number: int) -> Effects:
        """Spend every number up to this one, so that a grant still on its way starts nothing."""
        spent = self.spent.through(number)
        if spent == self.spent:
            return Effects()
        self.spent = spent
        return Effects(persist=[spent])

    def on_beacon_sent(self) -> None:
        self.needs_beacon_first = False

    def on_grant(self, grant: LeaseGrant, now_s: float) -> Effects:
        if self.spent.has(grant.lease.number) or not self.check.can_record:
            return Effects()  # The scheduler repeats a grant until a beacon lists the lease.
        lease = self._record_of(grant)
        effects = self._spend(lease.number)
        effects.persist.append(Granted(grant, now_s))
        predecessor = grant.lease.after  # This is set only in a lease that is granted ahead.
        if predecessor and self._would_overtake(predecessor):
            effects += self._turn_down([lease], _NO_TURN, now_s)
        elif predecessor and not self.closing and self._slots.leases_on(lease.gpus[0]):
            self.granted_ahead.add(lease, grant, now_s)
            effects.persist.append(lease)
        elif self._may_start(lease) and self._has_the_gangs_gpus(grant):
            effects.persist.append(lease)
            effects += self._start(lease, grant)
        else:
            self.needs_beacon_first = True
            self._slots.on_turned_down(lease)
            effects += self._turn_down([lease], _NO_ROOM, now_s)
        return effects

    def on_stop(self, stop: StopLease, boot: str, now_s: float) -> Effects:
        """Cancel a lease that is not running: it may be waiting, over, or not yet known."""
        if waiting := self.granted_ahead.take(stop.number):
            return self._turn_down([waiting.lease], _CANCELLED, now_s)
        if self.spent.has(stop.number) or not self.check.can_record:
            return Effects()
        # The cancel overtook its grant, which must start nothing when it comes.
        effects = self._spend(stop.number)
        lease = LeaseRecord(
            number=stop.number, job_id=stop.job_id, user=stop.user, gpus=(), boot=boot
        )
        effects += self._turn_down([lease], _CANCELLED, now_s)
        return effects

    def on_exit(
        self, lease: LeaseRecord, outcome: Outcome, ended_s: float, now_s: float
    ) -> Effects:
        """Report the lease's end, and start the next lease that was granted ahead on its GPUs."""
        lease = lease._replace(outcome=outcome, ended_s=ended_s)
        can_wait = self.has_enough_granted_ahead(lease.gpus)
        self._reporter.add_end(lease, now_s, can_wait=can_wait, is_saved=False)
        effects = _notes_of_end(lease, outcome)
        if waiting := self.granted_ahead.take_first(lease.gpus):
            if self._may_start(waiting.lease):
                effects += self._start(waiting.lease, waiting.grant)
            else:
                self.needs_beacon_first = True
                queue = [waiting.lease, *self.granted_ahead.take_all(lease.gpus)]
                effects += self._turn_down(queue, _NO_ROOM, now_s)
        return effects

    def hand_back_overdue(self, now_s: float) -> Effects:
        """Hand back the leases that have waited too long, or all that wait on a closing host."""
        overdue = self.granted_ahead.take_overdue(inf if self.closing else now_s)
        return self._turn_down(overdue, _NO_TURN, now_s)

    def _would_overtake(self, predecessor: int) -> bool:
        """Return whether the lease that should run first never arrived, or was handed back."""
        return not self.spent.has(predecessor) or self._reporter.was_returned(predecessor)

    def _may_start(self, lease: LeaseRecord) -> bool:
        takes_jobs = not self.closing and self.problem() is None
        return takes_jobs and self._slots.fits(lease) and lease.user not in self.away

    def _has_the_gangs_gpus(self, grant: LeaseGrant) -> bool:
        """Return whether the GPUs of the fellow ranks here, which a rank also sees, still exist."""
        return grant.rank is None or self._slots.has_all(grant.rank.local_gpus)

    def _start(self, lease: LeaseRecord, grant: LeaseGrant) -> Effects:
        self._leases.on_handed_to_workshop(lease)
        if lease.term_s:  # The job waits for its first term, which only a beacon can ask for.
            self.needs_beacon_first = True
        return Effects(
            act=[StartJob(lease=lease, grant=grant), *self._gates.shut(lease, grant.rank)]
        )

    def _spend(self, number: int) -> Effects:
        self.spent = self.spent.plus(number)
        return Effects(persist=[self.spent])

    def _turn_down(self, leases: Iterable[LeaseRecord], outcome: Outcome, now_s: float) -> Effects:
        """End leases whose jobs never started."""
        effects = Effects()
        for lease in leases:
            ended = lease._replace(outcome=outcome, ended_s=now_s)
            self._reporter.add_end(ended, now_s, can_wait=False, is_saved=True)
            effects.persist.append(ended)
            effects += _notes_of_end(ended, outcome)
        return effects


def _notes_of_end(lease: LeaseRecord, outcome: Outcome) -> Effects:
    ended = note("job_done", job=lease.job_id, cause=outcome.cause, exit_code=outcome.exit_code)
    overruns = overrun_warnings(lease.job_id, outcome.work) if outcome.work else []
    return Effects(notes=[ended, *overruns])
