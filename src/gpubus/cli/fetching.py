"""`fetch`: brings back what a snapshot job wrote."""

import argparse
import os

from gpubus.api.files import fetching, listing
from gpubus.api.session import Session
from gpubus.cli.arguments import add_json, attempt_of, count
from gpubus.cli.main import Action
from gpubus.cli.terminal import Narrator, connect, say
from gpubus.home.paths import Home
from gpubus.messages.jobs import Job
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.text import some_of
from gpubus.model.units import counted, format_size
from gpubus.services.client import operations

RUN_FETCHES_BYTES = 2**30


def define_fetch(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Bring back the files that a snapshot job has made or changed, even while it runs.\n"
        "A file that differs here is left alone, and the job's goes beside it."
    )
    add = parser.add_argument
    add("id", type=count, metavar="ID", help="the job's id")
    add("folder", nargs="?", metavar="DIR", help="where to put them (default: here)")
    add("--list", action="store_true", help="only list them")
    add("--only", action="append", default=[], metavar="GLOB", help="such as '*.pt'; repeatable")
    add("--attempt", type=count, metavar="N", help="which attempt, from 1 (default: the last)")
    add_json(parser)
    return _fetch


def _fetch(arguments: argparse.Namespace) -> int:
    from gpubus.cli.tables import print_json, print_table

    if arguments.list and arguments.folder:
        raise InputError("--list writes nothing, so it takes no folder.")
    with connect() as session:
        job = session.run(operations.show(session.core, arguments.id))
        wanted = listing.Wanted(job, attempt_of(job, arguments.attempt), arguments.only)
        listed = session.run(
            listing.list_outputs(session.core, wanted, lambda host: say(listing.out_of_reach(host)))
        )
        entries = [each.output.entry for each in listed if each.output.entry.kind != "folder"]
        if not entries:
            so_far = "" if job.finished_at else " so far"
            say(
                f"job {job.id} has written nothing{' that matches' * bool(arguments.only)}{so_far}."
            )
        if arguments.list and arguments.json:
            print_json([{"path": os.fsdecode(e.path), "bytes": e.size} for e in entries])
        elif arguments.list and entries:
            print_table(
                ("SIZE", "PATH"), [(format_size(e.size), os.fsdecode(e.path)) for e in entries]
            )
        elif not arguments.list:
            written = _bring(session, wanted, arguments.folder or ".") if entries else []
            if arguments.json:
                print_json(written)
    return 0


def fetch_after_run(session: Session, job: Job, *, automatic: bool) -> bool:
    """False if it tried and failed."""
    assert job.outputs is not None
    files, size_bytes = job.outputs
    if not automatic or size_bytes > RUN_FETCHES_BYTES:
        wrote = f"{counted(files, 'file')} ({format_size(size_bytes)})"
        say(f"job {job.id} wrote {wrote}. Bring them here with: gpubus fetch {job.id}")
        return True
    try:
        _bring(
            session, listing.Wanted(job, job.attempts), os.fsdecode(job.spec.cwd), after_run=True
        )
    except (GpubusError, OSError) as error:
        say(f"{error}\nGo on with: gpubus fetch {job.id}")
        return False
    return True


def _bring(
    session: Session, wanted: listing.Wanted, folder: str, *, after_run: bool = False
) -> list[str]:
    operation = fetching.fetch(
        session.core,
        Home.locate(),
        wanted,
        os.fsencode(folder),
        Narrator(),
        over_other_jobs=after_run,
    )
    names = [os.fsdecode(path) for path in session.run(operation)]
    shown = some_of(names, 3)
    say(f"fetched {shown}." if names else f"all that job {wanted.job.id} wrote is here already.")
    return [os.path.join(folder, name) for name in names]
