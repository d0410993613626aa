"""Predicts how long a job will run, from how long similar jobs have run.

Each job is of three **kinds**, from the closest likeness to the loosest. A prediction comes from
the closest kind of which any job has run. The predictor never sees a job's end before it comes,
not even in a replay.
"""

from collections import OrderedDict
from collections.abc import Hashable
from math import inf

from gpubus.messages.jobs import Job

WINDOW = 20  # Run times kept for each kind of job.
MAX_KINDS = 20_000
AGE_FACTOR = 2  # A running job is taken to be half done.
NOVELTY = 0.5  # A new kind is hoped to be shorter than similar jobs, or it would never be tried.
UNKNOWN_S = 60.0  # What a forecast assumes when there is nothing to go by.
FEWEST_MEASURED = 8  # How many runs make a mean that is good enough for granting ahead.
_NO_DIGITS = str.maketrans("", "", "0123456789")


def kinds_of(job: Job) -> tuple[Hashable, Hashable, Hashable]:
    """Return the job's three kinds, all among its user's jobs of its number of GPUs.

    They are those of its command or sweep, those of its name less any digits, and all of them.
    """
    spec = job.spec
    size = (job.user, spec.total_gpus())
    command = job.sweep or hash((spec.name, spec.argv))
    return (size, command), (size, spec.name.translate(_NO_DIGITS)), size


class RunTimePredictor:
    """Remembers each kind's last run times, and how many of the kind are running."""

    def __init__(self) -> None:
        self._runs_s: OrderedDict[Hashable, tuple[float, ...]] = OrderedDict()
        self._running: dict[Hashable, tuple[int, float]] = {}  # A count, and the sum of starts.

    def carry_on_from(self, other: "RunTimePredictor") -> None:
        """Copy another predictor's run times, for a forecast."""
        self._runs_s = other._runs_s.copy()

    def on_start(self, job: Job) -> None:
        for kind in kinds_of(job):
            count, starts_s = self._running.get(kind, (0, 0.0))
            self._running[kind] = (count + 1, starts_s + (job.granted_at or 0))

    def on_stop(self, job: Job) -> None:
        for kind in kinds_of(job):
            count, starts_s = self._running.pop(kind)
            if count > 1:
                self._running[kind] = (count - 1, starts_s - (job.granted_at or 0))

    def learn(self, job: Job) -> None:
        """Remember how long a job that has ended ran, over all its attempts."""
        if job.outcome is None or job.outcome.run_s is None:
            return
        runs_s = self._runs_s
        run_s = max(job.outcome.run_s, 0) + job.earlier_s
        for kind in kinds_of(job):
            runs_s[kind] = (*runs_s.pop(kind, ())[1 - WINDOW :], run_s)
        while len(runs_s) > MAX_KINDS:
            runs_s.popitem(last=False)

    def is_running(self, user: str, gpus: int) -> bool:
        return (user, gpus) in self._running

    def count_running(self, kind: Hashable) -> int:
        count, _ = self._running.get(kind, (0, 0.0))
        return count

    def knows(self, kind: Hashable) -> bool:
        return kind in self._runs_s or kind in self._running

    def measured_s(self, job: Job) -> float:
        """Return the mean run time of the job's command or name, or infinity if too few ran."""
        command, name, _ = kinds_of(job)
        for kind in (command, name):
            if runs_s := self._runs_s.get(kind):
                return sum(runs_s) / len(runs_s) if len(runs_s) >= FEWEST_MEASURED else inf
        return inf

    def predict_s(self, job: Job, now_s: float) -> float:
        """Return the run time by which the job is ordered.

        With nothing to go by that is 0, since trying the job is the way to find out.
        """
        if job.spec.estimate_s is not None:
            return job.spec.estimate_s
        hope = 1.0
        for kind in kinds_of(job):
            runs_s = self._runs_s.get(kind, ())
            running, starts_s = self._running.get(kind, (0, 0))
            if runs_s or running:
                total_s = sum(runs_s) + AGE_FACTOR * max(running * now_s - starts_s, 0)
                return min(hope * total_s / (len(runs_s) + running), job.spec.time_s or inf)
            hope *= NOVELTY
        return 0.0

    def expect_s(self, job: Job, age_s: float) -> float:
        """Return the run time that a forecast assumes, for a job that has run for `age_s`.

        This is the first guess that the job has not outlasted. Its time limit is a better guess
        than a loose likeness.
        """
        of_command_s, of_name_s, of_size_s = [
            sum(runs_s) / len(runs_s) if (runs_s := self._runs_s.get(kind)) else None
            for kind in kinds_of(job)
        ]
        guesses_s = (job.spec.estimate_s, of_command_s, job.spec.time_s, of_name_s, of_size_s)
        likely_s = next(
            (each_s for each_s in guesses_s if each_s is not None and each_s >= age_s),
            max(AGE_FACTOR * age_s, UNKNOWN_S),
        )
        return min(likely_s, job.spec.time_s or inf)
