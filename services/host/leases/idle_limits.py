"""Warns, and then stops, a job whose GPUs have all been idle for its `--idle-limit`.

A GPU is **at work** while it is at least 2% busy, or when the job's memory on it changes. The
memory matters because a short burst, such as a notebook's cell, can fall between two samples.

Some GPUs have no meter that tells of one job: an emulated GPU, a MIG slice, and on some cards a
share. A job on such a GPU is at work while its processes use a tenth of a CPU core.

A job is only ever judged on a sample that shows it idle, so a driver that hangs stops nothing. The
clock is not stored, and begins again when the host restarts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpubus.messages.outcomes import Usage
from gpubus.model.effects import Effects, warning
from gpubus.model.units import format_duration
from gpubus.services.host.lease_table import LeaseTable
from gpubus.services.host.records import AmendJob, Footprint, LeaseRecord, StopJob

LEAST_CORES_AT_WORK = 0.1
WARNING_SHARE = 0.25  # The warning comes this part of the limit before the stop,
LONGEST_WARNING_S = 900.0  # but no earlier than this.


class _CpuReading(NamedTuple):
    used_s: float
    at_s: float


@dataclass(slots=True)
class _Activity:
    """What the samples have shown of one job."""

    worked_at_s: float
    is_metered: bool = False  # The last sample of its GPUs told how busy each was.
    gpu_bytes: int = 0
    cpu: _CpuReading | None = None
    warned_at_s: float | None = None


class IdleLimits:
    """Follows the running jobs that have an idle limit."""

    def __init__(self, leases: LeaseTable) -> None:
        self._leases = leases
        self._activity: dict[int, _Activity] = {}  # By lease number.

    def with_warning(self, lease: LeaseRecord, usage: Usage | None) -> Usage | None:
        """Return a running job's usage, with the warning if the job is about to be stopped."""
        activity = self._activity.get(lease.number)
        if activity is None or activity.warned_at_s is None:
            return usage
        usage = usage or Usage()
        return usage._replace(warning="; ".join(filter(None, [usage.warning, _warning(lease)])))

    def forget(self, number: int) -> None:
        self._activity.pop(number, None)

    def on_gpus_sampled(self, footprints: Sequence[Footprint], now_s: float) -> Effects:
        effects = Effects()
        for lease in self._limited_leases():
            own = [
                each
                for each in footprints
                if each.number == lease.number and each.gpu in lease.gpus
            ]
            if len(own) < len(lease.gpus):  # A GPU could not be sampled.
                continue
            activity = self._activity.setdefault(lease.number, _Activity(worked_at_s=now_s))
            activity.is_metered = all(each.utilization is not None for each in own)
            gpu_bytes = sum(each.used_bytes or 0 for each in own)
            is_at_work = gpu_bytes != activity.gpu_bytes or any(each.is_busy() for each in own)
            activity.gpu_bytes = gpu_bytes
            if is_at_work or activity.is_metered:
                effects += self._judge(lease, activity, is_at_work, now_s)
        return effects

    def on_cpus_sampled(self, used_s: Mapping[int, float], now_s: float) -> Effects:
        """Take in the CPU time that each lease's processes have used so far."""
        effects = Effects()
        for lease in self._limited_leases():
            if lease.number not in used_s:
                continue
            activity = self._activity.setdefault(lease.number, _Activity(worked_at_s=now_s))
            last = activity.cpu
            activity.cpu = _CpuReading(used_s=used_s[lease.number], at_s=now_s)
            if last and not activity.is_metered:
                spent_s = activity.cpu.used_s - last.used_s
                is_at_work = spent_s >= LEAST_CORES_AT_WORK * (now_s - last.at_s)
                effects += self._judge(lease, activity, is_at_work, now_s)
        return effects

    def _limited_leases(self) -> list[LeaseRecord]:
        """Return the leases that have a limit, have started, and are not being stopped already."""
        leases = self._leases
        started = (leases.running[number] for number in leases.started)
        return [
            lease
            for lease in started
            if lease.idle_limit_s and not lease.verdict and lease.number not in leases.cancelled
        ]

    def _judge(
        self, lease: LeaseRecord, activity: _Activity, is_at_work: bool, now_s: float
    ) -> Effects:
        assert lease.idle_limit_s
        if is_at_work:
            activity.worked_at_s = now_s
            activity.warned_at_s = None
        elif activity.warned_at_s is None:
            if now_s - activity.worked_at_s >= lease.idle_limit_s - _warning_time_s(lease):
                activity.warned_at_s = now_s
                return Effects(
                    act=[AmendJob(lease=lease, notice=f"warning: {_warning(lease)}")],
                    notes=[warning("job_warned", job=lease.job_id, reason=_warning(lease))],
                )
        elif now_s - activity.warned_at_s >= _warning_time_s(lease):
            activity.warned_at_s = None
            detail = f"reached its idle limit of {format_duration(lease.idle_limit_s)}"
            lease = self._leases.on_idle_too_long(lease.number, detail)
            return Effects(
                persist=[lease],
                act=[StopJob(lease=lease)],
                notes=[warning("job_stopped", job=lease.job_id, reason=detail)],
            )
        return Effects()


def _warning_time_s(lease: LeaseRecord) -> float:
    """Return how long before its stop the job is warned."""
    assert lease.idle_limit_s
    return min(lease.idle_limit_s * WARNING_SHARE, LONGEST_WARNING_S)


def _warning(lease: LeaseRecord) -> str:
    assert lease.idle_limit_s
    left_s = _warning_time_s(lease)
    idle = format_duration(lease.idle_limit_s - left_s)
    subject, it = ("its GPU has", "it") if len(lease.gpus) == 1 else ("its GPUs have", "one")
    return (
        f"{subject} been idle for {idle}: the job is stopped within {format_duration(left_s)} "
        f"unless it uses {it} (--idle-limit)"
    )
