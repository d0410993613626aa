"""The backlog: every waiting job, whether or not it is in the queue.

A job reaches the queue once the jobs that it waits for have ended, it is not held, and its sweep
has fewer than `max_parallel` jobs queued or running. Until then it costs a decision nothing. The
same holds while `key_windows.py` keeps it parked.

One job's end may release or **doom** a whole sweep. Such work is done a slice at each step. The
dooms that outlast their step are journalled, since the job that caused them has left memory.
"""

import heapq
from collections import Counter
from collections.abc import Collection
from itertools import islice

from gpubus.messages.jobs import Job
from gpubus.model.units import counted
from gpubus.services.scheduler.journal.changes import Change, DoomsServed, JobsDoomed
from gpubus.services.scheduler.queue.dependencies import Dependencies, Gate
from gpubus.services.scheduler.queue.job_queue import JobQueue
from gpubus.services.scheduler.queue.key_windows import KeyWindows

SLICE_JOBS = 500  # The most that enter the queue, or are failed, at one go.


class _Sweep:
    """A sweep that has a `max_parallel`."""

    def __init__(self) -> None:
        self.limit = 0
        self.active: set[int] = set()  # Its jobs that are in the queue or running.
        self.held_back: dict[int, Job] = {}  # Its jobs that wait only for the limit.
        # Minus the priority, and the id, of each of those. An entry may outlast its job.
        self.heap: list[tuple[int, int]] = []


