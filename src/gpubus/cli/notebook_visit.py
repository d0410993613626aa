"""Stays with a notebook's job: prints its link, brings back what is saved, and tells of its end.

A thread forwards the job's ports, so nothing that is waited for here delays the browser.
"""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from math import inf
from urllib.parse import quote

from gpubus.api.connection.blocking import Session
from gpubus.api.forwarding.local_listener import LocalListener
from gpubus.api.outputs.notebooks import NotebookFetcher
from gpubus.api.submit import send
from gpubus.api.submit.batch import Batch
from gpubus.bus.calls import Operation, call
from gpubus.cli import job_files
from gpubus.cli.forwarding import Forwarding
from gpubus.cli.job_output import JobOutput, exit_status, has_more_to_say, stderr_may_explain
from gpubus.cli.signals import treat_termination_as_ctrl_c
from gpubus.cli.terminal import Narrator, if_interrupted, say
from gpubus.home.paths import Home
from gpubus.messages.calls import ReadResult
from gpubus.messages.frames import LogChunk
from gpubus.messages.jobs import Job
from gpubus.messages.specs import ANY_PORT, JobSpec, PortMapping
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.model.units import format_duration
from gpubus.services.client import operations
from gpubus.services.client.core import Watch
from gpubus.services.client.logs import read
from gpubus.services.client.logs.follow import Follower
from gpubus.services.client.side_by_side import side_by_side

ASK_FOR_TOKEN_EVERY_S = 0.2
LOOK_EVERY_S = 1.0
# To look for saved notebooks, the host walks the job's folder. The pause is so many times as long.
PAUSE_PER_LOOK = 5
LONGEST_PAUSE_S = 30.0
CONFIRM_WITHIN_S = 5.0
PATIENCE_S = 5.0  # For the token, and for a last fetch before leaving.
LAST_LINES = 20


class _SaysOnce(Narrator):
    """Every save of a notebook would otherwise repeat what was said of the first."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def notice(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)


class _Signals:
    """Takes note of the signals that come, for the operation under way to stop at."""

    def __init__(self) -> None:
        self.interrupts = 0
        self.leaving: int | None = None  # The signal that makes the command leave the job running.
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT):
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            self.interrupts += 1
        else:
            self.leaving = number

    def beyond(self, interrupts: int) -> Callable[[], bool]:
        """Return a test for more Ctrl-Cs than so many, or for any other signal."""
        return lambda: self.interrupts > interrupts or self.leaving is not None

    def exit_code(self) -> int:
        return 128 + (self.leaving or signal.SIGINT)


def start(session: Session, batch: Batch, *, local_port: int | None, fetch: bool) -> int:
    """Submit a notebook's job, stay with it, and return the command's exit code."""
    spec = batch.specs[0]
    with _listening(_with_link_port(spec, local_port or ANY_PORT)) as forwarding:
        # The job's record keeps the port, so that a later command can print the same link.
        batch = batch._replace(specs=[_with_link_port(spec, forwarding.ports[0].local)])
        signals = _Signals()
        sending = send.send(
            session.core, Home.locate(), session.user, batch, Narrator(), signals.beyond(0)
        )
        try:
            (watch,) = session.run(sending, unless=lambda: signals.interrupts > 1)
        except InterruptedError:
            say("the notebook may have been queued all the same: look at `gpubus jobs`.")
            return signals.exit_code()
        return _Visit(session, watch, forwarding, signals, fetch=fetch, is_new=True).stay()


def rejoin(session: Session, job: Job, *, local_port: int | None, fetch: bool) -> int:
    """Stay with a notebook that another command started, and return the exit code."""
    watch = session.core.watch_from(job)
    spec = _with_link_port(job.spec, local_port or _earlier_port_if_free(job.spec))
    with _listening(spec._replace(ports=()) if watch.ended else spec) as forwarding:
        return _Visit(session, watch, forwarding, _Signals(), fetch=fetch, is_new=False).stay()


def _with_link_port(spec: JobSpec, local: int) -> JobSpec:
    """Return the spec with JupyterLab's port first. That is the free one which its host picks."""
    others = [each for each in spec.ports if each.port != ANY_PORT]
    return spec._replace(ports=(PortMapping(port=ANY_PORT, local=local), *others))


def _earlier_port_if_free(spec: JobSpec) -> int:
    port = next((each.local for each in spec.ports if each.port == ANY_PORT), None) or ANY_PORT
    try:
        LocalListener(port).close()
    except OSError:
        return ANY_PORT
    return port


@contextmanager
def _listening(spec: JobSpec) -> Iterator[Forwarding]:
    forwarding = Forwarding(spec)
    try:
        forwarding.listen()
        yield forwarding
    finally:
        forwarding.close(has_job_ended=False)


