"""Starts the dashboard, at the address that it had last time if it can."""

import asyncio
import secrets
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpubus.api.asynchronous import AsyncSession
from gpubus.home.files import read_record, write_record
from gpubus.model.errors import GpubusError
from gpubus.views.dashboard.curves import Runs
from gpubus.views.dashboard.server import Server
from gpubus.views.dashboard.source import Source


class Door(NamedTuple):
    """Kept, so that a bookmark and Prometheus go on working."""

    token: str
    port: int = 0


async def serve(
    session: AsyncSession, port: int | None, runs: Sequence[Path], on_ready: Callable[[Door], None]
) -> None:
    await session.open()
    path, source = session.home.state / "dashboard.json", Source(session)
    kept = read_record(path, Door) if path.exists() else Door("")
    token = kept.token or secrets.token_urlsafe(24)
    with _listen(port, kept.port, lambda port: Server(port, token, source, Runs(runs))) as server:
        door = Door(token, server.socket.getsockname()[1])
        if not kept.token:
            write_record(path, door)
        await source.look()
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        looking = asyncio.create_task(source.keep_looking())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, looking.cancel)
        on_ready(door)
        try:
            await asyncio.wait([looking])
            if not looking.cancelled():
                looking.result()
        finally:
            server.shutdown()


def _listen(asked: int | None, kept: int, make: Callable[[int], Server]) -> Server:
    if asked is None:
        with suppress(OSError):
            return make(kept)
    try:
        return make(asked or 0)
    except (OSError, OverflowError) as error:
        raise GpubusError(
            f"cannot listen on port {asked}: {getattr(error, 'strerror', error)}.\n"
            "Choose another, or leave --port out."
        ) from None
