"""Every queue order, by the name that `model/choices.py` offers."""

from gpubus.model.choices import SchedulerConfig
from gpubus.services.scheduler.queue.orders.auto import Auto
from gpubus.services.scheduler.queue.orders.base import Backfill, Fifo, QueueOrder, ShortestFirst
from gpubus.services.scheduler.queue.orders.fair import Fair
from gpubus.services.scheduler.queue.orders.pausing import AutoWithPauses

QUEUE_ORDERS: dict[str, type[QueueOrder]] = {
    "auto": Auto,
    "fifo": Fifo,
    "sjf": ShortestFirst,
    "backfill": Backfill,
    "fair": Fair,
}


def order_class(config: SchedulerConfig) -> type[QueueOrder]:
    pauses = config.pause_long_jobs and config.queue == "auto"
    return AutoWithPauses if pauses else QUEUE_ORDERS[config.queue]
