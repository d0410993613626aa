"""A scheduler's core and real hosts' cores, wired together, with a journal to roll back."""

from collections import deque
from itertools import count

from gpubus.home.settings import SchedulerSettings
from gpubus.messages import asking, frames
from gpubus.messages.frames import Frame
from gpubus.messages.jobs import Selection
from gpubus.messages.levels import LEVEL_OF_0_3
from gpubus.messages.members import EVERYONE, SCHEDULER
from gpubus.messages.outcomes import Start
from gpubus.messages.recovery import Rollback
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import LinkUp
from gpubus.services.host import records
from gpubus.services.host.core import HostCore
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.services.scheduler.journal.future_dates import without_future_dates
from gpubus.services.scheduler.recovery.surroundings import Surroundings
from gpubus.sim.disks import MemoryJournal
from gpubus.sim.ledger import MemoryLedger
from support.bench import STOPPED, SUCCESS, from_user, inventory

SILENT_AFTER_S = 10.0
RESTORED = Rollback(cause="restore")


class BenchHost:
    """A host whose jobs start at once, and run until the test ends them or they are stopped."""

    def __init__(self, name, gpus, *, is_old=False):
        self.name = name
        self.is_cut_off = False
        self.is_ready = True  # Its ranks reach their gangs' ports.
        self.inventory = inventory(gpus, machine=name)
        if is_old:
            self.inventory = self.inventory._replace(level=LEVEL_OF_0_3)
        self.running = {}  # Lease numbers, by job id.
        self.start_with(MemoryLedger())

    def start_with(self, ledger, /, **changes):
        self.ledger = ledger
        self.inventory = self.inventory._replace(**changes)
        leases = list(ledger.leases.values())
        self.core = HostCore(self.name, self.inventory, ledger.spent, leases, archive=ledger)


class RollbackBench:
    def __init__(self, **settings):
        settings = {"queue": "fifo", "silent_after": SILENT_AFTER_S} | settings
        self.now_s = 1000.0
        self.journal = MemoryJournal()
        self.hosts = {}
        self.starts = []  # A job's id for each process that has started.
        self.stops = []  # The same, for each that has been told to stop.
        self.sent = []  # By the scheduler.
        self.drops = lambda send: False
        self.boot = "boot"
        self.epoch = 0
        self.witnessed = self.witnessed_roster = None
        self._config = SchedulerSettings(**settings).config()
        self._numbers = count(1)
        self._events = deque()
        self.restart()

    def restart(self, notice=None, *, run=True):
        surroundings = Surroundings(
            secret=b"secret",
            run=str(next(self._numbers)),
            machine="head",
            boot=self.boot,
            notice=notice,
            witnessed=self.witnessed,
            witnessed_roster=self.witnessed_roster,
            epoch=self.epoch,
        )
        recovered = without_future_dates(self.journal.recover(), self.now_s)
        self.core = SchedulerCore(self._config, recovered, self.journal, self.now_s, surroundings)
        if run:
            self.post(SCHEDULER, LinkUp(10))
            self.run(0.1)

    def roll_back(self, backup, notice=RESTORED, *, keeps_witness=True, run=True):
        self.journal.restore(backup)
        if not keeps_witness:
            self.witnessed = self.witnessed_roster = None
        self.restart(notice, run=run)

    def add_host(self, name, gpus=1, **options):
        self.hosts[name] = BenchHost(name, gpus, **options)
        self.run(0.1)
        return self.hosts[name]

    def post(self, name, *events):
        """Step a node, and then every node that it sends to, until all is quiet."""
        self._events.append((name, events))
        while self._events:
            name, events = self._events.popleft()
            if name == SCHEDULER:
                self._step_scheduler(events)
            else:
                self._step_host(self.hosts[name], events)

    def run(self, for_s):
        """Let time pass, and step every node at least twice meanwhile."""
        until_s = self.now_s + for_s
        while self.now_s < until_s:
            self.now_s += min(for_s / 2, 0.5)
            for name in (*self.hosts, SCHEDULER):
                self.post(name)

    def _step_scheduler(self, events):
        effects = self.core.step(events, self.now_s)
        self.journal.commit(effects.persist)
        if witnessed := self.core.recovery.witnessed():
            self.witnessed, self.witnessed_roster = witnessed, self.core.state.roster
        self.sent += effects.send
        for send in effects.send:
            for host in self.hosts.values():
                is_addressed = send.dst in (host.name, EVERYONE)
                if is_addressed and not host.is_cut_off and not self.drops(send):
                    self._events.append((host.name, [_frame(SCHEDULER, "scheduler", send)]))

    def _step_host(self, host, events):
        effects = host.core.step(events, self.now_s)
        host.ledger.commit(effects.persist)
        for action in effects.act:
            if event := self._act(host, action):
                self._events.append((host.name, [event]))
        if effects.send and not host.is_cut_off:
            sent = [_frame(host.name, "host", send) for send in effects.send]
            self._events.append((SCHEDULER, sent))
        if effects.wake_at_s <= self.now_s:
            self._events.append((host.name, ()))

    def _act(self, host, action):
        match action:
            case records.StartJob(lease=lease) if lease.gang and host.is_ready:
                return records.RankReady(number=lease.number, port=7000)
            case records.StartJob(lease=lease) if lease.is_gated():
                return None
            case records.StartJob(lease=lease) | records.UpdateGate(lease=lease, go=True):
                self.starts.append(lease.job_id)
                host.running[lease.job_id] = lease.number
                return records.JobStarted(number=lease.number, start=Start())
            case records.StopJob(lease=lease):
                self.stops.append(lease.job_id)
                started = host.running.pop(lease.job_id, None)
                outcome = STOPPED if started else STOPPED._replace(start=None, run_s=None)
                return records.JobExited(number=lease.number, outcome=outcome)
        return None

    def end(self, job_id, outcome=SUCCESS):
        for host in [host for host in self.hosts.values() if job_id in host.running]:
            number = host.running.pop(job_id)
            self.post(host.name, records.JobExited(number=number, outcome=outcome))
        self.run(0.1)

    def ask(self, body, user="ann", role="user"):
        """Send a request, and return its number for `answer_to`."""
        ref = next(self._numbers)
        self.post(SCHEDULER, from_user(body, user, role)._replace(ref=ref))
        return ref

    def answer_to(self, ref):
        return next((send.body for send in self.sent if send.ref == ref), None)

    def answer(self, body, **sender):
        return self.answer_to(self.ask(body, **sender))

    def request(self, key=None, age_s=0.0, **spec):
        spec = JobSpec(argv=(b"true",), **spec)
        return frames.JobRequest(key=key or f"key {next(self._numbers)}", spec=spec, age_s=age_s)

    def submit(self, user="ann", **options):
        job_id = self.answer(self.request(**options), user=user).job_id
        self.run(0.1)
        return job_id

    def show(self, job_id):
        """Return the job as its owner sees it, or the refusal."""
        listed = self.answer(asking.ListJobs(selection=only(job_id)))
        return listed.jobs[0] if isinstance(listed, asking.JobList) else listed

    def states(self, *job_ids):
        return ["held" if job.held else job.state for job in map(self.show, job_ids)]

    def report(self):
        return self.answer(asking.ListHosts()).recovery


def only(job_id):
    return Selection(ranges=((job_id, job_id),))


def _frame(src, role, send):
    return Frame(src=src, role=role, dst=send.dst, body=send.body, path=(10,), ref=send.ref)
