"""A workshop's downloads from the Store, for jobs that are starting and for those being staged."""

import asyncio
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

from gpubus.messages.copies import Copy
from gpubus.messages.files import SnapshotId, Tree
from gpubus.model.units import format_size
from gpubus.services.host.workshop.files import disk_work
from gpubus.services.host.workshop.files.chunks import IN_USE_S, ChunkCache, download, evict
from gpubus.services.host.workshop.files.copies.from_disk import StoreLink
from gpubus.services.host.workshop.files.copies.transfer import receive_copy
from gpubus.services.host.workshop.files.data.sets import DataSets
from gpubus.services.host.workshop.files.layers import Layer
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.start_faults import NoRoom


class Downloads:
    """Fetches snapshots and copies into the chunk cache.

    The jobs of a sweep take turns, so that the first one's download serves them all.
    """

    def __init__(self, layout: Layout, link: StoreLink, data_sets: DataSets) -> None:
        self.data_sets = data_sets
        self._layout = layout
        self._link = link
        self._turns = WeakValueDictionary[SnapshotId, asyncio.Lock]()
        self._holds = Counter[SnapshotId]()

    def cache_of(self, user: str) -> ChunkCache:
        return ChunkCache(self._layout.chunk_cache(user))

    def held(self) -> set[SnapshotId]:
        """Return the snapshots and copies whose chunks must stay in the cache."""
        return set(self._holds)

    @contextmanager
    def holding(self, user: str, roots: Iterable[bytes]) -> Iterator[None]:
        wanted = Counter(SnapshotId(user=user, root=root) for root in roots)
        self._holds += wanted
        try:
            yield
        finally:
            self._holds -= wanted

    async def snapshot(self, snapshot: SnapshotId, cache: ChunkCache) -> Tree:
        async with self._turns.setdefault(snapshot, asyncio.Lock()):
            return await self._link.driver.run(download(self._link.caller, snapshot, cache))

    async def copy(
        self, user: str, copies: Sequence[Copy], on_chunk: Callable[[int], None] | None = None
    ) -> Layer:
        """Fetch the first of the copies that the Store has. `on_chunk` gets each chunk's size."""
        cache = ChunkCache(self._layout.chunk_cache(user), on_chunk)
        first = SnapshotId(user=user, root=copies[0].root)
        async with self._turns.setdefault(first, asyncio.Lock()):
            if (missing_bytes := await self.missing_bytes(user, copies[0])) is not None:
                await self._make_room(user, missing_bytes + copies[0].size_bytes)
            return await self._link.driver.run(receive_copy(self._link.caller, user, copies, cache))

    async def missing_bytes(self, user: str, copy: Copy) -> int | None:
        """Return about how much of the copy is not in the cache, or None if all of it is."""
        return await disk_work.in_thread(lambda _: self.cache_of(user).missing_bytes(copy))

    async def _make_room(self, user: str, needed_bytes: int) -> None:
        """Evict old chunks and unused data sets if the disk is short, and raise if it still is."""
        cache = self._layout.chunk_cache(user)
        if shutil.disk_usage(cache).free < needed_bytes:
            held = self.held()
            await disk_work.in_thread(lambda _: evict([cache], 0, time.time() - IN_USE_S, held))
        if shutil.disk_usage(cache).free < needed_bytes:
            await self.data_sets.make_room_for_other_files(needed_bytes)
        if (free_bytes := shutil.disk_usage(cache).free) < needed_bytes:
            raise NoRoom(
                f"the host's disk has {format_size(free_bytes)} free, and the files need "
                f"{format_size(needed_bytes)} to be downloaded and unpacked.\n"
                "Free some space there with `gpubus prune`, or use another host."
            )
