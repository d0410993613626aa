"""A scheduler's core with stand-in hosts that run jobs by themselves, on a virtual clock."""

import heapq
import random
from itertools import count
from math import inf
from typing import NamedTuple

from gpubus.home.settings import SchedulerSettings
from gpubus.messages import asking, frames
from gpubus.messages.hosts import Health
from gpubus.messages.jobs import Selection
from gpubus.messages.outcomes import Outcome, Start
from gpubus.messages.specs import JobSpec
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.sim.disks import MemoryJournal
from support.bench import FAILURE, SUCCESS, from_host, from_user, inventory

RETURNED = Outcome(cause="returned", detail="its work folder is read-only", is_hosts_fault=True)
NO_TURN = Outcome(cause="returned", detail="its turn did not come")


class Attempt(NamedTuple):
    job_id: int
    user: str
    host: str
    gpus: tuple[int, ...]
    index: int | None
    at_s: float


def crash(after_s=0.05):
    return FAILURE._replace(run_s=after_s)


def success(after_s):
    return SUCCESS._replace(run_s=after_s)


class HealthBench:
    """`fate` takes an Attempt and returns its outcome, whose `run_s` says when that comes."""

    def __init__(self, fate, hosts="abcde", gpus=1, seed=0, **settings):
        self.fate = fate
        self.random = random.Random(seed)
        self.now_s = 1000.0
        self.attempts = []
        self.lost = []  # The attempts that failed or were returned.
        self.lined_up = []  # The grants that came ahead of their turn.
        self.ended = {}
        self.notes = []
        self.steps = 0
        self.health = dict.fromkeys(hosts, Health())
        self.inventories = {name: inventory(gpus, lines_up=True) for name in hosts}
        config = SchedulerSettings(silent_after=1e9, lost_after=1e9, **settings).config()
        self._journal = MemoryJournal()
        self.core = SchedulerCore(config, self._journal.recover(), self._journal, self.now_s)
        self._agenda = []  # A heap of what the hosts will do.
        self._order = count()
        self._wake_at_s = inf
        self._beacons_at_s = -inf
        self._granted = set()
        self._lines = {}  # By host and GPUs: the grant that runs, and then those that wait.
        self.run(0.1)

    def step(self, *events):
        is_waking = not events or self.now_s >= self._wake_at_s
        if is_waking and self.now_s >= self._beacons_at_s + 1:  # More would only slow the tests.
            self._beacons_at_s = self.now_s
            events = (*events, *map(self._beacon, self.inventories))
        effects = self.core.step(events, self.now_s)
        self.steps += 1
        self._journal.commit(effects.persist)
        self._wake_at_s = effects.wake_at_s
        self.notes += effects.notes
        for send in effects.send:
            if isinstance(send.body, frames.LeaseGrant) and send.dst in self.inventories:
                self._on_grant(send.body)
            elif isinstance(send.body, asking.JobEnded):
                self.ended[send.body.job.id] = send.body.job
        return effects

    def run(self, seconds=None):
        """Let so much time pass, or by default until every job has ended."""
        until_s = inf if seconds is None else self.now_s + seconds
        self.step()
        while seconds is not None or self.core.state.jobs:
            next_s = min(self._agenda[0][0] if self._agenda else inf, self._wake_at_s)
            if next_s > until_s:
                self.now_s = until_s
                self.step()
                return
            assert next_s < 1e8 and self.steps < 100_000, "the jobs never end"
            self.now_s = max(next_s, self.now_s)
            events = []
            while self._agenda and self._agenda[0][0] <= self.now_s:
                _, _, action, arguments = heapq.heappop(self._agenda)
                events += action(*arguments)
            self.step(*events)

    def submit(self, user="ann", name="train", **spec):
        return self.sweep(1, user, name=name, **spec)[0]

    def sweep(self, total, user="ann", **spec):
        keys = [str(next(self._order)) for _ in range(total)]
        requests = [
            frames.JobRequest(
                key=key,
                spec=JobSpec(argv=(b"train",), array_index=index, **spec),
                env=b"",
                sweep=keys[0] if total > 1 else None,
            )
            for index, key in enumerate(keys)
        ]
        effects = self.step(*(from_user(request, user) for request in requests))
        return [s.body.job_id for s in effects.send if isinstance(s.body, asking.Accepted)]

    def ask(self, body, **sender):
        (send,) = [send for send in self.step(from_user(body, **sender)).send if send.ref]
        return send.body

    def show(self, job_id):
        return self.ask(asking.ListJobs(selection=Selection(ranges=((job_id, job_id),)))).jobs[0]

    def host(self, name):
        return next(host for host in self.ask(asking.ListHosts()).hosts if host.name == name)

    def resume(self, name):
        self.ask(asking.DrainHost(name=name, draining=False), role="admin")

    def failed(self):
        return [job for job in self.ended.values() if job.state != "succeeded"]

    def logged(self, event):
        """Return the host and the card of each such note."""
        notes = [note.fields for note in self.notes if note.event == event]
        return [(fields["host"], fields.get("gpu")) for fields in notes]

    def _beacon(self, name):
        beacon = frames.Beacon(inventory=self.inventories[name], use=(), leases=())
        return from_host(name, beacon._replace(health=self.health[name]))

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now_s + seconds, next(self._order), action, arguments))

    def _on_grant(self, grant):
        lease = grant.lease
        if (lease.host, lease.number) in self._granted:
            return
        self._granted.add((lease.host, lease.number))
        line = self._lines.setdefault((lease.host, lease.gpus or lease.number), [])
        line.append(grant)
        if lease.after:
            self.lined_up.append(grant)
            self._after(lease.patience_s, self._hand_back, line, grant)
        if len(line) == 1:
            self._after(self.random.uniform(0.001, 0.003), self._start, line)

    def _hand_back(self, line, grant):
        if grant not in line[1:]:
            return []
        line.remove(grant)
        return [_done(grant, NO_TURN)]

    def _start(self, line):
        grant = line[0]
        lease = grant.lease
        attempt = Attempt(
            grant.job_id, grant.user, lease.host, lease.gpus, grant.spec.array_index, self.now_s
        )
        self.attempts.append(attempt)
        outcome = self.fate(attempt)
        if not outcome.is_success():
            self.lost.append(attempt)
        self._after(outcome.run_s or 0, self._end, line, outcome)
        if outcome.start is None:
            return []
        start = frames.JobStart(
            job_id=grant.job_id, user=grant.user, number=lease.number, start=Start()
        )
        return [from_host(lease.host, start)]

    def _end(self, line, outcome):
        done = _done(line.pop(0), outcome)
        return [done, *(self._start(line) if line else ())]


def _done(grant, outcome):
    done = frames.JobDone(
        job_id=grant.job_id, user=grant.user, number=grant.lease.number, outcome=outcome
    )
    return from_host(grant.lease.host, done)
