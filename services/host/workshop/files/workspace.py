"""The folder in which a snapshot job runs, and in which its outputs then stay.

A workspace is named for the attempt that made it. A retry, or an attempt that follows a preemption,
goes on in the same workspace.

    files/      the top of the job's snapshot
    base        the snapshot and the inputs as they were unpacked; the job wrote whatever differs
    rules       which of the files are outputs, if the job's options say
    earlier     the folders whose files it went on from, if there were any
    deleted     once the job is over: which parts of the base it removed
    fetched     exists once the job's owner has all the outputs
    no-outputs  exists if there is nothing to fetch, and the folder stays only to be resumed
    copied      exists once the files have been copied to the Store, for another host
    resumable   exists while a later attempt may want the files as they are
"""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpubus.home import folders
from gpubus.home.paths import make_private
from gpubus.messages import trees
from gpubus.messages.copies import Folder
from gpubus.messages.files import Entry, Output, Tree
from gpubus.messages.leftovers import without_leftovers
from gpubus.messages.records import Malformed, Natural, Record, pack, unpack
from gpubus.messages.specs import JobSpec
from gpubus.model.errors import GpubusError
from gpubus.model.patterns import matches_from
from gpubus.services.host.workshop.files import disk_work
from gpubus.services.host.workshop.files.chunks import Cache
from gpubus.services.host.workshop.files.layers import Layer, Plan, Planned, folders_above

R = TypeVar("R", bound=Record)
DRAFT = ".draft"  # This starts the name of a folder that is half made or half removed.
FORMAT = 1
BUILT_LIST = b".gpubus-built"  # job_scripts/add_projects.py writes it, at the top of files/.
MAX_BUILT_LIST_BYTES = 2**22


class Evicted(Exception):
    """A chunk left the cache before it could be unpacked."""


class Rules(Record, frozen=True, kw_only=True):
    """The options of a job that say which of its files are outputs."""

    format: Natural = FORMAT
    subfolder: bytes = b""
    outputs: tuple[str, ...] = ()
    mounts: tuple[bytes, ...] = ()  # The paths of the links to its data sets.

    @classmethod
    def of(cls, spec: JobSpec) -> "Rules":
        mounts = tuple(mount.path for mount in spec.data)
        return cls(subfolder=spec.subfolder, outputs=spec.outputs, mounts=mounts)

    def is_an_output(self, path: bytes) -> bool:
        return not self.outputs or matches_from(self.subfolder, path, self.outputs)


class _Earlier(Record, frozen=True, kw_only=True):
    format: Natural = FORMAT
    folders: tuple[Folder, ...] = ()


class _Deleted(Record, frozen=True, kw_only=True):
    format: Natural = FORMAT
    paths: tuple[bytes, ...] = ()


class Survey(NamedTuple):
    """How a workspace differs from its base. The lists of outputs are sorted by path."""

    written: list[Output]  # All that is new or changed, less environments and caches.
    outputs: list[Output]  # The part of that which `--outputs` names.
    left_behind: list[bytes]
    deleted: list[bytes]
    unchanged_files: list[bytes]
    folders: dict[bytes, Entry]


