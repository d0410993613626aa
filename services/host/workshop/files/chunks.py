"""Downloads a snapshot's chunks from the Store, and keeps them in a cache for later jobs.

Nothing here is fsynced: each chunk is checked as it is read, and can be fetched again.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable
from math import inf
from pathlib import Path
from typing import Protocol

from gpubus.bus.calls import Caller, Operation
from gpubus.bus.transfer import in_frames, pipeline
from gpubus.home.paths import make_private
from gpubus.messages import trees
from gpubus.messages.copies import Copy
from gpubus.messages.files import CHUNK_BYTES, Chunks, Entry, GetChunks, SnapshotId, Tree
from gpubus.messages.members import STORE
from gpubus.messages.records import Malformed
from gpubus.model.errors import GpubusError
from gpubus.services.host.workshop.start_faults import is_disk_full

IN_USE_S = 60.0  # A chunk that was used this lately may be about to be unpacked.


class Cache(Protocol):
    """Chunks by their digests. The simulator has a cache in memory."""

    def has(self, digest: bytes) -> bool: ...

    def get(self, digest: bytes) -> bytes | None:
        """Return the chunk, or None if it is missing or damaged. After None, `has` is False."""

    def put(self, digest: bytes, chunk: bytes) -> None: ...


class ChunkCache:
    """One user's chunks, as files named for their digests. One is made for each download."""

    def __init__(self, folder: Path, on_put: Callable[[int], None] | None = None) -> None:
        self._on_put = on_put  # It is given the size of each chunk that arrives.
        self._folder = str(make_private(folder))
        self._just_checked: set[bytes] = set()  # These were checked as they arrived.

    def has(self, digest: bytes) -> bool:
        try:
            os.utime(self._path(digest))  # Mark it as used, which `evict` goes by.
        except FileNotFoundError:
            return False
        return True

    def get(self, digest: bytes) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            with open(self._path(digest), "rb") as file:
                chunk = file.read()
            if digest in self._just_checked or trees.digest(chunk) == digest:
                return chunk
            os.unlink(self._path(digest))
        return None

    def put(self, digest: bytes, chunk: bytes) -> None:
        try:
            with open(self._path(digest), "xb") as file:
                file.write(chunk)
            self._just_checked.add(digest)
        except FileExistsError:  # Another download has put it, and may be reading it now.
            pass
        except OSError as error:
            # A host whose disk is full takes no jobs, so a download that filled it is given back.
            for unwanted in (digest, *(self._just_checked if is_disk_full(error) else ())):
                with contextlib.suppress(OSError):
                    os.unlink(self._path(unwanted))
            raise
        if self._on_put:
            self._on_put(len(chunk))

    def chunk_sizes_of(self, root: bytes) -> dict[bytes, int] | None:
        """Return the sizes of all a snapshot's chunks, or None if its tree is not in the cache."""
        with contextlib.suppress(Malformed):
            listing = self.get(root) or b""
            parts = {digest: self.get(digest) or b"" for digest in trees.parts_of(listing)}
            tree = trees.read_tree(b"".join(parts[digest] for digest in trees.parts_of(listing)))
            sizes = {digest: len(part) for digest, part in parts.items()}
            return {root: len(listing)} | sizes | _sizes_in(tree)
        return None

    def missing_bytes(self, copy: Copy) -> int | None:
        """Return about how much of the copy the cache lacks, or None if it has all of it."""
        sizes = self.chunk_sizes_of(copy.root)
        if sizes is None:
            return copy.size_bytes
        return sum(size for digest, size in sizes.items() if not self.has(digest)) or None

    def drop_damaged(self, entries: Iterable[Entry]) -> None:
        """Read every chunk of the entries, which deletes those that are damaged."""
        for entry in entries:
            for digest, _, _ in trees.pieces(entry):
                self.get(digest)

    def _path(self, digest: bytes) -> str:
        return f"{self._folder}/{digest.hex()}"


def evict(
    folders: list[Path], limit_bytes: int, used_before: float, held: Collection[SnapshotId] = ()
) -> int:
    """Delete the least recently used chunks until the rest fit, and return the bytes freed.

    A chunk that was used after the Unix time `used_before` is kept in any case, and so is one of a
    `held` snapshot. Each folder is named for its user.
    """
    spared = {
        f"{folder}/{digest.hex()}"
        for folder in folders
        for snapshot in held
        if snapshot.user == folder.name
        for digest in ChunkCache(folder).chunk_sizes_of(snapshot.root) or ()
    }
    chunks: list[tuple[os.stat_result, str]] = []
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            chunks += [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    by_last_use = sorted((status.st_mtime, status.st_size, path) for status, path in chunks)
    excess_bytes = sum(status.st_size for status, _ in chunks) - limit_bytes
    freed_bytes = 0
    for used_at, size_bytes, path in by_last_use:
        if freed_bytes < excess_bytes and used_at <= used_before and path not in spared:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
                freed_bytes += size_bytes
    return freed_bytes


def download(
    caller: Caller, snapshot: SnapshotId, cache: Cache, name: str = "its snapshot"
) -> Operation[Tree]:
    """Fetch the snapshot's chunks that the cache lacks, and return the snapshot's tree.

    The download waits through any outage of the Store. After a restart, it goes on from what is in
    the cache. An error calls the snapshot by `name`.
    """
    try:
        (listing,) = yield from read_chunks(caller, snapshot.user, [snapshot.root], cache)
        parts = yield from read_chunks(caller, snapshot.user, trees.parts_of(listing), cache)
        tree = trees.read_tree(b"".join(parts))
    except Malformed as error:
        raise GpubusError(f"{name} cannot be used: {error}") from None
    yield from _fetch_missing(caller, snapshot.user, _sizes_in(tree), cache)
    return tree


def _sizes_in(tree: Tree) -> dict[bytes, int]:
    return {digest: size for entry in tree.entries for digest, _, size in trees.pieces(entry)}


def read_chunks(
    caller: Caller, user: str, digests: list[bytes], cache: Cache
) -> Operation[list[bytes]]:
    while None in (chunks := [cache.get(digest) for digest in digests]):
        yield from _fetch_missing(caller, user, dict.fromkeys(digests, CHUNK_BYTES), cache)
    return [chunk for chunk in chunks if chunk is not None]


def _fetch_missing(
    caller: Caller, user: str, sizes: dict[bytes, int], cache: Cache
) -> Operation[None]:
    """Fetch those of the chunks that the cache lacks. `sizes` is keyed by their digests."""

    def keep(request: GetChunks, answer: Chunks) -> None:
        if b"".join(map(trees.digest, answer.chunks)) != request.digests:
            raise GpubusError("its snapshot is damaged in the Store")
        for digest, chunk in zip(trees.split(request.digests), answer.chunks, strict=True):
            cache.put(digest, chunk)

    missing = ((digest, size) for digest, size in sizes.items() if not cache.has(digest))
    requests = (GetChunks(user=user, digests=b"".join(group)) for group in in_frames(missing))
    yield from pipeline(caller, STORE, requests, Chunks, keep, patience_s=inf)
