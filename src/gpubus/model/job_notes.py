"""The three facts that tell a job's story, as the scheduler notes them and as its record does."""

from gpubus.messages.jobs import Job, Lease
from gpubus.model.effects import Note


def queued(job: Job) -> Note:
    gpus = job.spec.total_gpus()
    fields = {"job": job.id, "user": job.user, "name": job.spec.name, "gpus": gpus}
    return Note("job_queued", fields, at_s=job.submitted_at)


def granted(job: Job, lease: Lease) -> Note:
    fields = {"job": job.id, "host": lease.host, "gpus": lease.gpus}
    if lease.gpu_memory_bytes:
        fields["share"] = job.gpus_held() / (
            job.spec.gpus * max(len(job.members()), job.spec.nodes)
        )
    return Note("lease_granted", fields, at_s=job.granted_at)


def ended(job: Job) -> Note:
    """Noted when the scheduler hears of it, which may be later: so it gives durations."""
    wait_s, jct_s = (
        None if at_s is None else at_s - job.submitted_at
        for at_s in (job.started_at, job.finished_at)
    )
    fields = {"job": job.id, "state": job.state, "wait_s": wait_s, "jct_s": jct_s}
    return Note("job_ended", {**fields, "reason": job.reason} if job.reason else {**fields})


def story(job: Job) -> list[Note]:
    """Of an elastic gang it tells the first MIN ranks: no record says when the others ran."""
    notes = [queued(job), *(granted(job, lease) for lease in job.leases[: job.spec.nodes])]
    if job.finished_at is not None:
        notes.append(ended(job)._replace(at_s=job.finished_at))
    return notes