class Workspace:
    """One attempt's copy of its snapshot. The methods may block on the disk."""

    def __init__(self, workshop: Path, user: str, job_id: int, attempt: int) -> None:
        self.path = workshop / "work" / user / f"{job_id}.{attempt}"
        self.files = bytes(self.path / "files")
        self.fetched = self.path / "fetched"
        self.no_outputs = self.path / "no-outputs"
        self.copied = self.path / "copied"
        self.resumable = self.path / "resumable"
        self.has_unreadable_parts = False  # Such parts may be outputs, and so must be kept.

    def exists(self) -> bool:
        return self.path.exists()

    def build(
        self,
        plan: Plan,
        rules: Rules,
        cache: Cache,
        abandoned: threading.Event,
        *,
        earlier: tuple[Folder, ...] = (),
        replace: bool = False,
    ) -> None:
        """Make the workspace, whole or not at all. Setting `abandoned` stops the work.

        In a plan, each path's parent is a folder, so nothing is written through a link.
        """
        draft = make_private(self._draft())
        try:
            top = bytes(make_private(draft / "files"))
            base = {path: item.entry for path, item in plan.base.items()}
            paths = sorted(plan.files)
            for path in paths:
                item = plan.files[path]
                created = _create(os.path.join(top, path), item, cache, abandoned)
                if plan.base.get(path) is item:
                    base[path] = created
            _finish_folders(top, [(path, plan.files[path].entry) for path in paths])
            entries = tuple(entry._replace(path=path) for path, entry in base.items())
            (draft / "base").write_bytes(pack(Tree(entries=entries)))
            if rules != Rules():
                (draft / "rules").write_bytes(pack(rules))
            if earlier:
                (draft / "earlier").write_bytes(pack(_Earlier(folders=earlier)))
            replaced = self.discard() if replace else None
            draft.rename(self.path)
            if replaced:
                folders.remove_tree(str(replaced))
        finally:
            folders.remove_tree(str(draft))

    def earlier_folders(self) -> tuple[Folder, ...]:
        """Return the folders whose files this one went on from."""
        return self._read("earlier", _Earlier()).folders

    def link_data_sets(self, targets: Mapping[bytes, Path]) -> None:
        """Make a link at each of these paths, in place of any link that is there."""
        for path, target in targets.items():
            try:
                with folders.parent_of(self.files, path, make=True) as (folder, name):
                    with contextlib.suppress(OSError):
                        if os.readlink(name, dir_fd=folder) == bytes(target):
                            continue  # Another rank may be reading through it.
                        os.unlink(name, dir_fd=folder)
                    os.symlink(target, name, dir_fd=folder)
            except (FileExistsError, NotADirectoryError):
                raise GpubusError(
                    f"its data set cannot appear at {disk_work.shown(path)}, "
                    "since an earlier attempt left something else in the way"
                ) from None

    def working_directory(self, subfolder: bytes) -> bytes:
        """Return the folder in which the job starts. It is made if it is missing."""
        if not subfolder:
            return self.files
        try:
            with folders.parent_of(self.files, subfolder + b"/any", make=True):
                return os.path.join(self.files, subfolder)
        except NotADirectoryError:
            name = disk_work.shown(subfolder)
            raise GpubusError(f"{name}, where it should start, is not a folder") from None

    def keep_for_resuming(self) -> None:
        """Mark the workspace as resumable, and as unfetched, since the job will write more."""
        with contextlib.suppress(OSError):
            self.fetched.unlink(missing_ok=True)
            self.no_outputs.unlink(missing_ok=True)
            self.copied.unlink(missing_ok=True)
            self.resumable.touch()

    def is_closed(self) -> bool:
        """Return whether the job seemed to be over, so that the workspace may have been trimmed."""
        return (self.path / "deleted").exists()

    def outputs(self) -> list[Output]:
        return self.survey().outputs

    def as_layer(self, *, only_outputs: bool) -> Layer:
        """Return what the job wrote, for another folder to start with."""
        survey = self.survey()
        if self.has_unreadable_parts:
            raise GpubusError("a folder in it cannot be read")
        chosen = survey.outputs if only_outputs else survey.written
        entries = {each.entry.path: each.entry for each in chosen}
        above = {folder for path in entries for folder in folders_above(path)}
        entries |= {folder: survey.folders[folder] for folder in above}
        deleted = [] if only_outputs else survey.deleted
        if deleted and not self.resumable.exists():  # What is missing may have been trimmed.
            deleted = list(self._read("deleted", _Deleted()).paths)
        return Layer([entries[path] for path in sorted(entries)], deleted, self.files)

    def note_deleted(self, survey: Survey) -> None:
        """Record what the job deleted, which cannot be told once the workspace has been trimmed."""
        if not self.is_closed():
            record = _Deleted(paths=tuple(survey.deleted))
            folders.replace_file(bytes(self.path / "deleted"), pack(record))

    def discard(self) -> Path:
        """Rename the workspace out of sight, and return its new path for the caller to remove."""
        return self.path.rename(self._draft())

    def trim(self, survey: Survey, is_spared: Callable[[bytes], bool]) -> None:
        """Delete the files that the job did not change. Once it is over, only the rest matter."""
        self.resumable.unlink(missing_ok=True)
        for path in survey.unchanged_files:
            if not is_spared(path):
                with contextlib.suppress(OSError), folders.parent_of(self.files, path) as at:
                    folder, name = at
                    os.unlink(name, dir_fd=folder)

    def survey(self) -> Survey:
        """Compare the files with the base."""
        # After a power cut the base may be missing, and then everything counts as an output.
        base = {entry.path: entry for entry in self._read("base", Tree(entries=())).entries}
        rules = self._read("rules", Rules())
        changed = []
        unchanged = []
        present = set()
        listed = set()
        found_folders = {}
        to_list = [b""]  # This grows as folders are found.
        for folder in to_list:
            try:
                children = folders.children_inside(self.files, folder)
            except OSError as error:
                self.has_unreadable_parts |= not isinstance(error, FileNotFoundError)
                continue
            listed.add(folder)
            for entry, path, _ in children:
                present.add(path)
                if entry is None or path == b".git" or os.path.basename(path) == b"__pycache__":
                    continue
                if entry.kind == "link" and path in rules.mounts:
                    continue
                was = base.get(path)
                if entry.kind == "folder":
                    to_list.append(path)
                    found_folders[path] = entry
                if was is None or not _is_same(entry, was):
                    changed.append(Output(entry=entry, was=trees.fingerprint(was) if was else None))
                elif entry.kind == "file":
                    unchanged.append(path)
        if BUILT_LIST in present:
            changed = _without_built(changed, self._built_files())
        written, left_behind = without_leftovers(sorted(changed, key=lambda each: each.entry.path))
        return Survey(
            written=written,
            outputs=_named_by(rules, written),
            left_behind=[path for path in left_behind if rules.is_an_output(path)],
            deleted=sorted(p for p in base.keys() - present if os.path.dirname(p) in listed),
            unchanged_files=unchanged,
            folders=found_folders,
        )

    def _built_files(self) -> set[bytes]:
        """Return the files that the install of the job's project wrote, such as extensions."""
        listed = b""
        with (
            contextlib.suppress(OSError),
            folders.reader_of(self.files + b"/" + BUILT_LIST) as file,
        ):
            listed = file.read(MAX_BUILT_LIST_BYTES) or b""
        return {BUILT_LIST, *listed.split(b"\0")}

    def _draft(self) -> Path:
        return self.path.with_name(f"{DRAFT}.{os.urandom(8).hex()}")

    def _read(self, name: str, default: R) -> R:
        try:
            return unpack(type(default), (self.path / name).read_bytes())
        except (OSError, Malformed):
            return default


