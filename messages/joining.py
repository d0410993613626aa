"""The bodies of the frames that change who is in a cluster."""

from gpubus.messages.members import BusAddress, Member, Roster
from gpubus.messages.tuples import Record


class Invite(Record):
    key: str
    member: Member  # With no VLAN, it is invited to the scheduler's.
    for_s: float


class Join(Record):
    """Sent with a token's key. `key` is the public half of the node's own."""

    key: str
    machine: str
    boot: str


class Welcome(Record):
    cluster: str  # The scheduler's public key.
    member: Member
    buses: tuple[BusAddress, ...]  # Of its VLANs.
    roster: Roster | None = None  # For a router.


class Revoke(Record):
    name: str


class AddVlan(Record):
    """From a router that is about to start this bus."""

    bus: BusAddress


class ListMembers(Record):
    pass


class MemberList(Record):
    roster: Roster
    behind: tuple[str, ...] = ()  # The buses and routers that do not have this version yet.
    ended: tuple[int, ...] = ()  # The jobs that a revocation cancelled or lost.


class RosterHeld(Record):
    """A bus's or a router's answer to a Roster: the version that it has on disk."""

    version: int


Joining = (
    Invite | Join | Welcome | Revoke | AddVlan | ListMembers | MemberList | Roster | RosterHeld
)
