"""The asyncio Python client."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, Unpack, overload

from gpubus.api import methods
from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.results import JobResult
from gpubus.api.submit.batch import Array, Batch, Grid, describe_job, describe_jobs
from gpubus.api.submit.env import File
from gpubus.api.submit.options import JobOptions
from gpubus.api.submit.specs import Command
from gpubus.home.paths import Home
from gpubus.services.client.core import Watch


class AsyncJob:
    """A submitted job. Its methods are those of `Job`, as coroutines."""

    def __init__(self, session: AsyncSession, watch: Watch) -> None:
        self.id = watch.job_id
        self._session = session
        self._watch = watch

    def __repr__(self) -> str:
        return f"<gpubus.AsyncJob {self.id}>"

    async def wait(self, timeout: float | str | None = None) -> JobResult:
        operation = methods.wait(self._session.core, [self._watch])
        (result,) = await self._session.run(operation, methods.seconds(timeout))
        return result

    async def show(self) -> JobResult:
        return await self._session.run(methods.show(self._session.core, self.id))

    async def cancel(self) -> None:
        await self._session.run(methods.cancel(self._session.core, self.id))

    async def hold(self) -> None:
        await self._session.run(methods.hold(self._session.core, self.id, True))

    async def release(self) -> None:
        await self._session.run(methods.hold(self._session.core, self.id, False))

    async def update(
        self,
        *,
        priority: int | None = None,
        time: float | str | None = None,
        max_parallel: int | None = None,
    ) -> None:
        core = self._session.core
        await self._session.run(methods.update(core, self.id, priority, time, max_parallel))

    async def rerun(
        self, *, resume: bool = False, current: bool = False, **options: Unpack[JobOptions]
    ) -> "AsyncJob":
        session = self._session
        operation = methods.rerun(
            session.core,
            session.home,
            session.user,
            self.id,
            options,
            resume=resume,
            current=current,
        )
        return AsyncJob(session, await session.run(operation))

    async def logs(self, *, stderr: bool = False) -> bytes:
        return await self._session.run(methods.read_log(self._session.core, self.id, stderr))

    async def fetch(
        self, folder: File = ".", *, only: str | Sequence[str] | None = None
    ) -> list[str]:
        session = self._session
        return await session.run(methods.fetch(session.core, session.home, self.id, folder, only))


class AsyncClient:
    """A connection whose methods are `Client`'s, as coroutines. Tasks on one loop may share it."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self._session = AsyncSession(Home.locate(home))
        self._core = self._session.core

    async def __aenter__(self) -> Self:
        await self._session.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    @overload
    async def submit(
        self,
        command: Command,
        *,
        array: None = None,
        grid: None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncJob: ...
    @overload
    async def submit(
        self,
        command: Command,
        *,
        array: Array,
        grid: Grid | None = None,
        **options: Unpack[JobOptions],
    ) -> list[AsyncJob]: ...
    @overload
    async def submit(
        self, command: Command, *, array: None = None, grid: Grid, **options: Unpack[JobOptions]
    ) -> list[AsyncJob]: ...
    async def submit(
        self,
        command: Command,
        *,
        array: Array | None = None,
        grid: Grid | None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncJob | list[AsyncJob]:
        jobs = await self._send(describe_job(command, options, array, grid))
        return jobs[0] if array is None and grid is None else jobs

    async def submit_many(
        self, commands: Iterable[Command], **options: Unpack[JobOptions]
    ) -> list[AsyncJob]:
        return await self._send(describe_jobs(commands, options))

    async def wait(
        self, jobs: Iterable[AsyncJob], timeout: float | str | None = None
    ) -> list[JobResult]:
        watches = methods.watches_of(self._core, jobs)
        return await self._session.run(methods.wait(self._core, watches), methods.seconds(timeout))

    async def job(self, job_id: int) -> AsyncJob:
        return self._handle(await self._session.run(methods.find(self._core, job_id)))

    async def results(
        self,
        jobs: Iterable[AsyncJob | int] | AsyncJob | int | str | None = None,
        *,
        sweep: AsyncJob | int | None = None,
    ) -> list[dict[str, Any]]:
        return await self._session.run(methods.results(self._core, jobs, sweep))

    async def speeds(self) -> dict[str, Any]:
        return await self._session.run(methods.speeds(self._core))

    async def push_data(self, folder: File, name: str, *, share: bool | None = None) -> int:
        session = self._session
        return await session.run(methods.push_data(self._core, session.home, folder, name, share))

    async def _send(self, batch: Batch) -> list[AsyncJob]:
        session = self._session
        await session.open()
        return await session.run(
            methods.submit(self._core, session.home, session.user, batch, self._handle)
        )

    def _handle(self, watch: Watch) -> AsyncJob:
        return AsyncJob(self._session, watch)
