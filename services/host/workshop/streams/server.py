"""Serves the tunnels to one workshop's jobs, and joins each stream to its target's socket.

A tunnel belongs to the one port that asked for it, which the bus vouches for. So a tunnel's id is
no secret: the same id from any other port names no tunnel.
"""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from gpubus.bus.streams.tunnel import Tunnel
from gpubus.home.machine import now_s
from gpubus.messages.frames import Frame, Refused
from gpubus.messages.members import member_of
from gpubus.messages.streams import (
    Ending,
    OpenTunnel,
    Target,
    ToHost,
    TunnelClosed,
    TunnelOpened,
    job_ended,
)
from gpubus.model.effects import Send
from gpubus.model.errors import GpubusError
from gpubus.runtime.streams import LiveTunnel, Stream, splice
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.facts import REF_BITS, HostFacts
from gpubus.services.host.workshop.files import tasks

# These limit tunnels too, since a client that is killed leaves one behind for a while.
MOST_STREAMS_OF_A_USER = 256
MOST_STREAMS = 1024
# A job's last bytes may still be in its sockets when it ends. Its tunnels end once they have been
# idle for QUIET_S, and after DRAIN_S even if a reader has not taken everything.
QUIET_S = 0.25
DRAIN_S = 60.0

Connect = Callable[[LeaseRecord, Target], Awaitable[socket.socket]]


@dataclass
class _Served:
    """One tunnel, and whom it serves."""

    tunnel: LiveTunnel
    lease: LeaseRecord
    client: str
    request_ref: int  # Of the OpenTunnel, which may come again.
    tasks: set["asyncio.Task[None]"] = field(default_factory=set)  # One for each stream.

    def cut_off(self, ending: Ending) -> None:
        """End the tunnel and close its sockets, even those that have data still to be written."""
        self.tunnel.end(ending)
        for task in self.tasks:
            task.cancel()


