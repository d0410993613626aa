"""One part of the head, held still so that the standby can read it at its own pace.

The head's files change all the time, so the standby reads from copies of them. These have no names
on the disk, and vanish with the Store's process. A part is copied again only if its files' sizes or
times have changed, so a request to an idle head costs a few calls of `stat`.

Everything here blocks. `standby_server.py` gives each part a thread of its own.
"""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import BinaryIO, NamedTuple

import gpubus
from gpubus.home.machine import machine_id
from gpubus.home.paths import Home, make_private
from gpubus.messages.standby import (
    AskDigests,
    AskSegment,
    ChangedPages,
    CopyOffer,
    OfferedFile,
    Part,
    SegmentDigests,
)
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.model.units import format_size
from gpubus.runtime import segments
from gpubus.runtime.database import reading
from gpubus.runtime.head_copy.layout import small_files
from gpubus.runtime.head_copy.make import copy_database

# A commit changes its file's time a moment before readers see it. So a copy stands for files that
# look the same only if it was made after they had looked like that for this long.
SETTLE_S = 10.0
RELEASE_AFTER_S = 120.0  # Copies that nobody has read for this long give their space back.
LEAVE_FREE_BYTES = 64 * 2**20

_Appearance = list[tuple[str, int, int, int]]  # Each file's name, inode, size and time.


class _Held(NamedTuple):
    file: BinaryIO
    digests: bytes


class HeadOffer:
    """Offers one part of the head in `home`, and answers requests for what it last offered."""

    def __init__(self, home: Home, part: Part) -> None:
        self._home = home
        self._part = part
        self._database = home.journal if part == "journal" else home.shelf
        self._scratch = home.run / f"standby-{part}.db"
        self._scratch.unlink(missing_ok=True)  # A Store that was killed may have left it.
        self._held: dict[OfferedFile, _Held] = {}
        self._offer: CopyOffer | None = None
        self._offered_ref: int | None = None
        self._appearance: _Appearance = []
        self._appeared_s = self._copied_s = self._read_s = -inf

    def offer(self, ref: int, now_s: float) -> CopyOffer:
        """Return the part as it is now. A resend of the request `ref` gets the same offer again."""
        if self._offer and ref == self._offered_ref:
            return self._offer
        made_at = time.time()
        appearance = self._look()
        if appearance != self._appearance:
            self._appearance = appearance
            self._appeared_s = now_s
        if self._offer and self._copied_s >= self._appeared_s + SETTLE_S:
            files = self._offer.files
        else:
            self._offer = None
            files = self._copy()
            self._copied_s = self._read_s = now_s
        self._offered_ref = ref
        self._offer = CopyOffer(
            made_at=made_at, files=files, version=gpubus.__version__, machine=machine_id()
        )
        return self._offer

    def digests(self, request: AskDigests, now_s: float) -> SegmentDigests:
        start = request.first * segments.DIGEST_BYTES
        end = start + segments.DIGESTS_IN_A_FRAME * segments.DIGEST_BYTES
        return SegmentDigests(digests=self._find(request.file, now_s).digests[start:end])

    def segment(self, request: AskSegment, now_s: float) -> ChangedPages:
        held = self._find(request.file, now_s)
        if request.segment >= segments.segment_count(request.file.size_bytes):
            raise GpubusError(f"{request.file.name} has no segment {request.segment}.")
        data = segments.read_segment(held.file.fileno(), request.segment)
        return segments.changed_pages(data, request.held, request.most_pages)

    def release_if_unread(self, now_s: float) -> None:
        if now_s >= self._read_s + RELEASE_AFTER_S:
            self.release()

    def release(self) -> None:
        for held in self._held.values():
            held.file.close()
        self._held = {}

    def _find(self, file: OfferedFile, now_s: float) -> _Held:
        if file not in self._held:
            if not self._held:  # They were released, so the next offer must copy them again.
                self._offer = None
            raise Unreachable("the Store no longer has the copy that it was sending.")
        self._read_s = now_s
        return self._held[file]

    def _small_files(self) -> dict[str, Path]:
        return small_files(self._home) if self._part == "journal" else {}

    def _look(self) -> _Appearance:
        appearance = []
        log = Path(f"{self._database}-wal")
        for path in (self._database, log, *self._small_files().values()):
            with suppress(FileNotFoundError):
                stat = os.stat(path)
                if stat.st_size:  # A reader may leave an empty write-ahead log.
                    appearance.append((str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns))
        return appearance

    def _copy(self) -> tuple[OfferedFile, ...]:
        """Copy the part's files. The database is last, in the order that they are installed in."""
        self.release()
        folder = make_private(self._scratch.parent)
        for name, path in self._small_files().items():
            with suppress(FileNotFoundError):
                data = path.read_bytes()
                file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                file.write(data)
                file.flush()
                self._hold(name, file)
        try:
            with reading(self._database) as db:
                (size_bytes,) = db.execute(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                ).fetchone()
                self._check_room(size_bytes)
                copy_database(db, self._scratch)
            self._hold(str(self._database.relative_to(self._home.state)), self._scratch.open("rb"))
        finally:
            self._scratch.unlink(missing_ok=True)
        return tuple(self._held)

    def _check_room(self, size_bytes: int) -> None:
        disk = shutil.disk_usage(self._scratch.parent)
        needed_bytes = size_bytes + min(LEAVE_FREE_BYTES, disk.total // 20)
        if disk.free < needed_bytes:
            raise GpubusError(
                f"the head's disk has no room for a passing copy of {self._database.name}.\n"
                f"Free {format_size(needed_bytes - disk.free)} on the head."
            )

    def _hold(self, name: str, file: BinaryIO) -> None:
        digests = segments.segment_digests(file.fileno())
        size_bytes = os.fstat(file.fileno()).st_size
        offered = OfferedFile(name=name, size_bytes=size_bytes, digest=segments.digest(digests))
        self._held[offered] = _Held(file, digests)
