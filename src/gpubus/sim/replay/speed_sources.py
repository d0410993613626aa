"""Works out a replay's true speeds, and words what was assumed for its user.

The speeds come from the first of these that the user has:

1. A speeds file.
2. What the live cluster has learnt.
3. The models' names, from which the scheduler too takes its starting speeds.

A lab that asks whether to buy an H100 expects it to be faster, so the last is better than taking
all models for equal. Speeds are only ratios, and so the durations must have been measured on some
model. Where the trace does not say which, it is the first model of the first cluster.
"""

from collections.abc import Collection, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from gpubus.messages.hosts import Gpu
from gpubus.messages.speeds import ModelsMeasured, SpeedPage
from gpubus.model.errors import InputError
from gpubus.model.text import printable, some_of
from gpubus.model.units import counted
from gpubus.services.scheduler.speeds.starting import StartingSpeeds
from gpubus.sim.replay.cluster import Cluster, models_of
from gpubus.sim.replay.model_names import closest, is_named, named
from gpubus.sim.replay.speeds import ANY_NAME, SpeedByModel, TrueSpeeds
from gpubus.sim.replay.speeds_file import SpeedsFile
from gpubus.sim.traces.trace import Trace

_ADVICE = "Give --speeds FILE for your own jobs' speeds."


class FoundSpeeds(NamedTuple):
    speeds: TrueSpeeds
    notices: list[str]


def find_speeds(
    trace: Trace, clusters: Sequence[Cluster], file: SpeedsFile | None, learnt: SpeedPage | None
) -> FoundSpeeds:
    """Return the speeds of the trace's jobs. `learnt` is given if the live cluster takes part."""
    models = named(models_of(clusters))
    if not models:
        if file:
            raise InputError(
                "--speeds gives speeds by model, and --cluster names no model.\n"
                f"Name them, as in --cluster 2x4:{printable(file.models()[0])}."
            )
        return FoundSpeeds(TrueSpeeds(), [])
    speeds, notices = TrueSpeeds(), list[str]()
    if trace.is_live or not file:
        speeds, notices = _by_model(trace, clusters, learnt, overridden=_listed_in(file, models))
    if file:
        given = _from_the_file(trace, models, file)
        speeds = speeds._replace(by_name=given.speeds.by_name)
        notices = given.notices + notices
    if len(models) < len(models_of(clusters)):
        notices.append(_notice_of_unnamed(trace, models, has_a_file=file is not None))
    return FoundSpeeds(speeds, notices)


def _notice_of_unnamed(trace: Trace, models: list[str], *, has_a_file: bool) -> str:
    if has_a_file or any(is_named(job.ran_on) for job in trace.jobs):
        return "on GPUs of no model, the jobs take their durations."
    other = some_of(models) if trace.is_live else models[0]
    return f"GPUs of no model are taken to be as fast as {other}. {_ADVICE}"


# From a file.


def _listed_in(file: SpeedsFile | None, models: Collection[str]) -> dict[str, str]:
    """Return the file's spelling of each model that it has."""
    listed = file.models() if file else []
    return {model: found for model in models if (found := closest(model, listed))}


def _from_the_file(trace: Trace, models: list[str], file: SpeedsFile) -> FoundSpeeds:
    ran_on = named({job.ran_on for job in trace.jobs})
    spellings = _listed_in(file, [*models, *ran_on])
    by_name = {
        name: {model: row[spelt] for model, spelt in spellings.items() if spelt in row}
        for name, row in file.speeds.items()
    }
    notices = [f"the jobs' speeds are those of {file.name}."]
    unlisted = [model for model in models if model not in spellings]
    if unlisted == models or (unlisted and not trace.is_live):
        _check_is_the_yardstick(unlisted, models, file)
        by_name.setdefault(ANY_NAME, {})[unlisted[0]] = 1.0
        notices.append(f"that file lacks {unlisted[0]}, so the jobs take their durations there.")
    speeds = TrueSpeeds(by_name=by_name)
    notices += _notices_of_names(trace, file)
    if any(model in spellings for model in ran_on):
        notices.append("a job takes its duration on the model that the trace says it ran on.")
    if not trace.is_live:
        notices += _notices_of_gaps(trace, models, speeds)
    return FoundSpeeds(speeds, notices)


def _check_is_the_yardstick(unlisted: list[str], models: list[str], file: SpeedsFile) -> None:
    """Refuse a file that lacks a model, unless that can be the one with which it compares."""
    has_a_yardstick = any(
        all(row.get(model, 1.0) == 1.0 for row in file.speeds.values()) for model in file.models()
    )
    if len(unlisted) > 1 or unlisted == models or has_a_yardstick:
        raise InputError(
            f"{file.name} has no speed on {some_of(unlisted)}. Its models are "
            f"{some_of(file.models())}.\nSpell each model as --cluster does, or add a row such "
            f"as {ANY_NAME},{printable(unlisted[0])},1."
        )


def _notices_of_names(trace: Trace, file: SpeedsFile) -> list[str]:
    """Name the file's names that no job has. If the file is of no use at all, refuse it."""
    names = {job.name for job in trace.jobs}
    unused = [name for name in file.speeds if name not in names and name != ANY_NAME]
    if len(unused) == len(file.speeds):
        theirs = some_of(sorted(filter(None, names)), 3)
        raise InputError(
            f"no job of the trace has a name that is in {file.name}, such as {unused[0]!r:.60}. "
            f"{f'Their names are {theirs}' if theirs else 'They have no names'}.\n"
            f"Use the names in the trace's `name` column, or {ANY_NAME} for any job."
        )
    return [f"these names in that file match no job: {some_of(unused, 3)}."] if unused else []


