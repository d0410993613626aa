"""Looks for what would keep a host from starting any job. A look takes a few system calls."""

import os
import sys
from pathlib import Path

from gpubus.services.host import keeper

BOOT_SCRIPT = os.path.join(os.path.dirname(keeper.__file__), "boot.py")
LEAST_FREE_BYTES = 2**20
LEAST_FREE_FILES = 32
# The folders of a workshop that all users' jobs need. Each is made when it is first needed.
_NEEDED_FOLDERS = ("jobs", "keepers", "work", "cache", "envs")


def is_full(folder: Path) -> bool:
    """Return whether the folder's disk has next to no room, for bytes or for more files."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    lacks_files = bool(disk.f_files) and disk.f_favail < LEAST_FREE_FILES
    return lacks_files or disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES


def problem_with_installation() -> str | None:
    """Return what is missing of the Python and the code that keepers are started from."""
    for path in (sys.executable, BOOT_SCRIPT):
        if not os.access(path, os.F_OK):
            return f"the installation of gpubus that it runs from has lost {_shown(path)}"
    return None


def problem_with(folder: Path) -> str | None:
    """Return why the daemon's workshop in this folder can start no job, a full disk aside."""
    if problem := problem_with_installation():
        return problem
    for path in (str(folder), *(f"{folder}/{name}" for name in _NEEDED_FOLDERS)):
        if not os.access(f"{path}/.", os.W_OK) and os.access(path, os.F_OK):
            return f"it cannot write in its folder {_shown(path)}"
    return None


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
