"""Operations that read a job's output from its host, a chunk at a time."""

from collections.abc import Callable, Sequence
from math import inf

from gpubus.messages.frames import JobList, ListJobs, LogChunk, ReadLog
from gpubus.messages.jobs import FINAL_STATES, Job, Lease, Stream
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import Unreachable
from gpubus.model.units import format_size
from gpubus.services.client.core import Call, ClientCore, Watch
from gpubus.services.client.operations import Operation, answer_of, call, only

Write = Callable[[Stream, bytes], None]
FIRST_LOOK_S = 0.3  # A job that starts at once needs no word on why it waits.
LOOK_EVERY_S = 1.0


class _Cursor:
    """A place in one stream. An answer moves it, so a repeated request never repeats output."""

    def __init__(self, job_id: int, user: str, stream: Stream, tail_lines: int | None) -> None:
        self.request = ReadLog(job_id, user, 0, stream, 0, tail_lines)
        self.call: Call | None = None
        self.finished = False

    def next_request(self, lease: Lease, follow: bool) -> ReadLog:
        return self.request._replace(number=lease.number, follow=follow)

    def advance(self, chunk: LogChunk, write: Write) -> None:
        if chunk.cut_bytes:
            mark = f"\n[gpubus: {format_size(chunk.cut_bytes)} of output was cut here]\n"
            write(self.request.stream, mark.encode())
        if chunk.data:
            write(self.request.stream, chunk.data)
        offset = chunk.offset + len(chunk.data)
        self.request = self.request._replace(offset=offset, tail_lines=None)
        self.finished = chunk.closed and offset >= chunk.size


def read(
    core: ClientCore, job: Job, stream: Stream, write: Write, tail_lines: int | None = None
) -> Operation[None]:
    """What the job has written so far."""
    if job.leases and _size(job, stream) != 0:
        cursor = _Cursor(job.id, job.user, stream, tail_lines)
        yield from _catch_up(core, cursor, job, write)


def _catch_up(core: ClientCore, cursor: _Cursor, job: Job, write: Write) -> Operation[None]:
    lease, size = job.leases[0], _size(job, cursor.request.stream)
    while size is None or cursor.request.offset < size:
        # Until it has started, its host may not have a log to speak of.
        request = cursor.next_request(lease, follow=job.state not in FINAL_STATES and not job.start)
        chunk = yield from call(core, lease.host, request, LogChunk)
        cursor.advance(chunk, write)
        size = chunk.size if size is None else min(size, chunk.size)


def _size(job: Job, stream: Stream) -> int | None:
    if job.outcome is None:
        return None
    return job.outcome.stdout_bytes if stream == "stdout" else job.outcome.stderr_bytes


class Follower:
    """Streams a job's output until the job has ended and all of it is out."""

    def __init__(
        self,
        core: ClientCore,
        watch: Watch,
        user: str,
        streams: Sequence[Stream],
        write: Write,
        *,
        on_status: Callable[[Job], None],
        tail_lines: int | None = None,
    ) -> None:
        self._core, self._watch = core, watch
        self._write, self._on_status = write, on_status
        self._cursors = [_Cursor(watch.job_id, user, stream, tail_lines) for stream in streams]
        self._lease: Lease | None = None
        self._look: Call | None = None
        self._look_at_s = core.now_s + FIRST_LOOK_S

    def follow(self) -> Operation[Job]:
        """May be closed and called again: it goes on from where it was."""
        try:
            while (job := self._watch.ended) is None:
                self._keep_looking()
                self._keep_reading()
                yield self._has_news
        finally:
            self._stop_reading()
            if self._look:
                self._core.give_up(self._look)
                self._look = None
        if job.outcome:  # A lost job has none, and no host to ask.
            try:
                for cursor in self._cursors:
                    yield from _catch_up(self._core, cursor, job, self._write)
            except Unreachable as error:
                raise Unreachable(
                    f"job {job.id} has ended ({job.state}), but not all its output came: {error}\n"
                    f"Read it later with: gpubus logs {job.id}"
                ) from None
        return job

    def _has_news(self) -> bool:
        calls = [self._look, *(cursor.call for cursor in self._cursors)]
        return (
            self._watch.ended is not None
            or self._watch.lease != self._lease
            or (self._look is None and self._core.now_s >= self._look_at_s)
            or any(request and request.answer is not None for request in calls)
        )

    def _keep_looking(self) -> None:
        """Asks after the job now and then, for its reason and in case a notice was lost."""
        if self._look and self._look.answer is not None:
            (job,) = answer_of(self._look, JobList).jobs
            self._look, self._look_at_s = None, self._core.now_s + LOOK_EVERY_S
            self._core.learn(job)
            if job.state not in FINAL_STATES:
                self._on_status(job)
        elif self._look is None and self._core.now_s >= self._look_at_s:
            self._look = self._core.ask(SCHEDULER, ListJobs(only(self._watch.job_id)), inf)

    def _keep_reading(self) -> None:
        if self._watch.lease != self._lease:  # An earlier lease, if any, never wrote anything.
            self._lease = self._watch.lease
            self._stop_reading()
        for cursor in self._cursors:
            if cursor.call and cursor.call.answer is not None:
                cursor.advance(answer_of(cursor.call, LogChunk), self._write)
                cursor.call = None
            if self._lease and not cursor.call and not cursor.finished:
                request = cursor.next_request(self._lease, follow=True)
                cursor.call = self._core.ask(self._lease.host, request, inf)

    def _stop_reading(self) -> None:
        for cursor in self._cursors:
            if cursor.call:
                self._core.give_up(cursor.call)
            cursor.call, cursor.finished = None, False
