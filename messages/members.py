"""Who is on the network: members, their roles, and the addresses of their ports."""

from typing import Literal, NamedTuple

Role = Literal["admin", "user", "host", "scheduler", "router", "bus"]

SCHEDULER = "scheduler"
BUS = "bus"  # Whichever bus a port is connected to.
EVERYONE = "*"


class Member(NamedTuple):
    name: str
    role: Role
    vlans: tuple[int, ...]  # Only a router has more than one.
    key: str = ""  # The public CURVE key, in Z85.


def member_of(address: str) -> str:
    """A user has many ports at once, so their addresses are `name/anything`."""
    return address.partition("/")[0]


def is_name(text: str) -> bool:
    """A name is part of topics and paths, so it holds no dot, slash or space."""
    plain = text.replace("-", "x").replace("_", "x")
    return len(text) <= 64 and plain.isascii() and plain.isalnum()
