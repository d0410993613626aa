"""Matches a speeds file with a trace's names and a cluster's models."""

from collections.abc import Collection

from gpubus.model.errors import InputError
from gpubus.model.text import printable, some_of
from gpubus.model.units import counted
from gpubus.sim.replay.model_names import closest, named
from gpubus.sim.replay.speeds import ANY_NAME, FoundSpeeds, TrueSpeeds
from gpubus.sim.replay.speeds_file import SpeedsFile
from gpubus.sim.traces.trace import Trace


def listed_in(file: SpeedsFile, models: Collection[str]) -> dict[str, str]:
    """Return the file's spelling of each model that it has."""
    listed = file.models()
    return {model: found for model in models if (found := closest(model, listed))}


def speeds_from_file(trace: Trace, models: list[str], file: SpeedsFile) -> FoundSpeeds:
    """Return the file's speeds on these models, or refuse a file that does not fit the replay."""
    ran_on = named({job.ran_on for job in trace.jobs})
    spellings = listed_in(file, [*models, *ran_on])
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
