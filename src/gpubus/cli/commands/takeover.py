"""`takeover`: makes this standby the head, once the head is dead."""

import argparse
import time
from contextlib import closing

from gpubus.api.connection.blocking import Session
from gpubus.bus.calls import call
from gpubus.cli.arguments import checked
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.cluster.local.control_lock import control_lock
from gpubus.cluster.local.head_epoch import main_bus
from gpubus.cluster.takeover.promote import take_over
from gpubus.home.addresses import Address, parse_address
from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.network import credentials, has_joined
from gpubus.home.paths import Home
from gpubus.messages.asking import HostList, ListHosts
from gpubus.messages.hosts import HostView
from gpubus.messages.members import SCHEDULER
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.recovery_text import recovery_lines

RECOVERY_WITHIN_S = 60.0
MAX_EPOCH = 10**9
_RELEASES_THAT_STAY = ("0.1.", "0.2.", "0.3.")


def define_takeover(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Make this standby the head, from its copy. It is refused while the head answers.\n"
        "Running jobs go on, and members find the new head by themselves."
    )
    parser.add_argument(
        "--listen",
        type=checked(parse_address),
        metavar="ADDR",
        help="listen here, and not where members were told; each then needs `gpubus join --head`",
    )
    parser.add_argument(
        "--after-epoch",
        type=checked(_epoch_number),
        metavar="N",
        help="begin an epoch above N, even on the head; `gpubus join --head` says when that is due",
    )
    return _takeover


def _epoch_number(text: object) -> int:
    digits = str(text)
    if not (digits.isascii() and digits.isdigit() and len(digits) < len(str(MAX_EPOCH))):
        raise InputError(f"{text!r} is not an epoch's number.\nGive a whole number, such as 2.")
    return int(digits)


def _takeover(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    with control_lock(home):
        take_over(home, say, arguments.listen, arguments.after_epoch)
    if has_joined(home):
        raise GpubusError("another head has a newer epoch, so this home has become its member.")
    mine = credentials(home)
    address = parse_address(main_bus(mine.network).endpoint)
    say(
        f"this machine is the head, at {address}, in epoch {read_head_epoch(home).epoch.number}. "
        f"You are its admin, {mine.member.name}."
    )
    with closing(Session(mine)) as session:
        listing = _listing_once_recovered(session)
    for line in recovery_lines(listing.recovery) if listing.recovery else ():
        say(line)
    if too_old := _hosts_that_cannot_follow(listing):
        say(_advice_for_old_hosts(too_old, address))
    say(f"a member that does not find this head can be told: gpubus join --head {address}")
    say("the cluster has no standby now. Name one: gpubus standby HOST")
    return 0


def _listing_once_recovered(session: Session) -> HostList:
    """Return the hosts, once the scheduler has heard from them all or has stopped waiting."""
    deadline_s = time.monotonic() + RECOVERY_WITHIN_S
    has_said_so = False
    while True:
        listing = session.run(call(session.core, SCHEDULER, ListHosts(), HostList))
        if not (listing.recovery and listing.recovery.is_asking) or time.monotonic() > deadline_s:
            return listing
        if not has_said_so:
            say("asking the hosts what they ran...")
            has_said_so = True
        time.sleep(0.2)


def _hosts_that_cannot_follow(listing: HostList) -> list[str]:
    """Return the hosts of an older release, or behind a router of one, that have not come.

    An old host that has come is behind a router, which follows the head for it.
    """
    keeps_no_history = listing.recovery.too_old if listing.recovery else ()

    def is_too_old(host: HostView) -> bool:
        is_an_old_release = not host.version or host.version.startswith(_RELEASES_THAT_STAY)
        return is_an_old_release or host.name in keeps_no_history

    return [host.name for host in listing.hosts if host.state == "silent" and is_too_old(host)]


def _advice_for_old_hosts(names: list[str], address: Address) -> str:
    return (
        f"too old to follow this head, or to refuse the old one: {', '.join(names)}.\n"
        "Keep the old head switched off until you have upgraded each, or the router that it is "
        f"behind, and run there: gpubus join --head {address}"
    )
