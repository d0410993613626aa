"""Submits an Executor's jobs and collects their results, all on one event loop.

A **watch** is the client's view of one job, which the scheduler's notices keep up to date.
"""

import asyncio
import heapq
from collections.abc import Callable, Coroutine
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.executor.call_jobs import CallJob
from gpubus.api.observer import Observer
from gpubus.api.submit import send
from gpubus.bus.calls import until
from gpubus.home.paths import Home
from gpubus.messages import levels
from gpubus.messages.jobs import Job, Lease
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.services.client import operations, relay
from gpubus.services.client.core import Watch
from gpubus.services.client.logs import read

RENEW_EVERY_S = 2.0
LOOK_EVERY_S = 5.0  # For a grant whose notice was lost.
LAST_LINES = 20


class Result(NamedTuple):
    """What a call's job sent back: the function's value, or its exception."""

    pickled: bytes
    was_confined: bool


# How a call's job ended: with a result, with an error in its place, or cancelled (None).
Ending = Result | GpubusError | None


class Tracker:
    """Watches each job that it submits, and calls `on_end` with the job's id and its ending."""

    def __init__(self, home: Home, on_end: Callable[[int, Ending], None]) -> None:
        self._session = AsyncSession(home, quiet=False)
        self._on_end = on_end
        self._core = self._session.core
        self._watches: dict[int, Watch] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        await self._session.run(operations.require(self._core, levels.RELAYS))
        self._spawn(self._keep_collecting())
        self._spawn(self._keep_renewing())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._session.close()

    async def submit(self, call_job: CallJob) -> Watch:
        session = self._session
        (watch,) = await session.run(
            send.send(self._core, session.home, session.user, call_job.batch, Observer())
        )
        self._watches[watch.job_id] = watch
        if call_job.to_send:
            self._spawn(self._hand_over(watch, call_job.to_send))
        return watch

    async def cancel(self, job_id: int) -> None:
        with suppress(GpubusError):
            await self._session.run(operations.cancel(self._core, operations.only(job_id), inf))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _keep_collecting(self) -> None:
        """Start to collect each job's result as soon as the job has ended."""
        while True:
            with suppress(TimeoutError, Unreachable):
                await self._session.run(until(lambda: bool(self._core.news)), RENEW_EVERY_S)
            for job in [watch.ended for watch in self._watches.values() if watch.ended]:
                del self._watches[job.id]
                self._spawn(self._collect(job))

    async def _keep_renewing(self) -> None:
        """Renew the watches a batch at a time, the stalest first, since a notice can be lost."""
        while True:
            await asyncio.sleep(RENEW_EVERY_S)
            watches = self._watches.values()
            batch = heapq.nsmallest(operations.WATCH_BATCH, watches, lambda each: each.renew_at_s)
            try:
                if batch:
                    await self._session.run(operations.renew(self._core, batch))
            except GpubusError:  # One was pruned, or this user's key is revoked.
                for watch in batch:
                    await self._renew_alone(watch)

    async def _renew_alone(self, watch: Watch) -> None:
        try:
            await self._session.run(operations.renew(self._core, [watch]))
        except GpubusError as error:
            if self._watches.pop(watch.job_id, None):
                self._on_end(watch.job_id, error)

    async def _hand_over(self, watch: Watch, call: bytes) -> None:
        """Send a large call to each lease that the job gets: it may be retried, or be a gang."""
        run = self._session.run
        served: set[Lease] = set()

        async def serve(lease: Lease) -> None:
            def is_over() -> bool:
                return bool(watch.ended) or lease not in watch.leases

            served.add(lease)
            try:
                await run(
                    relay.hand_over(self._core, watch, self._session.user, lease, call, is_over)
                )
            except GpubusError as error:
                if self._watches.pop(watch.job_id, None):
                    self._on_end(watch.job_id, error)
                await self.cancel(watch.job_id)

        while not watch.ended:
            for lease in {*watch.leases} - served:
                self._spawn(serve(lease))
            await asyncio.sleep(0)
            try:
                await run(
                    until(lambda: bool(watch.ended or {*watch.leases} - served)), LOOK_EVERY_S
                )
            except (TimeoutError, Unreachable):
                with suppress(GpubusError):
                    self._core.learn(await run(operations.show(self._core, watch.job_id)))

    async def _collect(self, job: Job) -> None:
        try:
            self._on_end(job.id, None if job.state == "cancelled" else await self._result_of(job))
        except GpubusError as error:
            self._on_end(job.id, error)

    async def _result_of(self, job: Job) -> Result:
        """Return an ended job's result. If it left none, raise with the end of its stderr."""
        run = self._session.run
        stderr_parts: list[bytes] = []
        if (outcome := job.outcome) and (job.leases or job.builds):
            may_have_one = job.leases and outcome.cause == "exited" and outcome.exit_code in (0, 1)
            if may_have_one and (result := await run(relay.read_result(self._core, job))):
                return Result(pickled=result, was_confined=bool(job.start and job.start.confined))
            reader = read.Reader(
                job.id,
                job.user,
                ["stderr"],
                lambda _, data: stderr_parts.append(data),
                tail_lines=LAST_LINES,
            )
            with suppress(GpubusError):
                await run(read.read(self._core, job, reader))
        why = job.reason or "its function never returned"
        stderr_end = b"".join(stderr_parts)[-4000:].decode(errors="replace")
        raise GpubusError(f"job {job.id} {job.state}: {why}\n{stderr_end}".rstrip())
