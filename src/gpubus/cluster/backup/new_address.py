"""Chooses where the buses of a restored head listen."""

import socket

from gpubus.cluster.local.head_epoch import main_bus
from gpubus.cluster.local.listen_address import check_is_local, ports_of
from gpubus.cluster.local.nodes import nodes_of
from gpubus.cluster.local.provision import listen_address, provision
from gpubus.cluster.local.settings_file import Draft
from gpubus.home import addresses
from gpubus.home.addresses import LOOPBACK, WILDCARDS, Address, parse_address
from gpubus.home.files import read_record, write_durably, write_record
from gpubus.home.network import Network
from gpubus.home.paths import Home
from gpubus.home.settings import read_settings
from gpubus.messages.members import BusAddress
from gpubus.model.errors import InputError


def listen_addresses(head: Home, listen: Address | None) -> dict[int, Address]:
    """Return where each VLAN's bus is to listen, given the old head's files and `--listen`.

    A bus stays where it was if this machine has that address. If not, it moves to the address in
    `listen`, as the scheduler's bus always does. Each keeps its port unless `listen` names one.
    """
    if listen:
        check_is_local(listen)
    settings = read_settings(head.settings)
    network = read_record(head.network, Network)
    chosen = {}
    for bus in network.buses:
        old = parse_address(bus.endpoint)
        if listen and bus == main_bus(network):
            chosen[bus.vlan] = Address(listen.host, listen.port or old.port)
        elif _is_local(old.host):
            chosen[bus.vlan] = Address(listen_address(settings, bus.vlan).host, old.port)
        elif listen:
            chosen[bus.vlan] = Address(listen.host, old.port)
        else:
            raise InputError(
                f"the backup's head listened on {old}, which is not an address of this machine.\n"
                "Nothing was changed. Give this machine's: gpubus restore FILE --listen ADDRESS"
            )
    return chosen


def move_buses(draft: Home, listen: dict[int, Address]) -> None:
    """Save these addresses in a head's settings, and give its network their ports."""
    network = read_record(draft.network, Network)
    settings = Draft(draft)
    for bus in network.buses:
        wanted = listen[bus.vlan]
        if wanted != Address(listen_address(settings.before, bus.vlan).host, ports_of(bus)[0]):
            settings.table("bus", "vlan", bus.vlan)["listen"] = str(wanted)
    write_durably(draft.settings, settings.text())
    buses = tuple(_without_a_foreign_host(bus, listen[bus.vlan]) for bus in network.buses)
    write_record(draft.network, network._replace(buses=buses))
    edited = read_settings(draft.settings)
    provision(draft, edited, nodes_of(edited, draft.settings))


def _without_a_foreign_host(bus: BusAddress, listen: Address) -> BusAddress:
    """A bus that listens on every address goes on naming its old one, unless that is loopback."""
    old = parse_address(bus.endpoint)
    if listen.host not in WILDCARDS or _is_local(old.host):
        return bus
    return bus._replace(endpoint=Address(LOOPBACK, old.port).endpoint())


def _is_local(host: str) -> bool:
    try:
        numeric = addresses.numeric(host)
        with socket.socket(socket.AF_INET6 if ":" in numeric else socket.AF_INET) as probe:
            probe.bind((numeric, 0))
    except OSError:
        return False
    return True
