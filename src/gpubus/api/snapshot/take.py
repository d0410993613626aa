"""Takes a snapshot of a working directory, and puts it in the Store."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpubus.api.cache import Digests
from gpubus.api.observer import Observer
from gpubus.api.snapshot.local_projects import check_projects
from gpubus.api.snapshot.select import IGNORE_FILE, FileSelection, LocalFile, Stamp, stamp_of
from gpubus.api.snapshot.upload import FileChanged, Uploader
from gpubus.bus.calls import Caller, Operation, call
from gpubus.home import folders
from gpubus.home.paths import Home
from gpubus.home.requirements.kinds import read_requirements
from gpubus.home.requirements.record import ARCHIVES
from gpubus.messages.files import AskRoom, Entry, Room
from gpubus.messages.limits import MAX_SNAPSHOT_FILES
from gpubus.messages.members import STORE
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.text import some_of
from gpubus.model.units import counted, format_size

REQUIREMENTS_FOLDER = b".gpubus-requirements"  # For files from outside the working directory.
MOST_NAMED = 5  # In a message about many files.
TRIES = 3


class Snapshot(NamedTuple):
    """A snapshot that the Store has."""

    root: bytes  # The digest by which a job names it.
    requirements: bytes | None  # The job's requirements file, from the folder where it starts.
    paths: frozenset[bytes]


class Source(NamedTuple):
    """The folder to take a snapshot of, and the options that decide what goes along."""

    folder: bytes
    requirements: bytes | None
    include: Sequence[str]
    must_match: Sequence[str]  # The `include` patterns for which matching nothing is an error.
    env_files: Sequence[str | os.PathLike[str]]
    subfolder: bytes = b""  # Where the job starts. `requirements` and `include` are from there.
    mounts: Collection[bytes] = ()  # Where data sets will appear, from the top.


def take(caller: Caller, home: Home, source: Source, observer: Observer) -> Operation[Snapshot]:
    """Put a folder in the Store. If a file changes meanwhile, start again."""
    env_files = {os.path.realpath(os.fsencode(file)) for file in source.env_files}
    room = yield from call(caller, STORE, AskRoom(), Room)
    for _ in range(TRIES):
        secrets = {os.fsencode(os.path.realpath(folder)) for folder in home}
        if source.folder in secrets:
            raise InputError("this folder holds gpubus's own keys.\nSubmit from your project's.")
        selection = FileSelection(
            source.folder,
            source.include,
            secrets,
            env_files,
            subfolder=source.subfolder,
            mounts=source.mounts,
        )
        selection.walk(MAX_SNAPSHOT_FILES)
        requirements = source.requirements and _add_requirements(
            selection, source.requirements, source.folder, source.subfolder
        )
        _check_size(selection, room.snapshot_bytes)
        _check_mounts(selection, source.mounts)
        if unmatched := selection.unmatched.intersection(source.must_match):
            raise InputError(f"--include {min(unmatched)} matches nothing in this folder.")
        digests = Digests(home, source.folder)
        uploader = Uploader(caller, selection, digests, observer)
        try:
            surely_fits = room.used_bytes + selection.size_bytes < room.quota_bytes
            root = yield from uploader.send(surely_fits=surely_fits)
        except FileChanged as changed:
            digests.forget()
            changed_path = changed.path
            continue
        _tell(selection, uploader.sent_bytes, source.subfolder, observer)
        paths = frozenset(each.entry.path for each in selection.found)
        return Snapshot(root=root, requirements=requirements, paths=paths)
    raise GpubusError(
        f"{os.fsdecode(changed_path)} keeps changing while the snapshot is taken.\n"
        "Wait until it is written, or name it in .gpubusignore."
    )


def _add_requirements(
    selection: FileSelection, requirements: bytes, cwd: bytes, subfolder: bytes
) -> bytes:
    """Add the requirements file and those that it names, and return its path from `subfolder`.

    They go along even if they are ignored, or are outside the folder.
    """
    start = os.fsdecode(os.path.join(cwd, subfolder))
    needed = read_requirements(os.fsdecode(requirements), start, os.environ)
    if needed.projects:
        held = {each.entry.path for each in selection.found}
        check_projects(needed, os.fsdecode(cwd), start, held)
    found = needed.files
    sources = [os.fsencode(path) for path in found if not path.endswith(ARCHIVES)]
    top = os.path.commonpath([cwd, *sources])
    prefix = b"" if top == cwd else REQUIREMENTS_FOLDER
    paths = [os.path.join(prefix, os.path.relpath(source, top)) for source in sources]
    for package in (os.fsencode(path) for path in found if path.endswith(ARCHIVES)):
        if os.path.commonpath([cwd, package]) == cwd:  # pip looks for it from the job's folder.
            paths.append(os.path.relpath(package, cwd))
            sources.append(package)
    kinds = {each.entry.path: each.entry.kind for each in selection.found}
    for path, source in zip(paths, sources, strict=True):
        parts = path.split(b"/")
        for folder in (b"/".join(parts[:depth]) for depth in range(1, len(parts))):
            if folder not in kinds:
                kinds[folder] = "folder"
                made_up = Entry(path=folder, kind="folder", mode=0o755)
                selection.found.append(LocalFile(made_up, source=b"", stamp=Stamp(0, 0)))
        status = os.stat(source)
        if path not in kinds and kinds.get(os.path.dirname(path)) != "link":
            kinds[path] = "file"
            if entry := folders.entry_of(path, status):
                selection.found.append(LocalFile(entry, os.path.realpath(source), stamp_of(status)))
    return _from_subfolder(paths[0], subfolder)


def _from_subfolder(path: bytes, subfolder: bytes) -> bytes:
    """Return a path from the snapshot's top as it is written in the folder where the job starts."""
    if not subfolder:
        return path
    slash = b"/" if path.endswith(b"/") else b""
    return os.path.relpath(b"/" + path, b"/" + subfolder) + slash


