"""The speeds that a replay assumes with no speeds file: those learnt, or those of models' names.

A lab that asks whether to buy an H100 expects it to be faster, so a guess from its name is better
than taking all models for equal. Speeds are only ratios, so the durations must have been measured
on some model. Where the trace does not say which, it is the first model of the first cluster.
"""

from collections.abc import Collection, Sequence
from math import log

from gpubus.messages.hosts import Gpu
from gpubus.messages.speeds import ModelsMeasured, SpeedPage
from gpubus.model.text import printable, some_of
from gpubus.services.scheduler.speeds.starting import StartingSpeeds
from gpubus.sim.replay.cluster import Cluster, models_of
from gpubus.sim.replay.model_names import closest, named
from gpubus.sim.replay.speeds import SpeedByModel, TrueSpeeds
from gpubus.sim.traces.trace import Trace

ADVICE = "Give --speeds FILE for your own jobs' speeds."
MOST_MODELS_NAMED = 10


class AssumedSpeeds:
    """Has the speeds, and words them. `learnt` has no models if no live cluster takes part."""

    def __init__(self, trace: Trace, clusters: Sequence[Cluster], learnt: SpeedPage) -> None:
        self._is_history = trace.is_live
        self._models = named(models_of(clusters))
        self._traces_models = named(dict.fromkeys(job.own_model() for job in trace.jobs))
        self._names = list(dict.fromkeys([*self._models, *self._traces_models]))
        self._live_speeds = {each.model: each.speed for each in learnt.models}
        self._live_twins = _twins(self._names, list(self._live_speeds))
        self._cluster_twins = _twins(self._traces_models, self._models)
        # Only these live models can be compared with one that is known just by its name.
        rated = (each for each in learnt.models if each.source != "unknown")
        self._live_starting_speeds = {each.model: each.starting_speed for each in rated}
        can_compare = bool(self._live_starting_speeds) or not trace.is_live
        self._by_name = _starting_speeds(self._names, clusters) if can_compare else {}
        commands = learnt.commands if trace.is_live else ()
        general = self._on_every_model(self._live_speeds)
        self.speeds = TrueSpeeds(
            learnt={
                command.key: self._on_every_model({on.model: on.speed for on in command.speeds})
                for command in commands
            },
            general=general,
            usual_model=self._models[0],
            stand_in=next((name for name in self._names if name in general), ""),
        )

    def _on_every_model(self, on_live_models: SpeedByModel) -> dict[str, float]:
        """Return some speeds on the live models, with the other models added on the same scale."""
        speeds = {model: self._guess(model, on_live_models) for model in self._by_name}
        speeds.update(on_live_models)
        for name, twin in self._live_twins.items():
            if twin in on_live_models:
                speeds[name] = on_live_models[twin]
        for name, twin in self._cluster_twins.items():
            if twin in speeds:
                speeds[name] = speeds[twin]
            else:
                speeds.pop(name, None)
        return speeds

    def _guess(self, model: str, on_live_models: SpeedByModel) -> float:
        """Return a model's speed by its name, relative to the live model that is most like it.

        The mean of all the live models would be a worse yardstick. Jobs that do unexpectedly well
        on an old model would then seem to gain all the more from a new one.
        """
        by_name = self._by_name[model]
        starting = {m: s for m, s in self._live_starting_speeds.items() if m in on_live_models}
        if not starting:
            return by_name
        nearest = min(starting, key=lambda live: abs(log(starting[live] / by_name)))
        return on_live_models[nearest] * by_name / starting[nearest]

    def notices(self, overridden: Collection[str]) -> list[str]:
        """Say what is assumed of the models, except of those that a speeds file has."""
        if len({self._cluster_twins.get(name, name) for name in self._names}) < 2:
            return []
        if self._is_history:
            return self._notices_of_history([m for m in self._models if m not in overridden])
        return self._notices_of_a_file()

    def _notices_of_history(self, models: list[str]) -> list[str]:
        notices = []
        if any(model in self._live_twins for model in models):
            notices.append(
                "each job takes its recorded time on the model that it ran on. On this cluster's "
                "other models, its speed is what `gpubus speeds` shows."
            )
        new = [model for model in models if model not in self._live_twins]
        yardsticks = self._known(self._traces_models)[:1]
        guessed = self._known(new) if yardsticks else []
        if guessed:
            notices.append(
                "no job has run on the new models, so their speeds are guessed from their names: "
                f"{self._ratios([*yardsticks, *guessed])}. {ADVICE}"
            )
        return notices + _notices_of_unknown([model for model in new if model not in guessed])

    def _notices_of_a_file(self) -> list[str]:
        measured_on = f"{self.speeds.usual_model}, the first model of --cluster"
        if self._traces_models:
            measured_on = f"the model that the trace gives for it, or else on {measured_on}"
        notices = [f"each job is taken to need its duration on {measured_on}."]
        models = list(dict.fromkeys(self._cluster_twins.get(name, name) for name in self._names))
        known = self._known(models)
        if len(known) > 1:
            source = "this cluster has learnt, or that " if self._live_twins else ""
            notices.append(
                f"the models have the speeds that {source}their names suggest: "
                f"{self._ratios(known)}. {ADVICE}"
            )
        unknown = [model for model in models if model not in known]
        return notices + _notices_of_unknown(unknown, stand_in=self.speeds.stand_in)

    def _known(self, models: Sequence[str]) -> list[str]:
        return [model for model in models if model in self.speeds.general]

    def _ratios(self, models: Sequence[str]) -> str:
        """Return the models' speeds in words, with the first one's as 1."""
        general = self.speeds.general
        ratios = [f"{model} = {general[model] / general[models[0]]:.3g}" for model in models]
        return some_of(ratios, MOST_MODELS_NAMED)


def _twins(names: Sequence[str], models: Sequence[str]) -> dict[str, str]:
    """Return the model that each name means, where it means one."""
    return {name: twin for name in names if (twin := closest(name, models))}


def _starting_speeds(models: Sequence[str], clusters: Sequence[Cluster]) -> dict[str, float]:
    """Return the speed that the scheduler starts with, for each model that it knows by name."""
    set_speeds = [each for cluster in clusters for each in cluster.policy.gpu_speeds]
    starting = StartingSpeeds(set_speeds, ModelsMeasured())
    starting.on_gpus(Gpu(index=0, model=model) for model in models)
    return {m: each.speed for m, each in starting.by_model.items() if each.source != "unknown"}


def _notices_of_unknown(models: Sequence[str], stand_in: str = "") -> list[str]:
    if not models:
        return []
    guess = f"the speed of {printable(stand_in)} is assumed" if stand_in else "they count as equal"
    return [
        f"nothing shows how {some_of(models)} and the other models compare in speed, so {guess}. "
        f"{ADVICE}"
    ]
