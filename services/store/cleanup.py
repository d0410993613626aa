"""Deletes the snapshots and logs that are old, or that a user prunes.

Logs are deleted at once. Snapshots go in a **round**, since only the scheduler knows which of them
a job still needs. The Store picks those that have not been used for long enough, and asks the
scheduler to release them. It deletes each one that is released, unless somebody has sealed or
pinned it since the Store asked.

Some snapshots are **unwanted**, whatever their age: copies that the scheduler has discarded, and
versions of data sets that have lost their name. A round for them begins at once, and again every
so often while a job still needs one. A data set's newest version is in no round.
"""

from dataclasses import dataclass
from itertools import count
from math import inf

from gpubus.bus.calls import RESEND_S
from gpubus.messages.files import Prune, Pruned, Release, Released, SnapshotId
from gpubus.messages.frames import Frame
from gpubus.messages.members import SCHEDULER
from gpubus.model.ages import Ages
from gpubus.model.effects import Effects, Send, answer, first_ref
from gpubus.services.store.changes import LogsDropped, Quotas, Shelf, SnapshotsDropped, Swept

CLEAN_EVERY_S = 600.0
AWAIT_PIN_S = 60.0  # A snapshot sealed so recently has a job on its way to the scheduler.
UPLOADING_S = 600.0  # Unsealed chunks that are newer than this may be an upload's.
RESUME_WITHIN_S = 86400.0  # Unless pruned, the chunks of a broken upload are kept for this long.
SNAPSHOTS_IN_A_ROUND = 10_000
RETRY_UNWANTED_S = 30.0
AWAIT_SWEEP_S = 10.0  # After this, a Prune is told what has been freed so far.


@dataclass
class _Round:
    request: Frame | None  # The Prune to answer. None for a round that the Store began.
    user: str | None
    unsealed_before: float
    candidates: dict[SnapshotId, None]  # A set that keeps its order.
    bytes_before: int
    resend_at_s: float
    dropped_s: float | None = None  # When the round's snapshots were dropped.


