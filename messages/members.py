"""Who is on the network: members, their roles, and the addresses of their ports."""

from typing import Literal

from gpubus.messages.records import Finite, Natural, Record

# "job" is no member's role: a host sends its jobs' frames under it. See job_keys.py.
Role = Literal[
    "admin", "user", "host", "scheduler", "store", "router", "bus", "invitee", "run", "job"
]
PEOPLE: tuple[Role, ...] = ("admin", "user")
# A member in one of these roles may have several ports at once, such as one for each command.
MANY_PORTS: tuple[Role, ...] = (*PEOPLE, "invitee", "router", "run")

SCHEDULER = "scheduler"
STORE = "store.0"  # No chosen name has a dot, so a machine may still be called `store`.
BUS = "bus"  # Whichever bus a port is connected to.
EVERYONE = "*"
PILOT_PREFIX = "pilot-"  # Starts the name of every pilot.
BUS_VARIABLE = "GPUBUS_BUS"  # Tells a job of its host's bus.


class Member(Record, frozen=True, kw_only=True):
    """One key. A user who has joined from several machines is several members of one name."""

    name: str
    role: Role
    vlans: tuple[Natural, ...]  # Only a router has more than one.
    key: str = ""  # The public CURVE key, in Z85.
    account: str | None = None  # The Unix account under which a root host runs this user's jobs.
    joined: bool = False  # By invitation. The others are in the head's settings.


class BusAddress(Record, frozen=True, kw_only=True):
    """Where one VLAN's bus listens, and its public key."""

    vlan: Natural
    endpoint: str  # For ports.
    publish_endpoint: str  # For subscribers.
    key: str
    router: str | None = None  # The joined router on whose machine it runs; else on the head.

    def as_text(self) -> str:
        return f"{self.vlan} {self.endpoint} {self.key}"

    @classmethod
    def from_text(cls, text: str) -> "BusAddress":
        vlan, endpoint, key = text.split()
        return cls(vlan=int(vlan), endpoint=endpoint, publish_endpoint="", key=key)


class Invitation(Record, frozen=True, kw_only=True):
    """A token that the admin has made, and the member that its holder may become."""

    key: str  # The public half of the key in its token.
    member: Member  # Its key is empty until the token is used.
    expires_at: Finite
    made_at: Finite = 0.0

    def invitee(self) -> Member:
        """Return the member that a bus takes the token's holder for. It may only ask to join."""
        name = "invitation." + self.key.encode().hex()[:16]
        return Member(
            name=name, role="invitee", vlans=self.member.vlans[:1], key=self.key, joined=True
        )


class Pass(Record, frozen=True, kw_only=True):
    """The key of one training run. Its holders may address each other, on any VLAN."""

    key: str
    user: str = ""
    jobs: tuple[tuple[Natural, Natural], ...] = ()

    def member(self, vlans: tuple[int, ...]) -> Member:
        return Member(
            name="run." + self.key.encode().hex()[:16], role="run", vlans=vlans, key=self.key
        )


class Listen(Record, frozen=True, kw_only=True):
    """An address that the admin chose for the standby, as `gpubus standby --listen` gives it."""

    address: str
    vlan: Natural | None = None  # None stands for every VLAN that has no entry of its own.


class Standby(Record, frozen=True, kw_only=True):
    """The host that keeps a copy of the head, and can take its place."""

    host: str
    # Where the head's buses would listen there, under the same keys. Empty until the host has said.
    buses: tuple[BusAddress, ...] = ()
    since: Natural = 1  # The version of the roster that first named it.
    listen: tuple[Listen, ...] = ()


class Roster(Record, frozen=True, kw_only=True):
    """Scheduler to buses, routers and the standby: the whole cluster. The answer is RosterHeld.

    The scheduler's journal owns the roster, and each of those holders keeps a copy.
    """

    version: Natural = 0  # 0 until someone is invited: the head's settings then say it all.
    members: tuple[Member, ...] = ()
    buses: tuple[BusAddress, ...] = ()
    invitations: tuple[Invitation, ...] = ()
    passes: tuple[Pass, ...] = ()  # Not among `members`, since release 0.2 knows no such role.
    revoked: tuple[str, ...] = ()  # The keys of revoked members and invitations, the newest last.
    standby: Standby | None = None
    # The `since` of the last standby whose role was ended. Only this makes a host delete its copy:
    # a head that was rolled back may simply never have heard of its standby.
    standby_ended: Natural = 0

    def with_founders(self, members: tuple[Member, ...], buses: tuple[BusAddress, ...]) -> "Roster":
        """Return the roster with the head's own members and buses replaced by these.

        After a takeover, some of them are ones that had joined the old head.
        """
        keys = {member.key for member in members if member.key}
        vlans = {bus.vlan for bus in buses}
        joined = [member for member in self.members if member.joined and member.key not in keys]
        elsewhere = [bus for bus in self.buses if bus.router and bus.vlan not in vlans]
        return self._replace(members=(*members, *joined), buses=(*buses, *elsewhere))

    def named(self, name: str) -> list[Member]:
        return [member for member in self.members if member.name == name]

    def bus(self, vlan: int) -> BusAddress | None:
        return next((bus for bus in self.buses if bus.vlan == vlan), None)


def bus_name(vlan: int) -> str:
    return f"bus{vlan}"


def member_of(address: str) -> str:
    """Return the member's name in an address, which is `name` or `name/anything_VLAN`."""
    return address.partition("/")[0]


def is_name(text: str) -> bool:
    """Return whether the text can be a name. A name is part of topics and paths."""
    plain = text.replace("-", "x").replace("_", "x")
    return len(text) <= 64 and plain.isascii() and plain.isalnum()


def is_reserved(name: str) -> bool:
    return name in (SCHEDULER, "supervisor") or name.rstrip("0123456789") == BUS
