"""Stands between the bus and the rest of the core, and keeps back what it is too early to judge.

Nearly always it only looks at each beacon, and counts the commit. It **pauses** the scheduler in
two cases, each for `silent_after` at most:

- A start that cannot vouch for its journal waits for a beacon from each host, since any of them may
  show a rollback.
- After a rollback has been noticed, it waits for each host's history, and then settles.

While it is paused, the scheduler grants nothing, changes no job and gives out no id. It answers
questions about what it knows, and renews the terms of running jobs. Afterwards only the frames of
the hosts that are still **unreached** are kept back, each until that host has told its history.

docs/internals/recovery.md gives the reasoning.
"""

from collections.abc import Sequence
from itertools import count
from math import inf

from gpubus.messages import asking, frames
from gpubus.messages.frames import Beacon, Frame, JobDone
from gpubus.messages.job_keys import JobAddress
from gpubus.messages.joining import ListMembers, RosterHeld
from gpubus.messages.members import EVERYONE, Roster
from gpubus.messages.recovery import History, RecoveryReport, Rollback
from gpubus.messages.speeds import ListSpeeds
from gpubus.model.effects import Effects, Send, answer, first_ref, warning
from gpubus.services.scheduler.journal.changes import HostMarked, Recovered
from gpubus.services.scheduler.journal.recovery_records import Mark, RecoveryRecord, Suspect
from gpubus.services.scheduler.lifecycle.beacons import HostReports, is_another_host
from gpubus.services.scheduler.members.roster_changes import merged
from gpubus.services.scheduler.members.roster_sync import RosterSync
from gpubus.services.scheduler.recovery.deferred import KEEP_S, DeferredFrames
from gpubus.services.scheduler.recovery.detection import LeaseSigns
from gpubus.services.scheduler.recovery.histories import HostHistory, Inquiry, keeps_a_history
from gpubus.services.scheduler.recovery.job_ids import with_mark
from gpubus.services.scheduler.recovery.marks import Marks
from gpubus.services.scheduler.recovery.settlement import settle
from gpubus.services.scheduler.recovery.surroundings import Surroundings, Witnessed
from gpubus.services.scheduler.state import audit
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.doubts import RELEASE_IS_OUT_OF_DATE

COPIED_BACK = Rollback(cause="copied back")
NEXT_PAGE_S = 2.0  # A pause lasts at least this long after each page of a history.
LONGEST_PAUSES = 6  # But never longer than this many times `silent_after`.
_WHY_CHECKING = "the head has just started, and waits a moment to hear from its hosts"
_WHY_ASKING = "the head was rolled back, and is asking its hosts what they ran"
_HARMLESS = (asking.ListHosts, asking.ListEnded, ListSpeeds, ListMembers, RosterHeld)
_FOR_LEASES = (frames.LeaseGrant, frames.StopLease)


