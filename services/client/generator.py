"""A JobClient that makes its own work: synthetic jobs, at random or scripted times."""

from collections.abc import Iterator, Sequence
from itertools import count
from math import inf
from random import Random
from typing import NamedTuple

from gpubus.messages.frames import JobRequest
from gpubus.messages.jobs import Job, JobSpec
from gpubus.model.effects import Effects, note, warning
from gpubus.model.errors import GpubusError
from gpubus.services.client import operations
from gpubus.services.client.core import ClientCore
from gpubus.services.client.operations import Operation

SYNTHETIC_COMMAND = (b"python", b"-m", b"gpubus.train.synthetic")


class Arrival(NamedTuple):
    at_s: float  # From the start of the run.
    budget_s: float
    gpus: int


class Workload(NamedTuple):
    interarrival_mean_s: float
    duration_mean_s: float
    gpus: int
    max_jobs: int  # 0 is unlimited.
    start_s: float | None  # None is uniform in the first second.


def poisson_arrivals(workload: Workload, seed: int, name: str) -> Iterator[Arrival]:
    """Each kind of draw has a stream of its own, so changing one setting moves no other."""
    start, gaps, budgets = (Random(f"{seed}/{name}/{kind}") for kind in ("start", "gap", "budget"))
    at_s = start.random() if workload.start_s is None else workload.start_s
    for _ in range(workload.max_jobs) if workload.max_jobs else count():
        yield Arrival(at_s, budgets.expovariate(1 / workload.duration_mean_s), workload.gpus)
        at_s += gaps.expovariate(1 / workload.interarrival_mean_s)


class GeneratorCore:
    def __init__(self, client: ClientCore, arrivals: Iterator[Arrival], start_s: float) -> None:
        self.submitted = 0
        self.jcts_s: list[float] = []
        self.waits_s: list[float] = []
        self._client, self._arrivals, self._start_s = client, arrivals, start_s
        self._next = next(arrivals, None)
        self._lives: dict[Operation[None], operations.Condition] = {}
        self._effects = Effects()
        self._reported = False

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        effects = self._effects = self._client.step(events, now_s)
        while self._next and now_s >= self._start_s + self._next.at_s:
            self._lives[self._live(self._next)] = lambda: True
            self._next = next(self._arrivals, None)
        for life, condition in list(self._lives.items()):
            if condition():
                if (waits_for := next(life, None)) is None:
                    del self._lives[life]
                else:
                    self._lives[life] = waits_for
        effects += self._client.step((), now_s)
        if self._next:
            effects.wake_at_s = min(effects.wake_at_s, self._start_s + self._next.at_s)
        elif not self._lives:
            effects += self.report()
        if self._lives:
            effects.wake_at_s = min(effects.wake_at_s, now_s + 1)
        return effects

    def report(self) -> Effects:
        """The statistics, once."""
        if self._reported:
            return Effects()
        self._reported = True
        statistics = note(
            "statistics",
            submitted=self.submitted,
            completed=len(self.jcts_s),
            mean_jct_s=_mean(self.jcts_s),
            max_jct_s=round(max(self.jcts_s), 3) if self.jcts_s else None,
            mean_wait_s=_mean(self.waits_s),
        )
        return Effects(notes=[statistics])

    def _live(self, arrival: Arrival) -> Operation[None]:
        """One job's life, from request to end."""
        spec = JobSpec(
            SYNTHETIC_COMMAND,
            name="synthetic",
            gpus=arrival.gpus,
            warm=True,
            wait_for_host=True,
            budget_s=arrival.budget_s,
        )
        request = JobRequest(self._client.new_key(), spec)
        try:
            (watch,) = yield from operations.submit(self._client, [request], patience_s=inf)
        except GpubusError as error:
            self._effects.notes.append(warning("job_refused", reason=str(error)))
            return
        self.submitted += 1
        budget_s = round(arrival.budget_s, 3)
        self._effects.notes.append(note("job_submitted", job=watch.job_id, budget_s=budget_s))
        (job,) = yield from operations.wait(self._client, [watch])
        self._record(job, watch.jct_s or 0.0)

    def _record(self, job: Job, jct_s: float) -> None:
        if job.state != "succeeded" or job.started_at is None:
            self._effects.notes.append(warning("job_failed", job=job.id, reason=job.reason))
            return
        self.jcts_s.append(jct_s)
        self.waits_s.append(job.started_at - job.submitted_at)
        self._effects.notes.append(
            note(
                "job_completed",
                job=job.id,
                host=job.leases[0].host,
                wait_s=round(self.waits_s[-1], 3),
                jct_s=round(jct_s, 3),
            )
        )


def _mean(values: list[float]) -> float | None:
    return round(sum(values) / len(values), 3) if values else None
