"""Reads from the scheduler the waiting jobs that pilots could run, and says why not the others."""

from collections.abc import Callable, Iterable
from functools import cache

from gpubus.api.session import Session
from gpubus.bus.calls import call
from gpubus.cluster.pilots.demand import why_not
from gpubus.cluster.pilots.terms import Terms
from gpubus.home.sharing import proof_of
from gpubus.messages.frames import JobList, ListJobs
from gpubus.messages.jobs import Job, JobSpec, Selection
from gpubus.messages.members import SCHEDULER


class Backlog:
    """Pilots are taken to see the paths that this machine sees, until one shows otherwise."""

    def __init__(self, session: Session, terms: Terms, say: Callable[[str], None]) -> None:
        self._session, self._terms, self._say = session, terms, say
        self._told: set[str] = set()
        self._unseen: set[tuple[bytes, ...]] = set()

    def read(self) -> list[Job]:
        """Only as much of a long queue as would fill every pilot."""
        offer, cap = self._terms.offer, self._terms.cap
        waiting, after_id, proof = list[Job](), 0, cache(proof_of)
        while True:
            query = ListJobs(Selection(unfinished=True), after_id)
            page = self._session.run(call(self._session.core, SCHEDULER, query, JobList))
            for job in (job for job in page.jobs if job.state == "queued"):
                why = why_not(job.spec, offer, cap, proof)
                if not why and _paths_of(job.spec) in self._unseen:
                    why = "an idle pilot did not take it, so the nodes seem to lack its paths"
                if not why:
                    waiting.append(job)
                elif why not in self._told:
                    self._told.add(why)
                    self._say(f"no pilot for job {job.id} or its like: {why}.")
            if not page.more or len(waiting) >= cap * max(offer.gpus, offer.cpu_jobs):
                return waiting
            after_id = page.jobs[-1].id

    def give_up_on(self, jobs: Iterable[Job]) -> None:
        """They waited all through a pilot's idle time. A gang may have waited for its others."""
        for job in jobs:
            if (paths := _paths_of(job.spec)) and self._terms.offer.ranks_of(
                job.spec
            ) >= job.spec.nodes:
                self._unseen.add(paths)


def _paths_of(spec: JobSpec) -> tuple[bytes, ...]:
    return (*spec.needs, spec.shared.path) if spec.shared else spec.needs