class Cleaner:
    def __init__(self, quotas: Quotas, shelf: Shelf, now_s: float, ages: Ages) -> None:
        self._quotas = quotas
        self._ages = ages
        self._shelf = shelf
        self._refs = count(first_ref(now_s))
        self._rounds: dict[int, _Round] = {}
        self._awaiting_pins: dict[SnapshotId, float] = {}
        self._every_s = max(min(CLEAN_EVERY_S, quotas.keep_snapshots_s, quotas.keep_logs_s), 1)
        self._clean_at_s = now_s + min(self._every_s, 60)
        self._free_at_s = now_s + RETRY_UNWANTED_S  # When to look for unwanted snapshots.
        self._has_new_unwanted = False
        self._unwanted_round: int | None = None

    def spare(self, snapshot: SnapshotId, awaits_pin_since_s: float | None = None) -> None:
        """Take a snapshot that has just been sealed or pinned out of every round.

        After a Seal, `awaits_pin_since_s` is given. New rounds then leave the snapshot out too,
        until its Pin comes or `AWAIT_PIN_S` has passed.
        """
        for each in self._rounds.values():
            each.candidates.pop(snapshot, None)
        if awaits_pin_since_s is None:
            self._awaiting_pins.pop(snapshot, None)
        else:
            self._awaiting_pins[snapshot] = awaits_pin_since_s

    def free_unwanted(self) -> None:
        """Take note that this batch may make snapshots unwanted. Their round begins in the next."""
        self._has_new_unwanted = True

    def unanswered_prunes(self) -> list[Frame]:
        return [each.request for each in self._rounds.values() if each.request]

    def prune(self, frame: Frame, prune: Prune, now_s: float) -> Effects:
        """Begin a round for a user's Prune, unless the frame repeats one that is under way."""
        if any(each.src == frame.src and each.body == prune for each in self.unanswered_prunes()):
            return Effects()
        before = self._ages.prune_cutoff(prune.older_than_s, now_s)
        unsealed_before = min(before, self._ages.prune_cutoff(UPLOADING_S, now_s))
        self._begin(frame, prune.user, before, unsealed_before, now_s)
        if not prune.history:
            return Effects()
        dropped = LogsDropped(
            user=prune.user,
            written_before=before,
            quota_bytes=self._quotas.log_quota_bytes,
            only_closed=True,
        )
        return Effects(persist=[dropped])

    def end_batch(self, answers: list[Frame], now_s: float) -> Effects:
        """Move each round on. Call this last in a batch, after every Seal and Pin in it."""
        effects = Effects()
        if now_s >= self._clean_at_s:
            effects += self._clean(now_s)
        if now_s >= self._free_at_s and self._unwanted_round not in self._rounds:
            self._begin_for_unwanted(now_s)
        if self._has_new_unwanted:
            self._has_new_unwanted = False
            self._free_at_s = now_s
        released = {f.ref: f.body.snapshots for f in answers if isinstance(f.body, Released)}
        for ref, each in list(self._rounds.items()):
            if each.dropped_s is not None:  # In an earlier batch, so the shelf shows it by now.
                effects += self._end(ref, each.dropped_s, now_s)
            elif ref in released or not each.candidates:
                deletable = tuple(s for s in released.get(ref, ()) if s in each.candidates)
                if deletable or each.unsealed_before > -inf:
                    dropped = SnapshotsDropped(deletable, each.user, each.unsealed_before)
                    effects.persist.append(dropped)
                each.dropped_s = now_s
                each.resend_at_s = now_s  # Wake at once, to answer.
            elif now_s >= each.resend_at_s:
                each.resend_at_s = now_s + RESEND_S
                effects.send.append(Send(SCHEDULER, Release(snapshots=tuple(each.candidates)), ref))
        resends_at_s = [each.resend_at_s for each in self._rounds.values()]
        free_at_s = inf if self._unwanted_round in self._rounds else self._free_at_s
        effects.wake_at_s = min(self._clean_at_s, free_at_s, *resends_at_s)
        if self._shelf.needs_sweeping():
            effects.persist.append(Swept())
            effects.wake_at_s = now_s
        return effects

    def _end(self, ref: int, dropped_s: float, now_s: float) -> Effects:
        """End a round whose snapshots are dropped. A Prune first waits for their space."""
        each = self._rounds[ref]
        if each.request and self._shelf.needs_sweeping() and now_s < dropped_s + AWAIT_SWEEP_S:
            return Effects()
        del self._rounds[ref]
        if not each.request:
            return Effects()
        freed = max(each.bytes_before - self._shelf.total_bytes(), 0)
        return answer(each.request, Pruned(freed_bytes=freed))

    def _clean(self, now_s: float) -> Effects:
        quotas = self._quotas
        self._clean_at_s = now_s + self._every_s
        others = (each for ref, each in self._rounds.items() if ref != self._unwanted_round)
        if all(each.request for each in others):
            unused_before = self._ages.expiry_cutoff(quotas.keep_snapshots_s, now_s)
            unsealed_before = self._ages.expiry_cutoff(RESUME_WITHIN_S, now_s)
            self._begin(None, None, unused_before, unsealed_before, now_s)
        old = LogsDropped(
            user=None,
            written_before=self._ages.expiry_cutoff(quotas.keep_logs_s, now_s),
            quota_bytes=quotas.log_quota_bytes,
            only_closed=False,
        )
        return Effects(persist=[old])

    def _begin(
        self, request: Frame | None, user: str | None, before: float, unsealed: float, now_s: float
    ) -> None:
        """Begin a round for the snapshots that were last used before `before`.

        The round also deletes the chunks that are in no snapshot and were put before `unsealed`.
        """
        self._rounds[next(self._refs)] = _Round(
            request=request,
            user=user,
            unsealed_before=unsealed,
            candidates=self._candidates(self._shelf.unused_since(user, before), now_s),
            bytes_before=self._shelf.total_bytes() if request else 0,
            resend_at_s=now_s,
        )

    def _begin_for_unwanted(self, now_s: float) -> None:
        """Begin a round for the unwanted snapshots."""
        unwanted = self._shelf.unwanted()
        self._free_at_s = now_s + RETRY_UNWANTED_S if unwanted else inf
        if candidates := self._candidates(unwanted, now_s):
            self._unwanted_round = next(self._refs)
            self._rounds[self._unwanted_round] = _Round(
                request=None,
                user=None,
                unsealed_before=-inf,
                candidates=candidates,
                bytes_before=0,
                resend_at_s=now_s,
            )

    def _candidates(self, snapshots: list[SnapshotId], now_s: float) -> dict[SnapshotId, None]:
        """Return as many of the snapshots as fit a round, less those that await a Pin."""
        awaiting = self._awaiting_pins.items()
        self._awaiting_pins = {s: at_s for s, at_s in awaiting if now_s < at_s + AWAIT_PIN_S}
        free = [snapshot for snapshot in snapshots if snapshot not in self._awaiting_pins]
        return dict.fromkeys(free[:SNAPSHOTS_IN_A_ROUND])
