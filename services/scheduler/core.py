"""The Scheduler's core: takes a batch of events, and then decides once.

`step` is the whole scheduler in outline. docs/internals/scheduler.md is the guide to the rest.
"""

from collections.abc import Callable, Sequence
from itertools import count
from math import inf

from gpubus.messages import asking, copies, files, frames, job_keys, joining, runs, speeds
from gpubus.messages.audit import ListAudit
from gpubus.messages.frames import Frame
from gpubus.messages.members import EVERYONE
from gpubus.model.ages import STEADY_CLOCK, Ages
from gpubus.model.choices import SchedulerConfig
from gpubus.model.effects import Effects, LinkUp, Send, answer, first_ref
from gpubus.services.scheduler.admission.admit import Admission
from gpubus.services.scheduler.admission.notify import Notices
from gpubus.services.scheduler.admission.path_checks import PathChecks
from gpubus.services.scheduler.admission.snapshot_pins import SnapshotPins
from gpubus.services.scheduler.builds.builds import Builds
from gpubus.services.scheduler.files.logistics import Logistics
from gpubus.services.scheduler.granting.autoscale import Autoscaler
from gpubus.services.scheduler.granting.cycle import GrantingCycle
from gpubus.services.scheduler.granting.grant_ahead import grant_ahead
from gpubus.services.scheduler.journal.changes import Archive, Recovered
from gpubus.services.scheduler.journal.seals import Seals
from gpubus.services.scheduler.lifecycle import host_commands
from gpubus.services.scheduler.lifecycle.beacons import HostReports
from gpubus.services.scheduler.lifecycle.command_queue import CommandQueue
from gpubus.services.scheduler.lifecycle.gang_start import GangStart
from gpubus.services.scheduler.lifecycle.liveness import Liveness
from gpubus.services.scheduler.lifecycle.outcomes import end_despite_silence
from gpubus.services.scheduler.lifecycle.retention import Retention
from gpubus.services.scheduler.members.job_keys import JobKeys
from gpubus.services.scheduler.members.membership import Membership
from gpubus.services.scheduler.members.roster_sync import RosterSync
from gpubus.services.scheduler.members.run_keys import RunKeys
from gpubus.services.scheduler.members.standbys import Standbys
from gpubus.services.scheduler.moves.mover import Mover
from gpubus.services.scheduler.queries.answers import Answers
from gpubus.services.scheduler.recovery.recovery import Recovery
from gpubus.services.scheduler.recovery.surroundings import Surroundings
from gpubus.services.scheduler.state import audit
from gpubus.services.scheduler.state.cluster import ClusterState

# The requests that change nothing in the journal, and so can be answered even on a full disk.
QUESTIONS = (
    asking.WatchJobs,
    asking.ListJobs,
    asking.ListEnded,
    asking.ListHosts,
    joining.ListMembers,
    ListAudit,
    speeds.ListSpeeds,
    job_keys.CheckRequest,
)
# A Release or a Prune must spare the files of the jobs that its own batch has accepted.
_ANSWERED_LAST = (*QUESTIONS, files.Release, files.Prune)
_ABOUT_FILES = (
    copies.FolderCopied,
    copies.Staged,
    copies.CommitCheckpoint,
    copies.DropOlderCheckpoint,
)


