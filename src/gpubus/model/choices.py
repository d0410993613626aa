"""The scheduler's policies by name, for settings and flags. The first is the default."""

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
