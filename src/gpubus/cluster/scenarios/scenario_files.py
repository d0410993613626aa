"""Reads a scenario file, and checks that it can be run."""

from collections.abc import Iterable, Iterator
from math import inf
from pathlib import Path
from typing import Any

from gpubus.cluster.local.nodes import Node
from gpubus.cluster.scenarios.scenario import GpuKeys, Host, Scenario
from gpubus.home.settings import parse_document
from gpubus.home.tables import Place, read_table, suggestion
from gpubus.home.texts import read_text
from gpubus.messages.hosts import UNNAMED_EMULATED_MODEL
from gpubus.messages.limits import MAX_GPUS
from gpubus.model.errors import InputError
from gpubus.model.gpu_speeds import names_model
from gpubus.model.units import counted

MAX_LOSS = 0.9
_EMULATE_GPUS = 'emulate_gpus = "2x24G:V100"'
# A host's other keys are about real processes, files and GPUs.
_SIMULATED_HOST_KEYS = (
    "name",
    "vlan",
    "enabled",
    "slots",
    "emulate_gpus",
    "start",
    "beacon",
    "cpu_jobs",
)


def read_document(path: Path) -> dict[str, Any]:
    return parse_document(read_text(path), path)


def read_scenario(path: Path, *, needs_work: bool = True) -> Scenario:
    return scenario_of(read_document(path), path, needs_work=needs_work)


def scenario_of(document: dict[str, Any], path: Path, *, needs_work: bool = True) -> Scenario:
    """Build a scenario from a parsed file, and raise InputError at its first mistake."""
    scenario = read_table(Scenario, document, Place(path))
    if not any(host.enabled for host in scenario.host):
        raise InputError(f'{path} has no host.\nAdd a [[host]] with name = "host0" and slots = 2.')
    if needs_work and not scenario.client and not scenario.job:
        raise InputError(f"{path} has no work.\nAdd a [[client]] or a [[job]].")
    nodes = scenario.nodes(path)
    if faults := [*_network_faults(scenario), *_event_faults(scenario, nodes)]:
        raise InputError(f"{path}: {faults[0]}")
    hosts = [host for host in scenario.host if host.enabled]
    for title, tables in (("client", scenario.client), ("job", scenario.job)):
        for number, table in enumerate(tables, 1):
            if fault := _fault_in_gpu_keys(table, hosts):
                raise InputError(f"{Place(path, title, number).of()}: {fault}")
    return scenario


def _network_faults(scenario: Scenario) -> Iterator[str]:
    declared = [vlan.id for vlan in scenario.vlan]
    for vlan in scenario.vlan:
        if declared.count(vlan.id) > 1:
            yield f"VLAN {vlan.id} is declared twice."
        if vlan.loss > MAX_LOSS:
            yield f"VLAN {vlan.id} loses over {MAX_LOSS:.0%} of its frames.\nStop its bus instead."
    hosts = [host for host in scenario.host if host.enabled]
    for host in hosts:
        if host.slots and host.emulate_gpus:
            yield f"{host.name} has both slots and emulate_gpus.\nKeep one."
    asked = [each.gpus for each in scenario.client] + [each.gpus for each in scenario.job]
    most = max(host.emulated or MAX_GPUS for host in hosts)
    if max(asked, default=0) > most:
        yield f"a job asks for {counted(max(asked), 'GPU')}, and the largest host has {most}."
    if 0 in asked and not any(host.cpu_jobs for host in hosts):
        yield "a job asks for no GPU, and every host has cpu_jobs = 0."


