"""Where each unfinished job has failed at once, and which hosts have returned it.

A job's own retry is also the best witness there is. In a lab where jobs come one by one, no kind
ever builds a case. So `Trickle` notices a spot on which unrelated jobs fail and then run elsewhere.
"""

from collections.abc import Hashable
from math import inf
from typing import NamedTuple

from gpubus.messages.jobs import Lease
from gpubus.services.scheduler.capacity.shape import Spot

MOST_FAILURES_KEPT = 8
FEWEST_UNRELATED = 3
ONE_OCCASION_S = 600.0  # Like jobs that are submitted within about this time count as one.


class Mishaps:
    """One job's bad luck so far."""

    def __init__(self) -> None:
        self.failed_on: list[Lease] = []
        self.granted_at = -inf  # Of the last of those attempts.
        self.returned_by: set[str] = set()
        self.returns = 0
        self.last_s = -inf

    def forget(self, host: str) -> None:
        self.failed_on = [lease for lease in self.failed_on if lease.host != host]
        self.returned_by.discard(host)


class _Failure(NamedTuple):
    occasion: Hashable
    why: str
    has_run_elsewhere: bool


class Trickle:
    """The retried jobs that have failed at once at each spot since any job ran well there."""

    def __init__(self) -> None:
        self.by_spot: dict[Spot, dict[int, _Failure]] = {}

    def on_failure(
        self, spot: Spot, job_id: int, kind: Hashable, submitted_at: float, why: str
    ) -> None:
        failures = self.by_spot.setdefault(spot, {})
        occasion = (kind, submitted_at // ONE_OCCASION_S)
        failures[job_id] = _Failure(occasion, why, has_run_elsewhere=False)
        if len(failures) > 10 * FEWEST_UNRELATED:
            del failures[next(iter(failures))]

    def on_run_elsewhere(self, spot: Spot, job_id: int) -> str | None:
        """Note that a job which failed there has run well. Return any reason to set it aside."""
        failures = self.by_spot.get(spot, {})
        if (failure := failures.get(job_id)) is None:
            return None
        failures[job_id] = failure._replace(has_run_elsewhere=True)
        occasions = {each.occasion for each in failures.values() if each.has_run_elsewhere}
        if len(occasions) < FEWEST_UNRELATED:
            return None
        del self.by_spot[spot]
        return (
            f"{len(occasions)} unrelated jobs failed there at once (job {job_id}: {failure.why}), "
            "and then ran well elsewhere"
        )

    def clear(self, spot: Spot) -> None:
        self.by_spot.pop(spot, None)
