"""Measures each job's use of its GPUs, warns a job that misuses them, and stops one that overuses.

A job is warned, once for each matter, if it uses a GPU that is not its own, leaves a GPU idle, has
a GPU with a fault, or holds more memory than the share that it reserved. Only the last can get it
stopped: after `Tolerance.overuse_s`, or at the next sample if it is taking another job's memory.
Only processes that are provably the job's count against its share.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpubus.messages.hosts import GpuUse
from gpubus.messages.outcomes import Usage
from gpubus.model.effects import Effects, warning
from gpubus.model.gpu_sizes import as_option, suggested_bytes
from gpubus.model.units import format_duration, format_size
from gpubus.services.host.gpus.slots import GpuSlots
from gpubus.services.host.lease_table import LeaseTable
from gpubus.services.host.records import AmendJob, Footprint, LeaseRecord, StopJob

PEAK_GROWTH_TO_SAVE = 1.05  # A peak is written to the ledger when it has grown by this factor.


class Tolerance(NamedTuple):
    """A host's settings `cuda_context`, `stop_overuse_after` and `warn_idle_after`."""

    context_bytes: int = 2**30  # This much of each process does not count against its job's share.
    overuse_s: float = 5.0
    idle_s: float = 900.0


class _Matter(NamedTuple):
    """What a warning is about."""

    kind: Literal["trespass", "idle", "fault", "overuse"]
    gpu: int | None = None


@dataclass(slots=True)
class _JobUsage:
    """What the samples have shown of one job so far."""

    usage: Usage
    samples: int  # How many samples the mean utilization is taken over.
    over_since_s: float | None = None  # Since when the job has held more than its share.
    last_busy_s: dict[int, float] = field(default_factory=dict)  # By GPU index.
    warnings: dict[_Matter, str] = field(default_factory=dict)


class UsageMonitor:
    """Follows every running job through the samples of its GPUs."""

    def __init__(self, leases: LeaseTable, slots: GpuSlots, tolerance: Tolerance) -> None:
        self._leases = leases
        self._slots = slots
        self._tolerance = tolerance
        self._jobs: dict[int, _JobUsage] = {}  # By lease number.

    def usage_of(self, lease: LeaseRecord) -> Usage | None:
        """Return what has been measured of the job, by this daemon or else by an earlier one."""
        job = self._jobs.get(lease.number)
        return job.usage if job and job.usage != Usage() else lease.usage

    def forget(self, number: int) -> None:
        self._jobs.pop(number, None)

    def on_sample(self, footprints: Sequence[Footprint], now_s: float, may_save: bool) -> Effects:
        """Take in one sample of all the GPUs. `may_save` is False while the disk is full."""
        by_lease: dict[int, list[Footprint]] = {}
        for footprint in footprints:
            if footprint.number in self._leases.running:
                by_lease.setdefault(footprint.number, []).append(footprint)
        effects = Effects()
        for number, own_footprints in by_lease.items():
            lease = self._leases.running[number]
            job = self._job_of(lease)
            _measure(job, lease, own_footprints)
            effects += _check_trespass(job, lease, own_footprints)
            effects += self._check_idleness(job, lease, own_footprints, now_s)
            if lease.gpu_memory_bytes and not lease.verdict:
                effects += self._check_share(job, lease, footprints, now_s)
            # The record is read again, because stopping the job has saved its usage already.
            if may_save and _is_worth_saving(job, self._leases.running[number]):
                saved = self._leases.on_usage_measured(number, job.usage, job.samples)
                effects.persist.append(saved)
        return effects

    def warn_of_faults(self, uses: Sequence[GpuUse]) -> Effects:
        """Warn each job whose GPU has a fault. The job is left running, since it may yet finish."""
        effects = Effects()
        for use in uses:
            if use.faulty:
                text = f"its GPU {use.gpu} {use.blocked}"
                for lease in self._slots.leases_on(use.gpu):
                    effects += _warn(self._job_of(lease), lease, _Matter("fault", use.gpu), text)
        return effects

    def _job_of(self, lease: LeaseRecord) -> _JobUsage:
        if lease.number not in self._jobs:
            self._jobs[lease.number] = _JobUsage(lease.usage or Usage(), lease.samples)
        return self._jobs[lease.number]

    def _check_idleness(
        self, job: _JobUsage, lease: LeaseRecord, own_footprints: list[Footprint], now_s: float
    ) -> Effects:
        for each in own_footprints:
            may_be_busy = each.utilization is None or each.is_busy()
            if each.gpu in lease.gpus and (may_be_busy or each.gpu not in job.last_busy_s):
                job.last_busy_s[each.gpu] = now_s
        idle_s = self._tolerance.idle_s
        idle_gpus = [gpu for gpu, busy_s in job.last_busy_s.items() if now_s - busy_s > idle_s]
        if not idle_gpus:
            return Effects()
        fact = f"it left GPU {','.join(map(str, idle_gpus))} idle for {format_duration(idle_s)}"
        text = f"{fact}: see if it is stuck, or ask for fewer --gpus"
        return _warn(job, lease, _Matter("idle"), text)

    def _check_share(
        self, job: _JobUsage, lease: LeaseRecord, all_footprints: Sequence[Footprint], now_s: float
    ) -> Effects:
        """Warn a job that has gone over its share, or stop one that has stayed over it."""
        overuses = [each for each in all_footprints if self._is_over_share(each, lease)]
        if not overuses:
            job.over_since_s = None
            return Effects()
        worst = max(overuses, key=lambda each: sum(each.sizes))
        fact = (
            f"it used {format_size(sum(worst.sizes))} of GPU {worst.gpu}, "
            f"over the {format_size(lease.gpu_memory_bytes)} that it reserved"
        )
        overuse_s = self._tolerance.overuse_s
        if job.over_since_s is None:
            job.over_since_s = now_s
            consequence = f"; it is stopped if that lasts, within {format_duration(overuse_s)}"
            return _warn(job, lease, _Matter("overuse"), fact, consequence)
        if any(self._crowds_a_neighbour(each, all_footprints) for each in overuses):
            fact += ", and took memory reserved for another job"
        elif now_s - job.over_since_s < overuse_s or lease.number in self._leases.cancelled:
            return Effects()
        return self._stop(job, lease, fact)

    def _is_over_share(self, footprint: Footprint, lease: LeaseRecord) -> bool:
        if footprint.number != lease.number or footprint.gpu not in lease.gpus:
            return False
        context_bytes = self._tolerance.context_bytes
        counted_bytes = sum(max(size - context_bytes, 0) for size in footprint.sizes)
        return counted_bytes > lease.gpu_memory_bytes

    def _crowds_a_neighbour(self, overuse: Footprint, all_footprints: Sequence[Footprint]) -> bool:
        """Return whether the GPU no longer has room for every share that is reserved on it."""
        used = {each.number: sum(each.sizes) for each in all_footprints if each.gpu == overuse.gpu}
        sharers = self._slots.leases_on(overuse.gpu)
        needed_bytes = sum(max(each.gpu_memory_bytes, used.get(each.number, 0)) for each in sharers)
        return len(sharers) > 1 and needed_bytes > self._slots.shareable_bytes(overuse.gpu)

    def _stop(self, job: _JobUsage, lease: LeaseRecord, fact: str) -> Effects:
        enough = as_option(suggested_bytes(job.usage.peak_gpu_memory_bytes or 0))
        detail = f"stopped because {fact}; ask for {enough}, or for a whole GPU"
        self._leases.on_usage_measured(lease.number, job.usage, job.samples)
        lease = self._leases.on_overuse(lease.number, detail, self._tolerance.overuse_s)
        return Effects(
            persist=[lease],
            act=[AmendJob(lease=lease, notice=detail), StopJob(lease=lease)],
            notes=[warning("job_stopped", job=lease.job_id, reason=detail)],
        )


