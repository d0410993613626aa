"""`usage`: adds up GPU-hours and waits, by user."""

import argparse
import time

from gpubus.cli.arguments import add_json
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.since import add_since
from gpubus.cli.tables import print_json, print_table
from gpubus.cli.terminal import say
from gpubus.messages.jobs import Selection
from gpubus.reports.usage import usage_by_user
from gpubus.services.client import operations
from gpubus.views.rows import USAGE_HEADER, usage_row


def define_usage(parser: argparse.ArgumentParser) -> Action:
    add_since(parser)
    add_json(parser)
    return _usage


def _usage(arguments: argparse.Namespace) -> int:
    with connect() as session:
        jobs = session.run(operations.list_jobs(session.core, Selection()))
    usages = usage_by_user(jobs, arguments.since or 0.0, time.time())
    if arguments.json:
        print_json([usage._asdict() for usage in usages])
    elif usages:
        print_table([title.upper() for title in USAGE_HEADER], list(map(usage_row, usages)))
    else:
        say("no job has waited or run in that time." if jobs else "no job was submitted yet.")
    return 0