class StreamServer:
    """`running` is the workshop's own table of leases, by number."""

    def __init__(
        self,
        facts: HostFacts,
        running: Mapping[int, LeaseRecord],
        connect: Connect,
        send: Callable[[Send], None],
    ) -> None:
        self._facts = facts
        self._running = running
        self._connect = connect
        self._send = send
        self._served: dict[int, _Served] = {}  # By tunnel id.
        # One for each stream. It may outlast its tunnel, to hand the job what has already arrived.
        self._tasks: dict[asyncio.Task[None], LeaseRecord] = {}
        self._drains = tasks.Tasks()

    def close(self) -> None:
        for served in list(self._served.values()):
            served.tunnel.end(_restarted(self._facts.name))
        for task in self._tasks:
            task.cancel()
        self._drains.cancel_all()

    def serve(self, frame: Frame, request: ToHost) -> None:
        if isinstance(request, OpenTunnel):
            self._send(Send(frame.src, self._on_open_tunnel(frame, request), frame.ref))
            return
        served = self._served.get(frame.ref)
        if served is None or served.client != frame.src:
            closed = TunnelClosed(ending=_restarted(self._facts.name))
            self._send(Send(frame.src, closed, frame.ref))
        elif isinstance(request, TunnelClosed):
            served.tunnel.end(request.ending)
        else:
            for stream in served.tunnel.on_packet(request):
                self._on_open_stream(served, stream)

    def has_tunnel(self, tunnel_id: int) -> bool:
        return tunnel_id in self._served

    def on_refused(self, tunnel_id: int, refusal: Refused) -> None:
        """End a tunnel whose packet the bus has refused, as it does once the user is revoked."""
        self._served[tunnel_id].cut_off(Ending(cause="denied", message=refusal.message))

    def on_lease_ended(self, lease: LeaseRecord) -> None:
        """End the lease's tunnels, once the bytes that its job left have had time to leave."""
        for tunnel_id, served in self._served.items():
            if served.lease.number == lease.number:
                self._drains.start(tunnel_id, _drain(served))

    def _on_open_tunnel(self, frame: Frame, request: OpenTunnel) -> TunnelOpened | TunnelClosed:
        for tunnel_id, served in self._served.items():
            if (served.client, served.request_ref) == (frame.src, frame.ref):
                return TunnelOpened(tunnel=tunnel_id)
        lease = self._running.get(request.number)
        if lease is None or lease.user != member_of(frame.src):
            return TunnelClosed(ending=job_ended(request.job_id))
        if ending := self._over_a_limit(lease.user, [each.lease for each in self._served.values()]):
            return TunnelClosed(ending=ending)
        return TunnelOpened(tunnel=self._add_tunnel(lease, frame))

    def _add_tunnel(self, lease: LeaseRecord, request: Frame) -> int:
        """Return a new tunnel's id, which says whose workshop has it, as a call's ref does."""
        tunnel_id = (self._facts.slot << REF_BITS) + secrets.randbits(REF_BITS)

        def on_end(ending: Ending) -> None:
            del self._served[tunnel_id]
            self._send(Send(request.src, TunnelClosed(ending=ending), tunnel_id))

        tunnel = LiveTunnel(
            Tunnel("the client", now_s(), is_host=True),
            send=lambda packet: self._send(Send(request.src, packet, tunnel_id)),
            on_end=on_end,
        )
        self._served[tunnel_id] = _Served(
            tunnel=tunnel, lease=lease, client=request.src, request_ref=request.ref
        )
        return tunnel_id

    def _on_open_stream(self, served: _Served, stream: Stream) -> None:
        lease = served.lease
        if lease.number not in self._running:
            stream.abort(job_ended(lease.job_id))
        elif ending := self._over_a_limit(lease.user, list(self._tasks.values())):
            stream.abort(ending)
        else:
            task = tasks.start(self._serve_stream(lease, stream))
            self._tasks[task] = lease
            served.tasks.add(task)
            task.add_done_callback(self._tasks.pop)
            task.add_done_callback(served.tasks.remove)

    async def _serve_stream(self, lease: LeaseRecord, stream: Stream) -> None:
        connecting = asyncio.ensure_future(self._connect(lease, stream.target))
        ended = asyncio.create_task(stream.wait_until_ended())
        try:
            await asyncio.wait((connecting, ended), return_when=asyncio.FIRST_COMPLETED)
            if not connecting.done():
                return
            connection = connecting.result()
        except (GpubusError, OSError) as error:
            refusal = Ending(cause="refused", message=str(error))
            stream.abort(refusal if lease.number in self._running else job_ended(lease.job_id))
            return
        finally:
            connecting.cancel()
            ended.cancel()
        stream.accept()
        await splice(stream, connection)

    def _over_a_limit(self, user: str, leases: list[LeaseRecord]) -> Ending | None:
        """Return why the user may not open one more, given the lease of each that is open."""
        host = self._facts.name
        if sum(lease.user == user for lease in leases) >= MOST_STREAMS_OF_A_USER:
            fact = f"{user} already has {MOST_STREAMS_OF_A_USER} connections to jobs on {host}"
        elif len(leases) >= MOST_STREAMS:
            fact = f"{host} already has {MOST_STREAMS:,} connections to its jobs"
        else:
            return None
        return Ending(cause="refused", message=f"{fact}, which is the limit.\nClose some first.")


async def _drain(served: _Served) -> None:
    core = served.tunnel.core
    was_idle = False
    for _ in range(int(DRAIN_S / QUIET_S)):
        await asyncio.sleep(QUIET_S)
        if core.ending or (was_idle and core.is_idle()):
            break
        was_idle = core.is_idle()
    served.cut_off(job_ended(served.lease.job_id))


def _restarted(host: str) -> Ending:
    return Ending(cause="lost", message=f"{host} has restarted, or has given up this connection.")
