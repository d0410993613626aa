"""All that the scheduler knows of how fast its GPUs are.

A job's speed on a model of GPU is built up in four steps. Each corrects the one before it, by as
much as its evidence deserves:

1. The model's **starting speed** comes from the admin, a measurement, NVML or the model's name
   (`starting.py`).
2. The model's **general speed** takes in the runs of every command (`general.py`).
3. The job's family of commands corrects that by its own runs (`comparison.py`).
4. The job's very command does the same.

A run counts by its steps a second, which are known while it still runs, or else by its run time. A
gang on unequal models shows nothing of either, and is left out.

Only the models that some host has get a speed, so a command's fastest model is always one that it
could get. The runs on a model that has left are kept, and count again if the model returns.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import exp, log, sqrt
from typing import NamedTuple

from gpubus.messages.hosts import Gpu
from gpubus.messages.jobs import Job
from gpubus.messages.speeds import Basis, ModelsMeasured
from gpubus.model.choices import SchedulerConfig
from gpubus.model.command_keys import CommandKeys, command_keys
from gpubus.services.scheduler.journal.changes import Change, Recovered
from gpubus.services.scheduler.journal.speed_records import Run, RunsForgotten
from gpubus.services.scheduler.speeds.comparison import COMMAND_VARIANCE, Belief, revised
from gpubus.services.scheduler.speeds.general import GeneralSpeeds
from gpubus.services.scheduler.speeds.run_log import Entry, RunLog
from gpubus.services.scheduler.speeds.starting import StartingSpeeds

SHORTEST_RUN_S = 0.1  # A shorter run is all start-up, and says nothing of its GPU.
SMALLEST_CHANGE = 0.02  # In a logarithm. A smaller change is not worth working anything out anew.
LARGEST_RATIO = 1000.0  # No model is taken to be slower than another by more than this.
REFIT_AFTER = 0.1  # So many runs, as a part of the commands that the last fit rested on.
HOPE = 2  # By so many standard deviations, an untried model may beat its estimate.
MOST_ESTIMATES = 5000  # That are cached.


class Estimate(NamedTuple):
    """How fast a command is on each model. Its speed on its fastest model is 1."""

    speeds: Mapping[str, float]  # The fastest first.
    # Each speed is likely to be right to within this factor, which is at least 1.
    uncertainties: Mapping[str, float]
    bases: Mapping[str, Basis]

    def speed_on(self, models: Iterable[str]) -> float:
        """Return the speed of a job on GPUs of these models, which the slowest of them sets."""
        return min((self.speeds.get(model, 1.0) for model in models), default=1.0)

    def hoped_speed_on(self, model: str) -> float:
        """Return the speed, or the best that it could be if no run there was compared."""
        if self.bases.get(model) != "general":
            return self.speed_on([model])
        return min(self.speeds[model] * self.uncertainties[model] ** HOPE, 1.0)


ALL_EQUAL = Estimate(speeds={}, uncertainties={}, bases={})


class _Cached(NamedTuple):
    """An estimate, with the entries that it was made from."""

    family: Entry | None
    command: Entry | None
    estimate: Estimate


class SpeedKnowledge:
    """Learns from the jobs that run, and estimates any job's speeds."""

    def __init__(self, config: SchedulerConfig, recovered: Recovered) -> None:
        self.is_mixed = False  # The cluster has more than one model.
        self.starting = StartingSpeeds(config.gpu_speeds, recovered.measured)
        self.general = GeneralSpeeds()
        self.runs = RunLog(self.general)
        for record in recovered.command_runs:
            self.runs.put(record)
        self._models_of_host: dict[str, set[str]] = {}
        self._hosts_with_model: Counter[str] = Counter()
        self._general_beliefs: Mapping[str, Belief] = {}
        self._runs_until_a_fit = 0  # At 0, the general speeds must be fitted again.
        self._estimates: dict[CommandKeys, _Cached] = {}
        # By running job: the steps a second that were last learnt from.
        self._paces: dict[int, float] = {}

    # Learning.

    def on_gpus(self, host_name: str, gpus: Sequence[Gpu]) -> None:
        """Take note of the GPUs that a host has now. A host that has left has none."""
        before = self._models_of_host.pop(host_name, set())
        if models := {gpu.model_name() for gpu in gpus}:
            self._models_of_host[host_name] = models
        self._hosts_with_model += Counter(models)
        self._hosts_with_model -= Counter(before)
        if gone := before.difference(self._hosts_with_model):
            self.starting.on_models_gone(gone)
        if self.starting.on_gpus(gpus) or gone:
            self.is_mixed = len(self.starting.by_model) > 1
            self._start_afresh()

    def on_measured(self, measured: ModelsMeasured) -> list[Change]:
        """Take in what `doctor --deep` has measured, and return what to journal."""
        if not self.starting.on_measured(measured):
            return []
        self._start_afresh()
        return [self.starting.measured]

    def on_pace(self, job: Job, steps_per_s: float) -> bool:
        """Learn from a running job's steps a second. Return whether they are news.

        They are not journalled yet, since the job's host goes on reporting them.
        """
        if steps_per_s <= 0 or not _shows_a_speed(job):
            return False
        before = self._paces.get(job.id)
        if before and abs(log(steps_per_s) - log(before)) < SMALLEST_CHANGE:
            return False
        self._paces[job.id] = steps_per_s
        self._learn(job, steps_per_s, run_s=None)
        return True

    def on_attempt_over(self, job: Job) -> list[Change]:
        """Learn from an attempt that has ended in any way, and return what to journal."""
        steps_per_s = self._paces.pop(job.id, None)
        if not _shows_a_speed(job):
            return []
        if job.metrics and job.metrics_rank is not None and (job.metrics.steps_per_s or 0) > 0:
            steps_per_s = job.metrics.steps_per_s
        run_s = _whole_run_s(job)
        if steps_per_s is None and run_s is None:
            return []
        entries = map(self.runs.get, self._learn(job, steps_per_s, run_s))
        changes: list[Change] = [entry.record for entry in entries if entry]
        changes += map(RunsForgotten, self.runs.take_forgotten())
        return changes

    def _learn(self, job: Job, steps_per_s: float | None, run_s: float | None) -> CommandKeys:
        (model,) = job.gpu_models
        run = Run(
            job_id=job.id, attempt=job.attempts, model=model, steps_per_s=steps_per_s, run_s=run_s
        )
        keys = command_keys(job.user, job.spec)
        self.runs.add_run(job, keys, run)
        self._runs_until_a_fit -= 1
        return keys

    def _start_afresh(self) -> None:
        self._general_beliefs = {}
        self._runs_until_a_fit = 0

    # Estimating.

    def of(self, job: Job) -> Estimate:
        """Return the job's speeds. With no choice of models, that costs next to nothing."""
        if not self.is_mixed or not job.spec.gpus:
            return ALL_EQUAL
        return self.of_command(command_keys(job.user, job.spec))

    def of_command(self, keys: CommandKeys) -> Estimate:
        if self._runs_until_a_fit <= 0:
            self._fit_again()
        family, command = self._similar_to(keys), self.runs.get(keys.command)
        cached = self._estimates.get(keys)
        if cached and cached.family is family and cached.command is command:
            return cached.estimate
        if len(self._estimates) >= MOST_ESTIMATES:
            self._estimates.clear()
        estimate = _estimate(self._general_beliefs, family, command)
        self._estimates[keys] = _Cached(family, command, estimate)
        return estimate

    def _similar_to(self, keys: CommandKeys) -> Entry | None:
        """Return the entry that best shows how the other commands of a command's family run.

        A family has no comparison until several of its commands have run. The first may have one.
        """
        family = self.runs.get(keys.family)
        if family is None or family.comparison:
            return family
        first_key = family.record.first_command
        return None if first_key == keys.command else self.runs.get(first_key)

    def _fit_again(self) -> None:
        """Renew the general speeds. The more commands they rest on, the less often that is due."""
        fitted = self.fit_general_speeds()
        fewest_commands = min((self.general.commands[model] for model in fitted), default=0)
        self._runs_until_a_fit = max(int(REFIT_AFTER * fewest_commands), 1)
        if _differ(fitted, self._general_beliefs):
            self._general_beliefs = fitted
            self._estimates.clear()

    def fit_general_speeds(self) -> dict[str, Belief]:
        """Return the logarithm of each model's general speed."""
        starting = self.starting.by_model
        return self.general.fit({model: each.as_belief() for model, each in starting.items()})


