"""The form that a copy has in the Store, and the operations that move one. None touches a disk.

A copy is a tree of chunks, as a snapshot is. The job's files are under `files/`. Beside that folder
is the file `about`, a record of the copy's format and of what the job had deleted.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from gpubus.bus.calls import Caller, Operation, call
from gpubus.bus.transfer import pipeline
from gpubus.bus.uploads import DIGESTS_IN_A_FRAME, Packed, Progress, send_missing, upload
from gpubus.messages import trees
from gpubus.messages.copies import Copy
from gpubus.messages.files import (
    CHUNK_BYTES,
    DIGEST_BYTES,
    AskRoom,
    Entry,
    FindMissing,
    Missing,
    Room,
    SnapshotId,
    Tree,
)
from gpubus.messages.limits import MAX_SNAPSHOT_FILES
from gpubus.messages.members import STORE
from gpubus.messages.records import Malformed, Natural, Record, pack, unpack
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.model.units import format_size
from gpubus.services.host.workshop.files.chunks import Cache, download, read_chunks
from gpubus.services.host.workshop.files.layers import Layer
from gpubus.services.host.workshop.start_faults import HostFault

FORMAT = 1
FILES = b"files"
ABOUT = b"about"
MOST_ENTRIES = MAX_SNAPSHOT_FILES - 2  # `files` and `about` are in the tree too.
MOST_BYTES = 400 * 2**30  # The digests of any more would not fit in a tree.
BATCH_BYTES = 8 * 2**20  # How much of the files is in memory at once.


class About(Record, frozen=True, kw_only=True):
    format: Natural = FORMAT
    deleted: tuple[bytes, ...] = ()


class Piece(NamedTuple):
    """Where one chunk is in a file."""

    digest: bytes
    entry: Entry
    offset: int
    size: int


ReadPieces = Callable[[list[Piece]], Operation[dict[bytes, bytes]]]  # It gives chunks by digest.


class Sealable(NamedTuple):
    """A copy whose files have been hashed."""

    copy: Copy
    entries: Sequence[Entry]
    own_chunks: dict[bytes, bytes]  # Those of its tree and of `about`, by digest.


def check_size(entries: Sequence[Entry]) -> None:
    """Refuse files that no copy could hold, before any of them is read."""
    if len(entries) > MOST_ENTRIES:
        raise GpubusError(
            f"there are {len(entries):,} files and folders, and a copy holds fewer than "
            f"{MAX_SNAPSHOT_FILES:,}.\nHave the job put small files in an archive."
        )
    if (size_bytes := sum(entry.size for entry in entries)) > MOST_BYTES:
        raise GpubusError(
            f"the files have {format_size(size_bytes)}, and a copy holds "
            f"{format_size(MOST_BYTES)} at most."
        )


def sealable(entries: Sequence[Entry], deleted: Sequence[bytes]) -> Sealable:
    """Return the copy of these entries, whose files have their chunks' digests as content."""
    about = pack(About(deleted=tuple(deleted)))
    chunks = [about[at : at + CHUNK_BYTES] for at in range(0, len(about), CHUNK_BYTES)]
    content = b"".join(map(trees.digest, chunks))
    listed = (
        Entry(path=ABOUT, kind="file", size=len(about), content=content),
        Entry(path=FILES, kind="folder", mode=0o700),
        *(entry._replace(path=FILES + b"/" + entry.path) for entry in entries),
    )
    chunks += trees.as_chunks(Tree(entries=listed))
    copy = Copy(
        root=trees.digest(chunks[-1]),
        files=sum(1 for entry in entries if entry.kind != "folder"),
        size_bytes=sum(entry.size for entry in entries),
    )
    return Sealable(copy, entries, {trees.digest(chunk): chunk for chunk in chunks})


class OverQuota(GpubusError):
    """A copy does not fit in its owner's quota."""


