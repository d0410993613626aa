"""`run`, `submit` and `rerun`: the commands that make jobs."""

import argparse
import signal
from collections.abc import Callable
from contextlib import closing
from math import inf

from gpubus.api import sending
from gpubus.api.options import Batch
from gpubus.api.results import CANCELLED_CODE, result_of
from gpubus.api.session import Session
from gpubus.cli.arguments import add_selection, for_user, selection_of
from gpubus.cli.job_options import add_job_options, batch_of
from gpubus.cli.main import Action
from gpubus.cli.terminal import JobOutput, Narrator, connect, say
from gpubus.home.paths import Home
from gpubus.messages.frames import JobRequest
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.model.errors import GpubusError, InputError, SubmitError
from gpubus.model.units import format_duration
from gpubus.services.client import operations
from gpubus.services.client.core import Watch
from gpubus.services.client.following import Follower
from gpubus.services.client.logs import Reader


def define_submit(parser: argparse.ArgumentParser) -> Action:
    add_job_options(parser)
    return _submit


def define_run(parser: argparse.ArgumentParser) -> Action:
    add_job_options(parser)
    parser.description = (
        "Run a job, stream its output, and exit with its code.\n"
        "Ctrl-C cancels it. After a hang-up it keeps running."
    )
    return _run


def define_rerun(parser: argparse.ArgumentParser) -> Action:
    add_selection(parser)
    parser.add_argument("--failed", action="store_true", help="only those that failed or were lost")
    return _rerun


def _send(session: Session, batch: Batch, unless: Callable[[], bool] = lambda: False) -> Watch:
    operation = sending.send(session.core, Home.locate(), session.user, batch, Narrator(), unless)
    return session.run(operation)[0]


def _submit(arguments: argparse.Namespace) -> int:
    batch = batch_of(arguments)
    with connect(start=True) as session:
        operation = sending.send(session.core, Home.locate(), session.user, batch, Narrator())
        _print_ids(session.run(operation))
    return 0


class _Detached(Exception):
    """`run` is leaving its job to go on, because of this signal."""


class _Signals:
    """The first Ctrl-C is only noted, so that it cannot come between a submit and its answer."""

    def __init__(self) -> None:
        self.cancel = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._detach)

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self.cancel:
            self._detach(number, frame)
        self.cancel = True

    def _detach(self, number: int, _: object) -> None:
        raise _Detached(number)


def _run(arguments: argparse.Namespace) -> int:
    batch = batch_of(arguments)
    watch, fetched = None, True
    with connect(start=True) as session, closing(JobOutput({"stdout": 1, "stderr": 2})) as output:
        try:
            signals = _Signals()
            watch = _send(session, batch, unless=lambda: signals.cancel)
            job = _stream(session, watch, output, signals, batch.specs[0].grace_s)
            if job.outputs:
                from gpubus.cli.fetching import fetch_after_run

                automatic, signals.cancel = not signals.cancel, True  # Ctrl-C now only leaves.
                fetched = fetch_after_run(session, job, automatic=automatic)
                signals.cancel = not automatic
        except (_Detached, BrokenPipeError) as why:
            if watch and not watch.ended:
                say(f"detached from job {watch.job_id}. Follow it: gpubus logs {watch.job_id} -f")
            elif watch and watch.ended and watch.ended.outputs:
                say(
                    f"job {watch.job_id} has ended. Get its files with: gpubus fetch {watch.job_id}"
                )
            number: int = why.args[0] if isinstance(why, _Detached) else signal.SIGPIPE
            return 128 + number
    if job.start and job.start.why_cold:
        say(f"job {job.id} started cold: {job.start.why_cold}")
    # After a plain exit the job's own output and code have said it all.
    if job.reason and not job.reason.startswith("exited with code"):
        say(f"job {job.id} {job.state}: {job.reason}")
    if job.state == "cancelled" and signals.cancel:
        return 128 + signal.SIGINT
    code = result_of(job).exit_code
    if code == 0 and not fetched:
        return 1
    return code if code is not None else CANCELLED_CODE if job.state == "cancelled" else 1


def _stream(
    session: Session, watch: Watch, output: JobOutput, signals: _Signals, grace_s: float
) -> Job:
    core = session.core
    reader = Reader(watch.job_id, session.user, ("stdout", "stderr"), output.write)
    follower = Follower(core, watch, reader, output.tell_status)
    try:
        return session.run(follower.follow(), unless=lambda: signals.cancel)
    except InterruptedError:
        if watch.ended:
            raise _Detached(signal.SIGINT) from None
    session.run(operations.cancel(core, operations.only(watch.job_id), patience_s=inf))
    try:
        return session.run(follower.follow(), timeout_s=1)
    except TimeoutError:
        grace = format_duration(grace_s)
        say(f"job {watch.job_id} is cancelled and has {grace} to stop. Ctrl-C again stops waiting.")
    return session.run(follower.follow())


def _rerun(arguments: argparse.Namespace) -> int:
    selection = selection_of(arguments)
    with connect() as session:
        core = session.core
        jobs = session.run(operations.list_jobs(core, for_user(selection, session.user)))
        if not jobs:
            raise InputError("no job matches.\n`gpubus jobs --all` lists them.")
        if arguments.failed:
            redone = {job.rerun_of for job in jobs}  # Their reruns speak for them.
            jobs = [j for j in jobs if j.state in ("failed", "lost") and j.id not in redone]
        for job in jobs:
            if job.state not in FINAL_STATES:
                raise GpubusError(
                    f"job {job.id} is still {job.state}, so nothing was submitted.\n"
                    "Wait for it or cancel it first."
                )
        requests = [JobRequest(core.new_key(), job.spec, env_of=job.id) for job in jobs]
        try:
            _print_ids(session.run(operations.submit(core, requests)))
        except SubmitError as error:
            _print_ids(error.jobs)
            raise
    if not jobs:
        say("none of those jobs failed.")
    return 0


def _print_ids(watches: list[Watch]) -> None:
    for watch in watches:
        print(watch.job_id)
