"""Both ends of a tunnel, in virtual time, over a wire that misbehaves or is slow."""

import heapq
from itertools import count
from math import inf
from random import Random

import pytest

from gpubus.bus.link import Link, LinkModel
from gpubus.bus.streams.tunnel import BROKEN_RULES, CREDIT_BYTES, SILENCE_S, Tunnel
from gpubus.messages.frames import Frame
from gpubus.messages.streams import Ending, Packet, Part, Target

TARGET = Target(port=80)
DONE = Ending(cause="closed", message="done")


class Ends:
    """`arrivals(packet, now_s)` gives the times at which a packet's copies reach the other end."""

    def __init__(self, arrivals):
        self.now_s = 0.0
        self.client = Tunnel("box", self.now_s, is_host=False)
        self.host = Tunnel("the client", self.now_s, is_host=True)
        self.arrivals = arrivals
        self.data_sent_bytes = 0
        self._on_the_way = []
        self._order = count()

    def step(self):
        """Send what each end has, and go on to the next arrival or timer."""
        for sender, receiver in ((self.client, self.host), (self.host, self.client)):
            for packet in sender.take_packets(self.now_s):
                self.data_sent_bytes += sum(len(part.data) for part in packet.parts)
                for at_s in self.arrivals(packet, self.now_s):
                    heapq.heappush(self._on_the_way, (at_s, next(self._order), receiver, packet))
        due_s = min(end.due_s() if not end.ending else inf for end in (self.client, self.host))
        if self._on_the_way and self._on_the_way[0][0] <= due_s:
            self.now_s, _, receiver, packet = heapq.heappop(self._on_the_way)
            receiver.on_packet(packet, self.now_s)
        elif due_s < inf:
            self.now_s = due_s

    def run_until(self, is_done):
        for _ in range(100_000):
            if is_done():
                return
            self.step()
        raise AssertionError("it never happened")

    def run_for(self, duration_s):
        until_s = self.now_s + duration_s
        self.run_until(lambda: self.now_s >= until_s)

    def open(self):
        """Return the client's and the host's record of a new stream."""
        near = self.client.open(TARGET)
        self.run_until(lambda: near.number in self.host.streams)
        (far,) = self.host.take_requests()
        self.host.accept(far)
        self.run_until(lambda: near.is_opened)
        return near, far


def perfect(packet, now_s):
    return [now_s + 0.001]


def unreliable(random, loss):
    def arrivals(packet, now_s):
        is_outage = 2 < now_s % 10 < 5
        copies = 0 if is_outage or random.random() < loss else random.choice([1, 1, 1, 2, 3])
        return [
            now_s + random.choice([0.01, 0.01, 0.1, 2]) * random.random() for _ in range(copies)
        ]

    return arrivals


def over(link):
    def arrivals(packet, now_s):
        frame = Frame(src="one", role="host", dst="other", body=packet, path=(10,))
        size_bytes = 200 + sum(len(part.data) for part in packet.parts)
        return [at_s for at_s in [link.arrival_s(frame, size_bytes, now_s)] if at_s < inf]

    return arrivals


class Copy:
    """One direction of one stream, whose writer and reader go in fits and starts."""

    def __init__(self, random, writer, reader):
        self.random = random
        self.writer, self.written_on = writer
        self.reader, self.read_on = reader
        self.data = random.randbytes(random.choice([0, 1, 3000, 100_000]))
        self.offset = 0
        self.got = b""

    def go_on(self):
        if self.offset < len(self.data):
            size = self.random.choice([1, 100, 30_000])
            self.writer.write(self.written_on, self.data[self.offset : self.offset + size])
            self.offset += size
        else:
            self.writer.write_eof(self.written_on)
        self.got += self.reader.read(self.read_on, self.random.choice([0, 7, 50_000]))

    def is_done(self):
        return self.read_on.has_eof and not self.read_on.unread


@pytest.mark.parametrize("seed", range(40))
def test_every_stream_arrives_whole_and_in_order_under_loss_repeats_and_reordering(seed):
    random = Random(seed)
    ends = Ends(unreliable(random, loss=random.choice([0, 0.05, 0.4])))
    pairs = [ends.open() for _ in range(random.randint(1, 6))]
    copies = []
    for near, far in pairs:
        copies.append(Copy(random, (ends.client, near), (ends.host, far)))
        copies.append(Copy(random, (ends.host, far), (ends.client, near)))

    def go_on():
        random.choice(copies).go_on()
        return all(copy.is_done() for copy in copies)

    ends.run_until(go_on)
    assert [copy.got for copy in copies] == [copy.data for copy in copies]

    for near, far in pairs:
        for end, stream in random.sample([(ends.client, near), (ends.host, far)], k=seed % 2 + 1):
            random.choice([end.close, end.reset])(stream, DONE)
    ends.run_until(lambda: not ends.client.streams and not ends.host.streams)
    ends.run_until(lambda: ends.client.is_idle() and ends.host.is_idle())
    assert (ends.client.ending, ends.host.ending) == (None, None)


