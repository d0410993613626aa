"""A job that serves a TCP port, and its owner's streams to it."""

import shlex
from contextlib import asynccontextmanager
from typing import NamedTuple

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.messages.jobs import Lease
from gpubus.messages.streams import Target
from gpubus.services.client import operations
from support.waiting import until

# A connection's first byte is the initial of the way in which it is served, and comes back.
# `echo` repeats what it reads, `flood` writes for ever, and `last` says goodbye and ends the job.
# `hold` writes a line to the job's log and ends the job, once its connection closes.
# SIGTERM is ignored.
SERVER = """
import contextlib, os, signal, socket, threading

def echo(connection):
    while data := connection.recv(2**18):
        connection.sendall(data)

def flood(connection):
    while True:
        connection.sendall(bytes(2**18))

def last(connection):
    connection.sendall(b"goodbye" * 100_000)
    os._exit(0)

def hold(connection):
    with contextlib.suppress(ConnectionResetError):
        connection.recv(1)
    print("closed", flush=True)
    os._exit(0)

def handle(connection):
    with connection, contextlib.suppress(OSError, KeyError):
        ways = {b"e": echo, b"f": flood, b"l": last, b"h": hold}
        initial = connection.recv(1)
        connection.sendall(initial)
        ways[initial](connection)

signal.signal(signal.SIGTERM, signal.SIG_IGN)
port = int(os.environ.get("GPUBUS_PORT", 7000))
listener = socket.create_server(("127.0.0.1", port), backlog=1024)
while True:
    threading.Thread(target=handle, args=(listener.accept()[0],)).start()
"""


def submit_server(machine, *options):
    """Submit the job from a `Cluster`, and return its id once it runs."""
    line = f"exec python3 -c {shlex.quote(SERVER)}"
    job_id = machine.shell(line, "--port", "0", "--grace", "0", *options)
    until(lambda: machine.show(job_id)["state"] == "running")
    return job_id


class Connected(NamedTuple):
    session: AsyncSession
    job_id: int
    lease: Lease

    async def open(self, way, port=0, patience_ms=30_000):
        target = Target(port=port, patience_ms=patience_ms)
        stream = await self.session.open_stream(self.job_id, self.lease, target)
        await stream.write(way[:1].encode())
        await stream.read_exactly(1)
        return stream


@asynccontextmanager
async def connected(machine, job_id):
    session = AsyncSession(machine.home, start=False)
    try:
        job = await session.run(operations.show(session.core, job_id))
        yield Connected(session, job_id, job.leases[0])
    finally:
        await session.close()


async def read_all(stream):
    chunks = []
    while data := await stream.read():
        chunks.append(data)
    return b"".join(chunks)
