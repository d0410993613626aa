"""Plays the part of every user in a replay: decides what each job asks of a cluster, and asks."""

from bisect import bisect_left, bisect_right
from collections import Counter
from functools import cache
from math import ceil
from typing import NamedTuple

from gpubus.messages.frames import Frame, JobRequest
from gpubus.messages.limits import MAX_DURATION_S, MAX_NAME_CHARS, MAX_RANGES
from gpubus.messages.members import SCHEDULER
from gpubus.messages.specs import JobSpec, Ranges
from gpubus.model.gpu_sizes import is_allowed, nominal_bytes, only_models
from gpubus.model.ranges import merged
from gpubus.services.scheduler.capacity.free import Capacity
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.queue.quotas import Quotas
from gpubus.sim.replay.cluster import VLAN, Cluster, models_of
from gpubus.sim.replay.model_names import all_meant_by, named
from gpubus.sim.traces.trace import LiveRecord, Trace, TraceJob

# If a trace has no estimates, these orders are told its jobs' true durations. The others are not.
NEED_ESTIMATES = ("sjf", "backfill")
_TOO_MUCH_MEMORY = "asks for more GPU memory than this cluster can give it on one GPU"
_BARE_SPEC = JobSpec(argv=(b"job",), wait_for_host=True)


class _NeverFits(Exception):
    """The cluster can never run this job. The message says why."""


class _Demand(NamedTuple):
    """All that decides where a job fits. A trace has far fewer demands than jobs."""

    gpus: int
    share_bytes: int
    min_gpu_memory_bytes: int
    models: tuple[str, ...]
    live: JobSpec | None  # A live job's ranks, and the hosts that it names.

    @classmethod
    def of(cls, job: TraceJob) -> "_Demand":
        live = None
        if job.live:
            spec = job.live.spec
            live = _BARE_SPEC._replace(
                gpus=spec.gpus,
                nodes=spec.nodes,
                gang=spec.gang,
                host=spec.host,
                exclude=spec.exclude,
            )
        return cls(job.gpus, job.share_bytes, job.min_gpu_memory_bytes, job.asked_models, live)


