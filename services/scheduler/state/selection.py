"""Finds the jobs that a request names."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from gpubus.messages.frames import Refused
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.limits import MAX_RANGES
from gpubus.messages.specs import Ranges
from gpubus.model.ranges import merged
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
            if state.rollback.was_skipped(last):
                newest = f"The head was rolled back, and the next job will be {last + 1}."
            return Refused(message=f"there is no job {low}.\n{newest}", blame="input")
        if low == high and state.rollback.was_skipped(low) and state.job(low) is None:
            return Refused(message=lost_message(state, low), blame="input")
    return None


def lost_among(state: ClusterState, selection: Selection) -> Refused | None:
    """Return a refusal if a rollback may have lost some of the jobs that the user means.

    The ends of a range are ids that the user was given. A sweep from the lost history has only the
    jobs that hosts told of, and nothing says how many it had.
    """
    for job_id in chain.from_iterable(selection.ranges):
        if state.rollback.was_skipped(job_id) and state.job(job_id) is None:
            return Refused(message=lost_message(state, job_id), blame="input")
    if selection.ranges or not (selection.sweep and state.rollback.was_skipped(selection.sweep)):
        return None
    if state.rollback.record and state.rollback.record.has_found_every_job():
        return None
    return Refused(
        message=f"the head was rolled back, and any job of sweep {selection.sweep} that had not "
        f"started is lost.\nSee which are left with `gpubus jobs --sweep {selection.sweep}`, "
        "and give their ids.",
        blame="input",
    )


def lost_message(state: ClusterState, job_id: int) -> str:
    """Say what became of a job whose id a rollback has skipped."""
    fact = f"job {job_id}, if there was one, was lost when the head was rolled back."
    if not (awaited := state.rollback.awaited_hosts()):
        return f"{fact}\nSubmit it again."
    hosts = some_of(awaited)
    return f"{fact}\nSubmit it again, unless it ran on {hosts}: it comes back with that host."


def unfinished(state: ClusterState, selection: Selection, after_id: int = 0) -> Iterable[Job]:
    """Return the selected jobs that have not ended, in the order of their ids."""
    # This does as `Selection.matches` does, but a call of that for each job takes ten times longer.
    jobs = _unfinished_in(state, selection.ranges, after_id)
    user, sweep, name, under = selection.user, selection.sweep, selection.name, selection.under
    if user is not None:
        jobs = (job for job in jobs if job.user == user)
    if sweep is not None:
        jobs = (job for job in jobs if job.sweep == sweep)
    if name is not None:
        jobs = (job for job in jobs if job.spec.name == name)
    if under is not None:
        itself = under if selection.ranges else None
        jobs = (job for job in jobs if under in job.ancestors or job.id == itself)
    return jobs


def _unfinished_in(state: ClusterState, ranges: Ranges, after_id: int) -> Iterable[Job]:
    """Return the unfinished jobs in the ranges, or with none in any, whose ids are above one."""
    jobs = state.jobs
    if not ranges and not after_id:
        return jobs.values()
    spans = [
        range(max(low, after_id + 1), min(high, state.last_job_id) + 1)
        for low, high in merged(ranges or [(1, state.last_job_id)])
    ]
    if sum(map(len, spans)) <= len(jobs):  # Looking those up is quicker than listing every id.
        return filter(None, map(jobs.get, chain.from_iterable(spans)))
    ids = list(jobs)
    parts = (ids[bisect_left(ids, span.start) : bisect_left(ids, span.stop)] for span in spans)
    return map(jobs.__getitem__, chain.from_iterable(parts))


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
