"""The blocking Python client."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, Unpack, overload

from gpubus.api import methods
from gpubus.api.connection.blocking import Session
from gpubus.api.connection.locate import find_cluster
from gpubus.api.results import JobResult
from gpubus.api.submit.batch import Array, Batch, Grid, describe_job, describe_jobs
from gpubus.api.submit.env import File
from gpubus.api.submit.options import JobOptions
from gpubus.api.submit.specs import Command
from gpubus.home.paths import Home
from gpubus.services.client.core import Watch


class Job:
    """A submitted job. It runs on whether or not this object or its client lives."""

    def __init__(self, session: Session, home: Home, watch: Watch) -> None:
        self.id = watch.job_id
        self._session = session
        self._home = home
        self._watch = watch

    def __repr__(self) -> str:
        return f"<gpubus.Job {self.id}>"

    def wait(self, timeout: float | str | None = None) -> JobResult:
        """Wait for the job to end, and return its result, even if it failed.

        Raise TimeoutError after `timeout`, which is seconds or text such as "5m".
        """
        operation = methods.wait(self._session.core, [self._watch])
        (result,) = self._session.run(operation, methods.seconds(timeout))
        return result

    def show(self) -> JobResult:
        """Return the job as it is now, without waiting."""
        return self._session.run(methods.show(self._session.core, self.id))

    def cancel(self) -> None:
        """Cancel the job. It may still be stopping when this returns, and `wait` waits for that."""
        self._session.run(methods.cancel(self._session.core, self.id))

    def hold(self) -> None:
        """Keep a waiting job from starting until `release`. Any other job raises GpubusError."""
        self._session.run(methods.hold(self._session.core, self.id, True))

    def release(self) -> None:
        """Let a held job start."""
        self._session.run(methods.hold(self._session.core, self.id, False))

    def update(
        self,
        *,
        priority: int | None = None,
        time: float | str | None = None,
        max_parallel: int | None = None,
    ) -> None:
        """Change a job that has not ended. `max_parallel` is for its whole sweep; 0 lifts it."""
        self._session.run(methods.update(self._session.core, self.id, priority, time, max_parallel))

    def rerun(
        self, *, resume: bool = False, current: bool = False, **options: Unpack[JobOptions]
    ) -> "Job":
        """Submit this ended job again, and return the new job. The options replace its own.

        With `resume`, a snapshot job starts with all that this one wrote. With `current`, it takes
        the code and its data sets as they are now.
        """
        session = self._session
        operation = methods.rerun(
            session.core, self._home, session.user, self.id, options, resume=resume, current=current
        )
        return Job(session, self._home, session.run(operation))

    def logs(self, *, stderr: bool = False) -> bytes:
        """Return what the job has written so far to standard output, or to standard error."""
        return self._session.run(methods.read_log(self._session.core, self.id, stderr))

    def fetch(self, folder: File = ".", *, only: str | Sequence[str] | None = None) -> list[str]:
        """Bring a snapshot job's files into `folder`, and return the paths that were written."""
        return self._session.run(
            methods.fetch(self._session.core, self._home, self.id, folder, only)
        )


class Client:
    """A connection to the cluster, for one thread. It starts the local cluster if need be."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self._home = Home.locate(home)
        self._session = Session(find_cluster(self._home, start=True), quiet=True)
        self._core = self._session.core

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect. The jobs go on."""
        self._session.close()

    @overload
    def submit(
        self,
        command: Command,
        *,
        array: None = None,
        grid: None = None,
        **options: Unpack[JobOptions],
    ) -> Job: ...
    @overload
    def submit(
        self,
        command: Command,
        *,
        array: Array,
        grid: Grid | None = None,
        **options: Unpack[JobOptions],
    ) -> list[Job]: ...
    @overload
    def submit(
        self, command: Command, *, array: None = None, grid: Grid, **options: Unpack[JobOptions]
    ) -> list[Job]: ...
    def submit(
        self,
        command: Command,
        *,
        array: Array | None = None,
        grid: Grid | None = None,
        **options: Unpack[JobOptions],
    ) -> Job | list[Job]:
        """Queue a job, and return it once the scheduler has it on disk.

        With an `array`, such as "1-100", return a list with a job for each index. With a `grid`,
        such as {"lr": [0.1, 0.01]}, the list has a job for each combination. A request that can
        never work raises InputError. docs/reference/job-options.md lists the options.
        """
        jobs = self._send(describe_job(command, options, array, grid))
        return jobs[0] if array is None and grid is None else jobs

    def submit_many(self, commands: Iterable[Command], **options: Unpack[JobOptions]) -> list[Job]:
        """Queue a job for each command, in order. This is far quicker than a loop over `submit`.

        If only the first jobs are accepted, SubmitError is raised with those in its `jobs`.
        """
        return self._send(describe_jobs(commands, options))

    def wait(self, jobs: Iterable[Job], timeout: float | str | None = None) -> list[JobResult]:
        """Wait for all the jobs to end, and return their results. See `Job.wait`."""
        watches = methods.watches_of(self._core, jobs)
        return self._session.run(methods.wait(self._core, watches), methods.seconds(timeout))

    def job(self, job_id: int) -> Job:
        """Return a job that was submitted earlier, or from elsewhere."""
        return self._handle(self._session.run(methods.find(self._core, job_id)))

    def results(
        self,
        jobs: Iterable[Job | int] | Job | int | str | None = None,
        *,
        sweep: Job | int | None = None,
    ) -> list[dict[str, Any]]:
        """Return a row for each job, with its parameters and last metrics, without waiting.

        The rows are those of `gpubus results --json`. `jobs` are jobs, ids, or text such as "7-12".
        `sweep` instead names a whole sweep by any of its jobs, and reruns then stand in.
        """
        return self._session.run(methods.results(self._core, jobs, sweep))

    def speeds(self) -> dict[str, Any]:
        """Return what `gpubus speeds --json` prints: how fast each model is, for each command."""
        return self._session.run(methods.speeds(self._core))

    def push_data(self, folder: File, name: str, *, share: bool | None = None) -> int:
        """Send a folder as the newest version of the data set `name`, and return its number.

        A new data set is private unless `share` is true. With None, an old one stays as it was.
        """
        return self._session.run(methods.push_data(self._core, self._home, folder, name, share))

    def _send(self, batch: Batch) -> list[Job]:
        user = self._session.user
        return self._session.run(methods.submit(self._core, self._home, user, batch, self._handle))

    def _handle(self, watch: Watch) -> Job:
        return Job(self._session, self._home, watch)
