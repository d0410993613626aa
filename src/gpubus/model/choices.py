"""The scheduler's policies by name, for settings and flags. The first is the default."""

from math import inf
from typing import NamedTuple

QUEUE_ORDERS = ("fifo", "sjf")
PLACEMENTS = ("least-loaded", "round-robin", "first-fit", "best-fit")


class Policy(NamedTuple):
    queue: str
    placement: str
    max_queued: int
    silent_after_s: float
    lost_after_s: float
    keep_env_s: float
    keep_jobs_s: float = inf
    failover_term_s: float = 30.0
    gang_start_s: float = inf
    gang_vlans: tuple[tuple[int, ...], ...] = ()
    shared_paths: tuple[bytes, ...] = ()
