"""What a client can ask of the scheduler, written once for the blocking and asyncio clients."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import inf

from gpubus.bus.calls import ERRORS, WINDOW, Call, Condition, Operation, call
from gpubus.messages import levels
from gpubus.messages.asking import (
    Accepted,
    CancelJobs,
    Cancelled,
    HostList,
    JobList,
    ListEnded,
    ListHosts,
    ListJobs,
    SnapshotNeeded,
    Updated,
    UpdateJobs,
    WatchJobs,
)
from gpubus.messages.frames import Ack, JobRequest, Refused
from gpubus.messages.hosts import HostView
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.joining import ListMembers, MemberList
from gpubus.messages.limits import text_bytes
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError, InputError, SubmitError, pruned_message
from gpubus.services.client.batches import WORTH_BATCHING, chained
from gpubus.services.client.core import ClientCore, Watch

WATCH_BATCH = 500
# The most jobs that a submit has unanswered. More would make one long batch at the scheduler, which
# holds up everyone else.
JOBS_AHEAD = 750
BYTES_AHEAD = 4 * 2**20  # The same, for jobs with long commands.
LAST_ID = 2**62 - 1


class NoHostSeesTheFolder(Exception):
    """A job with `or_snapshot` cannot run in place, so it needs a snapshot. Nothing was queued."""


def require(core: ClientCore, feature: levels.Feature) -> Operation[None]:
    """Refuse to go on if the scheduler is too old: it would skip the feature and do the rest."""
    if not (yield from can_do(core, feature)):
        raise GpubusError(
            f"the cluster's services are older than gpubus {feature.release}, and cannot do that.\n"
            "Upgrade gpubus on the head and on any router, and run `gpubus restart` there; "
            "jobs keep running."
        )


def can_do(core: ClientCore, feature: levels.Feature) -> Operation[bool]:
    """Return whether the scheduler, and any router on the way, is new enough for the feature."""
    yield from _learn_level(core, feature)
    return feature.is_known_at(core.level)


def _learn_level(core: ClientCore, feature: levels.Feature) -> Operation[None]:
    """Ask for an empty listing, which has the scheduler's level, unless that is high enough."""
    if not feature.is_known_at(core.level):
        yield from call(
            core,
            SCHEDULER,
            ListJobs(selection=Selection(unfinished=True), after_id=LAST_ID),
            JobList,
        )


