"""Brings back to the present the dates that a clock which was ahead has left in the journal.

Left alone, they would date a waiting job's end in the future too, stop an elastic gang from
growing, and put a user last in the `fair` order until that future came. Ended jobs keep theirs.
"""

from gpubus.messages.jobs import Job
from gpubus.model.ages import JUMP_S
from gpubus.services.scheduler.journal.changes import Recovered


def without_future_dates(recovered: Recovered, now_s: float) -> Recovered:
    return recovered._replace(
        unfinished=(_as_of(job, now_s) for job in recovered.unfinished),
        usage=[each._replace(at_s=min(each.at_s, now_s)) for each in recovered.usage],
    )


def _as_of(job: Job, now_s: float) -> Job:
    if job.elastic and job.elastic.grow_at > now_s + JUMP_S:
        job = job._replace(elastic=job.elastic._replace(grow_at=now_s))
    if max(job.submitted_at, job.granted_at or 0, job.started_at or 0) <= now_s + JUMP_S:
        return job
    return job._replace(
        submitted_at=min(job.submitted_at, now_s),
        granted_at=job.granted_at and min(job.granted_at, now_s),
        started_at=job.started_at and min(job.started_at, now_s),
    )
