"""Chooses where a replay's true speeds come from.

A speeds file counts first (`listed_speeds.py`). Without one, they are what the live cluster has
learnt, or what the models' names suggest (`assumed_speeds.py`). A live cluster's history uses both,
so that a file need only give the model that the lab might buy.
"""

from collections.abc import Sequence

from gpubus.messages.speeds import SpeedPage
from gpubus.model.errors import InputError
from gpubus.model.text import printable, some_of
from gpubus.sim.replay.assumed_speeds import ADVICE, AssumedSpeeds
from gpubus.sim.replay.cluster import Cluster, models_of
from gpubus.sim.replay.listed_speeds import listed_in, speeds_from_file
from gpubus.sim.replay.model_names import is_named, named
from gpubus.sim.replay.speeds import FoundSpeeds, TrueSpeeds
from gpubus.sim.replay.speeds_file import SpeedsFile
from gpubus.sim.traces.trace import Trace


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
    speeds = TrueSpeeds()
    notices: list[str] = []
    if trace.is_live or not file:
        assumed = AssumedSpeeds(trace, clusters, learnt or SpeedPage(models=()))
        speeds = assumed.speeds
        notices = assumed.notices(overridden=listed_in(file, models) if file else ())
    if file:
        given = speeds_from_file(trace, models, file)
        speeds = speeds._replace(by_name=given.speeds.by_name)
        notices = given.notices + notices
    if len(models) < len(models_of(clusters)):
        notices.append(_notice_of_unnamed(trace, models, speeds, has_a_file=file is not None))
    return FoundSpeeds(speeds, notices)


def _notice_of_unnamed(
    trace: Trace, models: list[str], speeds: TrueSpeeds, *, has_a_file: bool
) -> str:
    if has_a_file or (trace.is_live and any(is_named(job.ran_on) for job in trace.jobs)):
        return "on GPUs of no model, the jobs take their durations."
    other = some_of(models) if trace.is_live else speeds.stand_in or models[0]
    return f"GPUs of no model are taken to be as fast as {other}. {ADVICE}"
