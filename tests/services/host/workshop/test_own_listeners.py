"""A stream to a port reaches the job's own listener, and nobody else's."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import pytest

from gpubus.services.host.keeper import processes
from gpubus.services.host.workshop.streams import tcp_table
from gpubus.services.host.workshop.streams.own_listeners import NotTheJobs, OwnListeners
from support.ports import free_port

# It stands in for a keeper. Its grandchild, whose parent has gone, is the job's server. That runs
# each line of its input, and says when it has.
KEEPER = """
import ctypes, os, socket, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
if os.fork():
    os.wait(), os.wait()
elif not os.fork():
    os.setsid()
    for line in sys.stdin:
        exec(line)
        print(flush=True)
"""


class Job:
    def __init__(self):
        self.port = free_port()
        command = [sys.executable, "-S", "-c", KEEPER]
        self.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._listeners = OwnListeners()

    def do(self, line):
        self.keeper.stdin.write(f"{line}\n".encode())
        self.keeper.stdin.flush()
        assert self.keeper.stdout.readline() == b"\n"

    def listen(self, host="127.0.0.1", options=""):
        family = "socket.AF_INET6" if ":" in host else "socket.AF_INET"
        self.do(f"s = socket.create_server(({host!r}, {self.port}), family={family}, {options})")

    async def connect(self):
        return await self._listeners.connect(self.keeper.pid, self.port)

    def assert_answers_on(self, connection):
        self.do("c, _ = s.accept(); c.send(b'the job'); c.close()")
        with connection:
            connection.setblocking(True)
            assert connection.recv(100) == b"the job"


@pytest.fixture
def job():
    job = Job()
    with job.keeper:
        yield job
        family = processes.descendants([job.keeper.pid], processes.table())
        processes.send([each.pid for each in family], signal.SIGKILL)


@pytest.fixture
def during_connect(monkeypatch):
    """Run one function just before the next connection is made, and another just after."""

    def arrange(before, after=lambda: None):
        loop = asyncio.get_running_loop()

        async def sock_connect(connection, address):
            monkeypatch.undo()
            before()
            await loop.sock_connect(connection, address)
            after()

        monkeypatch.setattr(loop, "sock_connect", sock_connect)

    return arrange


@pytest.mark.parametrize(
    ("host", "options"),
    [
        ("127.0.0.1", ""),
        ("0.0.0.0", ""),
        ("127.0.0.7", ""),
        ("::1", ""),
        ("::", ""),
        ("::", "dualstack_ipv6=True"),
        ("::ffff:127.0.0.1", "dualstack_ipv6=True"),
        ("0.0.0.0", "reuse_port=True"),
    ],
)
async def test_a_daemonised_server_is_reached_on_any_address(job, host, options):
    assert await job.connect() is None
    job.listen(host, options)
    for _ in range(2):
        job.assert_answers_on(await job.connect())


async def test_a_neighbour_is_never_connected_to_even_on_a_port_that_the_job_had(job):
    job.listen()
    job.assert_answers_on(await job.connect())
    job.do("s.close()")
    with socket.create_server(("127.0.0.1", job.port)) as neighbour:
        with pytest.raises(NotTheJobs):
            await job.connect()
        job.listen("::1")
        job.assert_answers_on(await job.connect())
        neighbour.setblocking(False)
        with pytest.raises(BlockingIOError):
            neighbour.accept()


async def test_a_port_that_the_job_shares_with_a_neighbour_is_refused(job):
    job.listen(options="reuse_port=True")
    with socket.create_server(("127.0.0.1", job.port), reuse_port=True), pytest.raises(NotTheJobs):
        await job.connect()


async def test_a_listener_that_is_swapped_after_the_check_gets_no_stream(job, during_connect):
    job.listen()
    with socket.socket() as neighbour:

        def swap():
            job.do("s.close()")
            neighbour.bind(("127.0.0.1", job.port))
            neighbour.listen()

        during_connect(swap)
        assert await job.connect() is None


async def test_a_neighbour_that_joins_for_one_connection_gets_no_stream(job, during_connect):
    job.listen("0.0.0.0", "reuse_port=True")
    held = []

    def join():  # The exact address takes every connection from the wildcard.
        held.append(socket.create_server(("127.0.0.1", job.port), reuse_port=True))

    def accept_and_leave():
        with held.pop() as neighbour:
            held.append(neighbour.accept()[0])

    during_connect(join, accept_and_leave)
    assert await job.connect() is None
    with held.pop() as taken:
        assert taken.recv(1) == b""


@pytest.mark.parametrize("then", ["pass", "c.close()"])
async def test_a_server_that_takes_only_one_connection_is_reached(job, during_connect, then):
    job.listen()
    during_connect(
        lambda: None, lambda: job.do(f"c, _ = s.accept(); s.close(); c.send(b'once'); {then}")
    )
    with await job.connect() as connection:
        assert os.read(connection.fileno(), 100) == b"once"
    assert tcp_table.listeners_on(job.port) == []
