"""Reads a job's output a chunk at a time: from its hosts, or else from the Store's copy."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from gpubus.bus.calls import Caller, Operation, call
from gpubus.messages.frames import LogChunk, ReadLog
from gpubus.messages.jobs import FINAL_STATES, Build, Job, Lease, Stream
from gpubus.messages.members import STORE
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.services.client.logs.cursor import Cursor, Write

if TYPE_CHECKING:
    from gpubus.services.client.logs.merge import Merge

FIRST_TRY_S = 2.0
AwayHosts = dict[str, GpubusError]  # The hosts that have failed to answer, and how.


class Reader:
    """Says which part of a job's output is wanted and where it goes, and makes cursors for it."""

    def __init__(
        self,
        job_id: int,
        user: str,
        streams: Sequence[Stream],
        write: Write,
        *,
        tail_lines: int | None = None,
        rank: int | None = None,
        names_the_job: bool = False,
        on_unknown_order: Callable[[str], None] | None = None,
        away: AwayHosts | None = None,
    ) -> None:
        """With `on_unknown_order`, both streams are merged, and it is told why if they cannot be.

        The readers of many jobs can share `away`, so that only the first waits for a silent host.
        """
        self.job_id = job_id
        self.tail_lines = tail_lines
        self._user = user
        self._streams = streams
        self._write = write
        self._rank = rank
        self._names_the_job = names_the_job
        self._on_unknown_order = on_unknown_order
        self._away = {} if away is None else away

    def cursors(self, leases: Sequence[Lease], *, is_elastic: bool, known: int = 0) -> list[Cursor]:
        """Return a cursor for each wanted stream of each lease but the first `known` ones."""
        names_ranks = self._rank is None and (is_elastic or len(leases) > 1)
        return [
            self._cursor(lease, stream, rank if names_ranks else None)
            for rank, lease in enumerate(leases)
            for stream in self._streams
            if self._rank in (None, rank) and rank >= known
        ]

    def build_cursor(self, build: Build, *, names_the_host: bool) -> Cursor | None:
        """Return a cursor for a build's output, or None unless the job's stderr is wanted."""
        if "stderr" not in self._streams:
            return None
        request = ReadLog(
            job_id=build.job_id,
            user=self._user,
            number=build.number,
            stream="stderr",
            tail_lines=self.tail_lines,
            host=build.host,
        )
        return self._labelled(request, [build.host.encode()] if names_the_host else [])

    def merges(self, cursors: Sequence[Cursor]) -> list["Merge"]:
        """Return a Merge for each lease's pair of cursors, if the streams are to be merged."""
        if self._on_unknown_order is None:
            return []
        from gpubus.services.client.logs.merge import Merge  # `run` does not need it.

        pairs = zip(cursors[::2], cursors[1::2], strict=True)
        return [Merge(stdout, stderr, self._on_unknown_order) for stdout, stderr in pairs]

    def note_away_hosts(self, cursors: Sequence[Cursor]) -> None:
        for cursor in cursors:
            if isinstance(cursor.host_error, Unreachable):
                self._away[cursor.request.host] = cursor.host_error

    def _cursor(self, lease: Lease, stream: Stream, rank: int | None) -> Cursor:
        request = ReadLog(
            job_id=self.job_id,
            user=self._user,
            number=lease.number,
            stream=stream,
            offset=0,
            tail_lines=self.tail_lines,
            host=lease.host,
        )
        return self._labelled(request, [] if rank is None else [b"rank %d" % rank])

    def _labelled(self, request: ReadLog, names: list[bytes]) -> Cursor:
        if self._names_the_job:
            names = [b"job %d" % self.job_id, *names]
        cursor = Cursor(request, self._write, b"[%s] " % b" ".join(names) if names else b"")
        cursor.host_error = self._away.get(request.host)
        cursor.host_is_gone = request.host in self._away
        return cursor


def read(
    caller: Caller, job: Job, reader: Reader, attempt: int | None = None, patience_s: float = 5.0
) -> Operation[str | None]:
    """Write the job's output so far. Return a sentence if some of it is out of reach."""
    attempt = attempt or job.attempts
    cursors = reader.cursors(job.leases_of(attempt), is_elastic=job.spec.max_nodes > 0)
    if reader.tail_lines is None or not cursors:
        builds = _builds_before(job, attempt)
        for build in builds:
            if cursor := reader.build_cursor(build, names_the_host=len(builds) > 1):
                yield from catch_up_on_build(caller, cursor)
    job = job if attempt > len(job.earlier) else as_unknown(job)
    try:
        return (yield from catch_up(caller, job, cursors, patience_s, reader.merges(cursors)))
    finally:
        reader.note_away_hosts(cursors)


