"""The epoch under which a home is the head. See messages/epochs.py.

A head has two files. `head-epoch.json` has its own epoch, and `epoch.json` has the newest that any
of the home's processes has heard of. The head is **fenced** when the second is newer and names
another machine. `step_down.py` then makes the home a member of that one.
"""

import hashlib
import os
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from gpubus.bus.headship import PREDECESSORS_KEPT, Headship, is_genuine, proven
from gpubus.bus.scout import Scout
from gpubus.home.addresses import parse_address
from gpubus.home.epoch_file import (
    EpochFile,
    HeadEpoch,
    head_epoch_path,
    read_head_epoch,
    step_down_path,
)
from gpubus.home.files import locked, read_record, write_record
from gpubus.home.keys import KeyPair, read_key
from gpubus.home.machine import machine_id, now_s
from gpubus.home.network import Network, own_network, roster_of
from gpubus.home.paths import Home
from gpubus.messages.epochs import Epoch, Whereabouts
from gpubus.messages.members import SCHEDULER, BusAddress, Member, bus_name

CONNECT_S = 1.5
ANSWER_S = 3.0


def main_bus(network: Network) -> BusAddress:
    """Return the address of a head's bus for the scheduler's VLAN."""
    return network.bus(network.member(SCHEDULER).vlans[0])


def read_headship(home: Home) -> Headship | None:
    """Return the home's claim to be the head, or None if it is no head. Nothing is written."""
    network = own_network(home)
    if network is None or network.cluster or not home.node_key(SCHEDULER).exists():
        return None
    saved = read_head_epoch(home)
    headship = Headship(saved.epoch, main_bus(network), _secret(home), saved.predecessors)
    headship.hear(EpochFile.of_nodes(home, network.cluster_id()).read().epoch)
    return headship


def claim_headship(home: Home) -> Headship | None:
    """Like `read_headship`, but the epoch is first brought up to date with the home's addresses."""
    with locked(home.run / "head-epoch.lock"):
        headship = read_headship(home)
        if headship is None or headship.successor:
            return headship
        network = read_record(home.network, Network)
        epoch = headship.epoch._replace(buses=network.buses, place=_place(home))
        if _has_moved(headship.epoch, epoch):
            epoch = epoch._replace(moves=epoch.moves + 1)
        headship.epoch = proven(epoch, _secret(home))
        saved = read_head_epoch(home)
        if saved.epoch != headship.epoch:
            write_record(head_epoch_path(home), saved._replace(epoch=headship.epoch))
        keep_newer_epoch(home, headship.epoch)
        return headship


def keep_newer_epoch(home: Home, epoch: Epoch) -> bool:
    """Save a genuine epoch that a head has heard of. Return False if it could not be saved."""
    file = EpochFile.of_nodes(home, read_record(home.network, Network).cluster_id())
    return not epoch.is_newer_than(file.read().epoch) or file.keep(Whereabouts(epoch=epoch))


def keep_predecessors(home: Home, predecessors: tuple[BusAddress, ...]) -> None:
    with locked(home.run / "head-epoch.lock"):
        saved = read_head_epoch(home)
        write_record(head_epoch_path(home), saved._replace(predecessors=predecessors))


def begin_epoch(
    home: Home,
    *,
    draft: Home | None = None,
    after: int = 0,
    predecessor: BusAddress | None = None,
) -> Epoch:
    """Make `home` the head of a new epoch, at the addresses that its `network.json` now has.

    The epoch's number is above `after`, and above any that the home or its copy of the head knows.
    The services must not be running. With `draft`, the head's files are there, to be installed in
    `home` afterwards.
    """
    head = draft or home
    network = read_record(head.network, Network)
    secret = _secret(head)
    saved = read_head_epoch(head)
    heard = EpochFile.of_user(home, network.cluster_id()).read().epoch
    earlier = [heard, saved.epoch] if is_genuine(heard, secret) else [saved.epoch]
    epoch = Epoch(
        number=max(after, *(each.number for each in earlier)) + 1,
        began_at=now_s(),
        buses=network.buses,
        place=_place(home),
    )
    ours = main_bus(network)
    former = [predecessor, *(bus for each in earlier for bus in each.buses), *saved.predecessors]
    predecessors = _others_like(ours, filter(None, former))[:PREDECESSORS_KEPT]
    record = HeadEpoch(epoch=proven(epoch, secret), predecessors=tuple(predecessors))
    if draft is None:
        step_down_path(home).unlink(missing_ok=True)
    write_record(head_epoch_path(head), record)
    return record.epoch


def ask_at(address: BusAddress, member: Member, keys: KeyPair, show: Epoch | None) -> Scout | None:
    """Return a scout with what the cluster's bus at `address` said, or None if none is there.

    This blocks for a few seconds at most, and hardly at all where nothing listens.
    """
    try:
        host, port = parse_address(address.endpoint)
        socket.create_connection((host, port), CONNECT_S).close()
    except OSError:
        return None
    with closing(Scout(address, member, keys, show)) as scout:
        return scout if scout.wait(ANSWER_S) else None


def answering_head(copy: Home, home: Home) -> BusAddress | None:
    """Return where a head of this copy's cluster is alive, if one is. Nobody is fenced by asking.

    The places tried are the copy's own, its standby's, and those that `home` has heard of. So call
    this once any head in `home` has been stopped.
    """
    network = read_record(copy.network, Network)
    standby = roster_of(copy, bus_name(main_bus(network).vlan)).standby
    heard = EpochFile.of_user(home, network.cluster_id()).read()
    others = (*(standby.buses if standby else ()), *heard.epoch.buses, *heard.standby)
    scheduler = network.member(SCHEDULER)
    keys = read_key(copy.node_key(SCHEDULER))
    # Any of a head's buses will do, since this machine may be on only one of its networks.
    addresses = dict.fromkeys((*network.buses, *others))
    with ThreadPoolExecutor(len(addresses)) as pool:
        scouts = pool.map(lambda address: ask_at(address, scheduler, keys, None), addresses)
        return next((scout.address for scout in scouts if scout), None)


def _others_like(ours: BusAddress, buses: Iterable[BusAddress]) -> list[BusAddress]:
    """Return the other addresses among `buses` that are for our bus's VLAN, each once."""
    by_endpoint = {bus.endpoint: bus for bus in buses if bus.vlan == ours.vlan}
    return [bus for endpoint, bus in by_endpoint.items() if endpoint != ours.endpoint]


def _has_moved(before: Epoch, after: Epoch) -> bool:
    """Return whether a bus could be left at an old address. A bus always listens on loopback."""
    if before.place not in ("", after.place):
        return True
    endpoints = {bus.vlan: bus.endpoint for bus in after.buses}
    return any(
        endpoints.get(bus.vlan, bus.endpoint) != bus.endpoint
        for bus in before.buses
        if not parse_address(bus.endpoint).is_loopback()
    )


def _secret(home: Home) -> str:
    return read_key(home.node_key(SCHEDULER)).secret


def _place(home: Home) -> str:
    place = os.fsencode(f"{machine_id()}:{os.path.realpath(home.state)}")
    return hashlib.sha256(place).hexdigest()[:16]
