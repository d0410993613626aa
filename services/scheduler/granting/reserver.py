"""Says which of the jobs that must wait get a reservation, and of which kind."""

from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.granting.backfill import reserve_and_lend, reserve_in_time
from gpubus.services.scheduler.granting.reservations import (
    Reservation,
    reserve_everything,
    reserve_nearest,
)
from gpubus.services.scheduler.queue.lanes import Lane
from gpubus.services.scheduler.state.cluster import ClusterState


class Reserver:
    """Makes one walk's reservations, and adds them to those of its pass.

    An order may give a waiting job no reservation, so that others can pass it. Only jobs of the
    same priority may. So the reservation is **put off** until the walk reaches a lower priority.
    """

    def __init__(
        self, state: ClusterState, of_pass: list[Reservation], vlan: int | None, now_s: float
    ) -> None:
        self._state = state
        self._of_pass = of_pass
        self._vlan = vlan
        self._now_s = now_s
        self._of_walk: list[Reservation] = []
        self._put_off: list[Lane] = []  # All of one priority.

    def put_off(self, lane: Lane) -> None:
        self._put_off.append(lane)

    def on_priority_reached(self, priority: int) -> None:
        if self._put_off and priority < self._put_off[0].key.priority:
            self.reserve_those_put_off()

    def reserve_those_put_off(self) -> None:
        for lane in self._put_off:
            self.reserve(lane)
        self._put_off = []

    def reserve(self, lane: Lane) -> None:
        """Reserve room for the lane's head, if that is worth waiting for.

        Unless the order is strict, a job gets none if the walk has reserved a host that it could
        use. Only the first of the jobs that compete for a host is thus protected.
        """
        shape = self._state.health.steering.shape_for(lane.head, lane.key.shape)
        if not self._state.queue.order.is_strict and self._has_reserved_a_host_for(shape):
            return
        if self._state.pool.is_worth_waiting_for(shape, self._vlan):
            reservation = self._reservation_for(lane, shape)
            self._of_walk.append(reservation)
            self._of_pass.append(reservation)

    def _has_reserved_a_host_for(self, shape: Shape) -> bool:
        prospects = self._state.pool.prospects(shape)
        reserved = (host for each in self._of_walk for host in each.hosts)
        return any(host in prospects and prospects[host].ranks for host in reserved)

    def _reservation_for(self, lane: Lane, shape: Shape) -> Reservation:
        """Return the kind of reservation that the queue order asks for."""
        state, order = self._state, self._state.queue.order
        job_id = lane.head.id
        if order.is_strict:
            return reserve_everything(job_id, shape, state.pool, self._vlan)
        if order.backfills:
            return reserve_in_time(job_id, shape, state.pool, self._vlan, state.jobs, self._now_s)
        if self._vlan is None and order.lends(lane):
            return reserve_and_lend(job_id, shape, state.pool, state.jobs, self._now_s)
        return reserve_nearest(job_id, shape, state.pool, self._vlan)
