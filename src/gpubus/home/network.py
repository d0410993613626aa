"""The network as a home knows it: where each bus listens, and who the members are."""

from typing import NamedTuple

from gpubus.home.files import read_record
from gpubus.home.keys import KeyPair, read_key
from gpubus.home.paths import Home
from gpubus.messages.members import Member
from gpubus.model.errors import GpubusError


class BusAddress(NamedTuple):
    vlan: int
    endpoint: str  # For ports.
    publish_endpoint: str  # For subscribers.
    key: str


class Network(NamedTuple):
    user: str  # The member that this home's owner is.
    buses: tuple[BusAddress, ...]
    members: tuple[Member, ...]

    def bus(self, vlan: int) -> BusAddress:
        return next(bus for bus in self.buses if bus.vlan == vlan)

    def member(self, name: str) -> Member:
        for member in self.members:
            if member.name == name:
                return member
        raise GpubusError(f"{name} is not a member of this cluster.\nRun `gpubus restart`.")


class Credentials(NamedTuple):
    """All that one member needs to open a port."""

    network: Network
    member: Member
    keys: KeyPair


def credentials(home: Home, name: str | None = None) -> Credentials:
    """Those of the named member, or of the home's owner."""
    network = read_record(home.network, Network)
    member = network.member(name or network.user)
    path = home.user_key if member.name == network.user else home.node_key(member.name)
    return Credentials(network, member, read_key(path))


def bus_name(vlan: int) -> str:
    return f"bus{vlan}"
