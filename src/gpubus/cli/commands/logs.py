"""`logs`: prints the output of one job or of several, or follows it."""

import argparse
from contextlib import closing

from gpubus.api.connection.blocking import Session
from gpubus.bus.calls import Operation
from gpubus.cli.arguments import attempt_of, count
from gpubus.cli.connection import connect
from gpubus.cli.job_failures import Failures
from gpubus.cli.job_output import JobOutput, stderr_may_explain
from gpubus.cli.job_selection import add_selection, is_one_id, list_named, selection_of
from gpubus.cli.main import Action
from gpubus.cli.terminal import listed, say
from gpubus.messages.jobs import FINAL_STATES, Job, Stream
from gpubus.model.errors import InputError
from gpubus.model.units import counted
from gpubus.services.client import operations
from gpubus.services.client.logs import read
from gpubus.services.client.logs.follow import Follower
from gpubus.services.client.logs.many import follow_all


def define_logs(parser: argparse.ArgumentParser) -> Action:
    parser.description = "Print a job's output. With several jobs, each line starts with [job ID]."
    parser.set_defaults(is_intermixed=True)
    add_selection(parser)
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="keep printing until the job ends")
    add("--stderr", action="store_true", help="its standard error, not its standard output")
    add("--merge", action="store_true", help="both, in the order in which they were written")
    add("-n", "--tail", type=count, metavar="N", help="start N lines before the end")
    add("--attempt", type=count, metavar="N", help="which attempt, from 1 (default: the last)")
    add("--rank", type=count, metavar="N", help="of a gang, this rank alone, with no marks")
    return _logs


def _logs(arguments: argparse.Namespace) -> int:
    named = selection_of(arguments)
    if arguments.merge and arguments.stderr:
        raise InputError("give either --stderr or --merge, not both.\n--merge has both streams.")
    with connect() as session, closing(JobOutput({"stdout": 1})) as output:
        if is_one_id(arguments.ids) and not arguments.name:
            jobs = [session.run(operations.show(session.core, int(arguments.ids[0])))]
        else:
            jobs = list_named(session, named)
        printer = _Printer(session, output, arguments, names_jobs=len(jobs) > 1)
        if len(jobs) > 1:
            return printer.print_many(jobs)
        session.run(printer.print_one(jobs[0]))
    return 0


class _Printer:
    """Prints jobs' logs as the command's options ask."""

    def __init__(
        self, session: Session, output: JobOutput, options: argparse.Namespace, *, names_jobs: bool
    ) -> None:
        self._session = session
        self._output = output
        self._options = options
        self._names_jobs = names_jobs
        self._streams: list[Stream] = ["stderr"] if options.stderr else ["stdout"]
        if options.merge:
            self._streams.append("stderr")
        self._away: read.AwayHosts = {}
        self._told_of_order: set[str] = set()

    def print_many(self, jobs: list[Job]) -> int:
        """Print the jobs one after another, and then follow all those that go on."""
        failures = Failures(len(jobs))

        def print_or_note(job: Job) -> Operation[None]:
            with failures.noted_for(job.id):
                yield from self.print_one(job)

        for job in jobs:
            if not self._follows(job):
                self._session.run(print_or_note(job))
        if waiting := [job.id for job in jobs if job.state == "queued" and not job.attempts]:
            say(f"{listed(waiting)} {'has' if len(waiting) == 1 else 'have'} not started yet.")
        if going_on := [job for job in jobs if self._follows(job)]:
            self._session.run(follow_all(self._session.core, going_on, print_or_note))
        failed = [job.id for job in jobs if job.state == "failed" and stderr_may_explain(job)]
        if failed and self._streams == ["stdout"]:
            say(f"{listed(failed)} failed, and --stderr or --merge shows more.")
        return failures.conclude("read the logs of")

    def print_one(self, job: Job) -> Operation[None]:
        core = self._session.core
        attempt = attempt_of(job, self._options.attempt)
        reader = self._reader(job, attempt)
        # Each job has a reporter of its own, since a reporter remembers what it has told.
        reporter = JobOutput({})
        if not self._names_jobs or job.state in ("unknown", "lost"):
            reporter.tell_status(job)
        if not self._names_jobs and (move := job.move_into(attempt)) and not move.failure:
            earlier = f"gpubus logs {job.id} --attempt {move.attempt}"
            say(f"job {job.id} moved {move.in_words()}. Its output from before: {earlier}")
        if self._follows(job):
            follower = Follower(core, core.watch_from(job), reader, reporter, job)
            if job.state == "unknown":
                yield from follower.read_the_copy(job)
            yield from follower.follow()
        elif lacking := (yield from read.read(core, job, reader, attempt)):
            say(f"job {job.id}: {lacking}" if self._names_jobs else lacking)
        if not self._names_jobs and self._streams == ["stdout"] and stderr_may_explain(job):
            say(f"its standard error has more: gpubus logs {job.id} --stderr")

    def _follows(self, job: Job) -> bool:
        attempt = self._options.attempt
        is_over = job.state in FINAL_STATES or (attempt and attempt <= len(job.earlier))
        return self._options.follow and not is_over

    def _reader(self, job: Job, attempt: int) -> read.Reader:
        rank = self._options.rank
        ranks = max(job.spec.nodes, len(job.leases_of(attempt)))
        if rank is not None and rank >= ranks:
            raise InputError(f"job {job.id} has {counted(ranks, 'rank')}, counted from 0.")

        def tell_of_order(why: str) -> None:
            if why not in self._told_of_order:
                self._told_of_order.add(why)
                say(f"the order of job {job.id}'s two streams is unknown, as {why}.")
                rest = ", and after that each as it arrives" if self._follows(job) else ""
                say(f"its stdout comes first, then its stderr{rest}.")

        return read.Reader(
            job.id,
            job.user,
            self._streams,
            lambda _, data: self._output.write("stdout", data),
            # A job that has not started has no lines to skip.
            tail_lines=self._options.tail if job.leases_of(attempt) else None,
            rank=rank,
            names_the_job=self._names_jobs,
            on_unknown_order=tell_of_order if self._options.merge else None,
            away=None if self._follows(job) else self._away,
        )