class Recovery:
    """Screens each batch of events before the core handles it, and completes its effects.

    With no `surroundings`, as in a trace's replay, the journal is trusted and nothing is sealed.
    """

    def __init__(
        self,
        state: ClusterState,
        recovered: Recovered,
        surroundings: Surroundings | None,
        reports: HostReports,
        roster_sync: RosterSync,
        now_s: float,
    ) -> None:
        self._state = state
        self._surroundings = surroundings
        self._reports = reports
        self._roster_sync = roster_sync
        self._marks = Marks(state, recovered, surroundings.run if surroundings else "")
        is_trusted = surroundings is None or surroundings.last_mark(recovered.mark) is not None
        self._signs = LeaseSigns(state, recovered.hosts)
        self._deferred = DeferredFrames()
        self._inquiries: dict[str, Inquiry] = {}
        self._refs = count(first_ref(now_s))
        self._has_started = False
        self._has_asked = False  # In this run.
        self._paused_s = self._pause_ends_s = inf
        # The hosts whose first beacons must be judged before any of their other frames.
        self._unjudged = set()
        if not is_trusted:
            self._unjudged = {name for name, host in state.hosts.items() if not host.is_forgotten()}
        # The hosts that were the head's own in the journal, and are no longer in its settings.
        self._dropped = [
            host.name
            for host in recovered.hosts
            if host.name not in recovered.forgotten and state.is_an_outsider(host.name)
        ]

    def is_paused(self) -> bool:
        return self._pause_ends_s < inf

    def why_paused(self) -> str:
        return _WHY_ASKING if self._is_asking() else _WHY_CHECKING

    def witnessed(self) -> Witnessed | None:
        """Return what the witness should say after this commit, or None to leave it as it is."""
        if self._surroundings is None or (self.is_paused() and not self._is_asking()):
            return None  # A restart would take the journal as vouched for.
        return Witnessed(mark=self._marks.latest, boot=self._surroundings.boot)

    # A batch.

    def screen(self, events: Sequence[object], effects: Effects, now_s: float) -> Sequence[object]:
        """Return the events that the core should handle now. Add to `effects` what else to do."""
        if not self._has_started:
            self._has_started = True
            effects += self._start(now_s)
        for event in events:
            if type(event) is Frame:
                if type(event.body) is Beacon:
                    effects += self._on_beacon(event, event.body, now_s)
                elif type(event.body) is JobDone:
                    self._signs.on_job_done(event.src, event.body.number)
                elif type(event.body) is RosterHeld:
                    effects += self._on_roster_held(event, event.body, now_s)
        if not (
            self.is_paused() or self._state.rollback.unreached or self._unjudged or self._deferred
        ):
            return events

        passed = []
        for event in events:
            if not isinstance(event, Frame) or not self._must_wait(event):
                passed.append(event)
            elif isinstance(event.body, History):
                effects += self._on_page(event, event.body, now_s)
            else:
                effects += self._defer(event, now_s)
        if self.is_paused() or self._inquiries:
            effects += self._advance(now_s)
        if self.is_paused():
            return passed
        return [*self._deferred.take(self._must_wait, now_s), *passed]

    def on_beacon_handled(self, host: str, beacon: Beacon, now_s: float) -> None:
        if host in self._state.hosts:
            self._marks.on_beacon(host, beacon, now_s)

    def end_batch(self, effects: Effects) -> None:
        """Count the commit, and take out what a host must not be told before it has been heard."""
        if effects.send and (self._state.rollback.unreached or self._unjudged):
            effects.send = [
                send
                for send in effects.send
                if not (isinstance(send.body, _FOR_LEASES) and self._is_unheard(send.dst))
            ]
        self._marks.end_batch(effects)

    def _is_asking(self) -> bool:
        return bool(self._state.rollback.record and self._state.rollback.record.report.is_asking)

    def _is_unheard(self, host: str) -> bool:
        return host in self._state.rollback.unreached or host in self._unjudged

    def _must_wait(self, frame: Frame) -> bool:
        if not self.is_paused():
            address = JobAddress.from_text(frame.src) if frame.role == "job" else None
            if address:
                return self._is_unheard(address.host)
            is_a_report = frame.role == "host" and not isinstance(frame.body, RosterHeld)
            return is_a_report and self._is_unheard(frame.src)
        if frame.role == "job":  # Its own lease may be one that has yet to be adopted.
            return True
        last = self._state.last_job_id  # An id above it may be that of such a job, too.
        match frame.body:
            case asking.ListJobs(selection=selection):
                return any(low > last for low, _ in selection.ranges)
            case asking.WatchJobs(job_ids=job_ids):
                return max(job_ids, default=0) > last
        return not isinstance(frame.body, _HARMLESS)

    def _defer(self, frame: Frame, now_s: float) -> Effects:
        is_a_release = isinstance(frame.body, asking.UpdateJobs) and frame.body.is_a_release()
        if is_a_release and self._is_asking():
            return answer(frame, frames.Refused(message=RELEASE_IS_OUT_OF_DATE))
        self._deferred.add(frame, now_s)
        if isinstance(frame.body, JobDone) and (inquiry := self._inquiries.get(frame.src)):
            inquiry.on_job_done(frame.body)
        if isinstance(frame.body, Beacon):
            return self._keep_alive(frame, frame.body, now_s)
        return Effects()

    def _keep_alive(self, frame: Frame, beacon: Beacon, now_s: float) -> Effects:
        """Do the part of a beacon's work that cannot wait, and that starts and stops nothing."""
        if self._reports.must_refuse(frame.src, beacon):
            return Effects()
        effects = Effects()
        host = self._state.hosts.get(frame.src)
        is_known = host and not is_another_host(host.inventory, beacon.inventory)
        if self.is_paused() and host and is_known and not host.is_forgotten():
            effects += self._reports.take_presence(frame.src, beacon, now_s)
            if frame.ref:
                effects += answer(frame, frames.Ack())
        if beacon.renewal:  # A job that is still alive has had its terms, so nothing replaced it.
            numbers = tuple(lease.number for lease in beacon.leases if lease.start)
            renewal = frames.Renewal(renewal=beacon.renewal, numbers=numbers)
            effects.send.append(Send(frame.src, renewal))
        return effects

    # Noticing a rollback.

    def _start(self, now_s: float) -> Effects:
        """Judge the journal by what lies beside it."""
        state, around = self._state, self._surroundings
        effects = Effects()
        if self._is_asking():  # The last run did not finish.
            self._pause(now_s)
        if around:
            journal = self._marks.latest
            seen = around.witnessed.mark if around.witnessed else None
            is_behind = seen is not None and self._marks.is_lost(seen)
            if around.notice or is_behind:
                rollback = around.notice or COPIED_BACK
                last = None if rollback.cause == "takeover" else around.last_mark(journal)
                effects += self._begin(rollback, now_s, last_mark=last)
                if seen and is_behind:
                    effects += self._account_for(seen)
                if around.witnessed_roster:
                    effects += self._take_roster(around.witnessed_roster)
            elif self._is_asking() and not around.last_mark(journal):
                # The journal may be a copy from while it asked, after which more ids were used.
                assert state.rollback.record
                effects += state.rollback.store(
                    state.rollback.record._replace(witnessed_commits=None)
                )
            elif any(state.hosts[h].inventory.machine != around.machine for h in self._unjudged):
                self._pause(now_s)
        if not self.is_paused():
            effects += self._forget_dropped_hosts()
        return effects

    def _on_beacon(self, frame: Frame, beacon: Beacon, now_s: float) -> Effects:
        state, name = self._state, frame.src
        effects = Effects()
        lost_mark = self._marks.lost_mark_of(name, beacon)
        if name in state.rollback.unreached:
            is_ahead = lost_mark is not None and self._follows_our_recovery(lost_mark)
        else:
            is_ahead = lost_mark is not None or self._signs.show_a_rollback(name, beacon)
        if is_ahead and not self._is_asking():
            effects += self._begin(COPIED_BACK, now_s)
        if self._is_asking():
            effects += self._suspect([name])
        if lost_mark:
            effects += self._account_for(lost_mark)
        self._unjudged.discard(name)
        if name in state.rollback.unreached and not self._reports.must_refuse(name, beacon):
            self._inquire(name, beacon, now_s)
        return effects

    def _follows_our_recovery(self, lost: Mark) -> bool:
        """Whether a lost mark was made after the last rollback, and so shows yet another."""
        record = self._state.rollback.record
        assert record
        return lost.rolled_back_at is not None and lost.rolled_back_at >= record.report.noticed_at

    def _on_roster_held(self, frame: Frame, held: RosterHeld, now_s: float) -> Effects:
        ours = self._state.roster
        if frame.role == "host" and not (ours.standby and ours.standby.host == frame.src):
            return Effects()
        effects = Effects(wake_at_s=now_s if self.is_paused() else inf)  # It may be the last.
        # A holder of release 0.3 cannot send its roster, and goes on saying that it has a newer.
        is_news = held.roster is not None or not self._has_asked
        if held.version > ours.version and is_news and not self._is_asking():
            effects += self._begin(COPIED_BACK, now_s)
        if held.roster and self._is_asking():
            effects += self._take_roster(held.roster)
        return effects

    def _begin(self, rollback: Rollback, now_s: float, last_mark: Mark | None = None) -> Effects:
        """Journal that the journal was rolled back, and take every host as unreached.

        `last_mark` is the lost history's last, if the witness is sure of it.
        """
        state, before = self._state, self._state.rollback.record
        stored = self._marks.latest
        journal = self._marks.current()._replace(roster_version=stored.roster_version)
        if before and before.report.is_asking:
            record = before.with_report(rollback=rollback, noticed_at=now_s)
        else:
            skipped = before.report.skipped if before else ()
            unreached = before.unreached().values() if before else ()
            if before and unreached:  # They may have a roster that the last rollback lost.
                journal = journal._replace(roster_version=before.journal.roster_version)
            record = RecoveryRecord(
                report=RecoveryReport(
                    rollback=rollback, noticed_at=now_s, is_asking=True, skipped=skipped
                ),
                suspects=tuple(e._replace(is_gone=state.is_gone(e.name)) for e in unreached),
                journal=journal,
                highest_id=journal.last_job_id,
                submitted=journal.submitted,
                unused_ids=before.unused_ids if before else 0,
            )
        if last_mark:
            record = with_mark(record, last_mark)
        record = record._replace(
            witnessed_commits=last_mark.commits if last_mark else None,
            epoch=self._surroundings.epoch if self._surroundings else 0,
        )
        effects = state.rollback.store(record)
        effects.persist.append(audit.of_rollback(state.roster, record.report))
        members = (member.name for member in state.roster.members if member.role == "host")
        names = [name for name in (*state.hosts, *members) if not state.is_gone(name)]
        effects += self._suspect([*names, *self._dropped])
        effects.notes.append(warning("rolled_back", cause=rollback.cause))
        effects.send.append(Send(EVERYONE, frames.RollCall()))
        self._inquiries.clear()
        self._pause(now_s)
        return effects

    def _suspect(self, names: Sequence[str]) -> Effects:
        """Take these hosts as unreached, as the journal has them now, unless they are already."""
        state, record = self._state, self._state.rollback.record
        assert record
        suspects = []
        for name in sorted(set(names) - state.rollback.unreached):
            known, host = self._signs.known(name), state.hosts.get(name)
            suspects.append(
                Suspect(
                    name=name,
                    inventory=known.inventory if known and known.inventory.ledger else None,
                    last_lease=known.last_lease if known else 0,
                    open_leases=tuple(host.leases) if host else (),
                )
            )
        if not suspects:
            return Effects()
        return state.rollback.store(record._replace(suspects=(*record.suspects, *suspects)))

    def _account_for(self, mark: Mark) -> Effects:
        assert self._state.rollback.record
        self._marks.account_for(mark)
        return self._state.rollback.store(with_mark(self._state.rollback.record, mark))

    def _take_roster(self, roster: Roster) -> Effects:
        """Merge a roster of the lost history into the journal's, and learn of its hosts."""
        state, record = self._state, self._state.rollback.record
        assert record
        ours = state.roster
        if roster.version <= record.journal.roster_version:
            return Effects()
        adds_nothing = merged(ours, roster)._replace(version=ours.version) == ours
        if adds_nothing and roster.version <= ours.version:
            return Effects()
        effects = self._roster_sync.take_newer(roster)
        members = state.roster.members
        revoked = {each.name for each in ours.members} - {each.name for each in members}
        effects += state.rollback.store(
            record._replace(revoked=(*record.revoked, *sorted(revoked)))
        )
        joined = [
            each.name for each in members if each.role == "host" and not ours.named(each.name)
        ]
        effects += self._suspect(joined)
        return effects

    # Asking.

    def _pause(self, now_s: float) -> None:
        self._paused_s = now_s
        self._pause_ends_s = now_s + self._state.config.silent_after_s
        self._roster_sync.awaits_newer = True
        self._has_asked = self._has_asked or self._is_asking()

    def _inquire(self, name: str, beacon: Beacon, now_s: float) -> None:
        record = self._state.rollback.record
        assert record
        inquiry = self._inquiries.get(name)
        if inquiry and inquiry.ledger == beacon.inventory.ledger:
            inquiry.on_beacon(beacon, now_s)
            return
        known = self._signs.known(name)
        self._inquiries[name] = Inquiry(
            record.unreached()[name],
            beacon,
            last_lease=known.last_lease if known else 0,
            wants_roster=beacon.roster_version > record.journal.roster_version,
            refs=self._refs,
            now_s=now_s,
        )
        if keeps_a_history(beacon):
            self._marks.send_at_once(name)

    def _on_page(self, frame: Frame, page: History, now_s: float) -> Effects:
        inquiry = self._inquiries.get(frame.src)
        if not (inquiry and inquiry.on_page(page, frame.ref, now_s)):
            return Effects()
        if not self.is_paused():
            return Effects()
        longest_s = LONGEST_PAUSES * self._state.config.silent_after_s
        if page.more and now_s < self._paused_s + longest_s:
            self._pause_ends_s = max(self._pause_ends_s, now_s + NEXT_PAGE_S)
        return self._take_roster_of(inquiry.history) if inquiry.history else Effects()

    def _take_roster_of(self, history: HostHistory) -> Effects:
        seals = self._state.seals
        roster = seals.open(Roster, history.roster) if seals and history.roster else None
        return self._take_roster(roster) if roster else Effects()

    def _advance(self, now_s: float) -> Effects:
        """Ask whatever is due, and settle once there is nothing more to wait for."""
        effects = Effects()
        for name, inquiry in list(self._inquiries.items()):
            if not self.is_paused() and now_s > inquiry.heard_s + max(KEEP_S, inquiry.patience_s):
                del self._inquiries[name]  # It has fallen silent again.
            else:
                effects += inquiry.advance(now_s)
        histories = {name: each.history for name, each in self._inquiries.items() if each.history}
        if not self.is_paused():
            if histories:
                effects += self._settle(histories, now_s)
        elif now_s >= self._pause_ends_s or self._has_heard_all(histories):
            if self._is_asking():
                effects += self._settle(histories, now_s)
            self._pause_ends_s = inf
            self._roster_sync.awaits_newer = False
            effects += self._forget_dropped_hosts()
        else:
            effects.wake_at_s = min(effects.wake_at_s, self._pause_ends_s)
        return effects

    def _has_heard_all(self, histories: dict[str, HostHistory]) -> bool:
        if not self._is_asking():
            return not self._unjudged
        assert self._state.rollback.record
        return not self._roster_sync.behind and all(
            name in histories or suspect.is_gone or self._state.is_an_outsider(name)
            for name, suspect in self._state.rollback.record.unreached().items()
        )

    def _settle(self, histories: dict[str, HostHistory], now_s: float) -> Effects:
        unreached_before = set(self._state.rollback.unreached)
        effects = Effects()
        for name, history in histories.items():
            effects += self._take_roster_of(history)
            del self._inquiries[name]
        effects += settle(self._state, self._reports, histories, unreached_before, now_s)
        return effects

    def _forget_dropped_hosts(self) -> Effects:
        """Journal that the head's former hosts are gone, or each rollback would suspect them."""
        dropped, self._dropped = self._dropped, []
        return Effects(persist=[HostMarked(name, "forgotten") for name in dropped])
