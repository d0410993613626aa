"""`invite`: prints a token that lets one host, user or router join the cluster."""

import argparse

from gpubus.api.connection.locate import require_current_services
from gpubus.cli.arguments import add_json, checked
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.tables import print_json
from gpubus.cli.terminal import say
from gpubus.cluster.boot import lifecycle
from gpubus.cluster.local import control
from gpubus.cluster.local.control_lock import control_lock
from gpubus.cluster.local.listen_address import check_is_local
from gpubus.cluster.local.settings_file import Draft, Flags
from gpubus.cluster.membership import invite
from gpubus.home.addresses import Address, parse_address
from gpubus.home.paths import Home
from gpubus.home.settings import account_name
from gpubus.home.tables import interval, node_name, vlan_id
from gpubus.messages.members import Member, Role, bus_name
from gpubus.model.errors import InputError
from gpubus.model.units import format_duration
from gpubus.services.host.accounts.exposure import exposures

_KINDS: tuple[Role, ...] = ("host", "user", "router")


def define_invite(parser: argparse.ArgumentParser) -> Action:
    parser.usage = "%(prog)s (--host | --user | --router) NAME [OPTIONS]"
    add = parser.add_argument
    kind = parser.add_mutually_exclusive_group(required=True)
    kind.add_argument("--host", action="store_true", help="a machine that runs jobs")
    kind.add_argument("--user", action="store_true", help="a person, from one machine or account")
    kind.add_argument("--router", action="store_true", help="a machine that is on two networks")
    add("name", type=checked(node_name), metavar="NAME", help="its name in the cluster")
    add(
        "--vlan",
        type=checked(vlan_id),
        action="append",
        default=[],
        metavar="ID",
        help="the VLAN whose bus it can reach (default: the head's); repeatable for a router",
    )
    add(
        "--account",
        type=checked(account_name),
        metavar="LOGIN",
        help="the Unix account under which root hosts run this user's jobs",
    )
    add(
        "--expires",
        type=checked(interval),
        default=invite.EXPIRES_S,
        metavar="T",
        help="how long the token is good for (default 1d)",
    )
    add(
        "--listen",
        type=checked(parse_address),
        metavar="ADDR",
        help="first let other machines reach this one there, as `gpubus up --listen` does",
    )
    add_json(parser)
    return _invite


def _invite(arguments: argparse.Namespace) -> int:
    role = next(kind for kind in _KINDS if getattr(arguments, kind))
    if arguments.account and role != "user":
        raise InputError("--account goes only with --user.")
    member = Member(
        name=arguments.name,
        role=role,
        vlans=tuple(dict.fromkeys(arguments.vlan)),
        key="",
        account=arguments.account,
    )
    if arguments.listen and arguments.vlan:
        raise InputError(
            "--listen is for the head's own VLAN, so it does not go with --vlan.\n"
            f"Where that bus runs, use: gpubus vlan add {arguments.vlan[0]} --listen ADDRESS"
        )
    if arguments.listen:
        _listen(Home.locate(), arguments.listen)
    with connect(start=True) as session:
        require_current_services(Home.locate())
        token, expires_at, listing = invite.invite(session, member, arguments.expires)
    if arguments.json:
        fields = {"name": token.name, "role": token.role, "vlan": token.vlan}
        print_json({"token": token.text(), **fields, "expires_at": expires_at})
    else:
        print(token.text(), flush=True)
    where = "as that user" if role == "user" else "on that machine"
    within = format_duration(arguments.expires)
    say(f"run `gpubus join TOKEN` {where}. It works once, within {within}.")
    if others := listing.roster.named(token.name):
        say(f"{token.name} is a member already: this adds a key, as {others[0].role}.")
    if parse_address(token.endpoint).is_loopback() and not arguments.listen:
        say("it works on this machine only. For others, first run: gpubus up --listen ADDRESS")
    if bus_name(token.vlan) in listing.behind:
        say(f"the bus of VLAN {token.vlan} does not answer. The token works once it is back.")
    if role == "user":
        for sentence in exposures(Home.locate(), expects_users=True):
            say(sentence)
    return 0


def _listen(home: Home, address: Address) -> None:
    """Have the head listen at this address, as `gpubus up --listen` does."""
    with control_lock(home):
        draft = Draft(home).apply(Flags(listen=address))
        check_is_local(address)
        control.configure(home, draft)
        lifecycle.bring_up(home, say)
