"""Chooses where a job starts, once the granting cycle has come to it.

The choice narrows in four steps:

1. Offers that would delay a reservation ahead of the job are ruled out (`backfill.py`).
2. The hosts and GPUs that the job avoids are left out, if it fits without them
   (`health/steering.py`). It first tries without the hosts where another job has one of its ports.
3. In a cluster of several models, `model_choice.py` tries the job on each, and picks one.
4. A job that resumes goes where its folder is. For any other, the placement rule decides
   (`capacity/placement.py`).
"""

from collections.abc import Sequence
from functools import partial

from gpubus.messages.jobs import Job
from gpubus.messages.specs import ANY_PORT
from gpubus.services.scheduler.capacity.placement import Place, place, place_as_before
from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.granting.backfill import usable_offers
from gpubus.services.scheduler.granting.model_choice import Choice, Fit, ModelChooser
from gpubus.services.scheduler.granting.reservations import Reservation
from gpubus.services.scheduler.state import user_limits
from gpubus.services.scheduler.state.cluster import ClusterState


class PlaceChooser:
    """Answers for one pass. It reads `reservations` as the pass adds to them."""

    def __init__(
        self,
        state: ClusterState,
        models: ModelChooser,
        reservations: list[Reservation],
        for_cores: Sequence[Reservation],
        now_s: float,
    ) -> None:
        self._state = state
        self._pool = state.pool
        self._steering = state.health.steering
        self._models = models
        self._reservations = reservations
        self._for_cores = for_cores  # What the jobs that need no GPU have reserved.
        self._now_s = now_s

    def offers(
        self, job: Job, shape: Shape, vlan: int | None
    ) -> tuple[Sequence[Offer], float | None]:
        """Return the job's offers on `vlan`, or on all hosts, as `usable_offers` filters them."""
        offers = self._pool.best_offers(shape)
        if vlan is not None:
            offers = [offer for offer in offers if offer.host.inventory.vlan == vlan]
        if not offers or not (self._reservations or self._for_cores):
            return offers, None
        ahead = self.reservations_ahead_of(job)
        return usable_offers(self._state, job, shape, offers, ahead, self._now_s)

    def allowed_offers(self, job: Job, offers: Sequence[Offer]) -> Sequence[Offer]:
        """Return the offers without the slots that are kept for other users."""
        return offers if job.spec.gpus else user_limits.without_kept_slots(self._state, job, offers)

    def reservations_ahead_of(self, job: Job) -> list[Reservation]:
        """Return the reservations that the job must respect.

        Cores go first to the jobs that need a GPU, unless another job has a higher priority.
        """
        jobs = self._state.jobs
        for_cores = [
            each for each in self._for_cores if jobs[each.job_id].spec.priority > job.spec.priority
        ]
        return [each for each in self._reservations + for_cores if each.job_id != job.id]

    def choose(self, job: Job, shape: Shape, offers: Sequence[Offer]) -> Choice:
        """Place the job away from the hosts and GPUs that it avoids, if there is room."""
        if job.spec.ports:
            without_clashes = [offer for offer in offers if not self._has_a_port_of(job, offer)]
            if 0 < len(without_clashes) < len(offers):
                choice = self._choose_healthy(job, shape, without_clashes)
                if choice.places:
                    return choice
        return self._choose_healthy(job, shape, offers)

    def _has_a_port_of(self, job: Job, offer: Offer) -> bool:
        """Whether a job on the offer's host has declared a port that this job declares too."""
        wanted = {each.port for each in job.spec.ports} - {ANY_PORT}
        neighbours = (self._state.jobs.get(job_id) for job_id in offer.host.job_ids())
        return any(
            each.port in wanted for other in neighbours if other for each in other.spec.ports
        )

    def _choose_healthy(self, job: Job, shape: Shape, offers: Sequence[Offer]) -> Choice:
        for better in self._steering.better_offers(job, shape, offers):
            if self._reservations or self._for_cores:  # These may be offers of other GPUs.
                ahead = self.reservations_ahead_of(job)
                better, _ = usable_offers(self._state, job, shape, better, ahead, self._now_s)
            choice = self._choose_among(job, shape, self.allowed_offers(job, better))
            if choice.places:
                return choice
        return self._choose_among(job, shape, offers)

    def _choose_among(self, job: Job, shape: Shape, offers: Sequence[Offer]) -> Choice:
        if not shape.gpus or not self._state.speeds.is_mixed:
            return Choice(self._places(job, shape, offers))
        return self._models.choose(job, partial(self._fit, job, shape, offers), self._now_s)

    def _fit(
        self, job: Job, shape: Shape, offers: Sequence[Offer], models: frozenset[str]
    ) -> Fit | None:
        """Return where the job would go on GPUs of these models, on the hosts of `offers`."""
        narrowed = shape._replace(models=models)
        if not models >= self._pool.free_models():
            offers = self._narrowed_offers(job, shape, narrowed, offers)
        places = self._places(job, narrowed, offers)
        return Fit(places, offers[0]) if places else None

    def _narrowed_offers(
        self, job: Job, shape: Shape, narrowed: Shape, offers: Sequence[Offer]
    ) -> Sequence[Offer]:
        """Return the offers of the shape's models. A host that has others too makes a new one."""
        if offers is self._pool.best_offers(shape):  # No offer has been ruled out.
            return self._pool.best_offers(narrowed)
        kept = [offer for offer in offers if offer.host.free.models <= narrowed.models]
        mixed_hosts = {offer.host for offer in offers if len(offer.host.free.models) > 1}
        if not (mixed_hosts := mixed_hosts - {offer.host for offer in kept}):
            return kept
        new: Sequence[Offer] = [
            offer for offer in self._pool.best_offers(narrowed) if offer.host in mixed_hosts
        ]
        for without_avoided_gpus in self._steering.better_offers(job, narrowed, new):
            new = without_avoided_gpus or new
        ahead = self.reservations_ahead_of(job)
        new, _ = usable_offers(self._state, job, narrowed, new, ahead, self._now_s)
        return sorted([*kept, *new])

    def _places(self, job: Job, shape: Shape, offers: Sequence[Offer]) -> list[Place]:
        places = []
        if job.resumed and job.resumes_on():  # It needs no copy where its folder is.
            places = place_as_before(offers, shape, job.earlier_hosts())
        return places or place(offers, shape, self._pool)
