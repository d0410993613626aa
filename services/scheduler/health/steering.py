"""Keeps a waiting job from the spots at which it or its like have failed.

A job's shape in the queue says nothing of this, or a failure would have to move a whole sweep to
other lanes. Instead the granting cycle asks here about each job that it tries, which is only the
first of a lane. A spot is either **barred** to that job, which then waits rather than go there, or
**avoided**, which means that the job goes there only if there is no room elsewhere.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.host import Host
from gpubus.services.scheduler.capacity.placement import Place
from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.capacity.pool import Pool
from gpubus.services.scheduler.capacity.shape import Shape, Spot
from gpubus.services.scheduler.health.evidence import Case, Kind, kind_key, likeness_of, spots_of
from gpubus.services.scheduler.health.mishaps import Mishaps
from gpubus.services.scheduler.journal.siblings import asks_the_same
from gpubus.services.scheduler.queue.lanes import BACKFILL_DEPTH, Lane
from gpubus.services.scheduler.queue.orders.prediction import RunTimePredictor

RETRY_PATIENCE_S = 30.0  # How long a retry waits for another host, unless it is the last.
LAST_RETRY_PATIENCE_S = 3600.0  # The last waits longer still, while its like run elsewhere.
RETURN_PAUSE_S = 10.0  # How long a job waits once every host that could run it has returned it.
_PARTS_OF_A_LANE = (1.0, 0.5, 0.75, 0.25)  # Where in their lane a suspect's trials are taken from.


class Steering:
    """Answers for one job at a time. It only reads what `HostHealth` keeps."""

    def __init__(
        self,
        hosts: Mapping[str, Host],
        jobs: Mapping[int, Job],
        pool: Pool,
        predictor: RunTimePredictor,
        troubled: Mapping[Hashable, Kind],
        mishaps: Mapping[int, Mishaps],
    ) -> None:
        self.now_s = 0.0
        self.set_aside: frozenset[Spot] = frozenset()  # For everyone, whether or not on trial.
        self._hosts = hosts
        self._jobs = jobs
        self._pool = pool
        self._predictor = predictor
        self._troubled = troubled
        self._mishaps = mishaps
        self._real: Steering | None = None

    def follow(self, real: "Steering") -> None:
        """Bar what the real scheduler bars now. This is for a forecast's twin."""
        self._real = real

    # Barred spots.

    def shape_for(self, job: Job, shape: Shape) -> Shape:
        """Return the shape with the job's barred spots, or the very same object if it has none."""
        if self._real:
            return shape if job.attempts else self._real.shape_for(job, shape)
        if not self._troubled and not self._mishaps:
            return shape
        kind = self._troubled.get(kind_key(job))
        mishaps = self._mishaps.get(job.id)
        cases = [case for case in kind.suspects.values() if _binds(kind, case, job)] if kind else []
        closed = [case for case in cases if not case.trials.is_open(self.now_s)]
        firm = {case.spot for case in closed if case.is_settled()}
        if mishaps and self.now_s < mishaps.last_s + RETURN_PAUSE_S:
            firm.update(map(Spot, mishaps.returned_by))
        for_its_kind = firm | {case.spot for case in closed}
        choices = [for_its_kind]
        if mishaps:  # A job that has had bad luck once is not used for a trial.
            doubtful = for_its_kind | self.set_aside | {case.spot for case in cases}
            doubtful.update(map(Spot, mishaps.returned_by))
            choices = [
                doubtful | self._bars_of_a_retry(job, shape, kind, mishaps),
                doubtful,
                *choices,
            ]
        for spots in choices:
            if spots != firm and self._leaves_a_place(job, shape, frozenset(spots)):
                return shape._replace(barred=frozenset(spots))
        return shape._replace(barred=frozenset(firm)) if firm else shape

    def _leaves_a_place(self, job: Job, shape: Shape, barred: frozenset[Spot]) -> bool:
        return self._pool.is_worth_waiting_for(self._if_moved(job, shape)._replace(barred=barred))

    def _if_moved(self, job: Job, shape: Shape) -> Shape:
        """Return the shape that the job will have once its files have been copied."""
        if not shape.constraints or not (shape.constraints.resumes_on or shape.constraints.files):
            return shape
        hosts = [self._hosts.get(name) for name in shape.constraints.resumes_on]
        if all(host and host.moves_files() for host in hosts):
            return shape.with_files_anywhere()
        return shape

    def _bars_of_a_retry(
        self, job: Job, shape: Shape, kind: Kind | None, mishaps: Mishaps
    ) -> set[Spot]:
        """Return the spots at which the job failed at once, while another is worth the wait."""
        if kind is None:
            return set()
        failed_at = (spot for lease in mishaps.failed_on for spot in spots_of(lease))
        spots = {spot for spot in failed_at if not kind.has_run_well(spot, mishaps.granted_at)}
        if not spots:
            return spots
        is_last = job.failures >= job.spec.retries
        patience_s = LAST_RETRY_PATIENCE_S if is_last else RETRY_PATIENCE_S
        is_patient = self.now_s < mishaps.last_s + patience_s
        if self._like_run_elsewhere(job, spots):
            return spots if is_patient or is_last else set()
        if is_patient and job.sweep:  # Its siblings will soon show whether the spot works.
            return spots
        is_patient = self.now_s < mishaps.last_s + RETRY_PATIENCE_S
        if is_patient and job.is_tied():  # It has no offer from another host until it is copied.
            offers = self._pool.offers(self._if_moved(job, shape))
            if any(Spot(host.name) not in spots for host in offers):
                return spots
        return set()

    def _like_run_elsewhere(self, job: Job, spots: set[Spot]) -> bool:
        likeness = likeness_of(job)
        hosts = (self._hosts.get(spot.host) for spot in spots if spot.gpu is None)
        there = sum(
            not lease.after and likeness_of(self._jobs[job_id]) == likeness
            for host in hosts
            if host
            for job_id, lease in host.leases.values()
        )
        return self._predictor.count_running(likeness) > there

    def next_in_lane(self, lane: Lane) -> Job | None:
        """Return a job that may use the room which the lane's head leaves for its own reasons."""
        if lane.head.id not in self._mishaps:
            return None
        for entry in islice(lane.entries, 1, BACKFILL_DEPTH):
            job = entry.job
            if job.id not in self._mishaps or self._pool.offers(
                self.shape_for(job, lane.key.shape)
            ):
                return job
        return None

    # Avoided spots.

    def better_offers(
        self, job: Job, shape: Shape, offers: Sequence[Offer]
    ) -> Iterator[Sequence[Offer]]:
        """Yield the offers without the job's avoided hosts, and then without its avoided GPUs."""
        if not offers or not (self._troubled or self.set_aside or job.failures):
            return
        kind = self._troubled.get(kind_key(job))
        avoided = set(self.set_aside)
        if job.failures and job.earlier:
            avoided.update(spot for lease in job.earlier[-1] for spot in spots_of(lease))
        if job.id in self._mishaps:
            earlier = self._mishaps[job.id].failed_on
            avoided.update(spot for lease in earlier for spot in spots_of(lease))
        if not avoided and not (kind and kind.cases):
            return

        def is_avoided(spot: Spot) -> bool:
            return spot in avoided or (kind is not None and spot in kind.cases)

        without_gpus = []
        for offer in offers:
            name = offer.host_name
            if any(is_avoided(Spot(name, gpu)) for gpu in offer.gpus):
                gpus = {Spot(name, gpu) for gpu in offer.host.free.gpus}
                barred = shape.barred.union(filter(is_avoided, gpus))
                if other := self._pool.offer(offer.host, shape._replace(barred=barred)):
                    without_gpus.append(other)
            else:
                without_gpus.append(offer)
        without_gpus.sort()
        yield [offer for offer in without_gpus if not is_avoided(Spot(offer.host_name))]
        yield without_gpus

    def may_line_up(self, job: Job, host: Host, gpus: tuple[int, ...]) -> bool:
        """Whether the job may be granted ahead there. A doubtful spot would fail a whole line."""
        if not (self._troubled or self.set_aside or job.failures):
            return True
        kind = self._troubled.get(kind_key(job))
        spots = [Spot(host.name), *(Spot(host.name, gpu) for gpu in gpus)]
        if any(spot in self.set_aside or (kind and spot in kind.cases) for spot in spots):
            return False
        if job.id in self._mishaps and host.name in self._mishaps[job.id].returned_by:
            return False
        has_failed_there = job.failures and job.earlier[-1][0].host == host.name
        return not (has_failed_there and len(self._hosts) > 1)

    def job_for_trial(self, job: Job, places: Sequence[Place], lane: Lane) -> Job:
        """Return the job to grant in place of `job`: at a suspect, a sibling from far behind it."""
        if not self._troubled or job.sweep is None or job.attempts:
            return job
        kind = self._troubled.get(kind_key(job))
        host, gpus = places[0]
        spots = [Spot(host.name), *(Spot(host.name, gpu) for gpu in gpus)]
        cases = [kind.suspects[spot] for spot in spots if spot in kind.suspects] if kind else []
        if not cases or cases[0].standing != "suspect":
            return job
        part = _PARTS_OF_A_LANE[cases[0].failed_trials % len(_PARTS_OF_A_LANE)]
        position = int(part * (len(lane.entries) - 1))
        while position:  # The lane may go on with other sweeps.
            other = lane.entries[position].job
            if (
                other.sweep == job.sweep
                and not other.attempts
                and asks_the_same(job.spec, other.spec)
            ):
                return other
            position //= 2
        return job

    # What users are told.

    def is_kept_from(self, job: Job, host: Host) -> bool:
        """Whether the host is set aside, for everyone or for the job's kind."""
        kind = self._troubled.get(kind_key(job))
        case = kind.suspects.get(Spot(host.name)) if kind else None
        return host.is_set_aside() or (case is not None and case.is_settled())

    def why_barred(self, job: Job, spot: Spot) -> str:
        """Return a clause that says why the job is kept from one of its barred spots."""
        name = spot.host if spot.gpu is None else f"GPU {spot.gpu} of {spot.host}"
        host = self._hosts.get(spot.host)
        if host and spot.gpu in host.asides:
            return f"{name} is set aside: {host.asides[spot.gpu].reason}"
        kind = self._troubled.get(kind_key(job))
        if kind and (case := kind.suspects.get(spot)):
            return f"jobs like it are kept from {name} for now: {kind.reason_for(case)}"
        if job.id in self._mishaps and spot.host in self._mishaps[job.id].returned_by:
            return f"{name} could not start it"
        return f"it failed at once on {name}"


def _binds(kind: Kind, case: Case, job: Job) -> bool:
    """Whether the case holds this job back. One with `--host` is its owner's own experiment."""
    if case.standing == "returned":
        return True
    if job.spec.host and case.spot.gpu is None:
        return False
    return case.standing == "convicted" or not kind.may_be_mended(job)
