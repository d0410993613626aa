"""A head's home with real keys and databases, in which no service is started."""

import os
import sqlite3
from contextlib import closing, contextmanager
from math import inf

from gpubus.cluster.backup.archive import no_progress
from gpubus.cluster.backup.make import write_backup
from gpubus.cluster.backup.restore import restore
from gpubus.cluster.local import control
from gpubus.cluster.local.settings_file import Draft
from gpubus.home.paths import Home
from gpubus.messages import trees
from gpubus.messages.files import SnapshotId
from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec
from gpubus.runtime.database import FOR_BLOBS, open_database, reading
from gpubus.runtime.head_copy.layout import packs_folder
from gpubus.services.scheduler.journal.changes import JobAdded
from gpubus.services.scheduler.journal.sqlite import Journal
from gpubus.services.store import changes
from gpubus.services.store.chunk_table import PACK_FROM_BYTES
from gpubus.services.store.packs import Packs
from gpubus.services.store.shelf import MIGRATIONS, SqliteShelf

PAGE_BYTES = 4096


def provisioned(folder):
    """A home as a first `up` leaves it, just before the services start."""
    home = Home.locate(folder)
    control.configure(home, Draft(home))
    return home


def new_head(folder, jobs=3):
    home = provisioned(folder)
    add_jobs(home, jobs)
    with open_shelf(home):
        return home


def add_jobs(home, total, *, finished=True, env=b"A=1", argument=b"true"):
    first = max(job_ids(home), default=0) + 1 if home.journal.exists() else 1
    ending = {"state": "succeeded", "finished_at": 5.0} if finished else {}
    spec = JobSpec(argv=(argument,))
    jobs = [
        Job(id=number, user="ann", spec=spec, submitted_at=1.0, **ending)
        for number in range(first, first + total)
    ]
    with closing(Journal(home.journal)) as journal:
        journal.commit([JobAdded(job, str(job.id), env) for job in jobs])


def job_ids(home):
    with reading(home.journal) as journal:
        return [job_id for (job_id,) in journal.execute("SELECT id FROM jobs ORDER BY id")]


@contextmanager
def open_shelf(home):
    with closing(open_database(home.shelf, MIGRATIONS, FOR_BLOBS)) as db:
        yield SqliteShelf(db, lambda: 2**40, Packs(packs_folder(home)))


def add_snapshot(shelf):
    """Seal a snapshot of one chunk that has a pack to itself. Return it, and the chunk."""
    data = os.urandom(PACK_FROM_BYTES)
    snapshot = SnapshotId(user="ann", root=trees.digest(data))
    added = changes.ChunkAdded("ann", snapshot.root, data, 1.0)
    shelf.commit([added, changes.Sealed(snapshot, [snapshot.root], 1.0)])
    return snapshot, data


def drop_snapshot(shelf, snapshot):
    shelf.commit([changes.SnapshotsDropped((snapshot,), None, -inf)])


def stored(home, snapshot):
    with open_shelf(home) as shelf:
        return shelf.chunk(snapshot.user, snapshot.root)


def zero_page(path, number):
    with path.open("r+b") as file:
        file.seek((number - 1) * PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))


def page_with(path, text):
    """The number of the first page that has these bytes."""
    return path.read_bytes().index(text) // PAGE_BYTES + 1


def root_page(path, name):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (name,)).fetchone()[
            0
        ]


def back_up(home, path, *, with_store=True):
    write_backup(home, path, no_progress, with_store=with_store)
    return path


def restore_to(home, path, listen=None):
    """Return what the user is told."""
    told = []
    restore(home, path, listen, told.append, no_progress)
    return "\n".join(told)


def lasting_files(home):
    """Every file but locks and SQLite's own working files, with its bytes."""
    paths = (path for path in home.state.rglob("*") if path.is_file())
    passing = (".lock", "-wal", "-shm")
    return {path: path.read_bytes() for path in paths if not path.name.endswith(passing)}
