"""Joins this terminal to a shell in a job, for `shell` and `attach`."""

import asyncio
import os
import select
import signal
from contextlib import suppress

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import CommandRefused, JobCommand, Size
from gpubus.cli.job_output import JobOutput, exit_status, has_more_to_say
from gpubus.cli.leaving import Leave
from gpubus.cli.terminal import say
from gpubus.messages.jobs import FINAL_STATES, Job, Lease
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.model.text import printable
from gpubus.model.units import format_duration
from gpubus.services.client import operations
from gpubus.services.client.logs import read
from gpubus.services.host.keeper.exec.protocol import GONE, JOB_ENDED, TAKEN_OVER
from gpubus.services.host.keeper.exec.terminal_modes import TerminalModes
from gpubus.views.keyboard import raw_keys

DETACH_KEY = b"\x1d"  # Ctrl-]
CTRL_C = b"\x03"
CANCEL_PATIENCE_S = 5.0
LOOK_EVERY_S = 0.05
WARN_EVERY_S = 2.0


def terminal_size() -> Size:
    with suppress(OSError):
        columns, rows = os.get_terminal_size(1)
        if rows and columns:
            return Size(rows=rows, columns=columns)
    return Size(rows=24, columns=80)


def terminal_variables() -> dict[str, str]:
    return {"TERM": os.environ.get("TERM", "xterm")}


class JobTerminal:
    """The caller starts or attaches `command`, and then awaits `work`."""

    def __init__(
        self, session: AsyncSession, job: Job, lease: Lease, rank: int, leave: Leave
    ) -> None:
        self.command = JobCommand(session, job.id, lease, self._tell)
        self._job = job
        self._session = session
        self._rank = rank
        self._leave = leave
        self._modes = TerminalModes()
        self._is_raw = False
        self._detached = asyncio.Event()

    async def work(self, *, ends_when_killed: bool) -> int:
        """Pass keys and output until the shell ends or is left. Return this command's exit code.

        A hang-up leaves the shell for `attach`. So do SIGTERM and SIGINT, unless
        `ends_when_killed`.
        """
        command = self.command
        try:
            self._greet()
            await self._converse()
        except CommandRefused as refusal:
            if command.is_main and refusal.cause in (JOB_ENDED, GONE):
                return await tell_of_end(self._session, command.job_id)
            if refusal.cause == TAKEN_OVER:
                raise GpubusError(f"{refusal}\nTake it back with: {self._way_back()}") from None
            raise
        except asyncio.CancelledError:  # A signal has come.
            is_killed = self._leave.signal != signal.SIGHUP and not self._detached.is_set()
            await (self._end() if is_killed and ends_when_killed else self._detach())
            raise
        if command.exit is None:
            await self._detach()
            return 0
        await command.close()
        if command.is_main:
            return await tell_of_end(self._session, command.job_id)
        if command.exit.detail:
            say(f"{command.exit.detail}.")
        if command.exit.has_job_ended:
            say(f"job {command.job_id} has ended, and so has this shell.")
        return command.exit.code

    def _greet(self) -> None:
        command, lease = self.command, self.command.lease
        gpus = f", GPU {','.join(map(str, lease.gpus))}" if lease.gpus else ""
        exit_does = "ends the job" if command.is_main else "leaves the job running"
        key_does = "detaches" if command.keep_s else "ends the shell"
        say(
            f"job {command.job_id} is on {lease.host}{gpus}. `exit` {exit_does}; Ctrl-] {key_does}."
        )
        if limit_s := self._job.spec.idle_limit_s:
            say(f"the job is stopped once its GPUs have been idle for {format_duration(limit_s)}.")
        if command.other_shells:
            others = ", ".join(map(str, command.other_shells))
            say(f"this is its shell {command.shell}. It also has {others}: see `attach --shell`.")

    async def _converse(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGWINCH, lambda: self.command.resize(terminal_size()))
        with raw_keys(self._on_keys):
            self._is_raw = True
            showing = asyncio.create_task(self._keep_showing())
            detached = asyncio.create_task(self._detached.wait())
            warning = asyncio.create_task(self._keep_warning())
            try:
                await asyncio.wait((showing, detached), return_when=asyncio.FIRST_COMPLETED)
                if showing.done():
                    showing.result()
            finally:
                for task in (showing, detached, warning):
                    task.cancel()
                self._is_raw = False
                _show(self._modes.resetting())
                if self.command.exit is None:
                    _show(b"\r\n")

    async def _keep_showing(self) -> None:
        while output := await self.command.read():
            self._modes.feed(output.data)
            _show(output.data)

    async def _keep_warning(self) -> None:
        """Pass on each warning that the job gets, such as that of its idle limit.

        A warning whose figures change, as that of a growing memory does, is not told again.
        """
        told_count = 0
        while True:
            with suppress(GpubusError):
                job = await self._session.run(operations.show(self._session.core, self._job.id))
                text = job.warning()
                count = len(text.split("; ")) if text else 0
                if count > told_count:
                    self._tell(f"warning: {text}")
                told_count = count
            await asyncio.sleep(WARN_EVERY_S)

    def _on_keys(self, keys: bytes) -> None:
        if not keys:  # The terminal has gone.
            self._leave(signal.SIGHUP)
        elif self.command.is_cut_off and CTRL_C in keys:
            self._detached.set()
            self._leave(signal.SIGINT)
        else:
            typed, detach_key, _ = keys.partition(DETACH_KEY)
            self.command.write(typed)
            if detach_key:
                self._detached.set()

    async def _detach(self) -> None:
        command = self.command
        if not command.keep_s:
            await self._end()
            return
        await command.close(keep=True)
        holds = ", and holds its GPUs" if command.is_main and command.lease.gpus else ""
        say(f"detached. The shell is kept for {format_duration(command.keep_s)}{holds}.")
        say(f"take it up again with: {self._way_back()}")

    async def _end(self) -> None:
        try:
            if self.command.is_main:  # This comes first, or the job would fail with its shell.
                await cancel_shell_job(self._session, self.command.job_id)
        finally:
            await self.command.close()

    def _way_back(self) -> str:
        command = self.command
        rank = f" --rank {self._rank}" if self._rank else ""
        is_ambiguous = command.other_shells or self._job.spec.interactive == "notebook"
        shell = f" --shell {command.shell}" if is_ambiguous else ""
        return f"gpubus attach {command.job_id}{rank}{shell}"

    def _tell(self, message: str) -> None:
        if self._is_raw:
            _show(f"\r\ngpubus: {printable(message)}\r\n".encode())
        else:
            say(message)


