"""The hosts that take jobs now, and what each has for a shape.

The pool caches each host's answers, and asks again only the hosts that have changed. So a decision
costs about the same with a thousand hosts as with ten. A `Host` reports its own changes here.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from gpubus.model.choices import SchedulerConfig
from gpubus.services.scheduler.capacity.free import Capacity
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.placement_rules import PLACEMENTS, Offer
from gpubus.services.scheduler.capacity.reachability import Islands
from gpubus.services.scheduler.capacity.shape import Shape

T = TypeVar("T")
SPARE_CACHES = 200  # Kept for shapes that have left the queue, since most come back.
CACHES_OF_A_SHAPE = 5  # About so many questions are asked of one, besides one for each model.
ON_OWN_VLAN, ON_A_PLAIN_VLAN, ON_OTHERS_VLAN = range(3)  # An offer's distances.
_NO_MODELS: frozenset[str] = frozenset()


class Prospect(NamedTuple):
    """What a host that suits a shape would have for it, if the host's jobs were gone."""

    ranks: int
    gpus: frozenset[int]


class HostCache(Generic[T]):
    """Every serving host's answer to one question. An empty answer is left out."""

    def __init__(self, hosts: Collection[Host], *, follows_leases: bool) -> None:
        self.answers: dict[Host, T] = {}  # In no order.
        self.sorted: list[T] = []  # The same, least first. Kept only if it follows leases.
        self.stale = set(hosts)  # The hosts that must be asked again.
        self.follows_leases = follows_leases

    def refresh(self, ask: Callable[[Host], T | None]) -> None:
        in_order: list[Any] = self.sorted
        # All old answers go first, or a forgotten host's could tie with its namesake's.
        for host in self.stale:
            before: Any = self.answers.pop(host, None)
            if before and self.follows_leases:
                del in_order[bisect_left(in_order, before)]
        for host in self.stale:
            if answer := ask(host):
                self.answers[host] = answer
                if self.follows_leases:
                    insort(in_order, answer)
        self.stale.clear()


