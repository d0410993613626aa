"""Gives the cluster's state as Prometheus metrics. A value that is unknown has no sample."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from gpubus.messages.hosts import GpuView, HostView
from gpubus.messages.jobs import FINAL_STATES
from gpubus.views.board import Board
from gpubus.views.dashboard.source import ClusterView

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Samples = dict[tuple[object, ...], float | None]  # By the values of the labels.


def exposition(cluster: ClusterView) -> bytes:
    """Return the body of `/metrics`."""
    registry = CollectorRegistry()
    registry.register(_ClusterCollector(cluster))
    return generate_latest(registry)


class _ClusterCollector(Collector):
    def __init__(self, cluster: ClusterView) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[Metric]:
        board = self._cluster.board
        is_up = board.is_loaded() and not board.trouble
        yield _family("up", "Whether the scheduler answers.", "", {(): is_up})
        yield from _counters(self._cluster)
        if is_up:  # Gauges from an old board would mislead.
            yield from _gauges(board)


def _counters(cluster: ClusterView) -> Iterator[Metric]:
    ended: Samples = {(state,): cluster.ended_counts[state] for state in sorted(FINAL_STATES)}
    yield _family("jobs_ended_total", "Since the dashboard started.", "state", ended)
    successes = cluster.ended_counts["succeeded"]
    yield SummaryMetricFamily("gpubus_jct_seconds", "Of successes.", successes, cluster.total_jct_s)
    reports = {(vlan,): each[-1].report for vlan, each in cluster.readings.items() if each}
    for name, field in (("frames", "frames"), ("bytes", "size_bytes")):
        counts: Samples = {vlan: getattr(report, field) for vlan, report in reports.items()}
        yield _family(f"vlan_{name}_total", "Since its bus started.", "vlan", counts)


def _gauges(board: Board) -> Iterator[Metric]:
    users = {user for user, _ in board.counts} | {job.user for job in board.ended}
    jobs: Samples = {
        (user, state): board.counts[user, state]
        for user in sorted(users)
        for state in ("queued", "running", "unknown")
    }
    yield _family("jobs", "Jobs that have not ended.", "user state", jobs)
    hosts: Samples = {(host.name, host.vlan): host.state != "silent" for host in board.hosts}
    yield _family("host_up", "Whether its beacons come.", "host vlan", hosts)
    yield from _host_gauges(board)
    gpus = [(host, view) for host, view in board.gpus if host.state != "silent"]

    def by_gpu(name: str, meaning: str, value_of: Callable[[GpuView], float | None]) -> Metric:
        samples: Samples = {(host.name, view.gpu.index): value_of(view) for host, view in gpus}
        return _family(f"gpu_{name}", meaning, "host gpu", samples)

    yield by_gpu("jobs", "Jobs that hold it.", lambda view: len(view.jobs))
    yield by_gpu(
        "blocked", "1 if an outsider or a fault blocks it.", lambda view: bool(view.use.blocked)
    )
    yield by_gpu("set_aside", "1 if jobs fail on it.", lambda view: view.reason is not None)
    yield by_gpu("utilization_ratio", "From 0 to 1.", lambda view: view.use.utilization)
    yield by_gpu("memory_used_bytes", "By anyone.", lambda view: view.use.used_bytes)
    yield by_gpu("memory_bytes", "Its size.", lambda view: view.gpu.memory_bytes)


def _host_gauges(board: Board) -> Iterator[Metric]:
    heard = [host for host in board.hosts if host.state != "silent"]

    def by_host(name: str, meaning: str, value_of: Callable[[HostView], float | None]) -> Metric:
        return _family(f"host_{name}", meaning, "host", {(h.name,): value_of(h) for h in heard})

    yield by_host("set_aside", "1 if jobs fail there.", lambda host: host.is_set_aside)
    yield by_host("disk_free_bytes", "For jobs' folders.", lambda host: host.disk_free_bytes)
    yield by_host("memory_free_bytes", "Available.", lambda host: host.memory_free_bytes)
    yield by_host("memory_bytes", "Its size.", lambda host: host.memory_bytes or None)
    reasons: Samples = {(host.name, host.reason): 1 for host in board.hosts if host.reason}
    yield _family("host_reason", "Why it is not given every job.", "host reason", reasons)


def _family(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    """Return a counter if `name` ends in `_total`, and else a gauge. Spaces part the `labels`."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gpubus_{name}", meaning, labels=labels.split())
    for values, value in samples.items():
        if value is not None:
            family.add_metric(list(map(str, values)), value)
    return family
