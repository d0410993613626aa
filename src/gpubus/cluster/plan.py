"""The nodes that some settings call for, and the keys and ports that they need."""

import contextlib
import getpass
import os
import random
import re
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpubus.home.files import locked, read_record, write_record
from gpubus.home.keys import ensure_key
from gpubus.home.network import BusAddress, Network, bus_name
from gpubus.home.paths import Home
from gpubus.home.settings import Settings
from gpubus.messages.members import BUS, SCHEDULER, Member, Role
from gpubus.model.errors import InputError

# Below the range that Linux draws from for outgoing connections, so a kept port stays free.
PORTS = range(15000, 32000)
ROLES: dict[str, Role] = {"scheduler": "scheduler", "host": "host", "router": "router"}


class Node(NamedTuple):
    role: str  # As `gpubus serve` takes it.
    name: str
    vlans: tuple[int, ...]


def nodes_of(settings: Settings, path: Path, clients: Sequence[Node] = ()) -> list[Node]:
    nodes = [
        Node("scheduler", SCHEDULER, (settings.scheduler.vlan,)),
        *(Node("router", router.name, router.vlans) for router in settings.router),
        *(Node("host", host.name, (host.vlan,)) for host in settings.host if host.enabled),
        *clients,
    ]
    vlans = sorted({vlan for node in nodes for vlan in node.vlans})
    nodes = [*(Node("bus", bus_name(vlan), (vlan,)) for vlan in vlans), *nodes]
    names = Counter([BUS, "supervisor", *(node.name for node in nodes)])
    for name, uses in names.items():
        if uses > 1:
            raise InputError(f"{path}: the name {name} is taken.\nGive each node one of its own.")
    _check_routes(nodes, path)
    return nodes


def _check_routes(nodes: list[Node], path: Path) -> None:
    reached = {vlan for node in nodes if node.role == "scheduler" for vlan in node.vlans}
    (first,) = reached
    routers = [node.vlans for node in nodes if node.role == "router"]
    for _ in routers:
        reached.update(*[vlans for vlans in routers if reached.intersection(vlans)])
    for node in nodes:
        if node.role != "bus" and node.vlans[0] not in reached:
            raise InputError(
                f"{path}: {node.name} is on VLAN {node.vlans[0]}, which no router joins to the "
                f"scheduler's.\nAdd a [[router]] with vlans = [{first}, {node.vlans[0]}]."
            )


def provision(home: Home, nodes: Sequence[Node]) -> None:
    """Makes whatever keys and ports are missing, and keeps those that exist."""
    with locked(home.run / "provision.lock"):
        old = read_record(home.network, Network) if home.network.exists() else None
        endpoints = (
            {bus.vlan: (bus.endpoint, bus.publish_endpoint) for bus in old.buses} if old else {}
        )
        buses, members = [], []
        for role, name, vlans in nodes:
            key = ensure_key(home.node_key(name)).public
            if role != "bus":
                members.append(Member(name, ROLES.get(role, "user"), vlans, key))
                continue
            if vlans[0] not in endpoints:
                endpoints[vlans[0]] = _free_endpoints(endpoints)
            buses.append(BusAddress(vlans[0], *endpoints[vlans[0]], key))
        user = old.user if old else _user_name(nodes)
        if any(node.name == user for node in nodes):
            raise InputError(f"the name {user} is this cluster's user.\nGive the node another.")
        vlans = next(node.vlans for node in nodes if node.role == "scheduler")
        members.append(Member(user, "admin", vlans, ensure_key(home.user_key).public))
        network = Network(user, tuple(buses), tuple(members))
        if network != old:
            write_record(home.network, network)


def _free_endpoints(taken: dict[int, tuple[str, str]]) -> tuple[str, str]:
    used = {endpoint for pair in taken.values() for endpoint in pair}
    found: list[str] = []
    while len(found) < 2:
        port = random.choice(PORTS)
        endpoint = f"tcp://127.0.0.1:{port}"
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            if endpoint not in used.union(found):
                found.append(endpoint)
    return found[0], found[1]


def login_name() -> str:
    try:
        return plain_name(getpass.getuser(), "user")
    except (KeyError, OSError):  # A container's uid may have no account.
        return f"uid{os.getuid()}"


def _user_name(nodes: Sequence[Node]) -> str:
    name = login_name()
    taken = name == BUS or any(node.name == name for node in nodes)
    return f"{name}-user" if taken else name


def plain_name(text: str, default: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", text)[:50] or default
