"""Forwards a job's ports and input in a thread, while a blocking command sees the job through."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from math import inf
from typing import Any, TypeVar

import uvloop

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.forwarding.forwarder import ForwardedPort, Forwarder
from gpubus.api.forwarding.job_link import JobLink
from gpubus.api.forwarding.stdin_sender import StdinSender
from gpubus.cli.terminal import say
from gpubus.home.paths import Home
from gpubus.messages.specs import JobSpec
from gpubus.model.errors import GpubusError
from gpubus.services.client import operations

T = TypeVar("T")
_STDIN = 0


class Forwarding:
    """Carries out a spec's `--port` and `--stdin`. Call `listen`, submit, `start`, and `close`."""

    def __init__(self, spec: JobSpec) -> None:
        self.has_failed = False
        self._spec = spec
        self._session = AsyncSession(Home.locate(), start=False)
        self._forwarder = Forwarder(self._session, spec.ports, say)
        self._sender = StdinSender(_STDIN)
        self._tasks: list[asyncio.Task[Any]] = []
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def listen(self) -> None:
        """Take the local ports, and raise GpubusError if the job had better not be submitted."""
        if self._session.home.is_a_jobs():
            raise GpubusError(
                "a job's key cannot connect to another job, as --port and --stdin would.\n"
                "Leave them out."
            )
        if self._spec.ports:
            self._call(self._forwarder.listen(self._spec)).result()

    @property
    def ports(self) -> list[ForwardedPort]:
        """The spec's ports, each with the local one that `listen` has taken for it."""
        return self._forwarder.ports

    def start(self, job_id: int) -> None:
        self._call(self._start(job_id)).result()

    def owes_input(self) -> bool:
        """Return whether the job would be left without the rest of its input."""
        return self._spec.stdin and not self._sender.is_done

    def close(self, *, has_job_ended: bool) -> None:
        """Stop forwarding. If the job has ended, its last bytes get a moment to arrive first."""
        self._call(self._close(has_job_ended)).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _start(self, job_id: int) -> None:
        if self._spec.ports:
            self._tasks.append(asyncio.create_task(self._forward(job_id)))
        if self._spec.stdin:
            link = JobLink(self._session, job_id)
            self._tasks.append(asyncio.create_task(link.follow()))
            self._tasks.append(asyncio.create_task(self._send_input(link)))

    async def _forward(self, job_id: int) -> None:
        try:
            await self._forwarder.serve(job_id)
        except GpubusError as error:
            self.has_failed = True
            say(f"the ports of job {job_id} are no longer forwarded: {error}")

    async def _send_input(self, link: JobLink) -> None:
        try:
            await self._sender.send(link)
        except GpubusError as error:
            self.has_failed = True
            say(f"job {link.job_id} is being cancelled for want of its input: {error}")
            only_it = operations.only(link.job_id)
            await self._session.run(operations.cancel(self._session.core, only_it, patience_s=inf))

    async def _close(self, has_job_ended: bool) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if has_job_ended:
            await self._forwarder.drain()
        await self._forwarder.close()
        await self._session.close()
