"""Frees a workshop's disk of old workspaces, environments, logs, chunks and data sets.

Outputs that nobody has fetched are removed only if a request asks for exactly that. Nothing that a
running job uses is removed, nor the folder of a job whose files an unfinished job needs. Every time
in this module is a Unix time, as files have.
"""

import asyncio
import contextlib
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Collection
from math import inf
from pathlib import Path

from gpubus.home.folders import remove_tree
from gpubus.messages.files import Prune, Pruned, SnapshotId
from gpubus.messages.specs import Ranges
from gpubus.model.ranges import merged
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.facts import HostFacts
from gpubus.services.host.workshop.files.chunks import IN_USE_S, evict
from gpubus.services.host.workshop.files.data.sets import DataSets
from gpubus.services.host.workshop.files.layout import PACKAGES_FILE, Layout
from gpubus.services.host.workshop.files.workspace import DRAFT

STALE_DRAFT_S = 86400.0
MOST_UNFETCHED_NAMED = 1000
ALL_USERS = "*"  # A user's name goes into a glob pattern.


class Pruner:
    """Removes what a user asks it to, and what the host's settings say not to keep.

    `running` must be a live view of the workshop's leases. `busy_workspaces` and `held` give the
    other workspaces that are being read, and the snapshots and copies that will soon be unpacked.
    """

    def __init__(
        self,
        layout: Layout,
        facts: HostFacts,
        running: Collection[LeaseRecord],
        *,
        data_sets: DataSets,
        busy_workspaces: Callable[[], set[Path]],
        held: Callable[[], set[SnapshotId]],
    ) -> None:
        self.needed: Ranges = ()  # The jobs of the scheduler's last KeepFolders.
        self._data_sets = data_sets
        self._busy_workspaces = busy_workspaces
        self._held = held
        self._layout = layout
        self._facts = facts
        self._running = running

    async def prune(self, request: Prune) -> Pruned:
        user = request.user or ALL_USERS
        before = self._layout.clock_log.prune_cutoff(request.older_than_s, time.time())
        workspaces, unfetched = await self._old_workspaces(
            user,
            before,
            even_unfetched=request.unfetched,
            resumable=request.resumable,
            needed=request.needed,
        )
        doomed = workspaces + self._idle_environments(user, before)
        doomed += await self._old_temporary_files(user, before)
        if request.history:
            doomed += await self._old_logs(user, before, request.needed)
        data_bytes = await self._data_sets.prune(request.user, before)
        if any(lease.has_snapshot for lease in self._running):
            before = min(before, self._in_use_since())
        freed_bytes = await self._remove(doomed, user, cache_limit_bytes=0, used_before=before)
        return Pruned(freed_bytes=freed_bytes + data_bytes, jobs=0, unfetched=unfetched)

    async def expire(self) -> None:
        """Apply the host's settings `keep_fetched`, `keep_logs` and `cache_limit`."""
        facts = self._facts
        fetched_before = self._cutoff(facts.keep_fetched_s)
        doomed, _ = await self._old_workspaces(ALL_USERS, fetched_before, is_expiry=True)
        doomed += await self._old_temporary_files(ALL_USERS, fetched_before)
        if facts.keep_logs_s is not None:
            doomed += await self._old_logs(ALL_USERS, self._cutoff(facts.keep_logs_s))
        await self._remove(doomed, ALL_USERS, facts.cache_limit_bytes, self._in_use_since())
        await self._data_sets.make_room(drafts_used_before=self._cutoff(STALE_DRAFT_S))

    def _cutoff(self, keep_s: float | None) -> float:
        """Return the time before which a file has been kept for long enough. None is for ever."""
        return -inf if keep_s is None else self._layout.clock_log.expiry_cutoff(keep_s, time.time())

    def _in_use_since(self) -> float:
        return self._layout.clock_log.prune_cutoff(IN_USE_S, time.time())

    async def _remove(
        self, doomed: list[Path], user: str, cache_limit_bytes: int, used_before: float
    ) -> int:
        """Remove the folders, cut the chunk cache down to its limit, and return the bytes freed."""
        held = self._held()

        def remove() -> int:
            freed_bytes = sum(remove_tree(str(path)) for path in doomed)
            caches = list(self._layout.top.glob(f"cache/{user}"))
            return freed_bytes + evict(caches, cache_limit_bytes, used_before, held)

        return await asyncio.to_thread(remove)

    async def _old_workspaces(
        self,
        user: str,
        before: float,
        even_unfetched: bool = False,
        resumable: Collection[int] | None = None,
        needed: Ranges = (),
        is_expiry: bool = False,
    ) -> tuple[list[Path], tuple[int, ...]]:
        """Return the workspaces to remove, and the ids of the jobs whose old workspaces stay.

        A workspace is renamed out of the way first, so that no job starts from a part of it.
        """
        found = await self._find_with_times(f"work/{user}/*")
        busy = {self._layout.workspace(lease).path for lease in self._running}
        busy |= self._busy_workspaces()
        needed = merged([*needed, *self.needed])
        stale_before = self._layout.clock_log.prune_cutoff(STALE_DRAFT_S, time.time())
        doomed = []
        kept_ids = set()
        for path, changed_at in found:
            if path.name.startswith(DRAFT):
                if changed_at < stale_before:
                    doomed.append(path)
                continue
            if path in busy or changed_at > before:
                continue
            job_id = _job_id_of(path)
            has_no_outputs = (path / "no-outputs").exists()
            outputs_may_go = even_unfetched or has_no_outputs or (path / "fetched").exists()
            if job_id is not None and (is_among(job_id, needed) or not outputs_may_go):
                kept_ids.add(job_id)
            elif _may_resume(path, job_id, resumable) and not (is_expiry and has_no_outputs):
                if job_id is not None and not has_no_outputs:
                    kept_ids.add(job_id)
            elif outputs_may_go:
                with contextlib.suppress(OSError):  # A full disk may refuse even a new name.
                    path = path.rename(path.with_name(f"{DRAFT}.{path.name}.{time.time_ns()}"))
                doomed.append(path)
        return doomed, tuple(sorted(kept_ids)[:MOST_UNFETCHED_NAMED])

    async def _old_logs(self, user: str, before: float, needed: Ranges = ()) -> list[Path]:
        """Return the old leases' folders. A needed job's may be the proof that it wrote nothing."""
        found = await self._find_with_times(f"jobs/{user}/*")
        busy = {self._layout.folder(lease).path for lease in self._running}
        needed = merged([*needed, *self.needed])
        return [
            path
            for path, changed_at in found
            if changed_at <= before
            and str(path) not in busy
            and ((job_id := _job_id_of(path)) is None or not is_among(job_id, needed))
        ]

    async def _old_temporary_files(self, user: str, before: float) -> list[Path]:
        """Return what confined jobs have left in the TMPDIR of each user who has no job running."""
        found = await self._find_with_times(f"tmp/{user}/*")
        busy_users = {lease.user for lease in self._running}
        old = []
        for path, changed_at in found:
            if changed_at <= before and path.parent.name not in busy_users:
                with contextlib.suppress(OSError):  # No new job can then take up a part of it.
                    old.append(path.rename(path.with_name(f"{DRAFT}.{os.urandom(8).hex()}")))
        return old

    def _idle_environments(self, user: str, before: float) -> list[Path]:
        """Rename the unused environments out of the way, and return their new paths.

        This method never awaits, so no job can take up an environment between the check and the
        renaming.
        """
        busy = set()
        for lease in self._running:
            with contextlib.suppress(OSError):
                in_use = Path(self._layout.folder(lease).path, PACKAGES_FILE).read_bytes()
                busy.update(in_use.split(b"\0"))
        doomed = []
        for venv in list(self._layout.top.glob(f"envs/{user}/*/")):
            with contextlib.suppress(OSError):
                last_use = venv / "ready" if (venv / "ready").exists() else venv
                if bytes(venv) not in busy and last_use.stat().st_mtime <= before:
                    doomed.append(venv.rename(venv.with_name(f"{DRAFT}.{time.time_ns()}")))
        return doomed

    async def _find_with_times(self, pattern: str) -> list[tuple[Path, float]]:
        """Return each path that matches, with the time at which it last changed."""

        def find() -> list[tuple[Path, float]]:
            found = []
            for path in self._layout.top.glob(pattern):
                with contextlib.suppress(OSError):
                    found.append((path, path.stat().st_mtime))
            return found

        return await asyncio.to_thread(find)


def is_among(job_id: int, ranges: Ranges) -> bool:
    after = bisect_right(ranges, job_id, key=lambda each: each[0])
    return after > 0 and job_id <= ranges[after - 1][1]


def _job_id_of(folder: Path) -> int | None:
    stem = folder.name.partition(".")[0]
    return int(stem) if stem.isdigit() else None


def _may_resume(workspace: Path, job_id: int | None, resumable: Collection[int] | None) -> bool:
    """Return whether a later attempt may go on in this workspace.

    `resumable` lists the jobs that may still run. Without that list, only the owner's fetch of all
    the outputs shows that a job is over.
    """
    is_over = (workspace / "fetched").exists() if resumable is None else job_id not in resumable
    return not is_over and (workspace / "resumable").exists()
