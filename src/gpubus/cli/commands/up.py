"""`up`: saves the given settings, and starts this home's services."""

import argparse
import os

from gpubus.cli.arguments import add_emulate_gpus, checked
from gpubus.cli.at_boot import add_at_boot, at_boot, set_at_boot
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.cluster.local.control_lock import control_lock
from gpubus.cluster.local.early_start import started_early
from gpubus.home.addresses import parse_address
from gpubus.home.network import has_joined
from gpubus.home.paths import Home
from gpubus.home.presence import SUPERVISOR, running
from gpubus.home.sharing import mark_as_shared
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from gpubus.model.errors import GpubusError


def define_up(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Start this home's services, and return when they are ready.\n"
        "The options, as far as --placement, are saved in the home's gpubus.toml."
    )
    add = parser.add_argument
    add_emulate_gpus(parser)
    add("--host", action=argparse.BooleanOptionalAction, help="run jobs on this machine, or not")
    add(
        "--listen",
        type=checked(parse_address),
        metavar="ADDR",
        help="let other machines join, at this address of this one: HOST or HOST:PORT",
    )
    add(
        "--shared-path",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder that hosts mount, so that jobs in it run in place on them all; repeatable",
    )
    add("--queue", choices=QUEUE_ORDERS, help="which job goes first")
    add("--placement", choices=PLACEMENTS, help="which host gets it")
    add("--foreground", action="store_true", help="stay, and log to the terminal, until Ctrl-C")
    add_at_boot(parser)
    add(
        "--replace-lost",
        action="store_true",
        help="make anew a key, journal or Store that this head has lost, and has no backup of",
    )
    return _up


def _up(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    with control_lock(home), started_early(home, wanted=not arguments.foreground) as early:
        # Not at the top: by now the supervisor is loading its own code, on another core.
        from gpubus.cli.service_summary import describe_services
        from gpubus.cluster.boot import lifecycle

        if arguments.foreground and running(home, SUPERVISOR):
            raise GpubusError("the cluster is already running.\nStop it first: gpubus down")
        if arguments.replace_lost:
            from gpubus.cluster.backup.replace_lost import replace_lost_files

            say(replace_lost_files(home))
        has_services = _save_settings(home, arguments)
        if not has_services:
            say("this home only submits jobs, so it has no service to start.")
            with at_boot(home, arguments.at_boot, has_services=False):
                lifecycle.stop(home)
            return 0
        if arguments.foreground:
            from gpubus.cluster.local.supervisor import Supervisor

            if arguments.at_boot is not None:
                set_at_boot(home, arguments.at_boot)
            supervisor = Supervisor(home, console=True)
        else:
            with at_boot(home, arguments.at_boot):
                lifecycle.bring_up(home, say, early)
    if arguments.foreground:  # The home's lock is free again, so that `down` can work.
        _warn_of_exposures(home)
        supervisor.run()
    else:
        describe_services(home)
        _warn_of_exposures(home)
    return 0


def _warn_of_exposures(home: Home) -> None:
    from gpubus.services.host.accounts.exposure import exposures

    for sentence in exposures(home):
        say(sentence)


def _save_settings(home: Home, arguments: argparse.Namespace) -> bool:
    """Save the flags in gpubus.toml. Return whether the settings call for any service."""
    from gpubus.cluster.local import control
    from gpubus.cluster.local.listen_address import check_is_local
    from gpubus.cluster.local.lost_files import check_nothing_is_lost
    from gpubus.cluster.local.settings_file import Draft, Flags

    check_nothing_is_lost(home)
    shared = [os.path.realpath(os.path.expanduser(path)) for path in arguments.shared_path]
    flags = Flags(
        emulate_gpus=arguments.emulate_gpus,
        host=arguments.host,
        queue=arguments.queue,
        placement=arguments.placement,
        listen=arguments.listen,
        shared_paths=shared,
    )
    if has_joined(home):
        from gpubus.cluster.membership.join import arrange_runner

        arrange_runner(home)
    draft = Draft(home).apply(flags)
    if flags.listen:
        check_is_local(flags.listen)
    for path in shared:
        mark_as_shared(path)
    return control.configure(home, draft)
