"""Digests of a file's segments and pages, by which two machines find where their copies differ.

A page is the size of SQLite's, so one changed row costs a few pages. A segment fits in one frame.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator
from itertools import islice

from gpubus.messages.files import CHUNK_BYTES
from gpubus.messages.standby import ChangedPages

PAGE_BYTES = 4096
SEGMENT_BYTES = CHUNK_BYTES
DIGEST_BYTES = 16
DIGESTS_IN_A_FRAME = 4096


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def segment_count(size_bytes: int) -> int:
    return len(range(0, size_bytes, SEGMENT_BYTES))


def read_segment(fd: int, segment: int) -> bytes:
    return os.pread(fd, SEGMENT_BYTES, segment * SEGMENT_BYTES)


def segment_digests(fd: int) -> bytes:
    """Return the digests of an open file's segments, end to end."""
    segments = range(segment_count(os.fstat(fd).st_size))
    return b"".join(digest(read_segment(fd, segment)) for segment in segments)


def page_digests(segment: bytes) -> bytes:
    return b"".join(map(digest, _pages(segment)))


def nth_digest(digests: bytes, number: int) -> bytes:
    """Return one of some digests that are end to end, or nothing if they are too few."""
    return digests[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]


def changed_pages(segment: bytes, held: bytes, most_pages: int | None = None) -> ChangedPages:
    """Return the pages of a segment whose digests differ from those in `held`."""
    differing = (
        (number, page)
        for number, page in enumerate(_pages(segment))
        if digest(page) != nth_digest(held, number)
    )
    changed = dict(islice(differing, most_pages))
    deflated = zlib.compress(b"".join(changed.values()), level=1)
    return ChangedPages(pages=tuple(changed), deflated=deflated)


def patched(segment: bytes, changes: ChangedPages) -> bytes:
    """Return the segment with the changed pages in place of its own."""
    pages = dict(enumerate(_pages(segment)))
    data = zlib.decompressobj().decompress(changes.deflated, SEGMENT_BYTES)
    pages.update(zip(changes.pages, _pages(data), strict=False))
    return b"".join(pages[number] for number in sorted(pages))


def _pages(data: bytes) -> Iterator[bytes]:
    return (data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES))