def test_a_reader_that_stalls_holds_only_its_credit_and_stalls_no_other_stream():
    ends = Ends(perfect)
    stalled, stalled_far = ends.open()
    other, other_far = ends.open()
    for _ in range(3):
        ends.host.write(stalled_far, bytes(CREDIT_BYTES))
    ends.run_for(2 * SILENCE_S)
    assert len(stalled.unread) == CREDIT_BYTES

    ends.host.write(other_far, b"hello")
    ends.run_until(lambda: other.unread)

    ends.host.close(stalled_far, DONE)
    got = []
    ends.run_until(lambda: got.append(ends.client.read(stalled, 2**20)) or stalled.ending)
    assert len(b"".join(got)) + len(stalled.unread) == 3 * CREDIT_BYTES
    assert not stalled.has_eof  # It was closed with no `eof`, so its reader gets the reason.


@pytest.mark.parametrize("streams", [1, 40])
@pytest.mark.parametrize(
    ("rate_bps", "delay_s", "jitter_s", "longest_wait_s"),
    # At 1 Mbit/s the smallest packet takes 18 ms, and a few of them must be on their way.
    [(1e6, 0.02, 0, 0.075), (20e6, 0.025, 0.005, 0.05), (100e6, 0.001, 0, 0.025)],
)
def test_downloads_fill_a_link_and_yet_other_frames_wait_little(
    rate_bps, delay_s, jitter_s, longest_wait_s, streams
):
    link = Link(LinkModel(rate_bps, delay_s, jitter_s, loss=0, flood=False), seed="1")
    ends = Ends(over(link))
    pairs = [ends.open() for _ in range(streams)]
    chunk = bytes(2**16)
    read_bytes = 0
    waits_s = []

    def download(duration_s):
        nonlocal read_bytes
        until_s = ends.now_s + duration_s
        while ends.now_s < until_s:
            for near, far in pairs:
                while len(far.unsent) < 2**19:
                    ends.host.write(far, chunk)
                read_bytes += len(ends.client.read(near, 2**30))
            ends.step()
            waits_s.append(link._busy_until_s - ends.now_s)

    download(3)
    read_bytes = 0
    waits_s.clear()
    download(2)
    assert read_bytes * 8 / 2 > 0.7 * rate_bps  # Reports and headers use the same wire.
    assert max(waits_s) < longest_wait_s


def test_a_keystroke_does_not_wait_for_the_turns_of_many_downloads():
    ends = Ends(over(Link(LinkModel(4e6, 0.001, 0, loss=0, flood=False), seed="1")))
    terminal, terminal_far = ends.open()
    for _, far in [ends.open() for _ in range(40)]:
        ends.host.write(far, bytes(2**19))
    ends.run_for(1)
    typed_s = ends.now_s
    ends.host.write(terminal_far, b"x")
    ends.run_until(lambda: terminal.unread)
    assert ends.now_s - typed_s < 0.04


def test_a_link_that_is_only_slow_is_never_given_the_same_data_twice():
    ends = Ends(over(Link(LinkModel(50e3, 1.5, 0, loss=0, flood=False), seed="1")))
    near, far = ends.open()
    ends.client.write(near, bytes(8000))
    ends.run_until(ends.client.is_idle)
    assert len(far.unread) == ends.data_sent_bytes == 8000


def test_an_end_that_hears_nothing_for_a_minute_ends_its_streams():
    ends = Ends(perfect)
    near, far = ends.open()
    ends.arrivals = lambda packet, now_s: []
    ends.run_for(SILENCE_S - 2)
    assert (near.ending, far.ending) == (None, None)
    ends.run_until(lambda: near.ending and far.ending)
    assert ends.now_s < SILENCE_S + 1
    assert near.ending == Ending(cause="lost", message="nothing has been heard from box for 60 s.")
    assert ends.client.open(TARGET).ending == near.ending


@pytest.mark.parametrize(
    "parts",
    [
        [Part(stream=1, kind="data", data=bytes(CREDIT_BYTES + 1))],
        [Part(stream=1, kind="eof"), Part(stream=1, kind="data", data=b"more")],
        [Part(stream=1, kind="open", target=TARGET)],
        [Part(stream=2, kind="open")],
        [Part(stream=1, kind="opened")],
        [Part(stream=1, kind="close")],
        [Part(stream=number, kind="open", target=TARGET) for number in range(2, 1000)],
    ],
)
def test_a_host_ends_the_tunnel_of_a_client_that_breaks_the_rules(parts):
    ends = Ends(perfect)
    _, far = ends.open()
    ends.host.on_packet(Packet(stamp_us=10**9, number=2, parts=tuple(parts)), ends.now_s)
    assert far.ending == ends.host.ending == BROKEN_RULES
    assert not far.unread and not ends.host.take_requests()


@pytest.mark.parametrize("seed", range(5))
def test_no_numbers_in_a_packet_can_make_an_end_fail(seed):
    random = Random(seed)
    ends = Ends(perfect)
    near, far = ends.open()
    ends.host.write(far, bytes(2**20))
    fields = ("stamp_us", "number", "received", "echo_us", "echo_age_us")
    for _ in range(300):
        numbers = {name: random.choice([0, 1, 5, 2000, 10**5, 2**62 - 1]) for name in fields}
        ends.host.on_packet(Packet(**numbers, early=(numbers["number"],)), ends.now_s)
        ends.step()
        assert ends.host.due_s() <= ends.now_s + 1
    assert len(near.unread) <= 2**20
