"""`run`: submits a job or a sweep, streams the output, and exits by how it ended."""

import argparse
import signal
from contextlib import closing
from math import inf

from gpubus.api.connection.blocking import Session
from gpubus.api.submit import send
from gpubus.api.submit.batch import Batch
from gpubus.cli.connection import connect
from gpubus.cli.job_options import add_job_options, batch_of
from gpubus.cli.job_output import JobOutput, exit_status, has_more_to_say
from gpubus.cli.main import Action
from gpubus.cli.piped_input import warn_of_unread_input
from gpubus.cli.signals import Detached, Signals
from gpubus.cli.terminal import Narrator, listed, say
from gpubus.home.paths import Home
from gpubus.messages.jobs import Job, Selection, Stream
from gpubus.messages.limits import fault_in
from gpubus.messages.specs import JobSpec
from gpubus.model.errors import GpubusError, InputError, SubmitError, Unreachable
from gpubus.model.text import printable, some_of
from gpubus.model.units import counted, format_duration
from gpubus.services.client import operations
from gpubus.services.client.core import Watch
from gpubus.services.client.logs.follow import Follower
from gpubus.services.client.logs.read import Reader

CANCEL_PATIENCE_S = 5.0  # For a command that is leaving.


def define_run(parser: argparse.ArgumentParser) -> Action:
    add_job_options(parser, for_run=True)
    parser.description = (
        "Run a job, stream its output, and exit with its code.\n"
        "Ctrl-C cancels it. After a hang-up it keeps running.\n"
        "Of a sweep, it prints each job's output in turn, and exits 0 only if all succeeded."
    )
    return _run


def _run(arguments: argparse.Namespace) -> int:
    batch = batch_of(arguments)
    if arguments.fetch is not None:
        batch = batch._replace(fetch=arguments.fetch)
    if arguments.stdin:
        batch = _with_stdin(batch)
    if arguments.port and batch.is_sweep:
        raise InputError(
            "--port opens the ports of one job, and this is a sweep.\n"
            "Queue it with `gpubus submit --port`, and then use `gpubus forward ID`."
        )
    has_warned = arguments.stdin or warn_of_unread_input()
    with connect(start=True) as session, closing(JobOutput({"stdout": 1, "stderr": 2})) as output:
        run = _kind_of_run(batch)(session, output, batch)
        try:
            status = run.to_the_end()
            if not has_warned:  # A slow program may have written to the pipe meanwhile.
                warn_of_unread_input()
            return status
        except (Detached, BrokenPipeError) as why:
            if run.watches:
                run.tell_what_is_left()
            return 128 + (why.signal_number if isinstance(why, Detached) else signal.SIGPIPE)


def _with_stdin(batch: Batch) -> Batch:
    if batch.is_sweep:
        raise InputError(
            "--stdin passes the input to one job, and this is a sweep.\n"
            "Save the input in a file, and have each job read that."
        )
    spec = batch.specs[0]._replace(stdin=True)
    if fault := fault_in(spec, b""):
        raise InputError(fault)
    return batch._replace(specs=[spec])


def _kind_of_run(batch: Batch) -> type["_Run"]:
    if batch.is_sweep:
        return _SweepRun
    return _ForwardedRun if batch.specs[0].ports or batch.specs[0].stdin else _Run