def _check_mounts(selection: FileSelection, mounts: Collection[bytes]) -> None:
    """Refuse a data set whose path leads through a link or a file of the snapshot."""
    if not mounts:
        return
    kinds = {each.entry.path: each.entry.kind for each in selection.found}
    for mount in mounts:
        above = mount
        while above := os.path.dirname(above):
            if kinds.get(above, "folder") != "folder":
                raise InputError(
                    f"a data set cannot appear at {os.fsdecode(mount)}, because "
                    f"{os.fsdecode(above)} is a {kinds[above]} here.\n"
                    "Give it another path, or name that one in .gpubusignore."
                )


def _check_size(selection: FileSelection, limit_bytes: int) -> None:
    entries = [each.entry for each in selection.found]
    if len(entries) > MAX_SNAPSHOT_FILES:
        fact = f"has over {MAX_SNAPSHOT_FILES:,} files, which is the limit"
        largest = [f"{name} ({n:,} or more)" for name, n in _largest((e.path, 1) for e in entries)]
    elif selection.size_bytes > limit_bytes:
        fact = (
            f"has {format_size(selection.size_bytes)}, and the limit is {format_size(limit_bytes)}"
        )
        largest = [
            f"{name} ({format_size(n)})" for name, n in _largest((e.path, e.size) for e in entries)
        ]
    else:
        return
    raise InputError(
        f"the snapshot of this folder {fact}. Nothing was sent.\n"
        f"The largest: {', '.join(largest)}.\n"
        f"Name what the job can do without in {os.fsdecode(IGNORE_FILE)}. "
        "Send data once, with `gpubus data push DIR --name NAME`, and ask for it with --data NAME."
    )


def _largest(weights: Iterable[tuple[bytes, int]]) -> list[tuple[str, int]]:
    """Return the top-level files and folders that weigh most, from each path's weight."""
    totals = Counter[str]()
    for path, weight in weights:
        name, slash, _ = path.partition(b"/")
        totals[os.fsdecode(name + slash)] += weight
    return [(name, total) for name, total in totals.most_common(MOST_NAMED) if total > 1]


def _tell(selection: FileSelection, sent_bytes: int, subfolder: bytes, observer: Observer) -> None:
    def listed(paths: list[bytes]) -> str:
        return some_of([os.fsdecode(_from_subfolder(p, subfolder)) for p in paths], MOST_NAMED)

    if files := sum(each.entry.kind != "folder" for each in selection.found):
        size = format_size(selection.size_bytes)
        sent = f"sent {format_size(sent_bytes)}" if sent_bytes else "the Store had it already"
        observer.notice(f"snapshot of {counted(files, 'file')} ({size}); {sent}.")
    else:
        observer.notice("snapshot of 0 files: the job gets none from this folder.")
    if selection.left_out:
        observer.notice(f"left out: {listed(selection.left_out)}. --include PATH brings one along.")
    if selection.env_files_left_out:
        observer.notice(
            f"left out: {listed(selection.env_files_left_out)}, "
            "since an env file may hold secrets. The job gets its variables."
        )
    if selection.under_mounts:
        observer.notice(
            f"left out: {listed(selection.under_mounts)}, since the job has a data set there."
        )
    if outward := [each.entry.path for each in selection.found if _leads_outside(each.entry)]:
        observer.notice(f"sent as links, not what they point to: {listed(outward)}.")


def _leads_outside(entry: Entry) -> bool:
    target = os.path.normpath(os.path.join(os.path.dirname(entry.path), entry.content or b"."))
    return entry.kind == "link" and (os.path.isabs(target) or target.split(b"/")[0] == b"..")
