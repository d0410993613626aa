"""Streams a job's output until the job has ended and all of it is out.

A Follower keeps one request open for each stream of each lease, which the host answers when there
is more output. About once a second it also **looks**: it asks the scheduler for the job's record,
to learn why the job waits, and in case the notice of a grant or of the end was lost.

A job may have several attempts. Each attempt's output is given whole before the next one's begins,
however soon the next one starts. The output of the builds of its environment comes before it.

When the two streams are merged, an answer to an open request only shows that there is news. The
lease's Merge then reads that news in its order.
"""

from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Protocol

from gpubus.bus.calls import Call, Operation, answer_of
from gpubus.messages.asking import JobList, ListJobs
from gpubus.messages.frames import LogChunk
from gpubus.messages.jobs import Job, Lease
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.services.client.core import ClientCore, Watch
from gpubus.services.client.logs.cursor import Cursor
from gpubus.services.client.logs.read import Reader, as_unknown, catch_up, catch_up_on_build
from gpubus.services.client.operations import only, the_job

if TYPE_CHECKING:
    from gpubus.services.client.logs.merge import Merge

FIRST_LOOK_S = 0.3  # A job that starts at once needs no word on why it waits.
LOOK_EVERY_S = 1.0
LONGEST_RESEND_S = 3.0


class StatusReporter(Protocol):
    """Tells the user what happens to a job, besides its output."""

    def tell_status(self, job: Job) -> None: ...
    def tell_setback(self, job: Job, attempt: int) -> None: ...
    def tell_restart(self, job_id: int, attempt: int, host: str) -> None: ...