def _builds_before(job: Job, attempt: int) -> list[Build]:
    """Return the attempt's builds. Those of an attempt that never began count as the last one's."""
    if attempt >= job.attempts:
        return [build for build in job.builds if build.attempt >= attempt]
    return [build for build in job.builds if build.attempt == attempt]


def catch_up_on_build(caller: Caller, cursor: Cursor) -> Operation[None]:
    """Read a build's output to its present end. A log that is out of reach is left out."""
    with suppress(GpubusError):
        while not cursor.finished:
            chunk = yield from _next_chunk(caller, cursor, follow=False, patience_s=0)
            cursor.advance(chunk)
            if cursor.request.offset >= chunk.size:
                break
    cursor.end_line()


def catch_up(
    caller: Caller,
    job: Job,
    cursors: Sequence[Cursor],
    patience_s: float,
    merges: Sequence["Merge"] = (),
) -> Operation[str | None]:
    """Read each cursor to its stream's present end. Return a sentence if some is out of reach.

    `patience_s` is how long a host that missed the first try gets on its second. With 0 it gets no
    second try. The cursors of `merges` are read in the order of their output, where that is known.
    """
    if job.is_gathering():  # No rank has started yet.
        return None
    lacking = None
    if job.state in ("unknown", "lost"):
        patience_s = 0
    departed = {(lease.host, lease.number) for lease in {*job.leases} - {*job.members()}}
    merged: set[Cursor] = set()
    uses_one_stream = 0 in (_final_size(job, "stdout"), _final_size(job, "stderr"))
    for merge in () if uses_one_stream else merges:
        yield from merge.read_on(caller, follow=_may_have_no_log_yet(job), is_last=True)
        if merge.is_possible:
            merged.update(merge.cursors)
    for cursor in (each for each in cursors if each not in merged):
        if (cursor.request.host, cursor.request.number) in departed:  # Its host may well be dead.
            with suppress(GpubusError):
                yield from _read_on(caller, job, cursor, 0)
        else:
            lacking = (yield from _read_on(caller, job, cursor, patience_s)) or lacking
        cursor.end_line()
    return lacking


def _read_on(caller: Caller, job: Job, cursor: Cursor, patience_s: float) -> Operation[str | None]:
    """Read one cursor to its stream's present end. Return a sentence if some may be missing."""
    lacking = None
    size = _final_size(job, cursor.request.stream)
    follow = _may_have_no_log_yet(job)
    while not cursor.finished and (size is None or cursor.request.offset < size):
        chunk = yield from _next_chunk(caller, cursor, follow, patience_s)
        cursor.advance(chunk)
        if cursor.host_error is None or cursor.host_is_gone:  # Else the host may have more.
            size = chunk.size if size is None else min(size, chunk.size)
        if cursor.host_is_gone and not chunk.closed:
            lacking = f"its host may have more than the Store's copy: {cursor.host_error}"
    return lacking


def _may_have_no_log_yet(job: Job) -> bool:
    """Until the job has started its host may have no log, and is asked to wait for one."""
    return job.state not in FINAL_STATES and job.state != "unknown" and not job.start


def _next_chunk(
    caller: Caller, cursor: Cursor, follow: bool, patience_s: float
) -> Operation[LogChunk]:
    """Return the cursor's next chunk, from the host if it answers soon and else from the Store.

    Where the Store's copy has a gap, the host gets a second and longer chance.
    """
    request = cursor.request._replace(follow=follow)
    copy = None
    if cursor.host_error is None:
        try:
            return (yield from call(caller, request.host, request, LogChunk, FIRST_TRY_S))
        except GpubusError as error:
            cursor.host_error = error
    with suppress(GpubusError):
        copy = yield from call(caller, STORE, request, LogChunk, max(patience_s / 2, FIRST_TRY_S))
    if copy and not copy.cut_bytes and (copy.data or copy.closed):
        return copy
    if patience_s and not cursor.host_is_gone and isinstance(cursor.host_error, Unreachable):
        try:
            chunk = yield from call(caller, request.host, request, LogChunk, patience_s)
        except GpubusError as error:
            cursor.host_error = error
        else:
            cursor.host_error = None
            return chunk
    cursor.host_is_gone = True
    if copy is None:
        raise cursor.host_error
    return copy


def as_unknown(job: Job) -> Job:
    """Return the record without what it says of the last attempt, for reading an earlier one."""
    return job._replace(state="unknown", outcome=None, meeting=None)


def _final_size(job: Job, stream: Stream) -> int | None:
    """Return a stream's size in bytes, if the job's outcome gives it."""
    if job.outcome is None or job.outcome.unseen or len(job.leases) > 1 or job.elastic:
        return None
    return job.outcome.stdout_bytes if stream == "stdout" else job.outcome.stderr_bytes
