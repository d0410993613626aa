"""Passes a user's message to their job, which listens on a socket in its lease's folder."""

import asyncio
import os
import socket
import stat
from contextlib import suppress

from gpubus.messages.calls import Relayed
from gpubus.messages.files import CHUNK_BYTES
from gpubus.model.job_scripts import SOCKET
from gpubus.services.host.keeper.folder import LeaseFolder
from gpubus.services.host.keeper.landlock import is_confined
from gpubus.services.host.unix_sockets import peer_of
from gpubus.services.host.workshop.files.layout import jobs_part_of
from gpubus.services.host.workshop.files.log_server import LONGEST_WAIT_S, POLL_S


async def relay(folder: str, data: bytes) -> Relayed:
    """Return the job's reply. Its data is None if the job does not answer in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(LONGEST_WAIT_S):
            while True:
                with suppress(OSError):
                    return Relayed(data=await _exchange(folder, data))
                await asyncio.sleep(POLL_S)
    return Relayed(data=None)


async def _exchange(folder: str, data: bytes) -> bytes:
    """Send the data after its length, and read the reply until the job closes the connection."""
    loop = asyncio.get_running_loop()
    reply = b""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        _connect(connection, folder)
        await loop.sock_sendall(connection, len(data).to_bytes(4) + data)
        while len(reply) < CHUNK_BYTES and (more := await loop.sock_recv(connection, CHUNK_BYTES)):
            reply += more
    return reply


def _connect(connection: socket.socket, folder: str) -> None:
    """Connect to the job's own socket, and to no other that the job has linked to."""
    jobs_part = jobs_part_of(folder)
    # A socket's path may have only 107 bytes, so the socket is named by a descriptor.
    fd = os.open(f"{jobs_part}/{SOCKET}", os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            raise PermissionError
        connection.connect(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)
    if jobs_part != folder and _was_confined(folder) and not is_confined(peer_of(connection).pid):
        raise PermissionError


def _was_confined(folder: str) -> bool:
    """Return whether the keeper confined the job. Without Landlock, it could not."""
    claim = LeaseFolder(folder).read_claim() or {}
    return bool(claim.get("start", {}).get("confined"))
