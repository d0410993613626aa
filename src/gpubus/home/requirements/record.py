"""What a requirements file of any kind depends on."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

ARCHIVES = (".whl", ".tar.gz", ".zip")


class LocalProject(NamedTuple):
    """A folder of source code to install, as `-e .` names one. Each job installs its own."""

    folder: str  # Absolute.
    is_editable: bool
    where: str  # For messages, as in "requirements.txt, line 3".
    extras: tuple[str, ...] = ()


class Requirements(NamedTuple):
    # The file itself, and then all that is read with it: included files, locks and local archives.
    # Their paths are absolute. A snapshot takes them along even if they are ignored.
    files: list[str]
    projects: Sequence[LocalProject] = ()
    link_folders: Sequence[str] = ()  # Where `--find-links` has the installer look for packages.
    variables: Collection[str] = ()  # The names of those that are expanded in these files.
