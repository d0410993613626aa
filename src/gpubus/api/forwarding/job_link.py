"""Opens streams to a job wherever it runs, through its wait in the queue and all its attempts."""

import asyncio
from collections.abc import Callable
from math import inf

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.messages.jobs import FINAL_STATES, Job, Lease
from gpubus.messages.streams import Target, job_ended
from gpubus.runtime.streams import Stream, StreamError
from gpubus.services.client import operations

ASK_EVERY_S = 0.5
RETRY_EVERY_S = 0.05


def lease_of(job: Job, rank: int | None) -> Lease | None:
    """Return the rank's lease while it has one. With no `rank`, that of the first rank left."""
    if job.state not in ("running", "unknown"):
        return None
    leases = job.staying()
    if rank is not None:
        leases = [lease for lease in job.leases[rank : rank + 1] if lease in leases]
    return leases[0] if leases else None


class JobLink:
    """The way to one rank of one job. It works while `follow` is running."""

    def __init__(self, session: AsyncSession, job_id: int, rank: int | None = None) -> None:
        self.job_id = job_id
        self._session = session
        self._rank = rank
        self._lease: Lease | None = None
        self.has_ended = False

    async def follow(self, on_lease: Callable[[Lease | None], None] = lambda _: None) -> Job:
        """Keep track of the job through any outage, and return it once it has ended."""
        core = self._session.core
        while True:
            listing = operations.list_jobs(core, operations.only(self.job_id), patience_s=inf)
            job = operations.the_job(await self._session.run(listing), self.job_id)
            self._lease = lease_of(job, self._rank)
            if job.state in FINAL_STATES:
                self.has_ended = True
                return job
            on_lease(self._lease)
            await asyncio.sleep(ASK_EVERY_S)

    async def open_stream(self, target: Target) -> Stream:
        """Wait until the job runs and its host answers, and return a stream to the target.

        Raise StreamError if the host refuses, or once the job has ended.
        """
        while not self.has_ended:
            if self._lease:
                try:
                    return await self._session.open_stream(self.job_id, self._lease, target)
                except StreamError as error:
                    if error.cause in ("refused", "denied"):
                        raise
            await asyncio.sleep(RETRY_EVERY_S)
        raise StreamError(job_ended(self.job_id))
