"""Lets a job pass the one whose turn it is, where the free GPUs suit it much better.

While jobs wait, GPUs come free one at a time, and the job whose turn it is has no choice of models.
So without this, what is known of the speeds would go unused just when the cluster is busiest. The
queue order says which jobs may swap, and only `auto` allows any.
"""

from collections.abc import Sequence

from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.queue.lanes import Lane
from gpubus.services.scheduler.queue.walk import Stop
from gpubus.services.scheduler.state.cluster import ClusterState

LANES_SEARCHED = 8
OFFERS_SEARCHED = 32
LEAST_ADVANTAGE = 1.3


def better_suited_lane(
    state: ClusterState, stop: Stop, offers: Sequence[Offer], now_s: float
) -> Lane | None:
    """Return a later lane of the stop's shape whose head should get the offered GPUs, if any."""
    if stop.position is None:
        return None
    later = [
        lane
        for lane in stop.lanes[stop.position + 1 : stop.position + 1 + LANES_SEARCHED]
        if lane.key.priority == stop.lane.key.priority
        and state.queue.order.may_swap(stop.lane, lane)
    ]
    if not later:
        return None
    free = state.pool.with_free_gpus
    models = {model for offer in offers[:OFFERS_SEARCHED] for model in free[offer.host]}

    def speed_of(lane: Lane) -> float:
        return max(map(state.speeds.of(lane.head).hoped_speed_on, models))

    def cost_of(lane: Lane) -> float:
        # Speed counts twice: a slow job ends late itself, and keeps the GPU from the rest longer.
        return state.predictor.predict_s(lane.head, now_s) / speed_of(lane) ** 2

    least_speed = LEAST_ADVANTAGE * speed_of(stop.lane)
    if least_speed > 1:
        return None
    best = min((lane for lane in later if speed_of(lane) >= least_speed), key=cost_of, default=None)
    return best if best and cost_of(best) <= cost_of(stop.lane) else None
