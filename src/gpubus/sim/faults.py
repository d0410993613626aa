"""The fault simulation: the real cores under every misfortune, with safety checked throughout.

`python -m gpubus.sim.faults --seeds 10000` runs many seeds. A failure names its seed.
"""

import argparse
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from gpubus.bus.switch import Delivery
from gpubus.cluster.scenario import Scenario, scenario_of
from gpubus.messages.codec import decode
from gpubus.messages.frames import CancelJobs, Frame
from gpubus.messages.jobs import FINAL_STATES, Outcome, Selection
from gpubus.messages.members import SCHEDULER
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from gpubus.model.events import Event
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.machine import Run
from gpubus.sim.network import Node, Weather
from gpubus.sim.simulation import Simulation

STORM_S = 25.0
SETTLE_WITHIN_S = 300.0


class Violation(AssertionError):
    """A promise was broken."""


class Storm(Weather):
    """Loses, repeats, delays and reorders frames, cuts wires, skews clocks and crashes nodes."""

    def __init__(self, dice: Random, names: Sequence[str]) -> None:
        self.raging = True
        self.cut: set[tuple[str, int]] = set()
        self.on_crash: Any = None
        self._dice = dice
        self._loss, self._repeat, self._delay = (dice.choice((0, 0.02, 0.2)) for _ in range(3))
        self._crash = dice.choice((0, 0.005, 0.03))
        self._offsets_s = {name: dice.uniform(0, 7200) for name in names}
        self._rates = {name: dice.uniform(0.98, 1.02) for name in names}

    def copies(self, node: str, vlan: int, delivery: Delivery) -> Sequence[tuple[float, Frame]]:
        frame, chance = decode(delivery.data), self._dice.random  # The real bytes cross.
        if not self.raging:
            return ((0.0, frame),)
        if (node, vlan) in self.cut or chance() < self._loss:
            return ()
        copies = 1 + (chance() < self._repeat)
        return [(8 * chance() ** 3 * (chance() < self._delay or n), frame) for n in range(copies)]

    def clock_of(self, node: str, now_s: float) -> float:
        return self._offsets_s[node] + now_s * self._rates[node]

    def true_time(self, node: str, clock_s: float) -> float:
        return (clock_s - self._offsets_s[node]) / self._rates[node] + 1e-9

    def step_clock(self, node: str) -> None:
        """Only while it is down: a running process's clock is monotonic."""
        self._offsets_s[node] = self._dice.uniform(0, 7200)

    def crashes(self, node: Node) -> bool:
        if crashed := self.raging and self._dice.random() < self._crash:
            self.on_crash(node.name)
        return crashed


