"""Makes a trace of a live cluster's own jobs, with all that they asked for.

A job holds its GPUs for longer than it computes. Its host must start it, and it must load its code
and data. That **overhead** is the same on any model of GPU, so it is kept apart from the duration.
For a job of a second or two, it is much of the whole.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from gpubus.messages.hosts import Gpu
from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec
from gpubus.model.units import counted
from gpubus.sim.traces.trace import LeftOut, LiveRecord, Trace, TraceJob

LONGEST_HANDOVER_S = 1.0  # If a grant follows an end by more, something else has held it up.


def history_trace(jobs: Sequence[Job], hosts: Mapping[str, Sequence[Gpu]]) -> Trace:
    """Return the jobs that have run and ended, given in the order of their ids."""
    left_out = LeftOut()
    found = []
    ended = []
    submit_s = float("-inf")
    for job in jobs:
        if job.finished_at is None or job.outcome is None or job.outcome.run_s is None:
            left_out.add("never ran, or has not ended", None)
        else:
            submit_s = max(submit_s, job.submitted_at)  # The head's clock may have been set back.
            found.append(_trace_job(_with_its_model(job, hosts), submit_s, job.outcome.run_s))
            ended.append(job)
    trace = Trace.of("live", found, left_out, *_notices_of_failures(ended))
    return trace._replace(handover_s=_handover_s(jobs))


def _notices_of_failures(ended: Sequence[Job]) -> tuple[str, ...]:
    """Give the real mean JCT to compare a replay with, if `gpubus report` has another."""
    gpu_jobs = [job for job in ended if job.spec.gpus]
    failures = sum(job.state != "succeeded" for job in gpu_jobs)
    if not failures:
        return ()
    mean_s = fmean(job.finished_at - job.submitted_at for job in gpu_jobs if job.finished_at)
    return (
        f"the replay includes {counted(failures, 'job')} that did not succeed, though the means "
        f"of `gpubus report` do not. Counted in the same way, a job was really finished "
        f"{mean_s:,.1f} s after it was submitted, on average.",
    )


def _with_its_model(job: Job, hosts: Mapping[str, Sequence[Gpu]]) -> Job:
    """Look up the model of a job that release 0.3 ran, which kept no record of it."""
    if job.gpu_models or not job.leases:
        return job
    lease = job.leases[0]
    models = [gpu.model_name() for gpu in hosts.get(lease.host, ()) if gpu.index in lease.gpus]
    return job._replace(gpu_models=tuple(models[:1]))


def _fixed_spec(job: Job) -> JobSpec:
    """Return the job's spec. An elastic gang becomes a fixed one of its mean size."""
    spec = job.spec
    if not spec.max_nodes or not job.gpus_held():
        return spec._replace(max_nodes=0)
    mean_ranks = len(job.members()) * job.mean_gpus(job.finished_at or 0) / job.gpus_held()
    return spec._replace(nodes=max(round(mean_ranks), spec.nodes), max_nodes=0)


def _share(job: Job) -> float:
    """Return the part of each of its GPUs that the job held."""
    if not job.spec.gpu_memory_bytes:
        return 1.0
    return job.gpus_held() / (job.spec.gpus * max(len(job.members()), job.spec.nodes)) or 1.0


def _trace_job(job: Job, submit_s: float, last_run_s: float) -> TraceJob:
    spec = _fixed_spec(job)
    launch_s = max(job.started_at - job.granted_at, 0) if job.started_at and job.granted_at else 0
    startup_s = min(_startup_s(job), max(last_run_s, 0))
    # Every attempt's start-up is taken off, since a replay has restarts of its own.
    seconds_on = job.seconds_by_model(last_run_s)
    total_s = sum(seconds for _, seconds in seconds_on)
    restarts = max(job.attempts - job.failures - 1, 0) if spec.preemptible else 0
    duration_s = max(total_s - (1 + restarts) * startup_s, last_run_s - startup_s)
    return TraceJob(
        submit_s=submit_s,
        duration_s=duration_s,
        gpus=spec.total_gpus(),
        estimate_s=spec.time_s if spec.estimate_s is None else spec.estimate_s,
        user=job.user,
        name=spec.name,
        share=_share(job),
        share_bytes=spec.gpu_memory_bytes,
        min_gpu_memory_bytes=spec.min_gpu_memory_bytes,
        asked_models=(spec.gpu_model,) if spec.gpu_model else (),
        ran_on=job.gpu_models[0] if job.gpu_models else "",
        live=LiveRecord(
            id=job.id,
            spec=spec,
            sweep=job.sweep,
            launch_s=launch_s,
            startup_s=startup_s,
            steps_per_s=job.metrics.steps_per_s if job.metrics else None,
            parts=tuple((model, seconds / total_s) for model, seconds in seconds_on if total_s > 0),
        ),
    )


def _startup_s(job: Job) -> float:
    """Return how long the job took to begin its first step, or 0 if it has reported no progress."""
    metrics = job.metrics
    if not metrics or not metrics.first_step_s or not metrics.steps_per_s:
        return 0.0
    return max(metrics.first_step_s - 1 / metrics.steps_per_s, 0.0)


def _handover_s(jobs: Sequence[Job]) -> float:
    """Return how long it usually took from one job's end to the grant of a job that waited."""
    ends_at = sorted(job.finished_at for job in jobs if job.finished_at and job.leases)
    gaps_s = []
    for job in jobs:
        if job.granted_at and (earlier_ends := bisect_right(ends_at, job.granted_at)):
            end_at = ends_at[earlier_ends - 1]
            if job.submitted_at < end_at and job.granted_at - end_at < LONGEST_HANDOVER_S:
                gaps_s.append(job.granted_at - end_at)
    return median(gaps_s) if gaps_s else 0.0
