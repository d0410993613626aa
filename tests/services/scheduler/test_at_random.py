"""Random users, hosts and faults against the core. GPUBUS_SEEDS=0:2000 tries more of them."""

import os
from random import Random

import pytest

from gpubus.home.settings import UserSettings
from gpubus.messages import asking, frames
from gpubus.messages.hosts import Gpu, GpuUse, HeldLease
from gpubus.messages.jobs import Selection
from gpubus.messages.outcomes import Metrics, Outcome, Start
from gpubus.messages.specs import JobSpec
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS, MoveTimes, PauseLimits
from gpubus.services.scheduler.core import SchedulerCore
from support.bench import SUCCESS, SchedulerBench, bodies, from_host, from_user, inventory

GIB, USERS, LIMITS = 2**30, ("ann", "bob", "cy"), {"bob": 2, "cy": 4}
MODELS = (("T4", 16 * GIB), ("V100", 32 * GIB), ("A100", 80 * GIB))
PACES = {  # Steps a second, by command and model. One command goes against the models' ratings.
    b"true": {},
    b"resnet": {"T4": 1.0, "V100": 3.0, "A100": 8.0},
    b"contrary": {"T4": 4.0, "V100": 2.0, "A100": 1.0},
}
# Each queue order, and whether it pauses long jobs.
ORDERS = [*((order, False) for order in QUEUE_ORDERS), ("auto", True)]
TOTAL_STEPS = 10**5
QUICK_MOVES = MoveTimes(least_run_s=1.0, unmeasured_start_s=1.0, rest_after_failure_s=20.0)
OPTIONS = {
    "cpus": (2, 4, 8),
    "memory_bytes": (32 * GIB,),
    "priority": (-1, 1, 2),
    "retries": (1,),
    "time_s": (5.0, 500.0),
    "estimate_s": (1.0, 50.0),
    "failover": (True,),
    "vlan": (10, 20),
}
QUICK_PAUSES = PauseLimits(most_pauses=3, runs_per_restart=0.01, longest_pause_s=40.0)
GPU_OPTIONS = {"gpu_memory_bytes": (6 * GIB, 30 * GIB), "gpu_model": ("t4", "a100")}


