"""Finds the GPUs that a running job may move to.

A GPU is **idle** if it is wholly free, and no waiting job could use it even once the host's other
jobs had gone. That rule respects every reservation, and also the waiting jobs which have none.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from itertools import chain, islice

from gpubus.messages.jobs import Job
from gpubus.model.gpu_sizes import suggested_bytes
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.placement import Place, place
from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.capacity.pool import ON_OTHERS_VLAN, Prospect
from gpubus.services.scheduler.capacity.shape import Shape, Spot
from gpubus.services.scheduler.state.cluster import ClusterState

OFFERS_FOR_A_RANK = 8  # The placement rule chooses among so many.


class Destinations:
    """Answers for the queue as it stands at one moment."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._pool = state.pool

    def may_have_any(self) -> bool:
        """Whether any GPU might be idle. On a busy cluster, the first waiting shape settles it."""
        hosts: Set[Host] = self._pool.with_free_gpus.keys()
        shapes = self._waiting_shapes()
        while hosts and (shape := next(shapes, None)):
            with_spare = self._pool.ask_all("spare", shape, _has_spare_gpus, follows_leases=False)
            hosts = with_spare.answers.keys() & hosts
        return bool(hosts)

    def idle_offers(self, job: Job, model: str) -> list[Offer]:
        """Return some offers of idle GPUs of that model, which suit any job of this one's shape."""
        shape = shape_for_a_move(self._state, job)._replace(models=frozenset({model}))
        own = list(self._offers_of_own_hosts(job, shape))
        own_hosts = {offer.host for offer in own}
        others = (offer for offer in self._pool.best_offers(shape) if offer.host not in own_hosts)
        own_vlans = {lease.vlan for lease in job.leases}
        offers = list(self._idle(own, shape, own_vlans))
        offers += islice(self._idle(others, shape, own_vlans), OFFERS_FOR_A_RANK * shape.nodes)
        return sorted(offers)

    def places_among(self, job: Job, model: str, offers: Sequence[Offer]) -> list[Place]:
        """Return a place for each of the job's ranks, or none if the offers will not do for it."""
        state = self._state
        shape = shape_for_a_move(state, job)._replace(models=frozenset({model}))
        least_bytes = self._least_gpu_bytes(job)
        barred = state.health.steering.shape_for(job, shape._replace(models=frozenset())).barred
        not_avoided = next(state.health.steering.better_offers(job, shape, offers), offers)
        offers = [
            offer
            for offer in offers
            if offer in not_avoided
            and not 0 < offer.gpu_bytes < least_bytes
            and barred.isdisjoint(Spot(offer.host_name, gpu) for gpu in (None, *offer.gpus))
        ]
        own_hosts = {state.hosts[lease.host] for lease in job.leases}
        if job.spec.snapshot:
            at_home = [offer for offer in offers if offer.host in own_hosts]
            if len(own_hosts) == 1 and (places := place(at_home, shape, self._pool)):
                return places
            if not all(host.moves_files() for host in own_hosts):
                return []
            offers = [offer for offer in offers if offer.host.moves_files()]
        places = place(offers, shape, self._pool)
        is_more_scattered = len({each.host for each in places}) > len(own_hosts)
        return [] if is_more_scattered else places  # The links between hosts would slow a gang.

    def is_wanted(self, host: Host, gpus: Iterable[int], shape: Shape) -> bool:
        """Whether a waiting job could use those GPUs, or the cores that `shape` would take too."""
        for other, prospects in self._waiting:
            prospect = prospects.get(host)
            if prospect and prospect.ranks:
                if not prospect.gpus.isdisjoint(gpus):
                    return True
                if other.resources.contends_with(shape.resources):
                    return True
        return False

    @cached_property
    def _waiting(self) -> list[tuple[Shape, Mapping[Host, Prospect]]]:
        return [(shape, self._pool.prospects(shape)) for shape in self._waiting_shapes()]

    def _waiting_shapes(self) -> Iterator[Shape]:
        """Yield the shapes that wait for nothing but other jobs, or their files."""
        queue, pool, quotas = self._state.queue, self._pool, self._state.quotas
        within_limits = (
            shape
            for shape, lanes in queue.shapes.items()
            if any(quotas.may_have(lane.key.user, pool.gpu_count(shape)) for lane in lanes)
        )
        evicting = (queue.shape_of(job) for job in queue.aside.values() if not job.move)
        for shape in chain(within_limits, evicting):
            if shape.constraints and shape.constraints.files:
                shape = shape.constrained(files=None)
            if pool.is_worth_waiting_for(shape):
                yield shape

    def _idle(self, offers: Iterable[Offer], shape: Shape, own_vlans: set[int]) -> Iterator[Offer]:
        for offer in offers:
            host = offer.host
            if offer.distance == ON_OTHERS_VLAN and host.inventory.vlan not in own_vlans:
                continue  # Its owners could take the GPU back at any moment.
            if host.is_set_aside() or not host.asides.keys().isdisjoint(offer.gpus):
                continue
            whole = self._of_whole_gpus(offer, shape)
            if whole and not self.is_wanted(host, whole.gpus, shape):
                yield whole

    def _of_whole_gpus(self, offer: Offer, shape: Shape) -> Offer | None:
        """Return the host's offer without the GPUs that have shares, which would slow the job."""
        free = offer.host.free
        if free.whole_gpus.issuperset(offer.gpus):
            return offer
        rest = free.copy()
        rest.set_aside(free.gpus.keys() - free.whole_gpus)
        return self._pool.offer(offer.host, shape, rest)

    def _offers_of_own_hosts(self, job: Job, shape: Shape) -> Iterator[Offer]:
        """Yield the offers of the job's own hosts, where it can keep its cores and its memory."""
        for name in dict.fromkeys(lease.host for lease in job.leases):
            host = self._state.hosts[name]
            if host.is_open() and not shape.models.isdisjoint(host.free.models):
                free = host.free.copy()
                for lease in job.leases:
                    if lease.host == name:
                        free.give_back(lease)
                        free.set_aside(lease.gpus)
                if offer := self._pool.offer(host, shape, free):
                    yield offer

    def _least_gpu_bytes(self, job: Job) -> int:
        """Return the size of the smallest GPU that is known to hold what the job has used."""
        if not job.usage or not job.usage.peak_gpu_memory_bytes:
            return 0
        hosts = self._state.hosts
        sizes = (hosts[e.host].free.gpu_bytes.get(gpu, 0) for e in job.leases for gpu in e.gpus)
        return min(suggested_bytes(job.usage.peak_gpu_memory_bytes), max(sizes))


def _has_spare_gpus(host: Host, shape: Shape) -> bool:
    """Whether the host has GPUs that a job of this shape could never use."""
    return not host.ranks_if_idle(shape) or len(host.idle.gpus_for(shape)) < len(host.idle.gpus)


def shape_for_a_move(state: ClusterState, job: Job) -> Shape:
    """Return the job's shape, as it would be if its files were on every host."""
    return state.queue.shape_of(job).constrained(files=None, resumes_on=())
