"""Preemption: stops spare ranks, and preemptible jobs that it outranks, for a waiting job.

An **eviction** is all that is stopped for one job. Its victims take a while to exit. Meanwhile the
job is set aside from the queue, and a reservation keeps their room for it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import NamedTuple

from gpubus.messages import levels
from gpubus.messages.jobs import Job, Lease, Pause
from gpubus.messages.limits import MAX_EARLIER_LEASES
from gpubus.model.effects import Effects
from gpubus.services.scheduler.capacity.free import Capacity
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.pool import Prospect
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.granting.reservations import Bid, Reservation, cheapest
from gpubus.services.scheduler.lifecycle.elastic import give_back, spare_leases
from gpubus.services.scheduler.state.cluster import ClusterState

MAX_EVICTIONS = 64  # Under way at once.

# The tiers of leases, in the order in which they are given up.
_STOPPING = -2  # The lease is ending anyway.
_SPARE = -1  # An elastic gang loses no work with it.
_ORDINARY = 0
_OWNERS = 1  # Its job runs on the VLAN that its user owns.
PAUSABLE = 2  # The waiting job does not outrank its job, but may pause it; see `pauses.py`.


class Leaver(NamedTuple):
    """A lease that could make way for the waiting job."""

    tier: int
    priority: int
    seniority: float  # Within a tier and a priority, the last to start is the first to go.
    job_id: int
    lease: Lease


class _Cost(NamedTuple):
    """What stopping some leases costs. The most important one decides, and then their number."""

    tier: int
    priority: int
    leases: int


_NO_COST = _Cost(tier=_STOPPING, priority=0, leases=0)


class Plan(NamedTuple):
    """What to stop for one waiting job, and the room to keep for it meanwhile."""

    victims: list[int]  # The jobs to preempt, because they are outranked.
    paused: list[int]
    spare: dict[int, list[Lease]]  # The ranks to take back, by elastic gang.
    reservation: Reservation


class Evictions:
    """The evictions that are under way."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._reservations: dict[int, Reservation] = {}  # By the job that each is for.
        self._changed_hosts = state.pool.watch_changes()
        self._unsettled: set[int] = set()  # The jobs whose room may have changed since last tried.

    def reservations(self) -> list[Reservation]:
        return list(self._reservations.values())

    def unsettled(self) -> list[Reservation]:
        """Return the evictions whose jobs may be able to start, or may have nothing to wait for.

        Those are the ones with a change on their own hosts, or with new room on an unreserved one.
        """
        changed = self._changed_hosts
        if changed and self._reservations:
            reserved = {host for each in self._reservations.values() for host in each.hosts}
            unreserved = [host for host in changed - reserved if host.is_open()]
            has_room = cache(lambda shape: any(host.ranks_now(shape) for host in unreserved))
            for job_id, each in self._reservations.items():
                if not changed.isdisjoint(each.hosts) or (unreserved and has_room(each.shape)):
                    self._unsettled.add(job_id)
        changed.clear()
        if not self._unsettled:
            return []
        return [each for each in self._reservations.values() if each.job_id in self._unsettled]

    def of_user(self, user: str) -> list[Reservation]:
        jobs = self._state.jobs
        return [each for each in self._reservations.values() if jobs[each.job_id].user == user]

    def may_begin(self) -> bool:
        """Whether any running job could be made to give way, and one more eviction is allowed."""
        has_candidates = bool(self._state.preemptible or self._state.elastic_gangs)
        return has_candidates and len(self._reservations) < MAX_EVICTIONS

    def begin(
        self, job: Job, shape: Shape, ahead: list[Reservation], vlan: int | None, now_s: float
    ) -> Effects | None:
        """Stop what is in the job's way. Return None if that would not make enough room."""
        plan = _plan_eviction(self._state, job, shape, ahead, vlan)
        return self.carry_out(job, plan, now_s, pauses={}) if plan else None

    def carry_out(self, job: Job, plan: Plan, now_s: float, pauses: Mapping[int, Pause]) -> Effects:
        """Stop what the plan names. `pauses` has the record of each job that it pauses."""
        state = self._state
        state.queue.set_aside(job)
        self._reservations[job.id] = plan.reservation
        self._unsettled.add(job.id)
        effects = Effects()
        for victim_id in plan.victims:
            effects += state.preempt(state.jobs[victim_id], job.id, now_s)
        for paused_id, pause in pauses.items():
            paused = state.jobs[paused_id]._replace(pause=pause)
            effects += state.preempt(paused, job.id, now_s, cause="pause")
        for gang_id, leases in plan.spare.items():
            effects += give_back(state, state.jobs[gang_id], leases, now_s)
        return effects

    def give_up_if_futile(self, reservation: Reservation) -> bool:
        """Put the job back in the queue, and return True, if it has nothing left to wait for."""
        hosts = reservation.hosts
        if all(host.is_open() for host in hosts) and any(map(self._has_leases_ending, hosts)):
            self._unsettled.discard(reservation.job_id)
            return False
        self._state.queue.put_back(reservation.job_id)
        return True

    def drop_finished(self) -> None:
        """Forget the evictions whose jobs have started, ended or gone back in the queue."""
        for job_id in self._reservations.keys() - self._state.queue.aside.keys():
            self._changed_hosts.update(self._reservations.pop(job_id).hosts)
            self._unsettled.discard(job_id)

    def _has_leases_ending(self, host: Host) -> bool:
        jobs = self._state.jobs
        return bool(host.strays) or any(
            _is_stopping(jobs[entry.job_id], entry.lease) for entry in host.leases.values()
        )


