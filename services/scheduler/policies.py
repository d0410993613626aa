"""The two scheduling decisions: which job goes first, and which host gets it."""

from collections.abc import Callable, Sequence
from math import inf
from operator import attrgetter
from typing import Protocol

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.hosts import Host

_FREE_SLOTS = attrgetter("free_count")


class QueueOrder(Protocol):
    def rank(self, job: Job) -> float:
        """Lower goes first, and ties go to the older job."""


class PlacementRule(Protocol):
    def choose(self, hosts: Sequence[Host]) -> Host:
        """One of `hosts`, which all have room and are sorted by name."""


class Fifo:
    def rank(self, job: Job) -> float:
        return job.id


class ShortestFirst:
    def rank(self, job: Job) -> float:
        estimate_s = job.spec.estimate_s
        return (job.spec.time_s or inf) if estimate_s is None else estimate_s


class LeastLoaded:
    def choose(self, hosts: Sequence[Host]) -> Host:
        return max(hosts, key=_FREE_SLOTS)


class RoundRobin:
    def __init__(self) -> None:
        self._last = ""

    def choose(self, hosts: Sequence[Host]) -> Host:
        chosen = next((host for host in hosts if host.name > self._last), hosts[0])
        self._last = chosen.name
        return chosen


class FirstFit:
    def choose(self, hosts: Sequence[Host]) -> Host:
        return hosts[0]


class BestFit:
    def choose(self, hosts: Sequence[Host]) -> Host:
        return min(hosts, key=_FREE_SLOTS)


QUEUE_ORDERS: dict[str, Callable[[], QueueOrder]] = {"fifo": Fifo, "sjf": ShortestFirst}
PLACEMENTS: dict[str, Callable[[], PlacementRule]] = {
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
    "first-fit": FirstFit,
    "best-fit": BestFit,
}
