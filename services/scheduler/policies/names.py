"""Every policy, by the name that `model.choices` offers."""

from gpubus.services.scheduler.policies.auto import Auto
from gpubus.services.scheduler.policies.fair import Fair
from gpubus.services.scheduler.policies.orders import Backfill, QueueOrder, ShortestFirst
from gpubus.services.scheduler.policies.packing import Pack
from gpubus.services.scheduler.policies.placements import (
    BestFit,
    LeastLoaded,
    PlacementRule,
    RoundRobin,
)

QUEUE_ORDERS: dict[str, type[QueueOrder]] = {
    "auto": Auto,
    "fifo": QueueOrder,
    "sjf": ShortestFirst,
    "backfill": Backfill,
    "fair": Fair,
}
PLACEMENTS: dict[str, type[PlacementRule]] = {
    "pack": Pack,
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
    "first-fit": PlacementRule,
    "best-fit": BestFit,
}
