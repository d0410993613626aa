"""The scheduler's side of the standby: naming it, hearing its reports, and ending its role.

The roster says which host is the standby. That host answers with the addresses at which it would
run the head's buses, and once the roster has those too, it begins to pull its copy from the Store.
Its reports are kept only in memory, so that an idle head's journal does not change.
"""

from math import inf

from gpubus.messages.frames import Frame, Refused
from gpubus.messages.joining import RosterHeld
from gpubus.messages.members import Roster, Standby
from gpubus.messages.standby import (
    AppointStandby,
    AskStandby,
    CopyDeleted,
    DeleteCopy,
    DismissStandby,
    StandbyReport,
    StandbyStatus,
)
from gpubus.model.effects import Effects, Send, answer, note
from gpubus.services.scheduler.members import standby_rules
from gpubus.services.scheduler.members.roster_changes import has_taken_over, without_standby
from gpubus.services.scheduler.members.roster_sync import RosterSync
from gpubus.services.scheduler.members.startup_gate import (
    StartupGate,
    Witnesses,
    is_able_to_take_over,
)
from gpubus.services.scheduler.state.cluster import ClusterState

REMIND_AFTER_S = 30.0  # A standby that sends beacons and no reports may have lost its folder.
_OWN_KINDS = frozenset({AppointStandby, DismissStandby, AskStandby, StandbyReport, CopyDeleted})


class Standbys:
    """Handles every frame about the standby, and says whether the head may grant yet."""

    def __init__(self, state: ClusterState, roster_sync: RosterSync) -> None:
        self._state = state
        self._roster_sync = roster_sync
        self._gate = StartupGate()
        self._report: StandbyReport | None = None
        self._reported_s = self._reminded_s = -inf
        self._undeleted: set[str] = set()  # Former standbys that may still have their copies.

    @staticmethod
    def takes(frame: Frame) -> bool:
        """Return whether the frame is for `on_frame`, and for nothing else."""
        kind = type(frame.body)
        return kind in _OWN_KINDS or (kind is RosterHeld and frame.role == "host")

    def on_beacon(self, host: str) -> None:
        self._gate.on_heard(host)

    def on_reports_handled(self, now_s: float) -> None:
        """Call this in every step, after its beacons and before anything is granted."""
        self._gate.on_step(now_s)

    def why_not_granting(self) -> str | None:
        """Return why the head may have been replaced, and so must grant nothing, or None."""
        roster = self._state.roster
        if self._gate.is_open or roster.standby is None:
            return None
        if not is_able_to_take_over(roster.standby) or has_taken_over(roster):
            return None
        others = self._hosts_of_other_machines()
        return self._gate.why_closed(Witnesses(standby=roster.standby.host, others=others))

    def on_frame(self, frame: Frame, now_s: float) -> Effects:
        roster = self._state.roster
        effects = Effects()
        match frame.body:
            case StandbyReport() as report:
                return self._on_report(frame.src, report, now_s)
            case RosterHeld() as held:
                # Any host can send one, but only the standby is trusted as the head is.
                is_standby = roster.standby and roster.standby.host == frame.src
                return self._roster_sync.on_held(frame.src, held) if is_standby else effects
            case CopyDeleted():
                self._undeleted.discard(frame.src)
                return effects
            case AppointStandby() as request:
                if why := standby_rules.why_not(request, roster, self._state.hosts):
                    return answer(frame, Refused(message=why, blame="input"))
                effects += self._appoint(request)
            case DismissStandby() if roster.standby:
                self._undeleted.add(roster.standby.host)
                effects += self._end_role()
        # The command that ended a role asks until the copy is gone, which resends this.
        order = DeleteCopy(ended=self._state.roster.standby_ended)
        effects.send += [Send(host, order) for host in sorted(self._undeleted)]
        effects += answer(frame, self._status(now_s, is_for_admin=frame.role == "admin"))
        return effects

    def run_timers(self, now_s: float) -> Effects:
        """End the role of a standby that is now the head, and remind one that does not report."""
        roster = self._state.roster
        if roster.standby is None:
            return Effects()
        if has_taken_over(roster):
            return self._end_role()
        host = self._state.hosts.get(roster.standby.host)
        is_overdue = now_s >= max(self._reported_s, self._reminded_s) + REMIND_AFTER_S
        if not (is_overdue and host and host.is_live()):
            return Effects()
        self._reminded_s = now_s
        return Effects(send=[Send(host.name, roster)])

    def _appoint(self, request: AppointStandby) -> Effects:
        roster = self._state.roster
        since = max(roster.version, roster.standby_ended) + 1
        standby = roster.standby or Standby(host=request.host, since=since)
        standby = standby._replace(listen=request.listen)
        if standby == roster.standby:
            return Effects()
        self._undeleted.discard(request.host)
        effects = self._renew(roster._replace(standby=standby))
        effects.notes.append(note("standby_named", host=request.host))
        return effects

    def _end_role(self) -> Effects:
        effects = self._renew(without_standby(self._state.roster))
        effects.notes.append(note("standby_ended"))
        return effects

    def _on_report(self, host: str, report: StandbyReport, now_s: float) -> Effects:
        roster = self._state.roster
        standby = roster.standby
        if standby is None or standby.host != host:
            if report.since > roster.standby_ended:  # This head was rolled back, and forgot it.
                return Effects()
            return Effects(send=[Send(host, DeleteCopy(ended=roster.standby_ended))])
        self._gate.on_heard(host)
        if (report.since, report.listen) != (standby.since, standby.listen):
            return Effects()  # It was sent before the host had the latest roster.
        self._report = report
        self._reported_s = now_s
        changed = roster._replace(standby=standby._replace(buses=report.buses))
        if not report.buses or changed == roster or has_taken_over(changed):
            return Effects()
        return self._renew(changed)

    def _renew(self, roster: Roster) -> Effects:
        return self._roster_sync.renew(roster, roster.version)

    def _status(self, now_s: float, *, is_for_admin: bool) -> StandbyStatus:
        roster = self._state.roster
        standby = roster.standby
        self._undeleted &= {member.name for member in roster.members}
        status = StandbyStatus(
            standby=standby,
            behind=tuple(sorted(self._roster_sync.behind)),
            too_old=tuple(
                host.name
                for host in self._state.hosts.values()
                if not host.is_forgotten() and not standby_rules.follows_a_takeover(host)
            ),
            undeleted=tuple(sorted(self._undeleted)),
            waiting=self.why_not_granting(),
        )
        report = self._report
        if standby and report and (report.since, report.listen) == (standby.since, standby.listen):
            if report.lacks and not is_for_admin:  # It may name other users' private data sets.
                report = report._replace(lacks=("some of the Store's files",))
            return status._replace(report=report, heard_ago_s=now_s - self._reported_s)
        return status

    def _hosts_of_other_machines(self) -> list[str]:
        """Return the hosts whose beacons a takeover would have taken away from this head."""
        joined = {member.name for member in self._state.roster.members if member.joined}
        hosts = [host for host in self._state.hosts.values() if not host.is_forgotten()]
        here = {host.inventory.machine for host in hosts if host.name not in joined}
        return [
            host.name
            for host in hosts
            if host.name in joined
            and host.inventory.machine not in here
            and standby_rules.follows_a_takeover(host)
        ]
