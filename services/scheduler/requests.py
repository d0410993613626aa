"""The scheduler's side of its dealings with clients: cancel, watch and list."""

import heapq
from collections.abc import Iterable

from gpubus.messages.frames import (
    Ack,
    Cancelled,
    Frame,
    HostList,
    JobList,
    ListHosts,
    ListJobs,
    Refused,
    WatchJobs,
)
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.limits import MAX_JOB_BYTES, MAX_RANGES, text_bytes
from gpubus.messages.members import member_of
from gpubus.model.effects import Effects, answer
from gpubus.model.errors import pruned_message
from gpubus.services.scheduler.reasons import Explainer
from gpubus.services.scheduler.state import ClusterState

PAGE_JOBS = 1000


class Requests:
    def __init__(self, state: ClusterState) -> None:
        self._state = state

    def on_question(self, frame: Frame) -> Effects:
        match frame.body:
            case WatchJobs(job_ids):
                return self._watch(frame, job_ids[:PAGE_JOBS])
            case ListJobs() as query:
                return answer(frame, self._unknown_ids(query.selection) or self._list(query))
            case ListHosts():
                views = tuple(host.view() for host in self._state.hosts.values())
                return answer(frame, HostList(views, len(self._state.queue)))
        return Effects()

    def cancel(self, frame: Frame, selection: Selection, now_s: float) -> Effects:
        if refusal := self._unknown_ids(selection):
            return answer(frame, refusal)
        state, user = self._state, member_of(frame.src)
        jobs = list(self._unfinished(selection, 0))
        for job in jobs:
            if job.user != user and frame.role != "admin":
                message = (
                    f"job {job.id} belongs to {job.user}: only they or the admin may cancel it."
                )
                return answer(frame, Refused(f"{message}\nNothing was cancelled."))
        effects = Effects()
        for job in jobs:
            effects += state.cancel(job, user, now_s)
        stopping = tuple(job.id for job in jobs if job.id in state.jobs)
        effects += answer(frame, Cancelled(len(jobs), stopping))
        return effects

    def _watch(self, frame: Frame, job_ids: tuple[int, ...]) -> Effects:
        if refusal := self._unknown_ids(Selection(tuple((n, n) for n in job_ids))):
            return answer(frame, refusal)
        effects = Effects()
        for job_id in job_ids:
            notice = self._state.notify(frame.src, job_id)
            if not notice.send and job_id not in self._state.jobs:
                return answer(frame, Refused(pruned_message(job_id), "input"))
            effects += notice
        effects += answer(frame, Ack())
        return effects

    def _unknown_ids(self, selection: Selection) -> Refused | None:
        last = self._state.last_job_id
        if len(selection.ranges) > MAX_RANGES:
            return Refused(f"name {MAX_RANGES:,} separate ids or ranges at most.", "input")
        for low, high in selection.ranges:
            if low > last or high < 1:
                newest = f"The newest is job {last}." if last else "None was submitted yet."
                return Refused(f"there is no job {low}.\n{newest}", "input")
        return None

    def _list(self, query: ListJobs) -> JobList:
        selection, after_id, _ = query
        state = self._state
        ended = sorted(state.just_ended.values())
        sources = [self._unfinished(selection, after_id)]
        if not selection.unfinished:
            sources.append([job for job in ended if job.id > after_id and selection.matches(job)])
            sources.append(state.archive.finished(selection, after_id))
        explainer = Explainer(state)
        page: list[Job] = []
        room_bytes = MAX_JOB_BYTES
        for job in heapq.merge(*sources):  # A job's first field is its id.
            job = explainer.describe(job)
            room_bytes -= _rough_bytes(job)
            if page and (len(page) == PAGE_JOBS or room_bytes < 0):
                return JobList(tuple(page), more=True)
            page.append(job)
        return JobList(tuple(page))

    def _unfinished(self, selection: Selection, after_id: int) -> Iterable[Job]:
        jobs = self._state.jobs
        candidates: Iterable[Job] = jobs.values()
        if 0 < sum(max(high - low + 1, 0) for low, high in selection.ranges) < len(jobs):
            ids = {n for low, high in selection.ranges for n in range(low, high + 1)}
            candidates = [jobs[job_id] for job_id in sorted(ids) if job_id in jobs]
        return (job for job in candidates if job.id > after_id and selection.matches(job))


def _rough_bytes(job: Job) -> int:
    spec, leases = job.spec, len(job.leases) + sum(map(len, job.earlier))
    text = len(spec.name) + len(job.reason or "")
    return 900 + 2 * text + text_bytes(spec) + 3 * len(spec.argv) + 150 * leases
