"""The operations behind `Client` and `AsyncClient`, in the public API's terms."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from gpubus.api.observer import Observer, PythonObserver
from gpubus.api.results import JobResult, metrics_in_json, progress_in_json, result_of
from gpubus.api.submit import send, values
from gpubus.api.submit.batch import Batch
from gpubus.api.submit.env import File
from gpubus.api.submit.options import JobOptions
from gpubus.bus.calls import Operation
from gpubus.home.paths import Home
from gpubus.messages import levels
from gpubus.messages.asking import UpdateJobs
from gpubus.messages.jobs import Selection
from gpubus.model.errors import GpubusError, InputError, SubmitError
from gpubus.model.units import parse_duration
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore, Watch
from gpubus.services.client.ids import ids_in
from gpubus.services.client.logs import read

if TYPE_CHECKING:
    from gpubus.services.client.experiments import Experiment

Handle = TypeVar("Handle")  # A Job or an AsyncJob.


def submit(
    core: ClientCore, home: Home, user: str, batch: Batch, handle: Callable[[Watch], Handle]
) -> Operation[list[Handle]]:
    """Send the batch, and return a handle for each job. A SubmitError's jobs get handles too."""
    try:
        watches = yield from send.send(core, home, user, batch, PythonObserver())
    except SubmitError as error:
        error.jobs = [handle(watch) for watch in error.jobs]
        raise
    return [handle(watch) for watch in watches]


def rerun(
    core: ClientCore,
    home: Home,
    user: str,
    job_id: int,
    options: JobOptions,
    *,
    resume: bool,
    current: bool,
) -> Operation[Watch]:
    from gpubus.api.submit import rerun as rerunning

    job = yield from operations.show(core, job_id)
    changes = rerunning.Changes(options, resume=resume, current=current)
    (watch,) = yield from rerunning.rerun(core, home, user, [job], changes, PythonObserver())
    return watch


def find(core: ClientCore, job_id: int) -> Operation[Watch]:
    job = yield from operations.show(core, job_id)
    return core.watch_from(job)


def wait(core: ClientCore, watches: Sequence[Watch]) -> Operation[list[JobResult]]:
    return [result_of(job) for job in (yield from operations.wait(core, watches))]


def watches_of(core: ClientCore, jobs: Iterable[object]) -> list[Watch]:
    """Return this core's watch for each of the Job or AsyncJob objects that `wait` was given."""
    if isinstance(jobs, Iterable):
        watches = [getattr(job, "_watch", None) for job in jobs]
        if all(watches):
            return [core.adopt(watch) for watch in watches if watch]
    raise InputError("wait takes a list of jobs.\nFor an id, get its job with client.job(id).")


def seconds(timeout: float | str | None) -> float | None:
    return parse_duration(timeout) if isinstance(timeout, str) else timeout


def show(core: ClientCore, job_id: int) -> Operation[JobResult]:
    return result_of((yield from operations.show(core, job_id, foresee=True)))


def cancel(core: ClientCore, job_id: int) -> Operation[None]:
    yield from operations.cancel(core, operations.only(job_id))


def hold(core: ClientCore, job_id: int, held: bool) -> Operation[None]:
    updated = yield from operations.update(
        core, UpdateJobs(selection=operations.only(job_id), held=held)
    )
    if held and not updated.queued:
        fact = "is running" if updated.running else "has ended"
        raise GpubusError(f"job {job_id} {fact}, and only a waiting job can be held.")


def update(
    core: ClientCore, job_id: int, priority: object, time: object, max_parallel: object
) -> Operation[None]:
    change = change_of(operations.only(job_id), priority, time, max_parallel)
    updated = yield from operations.update(core, change)
    if not updated.total():
        raise GpubusError(f"job {job_id} has ended, so nothing was changed.")


