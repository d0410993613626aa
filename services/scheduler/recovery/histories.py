"""Gets one host's history: what became of each lease that the journal may not know the end of.

A host of release 0.3 keeps no history. Its beacon and its unacknowledged ends are all that it can
tell, and every other lease number that it has seen is unexplained.
"""

from collections.abc import Collection, Iterator, Mapping
from math import inf
from typing import NamedTuple

from gpubus.messages import levels
from gpubus.messages.frames import Beacon, JobDone
from gpubus.messages.hosts import HeldLease
from gpubus.messages.jobs import Lease
from gpubus.messages.outcomes import Outcome
from gpubus.messages.recovery import AskHistory, History, PastLease, Sealed
from gpubus.model.effects import Effects, Send
from gpubus.services.scheduler.journal.recovery_records import Gap, Suspect
from gpubus.services.scheduler.lifecycle.beacons import is_another_host
from gpubus.services.scheduler.lifecycle.liveness import MISSED_BEACONS

RESEND_S = 0.5
ENDS_RESENT_S = 2.5  # In this time a host repeats each unacknowledged end twice.
REFUSED_LEASES = 10_000  # Far more grants than can be on their way to one host.


class HostHistory(NamedTuple):
    """All that one host has told."""

    suspect: Suspect
    beacon: Beacon  # Its `highest_lease` counts the numbers that the host was told to refuse.
    leases: Mapping[int, PastLease]  # By number.
    heard_s: float
    asked: Collection[int]  # The numbers that were asked for, besides those above the journal's.
    forgotten_through: float
    roster: Sealed | None = None

    def never_had(self, number: int) -> bool:
        """Whether that lease's grant provably never came."""
        was_asked = number > self.suspect.last_lease or number in self.asked
        return was_asked and number not in self.leases and number > self.forgotten_through

    def held(self, number: int) -> HeldLease | None:
        return next((each for each in self.beacon.leases if each.number == number), None)

    def gap(self) -> Gap | None:
        """Return why the host may have run jobs that it has not told of, or None if it has not."""
        after = self.suspect.last_lease
        told = sum(after < number <= self.forgotten_through for number in self.leases)
        if told >= self.forgotten_through - after:
            return None
        return "forgetful" if keeps_a_history(self.beacon) else "too old"


def keeps_a_history(beacon: Beacon) -> bool:
    return levels.RECOVERY.is_known_at(beacon.inventory.known_level())


def _is_only_a_stop(past: PastLease) -> bool:
    """Whether the ledger heard the lease's stop but not its grant, which a lost one may have."""
    return not past.origin and past.outcome == Outcome(cause="cancelled")


class Inquiry:
    """Asks a host for its history, a page at a time, from its first beacon on."""

    def __init__(
        self,
        suspect: Suspect,
        beacon: Beacon,
        *,
        last_lease: int,
        wants_roster: bool,
        refs: Iterator[int],
        now_s: float,
    ) -> None:
        self.history: HostHistory | None = None  # Set once it is whole.
        self.ledger = beacon.inventory.ledger
        self.heard_s = now_s  # When the host last sent a beacon.
        self.patience_s = MISSED_BEACONS * beacon.inventory.beacon_s
        self._suspect = suspect
        self._beacon = beacon
        self._refs = refs
        self._began_s = now_s
        self._leases: dict[int, PastLease] = {}
        self._roster: Sealed | None = None
        held = (lease.number for lease in beacon.leases if lease.number <= suspect.last_lease)
        self._asked = {*suspect.open_leases, *held}
        self._request = AskHistory(
            after=suspect.last_lease,
            numbers=tuple(sorted(self._asked)),
            with_roster=wants_roster,
            refuse_through=max(last_lease, beacon.highest_lease) + REFUSED_LEASES,
        )
        self._ref = next(refs)
        self._send_at_s = -inf

    def on_beacon(self, beacon: Beacon, now_s: float) -> None:
        self.heard_s = now_s
        self._beacon = beacon

    def on_job_done(self, done: JobDone) -> None:
        if self.history is None and not keeps_a_history(self._beacon):
            lease = Lease(
                host=self._suspect.name,
                vlan=self._beacon.inventory.vlan,
                number=done.number,
                gpus=(),
            )
            self._leases[done.number] = PastLease(
                job_id=done.job_id,
                user=done.user,
                attempt=0,
                lease=lease,
                outcome=done.outcome,
                ended_ago_s=done.age_s,
            )

    def on_page(self, page: History, ref: int, now_s: float) -> bool:
        """Take a page, and return whether it was the one that was asked for."""
        if self.history or ref != self._ref or page.ledger != self.ledger:
            return False
        self._leases.update((each.lease.number, each) for each in page.leases)
        self._roster = self._roster or page.roster
        if page.more and page.leases:
            last = page.leases[-1].lease.number
            self._request = self._request._replace(
                after=max(self._request.after, last),
                numbers=tuple(number for number in self._request.numbers if number > last),
                with_roster=False,
            )
            self._ref = next(self._refs)
            self._send_at_s = -inf
        else:
            highest = max(self._request.refuse_through, *self._leases, 0)
            self._conclude(page.forgotten_through, highest, now_s)
        return True

    def advance(self, now_s: float) -> Effects:
        """Send the question if it is due. For an old host, see whether it has told all it can."""
        if self.history:
            return Effects()
        if not keeps_a_history(self._beacon):
            return self._listen_to_an_old_host(now_s)
        effects = Effects()
        if now_s >= self._send_at_s:
            self._send_at_s = now_s + RESEND_S
            effects.send.append(Send(self._suspect.name, self._request, self._ref))
        effects.wake_at_s = self._send_at_s
        return effects

    def _listen_to_an_old_host(self, now_s: float) -> Effects:
        beacon = self._beacon
        known = {*self._leases, *(lease.number for lease in beacon.leases)}
        after = self._suspect.last_lease
        unexplained = beacon.highest_lease - after - sum(number > after for number in known)
        may_tell_more = unexplained > 0 or not self._asked <= known
        if may_tell_more and now_s < self._began_s + ENDS_RESENT_S:
            return Effects(wake_at_s=self._began_s + ENDS_RESENT_S)
        for held in beacon.leases:
            self._leases.setdefault(held.number, self._as_past(held))
        self._conclude(beacon.highest_lease, beacon.highest_lease, now_s)
        return Effects()

    def _as_past(self, held: HeldLease) -> PastLease:
        lease = Lease(
            host=self._suspect.name,
            vlan=self._beacon.inventory.vlan,
            number=held.number,
            gpus=held.gpus,
            gpu_memory_bytes=held.gpu_memory_bytes,
            cpus=held.cpus,
            memory_bytes=held.memory_bytes,
        )
        return PastLease(
            job_id=held.job_id,
            user=held.user,
            attempt=0,
            lease=lease,
            granted_ago_s=held.running_s,
            start=held.start,
        )

    def _conclude(self, forgotten_through: float, highest_lease: int, now_s: float) -> None:
        known, heard = self._suspect.inventory, self._beacon.inventory
        if is_another_host(known, heard) if known else heard.first_ledger:
            forgotten_through = inf  # Nobody knows how far the ledger before this one had come.
            self._leases = {
                n: past for n, past in self._leases.items() if not _is_only_a_stop(past)
            }
        self.history = HostHistory(
            suspect=self._suspect,
            beacon=self._beacon._replace(highest_lease=highest_lease),
            leases=self._leases,
            heard_s=now_s,
            asked=self._asked,
            forgotten_through=forgotten_through,
            roster=self._roster,
        )
