"""Turns the options of `simulate --trace` into a trace, clusters, and the way the jobs behave."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpubus.cli.arguments import checked
from gpubus.cli.connection import connect
from gpubus.cluster.scenarios.scenario_files import notices_of_unused_speeds, read_scenario
from gpubus.home.paths import Home
from gpubus.home.settings import read_settings
from gpubus.messages import levels
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.speeds import SpeedPage
from gpubus.model.emulated_gpus import as_offered
from gpubus.model.errors import InputError
from gpubus.model.text import printable
from gpubus.model.units import parse_duration
from gpubus.services.client import operations
from gpubus.services.client.speeds import list_speeds
from gpubus.sim.replay.cluster import Cluster, Hosts, models_of, parse_hosts
from gpubus.sim.replay.demands import match_demands
from gpubus.sim.replay.hosts import Behaviour
from gpubus.sim.replay.live_cluster import commonest_model, like_the_live_ones, live_hosts
from gpubus.sim.replay.model_names import is_named
from gpubus.sim.replay.speed_sources import find_speeds
from gpubus.sim.replay.speeds_file import read_speeds
from gpubus.sim.simulation import check_slots
from gpubus.sim.traces.files import read_trace
from gpubus.sim.traces.history import history_trace
from gpubus.sim.traces.trace import Trace

LIVE = "live"
# The options that `add_behaviour_options` adds. Each is None unless it is given.
BEHAVIOUR_OPTIONS = ("speeds", "preemptible", "restart_cost")


class Replays(NamedTuple):
    """All that is needed to replay one trace on each of some clusters."""

    trace: Trace
    clusters: list[Cluster]
    behaviour: Behaviour
    notices: list[str]  # What was assumed, for the user to be told.


def add_behaviour_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--speeds", type=Path, metavar="FILE", help="the jobs' true speeds: CSV of name,model,speed"
    )
    add(
        "--preemptible",
        action="store_true",
        default=None,
        help="the trace's jobs may be moved or paused, and resume where they stopped",
    )
    add(
        "--restart-cost",
        type=checked(parse_duration),
        metavar="T",
        help="how long each restart holds its GPUs (default: 0)",
    )


class _Live(NamedTuple):
    """What the live cluster has and has learnt, and its history if that is the trace."""

    hosts: Hosts
    learnt: SpeedPage | None
    jobs: list[Job]


def prepare_replays(arguments: argparse.Namespace, specs: Sequence[str]) -> Replays:
    """Read the trace and the speeds for the clusters that `specs`, from --cluster, describe."""
    is_history = arguments.trace == LIVE
    if is_history and arguments.columns:
        raise InputError("--columns goes only with a trace in a file.")
    file = read_speeds(arguments.speeds) if arguments.speeds else None
    live = _Live(hosts={}, learnt=None, jobs=[])
    if is_history or any(LIVE in terms_of(spec) for spec in specs):
        live = _ask_the_cluster(with_jobs=is_history)
    described, notices_of_settings = _with_like_settings(_clusters_of(specs, live.hosts))
    trace = _history_of(live) if is_history else _file_trace(arguments.trace, arguments.columns)
    trace, clusters, notices_of_demands = match_demands(trace, described)
    speeds, notices_of_speeds = find_speeds(trace, clusters, file, live.learnt)
    behaviour = Behaviour(
        speeds=speeds,
        is_preemptible=bool(arguments.preemptible),
        restart_cost_s=arguments.restart_cost,
    )
    if arguments.restart_cost is not None and not behaviour.may_stop_some(trace):
        raise InputError(
            "--restart-cost would have no effect, since no job is preemptible.\nAdd --preemptible."
        )
    notices = [*trace.notices, *notices_of_demands, *_notices_of_added_gpus(specs, live.hosts)]
    notices += [*notices_of_speeds, *_notices_of_scenarios(specs, clusters), *notices_of_settings]
    if arguments.preemptible and not trace.is_live:
        notices += _notices_of_preemption(clusters, arguments.queue, arguments.restart_cost)
    return Replays(trace, clusters, behaviour, notices)


def _ask_the_cluster(*, with_jobs: bool) -> _Live:
    with connect() as session:
        core = session.core
        views = session.run(operations.list_hosts(core))
        jobs = session.run(operations.list_jobs(core, Selection())) if with_jobs else []
        learnt = None
        if session.run(operations.can_do(core, levels.SPEEDS)):
            learnt = session.run(list_speeds(core))
    return _Live(hosts=live_hosts(views, learnt), learnt=learnt, jobs=jobs)


def _file_trace(path: str, columns: str | None) -> Trace:
    return read_trace(Path(path), columns.split(",") if columns else None)


def _history_of(live: _Live) -> Trace:
    trace = history_trace(live.jobs, live.hosts)
    if not trace.jobs:
        raise InputError(
            "this cluster has not finished any GPU job yet, so there is none to replay."
        )
    return trace


def terms_of(spec: str) -> list[str]:
    """Return the parts of one --cluster, such as `live` and `1x4:H100`."""
    return [term.strip() for term in spec.split(",")]


def _clusters_of(specs: Sequence[str], live: Hosts) -> dict[str, Cluster]:
    """Return the cluster of each spec. A model keeps the letter case that it first had."""
    clusters: dict[str, Cluster] = {}
    for spec in specs:
        clusters[spec] = _cluster_of(spec, live, known_models=models_of(clusters.values()))
    return clusters


def _cluster_of(spec: str, live: Hosts, known_models: Sequence[str]) -> Cluster:
    """Return the cluster that --cluster names: a scenario's, a shape, the live one, or both."""
    terms = terms_of(spec)
    if LIVE in terms:
        added = parse_hosts([term for term in terms if term != LIVE], "added", known_models)
        if not live and not added:
            raise InputError("this cluster has no GPU.\nGive --cluster a shape, such as 2x4.")
        scheduler = read_settings(Home.locate().settings).scheduler
        return Cluster(live | like_the_live_ones(added, live), scheduler.config())
    if _is_scenario(spec):
        scenario = read_scenario(Path(spec), needs_work=False)
        check_slots(scenario, Path(spec))
        hosts = {
            host.name: as_offered(host.name, host.emulated_gpus())
            for host in scenario.host
            if host.enabled
        }
        return Cluster(hosts, scenario.scheduler.config())
    return Cluster(parse_hosts(terms, known=known_models))


