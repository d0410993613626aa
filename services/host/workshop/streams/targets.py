"""Turns a stream's target into a connected socket."""

import asyncio
import socket
import time
from collections.abc import Callable
from math import inf

from gpubus.messages.limits import HIGHEST_PORT
from gpubus.messages.specs import ANY_PORT
from gpubus.messages.streams import Target
from gpubus.model.errors import GpubusError
from gpubus.services.host.keeper import sockets, stdin
from gpubus.services.host.keeper.exec import protocol as exec_protocol
from gpubus.services.host.keeper.folder import uptime_s
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.launch.job_ports import JobPorts
from gpubus.services.host.workshop.streams.own_listeners import NotTheJobs, OwnListeners

RETRY_EVERY_S = 0.02
EXEC_SOCKET_DUE_S = 30.0  # A keeper opens it a moment after it starts the job.


class NotListening(GpubusError):
    """The job does not listen at the target now, but may do so later."""


class Targets:
    """Connects to the sockets of one workshop's jobs."""

    def __init__(
        self, layout: Layout, ports: JobPorts, keeper_of: Callable[[LeaseRecord], int | None]
    ) -> None:
        self._layout = layout
        self._ports = ports
        self._keeper_of = keeper_of
        self._listeners = OwnListeners()

    async def connect(self, lease: LeaseRecord, target: Target) -> socket.socket:
        """Return a connected socket. A GpubusError refuses the stream, and its user reads why."""
        give_up_at_s = time.monotonic() + target.patience_ms / 1000
        while True:
            try:
                return await self._connect_now(lease, target)
            except NotListening:
                if time.monotonic() >= give_up_at_s:
                    raise
            await asyncio.sleep(RETRY_EVERY_S)

    async def _connect_now(self, lease: LeaseRecord, target: Target) -> socket.socket:
        if target.is_exec:
            return self._exec_socket(lease)
        if target.port is not None:
            return await self._port(lease, target.port)
        if target.is_stdin:
            return self._stdin(lease)
        raise GpubusError("this host knows no such kind of target.\nUpgrade gpubus there.")

    def _exec_socket(self, lease: LeaseRecord) -> socket.socket:
        folder = self._layout.folder(lease)
        claim = folder.read_claim() or {}
        if "pid" in claim and not claim.get("has_exec"):
            raise GpubusError(
                f"job {lease.job_id} was started by gpubus 0.3, and takes no commands.\n"
                "The jobs that its host starts from now on do."
            )
        try:
            return sockets.connect_in(folder.path, exec_protocol.SOCKET)
        except OSError as error:
            is_overdue = uptime_s() > claim.get("at_s", inf) + EXEC_SOCKET_DUE_S
            if is_overdue and isinstance(error, FileNotFoundError) and not folder.read_outcome():
                raise GpubusError(
                    f"job {lease.job_id} takes no commands: its keeper has no socket in "
                    f"{folder.path}.\nThat disk may have been full when the job started."
                ) from None
            raise NotListening(f"job {lease.job_id} has not started its command.") from None

    async def _port(self, lease: LeaseRecord, port: int) -> socket.socket:
        job = f"job {lease.job_id}"
        if port > HIGHEST_PORT:
            raise GpubusError(f"{port} is not a port.")
        keeper = self._running_keeper(lease)
        if port == ANY_PORT:
            port = self._ports.free_port_of(lease) or ANY_PORT
            if port == ANY_PORT:
                raise GpubusError(f"{job} was given no free port.")
        try:
            connection = await self._listeners.connect(keeper, port)
        except NotTheJobs:
            raise GpubusError(
                f"port {port} of its host belongs to another program, and not to {job}."
            ) from None
        if connection is None:
            raise NotListening(f"{job} does not listen on port {port}.")
        try:
            self._running_keeper(lease)  # The keeper may have gone on to another job meanwhile.
        except NotListening:
            connection.close()
            raise
        return connection

    def _running_keeper(self, lease: LeaseRecord) -> int:
        """Return the pid of the keeper whose descendants are now the job's processes."""
        keeper = self._keeper_of(lease)
        if keeper is None:
            raise NotListening(f"job {lease.job_id} has not started yet.")
        if self._layout.folder(lease).read_outcome():
            raise NotListening(f"job {lease.job_id} has ended.")
        return keeper

    def _stdin(self, lease: LeaseRecord) -> socket.socket:
        try:
            return sockets.connect_in(self._layout.folder(lease).path, stdin.SOCKET_NAME)
        except OSError:
            raise NotListening(f"job {lease.job_id} takes no input now.") from None
