"""What is known of one kind of job: where it runs well, and where it fails at once.

Jobs are of one **kind** if they are of one sweep, or else if they have one owner, size and
snapshot, and one name but for its digits. A job **runs well** if it succeeds, or if it lasts well
past the time at which others of its kind have died. A job that fails at once is a **strike**
against its host and against its GPUs. The strikes against one such **spot** since the kind last
ran well there are a **case**.

A case's strikes may be the fault of the jobs, as when some of a sweep's parameters crash. Such
strikes are **excused** when the spot goes on to run a like job well. The share of excused strikes
says how often the kind fails by itself, and so how long a case must be before chance is ruled out.

This file only keeps the evidence and weighs it. monitor.py gathers it, and
verdicts.py acts on it.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from math import ceil, inf, log, sqrt
from typing import Literal, NamedTuple

from gpubus.messages.jobs import Job, Lease
from gpubus.model.units import counted
from gpubus.services.scheduler.capacity.shape import Shape, Spot
from gpubus.services.scheduler.health.trials import WITHOUT_EVIDENCE, Trials
from gpubus.services.scheduler.queue.orders.prediction import kinds_of

AT_ONCE_S = 60.0  # Importing torch and finding no driver can take this long on a cold disk.
LEAST_WELL_S = 5.0
WELL_PAST = 3  # A job runs well once it is this many times as old as its kind's slowest failure.
CHANCE_TO_SUSPECT = 1e-2
CHANCE_TO_CONVICT = 1e-5
FEWEST_TO_CONVICT = 5
FEWEST_TRIALS = 2
IMAGINED_GOOD_RUNS = 4  # So that a kind's first failures do not make it seem to fail always.
DEVIATIONS = 4
MOST_STRIKES = 100  # Kept in one case.
GOOD_RUNS_KEPT = 16
# A job that is submitted this long after a failure may be its owner's answer to that failure.
REACTION_S = 3.0


def likeness_of(job: Job) -> Hashable:
    """Return the key under which the run time predictor counts the job's like."""
    of_sweep, of_name, _ = kinds_of(job)
    return of_sweep if job.sweep else of_name


def kind_key(job: Job) -> Hashable:
    return likeness_of(job), job.spec.snapshot


def spots_of(lease: Lease) -> list[Spot]:
    """Return the lease's host, and then each of its GPUs."""
    return [Spot(lease.host), *(Spot(lease.host, gpu) for gpu in lease.gpus)]


def is_on(lease: Lease, spot: Spot) -> bool:
    return lease.host == spot.host and (spot.gpu is None or spot.gpu in lease.gpus)


class GoodRun(NamedTuple):
    job_id: int
    lease: Lease
    granted_at: float
    submitted_at: float


class Strike(NamedTuple):
    job_id: int
    gpus: tuple[int, ...]
    granted_at: float
    submitted_at: float
    at_s: float
    why: str
    counts_at: Spot  # A strike is in several cases, and only this one's counts it as excused.


Standing = Literal[
    "open",  # The kind merely prefers other spots.
    "suspect",  # The spot gets the kind's jobs one at a time, and then none while evidence comes.
    "convicted",  # The kind is kept from the spot, except for trials.
    "returned",  # The same, because the host said that it could not start such a job.
]


class Case:
    """One kind's strikes against one spot, oldest first."""

    def __init__(self, spot: Spot, *, is_proven: bool) -> None:
        self.spot = spot
        self.is_proven = is_proven  # The kind had run well there before.
        self.standing: Standing = "open"
        self.strikes: list[Strike] = []
        self.suspected_s = inf
        self.trials = Trials(WITHOUT_EVIDENCE)
        self.failed_trials = 0
        self.has_set_aside = False  # For "returned": it has closed the host to other kinds too.

    def is_settled(self) -> bool:
        return self.standing in ("convicted", "returned")

    def gpus(self) -> set[int]:
        return {gpu for strike in self.strikes for gpu in strike.gpus}

    def has_a_common_gpu(self) -> bool:
        """Whether one bad GPU would explain every strike."""
        return any(all(gpu in each.gpus for each in self.strikes) for gpu in self.strikes[0].gpus)


