"""Carries the connections to ports of this machine's loopback to a job's ports.

A host may be on this very machine. A job there needs its port for itself, so the forwarder must not
listen on the same number. If the job has declared that port, its host reserves it, and the job's
own listener is already where the user looks for it. The forwarder then listens only while the job
runs elsewhere. For any other port, it takes another local number.
"""

import asyncio
import contextlib
import errno
import socket
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.api.forwarding.job_link import JobLink, lease_of
from gpubus.api.forwarding.local_listener import LocalListener
from gpubus.home.machine import network_id
from gpubus.messages.jobs import Job, Lease
from gpubus.messages.specs import ANY_PORT, JobSpec, PortMapping
from gpubus.messages.streams import Target
from gpubus.model.errors import GpubusError, InputError
from gpubus.runtime.streams import StreamError, splice
from gpubus.services.client import operations

LISTEN_PATIENCE_S = 15  # How long a connection waits for a running job to listen.
PATIENCE_S = 60  # How long it waits in all, also for a queued job or a silent host.
DRAIN_S = 3.0  # How long connections may go on after the job's end, to bring its last bytes.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, with a time of 0.


@dataclass
class ForwardedPort:
    port: int  # The job's.
    local: int
    listener: LocalListener | None = None
    gives_way: bool = False  # The job gets the local port itself, if it runs on this machine.

    def in_words(self, job_id: int) -> str:
        port = "the free port" if self.port == ANY_PORT else f"port {self.port}"
        return f"localhost:{self.local} leads to {port} of job {job_id}"


class Forwarder:
    """Forwards some ports of one job. Call `listen`, then `serve`, and at last `close`."""

    def __init__(
        self,
        session: AsyncSession,
        mappings: Sequence[PortMapping],
        tell: Callable[[str], None],
        rank: int | None = None,
    ) -> None:
        """`tell` is given whatever the user should know, such as why a connection failed."""
        self.ports: list[ForwardedPort] = []  # In the order of `mappings`, after `listen`.
        self._session = session
        self._mappings = mappings
        self._tell = tell
        self._rank = rank
        self._hosts_here: set[str] = set()
        self._connections: set[asyncio.Task[None]] = set()
        self._last_problem: dict[int, str] = {}  # By local port, so that none is told twice.
        self._denials = asyncio.Queue[StreamError]()

    async def listen(self, job: Job | JobSpec) -> None:
        """Take the local ports, or raise GpubusError. A job that is not yet submitted is a spec."""
        hosts = await self._session.run(operations.list_hosts(self._session.core))
        self._hosts_here = {
            host.name for host in hosts if host.network and host.network == network_id()
        }
        spec, lease = (job.spec, lease_of(job, self._rank)) if isinstance(job, Job) else (job, None)
        reserved = set() if self._rank else {each.port for each in spec.ports}
        for mapping in self._mappings:
            self.ports.append(self._take(mapping, lease, is_reserved=mapping.port in reserved))

    async def serve(self, job_id: int) -> Job:
        """Forward until the job has ended, and return it. Raise GpubusError if that is denied."""
        link = JobLink(self._session, job_id, self._rank)
        for each in self.ports:
            if each.listener:
                each.listener.serve(partial(self._on_connection, link, each))
        following = asyncio.create_task(link.follow(partial(self._on_lease, link)))
        denial = asyncio.create_task(self._denials.get())
        try:
            await asyncio.wait((following, denial), return_when=asyncio.FIRST_COMPLETED)
            if not following.done():
                raise denial.result()
            job = following.result()
        finally:
            following.cancel()
            denial.cancel()
            self._stop_listening()
        await self.drain()
        return job

    async def drain(self) -> None:
        """Give the connections to a job that has ended a moment to bring its last bytes."""
        if self._connections:
            await asyncio.wait(self._connections, timeout=DRAIN_S)

    async def close(self) -> None:
        self._stop_listening()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _stop_listening(self) -> None:
        for each in self.ports:
            if each.listener:
                each.listener.close()
                each.listener = None

    def _take(self, mapping: PortMapping, lease: Lease | None, is_reserved: bool) -> ForwardedPort:
        port = mapping.port
        wanted = port if mapping.local is None else mapping.local
        is_here = lease is not None and lease.host in self._hosts_here
        may_be_the_jobs = wanted == port != ANY_PORT and bool(self._hosts_here)
        if may_be_the_jobs and is_reserved and is_here:
            return ForwardedPort(port=port, local=port, gives_way=True)
        if may_be_the_jobs and not is_reserved and (is_here or lease is None):
            if mapping.local is not None:
                raise InputError(
                    f"the job {'runs' if is_here else 'may run'} on this machine, and needs port "
                    f"{port} itself.\nGive another local port, or 0:{port} for any free one."
                )
            wanted = ANY_PORT
        listener = self._listen_on(wanted, or_any=mapping.local is None)
        if may_be_the_jobs and is_reserved and listener.port == port:
            listener.close()  # It is free, and `_on_lease` takes it again if the job leaves it so.
            return ForwardedPort(port=port, local=port, gives_way=True)
        return ForwardedPort(port=port, local=listener.port, listener=listener)

    def _listen_on(self, port: int, *, or_any: bool) -> LocalListener:
        try:
            return LocalListener(port)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            why = "in use" if error.errno == errno.EADDRINUSE else "only for root"
        if not or_any:
            raise GpubusError(
                f"port {port} of this machine is {why}.\n"
                "Give another local port, or 0 for any free one."
            )
        self._tell(f"port {port} of this machine is {why}, so another takes its place.")
        return LocalListener(ANY_PORT)

    def _on_lease(self, link: JobLink, lease: Lease | None) -> None:
        is_elsewhere = lease is not None and lease.host not in self._hosts_here
        for each in (each for each in self.ports if each.gives_way):
            if is_elsewhere and each.listener is None:
                each.listener = self._listen_on(each.local, or_any=True)
                each.listener.serve(partial(self._on_connection, link, each))
                if each.listener.port != each.local:
                    each.local = each.listener.port
                    each.gives_way = False
                    self._tell(f"{each.in_words(link.job_id)}.")
            elif each.listener and not is_elsewhere:
                each.listener.close()
                each.listener = None

    def _on_connection(self, link: JobLink, port: ForwardedPort, connection: socket.socket) -> None:
        task = asyncio.create_task(self._carry(link, port, connection))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _carry(self, link: JobLink, port: ForwardedPort, connection: socket.socket) -> None:
        target = Target(port=port.port, patience_ms=1000 * LISTEN_PATIENCE_S)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_reset, connection)
            try:
                async with asyncio.timeout(PATIENCE_S):
                    stream = await link.open_stream(target)
            except TimeoutError:
                self._tell_once(port, f"job {link.job_id} is not running, or its host is silent.")
                return
            except GpubusError as error:
                self._on_failure(port, error)
                return
            on_failure.pop_all()
        self._last_problem.pop(port.local, None)
        await splice(stream, connection)

    def _on_failure(self, port: ForwardedPort, error: GpubusError) -> None:
        if isinstance(error, StreamError) and error.cause == "denied":
            self._denials.put_nowait(error)
        elif not (isinstance(error, StreamError) and error.cause == "job_ended"):
            self._tell_once(port, str(error))

    def _tell_once(self, port: ForwardedPort, problem: str) -> None:
        if self._last_problem.get(port.local) != problem:
            self._last_problem[port.local] = problem
            self._tell(f"a connection to localhost:{port.local} was dropped: {problem}")


def _reset(connection: socket.socket) -> None:
    """Close the connection so that its program gets an error, and not an empty answer."""
    with connection, contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
