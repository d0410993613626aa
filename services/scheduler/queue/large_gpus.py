"""Tells when a GPU should be kept free for jobs that cannot use any other.

Most jobs can run on any GPU. Some have a **restriction**, which is a least size or a model. Another
job is asked to take a slower GPU only if the faster one is among the last that meet a restriction,
and jobs with it are waiting or are likely to come while that job runs. It is never asked to wait.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from gpubus.messages.hosts import Gpu
from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.free import is_wanted
from gpubus.services.scheduler.capacity.placement import Place
from gpubus.services.scheduler.capacity.pool import Pool
from gpubus.services.scheduler.capacity.shape import PLAIN, Resources, Shape
from gpubus.services.scheduler.queue.job_queue import JobQueue
from gpubus.services.scheduler.queue.quotas import Quotas

ARRIVALS_KEPT = 6  # For each restriction.
MOST_RESTRICTIONS = 32
LIKELY_ARRIVALS = 0.7  # If so many are expected, the chance of at least one is a half.
_ANY_NUMBER = 2**20  # Of ranks, in a shape that counts all the free GPUs of each host.

# Why GPUs are kept free: the jobs that need them are in the queue, or are only expected.
WhyKept = Literal["waiting", "likely"]


class _Arrivals(NamedTuple):
    """The last jobs that had one restriction."""

    times_s: tuple[float, ...]
    gpus: int  # How many the last of them wanted.


class LargeGpus:
    """Remembers when jobs with restrictions have come."""

    def __init__(self, queue: JobQueue, pool: Pool, quotas: Quotas) -> None:
        self._queue = queue
        self._pool = pool
        self._quotas = quotas
        self._arrivals: OrderedDict[Resources, _Arrivals] = OrderedDict()

    def on_submitted(self, job: Job) -> None:
        spec = job.spec
        restriction = _restriction(spec.gpu_memory_bytes, spec.min_gpu_memory_bytes, spec.gpu_model)
        if restriction is None:
            return
        before = self._arrivals.pop(restriction, None)
        # A sweep counts as one arrival.
        is_repeat = before and job.sweep not in (None, job.id)
        times_s = before.times_s if before else ()
        if not is_repeat:
            times_s = tuple(sorted((*times_s, job.submitted_at))[-ARRIVALS_KEPT:])
        self._arrivals[restriction] = _Arrivals(times_s, spec.total_gpus())
        if len(self._arrivals) > MOST_RESTRICTIONS:
            self._arrivals.popitem(last=False)

    def why_kept(
        self,
        faster: Sequence[Place],
        slower: Sequence[Place],
        *,
        run_s: float,
        slowdown: float,
        now_s: float,
    ) -> WhyKept | None:
        """Return why a job should leave the `faster` GPUs free and take the `slower`, if it should.

        The job would run for `run_s` on the first, and `slowdown` times as long on the second.
        """
        for restriction, arrivals in self._arrivals.items():
            taken = sum(is_wanted(gpu, restriction) for gpu in _gpus_at(faster))
            if not taken or any(is_wanted(gpu, restriction) for gpu in _gpus_at(slower)):
                continue
            waiting = self._gpus_awaited(restriction, faster)
            is_likely = _is_worth_keeping(arrivals, run_s, slowdown, now_s)
            wanted = waiting + (arrivals.gpus if is_likely else 0)
            if wanted and self._free_gpus(restriction) - taken < wanted:
                return "waiting" if waiting else "likely"
        return None

    def _gpus_awaited(self, restriction: Resources, places: Sequence[Place]) -> int:
        """Return how many GPUs such waiting jobs want, of the jobs that could go to those hosts."""
        gpus = 0
        for shape, lanes in self._queue.shapes.items():
            if shape.resources is PLAIN or _restriction_of(shape) != restriction:
                continue
            if any(place.host.suits(shape) for place in places):
                each = self._pool.gpu_count(shape)
                allowed = (lane for lane in lanes if self._quotas.may_have(lane.key.user, each))
                gpus += shape.total_gpus() * sum(len(lane.entries) for lane in allowed)
        return gpus

    def _free_gpus(self, restriction: Resources) -> int:
        one_each = Shape(gpus=1, nodes=_ANY_NUMBER, gang="ranks", resources=restriction)
        return sum(offer.ranks for offer in self._pool.best_offers(one_each))


def _restriction(share_bytes: int, least_bytes: int, model: str) -> Resources | None:
    size_bytes = max(share_bytes, least_bytes)
    if not size_bytes and not model:
        return None
    return Resources(min_gpu_memory_bytes=size_bytes, gpu_model=model)


def _restriction_of(shape: Shape) -> Resources | None:
    asked = shape.resources
    return _restriction(asked.gpu_memory_bytes, asked.min_gpu_memory_bytes, asked.gpu_model)


def _gpus_at(places: Sequence[Place]) -> Iterator[Gpu]:
    return (place.host.free.gpus[index] for place in places for index in place.gpus)


def _is_worth_keeping(arrivals: _Arrivals, run_s: float, slowdown: float, now_s: float) -> bool:
    """Whether such jobs are likely to come, and would lose more time than this job gains.

    Each that came would wait for half of the run, on average. The rate counts the time since the
    last arrival too, so it falls by itself once such jobs stop coming.
    """
    span_s = max(now_s - arrivals.times_s[0], 1.0)
    expected = (len(arrivals.times_s) - 1) * run_s / span_s
    return expected >= max(LIKELY_ARRIVALS, 2 * (slowdown - 1))