def change_of(
    selection: Selection, priority: object, time: object, max_parallel: object
) -> UpdateJobs:
    """Check the values of an update, and return its request. None leaves a value as it is."""
    if priority is None and time is None and max_parallel is None:
        raise InputError("there is nothing to change.\nGive --priority, --time or --max-parallel.")
    time_s = values.DURATION.read(time, "time")
    if time_s == 0:
        raise InputError("the time limit must be more than 0.\nTo stop a job now, cancel it.")
    return UpdateJobs(
        selection=selection,
        priority=values.PRIORITY.read(priority, "priority"),
        time_s=time_s,
        max_parallel=values.COUNT_FROM_0.read(max_parallel, "max_parallel"),
    )


def read_log(core: ClientCore, job_id: int, stderr: bool) -> Operation[bytes]:
    job = yield from operations.show(core, job_id)
    chunks: list[bytes] = []
    reader = read.Reader(
        job.id, job.user, ["stderr" if stderr else "stdout"], lambda _, data: chunks.append(data)
    )
    yield from read.read(core, job, reader, patience_s=core.patience_s)
    return b"".join(chunks)


def fetch(
    core: ClientCore, home: Home, job_id: int, folder: File, only: str | Sequence[str] | None
) -> Operation[list[str]]:
    from gpubus.api.outputs import fetch as fetching
    from gpubus.api.outputs import listing

    job = yield from operations.show(core, job_id)
    patterns = [only] if isinstance(only, str) else only
    wanted = listing.WantedOutputs(job, job.attempts, only=patterns or ())
    done = yield from fetching.fetch(core, home, wanted, os.fsencode(folder), Observer())
    return [os.path.join(folder, os.fsdecode(path)) for path in done.written]


def results(core: ClientCore, jobs: object, sweep: object) -> Operation[list[dict[str, Any]]]:
    """Return the rows of `gpubus results --json`. A log that cannot be read draws a warning."""
    from gpubus.services.client import experiments, reruns

    if (jobs is None) == (sweep is None):
        raise InputError("results takes either jobs or a sweep.\nWrite such as results(sweep=7).")
    if sweep is not None:
        job_id = getattr(sweep, "id", sweep)
        if type(job_id) is not int or job_id < 1:
            raise InputError(f"sweep takes one of the sweep's jobs, or its id, not {sweep!r}.")
        selection = Selection(sweep=(yield from operations.sweep_of(core, job_id)))
        listed = reruns.as_sweeps_stand((yield from operations.list_jobs(core, selection)))
    elif ranges := ids_in(jobs, "results"):
        listed = yield from operations.list_jobs(core, Selection(ranges=ranges))
    else:
        return []
    unread: dict[int, str] = {}
    gathered = yield from experiments.gather(core, listed, unread.__setitem__)
    for job_id, why in unread.items():
        PythonObserver().warn(f"job {job_id} has no metrics, since its log was not read: {why}")
    return [experiment_in_json(each) for each in gathered]


def speeds(core: ClientCore) -> Operation[dict[str, Any]]:
    from gpubus.api.speeds import speeds_in_json
    from gpubus.services.client.speeds import list_speeds

    return speeds_in_json((yield from list_speeds(core)))


def experiment_in_json(experiment: "Experiment") -> dict[str, Any]:
    return {
        "id": experiment.job.id,
        "name": experiment.job.spec.name,
        "state": experiment.job.state,
        "parameters": experiment.parameters,
        "metrics": metrics_in_json(experiment.metrics.items()),
        "progress": progress_in_json(experiment.step, experiment.total),
        "source": experiment.source,
    }


def push_data(
    core: ClientCore, home: Home, folder: File, name: str, share: bool | None
) -> Operation[int]:
    """Push the folder as a data set, and return the number of the version."""
    from gpubus.api.snapshot.data.push import Push, check_request

    if not isinstance(name, str) or not isinstance(folder, str | os.PathLike):
        raise InputError('push_data takes a folder and a name, as in push_data("./data", "cifar").')
    path = os.fsencode(os.path.expanduser(folder))
    check_request(path, name)
    yield from operations.require(core, levels.MOVING_FILES)
    pusher = Push(core, home, name, None if share is None else bool(share), PythonObserver())
    pushed = yield from pusher.run(path)
    return pushed.found.data.version
