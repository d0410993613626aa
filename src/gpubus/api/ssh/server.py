"""The ssh server that stands for a job. It serves one connection, on a socket that it is given."""

import asyncio
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, cast

import asyncssh

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import JobCommand
from gpubus.api.ssh.config import Keys, public_key
from gpubus.api.ssh.session import JobSession
from gpubus.messages.jobs import Lease
from gpubus.messages.streams import Target
from gpubus.model.errors import GpubusError
from gpubus.runtime.streams import splice

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class JobServer(asyncssh.SSHServer):
    """Offers sessions in one lease's job, and connections to that job's own ports."""

    def __init__(self, session: AsyncSession, job_id: int, lease: Lease) -> None:
        self._session = session
        self._job_id = job_id
        self._lease = lease
        self._tasks: set[asyncio.Task[Any]] = set()

    async def serve(self, ssh: socket.socket, keys: Keys) -> None:
        """Serve until ssh leaves or this is cancelled, and then end every session."""
        try:
            # ssh reports a failed login itself.
            with suppress(asyncssh.Error, ConnectionError):
                connection = await asyncssh.run_server(
                    ssh,
                    server_factory=lambda: self,
                    server_host_keys=[keys.host_key],
                    authorized_client_keys=asyncssh.import_authorized_keys(
                        public_key(keys.user_key)
                    ),
                    encoding=None,
                    line_editor=False,
                    agent_forwarding=False,
                    gss_host=None,
                )
                async with connection:
                    await connection.wait_closed()
        finally:
            for task in self._tasks:
                if not task.cancelling():  # A second cancel would cut its tidying short.
                    task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def session_requested(self) -> JobSession:
        return JobSession(JobCommand(self._session, self._job_id, self._lease), self._tasks)

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Coroutine[Any, Any, asyncssh.SSHTCPSession[bytes]]:
        if dest_host not in _LOOPBACK_NAMES or not dest_port:
            raise asyncssh.ChannelOpenError(
                asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED,
                f"only the ports of job {self._job_id} can be reached, at localhost",
            )
        return self._connect(dest_port)

    async def _connect(self, port: int) -> asyncssh.SSHTCPSession[bytes]:
        try:
            stream = await self._session.open_stream(self._job_id, self._lease, Target(port=port))
        except GpubusError as error:
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, str(error)) from None
        stream_end, channel_end = socket.socketpair()
        task = asyncio.create_task(splice(stream, stream_end))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        loop = asyncio.get_running_loop()
        _, peer = await loop.create_connection(asyncssh.SSHForwarder, sock=channel_end)
        return cast(asyncssh.SSHTCPSession[bytes], asyncssh.SSHForwarder(peer))
