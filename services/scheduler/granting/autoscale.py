"""Fits the elastic gangs to the room that no waiting job wants, after each granting cycle.

Taking ranks back to make room for a waiting job is in `preemption.py`.
"""

from collections.abc import Iterator
from math import inf

from gpubus.messages.jobs import Job, Lease
from gpubus.messages.limits import MAX_ELASTIC_LEASES
from gpubus.model.effects import Effects
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.placement import Place
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.lifecycle import elastic
from gpubus.services.scheduler.state import user_limits
from gpubus.services.scheduler.state.cluster import ClusterState


class Autoscaler:
    """Decides when each elastic gang grows or shrinks."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._settled_at: tuple[int, int] | None = None  # The queue's version, and the pool's.
        self._due_s = inf  # When the next pause in some gang's growth is over.

    def adjust(self, now_s: float) -> Effects:
        state = self._state
        effects = Effects()
        if self._settled_at != (state.queue.version, state.pool.version) or now_s >= self._due_s:
            for gang in self._gangs():
                effects += self._shed(gang, now_s)
            for user in sorted({gang.user for gang in self._gangs()}):
                effects += self._make_way_within_limit(user, now_s)
            effects += self._grow_all(now_s)
            self._settled_at = (state.queue.version, state.pool.version)
            pauses_end_s = (gang.elastic.grow_at for gang in self._gangs() if gang.elastic)
            self._due_s = min((at_s for at_s in pauses_end_s if at_s > now_s), default=inf)
        effects += state.announce_gangs()
        effects.wake_at_s = self._due_s
        return effects

    def _gangs(self) -> list[Job]:
        return [self._state.jobs[job_id] for job_id in sorted(self._state.elastic_gangs)]

    def _shed(self, gang: Job, now_s: float) -> Effects:
        """Give back the spare ranks on hosts that are emptying, and any beyond the gang's MAX.

        A gang has too many if it replaced the ranks of a silent host, which has since returned.
        """
        state = self._state
        spare = elastic.spare_leases(state, gang)
        going = [lease for lease in spare if state.hosts[lease.host].is_emptying()]
        others = [lease for lease in spare if lease not in going]
        going += others[gang.spec.max_nodes - gang.spec.nodes :]
        return elastic.give_back(state, gang, going, now_s) if going else Effects()

    def _make_way_within_limit(self, user: str, now_s: float) -> Effects:
        """Give back the fewest ranks that bring a waiting job of the user's within their limit."""
        state = self._state
        effects = Effects()
        gangs = [gang for gang in self._gangs() if gang.user == user]
        leaving = [lease for gang in gangs for lease in gang.open_ranks() if gang.must_end(lease)]
        for job, shape in self._waiting(user):
            wanted_gpus = state.pool.gpu_count(shape) - sum(map(state.gpus_of, leaving))
            spare = [
                (gang.id, lease)
                for gang in gangs
                if gang.spec.priority <= job.spec.priority
                for lease in elastic.spare_leases(state, gang)
            ]
            going: dict[int, list[Lease]] = {}
            while spare and not state.quotas.may_have(user, wanted_gpus):
                gang_id, lease = spare.pop()
                going.setdefault(gang_id, []).append(lease)
                wanted_gpus -= state.gpus_of(lease)
            if going and state.quotas.may_have(user, wanted_gpus):
                for gang_id, leases in going.items():
                    effects += elastic.give_back(state, state.jobs[gang_id], leases, now_s)
                break
        return effects

    def _waiting(self, user: str | None = None) -> Iterator[tuple[Job, Shape]]:
        """Yield the jobs at the front of the queue that only other jobs hold up.

        Given a user, yield only theirs. Otherwise yield those within their users' limits.
        """
        queue, pool = self._state.queue, self._state.pool
        heads = [(lane.head, shape) for shape, lanes in queue.shapes.items() for lane in lanes]
        heads += [(job, queue.shape_of(job)) for job in queue.aside.values()]
        for job, shape in heads:
            counts = job.user == user if user else self._is_within_limits(job, shape)
            if counts and pool.is_worth_waiting_for(shape):
                yield job, shape

    def _is_within_limits(self, job: Job, shape: Shape) -> bool:
        state = self._state
        if not shape.gpus:
            return not user_limits.is_at_slot_limit(state, job, shape.nodes)
        return state.quotas.may_have(job.user, state.pool.gpu_count(shape))

    def _grow_all(self, now_s: float) -> Effects:
        """Add one rank at a time, each to the smallest gang of the highest priority."""
        state = self._state
        effects = Effects()
        growing = {gang.id: gang for gang in self._gangs()}
        waiting: set[Shape] | None = None
        while growing := {g.id: g for g in growing.values() if self._may_grow(g, now_s)}:
            gang = min(growing.values(), key=lambda g: (-g.spec.priority, len(g.staying())))
            if waiting is None:
                waiting = {shape for _, shape in self._waiting()}
            shape = state.queue.shape_of(gang).one_more_rank()
            if place := self._place_for(gang, shape, waiting):
                effects += elastic.grow(state, gang, shape, [place], now_s)
                growing[gang.id] = state.jobs[gang.id]
            else:
                del growing[gang.id]
        return effects

    def _may_grow(self, gang: Job, now_s: float) -> bool:
        assert gang.elastic
        lacks_its_port = gang.meeting and gang.meeting.go and not gang.meeting.port
        if gang.lacks_environment or lacks_its_port:  # A rollback has lost what a new rank needs.
            return False
        return (
            not (gang.must_stop() or gang.elastic.is_finishing())
            and (gang.id in self._state.unannounced_gangs or not gang.is_gathering())
            and now_s >= gang.elastic.grow_at
            and len(elastic.heard_leases(self._state, gang)) < gang.spec.max_nodes
            and len(gang.leases) + sum(map(len, gang.earlier)) < MAX_ELASTIC_LEASES
            and not self._state.hosts[gang.elastic.rendezvous.host].is_silent()
        )

    def _place_for(self, gang: Job, shape: Shape, waiting: set[Shape]) -> Place | None:
        """Return a place for one more rank, on a host that no waiting job could use.

        The hosts that the gang is on already are preferred.
        """
        state, pool = self._state, self._state.pool
        if not (offers := pool.best_offers(shape)):
            return None
        waiting_gpus = sum(pool.gpu_count(each) for _, each in self._waiting(gang.user))
        wanted_gpus = pool.gpu_count(shape) + waiting_gpus
        if shape.gpus and not state.quotas.may_have(gang.user, wanted_gpus):
            return None
        if not shape.gpus:
            if user_limits.is_at_slot_limit(state, gang, ranks=1):
                return None
            offers = user_limits.without_kept_slots(state, gang, offers)
        assert gang.elastic
        island = pool.islands.key_of(state.hosts[gang.elastic.rendezvous.host])
        rivals = [pool.prospects(other) for other in waiting if _compete(shape, other)]

        def is_usable(host: Host) -> bool:
            is_wanted = any(host in prospects and prospects[host].ranks for prospects in rivals)
            return pool.islands.key_of(host) == island and not is_wanted and not host.asides

        its_hosts = {lease.host for lease in gang.staying()}
        usable = (offer for offer in offers if is_usable(offer.host))
        offer = min(usable, key=lambda offer: offer.host_name not in its_hosts, default=None)
        return Place(offer.host, offer.gpus_of_rank(0, shape)) if offer else None


def _compete(one: Shape, other: Shape) -> bool:
    return bool(one.gpus) == bool(other.gpus) or one.resources.contends_with(other.resources)
