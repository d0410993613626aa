"""Backfill: starts a later job in reserved room, because it will not delay the job that waits.

Reserved room stands idle until enough of it has gathered. Say that a host has 4 GPUs, of which one
is free and the others are stated to be free in an hour. A job that wants all 4 reserves the host.
A job that wants one GPU for ten minutes may still have the free one, and a job of two hours may
not.

Backfill has two steps, which the granting cycle in `cycle.py` takes:

1. **Reserve with a time limit**, for a job that does not fit. The `backfill` and `fair` orders use
   `reserve_in_time`, which goes by the run times that users state. `auto` uses `reserve_and_lend`,
   which goes by predictions, and so may delay the job a little. The other orders never backfill.
2. **Filter the offers** of each later job, in `usable_offers`. A job that ends within the limit may
   take any offer. A longer one may take only what the waiting job will not need.

If a job is refused only for its length, a shorter one of its shape could still start. So
`usable_offers` also says how short, and `Walk.add_backfill` in `queue/walk.py` finds such jobs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.free import Claim
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.capacity.pool import Pool
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.granting.reservations import (
    Bid,
    Reservation,
    as_prospects,
    cheapest,
    offer_around,
    reserve_nearest,
)
from gpubus.services.scheduler.queue.orders.base import stated_s
from gpubus.services.scheduler.state.cluster import ClusterState

LOAN_PER_AGE = 0.5  # A job is taken to be half done, but borrowers overrun their predictions.
# Bids are cached, so they must not change as time passes. Every job ages at the same rate, so ages
# as of one fixed moment are in the same order as the ages now.
_AGES_AS_OF_S = 0.0
_NO_WAIT = -inf  # The best bid: no job is in the way.

Jobs = Mapping[int, Job]


# Step 1: reserve with a time limit.


def reserve_in_time(
    job_id: int, shape: Shape, pool: Pool, vlan: int | None, jobs: Jobs, now_s: float
) -> Reservation:
    """Reserve the hosts that will have room first, if their jobs end when they said."""
    end_of = partial(_stated_end_s, jobs)
    bids = pool.ask_all("stated ends", shape, partial(_bids_by_wait, end_of)).sorted
    chosen = cheapest(bids, shape, pool, vlan)
    start_s = max(now_s, *(bid.cost for bid in chosen))
    if start_s == inf:  # A job in the way states no time, so it might end at any moment.
        return reserve_nearest(job_id, shape, pool, vlan)
    hosts = as_prospects(chosen, shape, pool)
    return Reservation(job_id, shape, hosts, start_s=start_s, end_of=end_of)


def reserve_and_lend(
    job_id: int, shape: Shape, pool: Pool, jobs: Jobs, now_s: float
) -> Reservation:
    """Reserve the hosts where the jobs in the way are youngest, and so likely to end soonest.

    Another job may borrow the room if it is predicted to run for at most `LOAN_PER_AGE` times the
    age of the oldest job in the way. With no job in the way, nothing is lent.
    """
    age_of = partial(_age_s, jobs, _AGES_AS_OF_S)
    bids = pool.ask_all("ages", shape, partial(_bids_by_wait, age_of)).sorted
    chosen = cheapest(bids, shape, pool, vlan=None)
    aged_since_s = now_s - _AGES_AS_OF_S
    oldest_age_s = max(bid.cost for bid in chosen) + aged_since_s
    max_loan_s = LOAN_PER_AGE * oldest_age_s if oldest_age_s >= 0 else None
    return Reservation(job_id, shape, as_prospects(chosen, shape, pool), max_loan_s=max_loan_s)


def _bids_by_wait(
    wait_for: Callable[[Host, Claim], float], host: Host, shape: Shape
) -> list[Bid[float]]:
    """Bid for each rank the longest wait for a claim that is in its way.

    `wait_for` gives a number that is greater for a claim that is expected to end later.
    """
    if not host.ranks_if_idle(shape):
        return []
    claims = sorted(host.claims(), key=partial(wait_for, host))
    return [
        Bid(wait_for(host, claims[ended - 1]) if ended else _NO_WAIT, host.name, host)
        for ended in host.free.ends_needed(shape, claims)
    ]


def _stated_end_s(jobs: Jobs, host: Host, claim: Claim) -> float:
    job = _job_of(host, claim, jobs)
    return (job.granted_at or 0) + stated_s(job.spec) if job else _NO_WAIT


def _age_s(jobs: Jobs, as_of_s: float, host: Host, claim: Claim) -> float:
    """Return the age of the claim's job at `as_of_s`, which is negative if it started later."""
    job = _job_of(host, claim, jobs)
    return as_of_s - (job.granted_at or 0) if job else _NO_WAIT


def _job_of(host: Host, claim: Claim, jobs: Jobs) -> Job | None:
    """Return the claim's job, or None for a stray or a booking, neither of which lasts."""
    entry = host.leases.get(claim.number)
    return jobs[entry.job_id] if entry else None


# Step 2: filter the offers.


def usable_offers(
    state: ClusterState,
    job: Job,
    shape: Shape,
    offers: Sequence[Offer],
    ahead: list[Reservation],
    now_s: float,
) -> tuple[Sequence[Offer], float | None]:
    """Return the offers that `job` can take without delaying a reservation in `ahead`.

    The second value is the longest that a job could run on the reserved room and still end in
    time. It is None if no offer was ruled out, or if no job would be short enough.
    """
    max_backfill_s = None
    for reservation in ahead:
        run_s, limit_s = _run_and_limit_s(state, job, reservation, now_s)
        if run_s <= limit_s:
            continue
        if hosts := {offer.host for offer in offers if reservation.is_hurt_by(offer, shape)}:
            harmless = [offer for offer in offers if offer.host not in hosts]
            around = (offer_around(ahead, host, shape, state.pool) for host in hosts)
            offers = sorted([*harmless, *filter(None, around)])
            if limit_s >= (max_backfill_s or 0):
                max_backfill_s = limit_s
    return offers, max_backfill_s


def _run_and_limit_s(
    state: ClusterState, job: Job, reservation: Reservation, now_s: float
) -> tuple[float, float]:
    """Return how long the job would keep the reserved room, and how long it may.

    The limit is below zero for a reservation that allows no backfill.
    """
    loan_s = reservation.max_loan_s
    if loan_s is not None and job.spec.priority >= state.jobs[reservation.job_id].spec.priority:
        run_s = state.predictor.predict_s(job, now_s)
        if state.speeds.is_mixed and job.spec.estimate_s is None:
            models = (model for host in reservation.hosts for model in host.free.models)
            run_s /= state.speeds.of(job).speed_on(models)
        return run_s, loan_s
    return state.queue.order.run_s(job), reservation.start_s - now_s
