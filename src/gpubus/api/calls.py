"""The operations behind `Client` and `AsyncClient`, in the public API's terms."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from gpubus.api.options import Command, JobOptions, describe_jobs
from gpubus.api.results import JobResult, result_of
from gpubus.messages.frames import JobRequest
from gpubus.messages.jobs import Stream
from gpubus.model.errors import InputError, SubmitError
from gpubus.model.units import parse_duration
from gpubus.services.client import logs, operations
from gpubus.services.client.core import ClientCore, Watch
from gpubus.services.client.operations import Operation

Handle = TypeVar("Handle")


def submit(
    core: ClientCore,
    commands: Iterable[Command],
    options: JobOptions,
    handle: Callable[[Watch], Handle],
) -> Operation[list[Handle]]:
    specs, env = describe_jobs(commands, options)
    requests = [JobRequest(core.new_key(), spec, env) for spec in specs]
    try:
        return [handle(watch) for watch in (yield from operations.submit(core, requests))]
    except SubmitError as error:
        error.jobs = [handle(watch) for watch in error.jobs]
        raise


def find(core: ClientCore, job_id: int) -> Operation[Watch]:
    job = yield from operations.show(core, job_id)
    return core.watch_from(job)


def wait(core: ClientCore, watches: Sequence[Watch]) -> Operation[list[JobResult]]:
    return [result_of(job) for job in (yield from operations.wait(core, watches))]


def watches_of(core: ClientCore, jobs: Iterable[object]) -> list[Watch]:
    watches = (
        [getattr(job, "_watch", None) for job in jobs] if isinstance(jobs, Iterable) else [None]
    )
    if None in watches:
        raise InputError("wait takes a list of jobs.\nFor an id, get its job with client.job(id).")
    return [core.adopt(watch) for watch in watches if watch]


def seconds(timeout: float | str | None) -> float | None:
    return parse_duration(timeout) if isinstance(timeout, str) else timeout


def show(core: ClientCore, job_id: int) -> Operation[JobResult]:
    return result_of((yield from operations.show(core, job_id)))


def cancel(core: ClientCore, job_id: int) -> Operation[None]:
    yield from operations.cancel(core, operations.only(job_id))


def read_log(core: ClientCore, job_id: int, stderr: bool) -> Operation[bytes]:
    job = yield from operations.show(core, job_id)
    stream: Stream = "stderr" if stderr else "stdout"
    chunks: list[bytes] = []
    yield from logs.read(core, job, stream, lambda _, data: chunks.append(data))
    return b"".join(chunks)
