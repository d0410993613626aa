"""A file of the copy while it is on its way. It is built aside, and then takes the old one's place.

The file that it replaces becomes the next draft. So refreshing a large database writes only the
segments that changed in the last two rounds, and a transfer that was cut off goes on where it was.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from gpubus.home.files import sync_folder
from gpubus.home.paths import make_private
from gpubus.messages.standby import AskSegment, ChangedPages, OfferedFile
from gpubus.model.errors import GpubusError
from gpubus.runtime import segments
from gpubus.runtime.segments import SEGMENT_BYTES


class Draft:
    """Builds the file `offered` at `path`, to replace `target`. All its methods block."""

    def __init__(self, offered: OfferedFile, path: Path, target: Path) -> None:
        self.offered = offered
        self.path = path
        self.target = target
        self._digests = b""

    def growth_bytes(self) -> int:
        """Return how much more of the disk the draft will take."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return self.offered.size_bytes
        taken_bytes = stat.st_blocks * 512 if stat.st_nlink == 1 else 0
        return max(self.offered.size_bytes - taken_bytes, 0)

    def begin(self, digests: bytes) -> list[int]:
        """Fill the draft with what is here already. Return the segments that must be asked for."""
        if segments.digest(digests) != self.offered.digest:
            raise GpubusError(f"the head's digests of {self.offered.name} do not add up.")
        self._digests = digests
        make_private(self.path.parent)
        if self.path.exists() and self.path.stat().st_nlink > 1:
            self.path.unlink()  # The same bytes are still a part of a copy.
        self.path.touch(0o600)
        needed = []
        with ExitStack() as files:
            draft = files.enter_context(self.path.open("r+b"))
            old = files.enter_context(self.target.open("rb")) if self.target.exists() else None
            draft.truncate(self.offered.size_bytes)
            for number in range(segments.segment_count(self.offered.size_bytes)):
                if self._is_right(number, segments.read_segment(draft.fileno(), number)):
                    continue
                data = segments.read_segment(old.fileno(), number) if old else b""
                draft.seek(number * SEGMENT_BYTES)
                draft.write(data[: self.offered.size_bytes - draft.tell()])
                if not self._is_right(number, data):
                    needed.append(number)
        return needed

    def requests(self, numbers: Sequence[int], most_pages: int | None) -> list[AskSegment]:
        """Return the requests for these segments, each with the digests of the pages here."""
        with self.path.open("rb") as draft:
            return [
                AskSegment(
                    file=self.offered,
                    segment=number,
                    held=segments.page_digests(segments.read_segment(draft.fileno(), number)),
                    most_pages=most_pages,
                )
                for number in numbers
            ]

    def patch(self, answers: Iterable[tuple[AskSegment, ChangedPages]]) -> list[int]:
        """Write the pages that have come. Return the segments that are still not right."""
        unfinished = []
        with self.path.open("r+b") as draft:
            for request, changes in answers:
                number = request.segment
                data = segments.patched(segments.read_segment(draft.fileno(), number), changes)
                if not self._is_right(number, data):
                    unfinished.append(number)
                draft.seek(number * SEGMENT_BYTES)
                draft.write(data)
        return unfinished

    def sync(self) -> None:
        with self.path.open("r+b") as draft:
            os.fsync(draft.fileno())

    def install(self) -> None:
        """Put the draft in its target's place in one step, and keep the old file as a draft."""
        spare = self.path.with_name(f"{self.path.name}.old")
        spare.unlink(missing_ok=True)
        with suppress(OSError):  # There is no old file, or this file system has no hard links.
            os.link(self.target, spare)
        make_private(self.target.parent)
        self.path.replace(self.target)
        sync_folder(self.target.parent)
        if spare.exists():
            spare.replace(self.path)

    def _is_right(self, number: int, data: bytes) -> bool:
        return segments.digest(data) == segments.nth_digest(self._digests, number)
