"""The true speeds of a replay's jobs. Only its hosts know them, and its scheduler must learn them.

On a model of GPU, a job takes its duration divided by its speed there. So its speed is 1 on the
model on which its duration was measured. `speed_sources.py` works out the tables.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpubus.model.command_keys import command_keys
from gpubus.sim.traces.trace import TraceJob

ANY_NAME = "*"
SpeedByModel = Mapping[str, float]


class TrueSpeeds(NamedTuple):
    """Three sources of speeds, the most trusted first. If none has an answer, the speed is 1."""

    by_name: Mapping[str, SpeedByModel] = {}  # From a speeds file, by a job's name.
    # Only the ratios within each of these next tables mean anything.
    learnt: Mapping[bytes, SpeedByModel] = {}  # By the key of a live command or family.
    general: Mapping[str, float] = {}
    # With `general`: the model on which durations were measured, unless a job says otherwise.
    usual_model: str = ""
    # In a trace file, a model that `general` lacks is taken to be as fast as this one.
    stand_in: str = ""

    def given(self, name: str, model: str) -> float | None:
        """Return what the speeds file says of a job's name on a model."""
        own = self.by_name.get(name, {}).get(model)
        return own or self.by_name.get(ANY_NAME, {}).get(model)

    def of(self, job: TraceJob, model: str) -> float:
        if job.live and len(job.live.parts) > 1:  # Its duration is a sum over several models.
            return 1 / sum(part / self._gain(job, old, model) for old, part in job.live.parts)
        return self._gain(job, job.ran_on, model)

    def _gain(self, job: TraceJob, ran_on: str, model: str) -> float:
        """Return how many times as fast the job is on `model` as on the one that it ran on."""
        if given := self.given(job.name, model):
            return given / (self.given(job.name, ran_on) or 1.0)
        speeds = self._table_of(job)
        measured_on = ran_on
        if not job.live:
            measured_on = self._known(job.own_model() or self.usual_model)
            model = self._known(model)
        if model in speeds and measured_on in speeds:
            return speeds[model] / speeds[measured_on]
        return 1.0

    def _known(self, model: str) -> str:
        return model if model in self.general else self.stand_in

    def _table_of(self, job: TraceJob) -> SpeedByModel:
        if not job.live:
            return self.general
        keys = command_keys(job.user, job.live.spec)
        return self.learnt.get(keys.command) or self.learnt.get(keys.family) or self.general


class FoundSpeeds(NamedTuple):
    speeds: TrueSpeeds
    notices: list[str]  # Where they come from and what was assumed, for the user to be told.
