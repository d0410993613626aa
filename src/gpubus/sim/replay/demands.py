"""Makes up for what a cluster does not say of its GPUs, where a trace's jobs ask for it.

The scheduler shares a GPU by its memory. So a job that asks for half a GPU is given half of some
GPU's memory, and a GPU of unknown size is given a size. `--cluster 16x8` thus replays any trace.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpubus.model.gpu_sizes import nominal_bytes
from gpubus.model.text import some_of
from gpubus.model.units import counted, format_size
from gpubus.sim.replay.cluster import Cluster, models_of
from gpubus.sim.replay.model_names import closest, is_named, named
from gpubus.sim.traces.trace import Trace, TraceJob

_GIB = 2**30


class Matched(NamedTuple):
    """A trace whose shares are in bytes, and clusters that have the sizes that it needs."""

    trace: Trace
    clusters: list[Cluster]
    notices: list[str]


def match_demands(trace: Trace, clusters: Sequence[Cluster]) -> Matched:
    notices = _notices_of_models(trace, clusters)
    if not any(job.share < 1 or job.share_bytes or job.min_gpu_memory_bytes for job in trace.jobs):
        return Matched(trace, list(clusters), notices)
    given_bytes = (gpu.memory_bytes or 0 for each in clusters for gpu in each.gpus())
    largest_bytes = max(_GIB, *given_bytes, *map(_size_shown_by, trace.jobs))
    assumed = dict.fromkeys(models_of(clusters), largest_bytes) | _sizes_by_model(clusters)
    sized = [cluster._replace(assumed_bytes=assumed) for cluster in clusters]
    has_unsized_gpus = any(not gpu.memory_bytes for each in clusters for gpu in each.gpus())
    if has_unsized_gpus and any(job.share_bytes or job.min_gpu_memory_bytes for job in trace.jobs):
        notices.append(
            "jobs ask for GPU memory, and --cluster does not give every GPU's. Unless its model "
            f"has a size elsewhere, such a GPU is taken to have {format_size(largest_bytes)}, "
            "which is enough for any job. Write sizes as in 2x4:V100:16G."
        )
    if fractions := sum(job.share < 1 and not job.share_bytes for job in trace.jobs):
        sizes = [g.memory_bytes or assumed[g.model_name()] for c in clusters for g in c.gpus()]
        trace = _with_shares_in_bytes(trace, assumed, first_bytes=sizes[0])
        notices.append(_notice_of_fractions(fractions, sizes))
    return Matched(trace, sized, notices)


def _notices_of_models(trace: Trace, clusters: Sequence[Cluster]) -> list[str]:
    asked = list(dict.fromkeys(model for job in trace.jobs for model in job.asked_models))
    if not asked or all(named(models_of([cluster])) for cluster in clusters):
        return []
    return [
        f"jobs ask for {some_of(asked)}, but take any GPU of a cluster that names no model. "
        "Write models as in --cluster 2x4:V100."
    ]


def _sizes_by_model(clusters: Sequence[Cluster]) -> dict[str, int]:
    """Return the size of the first GPU of each named model that has one."""
    sizes: dict[str, int] = {}
    for cluster in clusters:
        for gpu in cluster.gpus():
            if gpu.memory_bytes and is_named(gpu.model_name()):
                sizes.setdefault(gpu.model_name(), gpu.memory_bytes)
    return sizes


def _size_shown_by(job: TraceJob) -> int:
    """Return the memory that the job's own GPU must have had."""
    shared_bytes = round(job.share_bytes / job.share) if job.share_bytes else 0
    return nominal_bytes(max(shared_bytes, job.min_gpu_memory_bytes))


def _with_shares_in_bytes(trace: Trace, sizes: dict[str, int], first_bytes: int) -> Trace:
    """Make each fraction one of the job's own model, or else of the cluster's first GPU."""
    names = {job.own_model() for job in trace.jobs}
    own_bytes = {name: sizes[twin] for name in names if (twin := closest(name, named(sizes)))}

    def in_bytes(job: TraceJob) -> TraceJob:
        if job.share >= 1 or job.share_bytes:
            return job
        part_bytes = max(int(job.share * own_bytes.get(job.own_model(), first_bytes)), 1)
        return job._replace(share_bytes=max(part_bytes, job.min_gpu_memory_bytes))

    return trace._replace(jobs=list(map(in_bytes, trace.jobs)))


def _notice_of_fractions(jobs: int, sizes: list[int]) -> str:
    notice = f"part of a GPU is enough for {counted(jobs, 'job')}. Sharing one costs no speed."
    if len(set(sizes)) > 1:
        notice += (
            " A job takes its part of the memory of its own model, or else of the first GPU of "
            f"--cluster ({format_size(sizes[0])})."
        )
    return notice
