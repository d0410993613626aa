"""Expected starts, from a copy of the scheduler that is run forward with no new arrivals.

The copy, or **twin**, is a real `ClusterState` with a real granting cycle. Each of its jobs
succeeds after its expected run time. The work is written as generators, and is done a little at
each step of the core, so that it never holds up a grant.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from math import inf
from typing import NamedTuple

from gpubus.messages.asking import ListJobs
from gpubus.messages.frames import Frame
from gpubus.messages.jobs import Job
from gpubus.messages.outcomes import Outcome, Start
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.granting.cycle import GrantingCycle
from gpubus.services.scheduler.journal.changes import Recovered
from gpubus.services.scheduler.lifecycle.outcomes import end_lease
from gpubus.services.scheduler.state.cluster import ClusterState

FORESEEN_JOBS = 1000
FEWEST_OF_A_USER = 50  # So many of each user's jobs are copied, when there are too many for all.
TURNS_IN_A_STEP = 25  # A turn is one action of the twin, or as much other work.
JOBS_IN_A_TURN = 200
FRESH_S = 1.0  # For so long a forecast answers new questions, if no waiting job comes or goes.
_SUCCESS = Outcome(cause="exited", exit_code=0)
_STOPPED = Outcome(cause="cancelled")


class Forecaster:
    """Makes forecasts on demand, and keeps the questions that wait for one."""

    def __init__(self, state: ClusterState) -> None:
        self.starts_at: dict[int, float] = {}  # By job, from the last whole forecast.
        self._state = state
        self._work: Iterator[None] | None = None  # The forecast that is under way.
        # These three describe the latest forecast, whether or not it is finished.
        self._begun_s = -inf
        self._backlog_version: int | None = None
        self._is_brief = False  # It stops once each sweep has a start, as a folded list needs.
        # The questions that wait, by sender and reference.
        self._for_this: dict[tuple[str, int], Frame] = {}
        self._for_next: dict[tuple[str, int], Frame] = {}

    def is_busy(self) -> bool:
        return bool(self._for_this or self._for_next)

    def defer(self, question: Frame, now_s: float) -> bool:
        """Keep the question for `work_a_little`, or return False if `starts_at` will do now."""
        is_fresh = (
            self._backlog_version == self._state.backlog.version
            and now_s < self._begun_s + FRESH_S
            and (_is_folded(question) or not self._is_brief)
        )
        if is_fresh and not self._work:
            return False
        key = (question.src, question.ref)
        if is_fresh or key in self._for_this:
            self._for_this[key] = question
        else:
            self._for_next[key] = question
        return True

    def work_a_little(self, now_s: float) -> list[Frame]:
        """Do one step's worth of work, and return the questions that can now be answered."""
        if self._work is None and self._for_next:
            self._for_this = self._for_next
            self._for_next = {}
            self._begun_s = now_s
            self._backlog_version = self._state.backlog.version
            self._is_brief = all(map(_is_folded, self._for_this.values()))
            self._work = self._forecast(now_s)
        if self._work is None:
            return []
        turns_done = len(list(islice(self._work, TURNS_IN_A_STEP)))
        if turns_done == TURNS_IN_A_STEP:
            return []
        questions = list(self._for_this.values())
        self._for_this = {}
        self._work = None
        return questions

    def _forecast(self, now_s: float) -> Iterator[None]:
        future = _Future(self._state, now_s)
        yield from future.copy(list(self._state.jobs.values()), list(self._state.hosts.values()))
        yield from future.run(is_brief=self._is_brief)
        self.starts_at = future.starts_at


def _is_folded(question: Frame) -> bool:
    return isinstance(question.body, ListJobs) and question.body.fold


class _PlannedEnd(NamedTuple):
    at_s: float
    job_id: int
    attempt: int


