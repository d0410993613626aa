"""Carries out cancels and updates in slices, and each of them once.

A command is checked when it comes, against the jobs that it selects then. One that fits in a
**slice** is done at once. A larger one joins a line, and each step of the core does one slice of
the first in line. Between slices the scheduler serves everyone as usual, so a job may start or end
before its turn. The command then treats the job as it finds it.

Each commit has the command's record, which says what is left. So a command that has begun is
finished even if its client leaves or the scheduler restarts, and its answer follows its last
change. The record outlasts the command, so that a resend gets the first answer and changes nothing.
"""

import hashlib
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpubus.messages.asking import CancelJobs, Cancelled, UnderWay, Updated, UpdateJobs
from gpubus.messages.frames import Body, Frame, Refused
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.limits import text_bytes
from gpubus.messages.members import member_of
from gpubus.messages.records import pack
from gpubus.model.ages import Ages
from gpubus.model.effects import Effects, Send, answer
from gpubus.model.units import counted
from gpubus.services.scheduler.journal.command_records import KEPT_COMMANDS, JobCommand, Plan, Tally
from gpubus.services.scheduler.lifecycle import job_commands
from gpubus.services.scheduler.state import audit
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.doubts import IN_FLIGHT_S, RELEASE_IS_OUT_OF_DATE
from gpubus.services.scheduler.state.notice_specs import is_a_notice
from gpubus.services.scheduler.state.selection import unfinished

SLICE_JOBS = 250
SLICE_BYTES = 4 * 2**20  # A slice of jobs with long commands has fewer of them.


@dataclass
class _Task:
    """A command that is not over."""

    command: JobCommand
    plan: Plan
    job_ids: list[int]  # Those that are left, in order.

    def includes(self, job_id: int) -> bool:
        position = bisect_left(self.job_ids, job_id)
        return position < len(self.job_ids) and self.job_ids[position] == job_id


