"""A JobClient that makes its own work: synthetic jobs, at random or scripted times."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from math import inf
from random import Random
from typing import NamedTuple

from gpubus.bus.calls import Call
from gpubus.messages.asking import WatchJobs
from gpubus.messages.frames import JobRequest, Refused
from gpubus.messages.limits import MAX_DURATION_S
from gpubus.messages.members import SCHEDULER
from gpubus.messages.records import to_plain
from gpubus.messages.specs import JobSpec
from gpubus.model.effects import Effects, Note, note, warning
from gpubus.model.overruns import late_result_warnings
from gpubus.model.synthetic_speeds import speeds_as_env
from gpubus.services.client.core import ClientCore, Watch
from gpubus.services.client.operations import WATCH_BATCH

RENEW_EVERY_S = 5.0
SYNTHETIC_COMMAND = (b"python", b"-m", b"gpubus.train.synthetic")
SYNTHETIC_NAME = "synthetic"


class JobKind(NamedTuple):
    """A synthetic job's name, what it asks of its GPUs, and how fast it is on them."""

    name: str = SYNTHETIC_NAME
    gpu_memory_bytes: int = 0  # This field and the next two are as in JobSpec.
    min_gpu_memory_bytes: int = 0
    gpu_model: str = ""
    speeds: Mapping[str, float] = {}  # By model, in lower case. With none, all are alike.


class Arrival(NamedTuple):
    """One synthetic job, and when it is submitted."""

    at_s: float  # From the start of the run.
    budget_s: float  # At speed 1.
    gpus: int
    kind: JobKind = JobKind()


class Workload(NamedTuple):
    """The settings of a client whose jobs arrive at random."""

    interarrival_mean_s: float
    duration_mean_s: float
    gpus: int
    max_jobs: int  # 0 is unlimited.
    start_s: float | None  # If None, the first job comes at random within the first second.
    kind: JobKind = JobKind()


def poisson_arrivals(workload: Workload, seed: int, name: str) -> Iterator[Arrival]:
    """Yield arrivals whose gaps and budgets are exponentially distributed.

    Each kind of draw has a random stream of its own, so changing one setting moves no other.
    """
    start, gaps, budgets = (Random(f"{seed}/{name}/{kind}") for kind in ("start", "gap", "budget"))
    at_s = start.random() if workload.start_s is None else workload.start_s
    for _ in range(workload.max_jobs) if workload.max_jobs else count():
        budget_s = budgets.expovariate(1 / workload.duration_mean_s)
        yield Arrival(at_s=at_s, budget_s=budget_s, gpus=workload.gpus, kind=workload.kind)
        at_s += gaps.expovariate(1 / workload.interarrival_mean_s)


