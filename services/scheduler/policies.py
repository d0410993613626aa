"""The two scheduling decisions: which job goes first, and which host gets it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.hosts import Host


class QueueOrder(Protocol):
    def rank(self, job: Job) -> float:
        """Lower goes first, and ties go to the older job."""


class PlacementRule(Protocol):
    def choose(self, hosts: Sequence[Host]) -> Host:
        """One of `hosts`, which all have room and are sorted by name."""


class Fifo:
    def rank(self, job: Job) -> float:
        return job.id


class LeastLoaded:
    def choose(self, hosts: Sequence[Host]) -> Host:
        return max(hosts, key=lambda host: len(host.free))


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


QUEUE_ORDERS: dict[str, Callable[[], QueueOrder]] = {"fifo": Fifo}
PLACEMENTS: dict[str, Callable[[], PlacementRule]] = {
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
    "first-fit": FirstFit,
}
