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
        yield lambda: request.answer is not None
    finally:
        core.give_up(request)
    return answer_of(request, expected)


def answer_of(request: Call, expected: type[T]) -> T:
    if isinstance(request.answer, Refused):
        raise _ERRORS[request.answer.blame](request.answer.message)
    if not isinstance(request.answer, expected):
        raise GpubusError(f"{request.send.dst} gave an answer of the wrong kind.")
    return request.answer


def pause(core: ClientCore, seconds: float) -> Operation[None]:
    yield lambda: True  # One step, which brings the core's clock up to date.
    until_s = core.now_s + seconds
    yield lambda: core.now_s >= until_s


def submit(
    core: ClientCore, requests: Sequence[JobRequest], patience_s: float | None = None
) -> Operation[list[Watch]]:
    """Sends ahead by a window, so that many jobs share one commit. Stops at a refusal."""
    calls: list[Call] = []
    try:
        for position in range(len(requests)):
            ahead = requests[len(calls) : position + WINDOW]
            calls += [core.ask(SCHEDULER, request, patience_s) for request in ahead]
            if calls[position].answer is None:
                yield _answered([calls[position]])
            if calls[position].watch is None:
                yield _answered(calls[position:])  # Those in flight may yet be accepted.
                raise _submit_error(calls, position, len(requests))
    finally:
        for request in calls:
            core.give_up(request)
    return [request.watch for request in calls if request.watch]


def _answered(calls: list[Call]) -> Condition:
    return lambda: all(request.answer is not None for request in calls)


def _submit_error(calls: list[Call], position: int, total: int) -> GpubusError:
    refusal = calls[position].answer
    message, blame = refusal if isinstance(refusal, Refused) else Refused("a wrong answer came.")
    if blame == "link":
        message += "\nThe job may have been queued all the same: look at `gpubus jobs`."
    if accepted := [request.watch for request in calls if request.watch]:
        summary = (
            f"{len(accepted):,} of {total:,} jobs were accepted, but not number {position + 1}"
        )
        return SubmitError(f"{summary}: {message}", accepted)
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
