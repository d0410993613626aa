"""Rewrites a copy of the head for the machine that is about to become the head.

The two machines swap parts. This home's own hosts and routers become the head's own, with the keys
and the settings that they have. The old head's become joined members, so that they are let in if
that machine returns. Its routers also get successors here, since this machine now runs the buses
that they joined.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from itertools import count
from typing import Any, NamedTuple

from gpubus.cluster.local.head_epoch import begin_epoch, main_bus
from gpubus.cluster.local.listen_address import bus_address
from gpubus.cluster.local.settings_file import Draft
from gpubus.home.addresses import Address, parse_address
from gpubus.home.files import read_record, write_durably, write_record
from gpubus.home.keys import ensure_key, read_key
from gpubus.home.network import Network, keep_roster, own_network
from gpubus.home.paths import Home
from gpubus.messages.members import SCHEDULER, BusAddress, Member, Roster, bus_name
from gpubus.services.scheduler.journal.sqlite import Journal


class NewHead(NamedTuple):
    """What `adapt_to_this_machine` did."""

    left_behind: tuple[Member, ...]  # The old head's own hosts and routers.
    warnings: tuple[str, ...]  # Sentences about this home's services that had to change.


def adapt_to_this_machine(
    draft: Home,
    home: Home,
    listen: Mapping[int, Address],
    *,
    buses: Sequence[BusAddress] = (),
    roster: Roster | None = None,
    after_epoch: int = 0,
) -> NewHead:
    """Edit the copy in `draft`, which is to be installed in `home`, and begin its epoch.

    `listen` says where the buses listen, by VLAN. It must have the scheduler's, whose host the
    others use by default. `buses` are addresses that members have been told beforehand, and
    `roster` is one that may be newer than the copy's. Nothing in `home` is changed.
    """
    old = read_record(draft.network, Network)
    newest = _newest_roster(draft, roster)
    settings = _NewSettings(draft, home, old, newest)
    own_keys = {member.key for member in settings.own_nodes}
    left_behind = tuple(
        member._replace(joined=True)
        for member in newest.members
        if member.role in ("host", "router") and not member.joined and member.key not in own_keys
    )
    for member in old.members:
        if member.role in ("host", "router"):  # `home` has the keys of those that are its own.
            draft.node_key(member.name).unlink(missing_ok=True)
    settings.add_successors_of([member for member in left_behind if member.role == "router"])
    network = settings.write(listen, buses)

    with_old_nodes = newest._replace(
        version=newest.version + 1,
        members=(*newest.members, *left_behind),
        standby=None,
        standby_ended=newest.standby.since if newest.standby else newest.standby_ended,
    )
    _write_roster(draft, network, with_old_nodes.with_founders(network.everyone(), network.buses))
    begin_epoch(home, draft=draft, after=after_epoch, predecessor=main_bus(old))
    return NewHead(left_behind, tuple(settings.warnings))


def _newest_roster(draft: Home, other: Roster | None) -> Roster:
    with closing(Journal(draft.journal)) as journal:
        rosters = [journal.recover().roster]
    rosters += [read_record(path, Roster) for path in draft.roster("*").parent.glob("*.json")]
    old = read_record(draft.network, Network)
    newest = max([other, *rosters] if other else rosters, key=lambda each: each.version)
    return newest if newest.version else newest.with_founders(old.everyone(), old.buses)


def _write_roster(draft: Home, network: Network, roster: Roster) -> None:
    for path in draft.roster("*").parent.glob("*.json"):
        path.unlink()
    routers = [member.name for member in network.members if member.role == "router"]
    for keeper in (*(bus_name(bus.vlan) for bus in network.buses), *routers):
        keep_roster(draft, keeper, roster)
    with closing(Journal(draft.journal)) as journal:
        journal.commit([roster])


class _NewSettings:
    """The new head's `gpubus.toml` and `network.json`: the old head's, with this home's nodes."""

    def __init__(self, draft: Home, home: Home, old: Network, roster: Roster) -> None:
        self.warnings: list[str] = []
        self.own_nodes: list[Member] = []
        self._draft = draft
        self._old = old
        self._roster = roster
        self._main_vlan = old.member(SCHEDULER).vlans[0]
        self._settings = Draft(draft)
        self._old_routers = _plain_tables(self._settings, "router")
        for kind in ("host", "router", "bus"):
            self._settings.document.pop(kind, None)
        self._routers_buses: list[BusAddress] = []
        self._routers_listen: dict[int, Address] = {}
        own = own_network(home)
        if own and own.cluster == old.cluster_id():
            self._take_own_nodes(home, own)

    def add_successors_of(self, routers: Sequence[Member]) -> None:
        """Add a router with the VLANs and the rules of each of the old head's, and a new name."""
        taken = {member.name for member in (*self._roster.members, *self.own_nodes)}
        for router in routers:
            name = _free_name(router.name, taken)
            taken.add(name)
            vlans = tuple(vlan for vlan in router.vlans if vlan in self._vlans())
            table = self._old_routers.get(router.name, {})
            key = ensure_key(self._draft.node_key(name)).public
            self._add(router._replace(name=name, vlans=vlans, key=key), table)

    def write(self, listen: Mapping[int, Address], told: Sequence[BusAddress]) -> Network:
        known = {bus.vlan: bus for bus in (*told, *self._routers_buses)}
        buses: list[BusAddress] = []
        for vlan in sorted(self._vlans()):
            default = Address(listen[self._main_vlan].host)
            wanted = self._routers_listen.get(vlan) or listen.get(vlan, default)
            key = read_key(self._draft.node_key(bus_name(vlan))).public
            bus = bus_address(vlan, key, wanted, known.get(vlan), [*known.values(), *buses])
            buses.append(bus)
            bound = wanted._replace(port=parse_address(bus.endpoint).port)
            self._settings.table("bus", "vlan", vlan)["listen"] = str(bound)
        old = self._old
        in_order = sorted(self.own_nodes, key=lambda member: member.role != "router")
        members = (old.member(SCHEDULER), *in_order, old.member(old.user))
        network = old._replace(buses=tuple(buses), members=members)
        write_durably(self._draft.settings, self._settings.text())
        write_record(self._draft.network, network)
        return network

    def _vlans(self) -> set[int]:
        """Return the VLANs whose buses the new head runs."""
        return {bus.vlan for bus in (*self._old.buses, *self._routers_buses)}

    def _take_own_nodes(self, home: Home, own: Network) -> None:
        settings = Draft(home)
        self._routers_listen = {bus.vlan: bus.listen for bus in settings.before.bus}
        for vlan in self._routers_listen:
            self._routers_buses.append(own.bus(vlan))
            key_name = bus_name(vlan)
            write_record(self._draft.node_key(key_name), read_key(home.node_key(key_name)))
        for name, table in _plain_tables(settings, "router").items():
            self._take_router(own.member(name), table)
        for name, table in _plain_tables(settings, "host").items():
            self._take_host(own.member(name), table)
        if settings.before.runner:
            self.warnings.append(
                "a head has no runner, so this home's has stopped. To have one on this machine, "
                "join as a user with GPUBUS_HOME set to a new folder."
            )

    def _take_router(self, router: Member, table: dict[str, Any]) -> None:
        vlans = tuple(vlan for vlan in router.vlans if vlan in self._vlans())
        if left := sorted(set(router.vlans) - set(vlans)):
            self.warnings.append(
                f"{router.name} has left VLAN {', '.join(map(str, left))}, since a head's router "
                "joins only the head's own buses. Another router must take its place there."
            )
        self._add(router._replace(vlans=vlans), table)

    def _take_host(self, host: Member, table: dict[str, Any]) -> None:
        if host.vlans[0] not in self._vlans():
            self.warnings.append(
                f"{host.name} has moved from VLAN {host.vlans[0]} to VLAN {self._main_vlan}, since "
                "a head's host uses one of the head's own buses."
            )
            host = host._replace(vlans=(self._main_vlan,))
        self._add(host, table)

    def _add(self, member: Member, table: dict[str, Any]) -> None:
        if member.role == "router" and len(member.vlans) < 2:  # It would have nothing to join.
            return
        vlans = {"vlan": member.vlans[0]} if member.role == "host" else {"vlans": [*member.vlans]}
        new_table = self._settings.table(member.role, "name", member.name)
        new_table.update({**table, "name": member.name, **vlans})
        self.own_nodes.append(member._replace(joined=False, account=None))


def _plain_tables(settings: Draft, kind: str) -> dict[str, dict[str, Any]]:
    """Return the [[kind]] tables as plain values, by their names."""
    return {str(table["name"]): table for table in settings.document.unwrap().get(kind, [])}


def _free_name(name: str, taken: Collection[str]) -> str:
    stem = name[:60]
    return next(each for number in count(2) if (each := f"{stem}-{number}") not in taken)
