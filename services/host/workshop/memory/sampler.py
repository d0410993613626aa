"""Samples the memory of a workshop's jobs for the core, and applies their scores and ceilings.

A job's **ceiling** exists only in a cgroup, and only with `--memory`. It is what the job holds plus
nearly all that is still free. So a job that grows faster than the samples reaches its own ceiling
just before the host runs out, and the kernel then looks for a victim in that job alone.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gpubus.messages.outcomes import Outcome, Usage
from gpubus.services.host import machine_limits
from gpubus.services.host.keeper import cgroups, oom
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.records import (
    AdoptJob,
    JobMemory,
    JobStarted,
    LeaseRecord,
    MemoryRoom,
    MemorySampled,
    StartJob,
)
from gpubus.services.host.workshop.memory.meter import JobMeter
from gpubus.services.host.workshop.memory.process_tree import ProcessTree

SAMPLE_EVERY_S = 0.2
YOUNGEST_SAMPLED_S = 0.05  # So a sweep of very short jobs costs no samples.
REST_PER_WORK = 30  # With very many processes, samples slow down and keep to this part of a core.
# A cgroup also counts the keeper and the job's page tables, so a ceiling allows for those.
CEILING_FACTOR = 1.05
CEILING_EXTRA_BYTES = 32 * 2**20
LEAST_GAP_BYTES = 32 * 2**20  # A ceiling leaves this much free, in which a keeper can start.


@dataclass(slots=True)
class _Job:
    reserved_bytes: int
    oom_score: int  # It is 0 until the core has given one.
    keeper: int | None = None
    started_s: float = 0.0
    meter: JobMeter | None = None  # It is made for the job's first sample.
    pids: list[int] = field(default_factory=list)
    scored_pids: set[int] = field(default_factory=set)


class MemorySampler:
    """Follows each lease from `expect` to `finish`."""

    def __init__(self, post: Callable[[MemorySampled], None]) -> None:
        self._post = post
        self._jobs: dict[int, _Job] = {}  # By lease number.
        self._has_jobs = asyncio.Event()
        self._processes = ProcessTree()
        self._own_adjustment = oom.own_adjustment()
        self._tree = cgroups.delegated_tree()

    def expect(self, action: StartJob | AdoptJob) -> None:
        lease = action.lease
        oom_score = action.oom_score if isinstance(action, StartJob) else 0
        self._jobs[lease.number] = _Job(reserved_bytes=lease.memory_bytes, oom_score=oom_score)

    def set_score(self, number: int, oom_score: int) -> None:
        """Give the job's processes this score, at the next sample."""
        if job := self._jobs.get(number):
            job.oom_score = oom_score
            job.scored_pids = set()

    def complete_launch(self, number: int, launch: LaunchSpec) -> LaunchSpec:
        """Return the launch with the score and the ceiling that the job must be born with."""
        job = self._jobs[number]
        ceiling_bytes = None
        if self._tree and job.reserved_bytes:
            ceiling_bytes = _ceiling_bytes(job, machine_limits.memory_room(), held_bytes=0)
        return launch._replace(oom_score=job.oom_score, memory_ceiling_bytes=ceiling_bytes)

    def on_started(self, event: JobStarted) -> None:
        job = self._jobs[event.number]
        job.keeper = event.keeper
        job.started_s = time.monotonic() - event.age_s
        self._has_jobs.set()

    def finish(self, lease: LeaseRecord, outcome: Outcome) -> Outcome:
        """Forget the job, and take its mapped files out of the peak that its keeper reports.

        That peak is the kernel's record of the job's largest process. It catches what the samples
        miss, but it counts mapped files too.
        """
        meter = self._jobs.pop(lease.number).meter
        peak_bytes = outcome.usage and outcome.usage.peak_memory_bytes
        if peak_bytes and meter:
            peak_bytes = max(peak_bytes - meter.most_file_bytes, 0)
            return outcome._replace(usage=Usage(peak_memory_bytes=peak_bytes))
        if lease.peak_memory_bytes:  # Only an earlier workshop knew the size of its files.
            return outcome._replace(usage=None)
        return outcome

    def tidy(self) -> None:
        if self._tree:
            cgroups.remove_abandoned(self._tree)

    def close(self) -> None:
        """Lift the ceilings, since nobody will raise them when memory becomes free."""
        for job in self._jobs.values():
            if job.meter and job.meter.cgroup:
                cgroups.set_ceiling(job.meter.cgroup, None)

    async def run(self) -> None:
        pause_s = SAMPLE_EVERY_S
        while True:
            if not self._jobs:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            await asyncio.sleep(pause_s)
            born_by_s = time.monotonic() - YOUNGEST_SAMPLED_S
            due = {n: j for n, j in self._jobs.items() if j.keeper and j.started_s <= born_by_s}
            if due:
                pause_s = max(SAMPLE_EVERY_S, REST_PER_WORK * await self._sample(due))

    async def _sample(self, jobs: dict[int, _Job]) -> float:
        """Measure the jobs, and act on the result. Return the CPU time that the measuring took."""
        cost_s = await asyncio.to_thread(self._measure, list(jobs.values()))
        sizes = []
        for number, job in jobs.items():
            # The keeper of a job that has ended meanwhile may have begun another.
            if number in self._jobs and job.meter and job.meter.used_bytes:
                self._apply_score(job)
                size = JobMemory(
                    number=number,
                    used_bytes=job.meter.used_bytes,
                    largest_process_bytes=job.meter.largest_process_bytes,
                )
                sizes.append(size)
        if self._tree:
            _move_ceilings(self._jobs[size.number] for size in sizes)
        if sizes:
            self._post(MemorySampled(jobs=tuple(sizes)))
        return cost_s

    def _measure(self, jobs: list[_Job]) -> float:
        began_s = time.thread_time()
        families = self._processes.descendants(job.keeper for job in jobs if job.keeper)
        walks_s = 0.0  # Each meter paces its own walks of pages.
        for job in jobs:
            assert job.keeper
            job.pids = families[job.keeper]
            job.meter = job.meter or JobMeter(cgroups.of_keeper(job.keeper))
            walks_s += job.meter.measure(job.pids)
        return time.thread_time() - began_s - walks_s

    def _apply_score(self, job: _Job) -> None:
        if job.oom_score:
            for pid in job.pids:
                if pid not in job.scored_pids:
                    oom.set_score(pid, job.oom_score, self._own_adjustment)
            job.scored_pids = set(job.pids)


def _move_ceilings(jobs: Iterable[_Job]) -> None:
    cgroup_of = ((job, job.meter.cgroup) for job in jobs if job.meter and job.reserved_bytes)
    charges = [(job, each, machine_limits.charge_of(each)) for job, each in cgroup_of if each]
    # The room is read last. Otherwise what a job took in between would raise its ceiling.
    room = machine_limits.memory_room()
    for job, cgroup, charge in charges:
        if charge:
            ceiling_bytes = _ceiling_bytes(job, room, charge.held_bytes)
            if ceiling_bytes > charge.total_bytes:  # A lower one would block us, or kill at once.
                cgroups.set_ceiling(cgroup, ceiling_bytes)


def _ceiling_bytes(job: _Job, room: MemoryRoom, held_bytes: int) -> int:
    promised_bytes = int(job.reserved_bytes * CEILING_FACTOR) + CEILING_EXTRA_BYTES
    gap_bytes = max(room.reserve_bytes() // 2, LEAST_GAP_BYTES)
    return max(promised_bytes, held_bytes + room.available_bytes - gap_bytes)
