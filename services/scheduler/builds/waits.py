"""Says which hosts the jobs that wait for one environment are kept from.

A job that is granted on a host without its environment is handed back, and a build begins there.
So keeping the jobs from a host is also what keeps that host from building. The rules are:

1. The jobs are kept from a host while it builds their environment.
2. Until the environment is known to be ready somewhere, only one build of it runs. A gang's hosts
   build together. So a bad requirements file does not keep every host busy.
3. After that, the jobs may try other hosts, for as long as more of them wait than builds run.
4. They are kept from a host where the build has failed, if they could run without that host. That
   lasts a minute for each failure there, and for good after the third.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import inf

from gpubus.messages.jobs import Build
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.reachability import Islands
from gpubus.services.scheduler.capacity.shape import Shape

AVOID_FOR_S = 60.0
MOST_FAILURES_ON_A_HOST = 3


@dataclass(eq=False)
class OpenBuild:
    """A build that is under way, as far as the scheduler knows."""

    build: Build
    user: str
    seen_s: float  # When it was granted, or last listed in a beacon.


@dataclass
class Wait:
    """How the jobs of one environment key stand. None of it is journalled."""

    user: str
    shape: Shape  # Of one of the jobs, as it would be if every host had its files and environment.
    jobs: int = 1  # How many are in the queue, as of the last review.
    builds: list[OpenBuild] = field(default_factory=list)
    ready_on: set[str] = field(default_factory=set)
    failed_on: dict[str, list[float]] = field(default_factory=dict)  # When each build there did.
    failures: int = 0  # Of the builds that the jobs could not run without.
    # No build begins until then. So a host that has just built gets the first pick, and the cause
    # of a failure has time to pass.
    spread_at_s: float = -inf

    def may_spread(self, now_s: float) -> bool:
        """Whether the jobs may try a host that is not known to have their environment."""
        if now_s < self.spread_at_s:
            return False
        return not self.builds or (bool(self.ready_on) and self.jobs > len(self.builds))

    def is_building_on(self, host_name: str) -> bool:
        return any(each.build.host == host_name for each in self.builds)

    def fits_on(self, hosts: Iterable[Host], islands: Islands) -> bool:
        """Whether one of the jobs could run on these hosts, if they were idle."""
        serving = [host for host in hosts if host.is_open()]
        return islands.enough(serving, Host.ranks_if_idle, self.shape)

    def closed_hosts(self, hosts: list[Host], islands: Islands, now_s: float) -> Iterator[Host]:
        """Yield those of the hosts that the jobs are kept from."""
        others = (host for host in hosts if host.name not in self.failed_on)
        avoided = {name for name in self.failed_on if self._is_avoided(name, now_s)}
        if avoided and not self.fits_on(others, islands):
            avoided = set()
        may_spread = self.may_spread(now_s)
        for host in hosts:
            name = host.name
            if name in self.ready_on:
                continue
            if not may_spread or name in avoided or self.is_building_on(name):
                yield host

    def _is_avoided(self, host_name: str, now_s: float) -> bool:
        times_s = self.failed_on[host_name]
        is_hopeless = len(times_s) >= MOST_FAILURES_ON_A_HOST
        return is_hopeless or now_s < times_s[-1] + AVOID_FOR_S * len(times_s)