class Pool:
    """Answers questions about all the serving hosts at once."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.rule = PLACEMENTS[config.placement]()
        self.islands = Islands(config.gang_vlans)
        self.total_gpus = 0
        # The serving hosts that have any GPU free, each with the models of those GPUs.
        self.with_free_gpus: dict[Host, frozenset[str]] = {}
        self._hosts_with_free: Counter[str] = Counter()  # How many of them have each model free.
        self.version = 0  # Goes up with every change to a host.
        self._config = config
        self._hosts: dict[Host, int] = {}  # The serving hosts, each with its number of GPUs.
        self._caches: dict[tuple[str, Shape], HostCache[Any]] = {}
        self._stale_sets: list[set[Host]] = []  # Those of the caches that follow leases.
        self._watchers: list[set[Host]] = []

    def watch_changes(self) -> set[Host]:
        """Return a set to which each host is added when it changes. The caller empties it."""
        changed: set[Host] = set()
        self._watchers.append(changed)
        return changed

    def on_host_changed(self, host: Host) -> None:
        """Drop all that is cached about the host."""
        self.total_gpus -= self._hosts.pop(host, 0)
        if host.is_open():
            self._hosts[host] = len(host.inventory.gpus)
            self.total_gpus += self._hosts[host]
        for cache in self._caches.values():
            cache.stale.add(host)
        self.on_leases_changed(host)

    def on_leases_changed(self, host: Host) -> None:
        """Drop the cached answers that depend on the host's leases, or on their jobs."""
        self.version += 1
        models = host.free.free_models() if host in self._hosts else _NO_MODELS
        if models != self.with_free_gpus.get(host, _NO_MODELS):
            self._set_free_models(host, models)
        for stale in self._stale_sets:
            stale.add(host)
        for changed in self._watchers:
            changed.add(host)

    def _set_free_models(self, host: Host, models: frozenset[str]) -> None:
        for model in self.with_free_gpus.pop(host, _NO_MODELS):
            self._hosts_with_free[model] -= 1
        for model in models:
            self._hosts_with_free[model] += 1
        if models:
            self.with_free_gpus[host] = models

    def free_models(self) -> set[str]:
        """Return the models of which some serving host has a GPU, or any part of one, free."""
        return {model for model, hosts in self._hosts_with_free.items() if hosts}

    def on_bars_changed(self) -> None:
        """Make the granting cycle look again, since some jobs may go where they could not."""
        self.version += 1

    def ask_all(
        self,
        question: str,
        shape: Shape,
        ask: Callable[[Host, Shape], T | None],
        *,
        follows_leases: bool = True,
    ) -> HostCache[T]:
        """Return each serving host's answer to `ask`, cached under `question` and `shape`."""
        if (cache := self._caches.get((question, shape))) is None:
            cache = HostCache(self._hosts, follows_leases=follows_leases)
            self._caches[question, shape] = cache
            if follows_leases:
                self._stale_sets.append(cache.stale)
        if cache.stale:
            cache.refresh(lambda host: ask(host, shape) if host in self._hosts else None)
        return cache

    def drop_unused_caches(self, waiting: Collection[Shape]) -> None:
        """Keep only the caches of the waiting shapes, once there are too many others."""
        of_a_shape = CACHES_OF_A_SHAPE + len(self._hosts_with_free)
        if len(self._caches) > of_a_shape * len(waiting) + SPARE_CACHES:
            self._caches = {
                (question, shape): cache
                for (question, shape), cache in self._caches.items()
                if shape in waiting
            }
            self._stale_sets = [
                cache.stale for cache in self._caches.values() if cache.follows_leases
            ]

    def offers(self, shape: Shape) -> Mapping[Host, Offer]:
        """Return the offer of each host that has room for a rank of the shape now."""
        return self.ask_all("offers", shape, self.offer).answers

    def best_offers(self, shape: Shape) -> Sequence[Offer]:
        """Return the same offers, the best first."""
        if shape.models:  # They are cached under the shape in the queue, and so are kept with it.
            question = f"offers of {sorted(shape.models)}"
            in_the_queue = shape._replace(models=_NO_MODELS)
            return self.ask_all(question, in_the_queue, partial(self._offer_of, shape)).sorted
        return self.ask_all("offers", shape, self.offer).sorted

    def prospects(self, shape: Shape) -> Mapping[Host, Prospect]:
        return self.ask_all("prospects", shape, _prospect, follows_leases=False).answers

    def is_worth_waiting_for(self, shape: Shape, vlan: int | None = None) -> bool:
        """Whether the shape would start, on `vlan` if one is given, if all other jobs were gone."""
        prospects = self.prospects(shape)

        def ranks(host: Host, _: Shape) -> int:
            return prospects[host].ranks if vlan in (None, host.inventory.vlan) else 0

        return self.islands.enough(prospects, ranks, shape)

    def gpu_count(self, shape: Shape) -> float:
        """Return the most that a job of the shape can count against its user's limit.

        A share counts as its part of the smallest GPU that it may get.
        """
        if not (share_bytes := shape.resources.gpu_memory_bytes):
            return shape.total_gpus()
        sizes = self.ask_all("smallest", shape, _smallest_gpu_bytes, follows_leases=False).answers
        return shape.gpus_charged(min(sizes.values(), default=share_bytes))

    def offer(self, host: Host, shape: Shape, free: Capacity | None = None) -> Offer | None:
        """Return the host's offer out of `free`, which by default is all that it has free."""
        free = free or host.free
        if not (ranks := free.ranks(shape)) or not host.suits(shape):
            return None
        gpus = free.gpus_for(shape)[: ranks * shape.gpus]
        first_ranks_gpus = gpus[: shape.gpus]
        return Offer(
            distance=self._distance(host, shape),
            gpu_bytes=free.gpu_bytes[first_ranks_gpus[-1]] if gpus else 0,
            cost=self.rule.cost(free, shape, first_ranks_gpus),
            host_name=host.name,
            ranks=ranks,
            gpus=gpus,
            host=host,
        )

    def _offer_of(self, narrowed: Shape, host: Host, _: Shape) -> Offer | None:
        has_them_free = not narrowed.models.isdisjoint(self.with_free_gpus.get(host, _NO_MODELS))
        return self.offer(host, narrowed) if has_them_free else None

    def _distance(self, host: Host, shape: Shape) -> int:
        vlan = host.inventory.vlan
        is_owned = vlan in self._config.owned_vlans
        if vlan == shape.own_vlan and (self._config.prefer_own_vlan or is_owned):
            return ON_OWN_VLAN
        return ON_OTHERS_VLAN if is_owned else ON_A_PLAIN_VLAN


def _prospect(host: Host, shape: Shape) -> Prospect | None:
    if not host.suits(shape):
        return None
    return Prospect(host.idle.ranks(shape), frozenset(host.idle.gpus_for(shape)))


def _smallest_gpu_bytes(host: Host, shape: Shape) -> int | None:
    return host.idle.smallest_gpu_bytes(shape) if host.ranks_if_idle(shape) else None
