"""A snapshot job's folder in memory, and what a simulated job writes there.

Each file that a job writes holds the job's id and its attempt. So a file that turns up in the wrong
folder, or in an old version, differs from the one that should be there.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpubus.messages import trees
from gpubus.messages.copies import Folder
from gpubus.messages.files import Entry
from gpubus.model.patterns import matches_any
from gpubus.services.host.records import LeaseRecord

Files = dict[bytes, bytes]  # Contents by path. Each is short enough to be one chunk.

CHECKPOINT_PATTERN = "ckpt.*"
OUTPUTS_PATTERN = "result.*"
MODEL = b"ckpt.model"
OPTIMIZER = b"ckpt.optimizer"


class Changes(NamedTuple):
    """How a folder differs from its base."""

    written: Files
    deleted: list[bytes]

    @classmethod
    def between(cls, base: Files, files: Files) -> "Changes":
        written = {path: data for path, data in files.items() if base.get(path) != data}
        return cls(written=written, deleted=sorted(base.keys() - files.keys()))


@dataclass(eq=False)
class MemoryFolder:
    """Stands in for a workspace. It also remembers its past, for the judge."""

    base: Files  # The snapshot and the inputs.
    files: Files
    outputs: tuple[str, ...]  # The job's patterns.
    earlier: tuple[Folder, ...] = ()  # The folders whose files it went on from.
    is_resumable: bool = False
    found_by: dict[int, Files] = field(default_factory=dict)  # What each attempt started with.
    left_by: dict[int, Files] = field(default_factory=dict)  # What each attempt has made of that.

    def changes(self, *, only_outputs: bool = False) -> Changes:
        changes = Changes.between(self.base, self.files)
        if not only_outputs:
            return changes
        return Changes(written=matching(changes.written, self.outputs or ("*",)), deleted=[])

    def on_start(self, lease: LeaseRecord, rank: int) -> None:
        """Write what a rank writes first: a file that each attempt rewrites, and one of its own."""
        if lease.attempt not in self.found_by:
            self.found_by[lease.attempt] = self.files
            self.files = self.left_by[lease.attempt] = dict(self.files)
        stamp = _stamp(lease)
        self.files[b"rank.%d" % rank] = b"%s, rank %d" % (stamp, rank)
        self.files[result_of(lease, rank)] = stamp

    def on_save(self, lease: LeaseRecord, step: int) -> None:
        """Write a checkpoint, and delete the one before."""
        for path in [path for path in self.files if path.startswith(b"ckpt.step.")]:
            del self.files[path]
        stamp = b"%s, step %d" % (_stamp(lease), step)
        self.files.update(dict.fromkeys((MODEL, OPTIMIZER, b"ckpt.step.%d" % step), stamp))


def result_of(lease: LeaseRecord, rank: int) -> bytes:
    """Return the path of the file that only this rank of this attempt writes."""
    return b"result.%d.%d.%d" % (lease.job_id, lease.attempt, rank)


def _stamp(lease: LeaseRecord) -> bytes:
    return b"job %d, attempt %d" % (lease.job_id, lease.attempt)


def matching(files: Files, patterns: tuple[str, ...]) -> Files:
    return {path: data for path, data in files.items() if matches_any(path, patterns)}


def checkpoint_in(files: Files) -> Files:
    """Return the checkpoint's whole set. That has the files of an input's checkpoint too."""
    return matching(files, (CHECKPOINT_PATTERN,))


def entries_of(files: Files) -> list[Entry]:
    return [
        Entry(path=path, kind="file", size=len(data), content=trees.digest(data))
        for path, data in sorted(files.items())
    ]


def chunks_of(files: Files) -> dict[bytes, bytes]:
    """Return the files' chunks, by digest."""
    return {trees.digest(data): data for data in files.values()}
