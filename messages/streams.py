"""The bodies that carry streams between a job's owner and the job's host.

A **stream** is a reliable, ordered, two-way pipe of bytes to one socket on that host. All the
streams between one client and one lease share a **tunnel**. The client asks for a tunnel with
OpenTunnel, and both ends then send Packets, whose frames have the tunnel's id as their `ref`.
`bus/streams/` has the rules that both ends follow.
"""

from typing import Literal

from gpubus.messages.records import Natural, Record

# Why a stream or a tunnel ended, or could not be opened.
Cause = Literal[
    "closed",  # The other end closed it.
    "refused",  # The target cannot be reached, or there are too many streams.
    "denied",  # This user, or this release, may not have a tunnel. Trying again will not help.
    "job_ended",  # The lease is over.
    "lost",  # The other end restarted or fell silent. A new stream may work.
]


class Target(Record, frozen=True, kw_only=True):
    """The socket, on the lease's host, that a stream leads to."""

    is_exec: bool = False  # The keeper's socket for commands; see keeper/exec/protocol.py.
    port: Natural | None = None  # A TCP port of the job's own. 0 is the one it got for `--port 0`.
    is_stdin: bool = False  # The socket on which the job's keeper takes its standard input.
    patience_ms: Natural = 0  # How long the host waits for the job to listen there.


class Ending(Record, frozen=True, kw_only=True):
    """Why a stream or a tunnel ended, for programs and for people."""

    cause: Cause
    message: str


def job_ended(job_id: int) -> Ending:
    return Ending(cause="job_ended", message=f"job {job_id} is no longer running.")


class OpenTunnel(Record, frozen=True, kw_only=True):
    """Client to host: open a tunnel to this lease. The answer is TunnelOpened or TunnelClosed."""

    job_id: Natural
    number: Natural


class TunnelOpened(Record, frozen=True, kw_only=True):
    """Host to client: the tunnel is open, and only the port that asked for it can use it."""

    tunnel: Natural


class TunnelClosed(Record, frozen=True, kw_only=True):
    """Host to client, or client to host: the tunnel and all its streams have ended."""

    ending: Ending


class Part(Record, frozen=True, kw_only=True):
    """One thing that a Packet says about one stream."""

    stream: Natural  # The client numbers its streams, and never uses a number again.
    kind: Literal[
        "open",  # From the client: connect to `target`.
        "opened",  # From the host: the target is connected.
        "data",
        "credit",  # The reader has taken `size` more bytes, so as many more may be sent.
        "eof",  # The sender has no more data, and still reads.
        "close",  # The sender has forgotten the stream, for the reason in `ending`.
    ]
    data: bytes = b""
    size: Natural = 0
    target: Target | None = None
    ending: Ending | None = None


class Packet(Record, frozen=True, kw_only=True):
    """Client to host, or host to client: the next parts of a tunnel, and what has arrived."""

    stamp_us: Natural  # When it was sent, on the sender's clock. No two packets have the same.
    number: Natural = 0  # Counted from 1, and kept in a resend. A packet with no parts has 0.
    parts: tuple[Part, ...] = ()
    received: Natural = 0  # Every packet up to this number has arrived,
    early: tuple[Natural, ...] = ()  # and so have these later ones.
    echo_us: Natural = 0  # The newest stamp that has arrived,
    echo_age_us: Natural = 0  # and how long ago it did.
    is_probe: bool = False  # The sender wants a packet back at once.


ToHost = OpenTunnel | Packet | TunnelClosed
Streams = ToHost | TunnelOpened
