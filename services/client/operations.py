"""What a client can ask of the scheduler, written once for the blocking and asyncio clients."""

from collections.abc import Iterable, Sequence
from math import inf

from gpubus.bus.calls import ERRORS, WINDOW, Call, Condition, Operation, call
from gpubus.messages.frames import (
    Ack,
    CancelJobs,
    Cancelled,
    HostList,
    JobList,
    JobRequest,
    ListHosts,
    ListJobs,
    Refused,
    SnapshotNeeded,
    WatchJobs,
)
from gpubus.messages.hosts import HostView
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError, InputError, SubmitError, pruned_message
from gpubus.services.client.core import ClientCore, Watch

WATCH_BATCH = 500


class NoHostSeesTheFolder(Exception):
    """The answer to a request with `or_snapshot`. Nothing was queued."""


def submit(core: ClientCore, requests: Sequence[JobRequest]) -> Operation[list[Watch]]:
    """Sends ahead by a window, so that jobs share commits. Their ids are in the order given."""
    calls: list[Call] = []
    try:
        for position in range(len(requests)):
            for n in range(len(calls), min(position + WINDOW, len(requests))):
                request = requests[n]._replace(follows=requests[n - 1].key) if n else requests[n]
                calls.append(core.ask(SCHEDULER, request))
            if not calls[position].is_answered():
                yield calls[position].is_answered
            if isinstance(calls[position].answer, SnapshotNeeded):
                raise NoHostSeesTheFolder
            if calls[position] not in core.made:
                accepted = [core.made[each] for each in calls[:position]]
                raise _submit_error(calls[position], accepted, len(requests))
    finally:
        for each in calls:
            core.give_up(each)
    return [core.made[each] for each in calls]


def _submit_error(failed: Call, accepted: list[Watch], total: int) -> GpubusError:
    refusal = failed.answer
    message, blame = refusal if isinstance(refusal, Refused) else Refused("a wrong answer came.")
    if blame == "link":
        message += "\nIt may have been queued all the same: look at `gpubus jobs`."
    if accepted:
        return SubmitError(
            f"only the first {len(accepted):,} of {total:,} jobs were accepted: {message}", accepted
        )
    return ERRORS[blame](message)


def wait(core: ClientCore, watches: Sequence[Watch]) -> Operation[list[Job]]:
    """Waits through any outage, since the jobs go on too."""
    for position, watch in enumerate(watches):
        while watch.ended is None:
            if core.is_stale(watch):
                yield from _renew(core, watches[position : position + WATCH_BATCH])
            yield _ended_or_stale(core, watch)
    return [watch.ended for watch in watches if watch.ended]


def _ended_or_stale(core: ClientCore, watch: Watch) -> Condition:
    return lambda: watch.ended is not None or core.is_stale(watch)


def _renew(core: ClientCore, watches: Iterable[Watch]) -> Operation[None]:
    watches = [watch for watch in watches if watch.ended is None]
    request = WatchJobs(tuple(watch.job_id for watch in watches))
    yield from call(core, SCHEDULER, request, Ack, patience_s=inf)
    for watch in watches:
        core.renewed(watch)


def list_jobs(
    core: ClientCore, selection: Selection, patience_s: float | None = None
) -> Operation[list[Job]]:
    jobs: list[Job] = []
    while True:
        query = ListJobs(selection, jobs[-1].id if jobs else 0)
        page = yield from call(core, SCHEDULER, query, JobList, patience_s)
        jobs += page.jobs
        if not page.more:
            return jobs


def only(job_id: int) -> Selection:
    if not isinstance(job_id, int) or not 0 < job_id < 2**62:
        raise InputError(f"{job_id!r} is not a job id.")
    return Selection(((job_id, job_id),))


def show(core: ClientCore, job_id: int) -> Operation[Job]:
    return the_job((yield from list_jobs(core, only(job_id))), job_id)


def the_job(listed: Sequence[Job], job_id: int) -> Job:
    if not listed:
        raise InputError(pruned_message(job_id))
    return listed[0]


def cancel(
    core: ClientCore, selection: Selection, patience_s: float | None = None
) -> Operation[Cancelled]:
    return (yield from call(core, SCHEDULER, CancelJobs(selection), Cancelled, patience_s))


def list_hosts(core: ClientCore) -> Operation[tuple[HostView, ...]]:
    return (yield from call(core, SCHEDULER, ListHosts(), HostList)).hosts
