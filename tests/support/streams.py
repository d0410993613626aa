"""A job that serves Unix sockets in its lease's folder, and its owner's streams to them."""

import shlex
from contextlib import asynccontextmanager
from typing import NamedTuple

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.messages.jobs import Lease
from gpubus.messages.streams import Target
from gpubus.services.client import operations
from support.waiting import until

# `echo` repeats what it reads, `flood` writes for ever, and `last` says goodbye and ends the job.
# `hold` writes a line to the job's log when its connection closes. SIGTERM is ignored.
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
    connection.recv(1)
    print("closed", flush=True)

def handle(serve, connection):
    with connection, contextlib.suppress(OSError):
        serve(connection)

def listen(serve):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(serve.__name__)
    listener.listen(1024)
    while True:
        threading.Thread(target=handle, args=(serve, listener.accept()[0])).start()

signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.chdir(os.environ["GPUBUS_LEASE_FOLDER"])
for serve in (echo, flood, last, hold):
    threading.Thread(target=listen, args=(serve,)).start()
"""


def submit_server(machine, *options):
    """Submit the job from a `Cluster`, and return its id once it runs."""
    job_id = machine.shell(f"exec python3 -c {shlex.quote(SERVER)}", "--grace", "0", *options)
    until(lambda: machine.show(job_id)["state"] == "running")
    return job_id


class Connected(NamedTuple):
    session: AsyncSession
    job_id: int
    lease: Lease

    async def open(self, socket, patience_ms=30_000):
        target = Target(socket=socket, patience_ms=patience_ms)
        return await self.session.open_stream(self.job_id, self.lease, target)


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
