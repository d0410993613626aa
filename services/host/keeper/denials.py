"""Tells the owner of a confined job why it may have failed, since Linux says only "denied"."""

from __future__ import annotations

import contextlib
import os
import re

from . import landlock
from .logfiles import segments

HINT = (
    "this job is confined, as its host's account is not yours alone. It can write in $HOME, "
    "$TMPDIR, its snapshot and the shared paths, and read a folder that --needs names. "
    "The host's admin can allow more, with the settings confine_read and confine_write"
)
_HOME_HINT = (
    "this job is confined, so ~ is a folder of your own on its host, and not the home of the "
    "host's account. To use an environment in that home, give its whole path"
)
_RENAME_HINT = (
    "this job is confined, and before Linux 5.19 such a job cannot rename or link a file into "
    "another folder. The host's admin can add you to the setting trusted_users"
)
TAIL_BYTES = 8192
# CUDA reports a file that it was denied as its error 304.
_DENIAL = re.compile(
    rb"(?i)permission denied|PermissionError|EACCES|operation not permitted"
    rb"|error 304\b|cudaErrorOperatingSystem|CUDA_ERROR_OPERATING_SYSTEM"
)
_MISSING = re.compile(rb"(?i)no such file|not found|cannot open")


def hint_for(lease_folder: str, rules: landlock.Rules, home: bytes | None) -> str | None:
    """Return a hint for a failed job, if the last of its output points to its confinement."""
    output = _end_of_output(lease_folder)
    if _DENIAL.search(output):
        return HINT
    if rules.version < landlock.RENAMES_VERSION and b"cross-device link" in output:
        return _RENAME_HINT
    if home and any(home + b"/" in line and _MISSING.search(line) for line in output.splitlines()):
        return _HOME_HINT
    return None


def _end_of_output(lease_folder: str) -> bytes:
    ends = []
    with contextlib.suppress(OSError):
        for stream in ("stderr", "stdout"):
            for segment in segments(lease_folder, stream)[-2:]:
                with open(segment.path, "rb") as file:
                    offset = max(segment.end - segment.start - TAIL_BYTES, 0)
                    ends.append(os.pread(file.fileno(), TAIL_BYTES, offset))
    return b"\n".join(ends)