class _Visit:
    """One command's stay with a notebook, which may have begun before it and may outlast it."""

    def __init__(
        self,
        session: Session,
        watch: Watch,
        forwarding: Forwarding,
        signals: _Signals,
        *,
        fetch: bool,
        is_new: bool,
    ) -> None:
        """With `fetch`, the job's other files come at its end too, as they do for `gpubus run`."""
        self._session = session
        self._core = session.core
        self._watch = watch
        self._forwarding = forwarding
        self._signals = signals
        self._fetches_other_files = fetch
        self._is_new = is_new
        self._output = JobOutput({"stdout": 2, "stderr": 2})
        reader = read.Reader(watch.job_id, session.user, ("stdout", "stderr"), self._output.write)
        self._follower = Follower(self._core, watch, reader, self._output)
        self._has_shown_the_start = False
        self._token: str | None = None
        self._job: Job | None = None  # The latest record, once the link has been printed.
        self._fetcher: NotebookFetcher | None = None
        self._warning: str | None = None

    def stay(self) -> int:
        """Stay until the job has ended or a signal says to leave, and return the exit code."""
        with closing(self._output):
            is_shutting_down = self._attend_until_told()
            if is_shutting_down:
                self._shut_down()
            if self._watch.ended is None:
                self._leave(is_shutting_down)
                return self._signals.exit_code()
            return self._conclude(self._watch.ended, is_shutting_down)

    def _attend_until_told(self) -> bool:
        """Attend until the job ends or a signal comes. Return whether to shut the job down."""
        signals = self._signals
        job_id = self._watch.job_id
        while True:
            with suppress(InterruptedError):
                self._session.run(self._attend(), unless=signals.beyond(0))
            if self._watch.ended or signals.leaving:
                return False
            if self._is_new and self._token is None:  # There is no kernel to lose yet.
                return True
            say(
                f"Ctrl-C again within {CONFIRM_WITHIN_S:g}s shuts job {job_id} down. "
                "Its kernels and unsaved edits are then lost.\n"
                "Ctrl-\\ leaves it running instead."
            )
            with suppress(InterruptedError, TimeoutError):
                self._session.run(self._attend(), CONFIRM_WITHIN_S, unless=signals.beyond(1))
            if self._watch.ended or signals.leaving:
                return False
            if signals.interrupts > 1:
                return True
            signals.interrupts = 0
            say(f"job {job_id} goes on.")

    def _attend(self) -> Operation[None]:
        """Do all that there is to do until the job ends. If closed, a new call goes on."""
        if self._token is None and not self._is_new:
            yield from self._ask_for_token()
        if self._token is None and not self._watch.ended:
            yield from self._show_the_start()
        if self._token is not None:
            yield from side_by_side(deque([self._keep_looking(), self._keep_fetching()]))

    def _show_the_start(self) -> Operation[None]:
        """Pass on the job's output, such as that of an install, until JupyterLab is ready."""

        def follow() -> Operation[None]:
            with suppress(Unreachable):  # The job has ended, and some of its output is missing.
                yield from self._follower.follow()
            self._has_shown_the_start = True

        def keep_asking() -> Operation[None]:
            while self._token is None and not self._watch.ended:
                yield from self._pause(ASK_FOR_TOKEN_EVERY_S)
                yield from self._ask_for_token()

        with closing(side_by_side(deque([follow(), keep_asking()]))) as both:
            for condition in both:
                if self._token is not None:
                    return
                yield condition

    def _ask_for_token(self) -> Operation[None]:
        """Read the job's result, which is the token once JupyterLab is ready."""
        watch = self._watch
        if watch.leases and not watch.ended:
            lease = watch.leases[0]
            request = ReadResult(
                job_id=watch.job_id, user=self._session.user, number=lease.number, offset=0
            )
            with suppress(GpubusError):  # The host has not got the job yet, or it is away.
                chunk = yield from call(self._core, lease.host, request, LogChunk, PATIENCE_S)
                if chunk.data and not chunk.closed:
                    self._token = quote(chunk.data)

    def _keep_looking(self) -> Operation[None]:
        """Print the link, and then tell of each warning and of a host that has gone silent."""
        job_id = self._watch.job_id
        while not self._watch.ended:
            listed = yield from operations.list_jobs(self._core, operations.only(job_id), inf)
            job = operations.the_job(listed, job_id)
            self._core.learn(job)
            if self._watch.ended:
                return
            if self._job is None:
                self._print_link(job)
            elif job.state != self._job.state:
                say(f"job {job_id} is {job.state}{f': {job.reason}' if job.reason else '.'}")
            self._job = job
            if (warning := job.warning()) and warning != self._warning:
                say(f"warning: job {job_id}: {warning}")
            self._warning = warning
            yield from self._pause(LOOK_EVERY_S)

    def _print_link(self, job: Job) -> None:
        lease = job.leases[0]
        gpus = f", GPU {','.join(map(str, lease.gpus))}" if lease.gpus else ""
        say(f"job {job.id} is on {lease.host}{gpus}. Ctrl-C twice ends it.")
        if limit_s := job.spec.idle_limit_s:
            say(f"it also ends once its GPU has been idle for {format_duration(limit_s)}.")
        if job.spec.snapshot and not _has_a_folder_here(job):
            say(f"its folder is not on this machine. Get its notebooks with: gpubus fetch {job.id}")
        link, *others = self._forwarding.ports
        for port in others:
            say(f"{port.in_words(job.id)}.")
        self._forwarding.start(job.id)
        print(f"http://127.0.0.1:{link.local}/lab?token={self._token}", flush=True)

    def _keep_fetching(self) -> Operation[None]:
        while not self._watch.ended:
            began_s = self._core.now_s
            pause_s = LOOK_EVERY_S
            if self._job and self._job.state == "running":
                with suppress(GpubusError):  # The host is away, which the job's state will tell.
                    yield from self._fetch_notebooks(self._job)
                    pause_s = max(pause_s, PAUSE_PER_LOOK * (self._core.now_s - began_s))
            yield from self._pause(min(pause_s, LONGEST_PAUSE_S))

    def _fetch_notebooks(self, job: Job) -> Operation[bool]:
        """Bring the notebooks that have been saved. Return False if one could not be brought."""
        if not _has_a_folder_here(job):
            return True
        if self._fetcher is None:
            folder = os.fsencode(job_files.folder_it_came_from(job))
            self._fetcher = NotebookFetcher(self._core, Home.locate(), folder, _SaysOnce())
        return (yield from self._fetcher.fetch_saved(job))

    def _pause(self, pause_s: float) -> Operation[None]:
        until_s = self._core.now_s + pause_s
        yield lambda: self._core.now_s >= until_s or self._watch.ended is not None

    def _shut_down(self) -> None:
        """Cancel the job, and wait for its end unless another signal comes."""
        watch = self._watch
        unless = self._signals.beyond(self._signals.interrupts)
        say(f"shutting job {watch.job_id} down.")
        with suppress(InterruptedError):
            cancel = operations.cancel(self._core, operations.only(watch.job_id), patience_s=inf)
            self._session.run(cancel, unless=unless)
            self._session.run(operations.wait(self._core, [watch]), unless=unless)

    def _leave(self, was_shutting_down: bool) -> None:
        job_id = self._watch.job_id
        if self._job:
            with suppress(GpubusError, TimeoutError):
                self._session.run(self._fetch_notebooks(self._job), PATIENCE_S)
        if was_shutting_down:
            say(f"job {job_id} has not ended yet. To see to it: gpubus notebook --job {job_id}")
        else:
            say(f"job {job_id} keeps running. Reconnect with: gpubus notebook --job {job_id}")

    def _conclude(self, job: Job, was_shut_down: bool) -> int:
        """Say why the job has ended, fetch its files, and return the command's exit code."""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        treat_termination_as_ctrl_c()
        with if_interrupted(f"stopped. Get the job's files with: gpubus fetch {job.id}"):
            has_crashed = job.state == "failed" and not has_more_to_say(job)
            if has_crashed and stderr_may_explain(job) and not self._has_shown_the_start:
                self._show_last_lines(job)
            has_fetched = self._fetch_at_the_end(job)
        if job.state == "succeeded":
            say(f"job {job.id} has ended: JupyterLab was shut down.")
        else:
            say(f"job {job.id} {job.state}: {job.reason}")
        if was_shut_down:
            return 128 + signal.SIGINT
        return exit_status(job) or (0 if has_fetched and self._token else 1)

    def _show_last_lines(self, job: Job) -> None:
        write = self._output.write
        reader = read.Reader(job.id, job.user, ["stderr"], write, tail_lines=LAST_LINES)
        with suppress(GpubusError):
            self._session.run(read.read(self._core, job, reader))

    def _fetch_at_the_end(self, job: Job) -> bool:
        """Bring the notebooks, and the other files as `run` does. Return False on a failure."""
        session = self._session
        if job.fetched or not job.leases:
            return True
        try:
            has_notebooks = session.run(self._fetch_notebooks(job))
        except GpubusError as error:
            say(f"{error}\nGet the rest later with: gpubus fetch {job.id}")
            return False
        if not job.outputs:
            return has_notebooks
        wants_all = self._fetches_other_files and _has_a_folder_here(job)
        if wants_all and job_files.fit_an_automatic_fetch(session, [job]):
            return job_files.fetch_after_run(session, job)
        job_files.say_how_to_fetch([job])
        return has_notebooks


def _has_a_folder_here(job: Job) -> bool:
    """Tell whether the job runs in a snapshot of a folder that this machine has."""
    return job.spec.snapshot is not None and os.path.isdir(job.spec.cwd)
