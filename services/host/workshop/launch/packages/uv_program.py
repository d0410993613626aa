"""Finds the uv that gpubus depends on, for a job that may be unable to reach gpubus's files."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import uv

from gpubus.services.host.workshop.start_faults import HostFault


class _Program(NamedTuple):
    path: str
    fd: int  # A runner that has become another account can still read through this.


def _find() -> _Program | None:
    """Return uv's program. Only its module may be there, as when a wheel is on PYTHONPATH."""
    try:
        path = uv.find_uv_bin()
    except FileNotFoundError:
        return None
    return _Program(path, os.open(path, os.O_RDONLY))


_PROGRAM = _find()


def uv_for(environments: Path) -> str:
    """Return the path of a uv that the job can run. Call it in a thread with the job's rights.

    If gpubus's own is out of the job's reach, a copy is kept among the user's environments.
    """
    if _PROGRAM is None:
        raise HostFault("its gpubus has no uv program; install gpubus there again, with pip")
    try:
        os.close(os.open(_PROGRAM.path, os.O_RDONLY))
    except OSError:
        copy = environments / f"uv.{os.fstat(_PROGRAM.fd).st_size}"
        if not copy.exists():
            _copy(_PROGRAM, copy)
        return str(copy)
    return _PROGRAM.path


def _copy(program: _Program, path: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        while chunk := os.pread(program.fd, 2**20, draft.tell()):
            draft.write(chunk)
        draft.flush()
        os.fchmod(draft.fileno(), 0o500)
        os.fsync(draft.fileno())
    os.replace(draft.name, path)
