"""The cluster at one moment, as the two views, `gpubus top` and `gpubus dashboard`, show it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

from gpubus.messages.hosts import GpuView, HostView
from gpubus.messages.jobs import FINAL_STATES, Job, Selection
from gpubus.model.units import counted, format_duration
from gpubus.reports.summary import percentile
from gpubus.services.client.operations import only
from gpubus.services.client.sweep_listing import Group
from gpubus.views.rows import gpu_use, job_row

RECENT_JOBS = 200
ENDED_HEADER = ("id", "name", "user", "state", "gpus", "wait", "run", "JCT", "reason")


@dataclass(frozen=True, eq=False)
class Board:
    """The hosts and jobs that one poll found. A board is never changed, so its views are cached."""

    now_at: float = 0.0  # The time of the poll, on the scheduler's clock.
    hosts: Sequence[HostView] = ()
    groups: Sequence[Group] = ()  # The jobs and sweeps that have not ended.
    ended: Sequence[Job] = ()  # The latest first.
    trouble: str | None = None  # Why the rest is out of date.

    def is_loaded(self) -> bool:
        """Return whether the scheduler has answered at least once."""
        return self.now_at > 0

    @cached_property
    def running(self) -> dict[int, Job]:
        jobs = (fold.job for group in self.groups for fold in group.folds)
        return {job.id: job for job in jobs if job.state in ("running", "unknown")}

    @cached_property
    def queue(self) -> list[Group]:
        """Return each running job, and then the waiting jobs and sweeps by expected start."""
        waiting = [g for g in self.groups if any(fold.job.state == "queued" for fold in g.folds)]
        return [*map(Group.of, self.running.values()), *sorted(waiting, key=_expected_start_at)]

    @cached_property
    def counts(self) -> Counter[tuple[str, str]]:
        """Count the unfinished jobs by user and state."""
        counts = Counter[tuple[str, str]]()
        for fold in (fold for group in self.groups for fold in group.folds):
            if fold.job.state not in FINAL_STATES:
                jobs = sum(last - first + 1 for first, last in fold.ids)
                counts[fold.job.user, fold.job.state] += jobs
        return counts

    @cached_property
    def gpus(self) -> list[tuple[HostView, GpuView]]:
        return [(host, view) for host in self.hosts for view in host.gpus]

    @cached_property
    def troubled_hosts_first(self) -> list[HostView]:
        return sorted(self.hosts, key=lambda host: host.reason is None)

    def describe_gpu(self, host: HostView, view: GpuView) -> str:
        """Say who is using a GPU, after its host's state if the host is not up."""

        def name_of(job_id: int) -> str:
            job = self.running.get(job_id)
            return f"{job_id} {job.spec.name} ({job.user})" if job else f"job {job_id}"

        host_state = None if host.state == "up" else host.condition()
        return "; ".join(filter(None, [host_state, gpu_use(host, view, name_of)]))

    def headline(self) -> dict[str, str]:
        """Return the figures at the top of both views, by label."""

        def count_of(*states: str) -> str:
            return f"{sum(n for (_, state), n in self.counts.items() if state in states):,}"

        busy = sum(bool(view.jobs) for _, view in self.gpus)
        up = sum(host.state != "silent" for host in self.hosts)
        return {
            "GPUs in use": f"{busy:,} of {len(self.gpus):,}",
            "hosts up": f"{up:,} of {len(self.hosts):,}",
            "running": count_of("running", "unknown"),
            "waiting": count_of("queued"),
        }

    def recent_jcts(self) -> str:
        """Describe the recent job completion times, or return "" if no job has succeeded."""
        recent = (job for job in self.ended[:RECENT_JOBS] if job.state == "succeeded")
        if not (jcts_s := sorted(map(jct_s, recent))):
            return ""
        median, p99 = (format_duration(percentile(jcts_s, share)) for share in (0.5, 0.99))
        return (
            f"JCT of the last {counted(len(jcts_s), 'job')} to succeed: median {median}, p99 {p99}"
        )


def jct_s(job: Job) -> float:
    """Return the job's completion time: from its submission to its end."""
    return (job.finished_at or job.submitted_at) - job.submitted_at


def ended_row(job: Job) -> tuple[object, ...]:
    """Return the job's cells under ENDED_HEADER."""
    row = job_row(job)
    jct = format_duration(jct_s(job))
    return row.id, row.name, row.user, row.state, row.gpus, row.wait, row.run, jct, row.reason


def job_to_read(group: Group) -> Job:
    """Return the job whose log to show. In a sweep, prefer one that runs, then one that has run."""
    jobs = [fold.job for fold in group.folds]
    return min(jobs, key=lambda job: (job.state != "running", not job.attempts))


def selection_of(group: Group) -> Selection:
    return only(group.first.id) if group.is_one_job() else Selection(sweep=group.first.sweep)


def _expected_start_at(group: Group) -> float:
    return min(fold.job.expected_start_at or inf for fold in group.folds)
