"""The bodies of the frames by which the parts of one training run reach each other."""

from gpubus.messages.specs import Ranges
from gpubus.messages.tuples import Record


class OpenRun(Record):
    """From a user: admit this key for as long as any of these jobs of theirs is unfinished."""

    key: str
    jobs: Ranges


class Piece(Record):
    """Some of a message. With no `message` it is a knock, which only says that its sender lives."""

    instance: int  # Of its sender, so that a restarted part is known for a new one.
    message: int = 0
    size: int = 0  # Of the whole message.
    offset: int = 0
    data: bytes = b""
    waited_s: float = 0.0  # The message, at its sender, before its first piece left.


Runs = OpenRun | Piece