class SchedulerCore:
    """Routes each frame to the part that handles it. All the parts share one `ClusterState`."""

    def __init__(
        self,
        config: SchedulerConfig,
        recovered: Recovered,
        archive: Archive,
        now_s: float,
        surroundings: Surroundings | None = None,
        ages: Ages = STEADY_CLOCK,
    ) -> None:
        seals = Seals(surroundings.secret) if surroundings else None
        state = self.state = ClusterState(config, recovered, archive, now_s, seals)
        self._gang_start = GangStart(state)
        self._host_reports = HostReports(state, self._gang_start)
        self._builds = Builds(state, self._host_reports, now_s)
        self._liveness = Liveness(state)
        self._retention = Retention(state, now_s, ages)
        self._cycle = GrantingCycle(state)
        self._autoscaler = Autoscaler(state)
        self._paths = PathChecks(state)
        store_refs = count(first_ref(now_s))
        self._pins = SnapshotPins(state, store_refs)
        self._logistics = Logistics(state, store_refs)
        self._mover = Mover(state, self._logistics)
        self._admission = Admission(state, self._paths, self._pins, ages)
        self._notices = Notices(state)
        self.job_commands = CommandQueue(state, recovered.commands, ages)
        self._answers = Answers(state, self._cycle, self._logistics, self._builds)
        self._roster_sync = RosterSync(state)
        self._membership = Membership(state, self._roster_sync, self.job_commands, ages)
        self._run_keys = RunKeys(state, self._roster_sync)
        self._standbys = Standbys(state, self._roster_sync)
        self._job_keys = JobKeys(state)
        self._audit = audit.OtherCommands()
        self.recovery = Recovery(
            state, recovered, surroundings, self._host_reports, self._roster_sync, now_s
        )
        self._admission_has_news = False  # A host or the Store has answered it in this batch.
        self._chores_at_s = -inf  # When the slow timers are next due.

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        """Handle a batch: the hosts' reports, then commands, one decision, and then questions.

        So the room of a job that has ended is there for one that comes in the same batch, and an
        answer shows what the batch has done.
        """
        self.state.begin_batch()
        self._admission_has_news = False
        effects = Effects()
        events = self.recovery.screen(events, effects, now_s)
        if effects.persist:  # It has noticed a rollback, or has reconciled.
            self._chores_at_s = -inf
        commands, questions = [], []
        for event in events:
            if isinstance(event, LinkUp):
                effects += self._on_link_up()
            elif not isinstance(event, Frame):
                continue
            elif isinstance(event.body, _ANSWERED_LAST):
                questions.append(event)
            elif Standbys.takes(event):
                effects += self._audit.with_entry(
                    event, self._standbys.on_frame(event, now_s), now_s
                )
                self._chores_at_s = -inf
            elif event.role in ("host", "store"):
                effects += self._on_report(event, now_s)
            else:
                commands.append(event)
        self._standbys.on_reports_handled(now_s)
        for frame in commands:
            effects += self.if_allowed(frame, self._on_command, now_s)

        if self.recovery.is_paused():
            effects += self._wait_for_the_hosts(now_s)
            effects += self._answer_all(questions, now_s)
        else:
            effects += self._decide(now_s)
            effects += self._answer_all(questions, now_s)
            if self._retention.is_pruning():  # One of the questions may have asked for it.
                effects += self._retention.prune_a_slice(now_s)
        if self._answers.is_forecasting():
            effects += self._answers.advance_forecast(now_s)
        effects.persist += self.state.backlog.take_doom_changes()
        self.recovery.end_batch(effects)
        return effects

    def if_allowed(
        self, frame: Frame, handle: Callable[[Frame, float], Effects], now_s: float
    ) -> Effects:
        """Handle a request. One that a job has sent is first narrowed to what its key allows."""
        if frame.role != "job":
            return handle(frame, now_s)
        narrowed = self._job_keys.narrowed(frame)
        return handle(narrowed, now_s) if isinstance(narrowed, Frame) else answer(frame, narrowed)

    def _answer_all(self, questions: Sequence[Frame], now_s: float) -> Effects:
        effects = Effects()
        for frame in questions:
            effects += self.if_allowed(frame, self._answer_or_defer, now_s)
        return effects

    def _answer_or_defer(self, frame: Frame, now_s: float) -> Effects:
        if self._answers.defer_for_forecast(frame, now_s):
            return Effects()
        return self.on_question(frame, now_s)

    def on_question(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case files.Release() as release:
                return answer(frame, self._pins.release(release, self._logistics.being_pinned()))
            case files.Prune() as prune:
                pruned = self._retention.prune(frame, prune, now_s)
                return self._audit.with_entry(frame, pruned, now_s)
            case ListAudit() as query:
                return answer(frame, audit.page_for(self.state, frame, query))
            case job_keys.CheckRequest() as check:
                return self._job_keys.check(frame, check)
            case joining.ListMembers():
                return answer(frame, self._roster_sync.listing())
        return self._answers.on_question(frame, now_s)

    def _on_link_up(self) -> Effects:
        """Make up for the frames that may have been lost: ask for beacons, and send the roster."""
        self._roster_sync.start_over()
        self._chores_at_s = -inf
        return Effects(send=[Send(EVERYONE, frames.RollCall())])

    def _on_report(self, frame: Frame, now_s: float) -> Effects:
        """Handle a frame from a host or from the Store."""
        if isinstance(frame.body, frames.PathsSeen):
            self._paths.on_answer(frame.src, frame.body, now_s)
            self._admission_has_news = True
            return Effects()
        if frame.role == "store":
            self._pins.on_answer(frame)
            self._admission_has_news = True
            return self._logistics.on_store_answer(frame, now_s)
        if isinstance(frame.body, _ABOUT_FILES):
            return self._logistics.on_host_frame(frame, now_s)
        effects = self._builds.on_frame(frame, now_s)
        if isinstance(frame.body, frames.Beacon):
            self._standbys.on_beacon(frame.src)
            self.recovery.on_beacon_handled(frame.src, frame.body, now_s)
            effects += self._logistics.on_beacon(frame.src, frame.body, now_s)
        return effects

    def _on_command(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case frames.JobRequest() as request:
                return self._admission.submit(frame, request, now_s)
            case asking.CancelJobs() | asking.UpdateJobs() as command:
                return self.job_commands.on_command(frame, command, now_s)
        self._chores_at_s = -inf  # The commands below are rare, and may leave work for a timer.
        return self._audit.with_entry(frame, self._on_rare_command(frame, now_s), now_s)

    def _on_rare_command(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case asking.DrainHost() as drain:
                return host_commands.drain(self.state, frame, drain)
            case asking.ForgetHost(name=name):
                return host_commands.forget(self.state, frame, name, now_s)
            case files.Fetched() as fetched:
                return self._retention.on_fetched(frame, fetched)
            case joining.RosterHeld() as held:
                return self._roster_sync.on_held(frame.src, held)
            case joining.Invite() | joining.Join() | joining.Revoke() | joining.AddVlan():
                return self._membership.on_request(frame, now_s)
            case speeds.ModelsMeasured() as measured:
                effects = answer(frame, frames.Ack())
                effects.persist += self.state.speeds.on_measured(measured)
                return effects
            case runs.OpenRun() as opening:
                return self._run_keys.open(frame, opening, now_s)
        return Effects()

    def _wait_for_the_hosts(self, now_s: float) -> Effects:
        """Do nothing but send the roster, without which a host may be unable to connect."""
        self.state.on_granting_stopped(self.recovery.why_paused())
        self.state.end_cycle(now_s)
        self._chores_at_s = -inf
        effects = self._standbys.run_timers(now_s)
        effects += self._roster_sync.run_timers(now_s)
        return effects

    def _decide(self, now_s: float) -> Effects:
        """Go on with the requests that are under way, run the timers, and grant."""
        effects = Effects()
        if self._admission_has_news or self._admission.is_busy():
            effects += self._admission.end_batch(now_s, has_news=self._admission_has_news)
        if self.job_commands.is_busy():
            effects += self.job_commands.work_a_little(now_s)
        effects += self._run_timers(now_s)
        effects += self._schedule(now_s)
        effects += self._follow_up(now_s)
        return effects

    def _run_timers(self, now_s: float) -> Effects:
        """Do what the passing of time calls for. That may end jobs, so it comes before granting."""
        state = self.state
        if now_s < self._chores_at_s:
            effects = Effects(wake_at_s=self._chores_at_s)
        else:
            effects = self._liveness.check(now_s)
            effects += self._retention.expire(now_s)
            effects += self._standbys.run_timers(now_s)
            effects += self._roster_sync.run_timers(now_s)
            self._chores_at_s = effects.wake_at_s
        if state.gathering:
            effects += self._gang_start.check_deadlines(now_s)
        if state.elastic_gangs:
            for job_id in sorted(state.elastic_gangs):
                effects += end_despite_silence(state, state.jobs[job_id], now_s)
        return effects

    def _schedule(self, now_s: float) -> Effects:
        """Hand out what is free: to the queue, ahead of time, to moves, and to elastic gangs."""
        state = self.state
        effects = Effects() if state.backlog.is_settled() else state.settle_backlog(now_s)
        effects += state.health.review(now_s)
        if self._builds.is_busy():
            effects += self._builds.review(now_s)
        if self._logistics.is_busy():
            effects += self._logistics.before_granting(now_s)
        why_not = self._standbys.why_not_granting() or self.job_commands.why_not_granting()
        state.on_granting_stopped(why_not)
        if now_s < self._host_reports.settling_until_s:
            effects.wake_at_s = min(effects.wake_at_s, self._host_reports.settling_until_s)
        elif not state.why_not_granting:
            if state.moving.job_ids:
                effects += self._mover.before_granting(now_s)
            if state.queue:
                effects += self._cycle.run(now_s)
                if state.just_freed and state.config.grant_ahead_s:
                    effects += grant_ahead(state, now_s)
            if state.moving.job_ids or (state.preemptible and state.may_move_jobs()):
                effects += self._mover.after_granting(now_s)
            if state.elastic_gangs:
                effects += self._autoscaler.adjust(now_s)
        state.end_cycle(now_s)
        if self._logistics.is_busy():
            effects += self._logistics.after_granting(now_s)
        return effects

    def _follow_up(self, now_s: float) -> Effects:
        """Do what depends on which jobs are left: check paths, queue notices, expire run keys."""
        effects = self._paths.keep_fresh(now_s)
        if self._notices.is_due(now_s):
            effects += self._notices.queue_and_move(now_s)
        if (due_s := self._notices.due_s()) < effects.wake_at_s:
            effects.wake_at_s = due_s
        if self.state.roster.passes and (expired := self._run_keys.expire()).persist:
            effects += expired
            self._chores_at_s = now_s  # The next step's timers send the new roster.
            effects.wake_at_s = now_s
        return effects