class _Future:
    """One forecast. Its methods yield after each turn."""

    def __init__(self, state: ClusterState, now_s: float) -> None:
        self.starts_at: dict[int, float] = {}
        self._real = state
        recovered = Recovered(roster=state.roster)
        self._twin = ClusterState(
            state.config, recovered, state.archive, now_s, speeds=state.speeds
        )
        self._now_s = now_s  # The twin's clock.
        self._ends: list[_PlannedEnd] = []  # A heap.
        # For each user whose jobs were not all copied: how many of the copies have yet to start.
        self._copies_left: Counter[str] = Counter()
        self._unstarted: set[int] = set()  # Sweeps, and jobs that are in none, with no start yet.

    def copy(self, jobs: list[Job], hosts: list[Host]) -> Iterator[None]:
        """Fill the twin. The real state goes on changing between the turns."""
        real, twin = self._real, self._twin
        twin.predictor.carry_on_from(real.predictor)
        twin.restarts.carry_on_from(real.restarts)
        twin.health.steering.follow(real.health.steering)
        for host in hosts:
            twin.add_copy_of(host, self._now_s)
            yield
        chosen: set[int] = set()
        yield from self._choose(jobs, chosen)
        for job in (job for job in jobs if job.id in chosen):
            if job.state != "queued" or chosen.issuperset(real.backlog.pending(job)):
                twin.add_job(job._replace(meeting=None, move=None), self._now_s)
                if job.spec.snapshot and job.state == "queued":
                    self._assume_its_files_come(job)
                self._plan_its_end(job)
            else:  # It waits for a job that was not copied.
                chosen.remove(job.id)
            yield
        twin.backlog.top_up_sweeps()
        twin.queue.order.carry_on_from(real.queue.order)

    def _assume_its_files_come(self, job: Job) -> None:
        """Let a job that waits for others find its files on every host once its turn comes.

        Jobs that are in the queue keep to the hosts that really have their files. So a job whose
        files are still on their way has no expected start.
        """
        real = self._real
        shape = real.queue.shape_of(job)
        if shape.constraints and shape.constraints.files and shape not in real.queue.shapes:
            for host in self._twin.hosts.values():
                host.on_files(shape.constraints.files, is_ready=True)

    def _choose(self, jobs: list[Job], chosen: set[int]) -> Iterator[None]:
        """Add to `chosen` the jobs to copy: all that run, and each user's first that wait."""
        order = self._real.queue.order
        waiting = defaultdict(list)
        for start in range(0, len(jobs), JOBS_IN_A_TURN):
            for job in jobs[start : start + JOBS_IN_A_TURN]:
                if job.state != "queued":
                    chosen.add(job.id)
                elif not job.held:
                    waiting[job.user].append((-job.spec.priority, order.key_in_lane(job), job.id))
            yield
        firsts = {}
        for user, theirs in waiting.items():
            firsts[user] = sorted(theirs)[:FORESEEN_JOBS]
            yield
        everyones = heapq.merge(*firsts.values())
        chosen.update(job_id for _, _, job_id in islice(everyones, FORESEEN_JOBS))
        for user, theirs in firsts.items():
            ids = [job_id for _, _, job_id in theirs]
            chosen.update(ids[: max(FORESEEN_JOBS // len(waiting), FEWEST_OF_A_USER)])
            if (copied := len(chosen.intersection(ids))) < len(waiting[user]):
                self._copies_left[user] = copied

    def run(self, *, is_brief: bool) -> Iterator[None]:
        """Grant what fits, move the clock on to the next end or timer, and repeat."""
        twin = self._twin
        cycle = GrantingCycle(twin)
        self._unstarted = {
            job.sweep or job.id for job in twin.jobs.values() if job.state == "queued"
        }
        while twin.backlog and (self._unstarted or not is_brief):
            twin.settle_backlog(self._now_s)
            if cycle.pauses:
                cycle.pauses.run_timers(self._now_s)
            while action := cycle.next_action(self._now_s):
                for job_id in dict.fromkeys(note.fields["job"] for note in action.notes):
                    assert isinstance(job_id, int)
                    if job_id in twin.jobs and not self._on_action(twin.jobs[job_id]):
                        return
                yield
            if not self._ends:
                return
            timer_s = cycle.pauses.next_timer_s(self._now_s) if cycle.pauses else inf
            self._now_s = min(self._ends[0].at_s, timer_s)
            if self._now_s == timer_s:
                yield
            while self._ends and self._ends[0].at_s == self._now_s:
                self._end(heapq.heappop(self._ends))
                yield

    def _on_action(self, job: Job) -> bool:
        """Follow up an action that touched the job. Return whether the forecast should go on.

        It stops once enough is known, or once the jobs that were not copied would begin to matter.
        """
        if job.meeting:
            job = self._twin.skip_gathering(job)
        self._plan_its_end(job)
        if job.elastic and job.elastic.out:  # It has given ranks back, and did not start now.
            return True
        if job.must_stop() or job.state != "running" or job.id in self.starts_at:
            return True
        self.starts_at[job.id] = self._now_s
        self._unstarted.discard(job.sweep or job.id)
        if job.user in self._copies_left:
            self._copies_left[job.user] -= 1
            if not self._copies_left[job.user]:
                return False
        return len(self.starts_at) < FORESEEN_JOBS

    def _plan_its_end(self, job: Job) -> None:
        """Plan when a running job ends. Any ranks that it has given back end at once."""
        twin, now_s = self._twin, self._now_s
        if job.state != "running" or any(each.host not in twin.hosts for each in job.open_leases()):
            return
        if job.elastic and not job.must_stop():
            for lease in filter(job.must_end, job.open_ranks()):
                end_lease(twin, twin.jobs[job.id], lease, _STOPPED, now_s, now_s)
        if job.spec.preemptible:  # A job is paused only once it has started.
            job = twin.on_started(twin.jobs[job.id], Start(), job.granted_at or now_s)
        age_s = max(now_s - (job.started_at or job.granted_at or 0), 0)
        left_s = 0 if job.must_stop() else twin.predictor.expect_s(job, age_s, now_s) - age_s
        heapq.heappush(self._ends, _PlannedEnd(now_s + max(left_s, 0), job.id, job.attempts))

    def _end(self, end: _PlannedEnd) -> None:
        """End each lease of the attempt, unless the attempt is over already."""
        twin, now_s = self._twin, self._now_s
        while job := twin.jobs.get(end.job_id):
            if job.state != "running" or job.attempts != end.attempt:
                break
            outcome = _STOPPED if job.must_stop() else _SUCCESS
            end_lease(twin, job, job.open_leases()[0], outcome, now_s, now_s)
