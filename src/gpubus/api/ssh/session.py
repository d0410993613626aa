"""Runs one ssh session, be it a shell, a command or sftp, as a command in the job."""

import asyncio
from contextlib import suppress

from asyncssh import EXTENDED_DATA_STDERR, SSHServerChannel, SSHServerSession

from gpubus.api.connection.job_command import JobCommand, Size
from gpubus.model.errors import GpubusError, as_printed
from gpubus.services.host.keeper.exec.protocol import OWN_SHELL

KEEP_S = 600.0  # A session outlives a lost connection to its host for so long.
FAILURE_CODE = 255  # As ssh itself exits on an error.
_USUAL_SIZE = Size(rows=24, columns=80)  # For a client that has no terminal of its own.
_SFTP_SERVER = """\
PATH=$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh:/usr/libexec
command -v sftp-server >/dev/null && exec sftp-server
echo "error: this job has no sftp-server, which scp and sftp need. Use rsync." >&2
exit 127
"""


class JobSession(SSHServerSession[bytes]):
    """Passes input, output, sizes and signals between an ssh channel and `command`.

    The task that does so is in `tasks` while it runs. It ends the command if it is cancelled.
    """

    def __init__(self, command: JobCommand, tasks: set[asyncio.Task[None]]) -> None:
        self._command = command
        self._tasks = tasks
        self._argv = [OWN_SHELL]
        self._task: asyncio.Task[None] | None = None
        self._has_input = asyncio.Event()
        self._may_write = asyncio.Event()
        self._may_write.set()

    def connection_made(self, chan: SSHServerChannel[bytes]) -> None:
        self._channel = chan

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        self._argv = [OWN_SHELL, "-c", command]
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        self._argv = ["/bin/sh", "-c", _SFTP_SERVER]
        return subsystem == "sftp"

    def session_started(self) -> None:
        self._task = asyncio.create_task(self._run())
        self._tasks.add(self._task)
        self._task.add_done_callback(self._tasks.discard)

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._command.write(data)
        self._channel.pause_reading()  # Until the command has room for more.
        self._has_input.set()

    def eof_received(self) -> bool:
        self._command.write_eof()
        return True  # The output goes on.

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._command.resize(Size(rows=height, columns=width))

    def signal_received(self, signal: str) -> None:
        self._command.signal(f"SIG{signal}")

    def pause_writing(self) -> None:
        self._may_write.clear()

    def resume_writing(self) -> None:
        self._may_write.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task and not self._command.exit:
            self._task.cancel()
        self._may_write.set()

    async def _run(self) -> None:
        taking_input = asyncio.create_task(self._keep_taking_input())
        try:
            async with self._command:
                with suppress(BrokenPipeError):  # ssh has closed the channel.
                    self._channel.exit(await self._see_through())
        finally:
            taking_input.cancel()

    async def _see_through(self) -> int:
        """Start the command, copy its output, and return its exit code."""
        command = self._command
        try:
            await self._start()
            while output := await command.read():
                self._channel.write(output.data, EXTENDED_DATA_STDERR if output.is_stderr else None)
                await self._may_write.wait()
        except GpubusError as error:
            self._tell(as_printed(str(error)))
            return FAILURE_CODE
        assert command.exit
        if command.exit.detail:
            self._tell(as_printed(f"{command.exit.detail}."))
        return command.exit.code

    async def _start(self) -> None:
        env = dict(self._channel.get_environment())
        size = None
        terminal_type = self._channel.get_terminal_type()
        if terminal_type is not None:
            env["TERM"] = terminal_type
            columns, rows, _, _ = self._channel.get_terminal_size()
            size = Size(rows=rows, columns=columns) if rows and columns else _USUAL_SIZE
        await self._command.start(self._argv, env=env, size=size, keep_s=KEEP_S)

    async def _keep_taking_input(self) -> None:
        while await self._has_input.wait() and await self._command.drain():
            self._has_input.clear()
            self._channel.resume_reading()

    def _tell(self, text: str) -> None:
        lines = "".join(f"{line}\r\n" for line in text.splitlines())
        self._channel.write_stderr(lines.encode(errors="backslashreplace"))
