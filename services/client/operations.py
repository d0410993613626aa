"""What a client can do, written once for the blocking and the asyncio clients.

An operation is a generator. It yields a condition whenever it has to wait, and its driver
steps the core until that condition holds.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from math import inf
from typing import TypeVar

from gpubus.messages.frames import (
    Ack,
    Body,
    CancelJobs,
    Cancelled,
    HostList,
    JobList,
    JobRequest,
    ListHosts,
    ListJobs,
    Refused,
    WatchJobs,
)
from gpubus.messages.hosts import HostView
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError, InputError, SubmitError, Unreachable
from gpubus.services.client.core import WINDOW, Call, ClientCore, Watch

T = TypeVar("T")
Condition = Callable[[], bool]
Operation = Generator[Condition, None, T]

WATCH_BATCH = 500
_ERRORS = {"input": InputError, "cluster": GpubusError, "link": Unreachable}


def call(
    core: ClientCore, dst: str, body: Body, expected: type[T], patience_s: float | None = None
) -> Operation[T]:
    request = core.ask(dst, body, patience_s)
    try:
        yield _answered(request)
    finally:
        core.give_up(request)
    return answer_of(request, expected)


def answer_of(request: Call, expected: type[T]) -> T:
    if isinstance(request.answer, Refused):
        raise _ERRORS[request.answer.blame](request.answer.message)
    if not isinstance(request.answer, expected):
        raise GpubusError(f"{request.send.dst} gave an answer of the wrong kind.")
    return request.answer


def submit(core: ClientCore, requests: Sequence[JobRequest]) -> Operation[list[Watch]]:
    """Sends ahead by a window, so that jobs share commits. Their ids are in the order given."""
    calls: list[Call] = []
    try:
        for position in range(len(requests)):
            for n in range(len(calls), min(position + WINDOW, len(requests))):
                request = requests[n]._replace(follows=requests[n - 1].key) if n else requests[n]
                calls.append(core.ask(SCHEDULER, request))
            if calls[position].answer is None:
                yield _answered(calls[position])
            if calls[position].watch is None:
                raise _submit_error(calls[: position + 1], len(requests))
    finally:
        for each in calls:
            core.give_up(each)
    return [each.watch for each in calls if each.watch]


def _answered(request: Call) -> Condition:
    return lambda: request.answer is not None


def _submit_error(calls: list[Call], total: int) -> GpubusError:
    refusal = calls[-1].answer
    message, blame = refusal if isinstance(refusal, Refused) else Refused("a wrong answer came.")
    if blame == "link":
        message += "\nIt may have been queued all the same: look at `gpubus jobs`."
    if accepted := [request.watch for request in calls if request.watch]:
        return SubmitError(
            f"only the first {len(accepted):,} of {total:,} jobs were accepted: {message}", accepted
        )
    return _ERRORS[blame](message)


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
    (job,) = yield from list_jobs(core, only(job_id))
    return job


def cancel(
    core: ClientCore, selection: Selection, patience_s: float | None = None
) -> Operation[Cancelled]:
    return (yield from call(core, SCHEDULER, CancelJobs(selection), Cancelled, patience_s))


def list_hosts(core: ClientCore) -> Operation[tuple[HostView, ...]]:
    return (yield from call(core, SCHEDULER, ListHosts(), HostList)).hosts
