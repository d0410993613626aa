"""The granting cycle: decides which waiting jobs start now.

The cycle takes one **action** at a time. An action starts one job, or preempts others for one. Any
action can change what is free and who is next, so after each the cycle begins again from the front
of the queue. It ends when it finds no action. Beginning again is cheap, because the pool caches the
hosts' offers and the queue shows only the first job of each shape.

Jobs that need a GPU and jobs that need none are two queues, and neither holds up the other. Each
gets a **pass** in search of an action, the GPU jobs first. A pass has these steps:

1. Start a job for which others were preempted, if they have gone.
2. Stop if every free GPU is reserved, and there is nobody to preempt.
3. On each owned VLAN, walk the jobs of its owners, who choose before anyone borrows.
4. Walk everyone's jobs, on all the hosts.
5. Preempt for the owners who hoped to borrow elsewhere in step 4, and could not.

A **walk** takes the jobs in the queue's order. It skips a job whose user is at their limit. It
starts a job that fits, or else preempts for it if it can. Otherwise the job must wait, and the
queue order says whether it gets a **reservation**, which keeps room from the jobs behind it.
A later job may still **backfill**: take reserved room that it is expected to leave in time. See
`backfill.py`. `place_choice.py` says where a job starts, and `reserver.py` what is reserved.

A walk does not visit every job. If the first job of a shape does not fit, the others are visited
only if they might backfill, or if that job is barred from a host that has room because jobs like
it fail there; see `queue/walk.py` and `health/steering.py`.

Under `pause_long_jobs`, a job that cannot preempt may yet pause others; see `pauses.py`.

Each pass works out its reservations afresh. Only an eviction's lasts, until its victims have gone.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.model.effects import Effects
from gpubus.services.scheduler.capacity.placement import place
from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.granting.better_suited import better_suited_lane
from gpubus.services.scheduler.granting.model_choice import ModelChooser
from gpubus.services.scheduler.granting.pauses import Pauses
from gpubus.services.scheduler.granting.place_choice import PlaceChooser
from gpubus.services.scheduler.granting.preemption import Evictions
from gpubus.services.scheduler.granting.reservations import Reservation
from gpubus.services.scheduler.granting.reserver import Reserver
from gpubus.services.scheduler.queue.lanes import Lane, LaneKey
from gpubus.services.scheduler.queue.orders.pausing import AutoWithPauses
from gpubus.services.scheduler.queue.walk import Stop, Walk
from gpubus.services.scheduler.state import user_limits
from gpubus.services.scheduler.state.cluster import ClusterState


class GrantingCycle:
    """Runs the cycle, and remembers the little that outlasts a pass."""

    def __init__(self, state: ClusterState) -> None:
        # These two are as the last cycle left them, for explaining why jobs wait. `limited` has the
        # id of the job that each lane is behind, within its user's GPU limit.
        self.reservations: Sequence[Reservation] = ()
        self.limited: Mapping[LaneKey, int] = {}
        self._state = state
        self._evictions = Evictions(state)
        order = state.queue.order
        self.pauses = (
            Pauses(state, order, self._evictions) if isinstance(order, AutoWithPauses) else None
        )
        self._chooser = ModelChooser(state)
        self._for_cores: list[Reservation] = []  # Cores and memory, for jobs that need no GPU.
        self._settled_at: tuple[int, int] | None = None  # The queue's version, and the pool's.

    def run(self, now_s: float) -> Effects:
        """Take actions until there is none left."""
        effects = Effects()
        if self.pauses:
            self.pauses.run_timers(now_s)
        while self._state.queue and (action := self.next_action(now_s)):
            effects += action
        if self.pauses and self._state.queue:
            effects.wake_at_s = min(effects.wake_at_s, self.pauses.next_timer_s(now_s))
        self._state.pool.drop_unused_caches(self._state.queue.shapes)
        return effects

    def next_action(self, now_s: float) -> Effects | None:
        """Take one action, or return None if there is none.

        Empty effects are true, and mean "begin again". Once a search has found no action, the next
        is made only after the queue or the pool has changed. The passing of time is not enough.
        """
        queue, pool = self._state.queue, self._state.pool
        if self._settled_at == (queue.version, pool.version):
            return None
        self._evictions.drop_finished()
        self.reservations = ()
        self.limited = {}
        if queue and (action := self._pass_over_both_queues(now_s)):
            return action
        self._settled_at = (queue.version, pool.version)
        return None

    def _pass_over_both_queues(self, now_s: float) -> Effects | None:
        """Search the GPU jobs for an action, and then the jobs that need no GPU.

        Both queues draw on the same cores and memory. The GPU pass comes first, so it has to go by
        what the other pass reserved last time, which `_for_cores` keeps.
        """
        state, evictions, chooser = self._state, self._evictions, self._chooser
        for_cores = [each for each in self._for_cores if each.job_id in state.queue]
        gpu_pass = _Pass(state, evictions, self.pauses, chooser, for_cores, now_s, on_gpus=True)
        if action := gpu_pass.find_action():
            return action
        cpu_pass = _Pass(state, evictions, None, chooser, (), now_s, on_gpus=False)
        if action := cpu_pass.find_action():
            return action
        self._for_cores = [
            each for each in cpu_pass.reservations if not each.shape.gpus and each.takes_cores()
        ]
        if _where(for_cores) != _where(self._for_cores):
            return Effects()  # The GPU jobs went by reservations that have since changed.
        self.reservations = gpu_pass.reservations + cpu_pass.reservations
        self.limited = gpu_pass.limited
        return None


def _where(reservations: list[Reservation]) -> list[object]:
    """Return each reservation's job and hosts, for telling whether any has changed."""
    return [(each.job_id, each.hosts.keys()) for each in reservations]


