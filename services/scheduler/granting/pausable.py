"""Which running jobs may be paused now, how long each is, and when its pause would end.

A pause costs the job a restart. So a job is **pausable** only once its attempt has run for many
times that cost, and while it is predicted to run for as long again. The same rule thus suits jobs
of seconds and jobs of weeks. The limits in `PauseLimits` are counted in the job's record, and so
they hold across restarts of the scheduler.

Time alone changes all this. Each running preemptible job is therefore **reviewed** now and then,
and less often as it ages. The granting cycle goes by each job's last review.
"""

import heapq
from bisect import bisect_left, insort
from math import inf, sqrt
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.granting.preemption import can_come_back, is_on_its_owners_vlan
from gpubus.services.scheduler.state.cluster import ClusterState

LEAST_RESTART_S = 0.5  # Even a job that resumes at once must be stopped, and granted again.
REVIEW_PER_AGE = 0.5  # The next review comes after this part of the time that the job has run.
REVIEWS_IN_A_STEP = 8  # A review that changes something makes the pool ask the job's hosts again.


def length_of(job: Job, work_s: float) -> float:
    """Return the measure by which a job is long or short. GPUs count as they do in `auto`."""
    return work_s * sqrt(job.spec.total_gpus())


class _Review(NamedTuple):
    at_s: float
    job_id: int


class PausableJobs:
    """Reviews the running preemptible jobs, and keeps the lengths of those that are pausable."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._limits = state.config.pause_limits
        self._earliest_s = self._limits.runs_per_restart * LEAST_RESTART_S  # In any attempt.
        self._lengths: dict[int, float] = {}  # By pausable job.
        self._sorted_lengths: list[float] = []
        self._review_at_s: dict[int, float] = {}  # By job.
        self._reviews: list[_Review] = []  # A heap, with some that `_review_at_s` has replaced.

    def length(self, job_id: int) -> float | None:
        """Return the length of what the job has left, or None if it is not pausable."""
        return self._lengths.get(job_id)

    def has_any_of(self, length: float) -> bool:
        """Whether any pausable job is that long, or longer."""
        return bool(self._sorted_lengths) and self._sorted_lengths[-1] >= length

    def restart_s(self, job: Job, now_s: float) -> float:
        """Return what a pause would cost the job, which may have to go on on another host."""
        restarts = self._state.restarts
        return max(restarts.cost_s(job, now_s) + restarts.copy_s(job), LEAST_RESTART_S)

    def pause_s(self, job: Job, now_s: float) -> float:
        """Return the longest that the job may be paused from now. It is negative if it may not."""
        limits = self._limits
        run_s = job.earlier_s + job.attempt_s(now_s)
        waited_s = now_s - job.submitted_at - run_s
        return min(
            limits.longest_pause_s, limits.pause_per_run * run_s, limits.most_waited_s - waited_s
        )

    def on_changed(self, job_id: int) -> None:
        """Forget a job's last review, since it has started, stopped or reported its start-up."""
        self._set_length(job_id, None)
        self._review_at_s.pop(job_id, None)
        job = self._state.jobs.get(job_id)
        if job and job.state == "running" and job.spec.gpus:
            self._plan_review(job_id, (job.granted_at or 0) + self._earliest_s)

    def next_review_s(self) -> float:
        reviews = self._reviews
        while reviews and self._review_at_s.get(reviews[0].job_id) != reviews[0].at_s:
            heapq.heappop(reviews)
        return reviews[0].at_s if reviews else inf

    def review_a_slice(self, now_s: float) -> None:
        for _ in range(REVIEWS_IN_A_STEP):
            if self.next_review_s() > now_s:
                return
            self.review(self._state.jobs[heapq.heappop(self._reviews).job_id], now_s)

    def review(self, job: Job, now_s: float) -> None:
        """Work out whether a running job is pausable and how long it is, and when to look again."""
        state = self._state
        restart_s = self.restart_s(job, now_s)
        least_s = self._limits.runs_per_restart * restart_s
        attempt_s = job.attempt_s(now_s)
        length = None
        if attempt_s < least_s:
            wait_s = least_s - attempt_s
        else:
            wait_s = REVIEW_PER_AGE * (job.earlier_s + attempt_s)
            left_s = state.predictor.work_left_s(job, now_s)
            if left_s >= least_s and self.pause_s(job, now_s) >= least_s and self._may_stop(job):
                length = length_of(job, left_s)
            elif left_s < least_s:  # It may outlast the prediction.
                wait_s = min(wait_s, max(least_s, REVIEW_PER_AGE * attempt_s))
        self._plan_review(job.id, now_s + max(wait_s, LEAST_RESTART_S))
        if length != self._lengths.get(job.id):
            self._set_length(job.id, length)
            for lease in job.open_leases():
                state.pool.on_leases_changed(state.hosts[lease.host])

    def _may_stop(self, job: Job) -> bool:
        state = self._state
        hosts = [state.hosts[lease.host] for lease in job.open_leases()]
        return (
            job.pauses < self._limits.most_pauses
            and can_come_back(state, job)
            and not (job.must_stop() or job.move or job.starts_over() or job.is_gathering())
            and not (job.elastic and job.elastic.is_finishing())
            and len(job.staying()) == len(job.members())  # No rank has finished.
            and not any(h.is_silent() or is_on_its_owners_vlan(state, job, h) for h in hosts)
        )

    def _plan_review(self, job_id: int, at_s: float) -> None:
        self._review_at_s[job_id] = at_s
        heapq.heappush(self._reviews, _Review(at_s, job_id))

    def _set_length(self, job_id: int, length: float | None) -> None:
        if (before := self._lengths.pop(job_id, None)) is not None:
            del self._sorted_lengths[bisect_left(self._sorted_lengths, before)]
        if length is not None:
            self._lengths[job_id] = length
            insort(self._sorted_lengths, length)
