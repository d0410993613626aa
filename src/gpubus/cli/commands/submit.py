"""`submit`: queues a job or a sweep, and prints the ids."""

import argparse

from gpubus.api.submit import send
from gpubus.api.submit.options import ONLY_RUN_HAS_STDIN
from gpubus.cli.connection import connect
from gpubus.cli.job_options import add_job_options, batch_of
from gpubus.cli.main import Action
from gpubus.cli.piped_input import warn_of_unread_input
from gpubus.cli.queueing import queue_and_print_ids
from gpubus.home.paths import Home
from gpubus.model.errors import InputError


def define_submit(parser: argparse.ArgumentParser) -> Action:
    add_job_options(parser)
    parser.add_argument("--stdin", action="store_true", help=argparse.SUPPRESS)  # To say why not.
    return _submit


def _submit(arguments: argparse.Namespace) -> int:
    if arguments.stdin:
        raise InputError(ONLY_RUN_HAS_STDIN)
    batch = batch_of(arguments)
    warn_of_unread_input()
    with connect(start=True) as session:
        return queue_and_print_ids(
            session,
            len(batch.specs),
            lambda narrator, unless: send.send(
                session.core, Home.locate(), session.user, batch, narrator, unless
            ),
        )