class _Borrower(NamedTuple):
    """An owner's job that did not preempt on its own VLAN, because it saw room on another."""

    job: Job
    shape: Shape
    reservations: list[Reservation]  # Those that were ahead of it.
    vlan: int


class _FirstAtLimit(NamedTuple):
    """A user's first job that waits for their GPU limit, and which of their others it holds up."""

    job_id: int
    up_to_priority: int


class _Pass:
    """One search for an action, among the jobs that need a GPU or among the rest."""

    def __init__(
        self,
        state: ClusterState,
        evictions: Evictions,
        pauses: Pauses | None,
        chooser: ModelChooser,
        for_cores: Sequence[Reservation],
        now_s: float,
        *,
        on_gpus: bool,
    ) -> None:
        # The evictions of both queues count, since the two share cores and memory.
        self.reservations = evictions.reservations()
        self.limited: dict[LaneKey, int] = {}
        self._state = state
        self._pool = state.pool
        self._order = state.queue.order
        self._steering = state.health.steering
        self._evictions = evictions
        self._pauses = pauses
        self._places = PlaceChooser(state, chooser, self.reservations, for_cores, now_s)
        self._now_s = now_s
        self._on_gpus = on_gpus
        self._borrowers: list[_Borrower] = []

    def find_action(self) -> Effects | None:
        """Go through the five steps, as far as the first action."""
        if action := self._start_after_eviction():
            return action
        if self._is_all_reserved():
            return None
        shapes = self._shapes_in_order()
        return (
            self._walk_for_owners(shapes)
            or self._walk_for_everyone(shapes)
            or self._preempt_for_borrowers()
        )

    # The steps.

    def _start_after_eviction(self) -> Effects | None:
        for reservation in self._evictions.unsettled():
            job = self._state.jobs[reservation.job_id]
            offers, _ = self._places.offers(job, reservation.shape, vlan=None)
            offers = [offer for offer in offers if offer.host not in reservation.barred]
            if action := self._start(job, reservation.shape, offers):
                return action
            if self._evictions.give_up_if_futile(reservation):
                return Effects()
        return None

    def _is_all_reserved(self) -> bool:
        """Whether no job could start or preempt, whatever waits."""
        if not self._on_gpus or self._state.preemptible or self._state.elastic_gangs:
            return False
        if not self.reservations:
            return not self._pool.with_free_gpus
        return all(
            any(each.takes_all_of(host) for each in self.reservations)
            for host in self._pool.with_free_gpus
        )

    def _shapes_in_order(self) -> list[list[Lane]]:
        """Return the lanes of each of this pass's shapes, in the queue's order."""
        self._state.queue.rescore(self._now_s)
        shapes = self._state.queue.shapes
        return [lanes for shape, lanes in shapes.items() if (shape.gpus > 0) == self._on_gpus]

    def _walk_for_owners(self, shapes: list[list[Lane]]) -> Effects | None:
        for vlan in self._state.config.owned_vlans:
            theirs = [lanes for lanes in shapes if lanes[0].key.shape.own_vlan == vlan]
            if action := self._walk(theirs, vlan):
                return action
        return None

    def _walk_for_everyone(self, shapes: list[list[Lane]]) -> Effects | None:
        return self._walk(shapes, vlan=None) if shapes else None

    def _preempt_for_borrowers(self) -> Effects | None:
        """Preempt after all, since what these jobs hoped to borrow is reserved for others."""
        for each in self._borrowers:
            if action := self._evictions.begin(
                each.job, each.shape, each.reservations, each.vlan, self._now_s
            ):
                return action
        return None

    # A walk.

    def _walk(self, shapes: list[list[Lane]], vlan: int | None) -> Effects | None:
        """Try the jobs of these shapes in order, on the hosts of `vlan` or else on all."""
        walk = Walk(self._state.queue, shapes, self._now_s)
        reserver = Reserver(self._state, self.reservations, vlan, self._now_s)
        at_limit: dict[str, _FirstAtLimit] = {}  # By user.
        self.limited = {}
        while stop := walk.next_stop():
            lane = stop.lane
            reserver.on_priority_reached(lane.key.priority)
            if self._is_over_limit(lane, at_limit):
                walk.add_next_lane(stop)
                continue

            # Start the job if it fits, or else preempt for it.
            shape = self._steering.shape_for(stop.job, lane.key.shape)
            offers, max_backfill_s = self._places.offers(stop.job, shape, vlan)
            allowed = self._places.allowed_offers(stop.job, offers)
            if allowed and (action := self._start_a_better_suited(stop, allowed, vlan, at_limit)):
                return action
            if action := self._start(stop.job, shape, allowed, lane):
                return action
            if allowed != offers and place(offers, shape, self._pool):
                walk.add_next_lane(stop)  # It must not reserve the slot that is kept for others.
                continue
            if stop.position is None:  # The job was tried as backfill, and its turn has not come.
                continue
            if action := self._preempt(stop.job, shape, vlan) or self._pause(lane, shape, vlan):
                return action

            # The job must wait. One that is not barred as it is, or a shorter one, might not.
            if shape.barred and self._pool.offers(lane.key.shape):
                walk.add_next_lane(stop)
                if other := self._steering.next_in_lane(lane):
                    walk.add_job(stop, other)
            elif max_backfill_s is not None:
                walk.add_backfill(stop, max_backfill_s)
            if self._order.is_strict or self._order.reserves_for(lane):
                reserver.reserve(lane)
                if self._is_all_reserved():
                    return None
            else:
                reserver.put_off(lane)

        is_last_gpu_walk = self._on_gpus and vlan is None
        if not is_last_gpu_walk:  # Another walk will have to respect these.
            reserver.reserve_those_put_off()
        return None

    def _is_over_limit(self, lane: Lane, at_limit: dict[str, _FirstAtLimit]) -> bool:
        """Whether the lane's head must wait because of its user's limit on GPUs or on slots."""
        quotas = self._state.quotas
        key = lane.key
        if not self._on_gpus:
            promised = sum(each.shape.nodes for each in self._evictions_for_slots(key.user))
            return user_limits.is_at_slot_limit(self._state, lane.head, key.shape.nodes + promised)
        if (limit := quotas.allowance(key.user).max_gpus) == inf:
            return False
        if (first := at_limit.get(key.user)) and key.priority <= first.up_to_priority:
            self.limited[key] = first.job_id
            return True
        evictions = self._evictions.of_user(key.user)
        promised_gpus = sum(self._pool.gpu_count(each.shape) for each in evictions)
        gpus = self._pool.gpu_count(key.shape)
        if quotas.may_have(key.user, gpus + promised_gpus):
            return False
        if gpus <= limit and self._pool.is_worth_waiting_for(key.shape):
            # The job holds up its user's later jobs, or their small ones would starve it.
            up_to_priority = key.priority if self._order.reserves_for(lane) else key.priority - 1
            at_limit[key.user] = _FirstAtLimit(lane.head.id, up_to_priority)
        if evictions:
            self.limited[key] = evictions[0].job_id
        return True

    def _evictions_for_slots(self, user: str) -> list[Reservation]:
        return [each for each in self._evictions.of_user(user) if not each.shape.gpus]

    # Starting a job.

    def _start_a_better_suited(
        self,
        stop: Stop,
        offers: Sequence[Offer],
        vlan: int | None,
        at_limit: dict[str, _FirstAtLimit],
    ) -> Effects | None:
        """Start a later job in the place of this stop's, if it is much faster on the free GPUs."""
        if not self._on_gpus or not self._state.speeds.is_mixed:
            return None
        lane = better_suited_lane(self._state, stop, offers, self._now_s)
        if lane is None or self._is_over_limit(lane, dict(at_limit)):
            return None
        shape = self._steering.shape_for(lane.head, lane.key.shape)
        its_offers, _ = self._places.offers(lane.head, shape, vlan)
        return self._start(lane.head, shape, its_offers, lane)

    def _start(
        self, job: Job, shape: Shape, offers: Sequence[Offer], lane: Lane | None = None
    ) -> Effects | None:
        state = self._state
        if not offers:
            return None
        places, why = self._places.choose(job, shape, offers)
        if not places:
            return None
        if lane:
            job = self._steering.job_for_trial(job, places, lane)
        if why:
            job = job._replace(why_these_gpus=why)
        effects = state.grant(job, shape, places, self._now_s)
        effects.wake_at_s = state.health.on_granted(state.jobs[job.id], self._now_s)
        return effects

    # A job that does not fit.

    def _preempt(self, job: Job, shape: Shape, vlan: int | None) -> Effects | None:
        """Preempt for the job, unless it is an owner's that could borrow room on another VLAN."""
        if not self._evictions.may_begin():
            return None
        ahead = self._places.reservations_ahead_of(job)
        if vlan is not None:
            offers_anywhere, _ = self._places.offers(job, shape, vlan=None)
            if place(offers_anywhere, shape, self._pool):  # Borrowing wastes nobody's work.
                borrower = _Borrower(job=job, shape=shape, reservations=ahead, vlan=vlan)
                self._borrowers.append(borrower)
                return None
        return self._evictions.begin(job, shape, ahead, vlan, self._now_s)

    def _pause(self, lane: Lane, shape: Shape, vlan: int | None) -> Effects | None:
        """Pause long jobs for the lane's head. An owner's job does so in the walk for everyone."""
        if self._pauses is None or vlan is not None or not self._evictions.may_begin():
            return None
        ahead = self._places.reservations_ahead_of(lane.head)
        return self._pauses.begin(lane, shape, ahead, self._now_s)