class Kind:
    """The evidence about one kind of job."""

    def __init__(self, key: Hashable, job: Job) -> None:
        self.key = key
        self.user = job.user
        self.sweep = job.sweep
        self.name = job.spec.name
        self.shape: Shape | None = None  # Of its last job to fail.
        self.cases: dict[Spot, Case] = {}
        self.suspects: dict[Spot, Case] = {}  # The cases that are more than open.
        self.good_runs: deque[GoodRun] = deque(maxlen=GOOD_RUNS_KEPT)
        self.last_failure_s = -inf
        self.well_after_s = LEAST_WELL_S
        self.hopeless_at_s = -inf  # When it was found that no host can start its jobs.
        self._last_good: dict[Spot, float] = {}  # When the latest good run there was granted.
        self._good_count = 0
        self._excused_count = 0

    def on_good_run(self, run: GoodRun) -> list[Case]:
        """Record a good run, and return the cases that it answers."""
        self.good_runs.append(run)
        self._good_count += 1
        spots = spots_of(run.lease)
        for spot in spots:
            self._last_good[spot] = max(run.granted_at, self._last_good.get(spot, -inf))
        self.hopeless_at_s = -inf
        if not self.cases:
            return []
        cases = (self.cases.get(spot) for spot in spots)
        return [case for case in cases if case and run.granted_at >= case.strikes[0].granted_at]

    def on_failure(self, job_id: int, run_s: float, at_s: float) -> bool:
        """Record that a job failed at once. Return whether it had been taken to run well."""
        self.last_failure_s = at_s
        self.well_after_s = max(self.well_after_s, WELL_PAST * run_s)
        mistaken = [run for run in self.good_runs if run.job_id == job_id]
        for run in mistaken:
            self.good_runs.remove(run)
        return bool(mistaken)

    def add_strike(self, spot: Spot, strike: Strike) -> Case:
        if (case := self.cases.get(spot)) is None:
            case = self.cases[spot] = Case(spot, is_proven=self.has_run_well(Spot(spot.host)))
        case.strikes.append(strike)
        if len(case.strikes) > MOST_STRIKES:
            del case.strikes[1]  # The first says when the case began.
        return case

    def drop(self, case: Case, *, is_excused: bool) -> None:
        del self.cases[case.spot]
        self.suspects.pop(case.spot, None)
        if is_excused:
            self._excused_count += sum(each.counts_at == case.spot for each in case.strikes)

    def excuse_one(self) -> None:
        """Count a job that has failed at once twice, the second time where its like run well."""
        self._excused_count += 1

    def has_run_well(self, spot: Spot, since_s: float = -inf) -> bool:
        return spot in self._last_good and self._last_good[spot] >= since_s

    def may_be_mended(self, job: Job) -> bool:
        """Whether the job came so long after the last failure that its code may have changed."""
        return job.sweep is None and job.submitted_at > self.last_failure_s + REACTION_S

    def is_suspicious(self, case: Case) -> bool:
        fewest = 3 if case.is_proven else 2
        return len(case.strikes) >= max(fewest, self._strikes_beyond(CHANCE_TO_SUSPECT))

    def has_enough_strikes(self, case: Case) -> bool:
        """Whether more failures at the spot would show nothing more."""
        enough = max(FEWEST_TO_CONVICT, self._strikes_beyond(CHANCE_TO_CONVICT))
        return len(case.strikes) >= enough and case.failed_trials >= FEWEST_TRIALS

    def awaits_a_witness(self) -> bool:
        cases = self.suspects.values()
        return any(case.standing != "convicted" and not case.has_set_aside for case in cases)

    def has_a_witness(self, case: Case) -> bool:
        """Whether a job that can fairly be compared with the case's has run well elsewhere."""
        runs: Iterable[GoodRun] = (run for run in self.good_runs if not is_on(run.lease, case.spot))
        if case.is_proven:  # The code or its data may have broken since the earlier runs.
            runs = (run for run in runs if run.granted_at >= case.suspected_s)
        if self.sweep is None:  # Jobs that were submitted at other times may have had other code.
            submitted = [strike.submitted_at for strike in case.strikes]
            first_at, last_at = min(submitted) - REACTION_S, max(submitted) + REACTION_S
            runs = (run for run in runs if first_at <= run.submitted_at <= last_at)
        return any(True for _ in runs)

    def describe(self) -> str:
        return f"{self.user}'s sweep {self.sweep}" if self.sweep else f"{self.user}'s {self.name}"

    def reason_for(self, case: Case) -> str:
        """Return the case in words that follow the spot's name."""
        last = case.strikes[-1]
        if case.standing == "returned":
            return f"it could not start job {last.job_id}: {last.why}"
        jobs = counted(len(case.strikes), "job")
        failed = f"{jobs} of {self.describe()} failed there at once (job {last.job_id}: {last.why})"
        if case.standing == "convicted":
            return f"{failed}, while their like ran well elsewhere"
        return f"{failed}, and it is not yet known whose fault that is"

    def _strikes_beyond(self, chance: float) -> int:
        """Return how many failures in a row the kind would have by itself only with that chance."""
        if not self._excused_count:
            return 0
        # The count is raised by a few standard deviations, since a few failures show little.
        failures = self._excused_count + DEVIATIONS * sqrt(self._excused_count)
        runs = failures + self._good_count + IMAGINED_GOOD_RUNS
        return ceil(log(chance) / log(failures / runs))
