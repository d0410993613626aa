"""`restore`: puts a backup in place, starts the head, and says what the head then found out."""

import argparse
import os
import time
from pathlib import Path

from gpubus.cli.arguments import checked
from gpubus.cli.backup_contents import describe_contents
from gpubus.cli.main import Action
from gpubus.cli.service_summary import describe_services
from gpubus.cli.signals import treat_termination_as_ctrl_c
from gpubus.cli.terminal import Narrator, say
from gpubus.cluster.backup.restore import restore, restore_lost_files
from gpubus.cluster.boot import lifecycle
from gpubus.cluster.local import control
from gpubus.cluster.local.control_lock import control_lock
from gpubus.cluster.local.head_epoch import main_bus
from gpubus.cluster.local.settings_file import Draft
from gpubus.home.addresses import parse_address
from gpubus.home.files import read_record
from gpubus.home.network import Network
from gpubus.home.paths import Home
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.units import format_duration


def define_restore(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Put a backup in place, in the head's own home or in an empty one, and start the head.\n"
        "The head then asks its hosts what has run since. Nothing that it replaces is deleted."
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="one that `gpubus backup` wrote, or one of the head's own")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--listen",
        type=checked(parse_address),
        metavar="ADDR",
        help="the head's new address, on this machine: HOST or HOST:PORT",
    )
    choice.add_argument(
        "--only-lost",
        action="store_true",
        help="keep the journal, and put back only a lost key, network.json or Store",
    )
    return _restore


def _restore(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    if not arguments.file:
        raise InputError("name the backup.\nFor example: gpubus restore head.tar.gz")
    path = Path(os.path.abspath(os.path.expanduser(arguments.file)))
    treat_termination_as_ctrl_c()  # So that no unpacked copy of the keys is left.
    with control_lock(home):
        if arguments.only_lost:
            restore_lost_files(home, path, say, Narrator().progress)
        else:
            contents = restore(home, path, arguments.listen, say, Narrator().progress)
            age = format_duration(max(time.time() - contents.info.made_at, 1) // 1)
            say(f"restored a backup that is {age} old, with {describe_contents(contents)}.")
        _start(home)
    describe_services(home)
    address = parse_address(main_bus(read_record(home.network, Network)).endpoint)
    if arguments.listen:
        say(f"on each member that cannot find the head, run: gpubus join --head {address}")
    return 0


def _start(home: Home) -> None:
    try:
        control.configure(home, Draft(home))
        lifecycle.bring_up(home, say)
    except GpubusError as error:
        raise GpubusError(
            f"the backup is in place, but the head did not start: {error}\n"
            "Once that is mended, run `gpubus up`. There is no need to restore again."
        ) from None
