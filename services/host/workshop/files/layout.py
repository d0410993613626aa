"""Where a workshop keeps things, under its folder.

    jobs/USER/JOB.LEASE/      a lease's logs, claim and outcome: see keeper/folder.py
    jobs/USER/JOB.LEASE/job/  what a confined job itself writes in its lease's folder
    work/USER/JOB.ATTEMPT/    a snapshot job's files and outputs: see workspace.py
    cache/USER/               the chunks of snapshots and copies
    checkpoints/USER/         checkpoints on their way to the Store: see checkpoints/copier.py
    clock.json                how the clock that dates all these has run: see home/clock_log.py
    data/                     data sets: see data/sets.py
    envs/USER/                the environments for `--requirements`, installers' caches, and images
    homes/USER/, tmp/USER/    the HOME and the TMPDIR of the user's confined jobs

Everything is filed under its owner, so that a request in one user's name reaches no other's files.
"""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

from gpubus.home.clock_log import ClockLog
from gpubus.messages.copies import Folder
from gpubus.model.errors import GpubusError
from gpubus.services.host.keeper.folder import LeaseFolder
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.files.layers import Layer
from gpubus.services.host.workshop.files.workspace import Workspace

# In a lease's folder. It names the folders of envs/USER/ that are in use, with NULs between them.
PACKAGES_FILE = "packages"
# In a lease's folder, with the attempt that made the workspace. The job wrote nothing there, and so
# the workspace was removed. This tells that from a workspace that has been pruned.
WROTE_NOTHING_FILE = "wrote-nothing.{attempt}"


class Pruned(GpubusError):
    """A job's folder is no longer on its host."""


def lease_folder(workshop_folder: Path, user: str, job_id: int, number: int) -> LeaseFolder:
    return LeaseFolder(f"{workshop_folder}/jobs/{user}/{job_id}.{number}")


def jobs_part_of(lease_folder: str, *, is_confined: bool | None = None) -> str:
    """Return the folder in which a job has its key, and writes its metrics, result and the like.

    That is the lease's folder itself, unless the job is confined: it must not reach the keeper's
    records then. The disk says which it is, if the caller does not.
    """
    part = f"{lease_folder}/job"
    if is_confined is None:
        is_confined = os.access(part, os.F_OK)
    return part if is_confined else lease_folder


class Layout:
    """The folders of one workshop's leases."""

    def __init__(self, top: Path) -> None:
        self.top = top
        self._locks = WeakValueDictionary[Path, asyncio.Lock]()

    @cached_property
    def clock_log(self) -> ClockLog:
        return ClockLog(self.top / "clock.json")

    def folder(self, lease: LeaseRecord) -> LeaseFolder:
        return lease_folder(self.top, lease.user, lease.job_id, lease.number)

    def make_folder(self, lease: LeaseRecord) -> None:
        """Make the lease's folder if possible. If not, the keeper's claim fails and says why."""
        path = self.folder(lease).path
        try:
            os.mkdir(path, 0o700)  # This is quicker than `makedirs`, and nearly always enough.
        except OSError:
            with suppress(OSError):
                os.makedirs(path, 0o700, exist_ok=True)

    def workspace(self, lease: LeaseRecord) -> Workspace:
        return Workspace(self.top, lease.user, lease.job_id, lease.folder or lease.attempt)

    def workspace_of(self, user: str, folder: Folder) -> Workspace:
        return Workspace(self.top, user, folder.job_id, folder.attempt)

    def lock_of(self, workspace: Workspace) -> asyncio.Lock:
        """Return the lock that is held while a workspace is made ready, or put away after use."""
        return self._locks.setdefault(workspace.path, asyncio.Lock())

    def note_nothing_written(self, lease: LeaseRecord) -> None:
        name = WROTE_NOTHING_FILE.format(attempt=lease.folder or lease.attempt)
        with suppress(OSError):
            os.close(os.open(f"{self.folder(lease).path}/{name}", os.O_CREAT | os.O_EXCL, 0o600))

    def forget_nothing_written(self, user: str, job_id: int, attempt: int) -> None:
        """Withdraw that note, as a later attempt makes the workspace again. This blocks."""
        for path in self._notes_of_nothing(user, job_id, attempt):
            path.unlink(missing_ok=True)

    def _notes_of_nothing(self, user: str, job_id: int, attempt: int) -> list[Path]:
        name = WROTE_NOTHING_FILE.format(attempt=attempt)
        return list(self.top.glob(f"jobs/{user}/{job_id}.*/{name}"))

    def layer_of(self, user: str, folder: Folder) -> Layer:
        """Return what a job wrote in a folder here, or raise Pruned. This blocks on the disk."""
        workspace = self.workspace_of(user, folder)
        layer = workspace.as_layer(only_outputs=folder.only_outputs)
        if workspace.exists() or self._notes_of_nothing(user, folder.job_id, folder.attempt):
            return layer
        raise Pruned(f"the folder of job {folder.job_id} has been pruned from {folder.host}")

    def copier_folder(self, lease: LeaseRecord) -> Path:
        return self.top / "checkpoints" / lease.user / f"{lease.job_id}.{lease.attempt}"

    def copier_folders(self) -> Iterable[Path]:
        return self.top.glob("checkpoints/*/*")

    def data_sets(self) -> Path:
        return self.top / "data"

    def chunk_cache(self, user: str) -> Path:
        return self.top / "cache" / user

    def environments(self, user: str) -> Path:
        return self.top / "envs" / user

    def home(self, user: str) -> Path:
        return self.top / "homes" / user

    def tmpdir(self, user: str) -> Path:
        return self.top / "tmp" / user
