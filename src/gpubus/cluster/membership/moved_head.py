"""`gpubus join --head`: points a member's home at a head that has moved.

No token is needed. Only the cluster's own bus has the key that the home already expects, and the
bus knows the home's key in turn.
"""

from gpubus.bus.follower import Follower
from gpubus.bus.scout import Scout
from gpubus.cluster.local.head_epoch import ask_at, keep_newer_epoch, main_bus, read_headship
from gpubus.home.addresses import Address, parse_address
from gpubus.home.files import read_record
from gpubus.home.keys import read_key
from gpubus.home.network import Credentials, Network, credentials, has_joined, own_network
from gpubus.home.paths import Home
from gpubus.messages.epochs import Whereabouts
from gpubus.messages.members import SCHEDULER, BusAddress
from gpubus.model.errors import GpubusError, InputError, Unreachable


def follow_head(home: Home, head: Address) -> Whereabouts:
    """Check that the home's cluster has its head at this address, and save the address."""
    if not has_joined(home):
        fact = "has not joined a cluster"
        if home.network.exists():
            fact = f"is a head itself, no newer head of its cluster answers at {head}"
        raise InputError(
            f"this home {fact}, and --head alone is for a member whose head has moved.\n"
            "To join a cluster, give a token: gpubus join TOKEN"
        )
    network = own_network(home)
    names: list[str | None] = [member.name for member in network.members] if network else []
    if home.membership.exists():
        names.append(None)  # The home's own user.
    members = [credentials(home, name) for name in names]
    on_the_heads_buses = [mine for mine in members if _heads_buses(mine)]
    if not on_the_heads_buses:
        raise InputError(
            "this home reaches the head through a router, so it needs no new address.\n"
            "Run this on that router's machine."
        )
    failures = []
    for mine in on_the_heads_buses:
        try:
            known = _ask(mine, head)
        except Unreachable as failure:  # Another of the home's keys may be for that bus's VLAN.
            failures.append(failure)
            continue
        for each in members:
            file = each.epoch_file
            if file and file.cluster == mine.network.cluster and not file.keep(known):
                raise GpubusError(f"cannot write to {file.folders[0]}.\nMend that, and try again.")
        return known
    raise failures[0]


def fence_if_replaced(home: Home, head: Address) -> bool:
    """Fence a head's home if a newer head answers at this address, and return whether one does.

    After a plain `up` it would serve until the new head called, and might start a job again.
    """
    headship = read_headship(home)
    if headship is None:
        return False
    network = read_record(home.network, Network)
    ours = main_bus(network)
    port = head.port or parse_address(ours.endpoint).port
    assert port
    keys = read_key(home.node_key(SCHEDULER))
    scout = ask_at(_moved(ours, head.host, port), network.member(SCHEDULER), keys, None)
    if scout and scout.answer and scout.answer.epoch:
        headship.hear(scout.answer.epoch)
    if headship.successor is None:
        return False
    if not keep_newer_epoch(home, headship.successor):
        raise GpubusError(f"cannot write to {home.state}.\nMend that, and try again.")
    return True


def _moved(bus: BusAddress, host: str, port: int) -> BusAddress:
    return bus._replace(
        endpoint=Address(host, port).endpoint(),
        publish_endpoint=Address(host, port + 1).endpoint(),
    )


def _heads_buses(mine: Credentials) -> list[BusAddress]:
    """Return the head's buses that the member is on, at the addresses that it joined at."""
    buses = (mine.joined or mine.network).buses
    return [bus for bus in buses if bus.vlan in mine.member.vlans and not bus.router]


def _ask(mine: Credentials, head: Address) -> Whereabouts:
    """Return all that the member knows once the bus at `head` has answered it."""
    for bus in _heads_buses(mine):
        follower = Follower(bus, mine.whereabouts)
        known_ports = [parse_address(each.endpoint).port for each in follower.addresses()]
        for port in [head.port] if head.port else dict.fromkeys(filter(None, known_ports)):
            address = _moved(bus, head.host, port)
            # The epoch is not shown: a person who names an older head does not mean to fence it.
            if scout := ask_at(address, mine.member, mine.keys, None):
                former = follower.epoch_to_show()
                known = _learn(follower, scout, mine.member.name)
                if former:  # So that the new head knows where to fence the one before it.
                    ask_at(address, mine.member, mine.keys, former)
                return known
    raise Unreachable(
        f"no bus of this home's cluster answers at {head}, so nothing was changed.\n"
        "Give the address and the port that `gpubus status` shows on the new head."
    )


def _learn(follower: Follower, scout: Scout, name: str) -> Whereabouts:
    address = parse_address(scout.address.endpoint)
    if scout.answer is None:
        raise Unreachable(
            f"the head at {address} does not know the key of {name}. It was revoked, or joined "
            "after that head's copy was made.\nAsk the admin for a new invitation."
        )
    newest = follower.known.epoch
    if not follower.accepts(scout.answer, scout.address):
        there = parse_address(follower.first_address().endpoint)
        raise GpubusError(
            f"the head at {address} is of an older epoch than the one at {there}, so nothing was "
            f"changed.\nIf the one at {there} is gone for good, run this at {address.host}, and "
            f"then try again: gpubus takeover --after-epoch {newest.number}"
        )
    follower.learn(scout.answer, scout.address)
    return follower.known
