"""One end of a tunnel, which carries any number of streams in one sequence of packets.

`delivery.py` brings every part once and in order, so nothing here is ever sent again. Two limits
keep the queues short. The tunnel's one window bounds what all its streams together have in flight,
and the streams take turns in it. Each stream's **credit** bounds what its reader has not yet taken,
so a slow reader stalls only its own stream.

A stream's life is these parts, of which either end may send the last three:

    open, opened   The client names a target, and the host connects it or sends `close`.
    data, credit   Bytes flow, as far as the reader has given credit.
    eof            The sender has written all, and may go on reading.
    close          The sender has forgotten the stream. What it sent before can still be read.
"""

from collections import OrderedDict, deque

from gpubus.bus.streams.delivery import MOST_UNREPORTED_PACKETS, Delivery
from gpubus.bus.streams.window import SMALLEST_PACKET_BYTES
from gpubus.messages.streams import Ending, Packet, Part, Target

SILENCE_S = 60.0  # An end that hears nothing for this long gives the tunnel up.
CREDIT_BYTES = 2 * 2**20  # What a stream may send before its reader takes any.
CREDIT_STEP_BYTES = CREDIT_BYTES // 4
MOST_PARTS_IN_A_PACKET = 128  # Besides the `eof` and the `close` of the last stream in it.
MOST_WAITING_NOTICES = MOST_PARTS_IN_A_PACKET * MOST_UNREPORTED_PACKETS
BROKEN_RULES = Ending(cause="lost", message="the other end broke the rules of a tunnel.")