def submit(
    core: ClientCore,
    requests: Sequence[JobRequest],
    on_accepted: Callable[[Watch], None] = lambda _: None,
    unless: Callable[[], bool] = lambda: False,
) -> Operation[list[Watch]]:
    """Submit the jobs, and return their watches. Their ids are in the order given.

    Many requests are on their way at once, so that the jobs share the scheduler's commits. Once
    `unless` is true no more are sent, and only the jobs that were on their way are returned.
    """
    watches: list[Watch] = []
    is_many = len(requests) >= WORTH_BATCHING
    if is_many:
        yield from _learn_level(core, levels.WORKFLOWS)
    unsent = chained(requests, 0, batch=is_many and levels.WORKFLOWS.is_known_at(core.level))
    job_bytes = text_bytes(requests[0].spec) if requests else 0
    jobs_ahead = min(JOBS_AHEAD, 1 + BYTES_AHEAD // (job_bytes + 1))
    calls = deque[Call]()
    sent = 0  # This counts jobs, and one request may carry many.
    try:
        while len(watches) < len(requests):
            while sent - len(watches) < jobs_ahead and len(calls) < WINDOW:
                if sent and unless():
                    break
                request = next(unsent, None)
                if request is None:
                    break
                calls.append(core.ask(SCHEDULER, request._replace(quiet=core.quiet)))
                sent += 1 + len(request.siblings)
                if request.siblings:  # Send it now, so the scheduler works while more are made.
                    yield lambda: True
            if not calls:
                break
            if not calls[0].is_answered():
                yield calls[0].is_answered
            first = calls.popleft()
            if isinstance(first.answer, SnapshotNeeded):
                raise NoHostSeesTheFolder
            if first not in core.made:
                raise _submit_error(first, watches, len(requests))
            for watch in core.made[first]:
                watches.append(watch)
                on_accepted(watch)
            if _were_siblings_declined(first):  # Sent alone, each gets its own answer.
                while calls:
                    core.give_up(calls.pop())
                sent = len(watches)
                unsent = chained(requests, sent, batch=False)
    finally:
        for each in calls:
            core.give_up(each)
    return watches


def _were_siblings_declined(each: Call) -> bool:
    assert isinstance(each.send.body, JobRequest) and isinstance(each.answer, Accepted)
    return each.answer.siblings < len(each.send.body.siblings)


def _submit_error(failed: Call, accepted: list[Watch], total: int) -> GpubusError:
    refusal = failed.answer
    if not isinstance(refusal, Refused):
        refusal = Refused(message="a wrong answer came.")
    message = refusal.message
    if refusal.blame == "link":
        message += "\nIt may have been queued all the same: look at `gpubus jobs`."
    if accepted:
        return SubmitError(
            f"only the first {len(accepted):,} of {total:,} jobs were accepted: {message}", accepted
        )
    return ERRORS[refusal.blame](message)


def wait(core: ClientCore, watches: Sequence[Watch]) -> Operation[list[Job]]:
    """Return the jobs' records once all have ended. This outlasts any outage, as the jobs do."""
    for position, watch in enumerate(watches):
        while watch.ended is None:
            if core.is_stale(watch):
                yield from renew(core, watches[position : position + WATCH_BATCH])
            yield _ended_or_stale(core, watch)
    return [watch.ended for watch in watches if watch.ended]


def _ended_or_stale(core: ClientCore, watch: Watch) -> Condition:
    return lambda: watch.ended is not None or core.is_stale(watch)


def renew(core: ClientCore, watches: Iterable[Watch]) -> Operation[None]:
    """Ask the scheduler again to tell us of these jobs' ends, including any that have passed."""
    watches = [watch for watch in watches if watch.ended is None]
    request = WatchJobs(job_ids=tuple(watch.job_id for watch in watches), quiet=core.quiet)
    yield from call(core, SCHEDULER, request, Ack, patience_s=inf)
    for watch in watches:
        core.renewed(watch)


def list_jobs(
    core: ClientCore,
    selection: Selection,
    patience_s: float | None = None,
    *,
    foresee: bool = False,
    must_be_whole: bool = False,
) -> Operation[list[Job]]:
    """Return the selected jobs in the order of their ids. `foresee` adds their expected starts.

    With `must_be_whole`, raise an error if a rollback may have lost some of them.
    """
    jobs: list[Job] = []
    query = ListJobs(selection=selection, foresee=foresee, must_be_whole=must_be_whole)
    while True:
        query = query._replace(after_id=jobs[-1].id if jobs else 0)
        page = yield from call(core, SCHEDULER, query, JobList, patience_s)
        jobs += page.jobs
        if not page.more:
            return jobs


def list_ended(core: ClientCore, since_at: float, most: int) -> Operation[list[Job]]:
    """Return up to `most` of the jobs that have ended since a Unix time, the latest first."""
    jobs: list[Job] = []
    while True:
        before = (jobs[-1].finished_at or 0.0, jobs[-1].id) if jobs else None
        page = yield from call(
            core, SCHEDULER, ListEnded(since_at=since_at, before=before), JobList
        )
        jobs += page.jobs
        if not page.more or len(jobs) >= most:
            return jobs[:most]


def only(job_id: int) -> Selection:
    """Return the selection of one job."""
    if not isinstance(job_id, int) or not 0 < job_id <= LAST_ID:
        raise InputError(f"{job_id!r} is not a job id.")
    return Selection(ranges=((job_id, job_id),))


def show(core: ClientCore, job_id: int, *, foresee: bool = False) -> Operation[Job]:
    return the_job((yield from list_jobs(core, only(job_id), foresee=foresee)), job_id)


def sweep_of(core: ClientCore, job_id: int) -> Operation[int]:
    """Return the id of the sweep that a job is in."""
    job = yield from show(core, job_id)
    yield from require(core, levels.WORKFLOWS)
    if job.sweep is None:
        raise InputError(f"job {job_id} is not part of a sweep.\nName it by its id alone.")
    return job.sweep


def the_job(listed: Sequence[Job], job_id: int) -> Job:
    """Return the one job in a listing by its id. An empty listing means that it was pruned."""
    if not listed:
        raise InputError(pruned_message(job_id))
    return listed[0]


def cancel(
    core: ClientCore, selection: Selection, patience_s: float | None = None
) -> Operation[Cancelled]:
    request = CancelJobs(selection=selection, hears_progress=True)
    return (yield from call(core, SCHEDULER, request, Cancelled, patience_s))


def update(core: ClientCore, change: UpdateJobs) -> Operation[Updated]:
    yield from require(core, levels.JOB_UPDATES)
    return (yield from call(core, SCHEDULER, change._replace(hears_progress=True), Updated))


def list_hosts(core: ClientCore) -> Operation[tuple[HostView, ...]]:
    return (yield from call(core, SCHEDULER, ListHosts(), HostList)).hosts


def list_members(core: ClientCore, patience_s: float | None = None) -> Operation[MemberList]:
    return call(core, SCHEDULER, ListMembers(), MemberList, patience_s)