def _plan_eviction(
    state: ClusterState, job: Job, shape: Shape, ahead: list[Reservation], vlan: int | None
) -> Plan | None:
    if not any(_hosts_that_would_yield(state, job)):
        return None
    could_clear = partial(_could_clear, state, job)
    hosts = state.pool.ask_all(f"leavers for {job.spec.priority}", shape, could_clear).answers
    leavers_on = {host: leavers_for(state, host, job) for host in hosts}
    return plan_among(state, job, shape, ahead, vlan, leavers_on)


def plan_among(
    state: ClusterState,
    job: Job,
    shape: Shape,
    ahead: list[Reservation],
    vlan: int | None,
    leavers_on: Mapping[Host, list[Leaver]],
) -> Plan | None:
    """Choose the hosts where making room costs least, and the fewest leases to stop there."""
    options: dict[Host, tuple[Capacity, list[Leaver]]] = {}
    hosts_bids = []
    for host, leavers in leavers_on.items():
        if free := unreserved_capacity(host, ahead):
            options[host] = (free, leavers)
            if bids := _bids(host, free, leavers, shape):
                hosts_bids.append(bids)
    chosen = cheapest(sorted(hosts_bids), shape, state.pool, vlan)

    needed: list[Leaver] = []
    reserved: dict[Host, Prospect] = {}
    for host, ranks in Counter(bid.host for bid in chosen).items():
        free, leavers = options[host]
        needed += _free_just_enough(free, leavers, shape, ranks)
        reserved[host] = Prospect(ranks, frozenset(free.gpus_for(shape)[: ranks * shape.gpus]))
    if not needed:
        return None

    victims = {leaver.job_id for leaver in needed if _SPARE < leaver.tier < PAUSABLE}
    paused = {leaver.job_id for leaver in needed if leaver.tier == PAUSABLE} - victims
    spare: dict[int, list[Lease]] = {}
    for leaver in needed:
        if leaver.tier == _SPARE and leaver.job_id not in victims | paused:
            spare.setdefault(leaver.job_id, []).append(leaver.lease)
    barred = frozenset(state.pool.offers(shape).keys() - reserved)
    reservation = Reservation(job.id, shape, reserved, barred=barred)
    return Plan(sorted(victims), sorted(paused), spare, reservation)


def _is_stopping(job: Job, lease: Lease) -> bool:
    return job.must_stop() or job.must_end(lease)


def _hosts_that_would_yield(state: ClusterState, job: Job) -> Iterable[Host]:
    """Yield the hosts that may have something to stop for the job. This is a quick first check."""
    for gang_id in state.elastic_gangs:
        yield from (state.hosts[lease.host] for lease in spare_leases(state, state.jobs[gang_id]))
    is_an_owner = job.own_vlan in state.config.owned_vlans
    for (priority, own_vlan), names in state.preemptible.items():
        if priority < job.spec.priority or (is_an_owner and own_vlan != job.own_vlan):
            yield from (state.hosts[name] for name in names if name in state.hosts)


