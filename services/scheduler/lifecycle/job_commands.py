"""What users may do to jobs that have not ended: cancel, hold, release and update them."""

from gpubus.messages import levels
from gpubus.messages.asking import CancelJobs, Cancelled, Updated, UpdateJobs
from gpubus.messages.frames import Frame, Refused
from gpubus.messages.jobs import Job
from gpubus.messages.limits import fault_in
from gpubus.messages.members import member_of
from gpubus.model.effects import Effects, answer
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.selection import unfinished, unknown_ids


def cancel(state: ClusterState, frame: Frame, request: CancelJobs, now_s: float) -> Effects:
    """Cancel all the selected jobs, or none if any is another user's."""
    if refusal := unknown_ids(state, request.selection.ranges):
        return answer(frame, refusal)
    jobs = list(unfinished(state, request.selection))
    if refusal := _not_theirs(frame, jobs, "cancel", "cancelled"):
        return answer(frame, refusal)
    effects = Effects()
    for job in reversed(jobs):  # A lane gives up its last job more cheaply than its first.
        effects += state.cancel(job, member_of(frame.src), now_s)
    stopping = tuple(job.id for job in jobs if job.id in state.jobs)
    effects += answer(frame, Cancelled(total=len(jobs), stopping=stopping))
    return effects


def update(state: ClusterState, frame: Frame, request: UpdateJobs) -> Effects:
    """Hold, release or change all the selected jobs, or none if any cannot be."""
    if refusal := unknown_ids(state, request.selection.ranges):
        return answer(frame, refusal)
    jobs = list(unfinished(state, request.selection))
    if refusal := _not_theirs(frame, jobs, "change", "changed"):
        return answer(frame, refusal)
    for job in jobs:
        if refusal := _why_not_update(state, job, request):
            return answer(frame, refusal)
    amended = {job.id: _amended(job, request) for job in jobs}
    if request.max_parallel is not None:  # The limit is the whole sweep's.
        sweeps = {job.sweep for job in jobs}
        for job in state.jobs.values():
            if job.sweep in sweeps:
                job = amended.get(job.id, job)
                spec = job.spec._replace(max_parallel=request.max_parallel)
                amended[job.id] = job._replace(spec=spec)
    queued = sum(job.state == "queued" for job in jobs)
    effects = answer(frame, Updated(queued=queued, running=len(jobs) - queued))
    for job in amended.values():
        if job != state.jobs[job.id]:
            effects += state.amend(job)
    return effects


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


def _why_not_update(state: ClusterState, job: Job, request: UpdateJobs) -> Refused | None:
    if request.max_parallel is not None and job.sweep is None:
        return Refused(
            message=f"job {job.id} is in no sweep, so --max-parallel means nothing.", blame="input"
        )
    if request.held is False and job.state == "queued" and job.lacks_environment:
        return Refused(
            message=f"job {job.id} cannot be released: its environment was lost in a rollback.\n"
            "Nothing was changed. Cancel that job, and submit it again."
        )
    if request.priority is None and request.time_s is None:
        return None
    if fault := fault_in(_amended(job, request).spec, b""):
        return Refused(message=fault, blame="input")
    if request.time_s is None:
        return None
    for lease in job.open_leases():
        if not levels.JOB_UPDATES.is_known_at(state.hosts[lease.host].inventory.level):
            return Refused(
                message=f"job {job.id} runs on {lease.host}, whose gpubus cannot change "
                "a time limit.\n"
                "Nothing was changed. Upgrade it there."
            )
    return None


def _not_theirs(frame: Frame, jobs: list[Job], deed: str, done: str) -> Refused | None:
    """Return a refusal if the sender is neither the admin nor the owner of every job."""
    if frame.role == "admin":
        return None
    user = member_of(frame.src)
    for job in jobs:
        if job.user != user:
            return Refused(
                message=f"job {job.id} belongs to {job.user}: only they or the admin "
                f"may {deed} it.\n"
                f"Nothing was {done}."
            )
    return None
