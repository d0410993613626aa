"""A roster, indexed for the questions that buses and routers ask of every frame."""

from gpubus.messages.job_keys import port_address
from gpubus.messages.joining import RosterHeld
from gpubus.messages.members import Member, Roster, bus_name

# A connection's id starts with this many bytes that its port keeps when it connects again.
INSTANCE_BYTES = 12


def held_against(sent: Roster, own: Roster) -> RosterHeld:
    """Return the answer to `sent` of a bus or a router that, having read it, holds `own`.

    A scheduler that sends an older roster was rolled back, and gets the newer one. So does one that
    has since used the same version for another roster.
    """
    return RosterHeld(version=own.version, roster=None if sent == own else own)


class Directory:
    """Finds members by name or by key. Invitees, runs and buses count as members here."""

    def __init__(self, roster: Roster) -> None:
        self._keyed = [*roster.members, *(each.invitee() for each in roster.invitations)]
        vlans = tuple(bus.vlan for bus in roster.buses)
        self._keyed += [each.member(vlans) for each in roster.passes]
        buses = [
            Member(name=bus_name(bus.vlan), role="bus", vlans=(bus.vlan,)) for bus in roster.buses
        ]
        self._by_name = {member.name: member for member in reversed([*self._keyed, *buses])}
        self.routers = [member for member in roster.members if member.role == "router"]

    def member(self, name: str) -> Member | None:
        return self._by_name.get(name)

    def admitted_on(self, vlan: int) -> dict[str, Member]:
        """Return the members that may connect to a VLAN, by key. The admin may connect to any."""
        return {m.key: m for m in self._keyed if vlan in m.vlans or m.role == "admin"}

    def vlans_of(self, address: str) -> tuple[int, ...]:
        """Return the VLANs that an address is on. A user's address ends with its port's VLAN."""
        name, _, suffix = port_address(address).partition("/")
        _, _, vlan = suffix.partition("_")
        member = self._by_name.get(name)
        if member is None:
            return ()
        return (int(vlan),) if vlan.isascii() and vlan.isdigit() and len(vlan) < 5 else member.vlans
