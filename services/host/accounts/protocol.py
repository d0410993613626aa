"""What a host daemon and a runner say to each other on their socket.

Each message is a msgpack pair of a kind and a record. The host first sends its `HostFacts`, and
then the core's actions. The runner sends its workshop's events, and a `RunnerState` whenever that
changes. Frames to and from the bus travel in both directions, since only the host has the port.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

import msgpack

from gpubus.messages.codec import BadFrame, decode, encode
from gpubus.messages.copies import KeepFolders
from gpubus.messages.frames import Frame
from gpubus.messages.records import Natural, Record, from_plain, pack
from gpubus.services.host import records
from gpubus.services.host.workshop.facts import HostFacts

MAX_MESSAGE_BYTES = 8 * 2**20


class CarriedFrame(Record, frozen=True, kw_only=True):
    """A frame of the bus, encoded as the bus would encode it."""

    frame: bytes


class RunnerState(Record, frozen=True, kw_only=True):
    closing: bool = False  # The runner is winding down, and takes no more jobs.
    uncopied: Natural = 0  # As `Workshop.transfers` counts.
    level: Natural = 0  # The runner's levels.LEVEL. A runner hangs up on a frame above its level.


# The names on the wire. A runner may be of another release than its host, so none may change.
RECORD_OF_KIND: dict[str, type[Record]] = {
    # From the host to the runner.
    "Facts": HostFacts,
    "StartJob": records.StartJob,
    "AdoptJob": records.AdoptJob,
    "StopJob": records.StopJob,
    "Amend": records.AmendJob,
    "Steer": records.UpdateGate,
    "Renew": records.RenewTerm,
    "SetOomScore": records.SetOomScore,
    "KeepFolders": KeepFolders,
    # From the runner to the host.
    "JobStarted": records.JobStarted,
    "JobExited": records.JobExited,
    "JobProgressed": records.JobProgressed,
    "MemorySampled": records.MemorySampled,
    "RankReady": records.RankReady,
    "RunnerState": RunnerState,
    # In both directions.
    "Carried": CarriedFrame,
}
_KIND_OF_RECORD = {record: kind for kind, record in RECORD_OF_KIND.items()}


class Connection(asyncio.Protocol):
    """One end of the socket. It can be sent messages at once, before asyncio has set it up.

    A message of an unknown kind is skipped, and a malformed one ends the connection.
    """

    def __init__(
        self,
        connection: socket.socket,
        on_message: Callable[[Any], None],
        on_end: Callable[[], None],
    ) -> None:
        self._on_message = on_message
        self._on_end = on_end
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES)
        self._transport: asyncio.WriteTransport | None = None
        self._unsent: list[bytes] = []
        self._closed = False
        opening = asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)
        self._opening = asyncio.create_task(opening)

    def send(self, message: Record) -> None:
        if isinstance(message, Frame):
            self._send_frame(message)
            return
        data = pack((_KIND_OF_RECORD[type(message)], message))
        if self._transport is None:
            self._unsent.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def _send_frame(self, frame: Frame) -> None:
        """Send the frame unless the other end is far behind. Any frame may be lost."""
        backlog_bytes = self._transport.get_write_buffer_size() if self._transport else 0
        if backlog_bytes < MAX_MESSAGE_BYTES:
            with contextlib.suppress(BadFrame):
                self.send(CarriedFrame(frame=encode(frame)))

    def close(self) -> None:
        """Close the socket. Neither callback is called after this, not even `on_end`."""
        self._closed = True
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.writelines(self._unsent)
        if self._closed:
            transport.close()

    def data_received(self, data: bytes) -> None:
        try:
            self._unpacker.feed(data)
            messages = [
                from_plain(RECORD_OF_KIND[kind], plain)
                for kind, plain in self._unpacker
                if kind in RECORD_OF_KIND
            ]
            messages = [
                decode(each.frame) if isinstance(each, CarriedFrame) else each for each in messages
            ]
        except (ValueError, TypeError, msgpack.UnpackException):
            self.connection_lost(None)
            return
        for message in messages:
            if not self._closed:
                self._on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._closed:
            self.close()
            self._on_end()
