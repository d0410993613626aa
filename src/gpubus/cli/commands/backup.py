"""`backup`: saves the head, keys included, in one file."""

import argparse
import os
from pathlib import Path

from gpubus.cli.backup_contents import describe_contents
from gpubus.cli.main import Action
from gpubus.cli.signals import treat_termination_as_ctrl_c
from gpubus.cli.terminal import Narrator, if_interrupted, say
from gpubus.cluster.backup.automatic import back_up_if_changed
from gpubus.cluster.backup.make import write_backup
from gpubus.home.paths import Home
from gpubus.model.errors import InputError
from gpubus.model.units import format_size
from gpubus.services.host.accounts.exposure import is_open_to_confined_jobs


def define_backup(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Save the head in one .tar.gz file, while it goes on working. Run this on the head.\n"
        "The file has the cluster's keys, so keep it as secret as those."
    )
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="the file to write")
    add("--no-store", action="store_true", help="leave out snapshots, data sets and logs")
    add("--force", action="store_true", help="replace FILE if it exists")
    add(
        "--automatic",
        action="store_true",
        help="with no FILE: do now what the head does every hour, in its home's `backups`",
    )
    return _backup


def _backup(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    home.refuse_in_a_job()
    treat_termination_as_ctrl_c()  # So that no half-written file is left.
    if arguments.automatic:
        if arguments.file or arguments.no_store or arguments.force:
            raise InputError("--automatic goes with no FILE and no other option.\nDrop one.")
        os.nice(10)
        made = back_up_if_changed(home)
        say(f"wrote {made.path}." if made else "nothing has changed since the newest backup.")
        return 0
    if arguments.file in (None, "", "-"):
        raise InputError("name the file to write.\nFor example: gpubus backup head.tar.gz")
    if arguments.file.endswith("/"):
        raise InputError(f"{arguments.file} names a folder.\nAdd a file's name, as in head.tar.gz")
    path = Path(os.path.abspath(os.path.expanduser(arguments.file)))
    if is_open_to_confined_jobs(home, path):
        raise InputError(
            f"other users' jobs could read a backup in {path.parent}, and it holds every key.\n"
            "Write it in a private folder, such as your home directory, or add its folder to the "
            "host's setting confine_hide and run: gpubus restart"
        )
    with if_interrupted("no backup was written."):
        contents = write_backup(
            home,
            path,
            Narrator().progress,
            with_store=not arguments.no_store,
            may_replace=arguments.force,
        )
    status = path.stat()
    say(f"wrote {path} ({format_size(status.st_size)}), and read it back.")
    say(f"it holds {describe_contents(contents)}.")
    for each in contents.info.lacks:
        say(f"it lacks {each}.")
    say("whoever reads it can run jobs as anyone: keep it elsewhere, as secret as the keys.")
    if status.st_mode & 0o077:
        say("warning: this file system lets other users read the file.")
    if is_open_to_confined_jobs(home, path, expects_users=True):
        say("warning: once you invite other users, their jobs can read it there.")
    return 0
