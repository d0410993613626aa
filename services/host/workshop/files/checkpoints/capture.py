"""Freezes a checkpoint set as it is at one moment, and uploads that at leisure.

The files that differ from the last copy are copied to a local **spool**. That is quick, so the job
can save again long before a slow link has carried the files. With no room for a spool, the files
are hashed where they are, and a save that comes too soon spoils the upload.
"""

import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpubus.home import folders
from gpubus.home.paths import make_private
from gpubus.messages.copies import Copy
from gpubus.messages.files import Entry
from gpubus.services.host.workshop.files import disk_work
from gpubus.services.host.workshop.files.checkpoints.sets import Listing
from gpubus.services.host.workshop.files.copies import transfer
from gpubus.services.host.workshop.files.copies.from_disk import StoreLink, hashed, upload_files
from gpubus.services.host.workshop.start_faults import is_disk_full

SPARE_DISK_BYTES = 2**28  # A spool leaves this much, besides the room for the job's next save.


class Capture(NamedTuple):
    """A set's files, of which some are in the spool and the rest under `top`."""

    listing: Listing
    top: bytes
    spool: bytes
    spooled: set[bytes]  # The paths of the files that are in the spool.
    hashed: dict[bytes, Entry]  # The files whose digests are known so far.

    async def upload(self, link: StoreLink, user: str) -> Copy:
        """Hash the spool, and send the chunks that the Store lacks."""

        def top_of(path: bytes) -> bytes:
            return self.spool if path in self.spooled else self.top

        entries = await disk_work.in_thread(self._hash_the_rest)
        return await upload_files(link, user, entries, top_of)

    def _hash_the_rest(self, abandoned: threading.Event) -> list[Entry]:
        # With no spool the logs stay behind, since they do not hold still.
        left_out = self.listing.logs - self.spooled
        entries = [entry for entry in self.listing.entries if entry.path not in left_out]
        for entry in entries:
            if entry.path not in self.hashed:
                self.hashed[entry.path] = hashed(self.spool, entry, abandoned)
        return [self.hashed[entry.path] for entry in entries]


async def capture_set(
    listing: Listing, top: bytes, spool: Path, unchanged: Mapping[bytes, Entry]
) -> Capture:
    """Capture the listed files, or raise Changed. `unchanged` has those that the last copy had."""
    transfer.check_size(listing.entries)
    new = [each for each in listing.entries if each.kind == "file" and each.path not in unchanged]

    def capture(abandoned: threading.Event) -> Capture:
        result = Capture(listing, top, bytes(spool), spooled=set(), hashed=dict(unchanged))
        folders.remove_tree(str(spool))
        if _has_room_for(new, top) and _fill_spool(result, new, abandoned):
            return result._replace(spooled={each.path for each in new})
        folders.remove_tree(str(spool))
        for entry in new:
            if entry.path not in listing.logs:
                result.hashed[entry.path] = hashed(top, entry, abandoned)
        return result

    return await disk_work.in_thread(capture)


def _has_room_for(files: list[Entry], top: bytes) -> bool:
    needed_bytes = 2 * sum(entry.size for entry in files) + SPARE_DISK_BYTES
    return shutil.disk_usage(top).free >= needed_bytes


def _fill_spool(capture: Capture, files: list[Entry], abandoned: threading.Event) -> bool:
    """Copy the files into the spool, and return False if the disk fills up meanwhile."""
    try:
        for entry in files:
            path = Path(os.fsdecode(os.path.join(capture.spool, entry.path)))
            make_private(path.parent)
            is_log = entry.path in capture.listing.logs
            with open(path, "xb", buffering=0) as file:
                disk_work.copy_into(file.fileno(), capture.top, entry, abandoned, may_grow=is_log)
                os.utime(file.fileno(), ns=(entry.mtime_ns, entry.mtime_ns))
    except OSError as error:
        if not is_disk_full(error):
            raise
        return False
    return True
