"""Puts jobs, sweeps, GPUs and users' usage into words, for the listings and the live views."""

import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpubus.messages.hosts import GpuView, HostView
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.model.units import format_duration, format_size
from gpubus.reports.usage import UserUsage
from gpubus.services.client.ids import format_ids
from gpubus.services.client.sweep_listing import Group
from gpubus.views.progress import progress_of, progress_of_sweep
from gpubus.views.tallies import by_state

STATE_STYLES = {
    **dict.fromkeys(("running", "starting", "connecting"), "cyan"),
    **dict.fromkeys(("succeeded", "up", "ready"), "green"),
    **dict.fromkeys(("failed", "lost", "silent"), "red"),
    **dict.fromkeys(("queued", "unknown", "draining", "set aside"), "yellow"),
    "cancelled": "dim",
}
# A sweep is shown in the first of these states that any of its jobs has.
_SWEEP_STATES = ("running", "unknown", "queued", "lost", "failed", "cancelled", "succeeded")
MAX_IDS_CHARS = 15
HOST_HEADER = ("host", "state", "address", "free disk", "free memory", "reason")
USAGE_HEADER = ("user", "jobs", "GPU-hours", "mean wait", "longest wait", "running", "waiting")


class Row(NamedTuple):
    """A job's or a sweep's row in a listing. The fields' names are the table's headings."""

    id: object
    name: str
    user: str
    state: str
    gpus: object
    wait: str
    run: str | None
    progress: str | None
    starts: str | None
    reason: str


def row_of(group: Group) -> Row:
    return job_row(group.first) if group.is_one_job() else sweep_row(group)


def job_row(job: Job) -> Row:
    gpus: dict[str, list[int]] = {}
    for lease in job.members():
        gpus.setdefault(lease.host, []).extend(lease.gpus)
    places = [f"{host}:{indexes(numbers)}".removesuffix(":") for host, numbers in gpus.items()]
    where = " ".join(places) or str(job.spec.total_gpus())
    if share_bytes := job.spec.gpu_memory_bytes:
        where += f" ({format_size(share_bytes)})"
    warning = job.warning()
    wait, run = wait_and_run(job)
    return Row(
        id=job.id,
        name=job.spec.name,
        user=job.user,
        state=job.state,
        gpus=where,
        wait=wait,
        run=run,
        progress=progress_of(job),
        starts=None if job.expected_start_at is None else starts_in(job.expected_start_at),
        reason=job.reason or (f"warning: {warning}" if warning else ""),
    )


def sweep_row(sweep: Group) -> Row:
    """Return one row for a whole sweep. Jobs that a rerun has redone are not counted."""
    first = sweep.first
    standing = sweep.standing()
    jobs = [job for job, _ in standing]
    states = {job.state for job in jobs}
    names = {name for fold in sweep.folds for name in fold.names}
    shared_start = os.path.commonprefix([*names])  # noqa: RUF071 (these are names, not paths)
    ids = format_ids(sweep.ids)
    in_use = sum(job.gpu_count or 0 for job in jobs if job.state in ("running", "unknown"))
    expected = [job.expected_start_at for job in jobs if job.expected_start_at is not None]
    wait, run = wait_and_run(_as_one_job(sweep, has_ended=states <= FINAL_STATES))
    notes: list[str | None] = [by_state(standing)]
    if warned := sum(1 for job in jobs if job.usage and job.usage.warning):
        notes.append(f"{warned:,} with a warning")
    if "running" not in states:
        waiting = (job for job in jobs if job.state == "queued" and not job.held)
        notes.append(next((job.reason for job in waiting), None))
    return Row(
        id=ids if len(ids) <= MAX_IDS_CHARS else f"{first.id},...",
        name=first.spec.name if len(names) == 1 else f"{shared_start}*",
        user=first.user,
        state=next(state for state in _SWEEP_STATES if state in states),
        gpus=f"{round(in_use, 2):g} in use" if in_use else None,
        wait=wait,
        run=run,
        progress=progress_of_sweep(sweep),
        starts=starts_in(min(expected)) if expected else None,
        reason="; ".join(filter(None, notes)),
    )


def _as_one_job(sweep: Group, *, has_ended: bool) -> Job:
    """Return a job that starts when the sweep's first job does, and ends with its last."""
    jobs = [fold.job for fold in sweep.folds]
    ends = [job.finished_at for job in jobs if job.finished_at]
    return sweep.first._replace(
        started_at=min((job.started_at for job in jobs if job.started_at), default=None),
        finished_at=max(ends) if has_ended and ends else None,
        outcome=None,
        earlier_s=0.0,
    )


def wait_and_run(job: Job) -> tuple[str, str | None]:
    """Return how long the job has waited and how long it has run, in words.

    The run includes earlier attempts, and is None for a job that has never started.
    """
    end_s = job.finished_at or time.time()
    wait_s = max((job.started_at or end_s) - job.submitted_at - job.earlier_s, 0)
    measured_s = job.outcome.run_s if job.outcome else None
    run_s = measured_s or max(end_s - (job.started_at or end_s), 0)
    has_run = job.started_at or job.earlier_s
    return format_duration(wait_s), format_duration(run_s + job.earlier_s) if has_run else None


def starts_in(at_s: float) -> str:
    left_s = at_s - time.time()
    return "soon" if left_s < 1 else f"in {format_duration(round(left_s))}"


def indexes(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def host_row(host: HostView) -> tuple[object, ...]:
    """Return the host's cells under HOST_HEADER."""
    disk = None if host.disk_free_bytes is None else format_size(host.disk_free_bytes)
    memory = None if host.memory_free_bytes is None else format_size(host.memory_free_bytes)
    if memory and host.memory_bytes:
        memory += f" of {format_size(host.memory_bytes)}"
    return host.name, host.condition(), host.address or None, disk, memory, host.reason or ""


def gpu_memory(view: GpuView) -> str | None:
    """Return "used / size", or the size alone if the use is unknown, or None without a size."""
    sizes = (size for size in (view.use.used_bytes, view.gpu.memory_bytes) if size is not None)
    return " / ".join(map(format_size, sizes)) if view.gpu.memory_bytes else None


def gpu_use(
    host: HostView, view: GpuView, name_of: Callable[[int], str] = "job {}".format
) -> str | None:
    """Describe who is using the GPU, or what blocks it. `name_of` names a job from its id."""
    uses = list(map(name_of, view.jobs))
    if view.reserved_bytes:
        uses = [f"{format_size(view.reserved_bytes)} reserved: {', '.join(uses)}"]
    uses += [f"job {job_id} intrudes" for job_id in view.use.intruders]
    if view.use.blocked:
        uses.append(view.use.blocked.removeprefix("is "))
    return "; ".join(uses) or ("free" if host.state == "up" else None)


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def usage_row(usage: UserUsage) -> tuple[object, ...]:
    """Return a user's cells under USAGE_HEADER."""
    mean_wait = None if usage.mean_wait_s is None else format_duration(usage.mean_wait_s)
    max_wait = None if usage.max_wait_s is None else format_duration(usage.max_wait_s)
    hours = "<0.01" if 0 < usage.gpu_hours < 0.005 else f"{usage.gpu_hours:.2f}"
    return usage.user, usage.jobs, hours, mean_wait, max_wait, usage.running, usage.waiting


def memory_share(view: GpuView) -> float | None:
    """Return the part of the GPU's memory that is in use, from 0 to 1, or None if unknown."""
    used_bytes = view.use.used_bytes
    size_bytes = view.gpu.memory_bytes
    return used_bytes / size_bytes if size_bytes and used_bytes is not None else None
