"""The network as a home knows it: where each bus listens, and who the members are.

The **head** is the home that runs the scheduler, and its `network.json` names every node that it
runs. Any other home has joined, and knows only its own nodes, its user and their buses. Its
files keep the addresses that it joined at, and `epoch.json` says where the head has moved since.
"""

from pathlib import Path
from typing import NamedTuple

from gpubus.home.epoch_file import EpochFile
from gpubus.home.files import read_record, write_record
from gpubus.home.keys import KeyPair, read_key
from gpubus.home.paths import Home
from gpubus.messages.epochs import Whereabouts
from gpubus.messages.members import SCHEDULER, BusAddress, Member, Roster
from gpubus.messages.records import Record
from gpubus.model.errors import GpubusError


class Network(Record, frozen=True, kw_only=True):
    """A home's `network.json`, or a joined user's `member.json`."""

    user: str  # The member that this home's owner is, if any.
    buses: tuple[BusAddress, ...]
    members: tuple[Member, ...]
    cluster: str = ""  # The scheduler's public key. Empty on the head.
    store: Member | None = None  # Not among `members`, since release 0.1 knows no such role.

    def everyone(self) -> tuple[Member, ...]:
        return (*self.members, self.store) if self.store else self.members

    def bus(self, vlan: int) -> BusAddress:
        return next(bus for bus in self.buses if bus.vlan == vlan)

    def member(self, name: str) -> Member:
        for member in self.everyone():
            if member.name == name:
                return member
        raise GpubusError(f"{name} is not a member of this cluster.\nRun `gpubus restart`.")

    def cluster_id(self) -> str:
        return self.cluster or self.member(SCHEDULER).key

    def following(self, whereabouts: Whereabouts) -> "Network":
        """Return a joined home's network, with each bus where it was last known to be."""
        if not self.cluster:
            return self
        return self._replace(buses=tuple(map(whereabouts.address_of, self.buses)))


class Credentials(NamedTuple):
    """All that one member needs to open a port."""

    network: Network
    member: Member
    keys: KeyPair
    lease: tuple[str, int] | None = None  # For a job's own key: its host, and its lease's number.
    # These three let a port follow the head when it moves.
    joined: Network | None = None  # As the home's file has it, with the addresses of that time.
    whereabouts: Whereabouts = Whereabouts()
    epoch_file: EpochFile | None = None


def own_network(home: Home) -> Network | None:
    """Return the network of this home's nodes, with each bus where it was last known to be."""
    if not home.network.exists():
        return None
    network = read_record(home.network, Network)
    if not network.cluster:
        return network
    return network.following(EpochFile.of_nodes(home, network.cluster).read())


def has_joined(home: Home) -> bool:
    """Return whether this home belongs to a cluster whose head is elsewhere."""
    if home.network.exists():
        return bool(read_record(home.network, Network).cluster)
    return home.membership.exists()


def credentials(home: Home, name: str | None = None) -> Credentials:
    """Return the credentials of the named node, or of the home's owner if no name is given."""
    if name is None and has_joined(home):
        return _as_a_member(home)
    network = read_record(home.network, Network)
    member = network.member(name or network.user)
    path = home.user_key if member.name == network.user else home.node_key(member.name)
    epoch_file = EpochFile.of_nodes(home, network.cluster_id())
    return _following(network, member, read_key(path), epoch_file)


def _as_a_member(home: Home) -> Credentials:
    """Return the credentials of a user who has joined from this machine."""
    if not home.membership.exists():
        raise GpubusError(
            "this machine serves a cluster, but you are not one of its users here.\n"
            "Ask the admin for `gpubus invite --user NAME`, and join with that token too."
        )
    network = read_record(home.membership, Network)
    member = network.member(network.user)
    epoch_file = EpochFile.of_user(home, network.cluster_id())
    return _following(network, member, read_key(own_key_file(home)), epoch_file)


def _following(network: Network, member: Member, keys: KeyPair, file: EpochFile) -> Credentials:
    whereabouts = file.read()
    return Credentials(
        network.following(whereabouts),
        member,
        keys,
        joined=network,
        whereabouts=whereabouts,
        epoch_file=file,
    )


def own_key_file(home: Home) -> Path:
    """Return the file with the key that this home's owner uses on the bus."""
    if not (has_joined(home) and home.membership.exists()):
        return home.user_key
    network = read_record(home.membership, Network)
    return home.member_key if network.member(network.user).joined else home.user_key


def roster_of(home: Home, keeper: str) -> Roster:
    """Return the roster that `keeper`, a bus or a router, was last sent.

    On the head, and before any roster has come, this home's own nodes are added to it.
    """
    path, network = home.roster(keeper), read_record(home.network, Network)
    roster = read_record(path, Roster) if path.exists() else Roster()
    if network.cluster and roster.version:
        return roster
    return roster.with_founders(network.everyone(), network.buses)


def keep_roster(home: Home, keeper: str, roster: Roster) -> None:
    """Save the roster that `keeper`, a bus or a router, has been sent."""
    write_record(home.roster(keeper), roster)
