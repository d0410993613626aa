"""One seed's trial with no disasters: a random cluster, its work and its faults."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from gpubus.cluster.scenarios.scenario import Scenario
from gpubus.cluster.scenarios.scenario_files import scenario_of
from gpubus.messages.asking import CancelJobs, DrainHost, ForgetHost, UpdateJobs
from gpubus.messages.frames import Frame
from gpubus.messages.jobs import FINAL_STATES, Selection
from gpubus.messages.members import SCHEDULER, STORE, Member
from gpubus.messages.outcomes import Outcome
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from gpubus.model.emulated_gpus import EmulatedGpu
from gpubus.model.events import Event
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.faults.ambushes import AMBUSH_SHARE, is_in_a_move_or_a_pause, some_ambush_delay_s
from gpubus.sim.faults.guests import LAPTOP, Laptop, Store
from gpubus.sim.faults.judge import Judge, WatchedJournal
from gpubus.sim.faults.preemption_judge import PreemptionJudge
from gpubus.sim.faults.researcher import Researcher
from gpubus.sim.faults.storm import Storm
from gpubus.sim.faults.trainings import (
    LONGEST_STORM_S,
    Trainings,
    hastened,
    some_models,
    some_submissions,
)
from gpubus.sim.faults.violations import check
from gpubus.sim.faults.work import FUTURE_HOST, GPU_BYTES, has_environments
from gpubus.sim.network import Node
from gpubus.sim.simulation import Simulation

STORM_S = 25.0
LONG_STORM_S = 45.0  # For jobs with files, and for trainings.
SETTLE_WITHIN_S = 900.0
BURST_EVERY = 5  # These seeds have little but one sweep of short jobs, which are granted ahead.
FILES_EVERY = 2  # The jobs of these seeds have inputs, checkpoints and data, but for a burst's.
CALM_EVERY = 5  # These seeds of a mixed trial have no faults, so that times can be judged.
OLD_HOSTS_SHARE = 0.3  # In so many of the seeds, some hosts are of release 0.3.
UPGRADE_BY_S = 60.0
SHORT_KEEP_S = 7.0  # With this, the Store tries to delete unused snapshots during a trial.
LONG_KEEP_S = 10**6
STORE_SETTLES_S = 200.0


class Trial:
    """One seed's run. All its randomness comes from one generator, so the seed repeats it."""

    def __init__(self, seed: int, *, is_mixed: bool = False) -> None:
        """A mixed trial has GPUs of several models, and trainings that are moved and paused."""
        self.counts: Counter[str] = Counter()
        dice = self._dice = Random(f"mixed/{seed}" if is_mixed else f"faults/{seed}")
        is_a_burst = seed % BURST_EVERY == BURST_EVERY - 1 and not is_mixed
        has_files = seed % FILES_EVERY == 1 and not is_a_burst
        fewest_hosts = 2 if has_files or is_mixed else 1
        scenario = _some_scenario(dice, seed, is_a_burst, fewest_hosts)
        if is_mixed:
            scenario = _with_models(dice, scenario)
        # Each node's name, with the VLANs to which it has a wire.
        self._wires = [(node.name, node.vlans) for node in scenario.nodes() if node.role != "bus"]
        _, some_vlans = dice.choice(self._wires)
        store = Member(name=STORE, role="store", vlans=(10,), key=STORE)
        laptop = Member(name=LAPTOP, role="user", vlans=(some_vlans[0],), key=LAPTOP)
        guests = (store, laptop)
        self._wires += [(guest.name, guest.vlans) for guest in guests]
        self._storm = Storm(dice, [name for name, _ in self._wires])
        self._is_mixed = is_mixed
        self._is_calm = is_mixed and seed % CALM_EVERY == 0
        self._storm.raging = not self._is_calm
        self._drained: list[str] = []  # The hosts that have ever been drained.
        self._storm.on_crash = self._crash
        self._journal = WatchedJournal()
        simulation = Simulation(scenario, self._on_event, self._storm, guests, self._journal)
        self._simulation = simulation
        self._clock = simulation.clock
        self._storm_s = LONG_STORM_S if has_files or is_mixed else STORM_S
        self._choose_releases(must_upgrade=has_files)
        keep_snapshots_s = dice.choice((SHORT_KEEP_S, LONG_KEEP_S)) if has_files else SHORT_KEEP_S
        self._store = Store(simulation, store, keep_snapshots_s)
        self._laptop = (Researcher if has_files else Laptop)(simulation, laptop, scenario, dice)
        self._laptop.has_environments = has_environments(seed) and not self._is_calm
        self._trainings = Trainings(self._clock)
        if is_mixed:
            self._set_up_trainings(scenario)
        else:
            self._laptop.plan(is_a_burst)
        preemption_judge = PreemptionJudge(
            self._clock,
            simulation.config,
            self._trainings,
            self._journal.jobs.get,
            self.counts,
            is_calm=self._is_calm,
        )
        self._judge = Judge(
            simulation, scenario, self._store, self._laptop, preemption_judge, self.counts
        )
        self._journal.on_added = preemption_judge.on_journalled
        self._journal.on_changed = self._judge.on_journalled

    def run(self) -> Counter[str]:
        """Play the storm and the calm after it. Return how often each kind of thing happened."""
        faults = [  # One that is listed twice is twice as likely.
            self._crash_any,
            self._cut,
            self._cut,
            self._reboot,
            self._kill_keeper,
            self._cancel,
            self._forget,
            self._laptop.prune,
            self._laptop.prune,
            self._cut_off_a_failover,
            self._update,
            self._stop_a_runner,
        ]
        if isinstance(self._laptop, Researcher):
            faults += [self._laptop.push, self._laptop.push, self._laptop.remove_data_set]
            faults += [self._cut_off_a_failover, self._drain] * 3
        for _ in range(0 if self._is_calm else self._dice.randrange(len(faults) * 5 // 3)):
            self._clock.at(self._dice.uniform(0, self._storm_s), self._dice.choice(faults))
        self._clock.run(self._storm_s)
        while self._is_mixed and self._clock.now_s < LONGEST_STORM_S and not self._laptop.is_done():
            self._clock.run(self._clock.now_s + 5)
        self._storm.raging = False
        while not self._has_settled():
            is_in_time = self._clock.now_s < self._storm_s + SETTLE_WITHIN_S
            check(is_in_time, "the jobs never all ended, or their GPUs were never given back")
            if any(job.held and job.state == "queued" for job in self._journal.jobs.values()):
                self._as_the_admin(UpdateJobs(selection=Selection(), held=False))
            self._cancel_jobs_for_the_future_host()
            for name in self._drained:
                self._as_the_admin(DrainHost(name=name, draining=False))
            self._clock.run(self._clock.now_s + 1)
        self._judge.check_endings()
        self._let_the_store_settle()
        return self.counts

    def _set_up_trainings(self, scenario: Scenario) -> None:
        simulation = self._simulation
        simulation.config = hastened(self._dice, simulation.config)
        for host in scenario.host:
            models = [gpu.model or "" for gpu in host.emulated_gpus()]
            self._trainings.add_machine(host.name, simulation.machines[host.name], models)
        slots = [host.emulated for host in scenario.host]
        self._laptop.plan_trainings(some_submissions(self._dice, slots))

    def _choose_releases(self, *, must_upgrade: bool) -> None:
        """Make some hosts old. Jobs that need a newer host can end only if those are upgraded."""
        has_old_hosts = self._dice.random() < OLD_HOSTS_SHARE and not self._is_calm
        for name, machine in self._simulation.machines.items():
            machine.moves_files = not has_old_hosts or self._dice.random() < 0.5
            if not machine.moves_files:
                self.counts["old hosts"] += 1
                if must_upgrade:
                    self._clock.at(self._dice.uniform(0, UPGRADE_BY_S), self._upgrade, name)

    def _upgrade(self, name: str) -> None:
        self._simulation.machines[name].moves_files = True
        self._simulation.nodes[name].stop()
        self._simulation.nodes[name].start()

    def _let_the_store_settle(self) -> None:
        """Wait until the Store has deleted what has served. The hosts have no part in that."""
        for name in self._simulation.machines:
            self._simulation.nodes[name].stop()
        deadline_s = self._clock.now_s + STORE_SETTLES_S
        while self._judge.store_judge.leftovers():
            check(self._clock.now_s < deadline_s, "a copy that has served stays in the Store")
            self._clock.run(self._clock.now_s + 5)

    def _on_event(self, event: Event) -> None:
        self._judge.on_event(event)
        if self._storm.raging and is_in_a_move_or_a_pause(event):
            self._perhaps_ambush(event["job"])

    def _perhaps_ambush(self, job_id: int) -> None:
        """Deal a fault in the middle of a move or a pause, where chance would seldom put one."""
        dice = self._dice
        if dice.random() < AMBUSH_SHARE:
            self.counts["ambushes"] += 1
            faults: list[Callable[[], None]] = [
                partial(self._crash, SCHEDULER),
                partial(self._crash, SCHEDULER),
                partial(self._crash, STORE),
                partial(self._cancel_job, job_id),
                partial(self._update_job, job_id),
                self._crash_any,
                self._reboot,
                self._cut,
                self._cut,
                self._drain,
                self._stop_a_runner,
                self._laptop.prune,
            ]
            self._clock.after(some_ambush_delay_s(dice), dice.choice(faults))

    def _crash_any(self) -> None:
        self._crash(self._dice.choice(list(self._simulation.nodes)))

    def _crash(self, name: str) -> None:
        self.counts["crashes"] += 1
        self._simulation.nodes[name].stop()
        if name == SCHEDULER:
            self._judge.store_judge.on_scheduler_crashed()
        if name in (SCHEDULER, STORE) or name in self._simulation.machines:
            self._storm.step_clock(name)
        self._clock.after(12 * self._dice.random() ** 4, self._simulation.nodes[name].start)

    def _cut(self) -> None:
        """Cut some node's wire for a while. If it is a router's, that partitions the VLANs."""
        self.counts["cuts"] += 1
        name, vlans = self._dice.choice(self._wires)
        self._cut_for((name, self._dice.choice(vlans)), self._dice.uniform(0, 15))

    def _cut_off_a_failover(self) -> None:
        """Cut off a host that runs a job with failover, for longer than the job's term."""
        runs = (run for machine in self._simulation.machines.values() for run in machine.running())
        if lease := next((run.grant.lease for run in runs if run.lease.term_s), None):
            self.counts["cuts"] += 1
            self._cut_for((lease.host, lease.vlan), 15)

    def _cut_for(self, wire: tuple[str, int], length_s: float) -> None:
        self._storm.cut.add(wire)
        self._clock.after(length_s, self._storm.cut.discard, wire)

    def _reboot(self) -> None:
        self.counts["reboots"] += 1
        name = self._dice.choice(list(self._simulation.machines))
        self._crash(name)
        self._simulation.machines[name].reboot()

    def _kill_keeper(self) -> None:
        machine = self._dice.choice(list(self._simulation.machines.values()))
        if runs := machine.running():
            self.counts["keepers killed"] += 1
            machine.end(runs[0], Outcome(cause="fault", detail="its keeper was killed"))

    def _stop_a_runner(self) -> None:
        """Stop a user's runner for a while. Their jobs there go on, and new ones are returned."""
        self.counts["runners stopped"] += 1
        host = self._dice.choice(list(self._simulation.machines))
        user = self._dice.choice((LAPTOP, LAPTOP, *self._simulation.clients))
        self._set_runner(host, user, is_away=True)
        start_again = partial(self._set_runner, host, user, is_away=False)
        self._clock.after(self._dice.uniform(0, 40), start_again)

    def _set_runner(self, host: str, user: str, *, is_away: bool) -> None:
        machine, daemon = self._simulation.machines[host], self._simulation.nodes[host]
        assert isinstance(daemon, Node)
        if is_away:
            machine.runners_away.add(user)
        else:
            machine.runners_away.discard(user)
        machine.tell_of_runners(daemon)

    def _cancel_jobs_for_the_future_host(self) -> None:
        """Cancel the jobs whose host never comes. Their notices must find another by themselves."""
        for job in self._journal.jobs.values():
            if job.spec.host == FUTURE_HOST and job.spec.notify and job.state == "queued":
                self._cancel_job(job.id)

    def _cancel(self) -> None:
        if jobs := [job for job in self._journal.jobs.values() if job.state not in FINAL_STATES]:
            self._cancel_job(self._dice.choice(jobs).id)

    def _cancel_job(self, job_id: int) -> None:
        self._as_the_admin(CancelJobs(selection=Selection(ranges=((job_id, job_id),))))

    def _update(self) -> None:
        if jobs := [job for job in self._journal.jobs.values() if job.state not in FINAL_STATES]:
            self._update_job(self._dice.choice(jobs).id)

    def _update_job(self, job_id: int) -> None:
        """Change a job's priority, and hold or release it. All are released after the storm."""
        held = self._dice.random() < 0.3
        priority = self._dice.randint(-2, 2)
        selection = Selection(ranges=((job_id, job_id),))
        self._as_the_admin(UpdateJobs(selection=selection, held=held, priority=priority))

    def _drain(self) -> None:
        """Drain a host for a while, so that the jobs which go on from folders there must move."""
        name = self._dice.choice(list(self._simulation.machines))
        self._drained.append(name)
        self._as_the_admin(DrainHost(name=name, draining=True))
        resume = DrainHost(name=name, draining=False)
        self._clock.after(self._dice.uniform(0, 20), self._as_the_admin, resume)

    def _forget(self) -> None:
        """Ask to forget a host. That is refused, unless the host is out of touch just then."""
        self._as_the_admin(ForgetHost(name=self._dice.choice(list(self._simulation.machines))))

    def _as_the_admin(self, request: CancelJobs | UpdateJobs | DrainHost | ForgetHost) -> None:
        if isinstance(scheduler := self._simulation.nodes[SCHEDULER], Node):
            scheduler.post(
                Frame(src="admin", role="admin", dst=SCHEDULER, body=request, path=(10,))
            )

    def _has_settled(self) -> bool:
        """Whether every job has ended, every client knows it, and every GPU is free again."""
        scheduler = self._simulation.nodes[SCHEDULER]
        core = scheduler.core if isinstance(scheduler, Node) else None
        return (
            isinstance(core, SchedulerCore)
            and not core.state.jobs
            and not any(map(core.state.quotas.in_use, (LAPTOP, *self._simulation.clients)))
            and self._laptop.is_done()
            and all(client.finished for client in self._simulation.clients.values())
            and not any(machine.running() for machine in self._simulation.machines.values())
            and len(core.state.hosts) == len(self._simulation.machines)
            and all(
                host.is_live() and len(host.free.whole_gpus) == len(host.inventory.gpus)
                for host in core.state.hosts.values()
            )
        )


def _some_scenario(dice: Random, seed: int, is_a_burst: bool, fewest_hosts: int) -> Scenario:
    vlans = (10, 20, 30)[: dice.randint(1, 3)]
    has_a_loop = len(vlans) == 3 and dice.random() < 0.3
    routers = len(vlans) if has_a_loop else len(vlans) - 1
    legs = [[10, 20], [20, 30], [30, 10]][:routers]
    slots = [dice.randint(1, 4) for _ in range(dice.randint(fewest_hosts, 3))]
    client = {"interarrival_mean": 2, "duration_mean": 2, "max_jobs": 1 if is_a_burst else 6}
    document = {
        "seed": seed,
        "duration": 10 * SETTLE_WITHIN_S,
        "scheduler": {
            "queue": dice.choice(QUEUE_ORDERS),
            "placement": dice.choice(PLACEMENTS),
            "silent_after": 3,
            "lost_after": dice.choice((2, 3600)),
            "failover_term": 3,
            "grant_ahead": 1,
            "gang_start": dice.choice((5, 600)),
            "gang_vlans": [list(vlans)],
            "owned_vlans": [vlan for vlan in vlans if dice.random() < 0.3],
            "user": [{"name": "client0", "max_gpus": dice.randint(1, 4)}],
        },
        "router": [{"name": f"router{n}", "vlans": pair} for n, pair in enumerate(legs)],
        "host": [
            {
                "name": f"host{n}",
                "vlan": dice.choice(vlans),
                "emulate_gpus": f"{count}x{GPU_BYTES // 2**30}G",
            }
            for n, count in enumerate(slots)
        ],
        "client": [
            {"name": f"client{n}", "vlan": dice.choice(vlans), "gpus": gpus, **client}
            for n, gpus in enumerate((1, dice.randint(0, max(slots))))
        ],
    }
    return scenario_of(document, Path(f"seed {seed}"))


def _with_models(dice: Random, scenario: Scenario) -> Scenario:
    models = some_models(dice, [host.emulated for host in scenario.host])
    hosts = tuple(
        replace(host, emulate_gpus=tuple(EmulatedGpu(GPU_BYTES, model) for model in of_host))
        for host, of_host in zip(scenario.host, models, strict=True)
    )
    return replace(scenario, host=hosts)
