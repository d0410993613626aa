"""The scheduler's policies by name, for settings and flags. The first is the default."""

from math import inf
from typing import NamedTuple

QUEUE_ORDERS = ("auto", "fifo", "sjf", "backfill", "fair")
PLACEMENTS = ("pack", "least-loaded", "round-robin", "first-fit", "best-fit")


class Allowance(NamedTuple):
    """What one user is entitled to."""

    weight: float = 1.0
    max_gpus: float = inf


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
    allowances: tuple[tuple[str, Allowance], ...] = ()
    allowance: Allowance = Allowance()  # Of everyone else.
    half_life_s: float = 7 * 86400.0
    prefer_own_vlan: bool = False
    owned_vlans: tuple[int, ...] = ()
    grant_ahead_s: float = 0.0
