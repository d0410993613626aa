"""The bodies of the frames that change who is in a cluster."""

from typing import NamedTuple

from gpubus.messages.members import BusAddress, Member, Roster


class Invite(NamedTuple):
    key: str
    member: Member  # With no VLAN, it is invited to the scheduler's.
    for_s: float


class Join(NamedTuple):
    """Sent with a token's key. `key` is the public half of the node's own."""

    key: str
    machine: str
    boot: str


class Welcome(NamedTuple):
    cluster: str  # The scheduler's public key.
    member: Member
    buses: tuple[BusAddress, ...]  # Of its VLANs.
    roster: Roster | None = None  # For a router.


class Revoke(NamedTuple):
    name: str


class AddVlan(NamedTuple):
    """From a router that is about to start this bus."""

    bus: BusAddress


class ListMembers(NamedTuple):
    pass


class MemberList(NamedTuple):
    roster: Roster
    behind: tuple[str, ...] = ()  # The buses and routers that do not have this version yet.
    ended: tuple[int, ...] = ()  # The jobs that a revocation cancelled or lost.


class RosterHeld(NamedTuple):
    """A bus's or a router's answer to a Roster: the version that it has on disk."""

    version: int


Joining = (
    Invite | Join | Welcome | Revoke | AddVlan | ListMembers | MemberList | Roster | RosterHeld
)