def _show(output: bytes) -> None:
    with suppress(OSError):  # The terminal has gone, and its signal is on the way.
        while output:
            try:
                output = output[os.write(1, output) :]
            except BlockingIOError:  # Some other program left the terminal non-blocking.
                select.select([], [1], [])


async def cancel_shell_job(session: AsyncSession, job_id: int) -> None:
    try:
        await session.run(
            operations.cancel(session.core, operations.only(job_id), CANCEL_PATIENCE_S)
        )
        say(f"job {job_id} is cancelled.")
    except Unreachable:
        say(f"the scheduler does not answer. Once it does, run: gpubus cancel {job_id}")


async def tell_of_end(session: AsyncSession, job_id: int) -> int:
    """Wait for the end of a job whose main shell is over, say how it ended, and return its code."""
    job = await _ended(session, job_id)
    if job.outcome and job.outcome.stderr_bytes:  # From the setup line, or from the host.
        write = JobOutput({"stderr": 2}).write
        reader = read.Reader(job.id, job.user, ["stderr"], write, tail_lines=20)
        await session.run(read.read(session.core, job, reader))
    if has_more_to_say(job):
        say(f"job {job.id} {job.state}: {job.reason}")
    if job.outputs:
        say(f"it wrote files in its snapshot. Get them with: gpubus fetch {job.id}")
    return exit_status(job)


async def _ended(session: AsyncSession, job_id: int) -> Job:
    while (
        job := await session.run(operations.show(session.core, job_id))
    ).state not in FINAL_STATES:
        await asyncio.sleep(LOOK_EVERY_S)
    return job
