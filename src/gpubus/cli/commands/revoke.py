"""`revoke`: cuts a member off from the cluster."""

import argparse

from gpubus.cli.arguments import checked
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.terminal import listed, say
from gpubus.cluster.membership import invite
from gpubus.home.tables import node_name
from gpubus.services.client import operations


def define_revoke(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Cut a member off at once, and withdraw any invitation of that name.\n"
        "A user's jobs are cancelled. A host's are lost, unless they have --failover."
    )
    parser.add_argument("name", type=checked(node_name), metavar="NAME")
    return _revoke


def _revoke(arguments: argparse.Namespace) -> int:
    with connect() as session:
        invite.require_admin(session, "revoke")
        standby = session.run(operations.list_members(session.core)).roster.standby
        listing = invite.revoke(session, arguments.name)
    ended = f" That ends {listed(listing.ended)}." if listing.ended else ""
    if listing.roster.named(arguments.name):
        say(f"{arguments.name} is revoked, but for the head's own key of that name.")
    else:
        say(f"{arguments.name} is revoked.{ended}")
    if listing.behind:
        say(f"not yet told, and told as soon as they are back: {', '.join(listing.behind)}.")
    if standby and standby.host == arguments.name:
        say(
            f"{standby.host} was the standby, and cannot now be told to delete the head's keys.\n"
            "Delete the folder `standby` in its home. Name another with: gpubus standby HOST"
        )
    elif standby and standby.host in listing.behind:
        say(
            f"the standby {standby.host} does not have this revocation yet.\n"
            f"If it takes over before it is back, revoke {arguments.name} again."
        )
    return 0
