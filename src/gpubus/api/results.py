"""A job as users see it: the fields of `gpubus show --json`."""

import math
import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, TypedDict

from gpubus.api.submit.options import OPTIONS
from gpubus.messages.jobs import Job, State
from gpubus.messages.outcomes import Metrics, Usage
from gpubus.messages.specs import ANY_PORT
from gpubus.model.gpu_sizes import suggested_bytes


class Placement(TypedDict):
    host: str
    vlan: int
    gpus: list[int]


class Outputs(TypedDict):
    files: int
    bytes: int
    fetched: bool


class Progress(TypedDict):
    step: float
    total: float | None


class Git(TypedDict):
    commit: str
    dirty: bool


class Inputs(TypedDict):
    jobs: list[list[int]]
    folder: str | None


class DataSet(TypedDict):
    name: str
    owner: str
    version: int
    path: str
    files: int
    bytes: int


class Checkpoint(TypedDict):
    at: float
    attempt: int
    files: int
    bytes: int


class Move(TypedDict):
    attempt: int
    from_model: str
    to_model: str
    speedup: float
    failure: str | None


class JobResult(SimpleNamespace):
    """A job's request and its state, with the fields of `gpubus show --json` as attributes.

    Instants are Unix times, durations are seconds, and what has not happened is None.
    """

    id: int
    name: str
    user: str
    argv: list[str]
    cwd: str
    gpus: int
    nodes: int | None
    ranks: int | None
    max_ranks: int | None
    failover: bool
    files: str
    shared_path: str | None
    snapshot: str | None
    needs: list[str]
    exclude: list[str]
    requirements: str | None
    image: str | None
    setup: str | None
    outputs: Outputs | None
    account: str | None
    confined: bool
    state: State
    exit_code: int | None
    signal: str | None
    reason: str | None
    attempts: int
    placement: list[Placement]
    gpu_models: list[str]
    why_these_gpus: str | None
    start: str | None
    start_reason: str | None
    submitted_at: float
    granted_at: float | None
    started_at: float | None
    finished_at: float | None
    wait_s: float | None
    run_s: float | None
    jct_s: float | None
    priority: int
    preemptible: bool
    preemptions: int
    pauses: int
    paused_until: float | None
    moves: list[Move]
    retries: int
    held: bool
    sweep: int | None
    array_index: int | None
    max_parallel: int | None
    rerun_of: int | None
    parent: int | None
    after: list[list[int]] | None
    after_any: list[list[int]] | None
    gpu_memory_bytes: int | None
    cpus: float | None
    memory_bytes: int | None
    min_gpu_memory_bytes: int | None
    gpu_model: str | None
    time_s: float | None
    idle_limit_s: float | None
    expected_start_at: float | None
    peak_memory_bytes: int | None
    peak_gpu_memory_bytes: int | None
    mean_utilization: float | None
    suggested_gpu_memory_bytes: int | None
    warning: str | None
    parameters: dict[str, str]
    metrics: dict[str, float | None]
    progress: Progress | None
    left_s: float | None
    git: Git | None
    subfolder: str | None
    inputs: list[Inputs]
    resumes: int | None
    data: list[DataSet]
    output_patterns: list[str]
    checkpoint: list[str]
    checkpoint_every_s: float | None
    last_checkpoint: Checkpoint | None
    ports: list[int]
    stdin: bool


_IN_ORDER = dict.fromkeys(JobResult.__annotations__)
_OPTION_FIELDS = [
    (option.field, option.kind.to_json)
    for option in OPTIONS.values()
    if option.field and option.in_json
]


def fields_of(job: Job) -> dict[str, Any]:
    """Return the job as JSON has it. Most options show as submitted, by the table of options."""
    as_submitted = {field: to_json(getattr(job.spec, field)) for field, to_json in _OPTION_FIELDS}
    return {**_IN_ORDER, **as_submitted, **_other_fields(job), **_experiment(job), **_files(job)}