class Lab(SchedulerBench):
    def __init__(self, path, seed):
        rng = self.rng = Random(seed)
        queue, pauses = ORDERS[seed % len(ORDERS)]
        super().__init__(
            path,
            queue=queue,
            pause_long_jobs=pauses,
            placement=rng.choice(PLACEMENTS),
            owned_vlans=rng.choice([(), (10,), (10, 20)]),
            gang_vlans=rng.choice([(), ((10, 20),)]),
            user=tuple(UserSettings(name, 2.0, most) for name, most in LIMITS.items()),
        )
        self.reconfigure(move_times=QUICK_MOVES, pause_limits=QUICK_PAUSES)
        self.submit_weight = rng.choice([10, 30])  # Only a short queue leaves GPUs to move to.
        self.causes = set()  # Of the preemptions so far.
        self.beacons = {f"h{n}": self.new_beacon() for n in range(rng.randint(1, 4))}
        self.silent, self.held, self.ended, self.stopping = set(), {}, set(), set()

    def new_beacon(self):
        models = self.rng.choices(MODELS, k=self.rng.choice([1, 2, 4, 8]))
        gpus = tuple(
            Gpu(index=n, model=model, memory_bytes=size) for n, (model, size) in enumerate(models)
        )
        vlan = self.rng.choice([10, 20])
        return frames.Beacon(
            inventory=inventory(gpus, vlan=vlan, cpus=8, memory_bytes=64 * GIB, cpu_jobs=3)
        )

    def beacon_frames(self):
        for name, beacon in self.beacons.items():
            leases = tuple(
                HeldLease(
                    number=number,
                    job_id=g.job_id,
                    user=g.user,
                    gpus=g.lease.gpus,
                    port=1,
                    start=Start() if g.spec.preemptible and not g.spec.gang else None,
                    gpu_memory_bytes=g.lease.gpu_memory_bytes,
                    cpus=g.lease.cpus,
                    memory_bytes=g.lease.memory_bytes,
                    metrics=self.metrics_of(g),
                )
                for (host, number), g in self.held.items()
                if host == name
            )
            if name not in self.silent:
                yield from_host(name, beacon._replace(leases=leases))

    def metrics_of(self, grant):
        """Return the progress of a job that reports any. A later attempt is further on."""
        lease, paces = grant.lease, PACES[grant.spec.argv[0]]
        gpus = [gpu for gpu in self.beacons[lease.host].inventory.gpus if gpu.index in lease.gpus]
        if not (paces and gpus) or lease.after:
            return None
        pace = min(paces[gpu.model] for gpu in gpus)
        step = 1000.0 * grant.attempt
        left_s = (TOTAL_STEPS - step) / pace
        return Metrics(
            step=step, total=TOTAL_STEPS, left_s=left_s, steps_per_s=pace, first_step_s=0.5
        )

    def step(self, *events, after_s=0.0):
        effects = super().step(*events, after_s=after_s)
        for send in effects.send:
            if isinstance(grant := send.body, frames.LeaseGrant) and send.dst in self.beacons:
                if (key := (send.dst, grant.lease.number)) not in self.ended:
                    self.held[key] = grant
            elif isinstance(send.body, frames.StopLease):
                self.stopping.add((send.dst, send.body.number))
        return effects

    def end(self, key):
        grant, rng = self.held.pop(key), self.rng
        outcome = rng.choice(
            [SUCCESS._replace(run_s=9.0)] * 3 + [Outcome(cause="exited", exit_code=1, run_s=1.0)]
        )
        outcome = Outcome(cause="cancelled", start=Start()) if key in self.stopping else outcome
        self.ended.add(key)
        return from_host(
            key[0],
            frames.JobDone(job_id=grant.job_id, user=grant.user, number=key[1], outcome=outcome),
        )

    def submissions(self):
        rng, last = self.rng, self.core.state.last_job_id
        gpus = rng.choice([0, 1, 1, 1, 2, 4])
        options = OPTIONS | (GPU_OPTIONS if gpus else {})
        spec = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.25}
        spec |= {"preemptible": rng.random() < 0.5, "wait_for_host": rng.random() < 0.2}
        spec |= {"machine": rng.choice([None, "machine"]), "max_parallel": rng.choice([0, 1, 2])}
        if rng.random() < 0.2:
            spec |= {"nodes": rng.randint(2, 3), "gang": "nodes" if gpus > 1 else "ranks"}
        if last and rng.random() < 0.15:
            spec[rng.choice(["after", "after_any"])] = ((max(last - rng.randint(0, 2), 1), last),)
        spec["argv"] = (rng.choice(list(PACES)),)
        user, vlan = rng.choice(USERS), rng.choice([10, 20])
        keys = [str(next(self._keys)) for _ in range(rng.choice([1, 1, 4]))]
        for key in keys:
            body = frames.JobRequest(key=key, spec=JobSpec(gpus=gpus, **spec), sweep=keys[0])
            yield from_user(body, user)._replace(path=(vlan,))

    def some_events(self):
        rng, name = self.rng, self.rng.choice(list(self.beacons))
        beacon, low = self.beacons[name], rng.choice([1, *self.core.state.jobs])
        some, ours = Selection(ranges=((low, low + rng.choice([0, 3])),)), self.reachable()
        match rng.choices(range(9), [self.submit_weight, 30, 10, 3, 2, 2, 3, 3, 1])[0]:
            case 0:
                return list(self.submissions())
            case 1:
                return [self.end(rng.choice(ours))] if ours else []
            case 2:
                values = ((True, False, False), (0, 3), (20.0,), (1, 3))
                held, priority, time_s, limit = (rng.choice([None, None, *v]) for v in values)
                body = asking.UpdateJobs(
                    selection=some, held=held, priority=priority, time_s=time_s, max_parallel=limit
                )
            case 3:
                body = asking.CancelJobs(selection=some)
            case 4:
                body = asking.DrainHost(name=name, draining=rng.random() < 0.4)
            case 5:
                self.silent ^= {name}
                body = asking.ForgetHost(name=rng.choice(list(self.beacons)))
            case 6:
                use = GpuUse(gpu=0, blocked=rng.choice([None, "is busy"]), outside_bytes=12 * GIB)
                self.beacons[name], body = beacon._replace(use=rng.choice([(), (use,)])), None
            case 7:
                away = tuple(rng.sample(USERS, rng.randint(0, 1)))
                self.beacons[name], body = beacon._replace(away=away), None
            case _:  # It loses a GPU.
                fewer = beacon.inventory._replace(gpus=beacon.inventory.gpus[:-1])
                self.beacons[name], body = beacon._replace(inventory=fewer), None
        return [from_user(body, "admin", "admin")] if body else []

    def reachable(self):
        return [key for key in self.held if key[0] not in self.silent]

    def turn(self, events=(), after_s=0.0):
        before = dict(self.core.state.jobs)
        self.step(*events, *self.beacon_frames(), after_s=after_s)
        self.step(after_s=0.01)
        jobs = self.core.state.jobs
        running = [job for job in jobs.values() if job.state == "running"]
        for job in running:
            spec, was = job.spec, before.get(job.id)
            assert job.attempts == 1 or spec.preemptible or spec.retries or spec.failover
            assert not job.held and not any(a <= n <= b for a, b in spec.after_any for n in jobs)
            for awaited in (n for low, high in spec.after for n in range(low, high + 1)):
                assert self.core.state.job(awaited).state == "succeeded"
            if spec.max_parallel and was and was.state == "queued" and was.spec == spec:
                assert sum(each.sweep == job.sweep for each in running) <= spec.max_parallel
        for job in jobs.values():
            self.check_moves_and_pauses(job)
        for user, most in LIMITS.items():
            assert sum(job.gpus_held() for job in running if job.user == user) <= most + 1e-6

    def check_moves_and_pauses(self, job):
        if job.preempted_for:
            self.causes.add(job.preemption_cause)
        assert job.spec.preemptible or not (job.move or job.moves or job.pause)
        assert job.pauses <= QUICK_PAUSES.most_pauses
        if job.pause:
            assert self._config.pause_long_jobs
            assert job.pause.ends_at - job.pause.at <= QUICK_PAUSES.longest_pause_s + 1e-6
        models_left = set()
        for move in filter(None, (*job.moves, job.move)):
            assert move.to_model not in models_left
            if not move.failure:
                models_left.add(move.from_model)

    def waiting(self):
        ask = from_user(asking.ListJobs(selection=Selection(unfinished=True), foresee=True))
        effects = self.core.step([ask, from_user(asking.ListHosts())], self.now_s)
        for _ in range(200):
            if listing := bodies(effects, asking.JobList):
                return {job.id: job for job in listing[0].jobs if job.state == "queued"}
            effects = self.core.step([], self.now_s)
        raise AssertionError("the forecast never ends")

    def check_the_waiting(self):
        waiting = self.waiting()
        for job in waiting.values():
            assert "about to start" not in job.reason, job
            assert job.expected_start_at is None or job.expected_start_at > self.now_s - 2
        fresh = SchedulerCore(self._config, self.journal.recover(), self.journal, self.now_s)
        fresh.step(list(self.beacon_frames()), self.now_s - 0.01)
        started = bodies(fresh.step([], self.now_s), frames.LeaseGrant)
        if started and not self.core.state.queue.aside and not self.silent:
            job = waiting[started[0].job_id]  # Only time or lost counts may change the order.
            assert not self.core.state.queue.order.is_strict or job.spec.max_parallel, job
            assert job.blocked or job.reason.startswith(("behind", "waiting for another")), job

    def let_victims_go(self):
        for _ in range(100):
            if not (told := [key for key in self.reachable() if key in self.stopping]):
                return
            self.turn([self.end(self.rng.choice(told))])
        raise AssertionError("preemption never ends")