class _Run:
    """Sees one job through: submits it, streams its output, and fetches the files that it wrote."""

    def __init__(self, session: Session, output: JobOutput, batch: Batch) -> None:
        self._session = session
        self._output = output
        self._batch = batch
        self._narrator = Narrator()
        self._signals = Signals()
        self.watches = self._narrator.watches  # Of the jobs that have been accepted so far.
        self._has_cancelled = False
        self._has_told_of_grace = False

    def to_the_end(self) -> int:
        """Submit the job, stream its output, fetch its files, and return the exit code."""
        self._send()
        job = self._stream(self.watches[0], heading=None)
        fetched = self._fetch([job])
        _tell_of_end(job, has_more_to_say(job))
        if job.state == "cancelled" and self._signals.interrupted:
            return 128 + signal.SIGINT
        return exit_status(job) or (0 if fetched else 1)

    def tell_what_is_left(self) -> None:
        """Say how to get back to the job, since the command is leaving early."""
        job_id = self.watches[0].job_id
        ended = self.watches[0].ended
        if not ended:
            say(f"detached from job {job_id}. Follow it: gpubus logs {job_id} -f")
        elif ended.outputs:
            say(f"job {job_id} has ended. Get its files with: gpubus fetch {job_id}")

    def _send(self) -> None:
        session = self._session
        session.run(
            send.send(
                session.core,
                Home.locate(),
                session.user,
                self._batch,
                self._narrator,
                self._is_interrupted,
            )
        )

    def _is_interrupted(self) -> bool:
        return self._signals.interrupted

    def _stream(self, watch: Watch, heading: str | None) -> Job:
        """Pass a job's output on until the job ends. A Ctrl-C cancels the job, and this goes on.

        The `heading` is said before the first output, if there is any.
        """

        def write(stream: Stream, data: bytes) -> None:
            nonlocal heading
            if heading:
                say(heading)
                heading = None
            self._output.write(stream, data)

        session = self._session
        reader = Reader(watch.job_id, session.user, ("stdout", "stderr"), write)
        follower = Follower(session.core, watch, reader, self._output)
        if not self._has_cancelled:
            try:
                return session.run(follower.follow(), unless=self._is_interrupted)
            except InterruptedError:
                self._cancel()
        if not self._has_told_of_grace:
            try:
                return session.run(follower.follow(), timeout_s=1)
            except TimeoutError:
                self._has_told_of_grace = True
                grace = format_duration(self._batch.specs[0].grace_s)
                say(
                    f"job {watch.job_id} is cancelled and has {grace} to stop. "
                    "Ctrl-C again stops waiting."
                )
        return session.run(follower.follow())

    def _cancel(self) -> None:
        if all(watch.ended for watch in self.watches):
            raise Detached(signal.SIGINT)
        first = self.watches[0].job_id
        selection = Selection(sweep=first) if self._batch.is_sweep else operations.only(first)
        self._session.run(operations.cancel(self._session.core, selection, patience_s=inf))
        self._has_cancelled = True

    def _fetch(self, jobs: list[Job]) -> bool:
        """Fetch the jobs' files, or say how to. Return False if a fetch failed."""
        _tell_of_unmatched_outputs(jobs)
        jobs = [job for job in jobs if job.outputs]
        if not jobs:
            return True
        from gpubus.cli import job_files, sweep_files

        was_interrupted = self._signals.interrupted
        self._signals.interrupted = True  # The next Ctrl-C then raises Detached.
        fetched = True
        wants_them = self._batch.fetch and not was_interrupted
        if not wants_them or not job_files.fit_an_automatic_fetch(self._session, jobs):
            job_files.say_how_to_fetch(jobs)
        elif len(jobs) == 1:
            fetched = job_files.fetch_after_run(self._session, jobs[0])
        else:
            fetched = sweep_files.fetch_after_run(self._session, jobs)
        self._signals.interrupted = was_interrupted
        return fetched


class _ForwardedRun(_Run):
    """Sees a job through that has `--port` or `--stdin`."""

    def __init__(self, session: Session, output: JobOutput, batch: Batch) -> None:
        from gpubus.cli.forwarding import Forwarding

        super().__init__(session, output, batch)
        self._forwarding = Forwarding(batch.specs[0])

    def to_the_end(self) -> int:
        status = None
        try:
            status = super().to_the_end()
        finally:
            self._forwarding.close(has_job_ended=status is not None)
        if self._batch.specs[0].stdin and self._signals.interrupted:
            return 128 + signal.SIGINT  # The Ctrl-C may have cut the input short at its source.
        return status or (1 if self._forwarding.has_failed else 0)

    def tell_what_is_left(self) -> None:
        watch = self.watches[0]
        if self._forwarding.owes_input() and not watch.ended and not self._has_cancelled:
            self._cancel_for_want_of_input(watch.job_id)
            return
        super().tell_what_is_left()
        if self._batch.specs[0].ports and not watch.ended:
            say(f"open its ports again with: gpubus forward {watch.job_id}")

    def _send(self) -> None:
        self._forwarding.listen()
        super()._send()
        job_id = self.watches[0].job_id
        for port in self._forwarding.ports:
            say(f"{port.in_words(job_id)}.")
        self._forwarding.start(job_id)

    def _cancel_for_want_of_input(self, job_id: int) -> None:
        cancel = operations.cancel(self._session.core, operations.only(job_id), CANCEL_PATIENCE_S)
        try:
            self._session.run(cancel)
        except (GpubusError, Detached):
            say(f"job {job_id} lacks the rest of its input, and its host will stop it for that.")
        else:
            say(f"job {job_id} is cancelled, since it would lack the rest of its input.")


