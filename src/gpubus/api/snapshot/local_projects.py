"""Refuses a snapshot that lacks a folder which its requirements install, as with `-e ../lib`."""

import os
from collections.abc import Collection

from gpubus.home.requirements.kinds import kind_of
from gpubus.home.requirements.record import BUILD_FILES, Requirements
from gpubus.model.errors import InputError


def check_projects(needed: Requirements, top: str, start: str, held: Collection[bytes]) -> None:
    """Raise InputError unless each project will be in the job's folder, where its file expects it.

    `start` is the folder in which the job starts, and `held` has the snapshot's paths.
    """
    folders = [os.path.realpath(project.folder) for project in needed.projects]
    # pip finds a project from the job's folder. The other tools find it from their own file.
    anchors = []
    if kind_of(needed.files[0]):
        anchors = [file for file in needed.files if file not in needed.archives_on_hosts]
    root = os.path.commonpath([top, *folders, *map(os.path.dirname, anchors)])
    way_out = (
        f"Take the snapshot from a folder that holds both: --root {os.path.relpath(root, start)}"
    )
    for project, folder in zip(needed.projects, folders, strict=True):
        shown = os.path.relpath(project.folder, start)
        fact = f"{project.where} installs the folder {shown}"
        if not _is_inside(folder, top) or not _is_inside(project.folder, top):
            raise InputError(f"{fact}, which is outside the snapshot.\n{way_out}")
        if project.is_named_by_full_path:
            raise InputError(
                f"{fact} by its full path, and so not the snapshot's copy.\nWrite a relative path."
            )
        files = (os.path.relpath(f"{folder}/{name}", top) for name in BUILD_FILES)
        if not any(os.fsencode(file) in held for file in files):
            raise InputError(
                f"{fact}, which the snapshot leaves out.\nBring it along with --include {shown}"
            )
    for file in anchors:
        if not _is_inside(file, top):
            raise InputError(
                f"the project needs {os.path.relpath(file, start)}, which is outside the snapshot."
                f"\n{way_out}"
            )


def _is_inside(path: str, top: str) -> bool:
    return os.path.commonpath([top, path]) == top
