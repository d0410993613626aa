"""How long the scheduler's core takes over one batch: a job ends, one comes, and it decides.

Fifty users keep the queue at its length with in-place jobs of 1 to 8 GPUs, each with its own time
limit and one of five commands. The hosts have four models of GPU, on which each command has speeds
of its own for the scheduler to learn. The journal is left out.
"""

import argparse
import heapq
import time
from itertools import count
from math import inf
from random import Random
from statistics import median, quantiles
from typing import NamedTuple

from gpubus.messages import frames
from gpubus.messages.frames import Frame
from gpubus.messages.hosts import Gpu, Inventory
from gpubus.messages.levels import LEVEL
from gpubus.messages.members import SCHEDULER
from gpubus.messages.outcomes import Metrics, Outcome, Start
from gpubus.messages.specs import JobSpec
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS, SchedulerConfig
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.disks import MemoryJournal

USERS = 50
SIZES = (1, 1, 1, 1, 1, 2, 2, 4, 8)
COMMANDS = "abcde"
USUAL_SPEEDS = {"H100": 1.0, "A100": 0.6, "V100": 0.3, "T4": 0.15}
STOPPING_S = 5.0


class End(NamedTuple):
    """When a lease is to end, and how."""

    at_s: float
    host: str
    number: int
    outcome: Outcome


class Load:
    """A scheduler's core with hosts of 8 GPUs, and the users who keep it busy."""

    def __init__(self, order: str, hosts: int, arguments: argparse.Namespace) -> None:
        config = SchedulerConfig(
            queue=order,
            placement=PLACEMENTS[0],
            max_queued=10**9,
            silent_after_s=inf,
            lost_after_s=inf,
            keep_env_s=inf,
            pause_long_jobs=arguments.preemptible and order == "auto",
        )
        journal = MemoryJournal()
        self.core = SchedulerCore(config, journal.recover(), journal, -1)
        self._now_s = 0.0
        self._dice = Random(1)
        self._keys = count()
        self._arguments = arguments
        self._ends: list[tuple[float, int, End]] = []  # A heap.
        self._grants: dict[tuple[str, int], frames.LeaseGrant] = {}  # By host and lease number.
        models = list(USUAL_SPEEDS)[: arguments.models]
        self._model_of = {f"h{n:04}": models[n % len(models)] for n in range(hosts)}
        self._speeds = {
            (command, model): usual * self._dice.lognormvariate(0, 0.4)
            for command in COMMANDS
            for model, usual in USUAL_SPEEDS.items()
        }
        self.core.step([_beacon(host, model) for host, model in self._model_of.items()], -1)

    def request(self) -> Frame:
        dice = self._dice
        name = dice.choice(COMMANDS)
        time_s = 60 * 2 ** dice.uniform(0, 10)
        spec = JobSpec(argv=(b"job",), name=name, gpus=dice.choice(SIZES), time_s=time_s)
        user = dice.randrange(USERS)
        cpus = 1 + user / USERS if self._arguments.own_shapes else 0.0
        spec = spec._replace(machine="machine", cpus=cpus, preemptible=self._arguments.preemptible)
        body = frames.JobRequest(key=str(next(self._keys)), spec=spec)
        return Frame(src=f"user{user}/1", role="user", dst=SCHEDULER, body=body, path=(10,))

    def step(self, batch: list[Frame]) -> float:
        """Step the core, plan the ends of what it grants or stops, and return how long it took."""
        began_s = time.perf_counter()
        effects = self.core.step(batch, self._now_s)
        took_s = time.perf_counter() - began_s
        for send in effects.send:
            if isinstance(send.body, frames.LeaseGrant) and send.dst == send.body.lease.host:
                self._on_grant(send.body)
            elif isinstance(send.body, frames.StopLease):
                stopped = Outcome(cause="cancelled", start=Start())
                self._plan(End(self._now_s + STOPPING_S, send.dst, send.body.number, stopped))
        return took_s

    def _on_grant(self, grant: frames.LeaseGrant) -> None:
        host, number = grant.lease.host, grant.lease.number
        run_s = (grant.spec.time_s or 0) * self._dice.random()
        speed = self._speeds[grant.spec.name, self._model_of[host]]
        metrics = Metrics(steps_per_s=speed * self._dice.uniform(0.95, 1.05))
        outcome = Outcome(cause="exited", exit_code=0, start=Start(), run_s=run_s, metrics=metrics)
        self._grants[host, number] = grant
        self._plan(End(self._now_s + run_s, host, number, outcome))

    def _plan(self, end: End) -> None:
        heapq.heappush(self._ends, (end.at_s, next(self._keys), end))

    def fill(self, queued: int) -> None:
        while (missing := queued - len(self.core.state.backlog)) > 0:
            self.step([self.request() for _ in range(missing)])

    def next_end(self) -> float:
        """Step the core with the next end and one new job, and return how long it took."""
        grant = None
        while grant is None:  # A lease that was stopped has two ends, and the first counts.
            self._now_s, _, end = heapq.heappop(self._ends)
            grant = self._grants.pop((end.host, end.number), None)
        done = frames.JobDone(
            job_id=grant.job_id, user=grant.user, number=end.number, outcome=end.outcome
        )
        return self.step([_from_host(end.host, done), self.request()])


def _beacon(host: str, model: str) -> Frame:
    gpus = tuple(Gpu(index=n, model=model) for n in range(8))
    inventory = Inventory(
        machine="machine", boot="", ledger="", vlan=10, gpus=gpus, cpus=64, level=LEVEL
    )
    return _from_host(host, frames.Beacon(inventory=inventory))


def _from_host(host: str, body: frames.Body) -> Frame:
    return Frame(src=host, role="host", dst=SCHEDULER, body=body, path=(10,))


def times_ms(order: str, hosts: int, queued: int, arguments: argparse.Namespace) -> list[float]:
    load = Load(order, hosts, arguments)
    samples_ms = []
    for _ in range(arguments.decisions):
        load.fill(queued)
        samples_ms.append(1000 * load.next_end())
    return samples_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queue", default=",".join(QUEUE_ORDERS))
    parser.add_argument("--decisions", type=int, default=10_000)
    parser.add_argument("--models", type=int, choices=(1, 2, 3, 4), default=4)
    parser.add_argument("--own-shapes", action="store_true", help="each user has their own --cpus")
    parser.add_argument(
        "--preemptible", action="store_true", help="every job may be moved, and paused by auto"
    )
    arguments = parser.parse_args()
    print("| Order | Median | 99th percentile | Median over that with 100 jobs on 10 hosts |")
    for order in arguments.queue.split(","):
        small_ms = median(times_ms(order, 10, 100, arguments))
        large_ms = times_ms(order, 1000, 100_000, arguments)
        middle_ms, p99_ms = median(large_ms), quantiles(large_ms, n=100)[-1]
        print(f"| {order} | {middle_ms:.2f} ms | {p99_ms:.1f} ms | {middle_ms / small_ms:.1f} |")


if __name__ == "__main__":
    main()
