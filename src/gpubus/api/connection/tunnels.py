"""A client's tunnels: one for each lease that it has streams to. See `messages/streams.py`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from gpubus.bus.calls import Operation
from gpubus.bus.streams.tunnel import Tunnel
from gpubus.home.machine import now_s
from gpubus.messages.frames import Frame, Refused
from gpubus.messages.jobs import Lease
from gpubus.messages.streams import Ending, Packet, Target, TunnelClosed
from gpubus.model.effects import Effects, Send
from gpubus.model.errors import GpubusError
from gpubus.runtime.streams import LiveTunnel, Stream, StreamError
from gpubus.services.client.core import ClientCore
from gpubus.services.client.tunnels import ask_for_tunnel

GOODBYE_S = 0.5  # How long a closing client waits for its hosts to hear of that.
CLIENT_CLOSED = Ending(cause="closed", message="the client was closed.")


class Tunnels:
    """Stands between a client's shell and its core, and takes out the tunnels' frames."""

    def __init__(
        self,
        core: ClientCore,
        run: Callable[[Operation[Any]], Awaitable[Any]],
        send: Callable[[Send], None],
    ) -> None:
        self._core = core
        self._run = run
        self._send = send
        self._by_lease: dict[tuple[str, int], LiveTunnel] = {}  # By host and lease number.
        self._by_id: dict[tuple[str, int], LiveTunnel] = {}  # By host and tunnel id.
        self._requests: dict[tuple[str, int], asyncio.Task[LiveTunnel | Ending]] = {}  # By lease.

    async def open_stream(self, job_id: int, lease: Lease, target: Target) -> Stream:
        if tunnel := self._by_lease.get((lease.host, lease.number)):
            try:
                return await tunnel.open(target)
            except StreamError as error:
                if (
                    error.cause != "lost"
                ):  # The host may have restarted since the tunnel's last use.
                    raise
        return await (await self._tunnel_to(job_id, lease)).open(target)

    async def close(self) -> None:
        """Tell each host, which would otherwise keep its sockets until it missed this client."""
        tunnels = dict(self._by_id)
        for host, tunnel_id in tunnels:
            self._send(Send(host, TunnelClosed(ending=CLIENT_CLOSED), tunnel_id))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(GOODBYE_S):
                    for tunnel in tunnels.values():
                        await tunnel.wait_until_ended()
        finally:
            self.end_all(CLIENT_CLOSED)

    def end_all(self, ending: Ending) -> None:
        for tunnel in list(self._by_id.values()):
            tunnel.end(ending)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        others = [event for event in events if not (isinstance(event, Frame) and self._take(event))]
        return self._core.step(others, now_s)

    def _take(self, frame: Frame) -> bool:
        """Give a frame to its tunnel, and return whether it had one."""
        if isinstance(frame.body, Refused) and frame.role in ("bus", "router"):
            refused = [tunnel for (_, ref), tunnel in self._by_id.items() if ref == frame.ref]
            for tunnel in refused:
                tunnel.end(Ending(cause="denied", message=frame.body.message))
            return bool(refused)
        match self._by_id.get((frame.src, frame.ref)), frame.body:
            case LiveTunnel() as tunnel, Packet() as packet:
                tunnel.on_packet(packet)
            case LiveTunnel() as tunnel, TunnelClosed(ending=ending):
                tunnel.end(ending)
            case _:
                return False
        return True

    async def _tunnel_to(self, job_id: int, lease: Lease) -> LiveTunnel:
        """Return the lease's tunnel. Streams that are opened together wait for one request."""
        key = (lease.host, lease.number)
        if key in self._by_lease:
            return self._by_lease[key]
        if key not in self._requests:
            self._requests[key] = asyncio.create_task(self._request(job_id, lease))
        answer = await asyncio.shield(self._requests[key])
        if isinstance(answer, Ending):
            raise StreamError(answer)
        return answer

    async def _request(self, job_id: int, lease: Lease) -> LiveTunnel | Ending:
        try:
            answer = await self._run(ask_for_tunnel(self._core, job_id, lease))
        except GpubusError as error:  # The client was closed, or its key was turned away.
            return Ending(cause="denied", message=str(error))
        finally:
            del self._requests[lease.host, lease.number]
        return answer if isinstance(answer, Ending) else self._add(lease, answer)

    def _add(self, lease: Lease, tunnel_id: int) -> LiveTunnel:
        def forget(_: Ending) -> None:
            del self._by_lease[lease.host, lease.number]
            del self._by_id[lease.host, tunnel_id]

        tunnel = LiveTunnel(
            Tunnel(lease.host, now_s(), is_host=False),
            send=lambda packet: self._send(Send(lease.host, packet, tunnel_id)),
            on_end=forget,
        )
        self._by_lease[lease.host, lease.number] = tunnel
        self._by_id[lease.host, tunnel_id] = tunnel
        return tunnel