class GeneratorCore:
    """Submits a job at each arrival, and notes how long each took, from sending to hearing its end.

    `link_s` is the most that the network can add to the time that a job is seen to take.
    """

    def __init__(
        self, client: ClientCore, arrivals: Iterator[Arrival], start_s: float, link_s: float = 0.0
    ) -> None:
        self.finished = False
        self._client = client
        self._arrivals = arrivals
        self._start_s = start_s
        self._link_s = link_s
        self._next = next(arrivals, None)
        self._sent = self._completed = 0
        self._total_jct_s = self._max_jct_s = self._total_wait_s = 0.0
        self._requests: dict[
            Call, int
        ] = {}  # Each has its unit, which is its number among our jobs.
        self._watches: dict[Watch, int] = {}
        self._renewals: list[Call] = []
        self._renew_at_s = inf
        self._epoch = 0  # The client's epoch at the last renewal.

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = Effects()
        while self._next and now_s >= self._start_s + self._next.at_s:
            effects.notes.append(self._submit(self._next))
            self._next = next(self._arrivals, None)
        effects += self._client.step(events, now_s)
        for news in self._client.news:
            if isinstance(news, Call) and news in self._requests:
                effects.notes.append(self._on_answer(news, now_s))
            elif isinstance(news, Watch) and news in self._watches:
                effects.notes += self._on_end(news)
        if self._watches:
            effects += self._keep_watching(now_s)
        if self._next:
            effects.wake_at_s = min(effects.wake_at_s, self._start_s + self._next.at_s)
        elif not self._requests and not self._watches:
            effects.notes += self.report()
        return effects

    def has_more(self) -> bool:
        """Tell whether any job is yet to be sent."""
        return self._next is not None

    def report(self) -> list[Note]:
        """Return the note with the run's statistics. Only the first call has it."""
        if self.finished:
            return []
        self.finished = True
        completed = self._completed
        figures = {
            "mean_jct_s": self._total_jct_s / completed if completed else None,
            "max_jct_s": self._max_jct_s if completed else None,
            "mean_wait_s": self._total_wait_s / completed if completed else None,
        }
        return [note("statistics", submitted=self._sent, completed=completed, **figures)]

    def _submit(self, arrival: Arrival) -> Note:
        kind = arrival.kind
        spec = JobSpec(
            argv=SYNTHETIC_COMMAND,
            name=kind.name,
            gpus=arrival.gpus,
            gpu_memory_bytes=kind.gpu_memory_bytes,
            min_gpu_memory_bytes=kind.min_gpu_memory_bytes,
            gpu_model=kind.gpu_model,
            warm=True,
            wait_for_host=True,
            budget_s=arrival.budget_s,
            # The scheduler takes an estimate for the time on the job's fastest model.
            estimate_s=min(arrival.budget_s / max(kind.speeds.values(), default=1), MAX_DURATION_S),
        )
        self._sent += 1
        request = JobRequest(key=self._client.new_key(), spec=spec, env=speeds_as_env(kind.speeds))
        self._requests[self._client.ask(SCHEDULER, request, patience_s=inf)] = self._sent
        return note("task_sent", unit=self._sent, training_budget_s=arrival.budget_s)

    def _on_answer(self, call: Call, now_s: float) -> Note:
        unit = self._requests.pop(call)
        watches = self._client.made.get(call)
        if not watches:
            reason = call.answer.message if isinstance(call.answer, Refused) else None
            return warning("job_refused", unit=unit, reason=reason)
        if not self._watches:
            self._renewed(now_s)
        watch = watches[0]
        self._watches[watch] = unit
        return note("job_submitted", unit=unit, job=watch.job_id)

    def _on_end(self, watch: Watch) -> list[Note]:
        unit = self._watches.pop(watch)
        job = watch.ended
        jct_s = watch.jct_s
        assert job is not None and jct_s is not None
        fields: dict[str, object] = {
            "unit": unit,
            "job": job.id,
            "state": job.state,
            "jct_s": jct_s,
        }
        if job.state != "succeeded" or job.started_at is None:
            return [warning("task_recv", **fields, reason=job.reason)]
        wait_s = job.started_at - job.submitted_at
        self._completed += 1
        self._total_jct_s += jct_s
        self._total_wait_s += wait_s
        self._max_jct_s = max(self._max_jct_s, jct_s)
        fields |= {"host": job.leases[0].host, "wait_s": wait_s}
        work = job.outcome.work if job.outcome else None
        if not work:
            return [note("task_recv", **fields)]
        late = late_result_warnings(job.id, work, jct_s - wait_s, self._link_s)
        return [note("task_recv", **fields, **to_plain(work)), *late]

    def _renewed(self, now_s: float) -> None:
        self._renew_at_s = now_s + RENEW_EVERY_S
        self._epoch = self._client.epoch

    def _keep_watching(self, now_s: float) -> Effects:
        """Renew the oldest watches now and then, and all of them when the scheduler is new."""
        forgotten = self._epoch != self._client.epoch
        if now_s < self._renew_at_s and not forgotten:
            return Effects(wake_at_s=self._renew_at_s)
        self._renewed(now_s)
        for call in self._renewals:
            self._client.give_up(call)
        ids = [watch.job_id for watch in islice(self._watches, None if forgotten else WATCH_BATCH)]
        batches = (ids[at : at + WATCH_BATCH] for at in range(0, len(ids), WATCH_BATCH))
        self._renewals = [
            self._client.ask(SCHEDULER, WatchJobs(job_ids=tuple(b)), inf) for b in batches
        ]
        effects = self._client.step((), now_s)
        effects.wake_at_s = min(effects.wake_at_s, self._renew_at_s)
        return effects