class Follower:
    """Follows the output of one job, through all of its attempts."""

    def __init__(
        self,
        core: ClientCore,
        watch: Watch,
        reader: Reader,
        reporter: StatusReporter,
        job: Job | None = None,
    ) -> None:
        """Begin at the first attempt, or, if the job's record is given, at its latest one."""
        first_attempt = max(job.attempts, 1) if job else 1
        self._core = core
        self._watch = watch
        self._reader = reader
        self._reporter = reporter
        self._job = job  # The latest record that we have.
        self._attempt = first_attempt  # The one whose output is being read.
        self._announced = first_attempt  # The latest attempt that the user knows of.
        self._asked_after = first_attempt  # The latest attempt that a look has covered.
        self._leases: tuple[Lease, ...] = ()  # The ones that the cursors read.
        self._cursors: list[Cursor] = []
        self._merges: list[Merge] = []
        self._builds: list[Cursor] = []  # Those of the builds that are being read.
        # The builds that have had a cursor, or need none, by host and lease number.
        self._known_builds: set[tuple[str, int]] = set()
        if job and job.leases and reader.tail_lines is not None:
            self._known_builds = {(build.host, build.number) for build in job.builds}
        self._look: Call | None = None
        self._look_at_s = core.now_s + FIRST_LOOK_S

    def read_the_copy(self, job: Job) -> Operation[None]:
        """Give what the Store has of the output. Call this first if the job's host is silent."""
        self._read(job.leases)
        with suppress(GpubusError):
            yield from catch_up(self._core, job, self._cursors, 0, self._merges)
        for cursor in self._cursors:
            cursor.host_error = None
            cursor.host_is_gone = False

    def follow(self) -> Operation[Job]:
        """Stream the output, and return the ended job. If closed, a new call goes on from there."""
        try:
            while (job := self._watch.ended) is None:
                looked = self._keep_looking()
                yield from self._finish_earlier_attempts()
                self._note_builds()
                if self._watch.attempt == self._attempt:
                    if self._watch.leases != self._leases:
                        yield from self._finish_builds()
                    self._read(self._watch.leases)
                if looked and not self._watch.ended:
                    self._reporter.tell_status(looked)
                yield from self._merge_the_news()
                self._keep_reading()
                yield self._has_news
        finally:
            self._stop_reading()
            if self._look:
                self._core.give_up(self._look)
                self._look = None
        self._job = job
        yield from self._finish_earlier_attempts()
        yield from self._finish_builds()
        self._read(job.leases)
        try:
            lacking = yield from catch_up(
                self._core, job, self._cursors, self._core.patience_s, self._merges
            )
        except GpubusError as error:
            lacking = str(error)
        if lacking and job.outcome and job.leases:  # Nobody expects all of a lost job's output.
            raise Unreachable(
                f"job {job.id} has ended ({job.state}), but not all its output came: {lacking}\n"
                f"Read it later with: gpubus logs {job.id}"
            )
        return job

    def _has_news(self) -> bool:
        calls = [self._look, *(cursor.call for cursor in (*self._cursors, *self._builds))]
        return (
            self._watch.ended is not None
            or (self._watch.attempt == self._attempt and self._watch.leases != self._leases)
            or self._is_time_to_look()
            or any(request and request.is_answered() for request in calls)
        )

    def _is_time_to_look(self) -> bool:
        has_moved_on = self._watch.attempt > self._asked_after
        return self._look is None and (has_moved_on or self._core.now_s >= self._look_at_s)

    def _keep_looking(self) -> Job | None:
        """Start a look if one is due. Return the job's record if a look has just been answered."""
        job_id = self._watch.job_id
        if self._look and self._look.is_answered():
            self._job = the_job(answer_of(self._look, JobList).jobs, job_id)
            self._look = None
            self._look_at_s = self._core.now_s + LOOK_EVERY_S
            self._core.learn(self._job)
            self._asked_after = max(self._asked_after, self._job.attempts)
            return self._job
        if self._is_time_to_look():
            self._look = self._core.ask(SCHEDULER, ListJobs(selection=only(job_id)), inf)
            self._asked_after = max(self._asked_after, self._watch.attempt)
        return None

    def _finish_earlier_attempts(self) -> Operation[None]:
        """Give the rest of the output of each attempt that is over, and say that it is."""
        while (job := self._job) and self._attempt <= len(job.earlier):
            self._stop_reading()
            yield from self._finish_builds()
            self._read(job.leases_of(self._attempt))
            with suppress(GpubusError):  # After a failover its host is gone.
                yield from catch_up(self._core, as_unknown(job), self._cursors, 0, self._merges)
            self._read(())
            self._reporter.tell_setback(job, self._attempt)
            self._attempt += 1

    def _note_builds(self) -> None:
        """Make a cursor for each new build that comes before the attempt that is being read."""
        builds = [each for each in self._watch.builds if each.attempt == self._attempt]
        for build in builds:
            if (build.host, build.number) not in self._known_builds:
                self._known_builds.add((build.host, build.number))
                if cursor := self._reader.build_cursor(build, names_the_host=len(builds) > 1):
                    self._builds.append(cursor)

    def _finish_builds(self) -> Operation[None]:
        """Give the rest of the builds' output, since the job's own is about to follow."""
        self._note_builds()
        while self._builds:
            cursor = self._builds[0]
            if cursor.call:
                self._core.give_up(cursor.call)
            cursor.call = None
            yield from catch_up_on_build(self._core, cursor)
            self._builds.remove(cursor)

    def _read(self, leases: tuple[Lease, ...]) -> None:
        """Point the cursors at these leases, and announce the attempt if it is a new one.

        Nothing is read here; `_keep_reading` and `catch_up` do that. If these leases replace others
        of the same attempt, those others never started.
        """
        if leases == self._leases:
            return
        is_elastic = self._watch.is_elastic or bool(self._job and self._job.spec.max_nodes)
        # When an elastic gang grows, the cursors of its earlier leases go on.
        known = len(self._leases) if leases[: len(self._leases)] == self._leases else 0
        if not known:
            self._stop_reading()
            for cursor in self._cursors:
                cursor.end_line()
            self._cursors = []
            self._merges = []
        self._leases = leases
        cursors = self._reader.cursors(leases, is_elastic=is_elastic, known=known)
        self._cursors += cursors
        self._merges += self._reader.merges(cursors)
        self._reader.tail_lines = None
        if leases and self._announced < self._attempt:
            self._announced = self._attempt
            self._reporter.tell_restart(self._watch.job_id, self._attempt, leases[0].host)

    def _merge_the_news(self) -> Operation[None]:
        """Read on, in order, for each lease of which a stream has grown or closed."""
        for merge in self._merges:
            if not merge.is_possible:
                continue
            has_news = False
            for cursor in merge.cursors:
                if cursor.call and cursor.call.is_answered():
                    chunk = answer_of(cursor.call, LogChunk)
                    cursor.call = None
                    if chunk.size > cursor.request.offset or chunk.closed:
                        has_news = True
                    else:
                        cursor.advance(chunk)
            if has_news:
                for cursor in merge.cursors:
                    if cursor.call:
                        self._core.give_up(cursor.call)
                    cursor.call = None
                yield from merge.read_on(self._core)

    def _keep_reading(self) -> None:
        """Write the chunks that have come, and ask for each unfinished stream's next one."""
        merged = {cursor for merge in self._merges if merge.is_possible for cursor in merge.cursors}
        for cursor in self._cursors:
            if cursor.call and cursor.call.is_answered() and cursor not in merged:
                cursor.advance(answer_of(cursor.call, LogChunk))
                cursor.call = None
        for cursor in self._builds:
            if cursor.call and cursor.call.is_answered():
                if isinstance(cursor.call.answer, LogChunk):
                    cursor.advance(cursor.call.answer)
                else:  # The job's own output does not depend on this.
                    cursor.finished = True
                cursor.call = None
        for cursor in (*self._builds, *self._cursors):
            if not cursor.call and not cursor.finished:
                request = cursor.request._replace(follow=True)
                cursor.call = self._core.ask(request.host, request, inf)
                cursor.call.longest_pause_s = LONGEST_RESEND_S

    def _stop_reading(self) -> None:
        for cursor in (*self._builds, *self._cursors):
            if cursor.call:
                self._core.give_up(cursor.call)
            cursor.call = None
