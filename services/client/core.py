"""A client's core: sends requests until they are answered, and tracks jobs to their end.

The scheduler tells a client when a job that it watches is granted and when it ends. Those notices
can be lost, and a restarted scheduler has forgotten who watches what. So a watch goes **stale**
after a while, or when the scheduler restarts, and whoever waits for the job then renews it.
"""

from collections.abc import Sequence
from itertools import count
from math import inf
from weakref import WeakKeyDictionary

from gpubus.bus.calls import RESEND_S, Call, Caller
from gpubus.messages.asking import Accepted, JobEnded, JobList
from gpubus.messages.frames import Frame, JobRequest, LeaseGrant
from gpubus.messages.jobs import FINAL_STATES, Build, Job, Lease
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import Effects


class Watch:
    """One job, as far as this client has heard."""

    def __init__(self, job_id: int) -> None:
        self.job_id = job_id
        self.attempt = 0
        self.leases: tuple[Lease, ...] = ()
        self.builds: tuple[Build, ...] = ()
        self.is_queued = True  # Even with `leases`, which a host may have handed back.
        self.is_elastic = False
        self.ended: Job | None = None
        self.renew_at_s = -inf  # When the watch goes stale.
        self.epoch = 0  # The core's epoch at the last renewal. A new scheduler changes that.
        self.sent_s: float | None = None  # Only this client's own jobs have this.
        self.left_out: tuple[str, ...] = ()  # The hosts that cannot see the job's folder.
        self.jct_s: float | None = None  # From request sent to end heard, on this client's clock.

    def granted(self, attempt: int, leases: tuple[Lease, ...], spec: JobSpec) -> None:
        """Take note of a grant, unless a newer one or the same one is known already."""
        is_known = attempt == self.attempt and self.leases[: len(leases)] == leases
        if leases and attempt >= self.attempt and not is_known:
            self.attempt = attempt
            self.leases = leases
            self.is_elastic = spec.max_nodes > 0


class ClientCore(Caller):
    """A Caller that also keeps a Watch for each unfinished job that it has been asked about."""

    def __init__(self, nonce: str, patience_s: float, *, quiet: bool = False) -> None:
        """`nonce` must be unique to this client: its requests' idempotency keys start with it."""
        super().__init__(patience_s)
        self.news: list[Call | Watch] = []  # The calls answered and jobs ended in the last step.
        self.made = WeakKeyDictionary[Call, list[Watch]]()  # The jobs that each JobRequest became.
        self.quiet = quiet  # A quiet client follows no output, and so is not sent grants.
        self.level = 0  # The scheduler's, as its last listing gave it.
        self._nonce = nonce
        self._keys = count(1)
        self._watches: dict[int, Watch] = {}

    def new_key(self) -> str:
        """Return a new idempotency key. However often a request is resent, it makes one job."""
        return f"{self._nonce}-{next(self._keys)}"

    def watch(self, job_id: int) -> Watch:
        return self._watches.setdefault(job_id, Watch(job_id))

    def watch_from(self, job: Job) -> Watch:
        """Return the watch of a listed job. The listing may already say how the job ended."""
        watch = self.watch(job.id)
        self.learn(job)
        return watch

    def adopt(self, watch: Watch) -> Watch:
        """Return this core's own watch of the same job, which another client may have submitted."""
        return watch if watch.ended else self.watch(watch.job_id)

    def learn(self, job: Job) -> None:
        """Bring the job's watch up to date with its record, if the job is being watched."""
        watch = self._watches.get(job.id)
        if watch is None:
            return
        watch.builds = job.builds
        watch.is_queued = not job.leases
        watch.granted(job.attempts, job.leases, job.spec)
        if job.state in FINAL_STATES:
            watch.ended = job
            self.news.append(watch)
            del self._watches[job.id]
            if watch.sent_s is not None:
                watch.jct_s = self.now_s - watch.sent_s

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        self.news = []
        return super().step(events, now_s)

    def on_notice(self, frame: Frame) -> None:
        match body := frame.body:
            case LeaseGrant() if body.job_id in self._watches:
                watch = self._watches[body.job_id]
                watch.builds = body.builds
                watch.is_queued = body.is_handed_back
                watch.granted(body.attempt, body.peers or (body.lease,), body.spec)
            case JobEnded(job=job):
                self.learn(job)

    def on_answer(self, call: Call) -> None:
        self.news.append(call)
        if isinstance(call.answer, JobList):
            self.level = max(call.answer.level, call.answer.full_level)
        if isinstance(call.answer, Accepted) and isinstance(call.send.body, JobRequest):
            accepted = call.answer
            self.made[call] = [
                self.watch(accepted.job_id + n) for n in range(1 + accepted.siblings)
            ]
            for watch in self.made[call]:
                watch.sent_s = call.first_sent_s
                watch.left_out = accepted.left_out
                self.renewed(watch)

    def renewed(self, watch: Watch) -> None:
        """Take note that the scheduler has just agreed to tell us of this job."""
        watch.epoch = self.epoch
        watch.renew_at_s = self.now_s + 2 * RESEND_S

    def is_stale(self, watch: Watch) -> bool:
        return watch.epoch != self.epoch or self.now_s >= watch.renew_at_s
