"""The true speeds of a replay's jobs. Only its hosts know them, and its scheduler must learn them.

On a model of GPU, a job takes its duration divided by its speed there.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpubus.sim.traces.trace import TraceJob

ANY_NAME = "*"


class TrueSpeeds(NamedTuple):
    """Speeds by a job's name and then by model. Where none is given, a job's speed is 1."""

    by_name: Mapping[str, Mapping[str, float]] = {}

    def given(self, name: str, model: str) -> float | None:
        own = self.by_name.get(name, {}).get(model)
        return own or self.by_name.get(ANY_NAME, {}).get(model)

    def of(self, job: TraceJob, model: str) -> float:
        return self.given(job.name, model) or 1.0
