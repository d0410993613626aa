"""What a requirements file of any kind depends on."""

import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")  # They say how a project is installed.
MAX_LOCK_BYTES = 2**26


def normal_name(name: str) -> str:
    """Return the name of a package, an extra or a group in the form in which names are compared."""
    return re.sub(r"[-_.]+", "-", name).lower()


def is_a_project(folder: str) -> bool:
    """Tell whether an installer would take the folder for a project."""
    return any(os.path.isfile(f"{folder}/{name}") for name in ("pyproject.toml", "setup.py"))


class LocalProject(NamedTuple):
    """A folder of source code to install, as `-e .` names one. Each job installs its own."""

    folder: str  # Absolute.
    is_editable: bool
    where: str  # For messages, as in "requirements.txt, line 3".
    extras: tuple[str, ...] = ()
    marker: str = ""  # The condition under which it is installed, as in `sys_platform == "linux"`.
    is_named_by_full_path: bool = False  # Such a name does not lead to a snapshot's copy.


class Requirements(NamedTuple):
    # The file itself, and then all that is read with it: included files, locks and local archives.
    # Their paths are absolute. A snapshot takes them along even if they are ignored.
    files: list[str]
    projects: Sequence[LocalProject] = ()
    # Those of `files` that are archives with a full path. A host must have these at that path.
    archives_on_hosts: Collection[str] = ()
    link_folders: Sequence[str] = ()  # Where `--find-links` has the installer look for packages.
    variables: Collection[str] = ()  # The names of those that are expanded in these files.
    # The rest is from files in pip's format, with includes and variables expanded.
    lines: Sequence[str] = ()  # One for each package to install, other than the projects.
    constraints: Sequence[str] = ()
    options: Sequence[tuple[str, str]] = ()  # By pip's long names, as in ("index-url", URL).