class _Fitter:
    """Turns demands into specs that one cluster can grant."""

    def __init__(self, cluster: Cluster) -> None:
        inventories = cluster.inventories()
        self._hosts = {name: Capacity(name, each, use={}) for name, each in inventories.items()}
        self._models = models_of([cluster])
        gpus = {gpu for each in inventories.values() for gpu in each.gpus}
        self._sizes_bytes = sorted({nominal_bytes(gpu.memory_bytes, gpu.model) for gpu in gpus})
        self._asked = cache(self._as_spec)
        self._laid_out = cache(self._lay_out)

    def spec_of(self, job: TraceJob) -> JobSpec:
        """Return a spec with the job's demands, or raise _NeverFits."""
        asked = self._asked(_Demand.of(job))
        if spec := self._laid_out(asked):
            return spec
        asks_for_memory = asked.gpu_memory_bytes or asked.min_gpu_memory_bytes
        if asks_for_memory and not self._laid_out(asked._replace(gpus=1, nodes=1)):
            raise _NeverFits(_TOO_MUCH_MEMORY)
        raise _NeverFits("asks for more GPUs than this cluster can ever give one job")

    def smallest_part(self, spec: JobSpec) -> float:
        """Return the least of each GPU that the spec counts against its user's limit."""
        return spec.gpu_memory_bytes / self._sizes_bytes[-1] if spec.gpu_memory_bytes else 1.0

    def _as_spec(self, demand: _Demand) -> JobSpec:
        spec = (demand.live or _BARE_SPEC._replace(gpus=demand.gpus))._replace(
            gpu_model=self._model_option(demand),
            min_gpu_memory_bytes=self._least_size_bytes(demand),
            gpu_memory_bytes=demand.share_bytes,
        )
        return spec if spec.host in self._hosts else spec._replace(host=None)

    def _model_option(self, demand: _Demand) -> str:
        """Return the --gpu-model that allows just the models that the job asks for."""
        models = named(self._models)
        if not demand.models or not models:
            return ""
        allowed = {model for name in demand.models for model in all_meant_by(name, models)}
        if demand.live:  # Its option meant any model with that text in its name.
            (text,) = demand.models
            allowed = {each for each in models if is_allowed(each, None, text, 0)} or allowed
        if not allowed:
            raise _NeverFits("asks for a model of GPU that this cluster lacks")
        return "" if allowed == set(self._models) else only_models(sorted(allowed))

    def _least_size_bytes(self, demand: _Demand) -> int:
        """Return the smallest size of GPU that will do, or 0 if they all will.

        Jobs that need 20 and 22 GiB then have one shape, which spares the scheduler much work.
        """
        sizes = self._sizes_bytes
        too_small = bisect_left(sizes, demand.min_gpu_memory_bytes)
        if demand.min_gpu_memory_bytes and too_small == len(sizes):
            raise _NeverFits(_TOO_MUCH_MEMORY)
        return sizes[too_small] if too_small else 0

    def _usable_gpus(self, spec: JobSpec) -> list[int]:
        """Return how many of each host's GPUs the job could have."""
        shape = Shape.asked_by(spec)
        return [
            len(host.gpus_for(shape))
            for name, host in self._hosts.items()
            if spec.host in (None, name) and name not in spec.exclude
        ]

    def _lay_out(self, spec: JobSpec) -> JobSpec | None:
        """Return the spec with ranks that fit. A job too large for one host takes whole ones."""
        usable = self._usable_gpus(spec)
        ranks = [gpus // spec.gpus for gpus in usable]
        if sum(ranks if spec.gang == "ranks" else map(bool, ranks)) >= spec.nodes:
            return spec
        gpus = spec.total_gpus()
        hosts_of_size = Counter(filter(None, usable))
        for size in sorted(hosts_of_size, reverse=True):
            large_enough = sum(hosts for other, hosts in hosts_of_size.items() if other >= size)
            if ceil(gpus / size) <= large_enough:
                return spec._replace(gpus=min(size, gpus), nodes=ceil(gpus / size), gang=None)
        return None


class ReplayedUsers:
    """Has the jobs that the cluster can run. The scheduler will number them from 1 on."""

    def __init__(self, trace: Trace, cluster: Cluster, *, are_preemptible: bool = False) -> None:
        self._are_preemptible = are_preemptible
        self._tells_durations = cluster.policy.queue in NEED_ESTIMATES and not trace.has_estimates
        self._quotas = Quotas(cluster.policy)
        self._specs: list[JobSpec] = []
        fitter = _Fitter(cluster)
        jobs = []
        left_out = trace.left_out.copy()
        for job in trace.jobs:
            try:
                spec = fitter.spec_of(job)
            except _NeverFits as why:
                left_out.add(str(why), job.line)
                continue
            if self._quotas.may_have(job.user, spec.total_gpus() * fitter.smallest_part(spec)):
                jobs.append(job)
                self._specs.append(spec)
            else:
                left_out.add("asks for more GPUs than its user may hold", job.line)
        self.trace = trace._replace(jobs=jobs, left_out=left_out)
        self._live_ids = [job.live.id for job in jobs if job.live]
        self._first_of_sweep: dict[tuple[str, int], str] = {}  # Its key, by user and live sweep.

    def request(self, job_id: int) -> Frame:
        """Return the request that submits a job."""
        job = self.trace.jobs[job_id - 1]
        key = str(job_id)
        spec = self._specs[job_id - 1]._replace(
            name=job.name[:MAX_NAME_CHARS],
            preemptible=self._are_preemptible,
            # A trace's estimates are mostly limits, which `auto` must not take for predictions.
            time_s=_as_limit_s(job.estimate_s),
        )
        sweep = None
        if job.live:
            spec = self._as_it_was_asked(spec, job.user, job.live)
            if job.live.sweep is not None:
                sweep = self._first_of_sweep.setdefault((job.user, job.live.sweep), key)
        if self._tells_durations:
            spec = spec._replace(time_s=_as_limit_s(job.duration_s))
        # In an address, a member's name ends at the first slash. The suffix also keeps the address
        # from being that of a host with the same name as the user.
        address = job.user.replace("/", "|") + "/trace"
        request = JobRequest(key=key, spec=spec, sweep=sweep)
        return Frame(src=address, role="user", dst=SCHEDULER, body=request, path=(VLAN,))

    def _as_it_was_asked(self, spec: JobSpec, user: str, live: LiveRecord) -> JobSpec:
        """Add what made the live scheduler take jobs for alike, and order them as it did."""
        asked = live.spec
        return spec._replace(
            argv=asked.argv,
            cwd=asked.cwd,
            time_s=asked.time_s,
            estimate_s=asked.estimate_s,
            preemptible=spec.preemptible or asked.preemptible,
            priority=int(min(asked.priority, self._quotas.allowance(user).max_priority)),
            max_parallel=asked.max_parallel if live.sweep is not None else 0,
            after_any=self._renumbered(asked.after + asked.after_any),
        )

    def _renumbered(self, live_ranges: Ranges) -> Ranges:
        """Return the ids in the replay of the jobs that had these ids, less those left out."""
        ids = self._live_ids
        ranges = ((bisect_left(ids, low) + 1, bisect_right(ids, high)) for low, high in live_ranges)
        return merged((low, high) for low, high in ranges if low <= high)[:MAX_RANGES]


def _as_limit_s(stated_s: float | None) -> float | None:
    return None if stated_s is None else min(max(stated_s, 1e-9), MAX_DURATION_S)
