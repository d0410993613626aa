"""Gives a home's nodes the keys and ports that they need."""

from collections.abc import Sequence

from gpubus.cluster.local.listen_address import bus_address
from gpubus.cluster.local.lost_files import expect_new_databases
from gpubus.cluster.local.nodes import ROLES, Node, login_name
from gpubus.home.addresses import LOOPBACK, Address, parse_address
from gpubus.home.files import locked, read_record, write_record
from gpubus.home.keys import ensure_key
from gpubus.home.network import Network, own_network, roster_of
from gpubus.home.paths import Home
from gpubus.home.settings import NodeSettings, Settings
from gpubus.messages.members import BUS, BusAddress, Member, bus_name
from gpubus.model.errors import InputError


def listen_address(settings: NodeSettings, vlan: int) -> Address:
    """Return where the settings have the bus of `vlan` listen. The default is loopback."""
    buses = settings.bus if isinstance(settings, Settings) else ()
    return next((bus.listen for bus in buses if bus.vlan == vlan), Address(LOOPBACK))


def provision(home: Home, settings: NodeSettings, nodes: Sequence[Node]) -> None:
    """Make the keys, ports and network file that `nodes` lack, and keep those that exist.

    A home that has joined a cluster got all of these from the head, so its settings are only
    checked.
    """
    with locked(home.run / "provision.lock"):
        old = own_network(home)
        joined = isinstance(settings, Settings) and settings.joined
        if old and joined != bool(old.cluster):
            fact = "has joined another's cluster" if old.cluster else "is the head of its own"
            raise InputError(f"{home.settings} is wrong about `joined`: this home {fact}.")
        if joined:
            _check_joined_settings(
                home, settings, nodes, old or Network(user="", buses=(), members=())
            )
            return
        if isinstance(settings, Settings):  # A scenario's home lasts for one run.
            expect_new_databases(home)
        network = _head_network(home, settings, nodes, old)
        if old and old.buses:
            _check_head_settings(home, network, old)
        if network != old:
            write_record(home.network, network)
        _share_with_other_machines(home, network)


def _head_network(
    home: Home, settings: NodeSettings, nodes: Sequence[Node], old: Network | None
) -> Network:
    """Return the head's own buses and members, with the addresses of `old` where it has them."""
    before = {bus.vlan: bus for bus in old.buses} if old else {}
    buses: list[BusAddress] = []
    members = []
    store = None
    for node in nodes:
        key = ensure_key(home.node_key(node.name)).public
        if node.role == "bus":
            (vlan,) = node.vlans
            listen = listen_address(settings, vlan)
            taken = [*before.values(), *buses]
            buses.append(bus_address(vlan, key, listen, before.get(vlan), taken))
        elif node.role == "store":
            store = Member(name=node.name, role="store", vlans=node.vlans, key=key)
        else:
            role = ROLES.get(node.role, "user")
            members.append(Member(name=node.name, role=role, vlans=node.vlans, key=key))
    user = old.user if old else _user_name(nodes)
    if any(node.name == user for node in nodes):
        raise InputError(f"the name {user} is this cluster's user.\nGive the node another.")
    admin = Member(
        name=user,
        role="admin",
        vlans=(settings.scheduler.vlan,),
        key=ensure_key(home.user_key).public,
    )
    return Network(user=user, buses=tuple(buses), members=(*members, admin), store=store)


def _check_head_settings(home: Home, network: Network, old: Network) -> None:
    """Refuse settings that clash with a member who has joined, or that would cut one off."""
    roster = roster_of(home, bus_name(old.member(old.user).vlans[0]))
    ours = {member.name for member in network.members if member.role != "admin"}
    vlans = {bus.vlan for bus in network.buses}
    elsewhere = {bus.vlan: bus.router for bus in roster.buses if bus.router}
    for vlan in vlans & elsewhere.keys():
        raise InputError(f"VLAN {vlan} has its bus on {elsewhere[vlan]}.\nChoose another id.")
    for member in (member for member in roster.members if member.joined):
        if member.name in ours:
            raise InputError(
                f"{home.settings}: the name {member.name} is taken by a member who joined."
            )
        for vlan in {bus.vlan for bus in old.buses}.intersection(member.vlans) - vlans:
            raise InputError(
                f"{home.settings} leaves out VLAN {vlan}, which {member.name} is on.\n"
                f"Keep it, or first run: gpubus revoke {member.name}"
            )


def _check_joined_settings(
    home: Home, settings: NodeSettings, nodes: Sequence[Node], network: Network
) -> None:
    """Refuse nodes that the head does not know of, since it decides who is on which VLAN."""
    known = {(member.role, member.name, member.vlans) for member in network.members}
    for node in nodes:
        if node.role in ("host", "router") and (node.role, node.name, node.vlans) not in known:
            raise InputError(
                f"{home.settings}: this home has not joined as the {node.role} {node.name} on VLAN "
                f"{', '.join(map(str, node.vlans))}.\nUndo the edit, or join with a token for that."
            )
        if node.role == "bus":
            (vlan,) = node.vlans
            bus = next((bus for bus in network.buses if bus.vlan == vlan and bus.router), None)
            listen = listen_address(settings, vlan)
            wanted = bus_address(vlan, bus.key, listen, bus, ()) if bus else None
            if not bus or wanted not in (bus, bus._replace(router=None)):
                raise InputError(
                    f"{home.settings}: the head has not been told of this [[bus]].\n"
                    f"Run: gpubus vlan add {vlan} --listen {listen}"
                )


def _share_with_other_machines(home: Home, network: Network) -> None:
    """Write the admin's membership, so that it works wherever their config folder is mounted."""
    admin = network.member(network.user)
    bus = network.bus(admin.vlans[0])
    if home.identity == home.state or parse_address(bus.endpoint).is_loopback():
        return
    old = read_record(home.membership, Network) if home.membership.exists() else None
    membership = Network(
        user=admin.name, buses=(bus,), members=(admin,), cluster=network.cluster_id()
    )
    if old != membership and not (old and old.members[0].joined):
        write_record(home.membership, membership)


def _user_name(nodes: Sequence[Node]) -> str:
    """Return the admin's name as a member: their login, unless a node or a bus could have it."""
    name = login_name()
    taken = name.rstrip("0123456789") == BUS or any(node.name == name for node in nodes)
    return f"{name}-user" if taken else name
