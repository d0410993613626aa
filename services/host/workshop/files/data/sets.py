"""Keeps each version of a data set once, for all of a workshop's jobs.

A version is a cache of what the Store has, so it may be deleted whenever no job needs it. The disk
is the only record of which versions are here: see `versions.py`.
"""

import asyncio
import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from gpubus.bus.calls import Caller
from gpubus.messages.files import DIGEST_BYTES
from gpubus.messages.members import is_name
from gpubus.messages.records import Malformed
from gpubus.messages.specs import DataSet
from gpubus.model.errors import GpubusError
from gpubus.model.text import printable
from gpubus.model.units import format_size
from gpubus.runtime.driver import Driver
from gpubus.services.host.workshop.files.data import versions
from gpubus.services.host.workshop.files.data.versions import Version
from gpubus.services.host.workshop.start_faults import NoRoom, is_disk_full, kind_of

if TYPE_CHECKING:
    from gpubus.services.host.workshop.files.data.download import Download

Progress = Callable[[int, int], None]  # It takes the bytes done, and the bytes in all.

SHORT_BELOW_BYTES = 10 * 2**30  # The disk is short below this, or a twentieth of it if less.
LEAVE_FREE_BYTES = 256 * 2**20  # No download takes the last of the disk, which the ledger needs.
AWAIT_CHECK_S = 0.25  # How long a job's start waits to hear whether the last job changed the set.
OLDER_VERSIONS_USED = 2
LIKELY_CHANGE = 0.1  # A guess at the share of a set that differs from its older version.


