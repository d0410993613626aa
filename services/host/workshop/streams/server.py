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
from gpubus.messages.frames import Frame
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
# A job's last bytes may still be in its sockets when it ends. They have this long to leave.
DRAIN_S = 10.0

Connect = Callable[[LeaseRecord, Target], Awaitable[socket.socket]]


@dataclass
class _Served:
    """One tunnel, and whom it serves."""

    tunnel: LiveTunnel
    lease: LeaseRecord
    client: str
    request_ref: int  # Of the OpenTunnel, which may come again.
    connecting: set[Stream] = field(default_factory=set)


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
        self._tasks: dict[asyncio.Task[None], LeaseRecord] = {}  # One for each stream.

    def close(self) -> None:
        for served in list(self._served.values()):
            served.tunnel.end(restarted(self._facts.name))
        for task in self._tasks:
            task.cancel()

    def serve(self, frame: Frame, request: ToHost) -> None:
        if isinstance(request, OpenTunnel):
            self._send(Send(frame.src, self._on_open_tunnel(frame, request), frame.ref))
            return
        served = self._served.get(frame.ref)
        if served is None or served.client != frame.src:
            closed = TunnelClosed(ending=restarted(self._facts.name))
            self._send(Send(frame.src, closed, frame.ref))
        elif isinstance(request, TunnelClosed):
            served.tunnel.end(request.ending)
        else:
            for stream in served.tunnel.on_packet(request):
                self._on_open_stream(served, stream)

    def on_lease_ended(self, lease: LeaseRecord) -> None:
        """End the lease's tunnels, once the bytes that its job left have had time to leave."""
        for served in self._served.values():
            if served.lease.number == lease.number:
                for stream in served.connecting:
                    stream.abort(job_ended(lease.job_id))
                asyncio.get_running_loop().call_later(
                    DRAIN_S, served.tunnel.end, job_ended(lease.job_id)
                )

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
            served.connecting.add(stream)
            task = tasks.start(self._serve_stream(served, stream))
            self._tasks[task] = lease
            task.add_done_callback(self._tasks.pop)

    async def _serve_stream(self, served: _Served, stream: Stream) -> None:
        connecting = asyncio.ensure_future(self._connect(served.lease, stream.target))
        ended = asyncio.create_task(stream.wait_until_ended())
        try:
            await asyncio.wait((connecting, ended), return_when=asyncio.FIRST_COMPLETED)
            if not connecting.done():
                return
            connection = connecting.result()
        except (GpubusError, OSError) as error:
            stream.abort(Ending(cause="refused", message=str(error)))
            return
        finally:
            connecting.cancel()
            ended.cancel()
            served.connecting.discard(stream)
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


def restarted(host: str) -> Ending:
    return Ending(cause="lost", message=f"{host} has restarted, or has given up this connection.")
