"""A `concurrent.futures.Executor` that runs each call as a job.

Three threads share the work. The caller's thread pickles a call (call_jobs.py), and waits until its
job is accepted. A second runs an event loop, on which a Tracker talks with the cluster. A third
unpickles the results and completes the futures. That one is separate so that a future's callback
may submit again, which on the loop's own thread would deadlock.
"""

import asyncio
import atexit
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, ParamSpec, TypeVar, Unpack

from gpubus.api.executor import call_jobs
from gpubus.api.executor.tracker import Ending, Result, Tracker
from gpubus.api.observer import PythonObserver
from gpubus.api.submit.options import JobOptions
from gpubus.home.paths import Home
from gpubus.model.errors import InputError
from gpubus.services.client.core import Watch
from gpubus.services.host.keeper.denials import HINT

P = ParamSpec("P")
T = TypeVar("T")
CANCEL_WITHIN_S = 30.0


class JobFuture(concurrent.futures.Future[T]):
    """A call's future. It stays pending while its job runs, so that `cancel` can stop the job."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.job_id = watch.job_id
        self._watch = watch

    def running(self) -> bool:
        return not self._watch.is_queued and not self.done()


class Executor(concurrent.futures.Executor):
    """Runs each call as a job with these options. It starts the local cluster if need be."""

    def __init__(
        self, home: str | os.PathLike[str] | None = None, **options: Unpack[JobOptions]
    ) -> None:
        if misfits := {"shell", "max_parallel", "max_workers"} & options.keys():
            raise InputError(
                f"{min(misfits)} is not an Executor's option.\n"
                "Each call is one job, and as many run at once as the cluster has room for."
            )
        # A bad option is an error here, and not later. A doubtful one is warned of here, once.
        trial = call_jobs.describe_call(print, (), {}, options).batch
        for warning in trial.warnings:
            PythonObserver().warn(warning)
        spec = trial.specs[0]
        self._root = Path(os.fsdecode(spec.cwd)) if spec.subfolder else None
        self._options = options
        self._is_shut = False
        self._futures: dict[int, JobFuture[Any]] = {}  # The unfinished ones, by job id.
        self._submitting = threading.RLock()
        self._closing = threading.Lock()
        self._cancels: list[concurrent.futures.Future[Any]] = []  # Closing waits for these.
        # Each job's id and ending, for the resolving thread. None stops that thread.
        self._endings: SimpleQueue[tuple[int, Ending] | None] = SimpleQueue()
        self._tracker = Tracker(Home.locate(home), lambda *ending: self._endings.put(ending))
        self._loop = asyncio.new_event_loop()
        self._looping = _started(self._loop.run_forever)
        self._resolving = _started(self._keep_resolving)
        try:
            self._on_loop(self._tracker.open()).result()
        except BaseException:
            self._close()
            raise
        atexit.register(self.shutdown)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        """Queue the call as a job, and return its future once the scheduler has the job on disk."""
        call_job = call_jobs.describe_call(fn, args, kwargs, self._options, self._root)
        with self._submitting:
            if self._is_shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            sending = self._on_loop(self._send(call_job))
            try:
                return sending.result()
            except KeyboardInterrupt:  # Nobody will have the job's future, so the job must not run.
                sending.add_done_callback(_cancel_if_sent)
                self._cancels.append(sending)
                raise

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._submitting:
            self._is_shut = True
        if cancel_futures:
            for future in list(self._futures.values()):
                if not future.running():
                    future.cancel()
        if wait:
            self._close()
        else:
            _started(self._close)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        """Wait for the jobs. After an exception, cancel them: nobody will ask for their results."""
        try:
            if kind is None:
                self.shutdown()
        finally:
            for future in reversed(list(self._futures.values())):
                future.cancel()
            self.shutdown()
        return False

    async def _send(self, call_job: call_jobs.CallJob) -> JobFuture[Any]:
        future = JobFuture[Any](await self._tracker.submit(call_job))
        self._futures[future.job_id] = future
        future.add_done_callback(partial(self._on_done, future.job_id))
        return future

    def _on_done(self, job_id: int, future: concurrent.futures.Future[Any]) -> None:
        if future.cancelled():
            self._cancels.append(self._on_loop(self._tracker.cancel(job_id)))
            future.set_running_or_notify_cancel()
        del self._futures[job_id]

    def _keep_resolving(self) -> None:
        while item := self._endings.get():
            job_id, ending = item
            if future := self._futures.get(job_id):
                with suppress(concurrent.futures.InvalidStateError):  # It was just cancelled.
                    _resolve(future, ending)

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _close(self) -> None:
        """Wait for the jobs and for any cancels on their way, and then stop both threads."""
        concurrent.futures.wait(list(self._futures.values()))
        for _ in range(2):  # An interrupted submit is followed by its cancel.
            concurrent.futures.wait(self._cancels, CANCEL_WITHIN_S)
            with self._closing:
                if not self._loop.is_closed():
                    self._on_loop(asyncio.sleep(0)).result()
        with self._closing:
            if not self._loop.is_closed():
                self._on_loop(self._tracker.close()).result()
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._looping.join()
                self._loop.close()
                self._endings.put(None)
        if threading.current_thread() is not self._resolving:
            self._resolving.join()
        atexit.unregister(self.shutdown)


def _cancel_if_sent(sending: concurrent.futures.Future[JobFuture[Any]]) -> None:
    if not sending.cancelled() and sending.exception() is None:
        sending.result().cancel()


def _resolve(future: JobFuture[Any], ending: Ending) -> None:
    if ending is None:
        future.cancel()
        return
    if not isinstance(ending, Result):
        future.set_exception(ending)
        return
    try:
        value, error = call_jobs.unpack_result(ending.pickled, future.job_id)
    except Exception as fault:  # The job's host lost a part of the result.
        value, error = None, fault
    if isinstance(error, PermissionError) and ending.was_confined:
        error.add_note(f"gpubus: {HINT}.")
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)


def _started(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True, name="gpubus-executor")
    thread.start()
    return thread
