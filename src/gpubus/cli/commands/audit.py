"""`audit`: tells who changed what."""

import argparse
import time

from gpubus.cli.arguments import add_json
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.since import add_since
from gpubus.cli.tables import print_json, print_table
from gpubus.cli.terminal import say
from gpubus.messages.audit import AuditEntry
from gpubus.model.units import counted
from gpubus.services.client.audit import list_audit

_JSON_FIELDS = ("at", "user", "job", "action", "subject", "job_count", "detail")


def define_audit(parser: argparse.ArgumentParser) -> Action:
    add_since(parser)
    add_json(parser)
    return _audit


def _audit(arguments: argparse.Namespace) -> int:
    with connect() as session:
        entries = session.run(list_audit(session.core, arguments.since or 0.0))
    if arguments.json:
        print_json([{name: getattr(entry, name) for name in _JSON_FIELDS} for entry in entries])
    elif entries:
        print_table(("TIME", "USER", "ACTION", "SUBJECT", "DETAIL"), list(map(_row, entries)))
    else:
        say("no change is on record" + (" in that time." if arguments.since else " yet."))
    return 0


def _row(entry: AuditEntry) -> tuple[str, ...]:
    count = f" ({counted(entry.job_count, 'job')})" if entry.job_count > 1 else ""
    return (
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.at)),
        entry.user if entry.job is None else f"{entry.user} (job {entry.job})",
        entry.action,
        entry.subject + count,
        entry.detail,
    )