def _is_scenario(spec: str) -> bool:
    return LIVE not in terms_of(spec) and (spec.endswith(".toml") or os.path.isfile(spec))


def _with_like_settings(clusters: dict[str, Cluster]) -> tuple[list[Cluster], list[str]]:
    """Give each bare shape the scheduler's settings of the first cluster that has its own.

    Otherwise a purchase would be run under another queue order than the cluster that it replaces.
    The clusters are given by their specs, and are returned with a notice if any was changed.
    """
    with_own = [spec for spec in clusters if LIVE in terms_of(spec) or _is_scenario(spec)]
    bare = [spec for spec in clusters if spec not in with_own]
    if not with_own or not bare:
        return list(clusters.values()), []
    policy = clusters[with_own[0]].policy
    changed = clusters | {spec: clusters[spec]._replace(policy=policy) for spec in bare}
    notice = f"the scheduler's settings of {with_own[0]} also hold for {' and '.join(bare)}."
    return list(changed.values()), [notice]


def _notices_of_scenarios(specs: Sequence[str], clusters: Sequence[Cluster]) -> list[str]:
    notices = []
    for spec in filter(_is_scenario, specs):
        scenario = read_scenario(Path(spec), needs_work=False)
        notices += notices_of_unused_speeds(scenario, models_of(clusters))
        if any(table.speeds for table in (*scenario.client, *scenario.job)):
            notices.append(
                f"the speeds in {spec} are those of its own jobs, which are not played. For the "
                "trace's jobs, add [[scheduler.gpu]] tables there, or give --speeds."
            )
    return notices


def _notices_of_added_gpus(specs: Sequence[str], live: Hosts) -> list[str]:
    added = [
        term for spec in specs if LIVE in terms_of(spec) for term in terms_of(spec) if term != LIVE
    ]
    has_unnamed = not all(map(is_named, models_of([Cluster(parse_hosts(added))])))
    if has_unnamed and len(models_of([Cluster(live)])) > 1:
        model = printable(commonest_model(live))
        return [f"added GPUs of no model are taken to be {model}, this cluster's commonest."]
    return []


def _notices_of_preemption(
    clusters: Sequence[Cluster], orders: Sequence[str] | None, cost_s: float | None
) -> list[str]:
    orders = orders or [cluster.policy.queue for cluster in clusters]
    if "auto" not in orders and all(len(models_of([cluster])) < 2 for cluster in clusters):
        return [
            "--preemptible changes nothing here. Jobs are moved only where there are several "
            "models, and are paused only under --queue auto."
        ]
    return ["a restart costs nothing, unless you give --restart-cost."] if cost_s is None else []
