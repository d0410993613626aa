"""Finds the uv that gpubus depends on, for a job that may be unable to reach gpubus's files."""

import os
import tempfile
from pathlib import Path

import uv

UV = uv.find_uv_bin()
# A runner that has become another account can still read through this descriptor.
_PROGRAM = os.open(UV, os.O_RDONLY)
_STATUS = os.fstat(_PROGRAM)


def uv_for(environments: Path) -> str:
    """Return the path of a uv that the job can run. Call it in a thread with the job's rights.

    If gpubus's own is out of the job's reach, a copy is kept among the user's environments.
    """
    try:
        os.close(os.open(UV, os.O_RDONLY))
    except OSError:
        copy = environments / f"uv.{_STATUS.st_size}"
        if not copy.exists():
            _copy_to(copy)
        return str(copy)
    return UV


def _copy_to(path: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        while chunk := os.pread(_PROGRAM, 2**20, draft.tell()):
            draft.write(chunk)
        draft.flush()
        os.fchmod(draft.fileno(), 0o500)
        os.fsync(draft.fileno())
    os.replace(draft.name, path)
