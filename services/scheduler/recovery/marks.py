"""Counts the journal's commits, gives hosts marks and rosters to keep, and judges theirs."""

from math import inf

from gpubus.messages import levels
from gpubus.messages.frames import Beacon
from gpubus.messages.recovery import KeepMark, Sealed
from gpubus.model.effects import Effects, Send
from gpubus.services.scheduler.journal.changes import Recovered
from gpubus.services.scheduler.journal.recovery_records import Mark
from gpubus.services.scheduler.recovery.job_ids import last_id_after
from gpubus.services.scheduler.state.cluster import ClusterState

MARK_EVERY_S = 0.9  # A little less than the usual time between a host's beacons.


class Marks:
    """Keeps the latest mark, and knows which earlier marks the journal accounts for."""

    def __init__(self, state: ClusterState, recovered: Recovered, run: str) -> None:
        self.latest = recovered.mark
        self._state = state
        self._run = run
        self._lineage = recovered.lineage.plus(recovered.mark)
        self._is_lineage_saved = False
        self._judged: dict[str, Sealed] = {}  # By host.
        self._sent_s: dict[str, float] = {}  # By host.
        self._due: dict[str, bool] = {}  # By host: whether it gets the roster too.
        self._sealed_roster: Sealed | None = None

    def is_lost(self, mark: Mark) -> bool:
        """Whether the mark is of a commit that the journal neither has nor has recovered from."""
        return mark.run != self._run and not self._lineage.has(mark)

    def lost_mark_of(self, host: str, beacon: Beacon) -> Mark | None:
        """Return the beacon's mark if it is a true one, and shows that the journal is behind."""
        seals = self._state.seals
        if not (seals and beacon.mark) or self._judged.get(host) == beacon.mark:
            return None
        self._judged[host] = beacon.mark
        mark = seals.open(Mark, beacon.mark)
        return mark if mark and self.is_lost(mark) else None

    def account_for(self, mark: Mark) -> None:
        """Take a lost mark as dealt with, and count on from it, so that hosts keep the next."""
        self._lineage = self._lineage.plus(mark)
        self._is_lineage_saved = False
        self._state.on_commits_heard(mark.commits)

    def on_beacon(self, host: str, beacon: Beacon, now_s: float) -> None:
        """Send the host whatever it lacks, at the end of the batch."""
        if now_s < self._sent_s.get(host, -inf) + MARK_EVERY_S:
            return
        if levels.RECOVERY.is_known_at(beacon.inventory.known_level()):
            lacks_roster = beacon.roster_version < self._state.roster.version
            if lacks_roster or not beacon.mark or beacon.mark.version < self._state.commits:
                self._sent_s[host] = now_s
                self._due[host] = lacks_roster

    def send_at_once(self, host: str) -> None:
        """Send the host the mark alone. A roster might take the place of a newer one."""
        self._due[host] = False

    def end_batch(self, effects: Effects) -> None:
        """Add the mark to the batch's commit, if it has one, and add the frames that are due."""
        state = self._state
        if state.seals is None:
            return
        if not self._is_lineage_saved:
            self._is_lineage_saved = True
            effects.persist.append(self._lineage)
        if effects.persist:
            state.on_commit()
            self.latest = self.current()
            effects.persist.append(self.latest)
        if self._due:
            mark = state.seals.seal(self.latest, self.latest.commits)
            for host, with_roster in self._due.items():
                roster = self._roster() if with_roster else None
                effects.send.append(Send(host, KeepMark(mark=mark, roster=roster)))
            self._due.clear()

    def current(self) -> Mark:
        """Return the mark of the state as it is in memory."""
        state, record = self._state, self._state.rollback.record
        last_job_id = state.last_job_id
        submitted = last_job_id - record.unused_ids if record else last_job_id
        if record and record.report.is_asking:  # A second rollback must skip these ids too.
            last_job_id = max(last_job_id, last_id_after(record))
            submitted = max(submitted, record.submitted)
        return Mark(
            run=self._run,
            commits=state.commits,
            last_job_id=last_job_id,
            submitted=submitted,
            roster_version=state.roster.version,
            rolled_back_at=record.report.noticed_at if record else None,
        )

    def _roster(self) -> Sealed:
        state = self._state
        assert state.seals
        if not self._sealed_roster or self._sealed_roster.version != state.roster.version:
            self._sealed_roster = state.seals.seal(state.roster, state.roster.version)
        return self._sealed_roster
