"""The bodies of the frames that change who is in a cluster."""

from gpubus.messages.members import BusAddress, Member, Roster
from gpubus.messages.records import Finite, Natural, Record


class Invite(Record, frozen=True, kw_only=True):
    """Admin to scheduler: let whoever has this key join as `member`. The answer is a MemberList."""

    key: str  # The public half of the key in the token.
    member: Member  # If it names no VLAN, it is invited to the scheduler's.
    for_s: Finite  # How long the token is good for.


class Join(Record, frozen=True, kw_only=True):
    """Invitee to scheduler, under a token's key: admit `key`, the public half of my own.

    The answer is a Welcome.
    """

    key: str
    machine: str
    boot: str


class Welcome(Record, frozen=True, kw_only=True):
    """Scheduler to invitee: who it now is, and where its buses are."""

    cluster: str  # The scheduler's public key.
    member: Member
    buses: tuple[BusAddress, ...]  # Of its VLANs.
    roster: Roster | None = None  # For a router.


class Revoke(Record, frozen=True, kw_only=True):
    """Admin to scheduler: remove this member. The answer is a MemberList."""

    name: str


class AddVlan(Record, frozen=True, kw_only=True):
    """Router to scheduler: add this bus, which the router is about to start."""

    bus: BusAddress


class ListMembers(Record, frozen=True, kw_only=True):
    """Client to scheduler: send a MemberList."""


class MemberList(Record, frozen=True, kw_only=True):
    """Scheduler to whoever listed or changed the members: the roster as it now is."""

    roster: Roster
    behind: tuple[str, ...] = ()  # The buses, routers and standby that lack this version.
    ended: tuple[Natural, ...] = ()  # The jobs that a revocation cancelled or lost.


class RosterHeld(Record, frozen=True, kw_only=True):
    """Bus, router or standby to scheduler, in answer to a Roster: the version on its disk."""

    version: Natural
    roster: Roster | None = None  # Its own, if that is newer than the one that it was sent.


Joining = (
    Invite | Join | Welcome | Revoke | AddVlan | ListMembers | MemberList | Roster | RosterHeld
)
