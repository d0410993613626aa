"""Turns a stream's target into a connected socket."""

import asyncio
import re
import socket
import time

from gpubus.messages.streams import Target
from gpubus.model.errors import GpubusError
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.files.relay import connect_to_job

RETRY_EVERY_S = 0.02


class NotListening(GpubusError):
    """The job does not listen at the target now, but may do so later."""


class Targets:
    """Connects to the sockets of one workshop's jobs."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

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
        if target.socket:
            return self._named_socket(lease, target.socket)
        raise GpubusError("this host knows no such kind of target.\nUpgrade gpubus there.")

    def _named_socket(self, lease: LeaseRecord, name: str) -> socket.socket:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise GpubusError(f"{name[:100]!r} is not the name of a socket in a job's folder.")
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connect_to_job(connection, self._layout.folder(lease).path, name)
        except OSError:
            connection.close()
            raise NotListening(f"job {lease.job_id} does not listen on {name}.") from None
        return connection
