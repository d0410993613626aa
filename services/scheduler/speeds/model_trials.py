"""Decides when a job is sent to a model that seems slower, to find out whether it really is.

In a busy cluster every command soon runs on every model. In a quiet one a command would always get
the model that seems best, and a wrong starting speed would never be found out. A **model trial**
puts that right, at the price of one job that may be slow. There are two kinds:

- **For the model**, if no command has yet been compared on it, and it could be the best. All later
  jobs gain from the answer. The job must be of a command whose steps a second are known on another
  model, so that the answer comes within moments.
- **For a family of commands** that is run again and again, if its past run times show that the
  price is small.
"""

from collections import OrderedDict
from collections.abc import Container
from math import inf
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.model.command_keys import command_keys
from gpubus.services.scheduler.speeds.knowledge import SpeedKnowledge

RUNS_BEFORE_A_TRIAL = 2
TRIALS_OF_A_MODEL = 2
# A first trial that should lose no more time than this is made even of an unlikely model.
NEGLIGIBLE_LOSS_S = 60.0
# A trial of a model that may well be the best can lose this part of the family's recent run time.
AFFORDABLE_LOSS = 0.25
MOST_REMEMBERED = 5000
_EVERY_FAMILY = b""


class _Made(NamedTuple):
    """The trials of one family on one model."""

    trials: int
    last_job_id: int


class ModelTrials:
    """Remembers the trials since the scheduler started, since one that fails leaves no run."""

    def __init__(self, speeds: SpeedKnowledge, unfinished_ids: Container[int]) -> None:
        self._speeds = speeds
        self._unfinished_ids = unfinished_ids
        self._made: OrderedDict[tuple[bytes, str], _Made] = OrderedDict()  # By family and model.

    def is_due(self, job: Job, model: str, *, instead_of: str) -> bool:
        """Whether the job should go to `model`, though `instead_of` seems to be the better one."""
        if job.attempts or job.spec.max_nodes:
            return False
        is_due_for_the_model = self._is_due_for_the_model(job, model)
        return is_due_for_the_model or self._is_due_for_the_family(job, model, instead_of)

    def _is_due_for_the_model(self, job: Job, model: str) -> bool:
        made = self._made.get((_EVERY_FAMILY, model))
        if self._speeds.general.commands[model] or (made and made.trials >= TRIALS_OF_A_MODEL):
            return False
        if job.spec.time_s:  # Nothing shows that the job would end in time there.
            return False
        command = self._speeds.runs.get(command_keys(job.user, job.spec).command)
        runs = command.record.runs if command else ()
        if not any(run.steps_per_s and run.model != model for run in runs):
            return False
        return self._speeds.of(job).hoped_speed_on(model) >= 1  # It could be the fastest.

    def _is_due_for_the_family(self, job: Job, model: str, instead_of: str) -> bool:
        family_key = command_keys(job.user, job.spec).family
        family = self._speeds.runs.get(family_key)
        runs = family.record.runs if family else ()
        runs_there = sum(run.model == model for run in runs)
        made = self._made.get((family_key, model))
        if runs_there >= TRIALS_OF_A_MODEL or (made and not self._allows_another(made)):
            return False

        estimate = self._speeds.of(job)
        works_s = [run.run_s * estimate.speed_on([run.model]) for run in runs if run.run_s]
        if len(works_s) < RUNS_BEFORE_A_TRIAL:
            return False
        speed, best_speed = estimate.speeds[model], estimate.speeds[instead_of]
        uncertainty = estimate.uncertainties[model]
        longest_work_s = max(*works_s, job.spec.estimate_s or 0)
        if longest_work_s / speed * uncertainty > (job.spec.time_s or inf):
            return False  # The trial might take the job past its time limit.
        loss_s = longest_work_s / speed - longest_work_s / best_speed
        if speed * uncertainty < best_speed:
            return not runs_there and loss_s <= NEGLIGIBLE_LOSS_S
        return loss_s <= max(NEGLIGIBLE_LOSS_S, AFFORDABLE_LOSS * sum(works_s))

    def on_begun(self, job: Job, model: str) -> None:
        for family_key in (_EVERY_FAMILY, command_keys(job.user, job.spec).family):
            before = self._made.pop((family_key, model), None)
            trials = before.trials + 1 if before else 1
            self._made[family_key, model] = _Made(trials, last_job_id=job.id)
        while len(self._made) > MOST_REMEMBERED:
            self._made.popitem(last=False)

    def _allows_another(self, made: _Made) -> bool:
        return made.trials < TRIALS_OF_A_MODEL and made.last_job_id not in self._unfinished_ids
