"""A lease's folder: all that a keeper and a later host daemon need to share.

claim      made once, by whoever gets there first: the keeper that runs the job, or the
           daemon, which thereby proves that the job never started and never will
outcome    how the job ended, written once all its processes are gone
.outcome   room for that, which the keeper takes beforehand, since the job may fill the disk
term       with failover: the uptime at which its lease is over, unless renewed
limits     its time and its grace, if they have changed since its launch
notices    lines from the host, for the keeper to put in the job's stderr
stdin.sock with `--stdin`: the socket on which the keeper takes the job's input
exec.sock  the socket on which the keeper takes commands to run in the job
stdout.N   the output from byte N on, and so for stderr
"""

from __future__ import annotations

import json
import os
import time
from typing import Any

FORMAT = 1
OUTCOME_ROOM_BYTES = 4096


def uptime_s() -> float:
    """Return the time by a clock that all processes on this boot share."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LeaseFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    def claim(self, fields: dict[str, Any]) -> bool:
        """Make the claim, and return False if somebody else has made it already."""
        draft = self._draft(fields)
        try:
            os.link(draft, f"{self.path}/claim")
        except FileExistsError:
            return False
        finally:
            os.unlink(draft)
        return True

    def read_claim(self) -> dict[str, Any] | None:
        return self._read("claim")

    def keep_room_for_outcome(self) -> None:
        _overwrite(f"{self.path}/.outcome", bytes(OUTCOME_ROOM_BYTES))

    def write_outcome(self, fields: dict[str, Any]) -> None:
        _overwrite(f"{self.path}/.outcome", _encoded(fields))
        os.rename(f"{self.path}/.outcome", f"{self.path}/outcome")

    def read_outcome(self) -> dict[str, Any] | None:
        return self._read("outcome")

    def write_term(self, until_s: float) -> None:
        """Write the term in place, so that a full disk cannot stop a renewal."""
        fd = os.open(os.path.join(self.path, "term"), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(fd, json.dumps({"format": FORMAT, "until_s": until_s}).encode().ljust(64), 0)
        finally:
            os.close(fd)

    def read_term(self) -> float:
        """Return the uptime at which the term ends. A reading that meets a write is repeated."""
        fields = self._read("term") or self._read("term") or {}
        return float(fields.get("until_s", 0))

    def write_limits(self, time_s: float | None, grace_s: float) -> None:
        draft = self._draft({"time_s": time_s, "grace_s": grace_s})
        os.rename(draft, os.path.join(self.path, "limits"))

    def read_limits(self) -> dict[str, Any] | None:
        return self._read("limits") if os.access(f"{self.path}/limits", os.F_OK) else None

    def add_notice(self, text: str) -> None:
        with open(os.path.join(self.path, "notices"), "ab") as file:
            file.write(f"gpubus: {text}\n".encode())

    def read_notices(self, offset: int) -> bytes:
        with open(os.path.join(self.path, "notices"), "rb") as file:
            return file.read()[offset:]

    def sync(self) -> None:
        """Make the outcome survive a power cut."""
        for path in (os.path.join(self.path, "outcome"), self.path):
            fd = os.open(path, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)

    def _draft(self, fields: dict[str, Any]) -> str:
        path = f"{self.path}/.draft.{os.getpid()}"
        _overwrite(path, _encoded(fields))
        return path

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            with open(os.path.join(self.path, name), "rb") as file:
                fields: dict[str, Any] = json.load(file)
        except (FileNotFoundError, NotADirectoryError, ValueError):  # A power cut can empty it.
            return None
        return fields


def _encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}).encode()


def _overwrite(path: str, data: bytes) -> None:
    """Make this the file's content, in the space that the file already has."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        written = 0
        while written < len(data):
            written += os.write(fd, data[written:])
        if os.fstat(fd).st_size > written:
            os.ftruncate(fd, written)
    finally:
        os.close(fd)