class Backlog:
    """Decides when each waiting job enters the queue."""

    def __init__(self, queue: JobQueue, unfinished: Collection[int]) -> None:
        self.dependencies = Dependencies(unfinished)
        self.version = 0  # Goes up whenever a job comes or goes.
        self.windows = KeyWindows(queue)
        self._queue = queue
        self._count = 0
        self._count_by_user: Counter[str] = Counter()
        self._doomed: dict[int, str] = {}  # Jobs whose dependencies have failed, with the reason.
        self._unsaved_dooms: dict[str, list[int]] = {}  # This batch's, by the reason.
        self._has_saved_dooms = False
        self._released: dict[int, Job] = {}  # Jobs whose gates have opened, and that go on soon.
        self._gate_of: dict[int, Gate] = {}  # By each job that waits for others.
        self._sweeps: dict[int, _Sweep] = {}
        self._unsettled: dict[int, None] = {}  # The sweeps that may need topping up.

    def __len__(self) -> int:
        return self._count

    def count_of(self, user: str) -> int:
        return self._count_by_user[user]

    def add(self, job: Job) -> None:
        self._count += 1
        self._count_by_user[job.user] += 1
        self.version += 1
        spec = job.spec
        waits = (spec.after or spec.after_any) and not job.attempts
        gate = self.dependencies.gate_of(spec) if waits else None
        if gate and gate.doom:
            self._doom([job.id], gate.doom)
        elif gate and gate.pending:
            gate.waiting[job.id], self._gate_of[job.id] = job, gate
        else:
            self._let_through(job)

    def remove(self, job: Job) -> None:
        self._count -= 1
        self._count_by_user[job.user] -= 1
        self.version += 1
        self._doomed.pop(job.id, None)
        self._released.pop(job.id, None)
        self._leave_its_place(job)

    def replace(self, before: Job, job: Job) -> None:
        """Put a waiting job's new record in the place of its old one. A doomed job stays so."""
        if job.id not in self._doomed:
            self.remove(before)
            self.add(job)

    def join_sweep(self, job: Job) -> None:
        """Count a running job against its sweep's limit."""
        if sweep := self._sweep_of(job):
            sweep.active.add(job.id)

    def leave_sweep(self, job: Job) -> None:
        if job.sweep in self._sweeps and job.spec.max_parallel:
            sweep = self._sweeps[job.sweep]
            self._unsettled[job.sweep] = None
            sweep.active.discard(job.id)
            sweep.held_back.pop(job.id, None)

    def on_end(self, job: Job) -> None:
        """Release or doom the jobs that waited for one that has ended."""
        for gate in self.dependencies.on_end(job):
            waiting = gate.waiting
            gate.waiting = {}
            for job_id in waiting:
                del self._gate_of[job_id]
            if gate.doom:
                self._doom(waiting, gate.doom)
            elif len(waiting) > SLICE_JOBS:
                self._released |= waiting
            else:
                for dependant in waiting.values():
                    self._let_through(dependant)

    def is_settled(self) -> bool:
        """Whether there is no doomed job to end, and none to move on into the queue."""
        has_work = self._doomed or self._released or self._unsettled
        return not has_work and self.windows.is_settled()

    def take_doom_changes(self) -> list[Change]:
        """Return what the journal must learn of the doomed jobs, at the end of a batch."""
        changes: list[Change] = []
        if self._doomed:
            self._has_saved_dooms = True
            for why, job_ids in self._unsaved_dooms.items():
                changes.append(JobsDoomed(why=why, job_ids=job_ids))
        elif self._has_saved_dooms:
            self._has_saved_dooms = False
            changes.append(DoomsServed())
        self._unsaved_dooms.clear()
        return changes

    def restore_doom(self, job: Job, why: str) -> None:
        """Doom the gate of a job that is about to be added, as an earlier run of the scheduler had.

        The doom is the gate's, and not only the job's, since later jobs will share that gate.
        """
        self.dependencies.gate_of(job.spec).doom = why
        self._has_saved_dooms = True

    def pop_doomed(self) -> tuple[int, str] | None:
        """Return the id of a job that can never start and the reason, for the caller to end it."""
        return self._doomed.popitem() if self._doomed else None

    def top_up_sweeps(self) -> None:
        """Queue the jobs for which their sweeps' limits have room.

        This is done once for a whole batch, so that the jobs of the highest priority get the room.
        """
        for job_id in list(islice(self._released, SLICE_JOBS)):
            self._let_through(self._released.pop(job_id))
        turns_left = SLICE_JOBS
        for sweep_id in list(self._unsettled):
            sweep = self._sweeps[sweep_id]
            while turns_left and sweep.held_back and len(sweep.active) < sweep.limit:
                turns_left -= 1
                minus_priority, job_id = heapq.heappop(sweep.heap)
                job = sweep.held_back.get(job_id)
                if job and job.spec.priority == -minus_priority:
                    sweep.active.add(job_id)
                    self.windows.add(sweep.held_back.pop(job_id))
            if not turns_left:
                break
            del self._unsettled[sweep_id]
            if not sweep.held_back and not sweep.active:
                del self._sweeps[sweep_id]
        self.windows.top_up()

    def pending(self, job: Job) -> Collection[int]:
        """Return the ids of the unfinished jobs that this one waits for."""
        return self._gate_of[job.id].pending if job.id in self._gate_of else ()

    def why_not_queued(self, job: Job) -> str | None:
        """Return why a waiting job is not in the queue, or None if it is."""
        if job.held:
            return f"held, until: gpubus release {job.id}"
        if job.id in self._doomed:
            return "about to fail: a job that it waited for did not succeed"
        if job.id in self._released:
            return "entering the queue: the jobs that it waited for have ended"
        if pending := self.pending(job):
            others = f" and {len(pending) - 1:,} more" if len(pending) > 1 else ""
            return f"waiting for job {next(iter(pending))}{others} to end"
        if self.windows.is_parked(job.id):
            return "waiting for its turn: earlier jobs like it get their files first"
        if job.id not in self._queue:
            most = counted(job.spec.max_parallel, "job")
            return f"waiting for its turn: its sweep runs {most} at once"
        return None

    def _doom(self, job_ids: Collection[int], why: str) -> None:
        self._doomed |= dict.fromkeys(job_ids, why)
        self._unsaved_dooms.setdefault(why, []).extend(job_ids)

    def _leave_its_place(self, job: Job) -> None:
        if gate := self._gate_of.pop(job.id, None):
            del gate.waiting[job.id]
        else:
            self.windows.remove(job)
        self.leave_sweep(job)

    def _let_through(self, job: Job) -> None:
        """Move on a job that waits for no other, unless it is held."""
        if job.held:
            return
        if job.move:  # It keeps its place among its sweep's running jobs.
            self.join_sweep(job)
            self._queue.add(job)
            self._queue.set_aside(job)
        elif sweep := self._sweep_of(job):
            sweep.held_back[job.id] = job
            heapq.heappush(sweep.heap, (-job.spec.priority, job.id))
        else:
            self.windows.add(job)

    def _sweep_of(self, job: Job) -> _Sweep | None:
        """Return the job's sweep if that has a limit, and mark it for topping up."""
        if job.sweep is None or not job.spec.max_parallel:
            return None
        sweep = self._sweeps.get(job.sweep) or self._sweeps.setdefault(job.sweep, _Sweep())
        sweep.limit = job.spec.max_parallel
        self._unsettled[job.sweep] = None
        return sweep
