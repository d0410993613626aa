"""The promises, judged by what the machines really ran and not by what the cores believe."""

from collections import Counter, defaultdict
from functools import partial

from gpubus.messages import trees
from gpubus.messages.files import SnapshotId
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.model.events import Event
from gpubus.sim.faults.guests import Laptop, Store
from gpubus.sim.machine import Run
from gpubus.sim.simulation import Simulation


class Violation(AssertionError):
    """A promise was broken."""


def check(holds: object, otherwise: str) -> None:
    if not holds:
        raise Violation(otherwise)


class Judge:
    def __init__(
        self, simulation: Simulation, store: Store, laptop: Laptop, counts: Counter[str]
    ) -> None:
        self._machines, self._jobs = simulation.machines, simulation.journal.jobs
        self._shelf, self._laptop, self._counts = store.shelf, laptop, counts
        self._ran: dict[int, list[Run]] = defaultdict(list)
        self._ready: set[tuple[str, int]] = set()  # Hosts and lease numbers.
        self._acknowledged: set[int] = set()
        store.after_commit = self._check_snapshots
        laptop.on_accepted = self._on_accepted
        for name, machine in self._machines.items():
            machine.on_start = partial(self._on_start, name)
            machine.on_ready = lambda run: self._ready.add((run.grant.lease.host, run.lease.number))

    def on_event(self, event: Event) -> None:
        if event["event"] == "job_submitted":
            self._on_accepted(event["job"])
        elif event["event"] == "task_recv":
            check(self._jobs[event["job"]].state == event["state"], "a client was told otherwise")
        elif event["event"] == "job_requeued":
            self._counts["requeued"] += 1

    def _on_accepted(self, job_id: int) -> None:
        check(job_id in self._jobs, f"job {job_id} was acknowledged and not journalled")
        check(job_id not in self._acknowledged, f"id {job_id} was given twice")
        self._acknowledged.add(job_id)
        self._check_snapshots()

    def _check_snapshots(self) -> None:
        for job in self._jobs.values():
            if job.spec.snapshot and job.state not in FINAL_STATES:
                is_kept = self._shelf.is_sealed(SnapshotId(job.user, job.spec.snapshot))
                check(is_kept, f"job {job.id} is {job.state} and its snapshot is gone")

    def _on_start(self, host: str, run: Run) -> None:
        job_id, attempt, rank = run.lease.job_id, run.lease.attempt, run.grant.rank
        check(job_id in self._jobs, f"job {job_id} runs and is not in the journal")
        for other in self._machines[host].running():
            shared = set(other.lease.gpus) & set(run.lease.gpus)
            check(not shared, f"jobs {other.lease.job_id} and {job_id} share a GPU on {host}")
        for other in self._ran[job_id]:
            if other.lease.attempt == attempt:
                check(_rank_of(other) != _rank_of(run), f"job {job_id} was started twice")
            else:
                check(run.grant.spec.failover, f"job {job_id} was started twice")
                check(other.outcome, f"job {job_id} started again while its first copy was alive")
        if rank:
            leases = self._jobs[job_id].leases_of(attempt)
            are_ready = all((lease.host, lease.number) in self._ready for lease in leases)
            check(are_ready and run.grant.lease in leases, f"part of gang {job_id} started alone")
            self._counts["ranks started"] += 1
        if root := run.grant.spec.snapshot:
            check(self._files_of(host, run) == self._laptop.contents[root], "its files are wrong")
        self._counts["failed over"] += attempt > 1 and not _rank_of(run)
        self._ran[job_id].append(run)

    def _files_of(self, host: str, run: Run) -> dict[bytes, bytes]:
        cache, entries = self._machines[host].cache, run.tree.entries if run.tree else ()
        return {e.path: b"".join(cache[d] for d, _, _ in trees.pieces(e)) for e in entries}

    def check_endings(self) -> None:
        check(self._jobs.keys() == self._acknowledged, "a job vanished, or was made twice")
        for job in self._laptop.ended:
            check(self._jobs[job.id].state == job.state, "a client was told otherwise")
        for job in self._jobs.values():
            self._counts[job.state] += 1
            self._check_ending(job)

    def _check_ending(self, job: Job) -> None:
        last = [run for run in self._ran[job.id] if run.lease.attempt == job.attempts]
        succeeded = sum(bool(r.outcome and r.outcome.is_success()) for r in last) == job.spec.nodes
        check(job.state in FINAL_STATES, f"job {job.id} is still {job.state}")
        check(succeeded or job.state != "succeeded", f"job {job.id} did not really succeed")
        # With failover, a success that its host could not report in time does not count.
        may_be_unheard = job.state == "lost" or job.spec.failover
        check(
            not succeeded or job.state == "succeeded" or may_be_unheard,
            f"job {job.id} is {job.state}",
        )
        check(job.state != "cancelled" or job.cancelled_by, "nobody asked for a cancel")
        check("snapshot" not in (job.reason or ""), f"job {job.id} failed: {job.reason}")


def _rank_of(run: Run) -> int:
    return run.grant.rank.number if run.grant.rank else 0