def _fault_in_gpu_keys(job: GpuKeys, hosts: list[Host]) -> str | None:
    """Return why no host could ever run the job, or why its speed on some GPU would be unknown."""
    is_choosy = bool(job.gpu_memory or job.min_gpu_memory or job.gpu_model)
    if not is_choosy and not job.speeds:
        return None
    if not job.gpus:
        return "gpu_memory, min_gpu_memory, gpu_model and speeds need a GPU, and gpus is 0."
    if real := [host.name for host in hosts if not host.emulated]:
        if job.speeds:
            return (
                f"speeds are for emulated GPUs, and {real[0]} would use real ones.\n"
                f"Give it some, as in {_EMULATE_GPUS}."
            )
        return None  # What the real GPUs are is not known yet.
    on_each_host = [list(filter(job.allows, host.emulated_gpus())) for host in hosts]
    usable = [gpu for gpus in on_each_host if len(gpus) >= job.gpus for gpu in gpus]
    if not usable:
        return (
            f"no host has {counted(job.gpus, 'GPU')} of the size and the model that this asks "
            f"for.\nA host's GPUs get theirs as in {_EMULATE_GPUS}."
        )
    speeds = job.kind().speeds
    for model in dict.fromkeys(gpu.model or UNNAMED_EMULATED_MODEL for gpu in usable):
        if speeds and model.lower() not in speeds:
            return (
                f"speeds has no {model!r}, and the job could run on that model.\n"
                "Give a speed for every model, by its whole name."
            )
    return None


def _event_faults(scenario: Scenario, nodes: list[Node]) -> Iterator[str]:
    names = [node.name for node in nodes]
    # For each node, whether it last started or stopped, and when.
    last = {host.name: ("start", host.start) for host in scenario.host if host.start}
    for event in sorted(scenario.event, key=lambda event: event.at):
        verb, name = ("stop", event.stop) if event.stop else ("start", event.start)
        if name is None or (event.stop and event.start):
            yield f"the event at {event.at:g} s needs one of stop and start."
        elif name not in names:
            yield f"an event names {name!r}, which is no node.\n{suggestion(name, names)}"
        else:
            last_verb, last_s = last.get(name, (None, -inf))
            if last_verb == verb or last_s >= event.at:
                yield f"{name} cannot {verb} at {event.at:g} s: it {last_verb}s at {last_s:g} s."
            else:
                last[name] = (verb, event.at)


def check_ends(scenario: Scenario, path: Path) -> None:
    """Raise InputError if the scenario might run for ever."""
    if scenario.duration is None:
        for client in scenario.client:
            if not client.max_jobs:
                raise InputError(
                    f"{path} never ends: {client.name} has no max_jobs.\nGive a duration."
                )
        for node in scenario.nodes(path):
            _, last_stop_s = scenario.spans(node.name)[-1]
            if last_stop_s < inf:
                raise InputError(
                    f"{path} may never end: {node.name} is stopped for good.\nGive a duration."
                )


def check_no_pausing(scenario: Scenario, path: Path) -> None:
    """Refuse a setting that could only act on preemptible jobs, which synthetic ones are not."""
    if scenario.scheduler.pause_long_jobs:
        raise InputError(
            f"{Place(path, 'scheduler').of('pause_long_jobs')}: a scenario's own jobs cannot be "
            "paused.\nTo try pause_long_jobs, give this file as --cluster, with a --trace and "
            "--preemptible."
        )


def keys_not_simulated(scenario: Scenario) -> list[str]:
    """Return the keys that the scenario's hosts set, and that only an emulation can act on."""
    plain = vars(Host(name="plain"))
    changed = {key for host in scenario.host for key in plain if vars(host)[key] != plain[key]}
    return sorted(changed.difference(_SIMULATED_HOST_KEYS))


def keys_not_emulated(scenario: Scenario) -> list[str]:
    """Return the keys of `[work]` that the scenario sets, and that only a simulation can act on."""
    return [key for key, value in vars(scenario.work).items() if value and key != "share"]


def notices_of_unused_speeds(scenario: Scenario, other_models: Iterable[str] = ()) -> list[str]:
    """Name each `[[scheduler.gpu]]` table that matches no GPU, of the scenario's or the others."""
    hosts = [host for host in scenario.host if host.enabled]
    if not all(host.emulated for host in hosts):
        return []  # What the real GPUs are is not known yet.
    own = {gpu.model or UNNAMED_EMULATED_MODEL for host in hosts for gpu in host.emulated_gpus()}
    models = own.union(other_models)
    return [
        f"[[scheduler.gpu]] sets a speed for {table.model!r}, and no GPU has that in its name."
        for table in scenario.scheduler.gpu
        if not any(names_model(table.model, model) for model in models)
    ]