class _SweepRun(_Run):
    """Sees a sweep through. Its jobs run together, and their output comes a job at a time."""

    def to_the_end(self) -> int:
        from gpubus.views.tallies import by_state

        try:
            self._send()
        except SubmitError:
            self.tell_what_is_left()
            raise
        first = self.watches[0].job_id
        say(f"queued {counted(len(self.watches), 'job')}; to see them: gpubus jobs --sweep {first}")
        jobs = []
        is_whole = True  # All the output has come, and all the files.
        for position, watch in enumerate(self.watches):
            heading = _heading(watch.job_id, self._batch.specs[position])
            self._catch_up_on_ends(position)
            try:
                job = self._stream(watch, heading)
            except Unreachable as error:
                if watch.ended is None:
                    raise
                job = watch.ended
                is_whole = False
                say(str(error))
            is_our_cancel = self._has_cancelled and job.cancelled_by
            _tell_of_end(job, with_reason=job.state != "succeeded" and not is_our_cancel)
            jobs.append(job)
        is_whole &= self._fetch(jobs)
        summary = f"{by_state((job, 1) for job in jobs)}."
        if any(job.state in ("failed", "lost") for job in jobs):
            summary += f" Redo the failures with: gpubus rerun --sweep {first} --failed"
        say(summary)
        if self._has_cancelled or len(jobs) < len(self._batch.specs):
            return 128 + signal.SIGINT
        return 0 if is_whole and all(job.state == "succeeded" for job in jobs) else 1

    def tell_what_is_left(self) -> None:
        first = self.watches[0].job_id
        if not all(watch.ended for watch in self.watches):
            jobs = counted(len(self.watches), "job")
            say(f"detached from a sweep of {jobs}, which goes on: gpubus jobs --sweep {first}")
        elif any(watch.ended and watch.ended.outputs for watch in self.watches):
            say(f"the sweep has ended. Get its files with: gpubus fetch --sweep {first} DIR")

    def _catch_up_on_ends(self, position: int) -> None:
        """Ask the scheduler which jobs from `position` on have ended, if our news may be stale.

        Notices can be lost in a burst, and asking about each job in its turn would be slow.
        """
        core = self._session.core
        watch = self.watches[position]
        if not watch.ended and core.is_stale(watch):
            batch = self.watches[position : position + operations.WATCH_BATCH]
            self._session.run(operations.renew(core, batch))


def _heading(job_id: int, spec: JobSpec) -> str:
    """Return the line that comes before the output of one job of a sweep."""
    parts = [f"job {job_id}", *(f"{key}={value}" for key, value in spec.parameters)]
    if spec.array_index is not None:
        parts.append(f"index {spec.array_index}")
    return printable(f"{', '.join(parts)}:")


def _tell_of_unmatched_outputs(jobs: list[Job]) -> None:
    """Say so if jobs succeeded and left no file that `--outputs` names. It may be misspelt."""
    unmatched = [
        job
        for job in jobs
        if job.spec.snapshot and job.spec.outputs and job.state == "succeeded" and not job.outputs
    ]
    if unmatched:
        patterns = some_of(unmatched[0].spec.outputs)
        where = f", in {listed([job.id for job in unmatched])}" if len(jobs) > 1 else ""
        say(f"there is nothing to fetch: no file matched --outputs {patterns}{where}.")


def _tell_of_end(job: Job, with_reason: bool) -> None:
    if job.start and job.start.why_cold:
        say(f"job {job.id} started cold: {job.start.why_cold}")
    # If the job was stopped for what it was warned of, its reason says the same.
    if (warning := job.warning()) and warning not in (job.reason or ""):
        say(f"job {job.id} had a warning: {warning}")
    if with_reason:
        say(f"job {job.id} {job.state}: {job.reason}")
