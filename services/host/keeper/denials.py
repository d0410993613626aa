"""Tells the owner of a confined job why it may have failed, since Linux says only "denied"."""

from __future__ import annotations

import contextlib
import os
import re

from .logfiles import segments

HINT = (
    "this job is confined, as its host's account is not yours alone. It can write in $HOME, "
    "$TMPDIR, its snapshot and the shared paths, and read a folder that --needs names. "
    "The host's admin can allow more, with the settings confine_read and confine_write"
)
TAIL_BYTES = 8192
_DENIAL = re.compile(rb"(?i)permission denied|PermissionError|EACCES|operation not permitted")


def ends_with_a_denial(lease_folder: str) -> bool:
    """Return whether the last of the job's output says that it was denied something."""
    with contextlib.suppress(OSError):
        for stream in ("stderr", "stdout"):
            for segment in segments(lease_folder, stream)[-2:]:
                with open(segment.path, "rb") as file:
                    offset = max(segment.end - segment.start - TAIL_BYTES, 0)
                    if _DENIAL.search(os.pread(file.fileno(), TAIL_BYTES, offset)):
                        return True
    return False
