"""Picks the addresses at which the head's buses would listen on the standby.

Nothing listens there until a takeover. A port is only bound for an instant, to see that it is free.
"""

import random
import socket
from collections.abc import Collection, Sequence

from gpubus.home import addresses
from gpubus.home.addresses import WILDCARDS, Address, parse_address
from gpubus.messages.members import BusAddress, Listen, Roster
from gpubus.model.errors import InputError

# Below the range that Linux draws from for outgoing connections, so that a port stays free.
SPARE_PORTS = range(15000, 29000)
MOST_TRIES = 200


def pick_buses(
    roster: Roster, listen: Sequence[Listen], picked: Sequence[BusAddress], own_address: str
) -> tuple[BusAddress, ...]:
    """Return an address for each of the head's buses, or raise InputError.

    A bus has two ports in a row. They are those that `listen` gives, else those that were `picked`
    before, else the head's own if they are free here, else any. A port that is given for every VLAN
    goes to the first, and the others' follow it.
    """
    chosen = {each.vlan: parse_address(each.address) for each in listen}
    earlier = {bus.vlan: _port_of(bus) for bus in picked}
    shared = chosen.get(None, Address(own_address))
    next_shared_port = shared.port
    taken: set[int] = set()
    buses = []
    for bus in (bus for bus in roster.buses if not bus.router):
        wanted = chosen.get(bus.vlan) or Address(shared.host, next_shared_port)
        if bus.vlan not in chosen and next_shared_port:
            next_shared_port += 2
        host = own_address if wanted.host in WILDCARDS else wanted.host
        if bus.vlan in chosen or None in chosen:
            _check_is_local(host)
        _check_is_reachable(host, parse_address(bus.endpoint))
        port = _pick_port(wanted.port, earlier.get(bus.vlan), _port_of(bus), taken)
        taken |= {port, port + 1}
        buses.append(
            bus._replace(
                endpoint=Address(host, port).endpoint(),
                publish_endpoint=Address(host, port + 1).endpoint(),
            )
        )
    return tuple(buses)


def _pick_port(wanted: int | None, earlier: int | None, heads: int, taken: Collection[int]) -> int:
    def is_free(first: int) -> bool:
        return all(port not in taken and _can_bind("", port) for port in (first, first + 1))

    if earlier and wanted in (None, earlier) and earlier not in taken and earlier + 1 not in taken:
        return earlier  # Members know it, so it stays even if something has it for a while.
    if wanted and not is_free(wanted):
        raise InputError(
            f"a bus needs ports {wanted} and {wanted + 1}, and one is not free on the standby.\n"
            "Give --listen another port, or none."
        )
    choices = [wanted] if wanted else [heads, *random.sample(SPARE_PORTS, MOST_TRIES)]
    if (port := next(filter(is_free, choices), None)) is None:
        raise InputError("the standby found no free port.\nName one with --listen ADDR:PORT.")
    return port


def _check_is_local(host: str) -> None:
    try:
        number = addresses.numeric(host)
    except OSError:
        raise InputError(f"the name {host} does not resolve on the standby.\n{_advice()}") from None
    if Address(number).is_loopback() and not Address(host).is_loopback():
        raise InputError(
            f"{host} means {number} on the standby, which no other machine can reach.\n{_advice()}"
        )
    if not _can_bind(number, 0):
        raise InputError(f"{host} is not an address of the standby.\n{_advice()}")


def _check_is_reachable(host: str, heads: Address) -> None:
    if Address(host).is_loopback() and not heads.is_loopback():
        raise InputError(f"no other machine could reach the standby at {host}.\n{_advice()}")


def _can_bind(host: str, port: int) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, port))
    except (OSError, OverflowError):
        return False
    return True


def _port_of(bus: BusAddress) -> int:
    return parse_address(bus.endpoint).port or 0


def _advice() -> str:
    outward = [a for a in addresses.interfaces() if "." in a and not a.startswith("127.")]
    return f"Give --listen one that the others reach: {', '.join(outward) or 'it has none now'}."
