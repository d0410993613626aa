"""What a job keeps of an attempt, and what it forgets, when it goes back in the queue."""

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.state import job_folders


def unstarted(job: Job) -> Job:
    """Return the job as queued. Its last attempt provably never began, and does not count."""
    return job._replace(
        state="queued",
        attempts=job.attempts - 1,
        leases=(),
        granted_at=None,
        started_at=None,
        start=None,
        outcome=None,
        done_on=(),
        term_s=None,
        meeting=None,
        blamed=0,
        outputs=None,
        preempted_for=None,
        preemption_cause="room",
        preempted_at=None,
        move=None,
        elastic=None,
        metrics_rank=None,
        gpu_models=(),
        why_these_gpus=None,
    )


def after_an_attempt(job: Job, setback: str, at_s: float, *, same_folder: bool = False) -> Job:
    """Return the job as queued for another attempt, once every process of its last one is dead.

    `setback` says how that attempt ended. With `same_folder`, a snapshot job goes on in the folder
    of that attempt, or in a copy of it.
    """
    attempt_s = max(at_s - (job.started_at or at_s), 0)
    again = unstarted(job)._replace(
        attempts=job.attempts,
        earlier=(*job.earlier, job.leases),
        earlier_s=job.earlier_s + attempt_s,
        earlier_s_on=job.seconds_by_model(attempt_s),
        setback=setback,
    )
    return job_folders.on_requeue(job, again, same_folder=same_folder)
