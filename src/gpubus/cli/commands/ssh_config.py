"""`ssh-config`: prints the entry that makes a job an ssh target."""

import argparse

from gpubus.api.connection.job_command import require_own_unfinished, require_rank
from gpubus.api.ssh.config import config_entry
from gpubus.cli.arguments import count
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.terminal import say
from gpubus.home.paths import Home
from gpubus.messages import levels
from gpubus.services.client import operations


def define_ssh_config(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Print an entry for ~/.ssh/config, by which ssh, rsync and VS Code reach your job.\n"
        "They work in the job's folder, with its variables and its GPUs."
    )
    parser.add_argument("id", type=count, metavar="ID", help="the job")
    parser.add_argument(
        "--rank", type=count, metavar="N", help="of a gang, which rank (default: 0)"
    )
    return _ssh_config


def _ssh_config(arguments: argparse.Namespace) -> int:
    with connect() as session:
        session.run(operations.require(session.core, levels.STREAMS))
        job = session.run(operations.show(session.core, arguments.id))
        require_own_unfinished(job, session.user)
        require_rank(job, arguments.rank or 0)
        name, entry = config_entry(Home.locate(), session.user, job.id, arguments.rank)
    print(f"\n{entry}")  # The file that it is added to may lack its last newline.
    when = "" if job.leases else " once the job has started"
    say(f"with this in ~/.ssh/config, connect{when} with: ssh {name}")
    return 0
