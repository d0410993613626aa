"""Notices that a job without a snapshot had its code edited between its submit and its start.

The check only gives a warning, so it is kept cheap: it reads the times of a bounded number of
files, reuses them for the jobs that follow, and gives up on a slow file system.
"""

import asyncio
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from gpubus.model.text import path_text, some_of
from gpubus.services.host.keeper.landlock import Rules
from gpubus.services.host.workshop.launch.confinement.jobs_rights import start_reading

LEAST_WAIT_S = 0.05
MOST_ENTRIES = 5000
MOST_WORDS = 100  # Only so many of a command's arguments are read, and of each argument's words.
REUSE_FACTOR = 50  # A scan is reused for this many times as long as it took.
LONGEST_REUSE_S = 10.0
PATIENCE_S = 2.0
MOST_PACKAGE_LEVELS = 12
_CODE = (b".py", b".sh")
_SETTINGS = (b".yaml", b".yml", b".toml")  # Jobs write these too, so only named ones count.


class _Scan(NamedTuple):
    cwd: bytes
    named: frozenset[bytes]  # The files that the command names.
    rules: Rules | None  # Those of the confined job that the scan was made for.
    good_until_s: float
    changed_at: dict[bytes, float]  # The Unix time of each file, by its path from `cwd`.


class StaleCodeCheck:
    """Compares the times of a job's source files with the time of its submit."""

    def __init__(self) -> None:
        self._last_scan: _Scan | None = None  # The jobs of a sweep share one scan.
        self._stuck_thread: threading.Thread | None = None

    async def warning(
        self, cwd: bytes, argv: tuple[bytes, ...], waited_s: float, rules: Rules | None = None
    ) -> str | None:
        """Return a warning that names the files that changed in the last `waited_s`, if any did."""
        if waited_s < LEAST_WAIT_S:
            return None
        submitted_at = time.time() - waited_s
        named = _files_named_in(argv)
        if not named and not any(b"python" in argument for argument in argv[:MOST_WORDS]):
            return None
        changed_at = (await self._recent_scan(cwd, named, rules)).changed_at
        now_at = time.time()  # A time in the future comes from another machine's clock.
        edited = sorted(path for path, at in changed_at.items() if submitted_at < at <= now_at)
        if not edited:
            return None
        names = some_of([path_text(path)[-100:] for path in edited], 3)
        return f"{names} changed while it waited; --snapshot keeps the code as it was at submit"

    async def _recent_scan(self, cwd: bytes, named: frozenset[bytes], rules: Rules | None) -> _Scan:
        began_s = time.monotonic()
        last = self._last_scan
        is_fresh = last is not None and began_s <= last.good_until_s
        if last and is_fresh and (last.cwd, last.named, last.rules) == (cwd, named, rules):
            return last
        changed_at = await self._scan_in_thread(cwd, named, rules)
        reuse_s = min(REUSE_FACTOR * (time.monotonic() - began_s), LONGEST_REUSE_S)
        self._last_scan = _Scan(
            cwd=cwd, named=named, rules=rules, good_until_s=began_s + reuse_s, changed_at=changed_at
        )
        return self._last_scan

    async def _scan_in_thread(
        self, cwd: bytes, named: frozenset[bytes], rules: Rules | None
    ) -> dict[bytes, float]:
        """Return the files' times, or an empty dict if reading them takes too long.

        A hung file server may keep the thread for good. So it is not one of asyncio's own threads,
        and no other is started while it lives.
        """
        if self._stuck_thread and self._stuck_thread.is_alive():
            return {}
        thread, found = start_reading(rules, lambda: _change_times(cwd, named))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(found), PATIENCE_S)
        except TimeoutError:
            self._stuck_thread = thread
            return {}


def _files_named_in(argv: tuple[bytes, ...]) -> frozenset[bytes]:
    """Return the code and settings files in a command, whether alone or as in `--config=FILE`."""
    words = (word for argument in argv[:MOST_WORDS] for word in argument.split()[:MOST_WORDS])
    values = (word.rpartition(b"=")[2] for word in words)
    return frozenset(value for value in values if value.endswith(_CODE + _SETTINGS))


def _change_times(cwd: bytes, named: frozenset[bytes]) -> dict[bytes, float]:
    """Return the times of the named files, and of the Python files that the job could import."""
    paths = {os.path.normpath(os.path.join(cwd, name)) for name in named}
    script_folders = {os.path.dirname(path) for path in paths if path.endswith(b".py")}
    for top in {cwd, os.path.join(cwd, b"src"), *script_folders}:
        paths.update(p for p in islice(_importable(top), MOST_ENTRIES) if p.endswith(b".py"))
    times = {}
    for path in paths:
        with suppress(OSError):
            times[os.path.relpath(path, cwd)] = os.stat(path).st_mtime
    return times


def _importable(folder: bytes, depth: int = 0) -> Iterator[bytes]:
    """Yield the paths in the folder, and in the Python packages under it."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.path
            may_enter = depth < MOST_PACKAGE_LEVELS and entry.is_dir(follow_symlinks=False)
            if may_enter and os.path.exists(entry.path + b"/__init__.py"):
                yield from _importable(entry.path, depth + 1)
