"""A scheduler's core and its real journal, with no clock and no socket."""

from itertools import count

from gpubus.home.settings import SchedulerSettings
from gpubus.messages import asking, frames
from gpubus.messages.frames import Frame
from gpubus.messages.hosts import Gpu, Inventory
from gpubus.messages.jobs import Selection
from gpubus.messages.levels import LEVEL
from gpubus.messages.outcomes import Outcome, Start
from gpubus.messages.specs import JobSpec
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.services.scheduler.journal.sqlite import Journal

SUCCESS = Outcome(cause="exited", exit_code=0, start=Start(), run_s=0.0)
FAILURE = SUCCESS._replace(exit_code=1)
STOPPED = SUCCESS._replace(cause="cancelled")
GIB = 2**30
_REFS = count(1)  # The scheduler takes a command with an earlier one's ref for a resend.


def inventory(gpus, **fields):
    gpus = tuple(Gpu(index=index) for index in range(gpus)) if isinstance(gpus, int) else gpus
    return Inventory(
        machine="machine", boot="boot", ledger="ledger", vlan=10, gpus=gpus, level=LEVEL
    )._replace(**fields)


def gpus_of_sizes(*sizes_gib):
    return tuple(
        Gpu(index=n, uuid=None, model=f"Card {size}", memory_bytes=size * GIB)
        for n, size in enumerate(sizes_gib)
    )


def from_host(name, body):
    return Frame(src=name, role="host", dst="scheduler", body=body, path=(10,))


def from_user(body, user="ann", role="user", vlan=10):
    ref = next(_REFS) if isinstance(body, asking.CancelJobs | asking.UpdateJobs) else 1
    return Frame(src=f"{user}/1", role=role, dst="scheduler", body=body, path=(vlan,), ref=ref)


def bodies(effects, kind):
    return [send.body for send in effects.send if isinstance(send.body, kind)]


class SchedulerBench:
    """Steps the core by hand, commits what it decides, and checks its invariants each time."""

    def __init__(self, path, **settings):
        self.now_s = 1000.0
        self.grants = []  # Every one sent to a host, resends included.
        settings = {"queue": "fifo", "placement": "least-loaded"} | settings
        self._path = path
        self._config = SchedulerSettings(**settings).config()
        self._keys = count()
        self._inventories = {}
        self._start()

    def _start(self):
        self.journal = Journal(self._path)
        self.core = SchedulerCore(self._config, self.journal.recover(), self.journal, self.now_s)

    def restart(self):
        self.journal.close()
        self._start()

    def reconfigure(self, **changes):
        """Restart with other fields of the config, such as those that no setting reaches."""
        self._config = self._config._replace(**changes)
        self.restart()

    def step(self, *events, after_s=0.0):
        self.now_s += after_s
        effects = self.core.step(events, self.now_s)
        self.journal.commit(effects.persist)
        sent = [send for send in effects.send if isinstance(send.body, frames.LeaseGrant)]
        self.grants += [send.body for send in sent if send.dst == send.body.lease.host]
        self._check_invariants()
        return effects

    def _check_invariants(self):
        state = self.core.state
        leases = [lease for job in state.jobs.values() for lease in job.open_leases()]
        present = [lease for lease in leases if not lease.after]
        for host in state.hosts.values():
            for gpu in host.inventory.gpus:
                size = gpu.memory_bytes or 1
                here = [e for e in present if e.host == host.name and gpu.index in e.gpus]
                assert sum(e.gpu_memory_bytes or size for e in here) <= size, "it is double-booked"
        assert len(leases) == sum(len(host.leases) for host in state.hosts.values())
        assert len(state.backlog) == sum(job.state == "queued" for job in state.jobs.values())
        assert [job.id for job in self.journal.recover().unfinished] == list(state.jobs)

    def beacon(self, name, gpus=None, use=(), leases=(), **fields):
        """Send a host's beacon, and let the pause that follows a first beacon pass."""
        if gpus is not None:
            self._inventories[name] = inventory(gpus, **fields)
        beacon = frames.Beacon(inventory=self._inventories[name], use=use, leases=leases)
        effects = self.step(from_host(name, beacon))
        effects += self.step(after_s=0.01)
        return effects

    def request(self, user="ann", key=None, env=b"A=1", on_vlan=10, **spec):
        body = frames.JobRequest(
            key=key or str(next(self._keys)), spec=JobSpec(argv=(b"true",), **spec), env=env
        )
        return from_user(body, user, vlan=on_vlan)

    def answer(self, frame):
        (send,) = [send for send in self.step(frame).send if send.ref]
        return send.body

    def submit(self, **options):
        return self.answer(self.request(**options)).job_id

    def show(self, job_id):
        return self.answer(
            from_user(asking.ListJobs(selection=Selection(ranges=((job_id, job_id),))))
        ).jobs[0]

    def cancel(self, job_id, **sender):
        return self.step(
            from_user(asking.CancelJobs(selection=Selection(ranges=((job_id, job_id),))), **sender)
        )

    def done_frame(self, job_id, outcome=SUCCESS, age_s=0.0):
        grant = next(grant for grant in reversed(self.grants) if grant.job_id == job_id)
        done = frames.JobDone(
            job_id=job_id, user=grant.user, number=grant.lease.number, outcome=outcome, age_s=age_s
        )
        return from_host(grant.lease.host, done)

    def done(self, job_id, outcome=SUCCESS):
        return self.step(self.done_frame(job_id, outcome))

    def running(self):
        return [job.id for job in self.core.state.jobs.values() if job.state == "running"]

    def ran(self, run_s, **options):
        """Run one job to its end, so that the scheduler learns its run time."""
        job_id = self.submit(**options)
        self.step(self.done_frame(job_id, SUCCESS._replace(run_s=run_s)), after_s=run_s)

    def update(self, *job_ids, user="ann", **changes):
        selection = Selection(ranges=tuple((n, n) for n in job_ids))
        return self.answer(from_user(asking.UpdateJobs(selection=selection, **changes), user))

    def sweep(self, total, user="ann", **spec):
        requests = [self.request(user, **spec) for _ in range(total)]
        first_key = requests[0].body.key
        effects = self.step(*(r._replace(body=r.body._replace(sweep=first_key)) for r in requests))
        return [accepted.job_id for accepted in bodies(effects, asking.Accepted)]