class ByteQueue:
    """Bytes in the order in which they came. A chunk that is taken whole is not copied."""

    def __init__(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._size_bytes = 0

    def __len__(self) -> int:
        return self._size_bytes

    def add(self, data: bytes) -> None:
        if data:
            self._chunks.append(data)
            self._size_bytes += len(data)

    def take(self, most_bytes: int) -> bytes:
        taken = []
        while self._chunks and most_bytes:
            chunk = self._chunks.popleft()
            if len(chunk) > most_bytes:
                self._chunks.appendleft(chunk[most_bytes:])
                chunk = chunk[:most_bytes]
            taken.append(chunk)
            most_bytes -= len(chunk)
            self._size_bytes -= len(chunk)
        return b"".join(taken)


class StreamState:
    """One end's record of one stream. Only its tunnel changes it."""

    def __init__(self, number: int, target: Target) -> None:
        self.number = number
        self.target = target
        self.is_opened = False
        self.ending: Ending | None = None  # Set once nothing more can be sent or can arrive.

        self.unread = ByteQueue()
        self.has_eof = False  # Nothing will follow `unread`, and nothing is missing.
        self.uncredited_bytes = 0  # They have been read, and the writer has not been told.

        self.unsent = ByteQueue()
        self.after_unsent: list[Part] = []  # Its `eof` and its `close`, until they are sent.
        self.has_written_all = False
        self.credit_bytes = CREDIT_BYTES
        self.last_packet = 0  # The number of the newest packet that has its data or its `eof`.


class Tunnel:
    """`peer` is the other end, as messages should name it. Only the host's end takes an `open`."""

    def __init__(self, peer: str, now_s: float, *, is_host: bool) -> None:
        self.streams: dict[int, StreamState] = {}  # By number, until each has its ending.
        self.ending: Ending | None = None
        self._peer = peer
        self._is_host = is_host
        self._delivery = Delivery(now_s)
        self._last_stream = 0
        self._notices: deque[Part] = deque()  # The parts that wait for no data.
        self._senders = OrderedDict[int, StreamState]()  # Those with something to send, in turn.
        self._requests: list[StreamState] = []
        self._changed: set[int] = set()

    def open(self, target: Target) -> StreamState:
        """Ask the host for a stream. It will either be opened or get an ending."""
        self._last_stream += 1
        stream = StreamState(self._last_stream, target)
        stream.ending = self.ending
        if not self.ending:
            self.streams[stream.number] = stream
            self._notices.append(Part(stream=stream.number, kind="open", target=target))
        return stream

    def take_requests(self) -> list[StreamState]:
        """Return the streams that the client has asked for. The host must accept or reset each."""
        requests, self._requests = self._requests, []
        return requests

    def take_changed(self) -> set[int]:
        """Return the numbers of the streams whose readers or writers may now be able to go on."""
        changed, self._changed = self._changed, set()
        return changed

    def accept(self, stream: StreamState) -> None:
        if not stream.ending:
            stream.is_opened = True
            self._notices.append(Part(stream=stream.number, kind="opened"))

    def read(self, stream: StreamState, most_bytes: int) -> bytes:
        data = stream.unread.take(most_bytes)
        stream.uncredited_bytes += len(data)
        if stream.uncredited_bytes >= CREDIT_STEP_BYTES and not stream.ending:
            credit = Part(stream=stream.number, kind="credit", size=stream.uncredited_bytes)
            self._notices.append(credit)
            stream.uncredited_bytes = 0
        return data

    def write(self, stream: StreamState, data: bytes) -> None:
        """Queue data on a stream that has no ending. The caller keeps `unsent` from growing."""
        stream.unsent.add(data)
        self._senders[stream.number] = stream
        if len(stream.unsent) < SMALLEST_PACKET_BYTES:  # A keystroke need not wait for its turn.
            self._senders.move_to_end(stream.number, last=False)

    def write_eof(self, stream: StreamState) -> None:
        if not stream.has_written_all:
            self._send_last(stream, Part(stream=stream.number, kind="eof"))

    def close(self, stream: StreamState, ending: Ending) -> None:
        """End the stream once all that has been written is sent."""
        self._send_last(stream, Part(stream=stream.number, kind="close", ending=ending))

    def reset(self, stream: StreamState, ending: Ending) -> None:
        """End the stream now, and drop whatever has not been sent."""
        if not stream.ending:
            self._notices.append(Part(stream=stream.number, kind="close", ending=ending))
            self._end(stream, ending)

    def is_delivered(self, stream: StreamState) -> bool:
        """Return whether all of the stream's data that was sent has arrived, with its `eof`."""
        return stream.last_packet <= self._delivery.delivered

    def is_idle(self) -> bool:
        """Return whether the other end has all that this end has to say."""
        has_data = any(stream.unsent for stream in self.streams.values())
        return self._delivery.has_delivered_all() and not (has_data or self._notices)

    def end(self, ending: Ending) -> None:
        """End the tunnel, and each of its streams."""
        self.ending = self.ending or ending
        for stream in list(self.streams.values()):
            self._end(stream, ending)

    def on_packet(self, packet: Packet, now_s: float) -> None:
        if len(packet.parts) > MOST_PARTS_IN_A_PACKET + 2:
            self.end(BROKEN_RULES)
        for part in self._delivery.on_packet(packet, now_s):
            if not self.ending:
                self._on_part(part)
        if len(self._notices) > MOST_WAITING_NOTICES:  # It asks, and never takes the answers.
            self.end(BROKEN_RULES)

    def has_notices(self) -> bool:
        return bool(self._notices)

    def take_packets(self, now_s: float) -> list[Packet]:
        """Return what is to be sent now. Call this after any change, and again at `due_s`."""
        delivery = self._delivery
        if now_s >= delivery.heard_s + SILENCE_S:
            message = f"nothing has been heard from {self._peer} for {SILENCE_S:g} s."
            self.end(Ending(cause="lost", message=message))
        if self.ending:
            return []
        packets = delivery.resends(now_s)
        while delivery.can_send() and (parts := self._next_parts(now_s)):
            packets.append(delivery.send(parts, now_s))
        return packets + delivery.upkeep(now_s)

    def due_s(self) -> float:
        return min(self._delivery.due_s(), self._delivery.heard_s + SILENCE_S)

    def _on_part(self, part: Part) -> None:
        if part.kind == "open":
            self._on_open(part)
            return
        stream = self.streams.get(part.stream)
        if stream is None:  # This end has closed it, and the other did not know yet.
            return
        self._changed.add(stream.number)
        match part.kind:
            case "opened" if not self._is_host:
                stream.is_opened = True
            case "data" if _may_receive(stream, part.data):
                stream.unread.add(part.data)
            case "credit":
                stream.credit_bytes += part.size
                self._senders[stream.number] = stream
            case "eof":
                stream.has_eof = True
            case "close" if part.ending:
                self._end(stream, part.ending)
            case _:
                self.end(BROKEN_RULES)

    def _on_open(self, part: Part) -> None:
        if not self._is_host or part.target is None or part.stream <= self._last_stream:
            self.end(BROKEN_RULES)
            return
        self._last_stream = part.stream
        stream = StreamState(part.stream, part.target)
        self.streams[stream.number] = stream
        self._requests.append(stream)

    def _send_last(self, stream: StreamState, part: Part) -> None:
        stream.has_written_all = True
        if not stream.ending and all(each.kind != "close" for each in stream.after_unsent):
            stream.after_unsent.append(part)
            self._senders[stream.number] = stream

    def _next_parts(self, now_s: float) -> tuple[Part, ...]:
        """Return the parts of one packet: the notices, and then what the window has room for."""
        parts: list[Part] = []
        while self._notices and len(parts) < MOST_PARTS_IN_A_PACKET:
            parts.append(self._notices.popleft())
        room_bytes = self._delivery.room_bytes(now_s) if self._senders else 0
        while self._senders and room_bytes and len(parts) < MOST_PARTS_IN_A_PACKET:
            _, stream = self._senders.popitem(last=False)
            if data := stream.unsent.take(min(room_bytes, stream.credit_bytes)):
                parts.append(Part(stream=stream.number, kind="data", data=data))
                room_bytes -= len(data)
                stream.credit_bytes -= len(data)
                stream.last_packet = self._delivery.last_number + 1
                self._changed.add(stream.number)
            if not stream.unsent:
                parts += self._last_parts(stream)
            elif stream.credit_bytes:
                self._senders[stream.number] = stream  # Its next turn is after all the others'.
        return tuple(parts)

    def _last_parts(self, stream: StreamState) -> list[Part]:
        parts, stream.after_unsent = stream.after_unsent, []
        for part in parts:
            if part.ending:
                self._end(stream, part.ending)
            else:
                stream.last_packet = self._delivery.last_number + 1
        return parts

    def _end(self, stream: StreamState, ending: Ending) -> None:
        stream.ending = stream.ending or ending
        self.streams.pop(stream.number, None)
        self._senders.pop(stream.number, None)
        self._changed.add(stream.number)


def _may_receive(stream: StreamState, data: bytes) -> bool:
    held_bytes = len(stream.unread) + stream.uncredited_bytes + len(data)
    return stream.is_opened and not stream.has_eof and held_bytes <= CREDIT_BYTES