def _measure(job: _JobUsage, lease: LeaseRecord, own_footprints: list[Footprint]) -> None:
    """Bring the job's peak memory and mean utilization up to date."""
    sizes = [job.usage.peak_gpu_memory_bytes, *(each.used_bytes for each in own_footprints)]
    peak_bytes = max((size for size in sizes if size is not None), default=None)
    loads = [
        each.utilization
        for each in own_footprints
        if each.gpu in lease.gpus and each.utilization is not None
    ]
    mean = job.usage.mean_utilization
    if loads:
        job.samples += 1
        old_mean = mean or 0
        mean = old_mean + (sum(loads) / len(loads) - old_mean) / job.samples
    job.usage = job.usage._replace(peak_gpu_memory_bytes=peak_bytes, mean_utilization=mean)


def _check_trespass(job: _JobUsage, lease: LeaseRecord, own_footprints: list[Footprint]) -> Effects:
    effects = Effects()
    for each in own_footprints:
        if each.gpu not in lease.gpus:
            fact = f"it used GPU {each.gpu}, which is not its own"
            text = f"{fact}: leave CUDA_VISIBLE_DEVICES as gpubus sets it"
            effects += _warn(job, lease, _Matter("trespass", each.gpu), text)
    return effects


def _warn(
    job: _JobUsage, lease: LeaseRecord, matter: _Matter, text: str, consequence: str = ""
) -> Effects:
    """Warn the job, unless it has been warned of this matter. Only stderr gets `consequence`."""
    if matter in job.warnings:
        return Effects()
    job.warnings[matter] = text
    job.usage = job.usage._replace(warning="; ".join(job.warnings.values()))
    return Effects(
        act=[AmendJob(lease=lease, notice=f"warning: {text}{consequence}")],
        notes=[warning("job_warned", job=lease.job_id, reason=text)],
    )


def _is_worth_saving(job: _JobUsage, lease: LeaseRecord) -> bool:
    """Return whether the job's usage has changed enough from its record to be worth a commit.

    That happens ever more rarely, so a job that runs for a week costs some tens of commits.
    """
    saved = lease.usage or Usage()
    peak_bytes = job.usage.peak_gpu_memory_bytes or 0
    return (
        job.usage.warning != saved.warning
        or peak_bytes > (saved.peak_gpu_memory_bytes or 0) * PEAK_GROWTH_TO_SAVE
        or job.samples > 2 * lease.samples + 8
    )
