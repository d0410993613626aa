"""Two sockets, joined by a stream whose tunnel's ends hand each other their packets."""

import asyncio
import socket
from contextlib import suppress

import pytest

from gpubus.bus.streams.tunnel import Tunnel
from gpubus.home.machine import now_s
from gpubus.messages.streams import Ending, Target
from gpubus.runtime.streams import LiveTunnel, StreamError, splice
from support.streams import read_all

LOST = Ending(cause="lost", message="the host restarted.")


@pytest.fixture
async def ends():
    """The client's and the host's end of one stream."""
    loop = asyncio.get_running_loop()
    accepted = []

    def to_host(packet):
        for stream in host.on_packet(packet):
            stream.accept()
            accepted.append(stream)

    def tunnel(deliver, is_host):
        core = Tunnel("the peer", now_s(), is_host=is_host)
        return LiveTunnel(core, lambda packet: loop.call_soon(deliver, packet), lambda _: None)

    client = tunnel(to_host, is_host=False)
    host = tunnel(client.on_packet, is_host=True)
    yield await client.open(Target(port=80)), accepted[0]
    client.end(LOST)
    host.end(LOST)


async def spliced(stream):
    """Return the task that splices the stream, and the reader and writer of its TCP peer."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        return asyncio.create_task(splice(stream, listener.accept()[0])), reader, writer


async def test_each_side_sees_the_others_half_close_and_can_still_answer(ends):
    near, near_reader, near_writer = await spliced(ends[0])
    far, far_reader, far_writer = await spliced(ends[1])
    near_writer.write(b"question")
    near_writer.write_eof()
    assert await far_reader.read() == b"question"
    far_writer.write(b"answer" * 1_000_000)
    far_writer.close()
    assert await near_reader.read() == b"answer" * 1_000_000
    assert await asyncio.gather(near, far) == [None, None]
    near_writer.close()


async def test_a_stream_that_is_cut_short_resets_its_socket(ends):
    near, reader, writer = await spliced(ends[0])
    await ends[1].write(b"a part")
    await ends[1].close(LOST)
    assert await near == LOST
    with pytest.raises(ConnectionResetError):
        await reader.read()
    writer.close()


async def test_a_reader_gets_what_arrived_and_then_the_reason_why_no_more_will(ends):
    near, far = ends
    await far.write(b"a part")
    await far.close(LOST)
    assert await near.read() == b"a part"
    with pytest.raises(StreamError, match="the host restarted"):
        await read_all(near)


async def test_a_socket_that_leaves_during_a_download_ends_the_stream(ends):
    near, reader, writer = await spliced(ends[0])

    async def flood():
        with suppress(StreamError):
            while True:
                await ends[1].write(bytes(2**18))

    flooding = asyncio.create_task(flood())
    await reader.read(1)
    writer.transport.abort()
    await asyncio.gather(near, flooding)
    assert ends[1].ending.cause == "closed"


async def test_a_close_that_waits_for_a_stalled_reader_returns_when_that_reader_leaves(ends):
    near, far = ends
    await near.write(bytes(2**21 + 1))  # One byte more than its credit.
    closing = asyncio.create_task(near.close())
    await far.read(1)
    far.abort()
    await closing
    assert not far.has_eof
