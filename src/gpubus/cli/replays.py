"""Turns the options of `simulate --trace` into a trace, clusters, and the way the jobs behave."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpubus.cli.arguments import checked
from gpubus.cli.connection import connect
from gpubus.cluster.scenarios.scenario_files import read_scenario
from gpubus.home.paths import Home
from gpubus.home.settings import read_settings
from gpubus.messages.hosts import Gpu
from gpubus.messages.jobs import Selection
from gpubus.model.errors import InputError
from gpubus.model.units import parse_duration
from gpubus.services.client import operations
from gpubus.sim.replay.cluster import Cluster, parse_hosts
from gpubus.sim.replay.hosts import Behaviour
from gpubus.sim.replay.speeds import TrueSpeeds
from gpubus.sim.replay.speeds_file import read_speeds
from gpubus.sim.simulation import check_slots
from gpubus.sim.traces.files import read_trace
from gpubus.sim.traces.trace import Trace, history_trace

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


def prepare_replays(arguments: argparse.Namespace, specs: Sequence[str]) -> Replays:
    """Read the trace and the speeds for the clusters that `specs`, from --cluster, describe."""
    if arguments.restart_cost is not None and not arguments.preemptible:
        raise InputError("--restart-cost goes only with --preemptible: no other job restarts.")
    clusters = [_cluster_of(spec) for spec in specs]
    trace = _trace_of(arguments.trace, arguments.columns)
    behaviour = Behaviour(
        speeds=read_speeds(arguments.speeds) if arguments.speeds else TrueSpeeds(),
        is_preemptible=bool(arguments.preemptible),
        restart_cost_s=arguments.restart_cost or 0.0,
    )
    return Replays(trace, clusters, behaviour, list(trace.notices))


def _trace_of(source: str, columns: str | None) -> Trace:
    if source != LIVE:
        return read_trace(Path(source), columns.split(",") if columns else None)
    if columns:
        raise InputError("--columns goes only with a trace in a file.")
    with connect() as session:
        trace = history_trace(session.run(operations.list_jobs(session.core, Selection())))
    if not trace.jobs:
        raise InputError(
            "this cluster has not finished any GPU job yet, so there is none to replay."
        )
    return trace


def _cluster_of(spec: str) -> Cluster:
    """Return the cluster that --cluster names: a scenario's, a shape, the live one, or both."""
    if spec.endswith(".toml") or Path(spec).is_file():
        scenario = read_scenario(Path(spec), needs_work=False)
        check_slots(scenario, Path(spec))
        hosts = {
            host.name: tuple(Gpu(index=index) for index in range(host.emulated))
            for host in scenario.host
            if host.enabled
        }
        return Cluster(hosts, scenario.scheduler.config())
    terms = [term.strip() for term in spec.split(",")]
    if LIVE not in terms:
        return Cluster(parse_hosts(terms))
    added = parse_hosts([term for term in terms if term != LIVE], prefix="added")
    with connect() as session:
        views = session.run(operations.list_hosts(session.core))
    hosts = {view.name: tuple(each.gpu for each in view.gpus) for view in views}
    if not hosts and not added:
        raise InputError("this cluster has no host.\nGive --cluster a shape, such as 2x4.")
    scheduler = read_settings(Home.locate().settings).scheduler
    return Cluster(hosts | added, scheduler.config())
