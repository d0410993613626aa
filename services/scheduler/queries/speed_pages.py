"""The answer to `gpubus speeds`: the models, and a page of the commands."""

import heapq
from collections import Counter, defaultdict
from math import exp
from statistics import geometric_mean

from gpubus.messages.speeds import CommandSpeeds, ListSpeeds, ModelSpeed, SpeedOn, SpeedPage
from gpubus.model.command_keys import CommandKeys
from gpubus.services.scheduler.journal.speed_records import CommandRuns
from gpubus.services.scheduler.speeds.knowledge import SpeedKnowledge, uncertainty_of
from gpubus.services.scheduler.speeds.run_log import Entry
from gpubus.services.scheduler.state.cluster import ClusterState

PAGE_COMMANDS = 100
COMMAND_CHARS = 200
_LARGEST_LOGARITHM = 700.0  # A float can hold e to this power.


def speed_page(state: ClusterState, query: ListSpeeds) -> SpeedPage:
    speeds = state.speeds
    later = (
        entry.record
        for entry in speeds.runs
        if entry.record.key > query.after and _is_worth_listing(speeds, entry)
    )
    records = heapq.nsmallest(PAGE_COMMANDS, later, key=lambda record: record.key)
    return SpeedPage(
        models=_models(state),
        commands=tuple(_command(state, record) for record in records),
        next_after=records[-1].key if len(records) == PAGE_COMMANDS else None,
        unmatched=speeds.starting.unmatched(),
    )


def _is_worth_listing(speeds: SpeedKnowledge, entry: Entry) -> bool:
    """Whether the entry gets a row. A family stands for those of its commands that add nothing."""
    if entry.record.is_family():
        return entry.record.is_varied
    family = speeds.runs.get(entry.record.family)
    return entry.comparison is not None or not (family and family.record.is_varied)


def _models(state: ClusterState) -> tuple[ModelSpeed, ...]:
    speeds = state.speeds
    gpus_on: defaultdict[str, Counter[str]] = defaultdict(Counter)  # By model, and then by host.
    for host in state.hosts.values():
        for gpu in host.inventory.gpus:
            gpus_on[gpu.model_name()][host.name] += 1
    models = [
        ModelSpeed(
            model=model,
            speed=exp(min(belief.mean, _LARGEST_LOGARITHM)),
            uncertainty=uncertainty_of(belief),
            starting_speed=speeds.starting.by_model[model].speed,
            source=speeds.starting.by_model[model].source,
            commands=speeds.general.commands[model],
            gpus=gpus_on[model].total(),
            hosts=tuple(gpus_on[model]),
        )
        for model, belief in speeds.fit_general_speeds().items()
    ]
    return tuple(sorted(models, key=lambda each: -each.speed))


def _command(state: ClusterState, record: CommandRuns) -> CommandSpeeds:
    command_key = b"" if record.is_family() else record.key
    estimate = state.speeds.of_command(CommandKeys(command=command_key, family=record.family))
    on_each = []
    for model, speed in estimate.speeds.items():
        runs = [run for run in record.runs if run.model == model]
        on_each.append(
            SpeedOn(
                model=model,
                speed=speed,
                uncertainty=estimate.uncertainties[model],
                basis=estimate.bases[model],
                runs=len(runs),
                steps_per_s=_mean([run.steps_per_s for run in runs if run.steps_per_s]),
                run_s=_mean([run.run_s for run in runs if run.run_s]),
            )
        )
    return CommandSpeeds(
        key=record.key,
        is_family=record.is_family(),
        user=record.user,
        name=record.name,
        command=_command_line(state, record),
        gpus=record.gpus,
        speeds=tuple(on_each),
    )


def _command_line(state: ClusterState, record: CommandRuns) -> str:
    """Return the start of the last run's command line, or only its name if its job is pruned."""
    if (job := state.job(record.runs[-1].job_id)) is None:
        return record.name
    return b" ".join(job.spec.argv)[:COMMAND_CHARS].decode(errors="replace")


def _mean(values: list[float]) -> float | None:
    return geometric_mean(values) if values else None
