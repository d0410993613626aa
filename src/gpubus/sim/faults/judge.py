"""Checks gpubus's promises, such as that no job starts twice, during a fault simulation.

The judge goes by what the simulated machines really ran, and not by what the cores believe.
`file_judge.py` and `store_judge.py` have the promises about jobs' files, and
`preemption_judge.py` has those about moves and pauses.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from math import inf

from gpubus.cluster.scenarios.scenario import Scenario
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.model.events import Event
from gpubus.services.scheduler.journal import changes
from gpubus.services.scheduler.state.notice_specs import is_a_notice
from gpubus.sim.disks import MemoryJournal
from gpubus.sim.faults.file_judge import FileJudge
from gpubus.sim.faults.guests import Laptop, Store
from gpubus.sim.faults.preemption_judge import PreemptionJudge
from gpubus.sim.faults.store_judge import StoreJudge
from gpubus.sim.faults.violations import check
from gpubus.sim.faults.work import GPU_BYTES
from gpubus.sim.machine import BROKEN, NOT_INSTALLED, Run
from gpubus.sim.simulation import Simulation

# A host hands a lease back when the scheduler's news of it was stale, which a storm can repeat.
MOST_HANDED_BACK = 30


class WatchedJournal(MemoryJournal):
    """A journal that shows each new job to `on_added`, and each change of one to `on_changed`."""

    def __init__(self) -> None:
        super().__init__()
        self.on_added: Callable[[Job], None] = lambda job: None
        self.on_changed: Callable[[Job, Job], None] = lambda before, after: None

    def commit(self, batch: list[changes.Change]) -> None:
        for change in batch:
            if isinstance(change, changes.JobAdded):
                self.on_added(change.job)
            elif isinstance(change, changes.JobChanged):
                self.on_changed(self.jobs[change.job.id], change.job)
            super().commit([change])


class Judge:
    """Checks each start as it happens, and how every job ended once the trial is over."""

    def __init__(
        self,
        simulation: Simulation,
        scenario: Scenario,
        store: Store,
        laptop: Laptop,
        preemption_judge: PreemptionJudge,
        counts: Counter[str],
    ) -> None:
        self._preemption_judge = preemption_judge
        self._machines = simulation.machines
        self._jobs = simulation.journal.jobs
        self._laptop = laptop
        self._counts = counts
        self._most_gpus = {user.name: user.max_gpus for user in scenario.scheduler.user}
        self._ran: dict[int, list[Run]] = defaultdict(list)
        self._ready: set[tuple[str, int]] = set()  # Hosts and lease numbers.
        self._left_behind: set[tuple[int, int, int]] = set()  # Jobs, attempts and ranks.
        self._acknowledged: set[int] = set()
        self._handed_back: Counter[int] = Counter()  # By job.
        self._file_judge = FileJudge(simulation, laptop, self._ran, counts)
        self.store_judge = StoreJudge(self._jobs, store.shelf, counts)
        store.after_commit = self.store_judge.on_store_committed
        laptop.on_accepted = self._on_accepted
        for name, machine in self._machines.items():
            machine.on_start = partial(self._on_start, name)
            machine.on_build = self._on_build
            machine.on_ready = lambda run: self._ready.add((run.grant.lease.host, run.lease.number))

    def on_event(self, event: Event) -> None:
        if event["event"] == "job_submitted":
            self._on_accepted(event["job"])
        elif event["event"] == "task_recv":
            check(self._jobs[event["job"]].state == event["state"], "a client was told otherwise")
        elif event["event"] == "rank_left_behind":
            self._left_behind.add((event["job"], event["attempt"], event["rank"]))
            self._counts["ranks left behind"] += 1
        elif event["event"] == "job_requeued":
            self._counts["requeued"] += 1
        elif event["event"] == "job_done" and event.get("cause") == "returned":
            self._on_handed_back(event["job"])

    def on_journalled(self, before: Job, after: Job) -> None:
        self._preemption_judge.on_journalled(after)
        if after.spec.snapshot:
            self._file_judge.on_journalled(before, after)
            self.store_judge.on_journalled(before, after)

    def _on_handed_back(self, job_id: int) -> None:
        self._handed_back[job_id] += 1
        self._counts["handed back"] += 1
        spec = self._jobs[job_id].spec  # Each rank of a gang is handed back by itself.
        is_endless = self._handed_back[job_id] > MOST_HANDED_BACK * max(spec.nodes, spec.max_nodes)
        check(not is_endless, f"job {job_id} is granted and handed back without end")

    def _on_build(self, run: Run) -> None:
        self._counts["builds"] += 1
        check(not run.lease.gpus, f"a build for job {run.lease.job_id} holds a GPU")
        check(run.lease.job_id in self._jobs, "a build is for a job that is not in the journal")

    def _on_accepted(self, job_id: int) -> None:
        check(job_id in self._jobs, f"job {job_id} was acknowledged and not journalled")
        check(job_id not in self._acknowledged, f"id {job_id} was given twice")
        self._acknowledged.add(job_id)
        self.store_judge.check_kept(self._jobs[job_id])

    def _on_start(self, host: str, run: Run) -> None:
        job_id, attempt = run.lease.job_id, run.lease.attempt
        check(job_id in self._jobs, f"job {job_id} runs and is not in the journal")
        if run.grant.lease.is_rendezvous:
            return
        if run.grant.lease.after:
            self._counts["granted ahead"] += 1
        self._check_room(host, run)
        self._check_earlier_runs(run)
        self._check_turn(self._jobs[job_id], run)
        if rank := run.grant.rank:
            leases = self._jobs[job_id].leases_of(attempt)
            founders = leases[: run.grant.spec.nodes]
            are_ready = all((lease.host, lease.number) in self._ready for lease in founders)
            check(are_ready and run.grant.lease in leases, f"part of gang {job_id} started alone")
            self._counts["ranks started"] += 1
            if rank.number >= len(founders):
                self._counts["spare ranks"] += 1
        if run.folder:
            self._file_judge.on_start(host, run)
        self._preemption_judge.on_start(run)
        self._ran[job_id].append(run)

    def _check_room(self, host: str, run: Run) -> None:
        """Check that the run fits on each of its GPUs, beside the runs that are already there."""
        for gpu in run.lease.gpus:
            here = [each.lease for each in self._machines[host].running() if gpu in each.lease.gpus]
            taken_bytes = sum(each.gpu_memory_bytes or GPU_BYTES for each in (*here, run.lease))
            check(taken_bytes <= GPU_BYTES, f"job {run.lease.job_id} overfills a GPU on {host}")
            if here:
                self._counts["shared a GPU"] += 1

    def _check_earlier_runs(self, run: Run) -> None:
        """Check that a job runs again only if it may, and only once its last attempt is dead."""
        job_id = run.lease.job_id
        spec = run.grant.spec
        failed = set()
        for other in self._ran[job_id]:
            if other.lease.attempt == run.lease.attempt:
                check(other.rank_number() != run.rank_number(), f"job {job_id} was started twice")
                continue
            may_repeat = spec.failover or spec.preemptible or spec.retries
            check(may_repeat, f"job {job_id} was started twice")
            is_over = other.outcome or (spec.max_nodes and self._is_cut_off(other))
            check(is_over, f"job {job_id} started again while its first copy was alive")
            # With failover an end may go unheard, and a rank's may be put down to a preemption.
            if (
                other.outcome
                and other.outcome.cause == "exited"
                and not (spec.failover or spec.gang)
            ):
                check(other.outcome.exit_code, f"job {job_id} ran again after it had succeeded")
                if not self._preemption_judge.is_after_a_move(other):
                    failed.add(other.lease.attempt)
        check(len(failed) <= spec.retries, f"job {job_id} was retried too often")
        # These earlier attempts all worked in the run's folder.
        attempts = range(run.grant.folder or run.lease.attempt, run.lease.attempt)
        if attempts and run.rank_number() < spec.nodes:
            hosts = {lease.host for n in attempts for lease in self._jobs[job_id].leases_of(n)}
            check(run.grant.lease.host in hosts, f"job {job_id} resumed far from its folder")
            self._counts["resumed"] += 1

    def _check_turn(self, job: Job, run: Run) -> None:
        """Check the job's dependencies, its sweep's limit and its user's limit."""
        for awaited, _ in job.spec.after + job.spec.after_any:
            allowed = {"succeeded"} if job.spec.after else {"succeeded", "failed", "cancelled"}
            is_over = all(each.outcome or self._is_cut_off(each) for each in self._ran[awaited])
            check(self._jobs[awaited].state in allowed and is_over, f"job {job.id} did not wait")
            self._counts["waited for another"] += 1
        # A lost job may run on, and nobody can count it.
        runs = [run, *(each for machine in self._machines.values() for each in machine.running())]
        runs = [each for each in runs if not each.lease.is_build]
        runs = [each for each in runs if self._jobs[each.lease.job_id].state == "running"]
        runs = [each for each in runs if not self._is_cut_off(each)]
        siblings = {r.lease.job_id for r in runs if self._jobs[r.lease.job_id].sweep == job.sweep}
        check(len(siblings) <= (job.spec.max_parallel or inf), "a sweep runs too many")
        if most := self._most_gpus.get(job.user):
            gpus = sum(len(each.lease.gpus) for each in runs if each.lease.user == job.user)
            check(gpus <= most, f"{job.user} holds {gpus} GPUs, and may hold {most}")

    def _is_cut_off(self, run: Run) -> bool:
        """Whether the run may outlive its job: a rendezvous, or a rank left on a silent host."""
        if run.grant.lease.is_rendezvous:
            return True
        return (run.lease.job_id, run.lease.attempt, run.rank_number()) in self._left_behind

    def check_endings(self) -> None:
        notices = {job.id: job for job in self._jobs.values() if is_a_notice(job.spec)}
        submitted = self._jobs.keys() - notices.keys()
        check(submitted == self._acknowledged, "a job vanished, or was made twice")
        self._check_notices(list(notices.values()))
        for job in self._laptop.ended:
            check(self._jobs[job.id].state == job.state, "a client was told otherwise")
        for job in self._jobs.values():
            self._counts[job.state] += 1
            self._counts.update(retried=job.failures, preempted=job.preemptions)
            self._counts["failed over"] += len(job.fenced)
            self._check_ending(job)
            self._file_judge.check_ending(job)

    def _check_notices(self, notices: list[Job]) -> None:
        owed = [
            f"notify-{job.id}"
            for job in self._jobs.values()
            if job.spec.notify and (job.was_tried() or not job.sweep)
        ]
        queued = [notice.spec.name for notice in notices]
        check(sorted(queued) == sorted(owed), "a notice is missing, or was made twice")
        self._counts["notices"] += len(notices)

    def _check_ending(self, job: Job) -> None:
        last = [run for run in self._ran[job.id] if run.lease.attempt == job.attempts]
        successes = [run for run in last if run.outcome and run.outcome.is_success()]
        succeeded = len(successes) >= job.spec.nodes
        check(job.state in FINAL_STATES, f"job {job.id} is still {job.state}")
        check(succeeded or job.state != "succeeded", f"job {job.id} did not really succeed")
        # With failover, a success that its host could not report in time does not count.
        # Nor does it if a spare rank was not done yet.
        has_spare_ranks = len(job.leases) > job.spec.nodes
        may_be_unheard = job.state == "lost" or job.spec.failover or has_spare_ranks
        check(
            not succeeded or job.state == "succeeded" or may_be_unheard,
            f"job {job.id} is {job.state}",
        )
        check(job.spec.preemptible or not job.preemptions, f"job {job.id} was preempted unasked")
        check(job.state != "cancelled" or job.cancelled_by, "nobody asked for a cancel")
        is_blamed = NOT_INSTALLED in (job.reason or "")
        check(job.spec.requirements == BROKEN or not is_blamed, f"job {job.id} failed for another")
        check("snapshot" not in (job.reason or ""), f"job {job.id} failed: {job.reason}")