def send_copy(
    caller: Caller, user: str, files: Sealable, read: ReadPieces, progress: Progress
) -> Operation[Copy]:
    """Send the chunks that the Store lacks, and seal the copy. Past the quota, none is sent."""

    def as_packed(chunks: dict[bytes, bytes]) -> Packed:
        sizes = {digest: len(chunk) for digest, chunk in chunks.items()}
        return Packed(root=files.copy.root, sizes=sizes, read=chunks.__getitem__, user=user)

    missing = yield from _find_missing(caller, user, files.entries)
    total_bytes = sum(piece.size for piece in _pieces_among(files.entries, set(missing)))
    room = yield from call(caller, STORE, AskRoom(user=user), Room)
    if total_bytes and room.used_bytes + total_bytes > room.quota_bytes:
        raise OverQuota(
            f"the files need {format_size(total_bytes)} more in the Store, where {user} has used "
            f"{format_size(room.used_bytes)} of a quota of {format_size(room.quota_bytes)}.\n"
            "Free some with `gpubus prune`, or have the admin raise quota under [store]."
        )
    done_bytes = 0
    progress(done_bytes, total_bytes)
    for batch in _in_batches(_pieces_among(files.entries, missing)):
        chunks = yield from read(batch)
        yield from send_missing(caller, as_packed(chunks), lambda done, total: None)
        done_bytes += sum(piece.size for piece in batch)
        progress(done_bytes, total_bytes)
    yield from upload(caller, as_packed(files.own_chunks), lambda done, total: None)
    return files.copy


def receive_copy(
    caller: Caller, user: str, copies: Sequence[Copy], cache: Cache
) -> Operation[Layer]:
    """Download the first of the copies that the Store still has, and return what is in it."""
    for copy in copies[:-1]:
        try:
            return (yield from _receive(caller, user, copy, cache))
        except Unreachable:  # The copy may be fine, so an older one must not take its place.
            raise
        except GpubusError:
            continue
    return (yield from _receive(caller, user, copies[-1], cache))


def _receive(caller: Caller, user: str, copy: Copy, cache: Cache) -> Operation[Layer]:
    tree = yield from download(caller, SnapshotId(user=user, root=copy.root), cache, "the copy")
    content = b"".join(entry.content for entry in tree.entries if entry.path == ABOUT)
    chunks = yield from read_chunks(caller, user, trees.split(content), cache)
    try:
        about = unpack(About, b"".join(chunks))
    except Malformed as error:
        raise GpubusError(f"the copy cannot be used: {error}") from None
    if about.format > FORMAT:
        raise HostFault("a later release of gpubus made the copy.\nUpgrade this host.")
    prefix = FILES + b"/"
    entries = [
        entry._replace(path=entry.path.removeprefix(prefix))
        for entry in tree.entries
        if entry.path.startswith(prefix)
    ]
    return Layer(entries, about.deleted)


def _find_missing(caller: Caller, user: str, entries: Sequence[Entry]) -> Operation[set[bytes]]:
    digests = (digest for entry in entries for digest, _, _ in trees.pieces(entry))
    pages = iter(lambda: b"".join(islice(digests, DIGESTS_IN_A_FRAME)), b"")
    missing: set[bytes] = set()

    def note(_: FindMissing, answer: Missing) -> None:
        missing.update(trees.split(answer.digests))

    requests = (FindMissing(digests=page, user=user) for page in pages)
    yield from pipeline(caller, STORE, requests, Missing, note)
    return missing


def _pieces_among(entries: Sequence[Entry], digests: set[bytes]) -> Iterator[Piece]:
    """Yield one piece for each of the digests, which are taken out of the set meanwhile."""
    for entry in entries:
        for digest, offset, size in trees.pieces(entry):
            if digest in digests:
                digests.remove(digest)
                yield Piece(digest, entry, offset, size)


def _in_batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size_bytes = 0
    for piece in pieces:
        batch.append(piece)
        size_bytes += piece.size + DIGEST_BYTES
        if size_bytes >= BATCH_BYTES:
            yield batch
            batch = []
            size_bytes = 0
    if batch:
        yield batch
