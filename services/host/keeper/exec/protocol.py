"""What a client and a job's exec server say to each other, about one command in that job.

A **message** is a byte for its kind, four bytes for its length, and then a body: raw bytes for
input and output, and otherwise a JSON object. Each end ignores a kind or a key that it does not
know, since a keeper may be older than its client.

A command outlives the connection that started it, which breaks whenever its host's daemon restarts.
So each end counts the **numbered** messages that it gets, and keeps those that it sends until the
other end has confirmed them. On a new connection, each says how many it has, and the other sends
the rest again.

    HELLO     The client's first message. See below.
    WELCOME   The answer: the command's `id`, the messages `received`, and facts about a shell.
    REFUSED   The last message of a connection, with a `cause` and a `reason`.
    WAITING   The job's command has not started yet, so the answer will take a while.
    ACK       From the client: it has dealt with `consumed` messages. Also its sign of life.
    STATUS    The answer to that, and to input: `received` messages, `backlog_bytes` not yet read.
    LEAVE     From the client: keep the shell for `attach`.
    HANG_UP   From the client: end the command.

A HELLO names its `client`, and has one of three more keys.

    start     `argv`, `env`, `keep_s` and, for a terminal, `size`. With `is_shell`, the command may
              be taken up by `attach`. With `is_main`, it is a shell job's own shell.
    attach    `shell`, which may be null; `size`; and `or_start`, for an unopened main shell.
    resume    `id`, `size`, and how many messages the client has `received`. If a shell's output was
              dropped meanwhile, the WELCOME says `is_fresh`, and both ends count from 0 again.

This module runs on clients too, which may not be Linux.
"""

from __future__ import annotations

import json
import struct
from typing import Any, NamedTuple

SOCKET = "exec.sock"  # In the lease's folder.
OWN_SHELL = "$SHELL"  # As a command's program: the user's shell, or else bash or sh.

HELLO = b"h"
WELCOME = b"w"
REFUSED = b"r"
WAITING = b"t"
ACK = b"a"
STATUS = b"s"
LEAVE = b"l"
HANG_UP = b"u"
# The client's numbered messages. An empty INPUT is the end of the input.
INPUT = b"0"
RESIZE = b"z"  # `size`: rows and columns.
SIGNAL = b"k"  # `name`, such as "SIGINT". Numbers differ between systems.
# The server's numbered messages.
STDOUT = b"1"
STDERR = b"2"
EXIT = b"x"  # `exit_code`, `signal`, `has_job_ended`, and a `detail` if it could not start.

# The causes of a refusal.
NO_SHELL = "no_shell"
TAKEN_OVER = "taken_over"
JOB_ENDED = "job_ended"
GONE = "gone"  # The command was ended, since its client was away for too long.
FAULT = "fault"

CHUNK_BYTES = 2**18  # The most input or output in one message.
WINDOW_BYTES = 2**22  # The most input or output that is on its way.
_TERMINAL_WINDOW_BYTES = 2**18  # Small, so that a flood on the screen stops soon after a Ctrl-C.
_MOST_BODY_BYTES = 2**23
_HEADER = struct.Struct("!cI")


class Message(NamedTuple):
    kind: bytes
    body: bytes = b""

    def encode(self) -> bytes:
        return _HEADER.pack(self.kind, len(self.body)) + self.body

    def fields(self) -> dict[str, Any]:
        return dict(json.loads(self.body))

    def cost_bytes(self) -> int:
        """Return about how much memory the message takes while it is kept."""
        return len(self.body) + 64


def window_bytes(*, has_terminal: bool) -> int:
    """Return how much output the server sends before it waits for an ACK."""
    return _TERMINAL_WINDOW_BYTES if has_terminal else WINDOW_BYTES


def with_fields(kind: bytes, **fields: Any) -> Message:
    return Message(kind, json.dumps(fields).encode())


class Decoder:
    """Finds the messages in the bytes of one connection."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Return the messages that are now whole. Raise ValueError for one that is too long."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(self._buffer)
            if length > _MOST_BODY_BYTES:
                raise ValueError("a message is too long")
            end = _HEADER.size + length
            if len(self._buffer) < end:
                break
            with memoryview(self._buffer) as view:
                messages.append(Message(kind, bytes(view[_HEADER.size : end])))
            del self._buffer[:end]
        return messages