def _could_clear(state: ClusterState, job: Job, host: Host, shape: Shape) -> bool:
    """Whether the host would have room for a rank, if all that could make way did."""
    leases = (leaver.lease for leaver in leavers_for(state, host, job))
    return host.suits(shape) and bool(host.free.ends_needed(shape, leases))


def unreserved_capacity(host: Host, reservations: Iterable[Reservation]) -> Capacity | None:
    """Return a copy of what is free, less the reserved GPUs. None if more than GPUs is reserved."""
    free = host.free.copy()
    for reservation in reservations:
        if reservation.covers(host):
            if not reservation.shape.gpus or reservation.takes_cores():
                return None
            free.set_aside(reservation.hosts[host].gpus)
    return free


def leavers_for(state: ClusterState, host: Host, job: Job) -> list[Leaver]:
    """Return the host's leases that could make way for the job, the least important first."""

    def tier_of(each: Job) -> int:
        return _OWNERS if is_on_its_owners_vlan(state, each, host) else _ORDINARY

    waiting_standing = (tier_of(job), job.spec.priority)
    leavers = []
    for entry in host.leases.values():
        other, lease = state.jobs[entry.job_id], entry.lease
        tier, priority = tier_of(other), other.spec.priority
        if _is_stopping(other, lease):
            tier = _STOPPING
            priority = 0
            seniority = 0.0
        elif lease in spare_leases(state, other) and (tier, priority) <= waiting_standing:
            tier = _SPARE
            seniority = -lease.number
        elif (tier, priority) < waiting_standing and can_come_back(state, other):
            seniority = -(other.granted_at or 0)
        else:
            continue
        leavers.append(
            Leaver(tier=tier, priority=priority, seniority=seniority, job_id=other.id, lease=lease)
        )
    return sorted(
        leavers, key=lambda each: (each.tier, each.priority, each.seniority, -each.job_id)
    )


def is_on_its_owners_vlan(state: ClusterState, job: Job, host: Host) -> bool:
    return job.own_vlan in state.config.owned_vlans and job.own_vlan == host.inventory.vlan


def can_come_back(state: ClusterState, job: Job) -> bool:
    """Whether the job may be preempted, and could then go on where it left off."""
    spec = job.spec
    if not spec.preemptible or (job.preemptions + 1) * spec.nodes > MAX_EARLIER_LEASES:
        return False
    # A host of an older release would give a snapshot job a fresh folder.
    hosts = (state.hosts[lease.host] for lease in job.open_leases())
    return not spec.snapshot or all(
        levels.PREEMPTION.is_known_at(host.inventory.level) for host in hosts
    )


def _bids(host: Host, free: Capacity, leavers: list[Leaver], shape: Shape) -> list[Bid[_Cost]]:
    """Bid for each rank the cost of the leases in its way. Those already stopping cost nothing."""
    stopping = sum(leaver.tier == _STOPPING for leaver in leavers)
    counts = free.ends_needed(shape, (leaver.lease for leaver in leavers))
    return [Bid(_cost(leavers[stopping:count]), host.name, host) for count in counts]


def _cost(victims: list[Leaver]) -> _Cost:
    """Return the cost of stopping these leases, which are in order of rising importance."""
    if not victims:
        return _NO_COST
    dearest = victims[-1]
    return _Cost(tier=dearest.tier, priority=dearest.priority, leases=len(victims))


def _free_just_enough(
    free: Capacity, leavers: list[Leaver], shape: Shape, ranks: int
) -> list[Leaver]:
    """Return the leavers that must go for so many ranks to fit, and add their room to `free`.

    All are taken out at first. Then each that can be spared is put back, the most important first.
    """
    needed = []
    for leaver in leavers:
        free.give_back(leaver.lease)
    for leaver in reversed(leavers):
        free.take(leaver.lease)
        if free.ranks(shape) < ranks:
            free.give_back(leaver.lease)
            needed.append(leaver)
    return needed
