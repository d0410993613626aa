"""Streams from a job's owner to the job's sockets, on real clusters."""

import asyncio
import os

import pytest

from gpubus.runtime.streams import StreamError
from support.streams import connected, read_all, submit_server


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

        with pytest.raises(StreamError, match="does not listen on nothing") as refusal:
            await job.open("nothing", patience_ms=0)
        assert refusal.value.cause == "refused"

        assert await read_all(await job.open("last")) == b"goodbye" * 100_000
