"""The folder and the variables that a job's command got, which later commands get too.

They are those of the launch spec, unless a script runs before the job's command: a setup line may
change both. That script's last step writes a **report** of them, and then deletes the file, since
variables hold secrets. The keeper has made the file and keeps it open, so it can still be read.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from ..protocol import LaunchSpec

REPORT_FILE = "surroundings"  # In the job's part of its lease's folder.
# `command -p` finds the system's programs, whatever the setup line has done to PATH.
REPORT_SCRIPT = """\
{{
  {{ printf '%s\\0' "$PWD" && command -p cat /proc/self/environ && printf '\\0'; }} >|{report}
  command -p rm -f {report}
}} 2>/dev/null || :
"""


class Surroundings(NamedTuple):
    cwd: bytes
    env: dict[bytes, bytes]


class ReportLost(Exception):
    """The job's script could not write its report."""


def open_report(spec: LaunchSpec) -> int | None:
    """Make the file for the job's report, if the job will write one, and return its descriptor."""
    if spec.report_path is None:
        return None
    return os.open(spec.report_path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def surroundings_of(spec: LaunchSpec, report: int | None) -> Surroundings | None:
    """Return the job's surroundings, or None while its script is still running."""
    if spec.report_path is None or spec.exec_prefix:  # A container's prefix sets them itself.
        return Surroundings(cwd=spec.cwd, env=spec.env)
    if report is None:
        raise ReportLost
    status = os.fstat(report)
    text = os.pread(report, status.st_size, 0)
    if not text.endswith(b"\0\0"):
        if status.st_nlink:
            return None
        raise ReportLost
    cwd, *entries = text[:-2].split(b"\0")
    pairs = (entry.partition(b"=") for entry in entries)
    return Surroundings(cwd=cwd, env={name: value for name, _, value in pairs if name != b"_"})
