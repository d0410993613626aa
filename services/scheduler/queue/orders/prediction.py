"""Predicts how long a job will run, from how long similar jobs have run.

Each job is of three **kinds**, from the closest likeness to the loosest. A prediction comes from
the closest kind of which any job has run. The predictor never sees a job's end before it comes,
not even in a replay.

If the job's command has never run, the looser kinds say little. The prediction then also goes by
how soon the user submitted their next job, as `submit_gaps.py` explains.

Runs on unequal GPUs are made comparable as **work**, which is the time that a run would have taken
on the job's fastest model. Past runs are kept as seconds on each model, and become work only when a
prediction is made, so that they gain from all that has been learnt of the speeds since.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from math import inf
from typing import NamedTuple

from gpubus.messages.jobs import Job, SecondsByModel
from gpubus.messages.limits import MAX_DURATION_S
from gpubus.services.scheduler.queue.orders.submit_gaps import FACTORS, SubmitGaps
from gpubus.services.scheduler.speeds.knowledge import Estimate, SpeedKnowledge

WINDOW = 20  # Run times kept for each kind of job.
MAX_KINDS = 20_000
AGE_FACTOR = 2  # A running job is taken to be half done, unless it has reported its total.
NOVELTY = 0.5  # A new kind is hoped to be shorter than similar jobs, or it would never be tried.
FIRST_GUESS_RUNS = 5  # The first guess at a band of gaps counts as so many of the band's runs.
UNKNOWN_S = 60.0  # What a forecast assumes when there is nothing to go by.
FEWEST_MEASURED = 8  # How many runs make a mean that is good enough for granting ahead.
SMALLEST_REVISION = 0.1  # A running job's work is revised once it is off by this part.
_NO_DIGITS = str.maketrans("", "", "0123456789")


def kinds_of(job: Job) -> tuple[Hashable, Hashable, Hashable]:
    """Return the job's three kinds, all among its user's jobs of its number of GPUs.

    They are those of its command or sweep, those of its name less any digits, and all of them.
    """
    command = command_of(job)
    size, _ = command
    return command, (size, job.spec.name.translate(_NO_DIGITS)), size


def command_of(job: Job) -> tuple[Hashable, int]:
    """Return the closest of the job's kinds, which is quicker to find than all three."""
    spec = job.spec
    return (job.user, spec.total_gpus()), job.sweep or hash((spec.name, spec.argv))


class _Past(NamedTuple):
    """The last runs of one kind."""

    runs: tuple[SecondsByModel, ...]
    seconds_on: Mapping[str, float]  # Their sum, by model.

    def with_run(self, run: SecondsByModel) -> "_Past":
        runs = (*self.runs[1 - WINDOW :], run)
        seconds_on: dict[str, float] = {}
        for each in runs:
            for model, seconds in each:
                seconds_on[model] = seconds_on.get(model, 0.0) + seconds
        return _Past(runs, seconds_on)

    def total_work_s(self, estimate: Estimate) -> float:
        work_s = 0.0
        for model, seconds in self.seconds_on.items():
            work_s += seconds * estimate.speeds.get(model, 1.0)
        return work_s


class _Running(NamedTuple):
    """Sums over some running jobs, from which their expected work follows at any moment."""

    jobs: int = 0
    # These two are over the jobs that have reported no total, each weighted by its speed.
    speeds: float = 0.0
    starts_s: float = 0.0
    reported_work_s: float = 0.0  # Of the others.
    paused: int = 0  # So many of the jobs are paused, and are not in fact running.

    def plus(self, other: "_Running", times: int) -> "_Running":
        return _Running(
            self.jobs + times * other.jobs,
            self.speeds + times * other.speeds,
            self.starts_s + times * other.starts_s,
            self.reported_work_s + times * other.reported_work_s,
            self.paused + times * other.paused,
        )

    def expected_work_s(self, now_s: float) -> float:
        return self.reported_work_s + AGE_FACTOR * max(self.speeds * now_s - self.starts_s, 0)


_NO_PAST = _Past(runs=(), seconds_on={})
_NONE_RUNNING = _Running()


