"""`join`: makes this home a member of the cluster that a token is for, or follows a moved head."""

import argparse
import sys

from gpubus.cli.arguments import add_emulate_gpus, checked
from gpubus.cli.at_boot import add_at_boot, at_boot
from gpubus.cli.main import Action
from gpubus.cli.service_summary import describe_services
from gpubus.cli.terminal import say
from gpubus.cluster.boot import lifecycle
from gpubus.cluster.local import control
from gpubus.cluster.local.control_lock import control_lock
from gpubus.cluster.local.settings_file import Draft
from gpubus.cluster.local.step_down import step_down_if_fenced
from gpubus.cluster.membership import join
from gpubus.cluster.membership.moved_head import fence_if_replaced, follow_head
from gpubus.cluster.membership.tokens import MAX_CHARS, parse_token
from gpubus.home.addresses import parse_address
from gpubus.home.paths import Home
from gpubus.home.presence import SUPERVISOR, running
from gpubus.messages.members import PEOPLE
from gpubus.model.errors import InputError
from gpubus.services.host.accounts.exposure import exposures


def define_join(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument(
        "token", nargs="?", metavar="TOKEN", help="from `gpubus invite`; - reads it from stdin"
    )
    parser.add_argument(
        "--head",
        type=checked(parse_address),
        metavar="ADDR",
        help="the head has moved to this HOST:PORT; a home that has joined needs no token for this",
    )
    add_emulate_gpus(parser)
    add_at_boot(parser)
    return _join


def _join(arguments: argparse.Namespace) -> int:
    if arguments.token is None:
        return _follow_the_head(arguments)
    token = parse_token(
        sys.stdin.read(MAX_CHARS + 1) if arguments.token == "-" else arguments.token
    )
    if head := arguments.head:
        port = head.port or parse_address(token.endpoint).port
        token = token._replace(endpoint=head._replace(port=port).endpoint())
    home = Home.locate()
    with control_lock(home):
        member, set_aside = join.join(home, token, arguments.emulate_gpus)
        say(f"joined as the {member.role} {member.name}, on VLAN {member.vlans[0]}.")
        if set_aside:
            say(f"this home's earlier cluster is kept: it opens with GPUBUS_HOME={set_aside}")
        join.arrange_runner(home)
        has_services = control.configure(home, Draft(home))
        with at_boot(home, arguments.at_boot, has_services=has_services):
            if has_services:
                lifecycle.restart(home, say)
    if has_services:
        describe_services(home)
    if member.role == "host":
        for sentence in exposures(home):
            say(sentence)
    if member.role in PEOPLE:
        say("try it: gpubus run -- python train.py")
    return 0


def _follow_the_head(arguments: argparse.Namespace) -> int:
    if arguments.head is None:
        raise InputError(
            "give the TOKEN that `gpubus invite` printed.\n"
            "If this home has joined already and its head has moved, give --head ADDRESS:PORT."
        )
    if arguments.emulate_gpus is not None or arguments.at_boot is not None:
        raise InputError("with no token, --head takes no other option.\nGive those to `gpubus up`.")
    home = Home.locate()
    with control_lock(home):
        if was_the_head := fence_if_replaced(home, arguments.head):
            lifecycle.stop(home)
            say(step_down_if_fenced(home) or "this home is no longer the head.")
        epoch = follow_head(home, arguments.head).epoch
        say(f"this home now follows the head at {arguments.head}, in epoch {epoch.number}.")
        # Running services may be of a release that does not follow.
        if running(home, SUPERVISOR) or (was_the_head and control.configure(home, Draft(home))):
            lifecycle.restart(home, say)
            describe_services(home)
    return 0