def _named_by(rules: Rules, written: list[Output]) -> list[Output]:
    """Return what `--outputs` names, with the new folders that hold it."""
    if not rules.outputs:
        return written
    paths = {each.entry.path for each in written if rules.is_an_output(each.entry.path)}
    paths |= {folder for path in paths for folder in folders_above(path)}
    return [each for each in written if each.entry.path in paths]


def _without_built(changed: list[Output], built: set[bytes]) -> list[Output]:
    """Take out the built files, and the new folders that hold nothing else."""
    gone = built | {folder for path in built for folder in folders_above(path)}
    others = [each.entry.path for each in changed if each.entry.path not in gone]
    gone -= {folder for path in others for folder in folders_above(path)}
    return [each for each in changed if each.entry.path not in gone]


def _is_same(now: Entry, was: Entry) -> bool:
    if now.kind == "file":
        return (was.kind, was.size, was.mtime_ns) == (now.kind, now.size, now.mtime_ns)
    return (was.kind, was.content) == (now.kind, now.content)


def _finish_folders(top: bytes, entries: list[tuple[bytes, Entry]]) -> None:
    """Give each folder its mode, and the time of its newest file. The entries are sorted by path.

    Entries have no times for folders, yet a job may go by them to delete its oldest checkpoint.
    """
    newest_ns: dict[bytes, int] = {}
    for path, entry in reversed(entries):
        mtime_ns = newest_ns.get(path, entry.mtime_ns)
        if entry.kind == "folder":
            if mtime_ns:
                os.utime(os.path.join(top, path), ns=(mtime_ns, mtime_ns))
            os.chmod(os.path.join(top, path), entry.mode)
        parent = os.path.dirname(path)
        newest_ns[parent] = max(newest_ns.get(parent, 0), mtime_ns)


def _create(path: bytes, item: Planned, cache: Cache, abandoned: threading.Event) -> Entry:
    """Create the item at `path`, and return its entry with the time that the file system gave."""
    entry = item.entry
    if abandoned.is_set():
        raise disk_work.Abandoned
    if entry.kind == "folder":
        os.mkdir(path, 0o700)
    elif entry.kind == "link":
        os.symlink(entry.content, path)
    else:
        with open(path, "xb") as file:
            if item.top:
                disk_work.copy_into(file.fileno(), item.top, entry, abandoned)
            for digest, _, _ in trees.pieces(entry):
                if abandoned.is_set() or (chunk := cache.get(digest)) is None:
                    raise Evicted
                file.write(chunk)
            file.flush()
            os.fchmod(file.fileno(), entry.mode)
            os.utime(file.fileno(), ns=(entry.mtime_ns, entry.mtime_ns))
            return entry._replace(mtime_ns=os.fstat(file.fileno()).st_mtime_ns)
    return entry