def _other_fields(job: Job) -> dict[str, Any]:
    spec = job.spec
    outcome = job.outcome
    usage = job.usage or Usage()
    return {
        "id": job.id,
        "user": job.user,
        "argv": [os.fsdecode(argument) for argument in spec.argv],
        "cwd": os.fsdecode(spec.cwd),
        "nodes": spec.nodes if spec.gang == "nodes" else None,
        "ranks": spec.nodes if spec.gang == "ranks" else None,
        "max_ranks": spec.max_nodes or None,
        "files": "snapshot" if spec.snapshot else "in_place",
        "shared_path": spec.shared and os.fsdecode(spec.shared.path),
        "snapshot": spec.snapshot and spec.snapshot.hex(),
        "outputs": _outputs(job),
        "account": job.start and job.start.account,
        "confined": bool(job.start and job.start.confined),
        "state": job.state,
        "exit_code": job.exit_code(),
        "signal": outcome and outcome.signal,
        "reason": job.reason,
        "attempts": job.attempts,
        "placement": [
            Placement(host=lease.host, vlan=lease.vlan, gpus=list(lease.gpus))
            for lease in job.members()
        ],
        "gpu_models": [model for model in job.gpu_models if model],
        "why_these_gpus": job.why_these_gpus,
        "start": job.start and ("warm" if job.start.warm else "cold"),
        "start_reason": job.start and job.start.why_cold,
        "submitted_at": job.submitted_at,
        "granted_at": job.granted_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
        "wait_s": _between(job.submitted_at, job.started_at),
        "run_s": outcome and outcome.run_s,
        "jct_s": _between(job.submitted_at, job.finished_at),
        "preemptions": job.preemptions,
        "pauses": job.pauses,
        "paused_until": job.paused_until(),
        "moves": [
            Move(
                attempt=move.attempt,
                from_model=move.from_model,
                to_model=move.to_model,
                speedup=move.speedup,
                failure=move.failure,
            )
            for move in job.moves
        ],
        "held": job.held,
        "sweep": job.sweep,
        "array_index": spec.array_index,
        "rerun_of": job.rerun_of,
        "parent": job.parent(),
        "expected_start_at": job.expected_start_at,
        "peak_memory_bytes": usage.peak_memory_bytes,
        "peak_gpu_memory_bytes": usage.peak_gpu_memory_bytes,
        "mean_utilization": usage.mean_utilization,
        "suggested_gpu_memory_bytes": suggested_bytes(usage.peak_gpu_memory_bytes or 0) or None,
        "warning": job.warning(),
        "ports": _ports(job),
    }


def _ports(job: Job) -> list[int]:
    """Return the job's declared ports, with the one that its host picked in place of a 0."""
    free_port = (job.start and job.start.free_port) or ANY_PORT
    return list(dict.fromkeys(each.port or free_port for each in job.spec.ports))


def _experiment(job: Job) -> dict[str, Any]:
    metrics = job.metrics or Metrics()
    git = job.spec.git
    return {
        "parameters": dict(job.spec.parameters),
        "metrics": metrics_in_json(metrics.values),
        "progress": progress_in_json(metrics.step, metrics.total),
        "left_s": metrics.left_s if job.state == "running" else None,
        "git": git and Git(commit=git.commit, dirty=git.dirty),
    }


def metrics_in_json(values: Iterable[tuple[str, float]]) -> dict[str, float | None]:
    """Return metrics as a map. JSON has no NaN or infinity, so such a value is None."""
    return {name: plain_number(value) if math.isfinite(value) else None for name, value in values}


def progress_in_json(step: float | None, total: float | None) -> Progress | None:
    if step is None:
        return None
    return Progress(step=plain_number(step), total=None if total is None else plain_number(total))


def plain_number(value: float) -> float:
    """Return a whole number as an int, so that it prints as the job wrote it."""
    return int(value) if abs(value) < 2**53 and value == int(value) else value


def _files(job: Job) -> dict[str, Any]:
    """Return the fields that say which files the job starts with, and which are kept."""
    spec = job.spec
    return {
        "subfolder": os.fsdecode(spec.subfolder) or None,
        "inputs": [
            Inputs(
                jobs=[list(span) for span in each.jobs],
                folder=None if each.folder is None else os.fsdecode(each.folder),
            )
            for each in spec.inputs
        ],
        "resumes": spec.resumes,
        "data": [
            DataSet(
                name=mount.data.name,
                owner=mount.data.owner,
                version=mount.data.version,
                path=os.fsdecode(mount.path),
                files=mount.data.files,
                bytes=mount.data.size_bytes,
            )
            for mount in spec.data
        ],
        "output_patterns": list(spec.outputs),
        "checkpoint": list(spec.checkpoint),
        "checkpoint_every_s": spec.checkpoint_every_s,
        "last_checkpoint": _last_checkpoint(job),
    }


def _last_checkpoint(job: Job) -> Checkpoint | None:
    if not job.checkpoints:
        return None
    last = job.checkpoints[0]
    return Checkpoint(
        at=last.at, attempt=last.attempt, files=last.copy.files, bytes=last.copy.size_bytes
    )


def result_of(job: Job) -> JobResult:
    return JobResult(**fields_of(job))


def _outputs(job: Job) -> Outputs | None:
    if job.outputs is None:
        return None
    return Outputs(files=job.outputs.files, bytes=job.outputs.size_bytes, fetched=job.fetched)


def _between(start_s: float, end_s: float | None) -> float | None:
    return None if end_s is None else max(end_s - start_s, 0.0)