class _Wanted:
    """A version that one or more calls of `fetch` are waiting for. One at a time downloads."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.listeners: list[Progress] = []
        self.download: Download | None = None


class DataSets:
    def __init__(
        self, folder: Path, caller: Caller, driver: Driver, in_use: Callable[[], Collection[bytes]]
    ) -> None:
        """`in_use` gives the roots that running or staged jobs need."""
        self._folder = folder
        self._caller = caller
        self._driver = driver
        self._in_use = in_use
        self._wanted: dict[Version, _Wanted] = {}
        self._checks: dict[Version, asyncio.Event] = {}  # Each is set when its check is over.
        self._check_again: set[Version] = set()
        self._deleting = asyncio.Lock()

    async def missing_bytes(self, data: DataSet) -> int | None:
        """Return None if the version is here, and otherwise about what a fetch would download."""
        if not _is_valid(data):
            return data.size_bytes
        version = Version.of(self._folder, data)
        if version.is_usable():
            return None
        missing = data.size_bytes
        if older := self._older_versions(data):
            missing = max(missing - _size_of(older[0]), int(missing * LIKELY_CHANGE))
        if (wanted := self._wanted.get(version)) and wanted.download:
            missing = min(missing, data.size_bytes - wanted.download.done_bytes)
        return missing

    async def fetch(self, data: DataSet, progress: Progress) -> Path:
        """Return the folder of the version's files, after downloading it if it is not here."""
        if not _is_valid(data):
            raise GpubusError("the job names a data set wrongly.")
        version = Version.of(self._folder, data)
        wanted = self._wanted.setdefault(version, _Wanted())
        wanted.listeners.append(progress)
        try:
            if check := self._checks.get(version):
                with suppress(TimeoutError):
                    await asyncio.wait_for(check.wait(), AWAIT_CHECK_S)
            async with wanted.turn:
                if not version.is_usable():
                    await self._download(version, data, wanted)
            with suppress(OSError):
                os.utime(version.path)
            return version.files
        finally:
            wanted.listeners.remove(progress)
            if not wanted.listeners:
                del self._wanted[version]

    async def check(self, data: DataSet) -> None:
        """Look whether a job has changed the version. If so, no later job gets that copy."""
        version = Version.of(self._folder, data)
        if not _is_valid(data) or not version.is_usable():
            return
        with suppress(OSError):
            os.utime(version.path)
        if version in self._checks:  # However many jobs end meanwhile, one more look will do.
            self._check_again.add(version)
            return
        self._checks[version] = over = asyncio.Event()
        self._check_again.add(version)
        try:
            while version in self._check_again:
                self._check_again.remove(version)
                if await self._mark_if_changed(version):
                    # Other versions may have the changed file too, as a hard link.
                    for other in versions.all_versions(self._folder):
                        if other.owner == data.owner:
                            await self._mark_if_changed(other)
        finally:
            self._check_again.discard(version)
            del self._checks[version]
            over.set()
        await self._delete(_is_spoiled)

    def note_user(self, data: DataSet, user: str) -> None:
        if _is_valid(data):
            Version.of(self._folder, data).note_user(user)

    async def prune(self, user: str | None, used_before: float) -> int:
        """Delete the unused versions that the user owns, or alone has used. None means everyone.

        Return the bytes freed.
        """

        def should_go(version: Version) -> bool:
            is_theirs = user in (None, version.owner) or version.users() == {user}
            return is_theirs and version.used_at() <= used_before

        return await self._delete(should_go)

    async def make_room(self, drafts_used_before: float = -inf) -> None:
        """Delete unused versions, the least recently used first, while the disk is short.

        Spoiled versions and old drafts go in any case.
        """
        await self._delete(_is_spoiled)
        await self._delete(lambda each: each.is_draft and each.used_at() < drafts_used_before)
        await self._delete(lambda _: self._spare_bytes(SHORT_BELOW_BYTES) < 0)

    async def _download(self, version: Version, data: DataSet, wanted: _Wanted) -> None:
        # Only a workshop that has data sets to download needs SQLite and ctypes.
        from gpubus.services.host.workshop.files.data.download import Download

        wanted.download = download = Download(version, data, self._caller, self._driver)

        def tell() -> None:
            for listener in list(wanted.listeners):
                listener(download.done_bytes, data.size_bytes)

        older = self._older_versions(data)
        make_room = partial(self._make_room_for, older)
        what = f"data set {printable(data.name)} (version {data.version})"
        try:
            if not version.draft.path.exists():  # A hopeless download is refused before it begins.
                await make_room(max(data.size_bytes - sum(map(_size_of, older)), 0))
            tell()
            await download.run(older, make_room, tell)
        except OSError as error:
            if not is_disk_full(error):
                raise kind_of(error)(f"cannot write {what} on the host: {error}.") from None
            await self._delete_draft(version)
            raise NoRoom(
                f"the host's disk has no room for {what}: {error.strerror}.\n"
                f"Free some space under {self._folder.parent} there, or use another host."
            ) from None
        except Malformed as error:
            await self._delete_draft(version)
            raise GpubusError(f"{what} cannot be used: {error}.") from None
        except GpubusError as error:
            raise GpubusError(f"cannot download {what}: {error}") from None
        finally:
            wanted.download = None

    def _older_versions(self, data: DataSet) -> list[Version]:
        """Return the versions of the same set that are worth reusing, the last used first."""
        namesakes = [
            version
            for version in reversed(versions.all_versions(self._folder))
            if version.owner == data.owner
            and not version.path.suffix
            and (record := version.record())
            and record.name == data.name
        ]
        return namesakes[:OLDER_VERSIONS_USED]

    async def make_room_for_other_files(self, needed_bytes: int) -> None:
        """Evict unused versions, if that is enough to free so much of the disk."""
        with contextlib.suppress(OSError):
            await self._make_room_for([], needed_bytes)

    async def _make_room_for(self, older: list[Version], needed_bytes: int) -> None:
        """Evict what a download needs evicted, and the `older` versions that it reuses last."""
        unused = filter(self._is_unused, versions.all_versions(self._folder))
        evictable_bytes = sum(map(_size_of, unused))
        if needed_bytes <= self._spare_bytes(LEAVE_FREE_BYTES) + evictable_bytes:
            await self._delete(
                lambda v: v not in older and self._spare_bytes(SHORT_BELOW_BYTES) < needed_bytes
            )
            await self._delete(lambda _: self._spare_bytes(LEAVE_FREE_BYTES) < needed_bytes)
            evictable_bytes = 0
        if needed_bytes > (spare_bytes := self._spare_bytes(LEAVE_FREE_BYTES)):
            most = format_size(max(spare_bytes + evictable_bytes, 0))
            fact = f"it needs {format_size(needed_bytes)}, and at most {most} can be had"
            raise OSError(errno.ENOSPC, fact)

    def _spare_bytes(self, margin_bytes: int) -> int:
        """Return the free space beyond a margin, less what the downloads under way will take."""
        place = next(path for path in (self._folder, *self._folder.parents) if path.exists())
        disk = shutil.disk_usage(place)
        promised = sum(each.download.disk_bytes for each in self._wanted.values() if each.download)
        return disk.free - promised - min(margin_bytes, disk.total // 20)

    def _is_unused(self, version: Version) -> bool:
        needed = {root.hex() for root in self._in_use()}
        needed.update(wanted.root_hex for wanted in self._wanted)
        return version.root_hex not in needed

    async def _delete(self, should_go: Callable[[Version], bool]) -> int:
        """Ask about each unused version, oldest first, and delete it if it should go by then."""
        freed_bytes = 0
        async with self._deleting:
            for version in versions.all_versions(self._folder):
                if self._is_unused(version) and should_go(version):
                    freed_bytes += await _remove(version)
        return freed_bytes

    async def _delete_draft(self, version: Version) -> None:
        async with self._deleting:
            await _remove(version.draft)

    async def _mark_if_changed(self, version: Version) -> bool:
        if version.is_usable() and await asyncio.to_thread(version.has_changed):
            version.mark_changed()
            return True
        return False


async def _remove(version: Version) -> int:
    """Take a version out of sight at once, and then delete it. Return the bytes freed."""
    try:
        trash = version.to_trash()
    except OSError:
        return 0
    return await asyncio.to_thread(trash.delete)


def _is_valid(data: DataSet) -> bool:
    """Return whether a job's record of a set is fit to become a path."""
    return is_name(data.owner) and len(data.root) == DIGEST_BYTES


def _is_spoiled(version: Version) -> bool:
    return not version.is_draft and not version.is_usable()


def _size_of(version: Version) -> int:
    record = version.record()
    return record.size_bytes if record else 0
