"""Streams from a job's owner to the job's sockets, on real clusters."""

import asyncio
import os
import signal
from itertools import repeat

import pytest

from gpubus.api.connection.asynchronous import AsyncSession
from gpubus.bus.calls import call
from gpubus.bus.streams.tunnel import SILENCE_S
from gpubus.home.paths import Home
from gpubus.messages.streams import Packet, Part, TunnelClosed
from gpubus.runtime.streams import CLOSED, StreamError
from gpubus.services.host.workshop.streams.server import MOST_STREAMS_OF_A_USER
from support.cluster import TWO_VLANS, held_until_released
from support.streams import connected, read_all, submit_server
from support.waiting import until


async def echoed(stream, data):
    async def write():
        await stream.write(data)
        await stream.write_eof()

    async with stream:
        _, back = await asyncio.gather(write(), read_all(stream))
    return back


async def test_many_streams_carry_their_own_bytes_while_another_is_never_read(shared):
    async with connected(shared, submit_server(shared)) as job:
        await job.open("flood")
        sent = [os.urandom(size) for size in (0, 1, 5_000_000, *range(1000, 40_000, 1000))]
        streams = await asyncio.gather(*(job.open("echo") for _ in sent))
        assert await asyncio.gather(*map(echoed, streams, sent)) == sent

        with pytest.raises(StreamError, match="does not listen on port 1") as refusal:
            await job.open("echo", port=1, patience_ms=0)
        assert refusal.value.cause == "refused"

        assert await read_all(await job.open("last")) == b"goodbye" * 100_000
        await until_ended(job)


async def until_ended(job):
    """Wait until the host refuses a new stream because the lease is over."""
    while True:
        with pytest.raises(StreamError) as refusal:
            await job.open("echo", port=1, patience_ms=100)
        if refusal.value.cause == "job_ended":
            return


async def test_a_users_streams_are_limited(shared):
    async with connected(shared, submit_server(shared)) as job:
        streams = await asyncio.gather(*(job.open("echo") for _ in range(MOST_STREAMS_OF_A_USER)))
        with pytest.raises(StreamError, match="already has 256 connections to jobs on box"):
            await job.open("echo")
        assert await echoed(streams[0], b"still works") == b"still works"


async def test_a_client_that_closes_has_its_sockets_closed_at_once(shared):
    job_id = submit_server(shared)
    async with connected(shared, job_id) as job:
        held = await job.open("hold")
    with pytest.raises(StreamError, match="the client was closed"):
        await held.read()
    until(lambda: shared.ok("logs", job_id).stdout == b"closed\n", patience_s=SILENCE_S / 2)


@pytest.mark.system
async def test_a_stream_outlives_its_bus_and_router_and_is_reset_by_its_hosts_restart(blank):
    blank.configure(TWO_VLANS)
    blank.up()
    async with connected(blank, submit_server(blank, "--host", "far")) as job:
        stream = await job.open("echo")
        for service in ("router0", "bus20"):
            data = b"private words" + os.urandom(1_000_000)
            os.kill(blank.pid(service), signal.SIGSTOP)  # What it is sent now will be lost.
            writing = asyncio.create_task(stream.write(data))
            await asyncio.to_thread(blank.crash, service)
            assert await stream.read_exactly(len(data)) == data
            await writing

        await asyncio.to_thread(blank.crash, "far")
        with pytest.raises(StreamError, match="far has restarted") as reset:
            await stream.read()
        assert reset.value.cause == "lost"
        assert await echoed(await job.open("echo"), b"again") == b"again"

        blank.crash("far")  # This client does not hear of it before it opens its next stream.
        assert await echoed(await job.open("echo"), b"and again") == b"and again"
    kept = (path.read_bytes() for path in blank.home.state.rglob("*") if path.is_file())
    assert not any(b"private words" in data for data in kept)


@pytest.mark.system
async def test_only_a_jobs_owner_connects_to_it_and_only_until_they_are_revoked(laptop):
    lab = laptop.lab
    bob = lab.user("bob")
    job_id = submit_server(bob, "--grace", "1h")
    async with connected(bob, job_id) as job:
        stream = await job.open("echo")
        held = await job.open("hold")
        ((_, tunnel_id),) = job.session._tunnels._by_id
        for other in (laptop, lab.head):
            async with connected(other, job_id) as theirs:
                with pytest.raises(StreamError, match="only its owner may connect") as refusal:
                    await theirs.open("echo")
                assert refusal.value.cause == "denied"
                await use_anothers_tunnel(theirs.session, tunnel_id)
        assert await echoed(stream, b"mine") == b"mine"

        await asyncio.to_thread(lab.head.ok, "revoke", "bob")
        with pytest.raises(StreamError, match="revoked") as cut:
            await held.read()
        assert cut.value.cause == "denied"
    until(lambda: lab.head.ok("logs", job_id).stdout == b"closed\n", patience_s=SILENCE_S / 2)


async def use_anothers_tunnel(session, tunnel_id):
    """Send data into the tunnel, and close it. The host must know no such tunnel of ours."""
    data = (Part(stream=1, kind="data", data=b"not yours"),)
    bodies = [Packet(stamp_us=1, number=number, parts=data) for number in range(1, 9)]
    session.core._refs = repeat(tunnel_id)
    for body in (*bodies, TunnelClosed(ending=CLOSED)):
        await session.run(call(session.core, "box", body, TunnelClosed))


async def test_a_jobs_key_opens_no_stream(shared, tmp_path):
    job_id = submit_server(shared)
    shared.shell(f"cp $GPUBUS_LEASE_FOLDER/job.key {tmp_path}; {held_until_released('keyed')}")
    shared.until_file("keyed.started")
    async with connected(shared, job_id) as job:
        as_a_job = AsyncSession(Home.locate(tmp_path), start=False)
        with pytest.raises(StreamError, match="a job's key cannot do that") as refusal:
            await job._replace(session=as_a_job).open("echo")
        await as_a_job.close()
    assert refusal.value.cause == "denied"