def play(path, seed):
    """Play one seed to its end, and return the causes for which jobs were preempted."""
    lab = Lab(path, seed)
    lab.turn()
    for _ in range(50):
        if lab.rng.random() < 0.03:
            lab.restart()
        events = [event for _ in range(lab.rng.choice([1, 1, 3])) for event in lab.some_events()]
        lab.turn(events, lab.rng.choice([0, 1, 1, 30]))
        if lab.rng.random() < 0.2:
            lab.let_victims_go()
        lab.check_the_waiting()
    lab.silent.clear()
    lab.turn([from_user(asking.UpdateJobs(selection=Selection(), held=False), "admin", "admin")])
    while lab.held:
        lab.let_victims_go()
        lab.turn([lab.end(key) for key in lab.reachable()], 1)
    state = lab.core.state
    for job in lab.waiting().values():
        assert job.blocked or not state.pool.is_worth_waiting_for(state.queue.shape_of(job)), job
    assert not any(host.bookings for host in state.hosts.values())
    assert not any(map(state.quotas.in_use, USERS))
    lab.journal.close()
    return lab.causes


@pytest.mark.parametrize("seed", range(*map(int, os.getenv("GPUBUS_SEEDS", "0:5").split(":"))))
def test_whatever_happens_the_rules_hold_and_the_queue_empties(tmp_path, seed):
    play(tmp_path / "journal.db", seed)


def test_the_random_work_has_moves_and_pauses(tmp_path):
    causes = set()
    for seed in (0, *range(len(ORDERS) - 1, 100, len(ORDERS))):  # All but the first pause jobs.
        causes |= play(tmp_path / f"{seed}.db", seed)
        if causes >= {"pause", "move"}:
            return
    pytest.fail(f"jobs were preempted only for {causes}")
