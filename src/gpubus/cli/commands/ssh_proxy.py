"""`ssh-proxy`: the ProxyCommand that `ssh-config` names, an ssh server on stdin and stdout."""

import argparse
import asyncio
import os
import socket
import threading
from contextlib import suppress

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.connection.job_command import running_lease
from gpubus.api.ssh.config import Keys
from gpubus.api.ssh.server import JobServer
from gpubus.cli.arguments import count
from gpubus.cli.leaving import Leave, until_signalled
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.home.paths import Home
from gpubus.messages.jobs import Lease
from gpubus.model.errors import GpubusError, InputError, Unreachable
from gpubus.services.client import operations

LOOK_EVERY_S = 2.0
_BUFFER_BYTES = 2**18


def define_ssh_proxy(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("id", type=count, metavar="ID", help="the job")
    parser.add_argument(
        "--rank", type=count, default=0, metavar="N", help="of a gang, which rank (default: 0)"
    )
    return _ssh_proxy


def _ssh_proxy(arguments: argparse.Namespace) -> int:
    if os.isatty(0):
        raise InputError(
            f"this command is for ssh to run.\nSet that up with: gpubus ssh-config {arguments.id}"
        )
    return asyncio.run(_run(arguments.id, arguments.rank))


async def _run(job_id: int, rank: int) -> int:
    session = AsyncSession(Home.locate(), start=False)

    async def serve(_: Leave) -> int:
        job = await session.run(operations.show(session.core, job_id))
        lease = await running_lease(session, job, rank)
        server = JobServer(session, job_id, lease)
        serving = asyncio.create_task(server.serve(_socket_on_stdio(), Keys.of(session.home)))
        watching = asyncio.create_task(_why_it_ended(session, job_id, rank, lease))
        try:
            await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
                return 0
            say(watching.result())  # This comes first, since ssh kills its proxy as it leaves.
            return 1
        finally:
            serving.cancel()
            watching.cancel()
            await asyncio.wait([serving, watching])

    try:
        return await until_signalled(serve)
    finally:
        await session.close()


async def _why_it_ended(session: AsyncSession, job_id: int, rank: int, lease: Lease) -> str:
    """Wait until the lease has ended. An `ssh -N` has no session that would tell it of that."""
    while True:
        await asyncio.sleep(LOOK_EVERY_S)
        try:
            job = await session.run(operations.show(session.core, job_id))
            if await running_lease(session, job, rank) != lease:
                return f"job {job_id} has started again. Connect again."
        except Unreachable:
            pass
        except GpubusError as error:
            return str(error)


def _socket_on_stdio() -> socket.socket:
    """Return a socket that reads stdin and writes stdout, since asyncssh serves only a socket."""
    server_end, own_end = socket.socketpair()

    def copy_input() -> None:
        with suppress(OSError):
            while data := os.read(0, _BUFFER_BYTES):
                own_end.sendall(data)
            own_end.shutdown(socket.SHUT_WR)

    def copy_output() -> None:
        with suppress(OSError):
            while data := own_end.recv(_BUFFER_BYTES):
                while data:
                    data = data[os.write(1, data) :]

    for copy in (copy_input, copy_output):
        threading.Thread(target=copy, daemon=True).start()
    return server_end
