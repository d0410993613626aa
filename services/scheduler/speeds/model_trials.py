"""Decides when a job is sent to a model that seems slower, to find out whether it really is.

In a busy cluster every command soon runs on every model. In a quiet one a command would always get
the model that seems best, and a wrong starting speed would never be found out. A **model trial**
puts that right, at the price of one job that may be slow. So a trial is made only for a family of
commands that is run again and again, and only if its past run times show that the price is small.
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
        family_key = command_keys(job.user, job.spec).family
        family = self._speeds.runs.get(family_key)
        if family is None or job.attempts or job.spec.max_nodes:
            return False
        runs = family.record.runs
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
        key = (command_keys(job.user, job.spec).family, model)
        before = self._made.get(key)
        self._made[key] = _Made(trials=before.trials + 1 if before else 1, last_job_id=job.id)
        if len(self._made) > MOST_REMEMBERED:
            self._made.popitem(last=False)

    def _allows_another(self, made: _Made) -> bool:
        return made.trials < TRIALS_OF_A_MODEL and made.last_job_id not in self._unfinished_ids