def _notices_of_gaps(trace: Trace, models: list[str], speeds: TrueSpeeds) -> list[str]:
    names = dict.fromkeys(job.name for job in trace.jobs)
    gaps = {name: model for name in names for model in models if not speeds.given(name, model)}
    if not gaps:
        return []
    jobs = counted(sum(job.name in gaps for job in trace.jobs), "job")
    name, model = next(iter(gaps.items()))
    return [
        f"that file lacks a speed for {jobs}, such as {name!r:.60} on {model}, so 1 is assumed. "
        f"Rows with the name {ANY_NAME} would cover them."
    ]


# From the live cluster, and from the models' names.


def _by_model(
    trace: Trace, clusters: Sequence[Cluster], learnt: SpeedPage | None, overridden: Collection[str]
) -> FoundSpeeds:
    """Return the speeds without a file. The notices say nothing of the models in `overridden`."""
    models = named(models_of(clusters))
    of_the_trace = named(dict.fromkeys(job.own_model() for job in trace.jobs))
    of_live = {each.model: each.speed for each in learnt.models} if learnt else {}
    # A live model that has no known name is known only in relation to the other live ones.
    on_the_scale = [e.model for e in learnt.models if e.source != "unknown"] if learnt else []
    by_their_names = {}
    if on_the_scale or not trace.is_live:
        by_their_names = _starting_speeds([*models, *of_the_trace], clusters)
    live_twins = {m: twin for m in [*models, *of_the_trace] if (twin := closest(m, [*of_live]))}

    def table(live_speeds: SpeedByModel) -> dict[str, float]:
        """Return speeds on the live models, with the other models added on the same scale."""
        scales = [live_speeds[m] / of_live[m] for m in on_the_scale if m in live_speeds]
        scale = geometric_mean(scales or [1.0])
        speeds = {model: speed * scale for model, speed in by_their_names.items()}
        speeds |= {m: live_speeds[twin] for m, twin in live_twins.items() if twin in live_speeds}
        return speeds | dict(live_speeds)

    general = table(of_live)
    for name in of_the_trace:  # A model of the trace has the speed of its twin in the clusters.
        if name not in of_live and (twin := closest(name, models)):
            general.pop(name, None)
            if twin in general:
                general[name] = general[twin]
    commands = learnt.commands if learnt and trace.is_live else ()
    speeds = TrueSpeeds(
        learnt={each.key: table({on.model: on.speed for on in each.speeds}) for each in commands},
        general=general,
        usual_model=models[0],
    )
    if len({closest(name, models) or name for name in [*of_the_trace, *models]}) < 2:
        return FoundSpeeds(speeds, [])
    others = [model for model in models if model not in overridden]
    if trace.is_live:
        return FoundSpeeds(speeds, _notices_of_history(speeds, others, of_the_trace, live_twins))
    return FoundSpeeds(speeds, _notices_of_a_trace_file(speeds, models, of_the_trace, live_twins))


def _starting_speeds(models: Sequence[str], clusters: Sequence[Cluster]) -> dict[str, float]:
    """Return the speed that the scheduler starts with, for each model that it knows by name."""
    set_speeds = [each for cluster in clusters for each in cluster.policy.gpu_speeds]
    starting = StartingSpeeds(set_speeds, ModelsMeasured())
    starting.on_gpus(Gpu(index=0, model=model) for model in models)
    return {m: each.speed for m, each in starting.by_model.items() if each.source != "unknown"}


def _notices_of_history(
    speeds: TrueSpeeds, models: list[str], ran_on: list[str], live: Collection[str]
) -> list[str]:
    notices = []
    if any(model in live for model in models):
        notices.append(
            "each job takes its recorded time on the model that it ran on. On this cluster's other "
            "models, its speed is what `gpubus speeds` shows."
        )
    new = [model for model in models if model not in live]
    yardstick = next((model for model in ran_on if model in speeds.general), None)
    if yardstick and (known := [model for model in new if model in speeds.general]):
        notices.append(
            "no job has run on the added models, so their speeds are guessed from their names: "
            f"{_ratios(speeds.general, known, yardstick)}. {_ADVICE}"
        )
        new = [model for model in new if model not in known]
    return notices + _notices_of_unknown(new)


def _notices_of_a_trace_file(
    speeds: TrueSpeeds, models: list[str], of_the_trace: list[str], live: Collection[str]
) -> list[str]:
    measured_on = f"{speeds.usual_model}, the first model of --cluster"
    if of_the_trace:
        measured_on = f"the model that the trace gives for it, or else on {measured_on}"
    notices = [f"each job is taken to need its duration on {measured_on}."]
    known = [model for model in dict.fromkeys([*models, *of_the_trace]) if model in speeds.general]
    if len(known) > 1 and (of_the_trace or speeds.usual_model in known):
        source = "this cluster's general speeds and " if live else ""
        notices.append(
            f"going by {source}the models' names, {_ratios(speeds.general, known[1:], known[0])}. "
            f"{_ADVICE}"
        )
    unknown = [model for model in dict.fromkeys([*models, *of_the_trace]) if model not in known]
    return notices + _notices_of_unknown(unknown)


def _ratios(general: SpeedByModel, models: Sequence[str], yardstick: str) -> str:
    ratios = [f"{model} {general[model] / general[yardstick]:.3g}" for model in models]
    return f"if {printable(yardstick)} has the speed 1, then {some_of(ratios, 10)}"


def _notices_of_unknown(models: Sequence[str]) -> list[str]:
    if not (unknown := list(filter(is_named, models))):
        return []
    return [
        f"gpubus cannot tell how fast {some_of(unknown)} is beside the other models, so they are "
        f"taken for equal. {_ADVICE}"
    ]
