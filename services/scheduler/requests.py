"""The scheduler's side of its dealings with clients: submit, cancel, watch and list."""

import heapq
from collections.abc import Iterable

from gpubus.messages.frames import (
    Accepted,
    Ack,
    CancelJobs,
    Cancelled,
    Frame,
    HostList,
    JobEnded,
    JobList,
    JobRequest,
    ListHosts,
    ListJobs,
    PauseHosts,
    Refused,
    WatchJobs,
)
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.limits import MAX_JOB_BYTES, MAX_RANGES, fault_in
from gpubus.messages.members import member_of
from gpubus.model.effects import Effects, Send, answer
from gpubus.services.scheduler.hosts import Shape
from gpubus.services.scheduler.reasons import Explainer, why_never
from gpubus.services.scheduler.state import ClusterState

PAGE_JOBS = 1000
MAX_KEY_CHARS = 100


class Requests:
    def __init__(self, state: ClusterState, max_queued: int) -> None:
        self._state, self._max_queued = state, max_queued

    def on_command(self, frame: Frame, now_s: float) -> Effects | None:
        """Carries out a request that changes something. None when it is only a question."""
        match frame.body:
            case JobRequest() as request:
                return self._submit(frame, request, now_s)
            case CancelJobs(selection):
                return self._cancel(frame, selection, now_s)
            case PauseHosts(names, for_s):
                for name in self._state.hosts.keys() & names:
                    self._state.hosts[name].paused_until_s = now_s + for_s
                self._state.hosts_changed()
                return answer(frame, Ack())
        return None

    def on_question(self, frame: Frame, now_s: float) -> Effects:
        match frame.body:
            case WatchJobs(job_ids):
                return self._watch(frame, job_ids[:PAGE_JOBS])
            case ListJobs() as query:
                return answer(frame, self._unknown_ids(query.selection) or self._list(query, now_s))
            case ListHosts():
                views = tuple(host.view(now_s) for host in self._state.hosts.values())
                return answer(frame, HostList(views, len(self._state.queue)))
        return Effects()

    def _submit(self, frame: Frame, request: JobRequest, now_s: float) -> Effects:
        state, user = self._state, member_of(frame.src)
        effects = Effects()
        job_id = state.job_id_of(user, request.key)
        if job_id is None:
            if request.follows and state.job_id_of(user, request.follows) is None:
                return effects  # It overtook one that was lost, and both will be sent again.
            env = request.env if request.env_of is None else self._earlier_env(request.env_of, user)
            if isinstance(env, Refused):
                return answer(frame, env)
            if refusal := self._refusal(request, env):
                return answer(frame, refusal)
            effects += state.accept(user, request, env, now_s)
            job_id = state.last_job_id
        effects += answer(frame, Accepted(job_id))
        effects += self._notify(frame.src, job_id)
        return effects

    def _earlier_env(self, job_id: int, user: str) -> bytes | Refused:
        job = self._state.job(job_id)
        if job is None or job.user != user:
            return Refused(f"job {job_id} is not yours, and only its owner may run it again.")
        env = self._state.env_of(job_id)
        erased = f"the environment of job {job_id} has been erased.\nSubmit its command afresh."
        return Refused(erased) if env is None else env

    def _refusal(self, request: JobRequest, env: bytes) -> Refused | None:
        spec = request.spec
        if fault := fault_in(spec, env):
            return Refused(fault, "input")
        if len(request.key) > MAX_KEY_CHARS:
            return Refused(f"a request's key has {MAX_KEY_CHARS} characters at most.", "input")
        hosts = self._state.hosts.values()
        if not spec.wait_for_host and (never := why_never(Shape.of(spec), hosts)):
            return Refused(never, "input")
        if len(self._state.queue) >= self._max_queued:
            return Refused(
                f"the queue is full: its limit is {self._max_queued:,} waiting jobs.\n"
                "Wait, cancel some, or raise max_queued under [scheduler] in gpubus.toml."
            )
        return None

    def _cancel(self, frame: Frame, selection: Selection, now_s: float) -> Effects:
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
            job = job._replace(cancelled_by=job.cancelled_by or user)
            if job.state == "queued":
                reason = f"cancelled by {user} before it started"
                effects += state.finish(job, "cancelled", reason, now_s)
            else:
                effects += state.change(job)
                effects.send += [state.order_for(job, lease) for lease in job.open_leases()]
        stopping = tuple(job.id for job in jobs if job.state == "running")
        effects += answer(frame, Cancelled(len(jobs), stopping))
        return effects

    def _watch(self, frame: Frame, job_ids: tuple[int, ...]) -> Effects:
        if refusal := self._unknown_ids(Selection(tuple((n, n) for n in job_ids))):
            return answer(frame, refusal)
        effects = Effects()
        for job_id in job_ids:
            effects += self._notify(frame.src, job_id)
        effects += answer(frame, Ack())
        return effects

    def _notify(self, address: str, job_id: int) -> Effects:
        """Tells `address` how the job ended, now or when it does."""
        if job_id in self._state.jobs:
            self._state.watch(job_id, address)
            return Effects()
        job = self._state.job(job_id)
        return Effects(send=[Send(address, JobEnded(job))] if job else [])

    def _unknown_ids(self, selection: Selection) -> Refused | None:
        last = self._state.last_job_id
        if len(selection.ranges) > MAX_RANGES:
            return Refused(f"name {MAX_RANGES:,} separate ids or ranges at most.", "input")
        for low, high in selection.ranges:
            if low > last or high < 1:
                newest = f"The newest is job {last}." if last else "None was submitted yet."
                return Refused(f"there is no job {low}.\n{newest}", "input")
        return None

    def _list(self, query: ListJobs, now_s: float) -> JobList:
        selection, after_id = query
        state = self._state
        ended = sorted(state.just_ended.values())
        sources = [self._unfinished(selection, after_id)]
        if not selection.unfinished:
            sources.append([job for job in ended if job.id > after_id and selection.matches(job)])
            sources.append(state.archive.finished(selection, after_id))
        explainer = Explainer(state, now_s)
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
    spec = job.spec
    text = len(spec.name) + len(job.reason or "") + len(spec.machine or "")
    return 600 + 2 * text + len(spec.cwd) + sum(len(argument) + 3 for argument in spec.argv)
