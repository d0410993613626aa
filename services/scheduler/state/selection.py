"""Finds the jobs that a request names."""

import heapq
from collections.abc import Iterable, Iterator
from operator import attrgetter

from gpubus.messages.frames import Refused
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.limits import MAX_RANGES
from gpubus.messages.specs import Ranges
from gpubus.model.text import some_of
from gpubus.services.scheduler.state.cluster import ClusterState


def unknown_ids(state: ClusterState, ranges: Ranges) -> Refused | None:
    """Return a refusal if there are too many ranges, or one names no job that is or was known."""
    last = state.last_job_id
    if len(ranges) > MAX_RANGES:
        return Refused(
            message=f"name {MAX_RANGES:,} separate ids or ranges at most.", blame="input"
        )
    for low, high in ranges:
        if low > last or high < 1:
            newest = f"The newest is job {last}." if last else "None was submitted yet."
            if state.was_skipped(last):
                newest = f"The head was rolled back, and the next job will be {last + 1}."
            return Refused(message=f"there is no job {low}.\n{newest}", blame="input")
        if low == high and state.was_skipped(low) and state.job(low) is None:
            return Refused(message=lost_message(state, low), blame="input")
    return None


def lost_message(state: ClusterState, job_id: int) -> str:
    """Say what became of a job whose id a rollback has skipped."""
    fact = f"job {job_id}, if there was one, was lost when the head was rolled back."
    if not state.unreached:
        return f"{fact}\nSubmit it again."
    hosts = some_of(sorted(state.unreached))
    return f"{fact}\nSubmit it again, unless it ran on {hosts}: it comes back with that host."


def unfinished(state: ClusterState, selection: Selection, after_id: int = 0) -> Iterable[Job]:
    """Return the selected jobs that have not ended, in the order of their ids."""
    jobs = state.jobs
    candidates: Iterable[Job] = jobs.values() if after_id < state.last_job_id else ()
    if not after_id and selection._replace(unfinished=False) == Selection():
        return candidates
    ids_named = sum(max(high - low + 1, 0) for low, high in selection.ranges)
    if 0 < ids_named < len(jobs):  # Looking those up is quicker than going through every job.
        ids = {job_id for low, high in selection.ranges for job_id in range(low, high + 1)}
        candidates = [jobs[job_id] for job_id in sorted(ids) if job_id in jobs]
    return (job for job in candidates if job.id > after_id and selection.matches(job))


def finished(state: ClusterState, selection: Selection, after_id: int = 0) -> Iterator[Job]:
    """Yield the selected jobs that have ended, in the order of their ids."""
    if selection.sweep:  # A sweep is named by the id of its first job.
        after_id = max(after_id, selection.sweep - 1)
    if selection.under:  # A job's descendants all come after it.
        after_id = max(after_id, selection.under - 1)
    by_id = attrgetter("id")
    just_ended = sorted((job for job in state.just_ended() if job.id > after_id), key=by_id)
    stored = state.archive.finished(selection, after_id)
    yield from filter(selection.matches, heapq.merge(just_ended, stored, key=by_id))
