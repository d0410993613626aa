"""What users may do to jobs that have not ended: cancel, hold, release and update them.

These are the rules for one command. `command_queue.py` decides when each job's turn comes.
"""

from collections.abc import Iterable, Sequence

from gpubus.messages import levels
from gpubus.messages.asking import CancelJobs, UpdateJobs
from gpubus.messages.frames import Frame, Refused
from gpubus.messages.jobs import Job
from gpubus.messages.limits import fault_in
from gpubus.messages.members import member_of
from gpubus.model.effects import Effects
from gpubus.services.scheduler.journal.command_records import Plan, Tally
from gpubus.services.scheduler.state import user_limits
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.selection import unfinished, unknown_ids


def selected_jobs(
    state: ClusterState, frame: Frame, request: CancelJobs | UpdateJobs
) -> list[Job] | Refused:
    """Return the jobs that a command selects, or a refusal if it cannot be done to all of them."""
    if refusal := unknown_ids(state, request.selection.ranges):
        return refusal
    jobs = list(unfinished(state, request.selection))
    if isinstance(request, CancelJobs):
        return _not_theirs(frame, jobs, "cancel", "cancelled") or jobs
    refusal = _not_theirs(frame, jobs, "change", "changed")
    refusal = refusal or user_limits.refusal_of_an_update(state, frame, request.priority)
    return refusal or _why_not_update(state, jobs, request, "Nothing was changed.") or jobs


def cancel(
    state: ClusterState, jobs: Sequence[Job], by: str, tally: Tally, now_s: float
) -> tuple[Effects, Tally]:
    """Cancel the jobs, and add them to the tally."""
    effects = Effects()
    for job in reversed(jobs):  # So a job is cancelled before one that it waits for can fail it.
        effects += state.cancel(job, by, now_s)
    stopping = tuple(job.id for job in jobs if job.id in state.jobs)
    return effects, _counted(tally, jobs)._replace(stopping=stopping + tally.stopping)


def update(
    state: ClusterState, jobs: Sequence[Job], plan: Plan, tally: Tally
) -> tuple[Effects, Tally]:
    """Hold, release or change the jobs, and add the selected ones to the tally.

    The others are in the same sweeps, and get only the new `max_parallel`.
    """
    request = plan.update
    assert request
    selected = [job for job in jobs if request.selection.matches(job)] if plan.sweeps else jobs
    # A job may have started or stopped since the command was checked.
    if refusal := _why_not_update(state, selected, request, "The other jobs were changed."):
        tally = tally._replace(refusal=refusal)
        selected = [job for job in selected if not _why_not_update(state, [job], request, "")]
    selected_ids = {job.id for job in selected}
    effects = Effects()
    for job in jobs:
        amended = _amended(job, request) if job.id in selected_ids else job
        if request.max_parallel is not None:
            spec = amended.spec._replace(max_parallel=request.max_parallel)
            amended = amended._replace(spec=spec)
        if amended != job:
            effects += state.amend(amended)
    return effects, _counted(tally, selected)


def _counted(tally: Tally, jobs: Sequence[Job]) -> Tally:
    queued = sum(job.state == "queued" for job in jobs)
    return tally._replace(queued=tally.queued + queued, running=tally.running + len(jobs) - queued)


def _amended(job: Job, request: UpdateJobs) -> Job:
    spec = job.spec
    if request.priority is not None:
        spec = spec._replace(priority=request.priority)
    if request.time_s is not None:
        spec = spec._replace(time_s=request.time_s)
    if request.held is None or job.state != "queued":
        return job._replace(spec=spec)
    # A release ends any doubt. A hold outlasts one.
    doubt = job.doubt._replace(was_held=True) if job.doubt and request.held else None
    return job._replace(spec=spec, held=request.held, doubt=doubt)


def _why_not_update(
    state: ClusterState, jobs: Sequence[Job], request: UpdateJobs, outcome: str
) -> Refused | None:
    """Return a refusal if any of the jobs cannot be changed. `outcome` is a sentence for it."""
    if request.max_parallel is not None and (job := _first(j for j in jobs if j.sweep is None)):
        return Refused(
            message=f"job {job.id} is in no sweep, so --max-parallel means nothing.", blame="input"
        )
    unreleasable = (job for job in jobs if job.lacks_environment and job.state == "queued")
    if request.held is False and (job := _first(unreleasable)):
        return Refused(
            message=f"job {job.id} cannot be released: its environment was lost in a rollback.\n"
            f"{outcome} Cancel that job, and submit it again."
        )
    if not jobs or (request.priority is None and request.time_s is None):
        return None
    # The limits on a priority and a time are the same for every job.
    if fault := fault_in(_amended(jobs[0], request).spec, b""):
        return Refused(message=fault, blame="input")
    if request.time_s is None:
        return None
    for job in (job for job in jobs if job.leases):
        for lease in job.open_leases():
            if not levels.JOB_UPDATES.is_known_at(state.hosts[lease.host].inventory.level):
                return Refused(
                    message=f"job {job.id} runs on {lease.host}, whose gpubus cannot change "
                    "a time limit.\n"
                    f"{outcome} Upgrade it there."
                )
    return None


def _not_theirs(frame: Frame, jobs: list[Job], deed: str, done: str) -> Refused | None:
    """Return a refusal if the sender is neither the admin nor the owner of every job."""
    user = member_of(frame.src)
    if frame.role != "admin" and (job := _first(job for job in jobs if job.user != user)):
        return Refused(
            message=f"job {job.id} belongs to {job.user}: only they or the admin may {deed} it.\n"
            f"Nothing was {done}."
        )
    return None


def _first(jobs: Iterable[Job]) -> Job | None:
    return next(iter(jobs), None)