def _shows_a_speed(job: Job) -> bool:
    """Whether the attempt has a fixed number of GPUs, all of one model that has a name."""
    return len(job.gpu_models) == 1 and job.gpu_models[0] != "" and not job.spec.max_nodes


def _whole_run_s(job: Job) -> float | None:
    """Return the attempt's run time, if the attempt did all of the job's work."""
    outcome = job.outcome
    if not outcome or not outcome.is_success() or job.earlier or job.spec.resumes:
        return None
    return outcome.run_s if (outcome.run_s or 0) >= SHORTEST_RUN_S else None


def _differ(fitted: Mapping[str, Belief], before: Mapping[str, Belief]) -> bool:
    return fitted.keys() != before.keys() or any(
        abs(belief.mean - before[model].mean) >= SMALLEST_CHANGE
        or abs(belief.variance - before[model].variance) >= SMALLEST_CHANGE
        for model, belief in fitted.items()
    )


def _estimate(
    general: Mapping[str, Belief], family: Entry | None, command: Entry | None
) -> Estimate:
    beliefs = {
        m: Belief(each.mean, each.variance + COMMAND_VARIANCE) for m, each in general.items()
    }
    bases: dict[str, Basis] = dict.fromkeys(beliefs, "general")
    if family and family.comparison:
        beliefs = revised(beliefs, family.comparison)
        bases.update(dict.fromkeys(family.comparison.rates, "similar"))
    if command and command.comparison:
        beliefs = revised(beliefs, command.comparison)
        bases.update(dict.fromkeys(command.comparison.rates, command.comparison.signal))
    fastest_first = sorted(beliefs, key=lambda model: -beliefs[model].mean)
    best = max((belief.mean for belief in beliefs.values()), default=0.0)
    return Estimate(
        speeds={m: max(exp(beliefs[m].mean - best), 1 / LARGEST_RATIO) for m in fastest_first},
        uncertainties={model: uncertainty_of(beliefs[model]) for model in fastest_first},
        bases=bases,
    )


def uncertainty_of(belief: Belief) -> float:
    """Return the factor that one standard deviation of a belief stands for."""
    return exp(min(sqrt(belief.variance), log(LARGEST_RATIO)))
