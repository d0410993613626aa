"""Streams a job's output until the job has ended and all of it is out."""

from collections.abc import Callable
from contextlib import suppress
from math import inf

from gpubus.bus.calls import Call, Operation, answer_of
from gpubus.messages.frames import JobList, ListJobs, LogChunk
from gpubus.messages.jobs import FINAL_STATES, Job, Lease
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.services.client.core import ClientCore, Watch
from gpubus.services.client.logs import Cursor, Reader, catch_up
from gpubus.services.client.operations import only, the_job

FIRST_LOOK_S = 0.3  # A job that starts at once needs no word on why it waits.
LOOK_EVERY_S = 1.0
LONGEST_RESEND_S = 3.0


class Follower:
    def __init__(
        self, core: ClientCore, watch: Watch, reader: Reader, on_status: Callable[[Job], None]
    ) -> None:
        self._core, self._watch, self._reader, self._on_status = core, watch, reader, on_status
        self._leases: tuple[Lease, ...] = ()
        self._cursors: list[Cursor] = []
        self._look: Call | None = None
        self._look_at_s = core.now_s + FIRST_LOOK_S

    def read_the_copy(self, job: Job) -> Operation[None]:
        """Before following a job whose host is silent."""
        self._keep_up_with_leases()
        with suppress(GpubusError):
            yield from catch_up(self._core, job, self._cursors, 0)
        for cursor in self._cursors:
            cursor.host_error, cursor.host_is_gone = None, False

    def follow(self) -> Operation[Job]:
        """May be closed and called again: it goes on from where it was."""
        try:
            while (job := self._watch.ended) is None:
                self._keep_looking()
                self._keep_up_with_leases()
                self._keep_reading()
                yield self._has_news
        finally:
            self._stop_reading()
            if self._look:
                self._core.give_up(self._look)
                self._look = None
        self._keep_up_with_leases()
        try:
            lacking = yield from catch_up(self._core, job, self._cursors, self._core.patience_s)
        except GpubusError as error:
            lacking = str(error)
        if lacking and job.outcome and job.leases:  # Of a lost job, nobody expects it all.
            raise Unreachable(
                f"job {job.id} has ended ({job.state}), but not all its output came: {lacking}\n"
                f"Read it later with: gpubus logs {job.id}"
            )
        return job

    def _has_news(self) -> bool:
        calls = [self._look, *(cursor.call for cursor in self._cursors)]
        return (
            self._watch.ended is not None
            or self._watch.leases != self._leases
            or (self._look is None and self._core.now_s >= self._look_at_s)
            or any(request and request.is_answered() for request in calls)
        )

    def _keep_looking(self) -> None:
        """Asks after the job now and then, for its reason and in case a notice was lost."""
        job_id = self._watch.job_id
        if self._look and self._look.is_answered():
            job = the_job(answer_of(self._look, JobList).jobs, job_id)
            self._look, self._look_at_s = None, self._core.now_s + LOOK_EVERY_S
            self._core.learn(job)
            if job.state not in FINAL_STATES:
                self._on_status(job)
        elif self._look is None and self._core.now_s >= self._look_at_s:
            self._look = self._core.ask(SCHEDULER, ListJobs(only(job_id)), inf)

    def _keep_up_with_leases(self) -> None:
        """The earlier ones never started, or were of an attempt that is over."""
        ended = self._watch.ended
        if (leases := ended.leases if ended else self._watch.leases) != self._leases:
            self._stop_reading()
            for cursor in self._cursors:
                cursor.end_line()
            self._leases, self._cursors = leases, self._reader.cursors(leases)
            self._reader.tail_lines = None

    def _keep_reading(self) -> None:
        for cursor in self._cursors:
            if cursor.call and cursor.call.is_answered():
                cursor.advance(answer_of(cursor.call, LogChunk))
                cursor.call = None
            if not cursor.call and not cursor.finished:
                request = cursor.request._replace(follow=True)
                cursor.call = self._core.ask(request.host, request, inf)
                cursor.call.longest_pause_s = LONGEST_RESEND_S

    def _stop_reading(self) -> None:
        for cursor in self._cursors:
            if cursor.call:
                self._core.give_up(cursor.call)
            cursor.call = None