class RunTimePredictor:
    """Remembers each kind's last run times, and the jobs of the kind that are running."""

    def __init__(self, speeds: SpeedKnowledge) -> None:
        self.gaps = SubmitGaps()
        self._speeds = speeds
        # For each job that was predicted by its gap when it started: its name's kind, and its band.
        self._gap_kinds: dict[int, Hashable] = {}
        self._past: OrderedDict[Hashable, _Past] = OrderedDict()
        self._running: dict[Hashable, _Running] = {}
        self._counted: dict[int, _Running] = {}  # What each running job adds to its kinds' sums.
        self._ends_at_s: dict[int, float] = {}  # When the jobs that report a total should end.

    def carry_on_from(self, other: "RunTimePredictor") -> None:
        """Copy what another predictor has learnt, for a forecast."""
        self._past = other._past.copy()
        self._ends_at_s = other._ends_at_s.copy()

    def on_start(self, job: Job) -> None:
        band = self.gaps.band(job, job.granted_at or 0)
        if band is not None and job.id not in self._counted:
            command, name, _ = kinds_of(job)
            if not self.knows(command):
                self._gap_kinds[job.id] = (name, band)
        speed = self.speed_of(job)
        done_s = _earlier_work_s(job, self._speeds.of(job)) if job.preemptions else 0.0
        starts_s = speed * (job.granted_at or 0) - done_s
        self._count(job, _Running(jobs=1, speeds=speed, starts_s=starts_s))

    def on_paused(self, job: Job, now_s: float) -> None:
        """Count a paused job until `on_stop`, since it shows that jobs like it are long."""
        work_s = _earlier_work_s(job, self._speeds.of(job)) + self.work_left_s(job, now_s)
        self._count(job, _Running(jobs=1, reported_work_s=work_s, paused=1))

    def on_stop(self, job: Job) -> None:
        self._count(job, None)

    def on_progress(self, job: Job, left_s: float | None, now_s: float) -> bool:
        """Take a running job's word on its time left. Return whether predictions have changed.

        None withdraws any earlier word, as when a bar turns out to be only one epoch's.
        """
        if left_s is None:
            if self._ends_at_s.pop(job.id, None) is None or job.id not in self._counted:
                return False
            self.on_start(job)
            return True
        end_s = self._ends_at_s[job.id] = now_s + min(max(left_s, 0), MAX_DURATION_S)
        if (counted := self._counted.get(job.id)) is None:  # The queue order does not predict.
            return False
        estimate = self._speeds.of(job)
        this_attempt_s = end_s - (job.started_at or job.granted_at or 0)
        work_s = _earlier_work_s(job, estimate) + this_attempt_s * self.speed_of(job)
        if abs(work_s - counted.reported_work_s) <= SMALLEST_REVISION * work_s:
            return False
        self._count(job, _Running(jobs=1, reported_work_s=work_s))
        return True

    def on_attempt_over(self, job: Job) -> None:
        self._ends_at_s.pop(job.id, None)

    def _count(self, job: Job, counted: _Running | None) -> None:
        """Replace what the job adds to its kinds' sums."""
        before = self._counted.pop(job.id, None)
        if counted:
            self._counted[job.id] = counted
        for kind in self._kinds_to_learn(job):
            running = self._running.pop(kind, _NONE_RUNNING)
            if before:
                running = running.plus(before, times=-1)
            if counted:
                running = running.plus(counted, times=1)
            if running.jobs:
                self._running[kind] = running

    def learn(self, job: Job) -> None:
        """Remember how long a job that has ended ran, over all its attempts."""
        kinds = self._kinds_to_learn(job)
        self._gap_kinds.pop(job.id, None)
        self.gaps.on_ended(job)
        if job.outcome is None or job.outcome.run_s is None:
            return
        past = self._past
        run = job.seconds_by_model(min(max(job.outcome.run_s, 0), MAX_DURATION_S))
        for kind in kinds:
            past[kind] = past.pop(kind, _NO_PAST).with_run(run)
        while len(past) > MAX_KINDS:
            past.popitem(last=False)

    def _kinds_to_learn(self, job: Job) -> tuple[Hashable, ...]:
        gap_kind = self._gap_kinds.get(job.id)
        return (*kinds_of(job), gap_kind) if gap_kind else kinds_of(job)

    def is_running(self, user: str, gpus: int) -> bool:
        return (user, gpus) in self._running

    def count_running(self, kind: Hashable) -> int:
        running = self._running.get(kind, _NONE_RUNNING)
        return running.jobs - running.paused

    def knows(self, kind: Hashable) -> bool:
        return kind in self._past or kind in self._running

    def speed_of(self, job: Job) -> float:
        """Return a running job's speed on the GPUs that it has. On its fastest model that is 1."""
        return self._speeds.of(job).speed_on(job.gpu_models) if self._speeds.is_mixed else 1.0

    def reported_end_s(self, job: Job) -> float | None:
        """Return when a running job will end by its own progress, if it has reported a total."""
        return self._ends_at_s.get(job.id)

    def measured_s(self, job: Job) -> float:
        """Return the mean run time of the job's command or name, or infinity if too few ran."""
        command, name, _ = kinds_of(job)
        for kind in (command, name):
            if past := self._past.get(kind):
                runs = len(past.runs)
                return sum(past.seconds_on.values()) / runs if runs >= FEWEST_MEASURED else inf
        return inf

    def predict_s(self, job: Job, now_s: float) -> float:
        """Return the work by which the job is ordered.

        With nothing to go by that is 0, since trying the job is the way to find out.
        """
        if job.preemptions and job.earlier_s:
            return self.work_left_s(job, now_s)
        if job.spec.estimate_s is not None:
            return job.spec.estimate_s
        estimate = self._speeds.of(job)
        jobs, total_s = self._jobs_and_work_s(command_of(job), estimate, now_s)
        work_s = total_s / jobs if jobs else self._predict_new_command_s(job, estimate, now_s)
        return min(work_s, job.spec.time_s or inf)

    def _predict_new_command_s(self, job: Job, estimate: Estimate, now_s: float) -> float:
        _, name, size = kinds_of(job)
        hope = NOVELTY
        jobs, total_s = self._jobs_and_work_s(name, estimate, now_s)
        if not jobs:
            hope *= NOVELTY
            jobs, total_s = self._jobs_and_work_s(size, estimate, now_s)
        if not jobs:
            return 0.0
        mean_s = total_s / jobs
        if (band := self.gaps.band(job, now_s)) is not None:
            guess_s = mean_s * FACTORS[band]
            jobs, total_s = self._jobs_and_work_s((name, band), estimate, now_s)
            mean_s = (total_s + FIRST_GUESS_RUNS * guess_s) / (jobs + FIRST_GUESS_RUNS)
        return hope * mean_s

    def _jobs_and_work_s(
        self, kind: Hashable, estimate: Estimate, now_s: float
    ) -> tuple[int, float]:
        """Return the number of the kind's past and running jobs, and their work in all."""
        past = self._past.get(kind, _NO_PAST)
        running = self._running.get(kind, _NONE_RUNNING)
        work_s = past.total_work_s(estimate) + running.expected_work_s(now_s)
        return len(past.runs) + running.jobs, work_s

    def work_left_s(self, job: Job, now_s: float) -> float:
        """Return the work that is left of a job which is running, or has been preempted.

        Unless it says otherwise, a job is taken to be half done. It has less left if the
        similar jobs that ran for longer did not run for much longer.
        """
        estimate = self._speeds.of(job)
        done_s = _earlier_work_s(job, estimate) if job.preemptions else 0.0
        left_s = None
        limit_s = job.spec.time_s or inf
        if job.state == "running":
            speed = estimate.speed_on(job.gpu_models)
            attempt_s = max(now_s - (job.granted_at or 0), 0)
            done_s += attempt_s * speed
            limit_s = max(limit_s - attempt_s, 0) * speed
            if (end_s := self._ends_at_s.get(job.id)) is not None:
                left_s = max(end_s - now_s, 0) * speed
        else:
            left_s = _reported_work_left_s(job, estimate)
        if left_s is None and (job.spec.estimate_s or 0) > done_s:
            left_s = (job.spec.estimate_s or 0) - done_s
        if left_s is None:
            closest = next(filter(None, map(self._past.get, kinds_of(job))), _NO_PAST)
            runs_s = (_work_s(run, estimate) for run in closest.runs)
            lefts_s = [done_s, *(run_s - done_s for run_s in runs_s if run_s > done_s)]
            left_s = min(done_s, sum(lefts_s) / len(lefts_s))
        return min(left_s, limit_s)

    def expect_s(self, job: Job, age_s: float, now_s: float) -> float:
        """Return how long a running job's attempt will take in all, when it has run for `age_s`.

        This is the first guess that the job has not outlasted. Its time limit is a better guess
        than a loose likeness.
        """
        estimate = self._speeds.of(job)
        speed = estimate.speed_on(job.gpu_models)
        end_s = self._ends_at_s.get(job.id)
        by_progress_s = None if end_s is None else age_s + end_s - now_s
        done_s = 0.0
        if job.preemptions:  # The job goes on from where it stopped.
            done_s = _earlier_work_s(job, estimate)
            if by_progress_s is None and (left_s := _reported_work_left_s(job, estimate)):
                by_progress_s = left_s / speed
        of_command_s, of_name_s, of_size_s = [
            (past.total_work_s(estimate) / len(past.runs) - done_s) / speed if past else None
            for past in map(self._past.get, kinds_of(job))
        ]
        stated_s, limit_s = job.spec.estimate_s, job.spec.time_s
        guesses_s = (by_progress_s, stated_s, of_command_s, limit_s, of_name_s, of_size_s)
        likely_s = next(
            (each_s for each_s in guesses_s if each_s is not None and each_s >= age_s),
            max(AGE_FACTOR * age_s, UNKNOWN_S),
        )
        return min(likely_s, limit_s or inf)


def _earlier_work_s(job: Job, estimate: Estimate) -> float:
    """Return the work of the attempts before this one."""
    return _work_s(job.seconds_by_model(0.0), estimate)


def _work_s(run: SecondsByModel, estimate: Estimate) -> float:
    return sum(seconds * estimate.speeds.get(model, 1.0) for model, seconds in run)


def _reported_work_left_s(job: Job, estimate: Estimate) -> float | None:
    """Return the work that the job had left when it last stopped, by its own steps and total."""
    metrics = job.metrics
    if not metrics or metrics.step is None or metrics.total is None or not job.earlier_s_on:
        return None
    if not metrics.steps_per_s or metrics.steps_per_s < 0:
        return None
    last_model, _ = job.earlier_s_on[-1]
    left_s = max(metrics.total - metrics.step, 0) / metrics.steps_per_s
    return min(left_s * estimate.speed_on([last_model]), MAX_DURATION_S)
