"""The random jobs that a fault trial's laptop submits."""

from random import Random

from gpubus.messages.specs import JobSpec
from gpubus.sim.machine import BROKEN, FLAKY

GPU_BYTES = 24 * 2**30
BURST_JOBS = 95
FUTURE_HOST = "future"  # It never joins.


def some_spec(dice: Random, slots: list[int], earlier_ids: list[int]) -> JobSpec:
    """Return a job that may share a GPU, wait for an earlier one, run again or be a gang."""
    spec = JobSpec(
        argv=dice.choice(((b"train",), (b"train",), FLAKY)),
        wait_for_host=True,
        grace_s=dice.choice((0, 6, 6)),
        estimate_s=dice.uniform(0, 25),
        failover=dice.random() < 0.4,
        retries=dice.choice((0, 0, 1, 2)),
        preemptible=dice.random() < 0.5,
        priority=dice.choice((-1, 0, 0, 1)),
        gpu_memory_bytes=dice.choice((0, 0, GPU_BYTES // 3, GPU_BYTES // 2)),
        notify=dice.random() < 0.4,
    )
    if spec.notify and dice.random() < 0.1:
        spec = spec._replace(host=FUTURE_HOST)
    if earlier_ids and dice.random() < 0.3:
        job_id = dice.choice(earlier_ids)
        awaited = ((job_id, job_id),)
        spec = dice.choice((spec._replace(after=awaited), spec._replace(after_any=awaited)))
    by_nodes = spec._replace(gang="nodes", nodes=dice.randint(1, len(slots)))
    by_ranks = spec._replace(gang="ranks", nodes=dice.randint(1, sum(slots)))
    elastic = by_ranks._replace(
        nodes=by_ranks.nodes // 2 or 1, max_nodes=sum(slots), failover=False
    )
    return dice.choice((spec, spec, spec, spec, by_nodes, by_ranks, elastic))


def short_specs(dice: Random, snapshot: bytes | None) -> list[JobSpec]:
    """Return a burst of jobs short enough to be granted ahead. A few are slow, and some fail."""
    spec = JobSpec(
        argv=(b"train",),
        wait_for_host=True,
        snapshot=dice.choice((None, snapshot)),
        retries=dice.choice((0, 1)),
        max_parallel=dice.choice((0, 0, 5)),
    )
    return [
        spec._replace(
            argv=FLAKY if dice.random() < 0.1 else spec.argv,
            estimate_s=dice.uniform(0, 0.4) if dice.random() < 0.98 else 7,
        )
        for _ in range(BURST_JOBS)
    ]


def has_environments(seed: int) -> bool:
    """Return whether the seed's jobs have requirements. No other choice goes by elevenths."""
    return seed % 11 < 3


def some_requirements(dice: Random) -> bytes | None:
    """Return a job's requirements file, if it is to have one. A few cannot be installed."""
    return dice.choice((None, None, b"one.txt", b"one.txt", b"one.txt", b"other.txt", BROKEN))
