"""The scheduler's answers to clients' questions: watch and list."""

import heapq
from collections.abc import Mapping
from functools import partial
from math import inf
from operator import attrgetter

import gpubus
from gpubus.messages.asking import HostList, JobList, ListEnded, ListHosts, ListJobs, WatchJobs
from gpubus.messages.frames import Ack, Frame, Refused
from gpubus.messages.jobs import Job
from gpubus.messages.recovery import RecoveryReport
from gpubus.messages.speeds import ListSpeeds
from gpubus.model.effects import Effects, Send, answer
from gpubus.model.errors import pruned_message
from gpubus.services.scheduler.builds.builds import Builds
from gpubus.services.scheduler.explain.forecast import Forecaster
from gpubus.services.scheduler.explain.why_waiting import Explainer
from gpubus.services.scheduler.files.logistics import Logistics
from gpubus.services.scheduler.granting.cycle import GrantingCycle
from gpubus.services.scheduler.queries.pages import PAGE_JOBS, Page
from gpubus.services.scheduler.queries.speed_pages import speed_page
from gpubus.services.scheduler.state.cluster import ClusterState, Watcher
from gpubus.services.scheduler.state.doubts import why_held
from gpubus.services.scheduler.state.lease_frames import public_grant
from gpubus.services.scheduler.state.selection import finished, lost_among, unfinished, unknown_ids


class Answers:
    """Answers the questions. One that wants expected starts may have to wait for a forecast."""

    def __init__(
        self, state: ClusterState, cycle: GrantingCycle, logistics: Logistics, builds: Builds
    ) -> None:
        self._state = state
        self._cycle = cycle
        self._logistics = logistics
        self._builds = builds
        self._forecaster = Forecaster(state)

    def on_question(self, frame: Frame, now_s: float) -> Effects:
        state = self._state
        match frame.body:
            case WatchJobs(job_ids=job_ids, quiet=quiet):
                return self._watch(frame, job_ids[:PAGE_JOBS], quiet)
            case ListJobs() as query:
                refusal = unknown_ids(state, query.selection.ranges)
                if query.must_be_whole:
                    refusal = refusal or lost_among(state, query.selection)
                return answer(frame, refusal or self._list(query, now_s))
            case ListEnded(since_at=since_at, before=before):
                last_end_at, last_id = before or (inf, 0)
                jobs = state.archive.ended_between(since_at, (last_end_at, int(last_id)))
                return answer(frame, self._page({}, now_s).of(jobs, fold=False))
            case ListSpeeds() as speeds_query:
                return answer(frame, speed_page(state, speeds_query))
            case ListHosts():
                views = tuple(host.view() for host in state.hosts.values())
                return answer(
                    frame,
                    HostList(
                        hosts=views,
                        queued=len(state.backlog),
                        now_at=now_s,
                        version=gpubus.__version__,
                        recovery=self._recovery_report(),
                    ),
                )
        return Effects()

    def _recovery_report(self) -> RecoveryReport | None:
        state, record = self._state, self._state.rollback.record
        if record is None:
            return None
        return record.report._replace(
            held=len(state.rollback.held_in_doubt),
            lost=record.lost(),
            unreached=state.rollback.awaited_hosts(),
            too_old=tuple(each.name for each in record.suspects if each.gap == "too old"),
            forgetful=tuple(each.name for each in record.suspects if each.gap == "forgetful"),
        )

    def defer_for_forecast(self, frame: Frame, now_s: float) -> bool:
        """Return True if the question needs a new forecast. `advance_forecast` will answer it."""
        query = frame.body
        if not isinstance(query, ListJobs) or not query.foresee or query.after_id:
            return False
        jobs = unfinished(self._state, query.selection)
        return any(job.state == "queued" for job in jobs) and self._forecaster.defer(frame, now_s)

    def is_forecasting(self) -> bool:
        return self._forecaster.is_busy()

    def advance_forecast(self, now_s: float) -> Effects:
        effects = Effects()
        for frame in self._forecaster.work_a_little(now_s):
            effects += self.on_question(frame, now_s)
        if self._forecaster.is_busy():
            effects.wake_at_s = now_s
        return effects

    def _watch(self, frame: Frame, job_ids: tuple[int, ...], quiet: bool) -> Effects:
        if refusal := unknown_ids(self._state, tuple((n, n) for n in job_ids)):
            return answer(frame, refusal)
        effects = Effects()
        watcher = Watcher(frame.src, quiet)
        for job_id in job_ids:
            job = self._state.jobs.get(job_id)
            may_have_missed_grant = not quiet and not self._state.is_watching(watcher, job_id)
            if may_have_missed_grant and job and job.leases and not job.is_behind():
                effects.send.append(Send(frame.src, public_grant(job)))
            ending = self._state.watch(watcher, [job_id])
            if job is None and not ending.send:
                return answer(frame, Refused(message=pruned_message(job_id), blame="input"))
            effects += ending
        effects += answer(frame, Ack())
        return effects

    def _list(self, query: ListJobs, now_s: float) -> JobList:
        state = self._state
        selection, after_id = query.selection, query.after_id
        ended = () if selection.unfinished else finished(state, selection, after_id)
        jobs = heapq.merge(unfinished(state, selection, after_id), ended, key=attrgetter("id"))
        starts_at = self._forecaster.starts_at if query.foresee else {}
        return self._page(starts_at, now_s).of(jobs, fold=query.fold)

    def _page(self, starts_at: Mapping[int, float], now_s: float) -> Page:
        explainer = Explainer(
            self._state, self._cycle, self._logistics, self._builds, starts_at, now_s
        )
        return Page(partial(self._describe, explainer), starts_at)

    def _describe(self, explainer: Explainer, job: Job) -> Job:
        """Return the job as a user is shown it. The head's own troubles come before all else."""
        state = self._state
        if job.id in state.rollback.held_in_doubt:
            return job._replace(reason=why_held(job, state.is_gone), blocked=True)
        if job.term_s and any(
            lease.host in state.rollback.unreached for lease in job.open_leases()
        ):
            job = job._replace(
                term_s=None
            )  # It will not be failed over, so its reason must not say so.
        if state.why_not_granting and job.id in state.queue:
            return job._replace(reason=state.why_not_granting, blocked=True)
        return explainer.describe(job)