class Trial:
    """One seed. It judges by what the machines really ran, not by what the cores believe."""

    def __init__(self, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._dice = Random(f"faults/{seed}")
        self._scenario = _some_scenario(self._dice, seed)
        self._storm = Storm(self._dice, [node.name for node in self._scenario.nodes()])
        self._storm.on_crash = self._crash
        self._simulation = Simulation(self._scenario, self._on_event, self._storm)
        self._clock, self._journal = self._simulation.clock, self._simulation.journal
        self._ran: dict[int, Run] = {}
        self._acknowledged: dict[int, tuple[str, int]] = {}
        for name, machine in self._simulation.machines.items():
            machine.on_start = partial(self._on_start, name)

    def run(self) -> Counter[str]:
        misfortunes = (self._crash_any, self._cut, self._reboot, self._kill_keeper, self._cancel)
        for _ in range(self._dice.randrange(14)):
            self._clock.at(self._dice.uniform(0, STORM_S), self._dice.choice(misfortunes))
        self._clock.run(STORM_S)
        self._storm.raging = False
        while not self._has_settled():
            _check(self._clock.now_s < STORM_S + SETTLE_WITHIN_S, "the jobs never all ended")
            self._clock.run(self._clock.now_s + 1)
        self._check_endings()
        return self.counts

    def _crash_any(self) -> None:
        self._crash(self._dice.choice(list(self._simulation.nodes)))

    def _crash(self, name: str) -> None:
        self.counts["crashes"] += 1
        self._simulation.nodes[name].stop()
        if name == SCHEDULER or name in self._simulation.machines:
            self._storm.step_clock(name)
        self._clock.after(12 * self._dice.random() ** 4, self._simulation.nodes[name].start)

    def _cut(self) -> None:
        """Cutting a router's wire partitions the VLANs."""
        self.counts["cuts"] += 1
        node = self._dice.choice([node for node in self._scenario.nodes() if node.role != "bus"])
        wire = (node.name, self._dice.choice(node.vlans))
        self._storm.cut.add(wire)
        self._clock.after(self._dice.uniform(0, 15), self._storm.cut.discard, wire)

    def _reboot(self) -> None:
        self.counts["reboots"] += 1
        name = self._dice.choice(list(self._simulation.machines))
        self._crash(name)
        self._simulation.machines[name].reboot()

    def _kill_keeper(self) -> None:
        machine = self._dice.choice(list(self._simulation.machines.values()))
        for run in machine.running()[:1]:
            self.counts["keepers killed"] += 1
            machine.end(run, Outcome("fault", detail="its keeper was killed"))

    def _cancel(self) -> None:
        unfinished = [job for job in self._journal.jobs.values() if job.state not in FINAL_STATES]
        scheduler = self._simulation.nodes[SCHEDULER]
        if unfinished and isinstance(scheduler, Node):
            job = self._dice.choice(unfinished)
            request = CancelJobs(Selection(((job.id, job.id),)))
            scheduler.post(Frame(job.user, "user", SCHEDULER, request, (10,)))

    def _on_start(self, host: str, run: Run) -> None:
        job_id = run.lease.job_id
        _check(job_id not in self._ran, f"job {job_id} was started twice")
        _check(job_id in self._journal.jobs, f"job {job_id} runs and is not in the journal")
        for other in self._simulation.machines[host].running():
            shared = set(other.lease.gpus) & set(run.lease.gpus)
            _check(not shared, f"jobs {other.lease.job_id} and {job_id} share a GPU on {host}")
        self._ran[job_id] = run

    def _on_event(self, event: Event) -> None:
        job = self._journal.jobs.get(event.get("job", 0))
        if event["event"] == "job_submitted":
            _check(job is not None, f"job {event['job']} was acknowledged and not journalled")
            _check(event["job"] not in self._acknowledged, f"id {event['job']} was given twice")
            self._acknowledged[event["job"]] = (event["node"], event["unit"])
        elif event["event"] == "task_recv":
            _check(job is not None and job.state == event["state"], "a client was told otherwise")
        elif event["event"] == "job_requeued":
            self.counts["requeued"] += 1

    def _has_settled(self) -> bool:
        scheduler = self._simulation.nodes[SCHEDULER]
        core = scheduler.core if isinstance(scheduler, Node) else None
        return (
            isinstance(core, SchedulerCore)
            and all(client.finished for client in self._simulation.clients.values())
            and not any(machine.running() for machine in self._simulation.machines.values())
            and len(core.state.hosts) == len(self._simulation.machines)
            and all(
                h.live and len(h.free) == len(h.inventory.gpus) for h in core.state.hosts.values()
            )
        )

    def _check_endings(self) -> None:
        jobs = self._journal.jobs
        _check(jobs.keys() == self._acknowledged.keys(), "a job vanished, or was made twice")
        for job in jobs.values():
            self.counts[job.state] += 1
            run = self._ran.get(job.id)
            succeeded = bool(run and run.outcome and run.outcome.is_success())
            _check(job.state in FINAL_STATES, f"job {job.id} is still {job.state}")
            _check(succeeded or job.state != "succeeded", f"job {job.id} did not really succeed")
            _check(
                not succeeded or job.state in ("succeeded", "lost"), f"job {job.id} is {job.state}"
            )
            _check(job.state != "cancelled" or bool(job.cancelled_by), "nobody asked for a cancel")


def _check(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Violation(otherwise)


def _some_scenario(dice: Random, seed: int) -> Scenario:
    vlans = (10, 20, 30)[: dice.randint(1, 3)]
    legs = [[10, 20], [20, 30], [30, 10]][
        : len(vlans) - 1 + (len(vlans) == 3 and dice.random() < 0.3)
    ]
    slots = [dice.randint(1, 4) for _ in range(dice.randint(1, 3))]
    client = {"interarrival_mean": 2, "duration_mean": 2, "max_jobs": 6}
    document = {
        "seed": seed,
        "duration": 10 * SETTLE_WITHIN_S,
        "scheduler": {
            "queue": dice.choice(QUEUE_ORDERS),
            "placement": dice.choice(PLACEMENTS),
            "silent_after": 3,
            "lost_after": dice.choice((2, 3600)),
        },
        "router": [{"name": f"router{n}", "vlans": pair} for n, pair in enumerate(legs)],
        "host": [
            {"name": f"host{n}", "vlan": dice.choice(vlans), "slots": count}
            for n, count in enumerate(slots)
        ],
        "client": [
            {"name": f"client{n}", "vlan": dice.choice(vlans), "gpus": gpus, **client}
            for n, gpus in enumerate((1, dice.randint(0, max(slots))))
        ],
    }
    return scenario_of(document, Path(f"seed {seed}"))


def try_seed(seed: int) -> Counter[str]:
    try:
        return Trial(seed).run()
    except Exception as error:
        raise Violation(f"seed {seed}: {error or type(error).__name__}") from error


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the fault simulation.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        counts = sum(pool.map(try_seed, seeds, chunksize=20), Counter[str]())
    print(f"{len(seeds):,} seeds passed:", ", ".join(f"{n:,} {k}" for k, n in counts.most_common()))


if __name__ == "__main__":
    main()
