"""Which hosts can be the standby, and what the admin is told about the others."""

from collections.abc import Mapping

from gpubus.messages import levels
from gpubus.messages.members import PILOT_PREFIX, BusAddress, Member, Roster
from gpubus.messages.standby import AppointStandby
from gpubus.services.scheduler.capacity.host import Host


def follows_a_takeover(host: Host) -> bool:
    return levels.STANDBY.is_known_at(host.inventory.known_level())


def is_a_pilot(host: Host) -> bool:
    """Return whether the host is a pilot, which names its machine after itself."""
    return host.name.startswith(PILOT_PREFIX) and host.inventory.machine == host.name


def why_not(request: AppointStandby, roster: Roster, hosts: Mapping[str, Host]) -> str | None:
    """Return why the request must be refused, with what to do about it, or None."""
    name = request.host
    member = next((each for each in roster.named(name) if each.role == "host"), None)
    if member is None:
        return f"no host is named {name}.\n`gpubus hosts` lists them."
    if roster.standby and roster.standby.host != name:
        return (
            f"{roster.standby.host} is the standby already, and a head has only one.\n"
            "End its role first: gpubus standby --off"
        )
    if not member.joined:
        return (
            f"{name} runs in the head's own home, so it would be lost with the head.\n"
            "Choose a host that has joined from another machine."
        )
    return _why_not_host(name, hosts.get(name)) or _why_not_reached(request, member, roster)


def _why_not_host(name: str, host: Host | None) -> str | None:
    if host is None or not host.is_live():
        return f"{name} is silent, so it cannot be given a copy.\nRun `gpubus up` there first."
    if is_a_pilot(host):
        return (
            f"{name} is a pilot, whose home is deleted when its Slurm job ends.\n"
            "Choose a machine of your own."
        )
    if not follows_a_takeover(host):
        return (
            f"{name}, or a router on the way to it, is older than gpubus "
            f"{levels.STANDBY.release}.\nUpgrade it, and run `gpubus restart` there."
        )
    return None


def _why_not_reached(request: AppointStandby, member: Member, roster: Roster) -> str | None:
    """Return why the members of the head's buses might not find those buses on this host."""
    own = roster.bus(member.vlans[0])
    head_buses = {bus.vlan: bus for bus in roster.buses if not bus.router}
    if own is None or own.router:
        vlans = ", ".join(map(str, head_buses))
        return (
            f"{member.name} is behind a router, on VLAN {member.vlans[0]}, where the head's "
            f"other members could not reach it.\nChoose a host on one of the head's VLANs: {vlans}."
        )
    chosen = [each.vlan for each in request.listen]
    for each in request.listen:
        if each.vlan is not None and each.vlan not in head_buses:
            return f"--listen names VLAN {each.vlan}, whose bus is not on the head.\nLeave it out."
        if chosen.count(each.vlan) > 1:
            return "--listen gives two addresses for the same VLAN.\nGive each VLAN one."
    for vlan, bus in head_buses.items():
        address = _address_of(bus)
        is_loopback = address.startswith("127.") or address in ("[::1]", "localhost")
        if address != _address_of(own) and not is_loopback and not {vlan, None} & set(chosen):
            return (
                f"VLAN {vlan} reaches the head at {address}, which is not the address that "
                f"{member.name} uses, so its members may not reach {member.name}.\n"
                f"If they do, say where: gpubus standby {member.name} --listen {vlan}=ADDR"
            )
    return None


def _address_of(bus: BusAddress) -> str:
    """Return the bus's address without its port."""
    return bus.endpoint.removeprefix("tcp://").rpartition(":")[0]
