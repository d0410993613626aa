"""Ties a new job to others: its parent, the one it repeats, its sweep, and those it waits for."""

from collections.abc import Iterator
from operator import attrgetter

from gpubus.messages.frames import JobRequest, Refused
from gpubus.messages.job_keys import MAX_DEPTH
from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec
from gpubus.model.ranges import merged
from gpubus.services.scheduler.journal.changes import Ending
from gpubus.services.scheduler.queue.dependencies import ids_among
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.selection import unknown_ids


def with_relations(job: Job, request: JobRequest, state: ClusterState) -> Job | Refused:
    """Return the job with its ancestors, sweep and original filled in, and set up its gate."""
    if request.parent is not None:
        job = _as_child_of(state.job(request.parent), job)
    spec = job.spec
    sweep = None
    if request.sweep == request.key:
        sweep = job.id
    elif request.sweep is not None:
        sweep = state.job_id_of(job.user, request.sweep)
    elif request.env_of is not None and (original := state.job(request.env_of)):
        sweep = original.sweep
    if spec.max_parallel and sweep is None:
        return Refused(
            message="--max-parallel is for a sweep.\nAdd --array or --each-line.", blame="input"
        )
    if awaited := spec.after + spec.after_any:
        ends = tuple((high, high) for _, high in awaited)  # No job may wait for a later one.
        if refusal := unknown_ids(state, awaited) or unknown_ids(state, ends):
            return refusal
        state.backlog.dependencies.gate_of(spec, _ended(spec, state))
    return job._replace(sweep=sweep, rerun_of=request.env_of) if sweep or request.env_of else job


def _as_child_of(parent: Job | None, job: Job) -> Job:
    """Return the job as a child, which is on its parent's VLAN wherever that job may be running.

    A job that uses its owner's own key may go on submitting past `MAX_DEPTH`. Only the nearest
    ancestors are kept then.
    """
    if parent is None or parent.user != job.user:
        return job
    ancestors = (*parent.ancestors, parent.id)[-MAX_DEPTH:]
    return job._replace(ancestors=ancestors, own_vlan=parent.own_vlan)


def _ended(spec: JobSpec, state: ClusterState) -> Iterator[Job]:
    """Yield a stand-in, with an id and a state, for the first awaited job to end in each way.

    Those are all that can doom a gate, so the records of a large sweep need not be read. Nobody
    knows whether a pruned job succeeded, so the first such is yielded in state `unknown`.
    """
    stand_in = Job(id=0, user="", spec=spec, submitted_at=0.0)
    after = merged((max(low, 1), high) for low, high in spec.after)
    endings = []
    pruned_id = None
    for low, high in after:
        in_range = _endings(state, low, high)
        endings += in_range
        if pruned_id is None and _has_a_gap(state, low, high, in_range):
            pruned_id = _first_missing(state, low, high)
    for low, high in merged(spec.after_any):
        endings += _endings(state, low, high)
    for ending in sorted(endings, key=attrgetter("first_id")):
        yield stand_in._replace(id=ending.first_id, state=ending.state)
    if pruned_id is not None:
        yield stand_in._replace(id=pruned_id, state="unknown")


def _endings(state: ClusterState, low: int, high: int) -> list[Ending]:
    """Return how the jobs in the range have ended, those of this batch included."""
    endings = list(state.archive.endings(low, high))
    for job in state.just_ended():
        if low <= job.id <= high:
            endings.append(Ending(state=job.state, first_id=job.id, jobs=1))
    return endings


def _has_a_gap(state: ClusterState, low: int, high: int, endings: list[Ending]) -> bool:
    """Whether some id in the range is neither an unfinished job's nor in one of its endings."""
    unfinished = ids_among(((low, high),), state.jobs)
    return len(unfinished) + sum(ending.jobs for ending in endings) < high - low + 1


def _first_missing(state: ClusterState, low: int, high: int) -> int:
    """Return the lowest id with no job, in a range that has a gap, by halving the range."""
    while low < high:
        middle = (low + high) // 2
        if _has_a_gap(state, low, middle, _endings(state, low, middle)):
            high = middle
        else:
            low = middle + 1
    return low
