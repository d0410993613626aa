"""`serve`: one service in the foreground, as the supervisor and the Procfile start them."""

import argparse
from pathlib import Path

from gpubus.cli.main import Action
from gpubus.home.paths import Home, make_private
from gpubus.home.presence import SUPERVISOR

ROLES = ("bus", "scheduler", "host", "router", "client")


def define_serve(parser: argparse.ArgumentParser) -> Action:
    add = parser.add_argument
    add("role", choices=(*ROLES, SUPERVISOR), metavar="ROLE", help=", ".join(ROLES))
    add("--scenario", type=Path, metavar="FILE", help="a node of this scenario, not of gpubus.toml")
    add("--name", help="which node, when several have that role; a bus is named as in bus10")
    add("--quiet", action="store_true", help="log to the file only")
    return _serve


def _serve(arguments: argparse.Namespace) -> int:
    home, console = Home.locate(), not arguments.quiet
    make_private(home.state)
    if arguments.role == SUPERVISOR and not (arguments.scenario or arguments.name):
        from gpubus.cluster.supervisor import Supervisor

        Supervisor(home, console=console).run()
        return 0
    from gpubus.cluster.serve import serve_home, serve_scenario

    if arguments.scenario:
        serve_scenario(home, arguments.scenario, arguments.role, arguments.name, console=console)
    else:
        serve_home(home, arguments.role, arguments.name, console=console)
    return 0