class CommandQueue:
    """Keeps the line of large commands, and the records of the latest commands."""

    def __init__(self, state: ClusterState, recovered: Iterable[JobCommand], ages: Ages) -> None:
        self._state = state
        self._ages = ages
        self._line = deque[_Task]()
        self._known: dict[bytes, JobCommand] = {}  # By digest, the oldest first.
        self._last_number = 0
        for command in recovered:
            self._last_number = command.number
            self._remember(command)
            if plan := command.plan:
                jobs = unfinished(state, plan.request().selection)
                self._line.append(_Task(command, plan, self._job_ids_of(plan, jobs)))

    def is_busy(self) -> bool:
        return bool(self._line)

    def on_command(self, frame: Frame, request: CancelJobs | UpdateJobs, now_s: float) -> Effects:
        if frame.ref and (known := self._known.get(_digest_of(frame))):
            if known.plan is None:
                return answer(frame, _answer_to(request, known.tally))
            progress = Send(frame.src, UnderWay(ref=frame.ref))
            return Effects(send=[progress] if request.hears_progress else [])

        if self._is_a_release_from_before_a_rollback(request, now_s):
            return answer(frame, Refused(message=RELEASE_IS_OUT_OF_DATE))
        jobs = job_commands.selected_jobs(self._state, frame, request)
        if isinstance(jobs, Refused):
            self._remember(self._new_command(frame)._replace(tally=Tally(refusal=jobs)))
            return answer(frame, jobs)
        effects = audit.of_job_command(self._state, frame, request, jobs, now_s)
        effects += self._begin(frame, request, jobs, now_s)
        return effects

    def cancel_jobs_of(self, user: str, revocation: Frame, now_s: float) -> Effects:
        """Cancel the jobs of a user who is being revoked. Those that run are stopped at once."""
        state = self._state
        request = CancelJobs(selection=Selection(user=user))
        jobs = list(unfinished(state, request.selection))
        effects = Effects()
        for job in jobs:
            if job.state != "queued":
                effects += state.cancel(job, member_of(revocation.src), now_s)
        unanswered = revocation._replace(ref=0, body=request)
        effects += self._begin(unanswered, request, jobs, now_s)
        return effects

    def why_not_granting(self) -> str | None:
        """Return a reason while a revoked user has jobs left, since none of those may start."""
        for task in self._line:
            user = task.plan.cancel.selection.user if task.plan.cancel else None
            if user and self._state.is_an_outsider(user):
                return f"the head is first cancelling the jobs of {user}, who has been revoked"
        return None

    def work_a_little(self, now_s: float) -> Effects:
        """Do one slice of the first command in line."""
        task = self._line[0]
        is_a_release = task.plan.update and task.plan.update.is_a_release()
        if is_a_release and task.plan.rolled_back_at != self._rolled_back_at():
            effects = self._abandon(task)
        else:
            effects = self._do_a_slice(task, now_s)
        if not task.job_ids:
            self._line.popleft()
        if self._line:
            effects.wake_at_s = now_s
        return effects

    def answer_on_a_full_disk(self, frame: Frame, request: CancelJobs | UpdateJobs) -> Body | None:
        """Return the answer to a resend, or None if this request has not come before."""
        known = self._known.get(_digest_of(frame))
        if known is None:
            return None
        if known.plan is None:
            return _answer_to(request, known.tally)
        return Refused(
            message=f"the scheduler's disk filled up after {_jobs_reached(known.tally)}.\n"
            "Free some space there, and it does the rest by itself."
        )

    def _begin(
        self, frame: Frame, request: CancelJobs | UpdateJobs, jobs: list[Job], now_s: float
    ) -> Effects:
        plan = self._plan_for(frame, request, jobs)
        task = _Task(self._new_command(frame), plan, self._job_ids_of(plan, jobs))
        if len(task.job_ids) <= self._slice_jobs(task) and not self._must_follow_the_line(task):
            return self._do_a_slice(task, now_s)
        self._line.append(task)
        return self._save(task)

    def _new_command(self, frame: Frame) -> JobCommand:
        self._last_number += 1
        return JobCommand(number=self._last_number, digest=_digest_of(frame))

    def _plan_for(self, frame: Frame, request: CancelJobs | UpdateJobs, jobs: list[Job]) -> Plan:
        sweeps = set()
        if isinstance(request, UpdateJobs) and request.max_parallel is not None:
            sweeps = {job.sweep for job in jobs if job.sweep}
        return Plan(
            cancel=request if isinstance(request, CancelJobs) else None,
            update=request if isinstance(request, UpdateJobs) else None,
            sender=frame.src,
            ref=frame.ref,
            low_id=0,
            high_id=self._state.last_job_id,
            last_job_id=self._state.last_job_id,
            sweeps=tuple(sorted(sweeps)),
            rolled_back_at=self._rolled_back_at(),
        )

    def _job_ids_of(self, plan: Plan, selected: Iterable[Job]) -> list[int]:
        """Return the ids of the jobs that the plan has yet to reach."""
        if sweeps := set(plan.sweeps):  # The limit is the whole sweep's.
            selected = (job for job in self._state.jobs.values() if job.sweep in sweeps)
        job_ids = [job.id for job in selected]
        return job_ids[bisect_left(job_ids, plan.low_id) : bisect_left(job_ids, plan.high_id + 1)]

    def _must_follow_the_line(self, task: _Task) -> bool:
        """Whether an earlier command has yet to reach one of these jobs, and would undo this one.

        A cancel never has to wait for that reason, since no command can undo it.
        """
        if task.plan.cancel:
            return False
        return any(earlier.includes(job_id) for earlier in self._line for job_id in task.job_ids)

    def _slice_jobs(self, task: _Task) -> int:
        """Return how many jobs the next slice may have, judging by the first and last left."""
        samples = self._unfinished_among([*task.job_ids[:1], *task.job_ids[-1:]])
        job_bytes = max((text_bytes(job.spec) for job in samples), default=0)
        return min(SLICE_JOBS, SLICE_BYTES // (job_bytes + 1))

    def _do_a_slice(self, task: _Task, now_s: float) -> Effects:
        state, plan, tally = self._state, task.plan, task.command.tally
        size = self._slice_jobs(task)
        part = slice(-size, None) if self._goes_backward(task) else slice(size)
        jobs = self._unfinished_among(task.job_ids[part])
        del task.job_ids[part]
        if plan.cancel:
            if not task.job_ids:
                jobs += self._late_children(plan)
            effects, tally = job_commands.cancel(state, jobs, member_of(plan.sender), tally, now_s)
        else:
            effects, tally = job_commands.update(state, jobs, plan, tally)
        task.command = task.command._replace(tally=tally)
        effects += self._save(task)
        return effects

    def _goes_backward(self, task: _Task) -> bool:
        """Whether the newest jobs go first, which keeps the others starting in their order.

        It also means that a cancel neither releases nor fails a job that it has yet to reach, and
        frees no GPU for one.
        """
        update = task.plan.update
        if update is None or update.held:
            return True
        if update.priority is None:
            return False
        oldest = self._unfinished_among(task.job_ids[:1])
        return any(update.priority < job.spec.priority for job in oldest)

    def _late_children(self, plan: Plan) -> list[Job]:
        """Return the selected jobs that a cancel's own jobs have submitted while it went on."""
        newer = unfinished(self._state, plan.request().selection, after_id=plan.last_job_id)
        children = [job for job in newer if job.ancestors and not is_a_notice(job.spec)]
        ancestors = {job_id for job in children for job_id in job.ancestors}
        cancelled = {job_id for job_id in ancestors if self._is_cancelled_by(plan, job_id)}
        return [job for job in children if cancelled.intersection(job.ancestors)]

    def _is_cancelled_by(self, plan: Plan, job_id: int) -> bool:
        """Whether a job is one of the cancel's own. It may have stopped in an earlier slice."""
        job = self._state.job(job_id)
        if job is None or job_id > plan.last_job_id:
            return False
        has_ended_by_itself = job.finished_at is not None and not job.cancelled_by
        selection = plan.request().selection._replace(unfinished=False)
        return selection.matches(job) and not has_ended_by_itself

    def _abandon(self, task: _Task) -> Effects:
        """End a release from before a rollback. It would start jobs that may have run since."""
        tally = task.command.tally
        refusal = Refused(
            message=f"the head was rolled back to a moment after {_jobs_reached(tally)}.\n"
            "Look at `gpubus jobs`, and give the command again."
        )
        task.command = task.command._replace(tally=tally._replace(refusal=refusal))
        task.job_ids.clear()
        return self._save(task)

    def _save(self, task: _Task) -> Effects:
        """Journal how far the command has come, and answer it if it is over."""
        effects = Effects()
        if task.job_ids:
            plan = task.plan._replace(low_id=task.job_ids[0], high_id=task.job_ids[-1])
            command = task.command._replace(plan=plan)
        else:
            command = task.command._replace(plan=None)
            if task.plan.ref:
                reply = _answer_to(task.plan.request(), command.tally)
                effects.send.append(Send(task.plan.sender, reply, task.plan.ref))
        self._remember(command)
        effects.persist.append(command)
        return effects

    def _remember(self, command: JobCommand) -> None:
        self._known[command.digest] = command
        if len(self._known) > KEPT_COMMANDS:
            finished = (each for each in self._known.values() if each.plan is None)
            if oldest := next(finished, None):
                del self._known[oldest.digest]

    def _unfinished_among(self, job_ids: Sequence[int]) -> list[Job]:
        jobs = self._state.jobs
        return [jobs[job_id] for job_id in job_ids if job_id in jobs]

    def _is_a_release_from_before_a_rollback(
        self, request: CancelJobs | UpdateJobs, now_s: float
    ) -> bool:
        """Whether its user cannot have seen the jobs that the rollback has held."""
        if not (isinstance(request, UpdateJobs) and request.is_a_release() and request.age_s):
            return False
        rolled_back_at = self._rolled_back_at()
        if rolled_back_at is None:
            return False
        return self._ages.may_be_recent(rolled_back_at, request.age_s + IN_FLIGHT_S, now_s)

    def _rolled_back_at(self) -> float | None:
        return (
            self._state.rollback.record.report.noticed_at if self._state.rollback.record else None
        )


def _digest_of(frame: Frame) -> bytes:
    """Return what a request and its resends have in common. No client's address is used twice."""
    body = frame.body._replace(age_s=0.0) if isinstance(frame.body, UpdateJobs) else frame.body
    request = pack((frame.src, frame.ref, type(body).__name__, body))
    return hashlib.sha256(request).digest()[:16]


def _answer_to(request: CancelJobs | UpdateJobs, tally: Tally) -> Body:
    if tally.refusal:
        return tally.refusal
    if isinstance(request, CancelJobs):
        return Cancelled(total=tally.queued + tally.running, stopping=tally.stopping)
    return Updated(queued=tally.queued, running=tally.running)


def _jobs_reached(tally: Tally) -> str:
    return f"this command had reached {counted(tally.queued + tally.running, 'job')}"
