"""The standby's copy of the head on its disk, which is whole and true at every instant.

Each file arrives as a draft, and one rename puts it in place. `copy.json` never says more than is
so: it loses a claim before the files change, and gains one only after they have.

The journal and the keys may use nearly all of the disk, and push the Store's files out if they
must. The Store's files leave a wide margin, since the standby is a host whose jobs need room too.

Every method blocks. The journal's thread and the Store's thread both call them, and whatever
changes the copy holds the folder's lock.
"""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpubus.home.files import read_record, sync_folder, sync_tree, write_record
from gpubus.home.network import Network
from gpubus.home.paths import Home, make_private
from gpubus.home.standby import Freshness, StandbyFolder
from gpubus.messages.standby import STALE_AFTER_S, CopyOffer, OfferedFile
from gpubus.model.errors import GpubusError
from gpubus.model.units import format_duration, format_size
from gpubus.runtime import segments
from gpubus.runtime.database import Damaged
from gpubus.runtime.head_copy import layout
from gpubus.runtime.head_copy.layout import CopyInfo
from gpubus.services.host.standby import databases
from gpubus.services.host.standby.databases import Pack
from gpubus.services.host.standby.drafts import Draft

# What must stay free: a share of the disk, but no more than so many bytes.
MARGIN_FOR_JOURNAL = (0.01, 256 * 2**20)
MARGIN_FOR_STORE = (0.05, 10 * 2**30)
MOST_KEPT = 4
NO_STORE = "all of the Store's snapshots, checkpoints, data sets and logs"
_LATE_STORE = "what the Store was given in the "


class NoRoom(GpubusError):
    """The standby's disk would be too full."""


class CopyOnDisk:
    def __init__(self, folder: StandbyFolder) -> None:
        self._folder = folder
        self._copy = Home(folder.copy, folder.copy)
        self._packs = layout.packs_folder(self._copy)
        self._digests: dict[Path, tuple[tuple[int, int], bytes]] = {}  # With each inode and time.
        self.info: CopyInfo | None = None
        self.freshness = Freshness()
        with suppress(GpubusError):  # A damaged description is written anew by the next refresh.
            self.info = layout.read_info(folder.copy)
            self.freshness = folder.read_freshness()
        self.kept = self._list_kept()

    @property
    def shelf(self) -> Path:
        return self._copy.shelf

    def has_store(self) -> bool:
        return bool(self.info and self.info.has_store)

    def drafts_for(self, offer: CopyOffer) -> list[Draft]:
        """Return a draft for each offered file that the copy does not have just so."""
        drafts = []
        for file in offer.files:
            if file.name.startswith("/") or ".." in Path(file.name).parts:
                raise GpubusError(f"the head offered a file outside its home: {file.name}.")
            if self._digest_of(target := self._folder.copy / file.name) != file.digest:
                drafts.append(Draft(file, self._draft_path(file), target))
        return drafts

    # The journal, the keys and the settings.

    def make_room_for_journal(self, drafts: Sequence[Draft]) -> None:
        """Raise NoRoom unless the drafts fit, if need be in place of the Store's files."""
        growth_bytes = sum(draft.growth_bytes() for draft in drafts)
        short_bytes = self._short_bytes(growth_bytes, MARGIN_FOR_JOURNAL)
        if not short_bytes:
            return
        folders = (self.shelf.parent, self._store_drafts())
        if short_bytes > sum(map(_freeable_bytes, folders)):
            raise NoRoom(_no_room("the journal", short_bytes))
        with self._folder.held_still():
            if self.info:
                self._describe(self.info._replace(has_store=False, lacks=(NO_STORE,)))
            self._set_freshness(self.freshness._replace(store_at=None))
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)

    def install_journal(self, offer: CopyOffer, drafts: Sequence[Draft], asked_at: float) -> None:
        """Put the whole drafts in place. If the head was rolled back, keep the old copy first."""
        journal = next((draft for draft in drafts if draft.target == self._copy.journal), None)
        if journal:
            databases.check_is_sound(journal.path, "journal")
        with self._folder.held_still():
            if journal and self._is_newer_than(journal.path):
                self._keep_this_copy()
            for draft in drafts:
                self._install(draft)
            offered = {file.name for file in offer.files}
            for name, path in layout.small_files(self._copy).items():
                if name not in offered:
                    path.unlink()
            self._set_freshness(self.freshness._replace(journal_at=asked_at))
            has_store = self.has_store()
            self._describe(
                CopyInfo(
                    made_at=offer.made_at,
                    cluster=read_record(self._copy.network, Network).cluster_id(),
                    version=offer.version,
                    machine=offer.machine,
                    has_store=has_store,
                    lacks=self.info.lacks if self.info and has_store else (NO_STORE,),
                )
            )

    def _is_newer_than(self, journal: Path) -> bool:
        if self.info is None or not self._copy.journal.exists():
            return False
        try:
            ours = databases.age_of_journal(self._copy.journal)
        except Damaged:
            return False
        return not databases.age_of_journal(journal).follows(ours)

    def _keep_this_copy(self) -> None:
        """Give each of the copy's files a second name, in a folder of `kept`."""
        assert self.info
        name = time.strftime("%Y-%m-%d-%H%M%S", time.gmtime(self.info.made_at))
        kept = make_private(self._folder.kept) / name
        if not kept.exists():
            draft = self._folder.drafts / "keeping"
            shutil.rmtree(draft, ignore_errors=True)
            shutil.copytree(self._folder.copy, draft, copy_function=_link_or_copy)
            sync_tree(draft)
            draft.rename(kept)
            sync_folder(kept.parent)
        for path in self._list_kept()[:-MOST_KEPT]:
            if path != kept:
                shutil.rmtree(path)
        self.kept = self._list_kept()

    # The Store's files.

    def check_room_for_store(self, growth_bytes: int) -> None:
        if short_bytes := self._short_bytes(growth_bytes, MARGIN_FOR_STORE):
            raise NoRoom(_no_room("the Store's files", short_bytes))

    def missing_packs(self, shelf: Path) -> list[Pack]:
        """Return the packs of `shelf` that the copy lacks, the most urgent first."""
        present = set(os.listdir(self._make_packs_folder()))
        missing = [pack for pack in databases.packs_of(shelf) if pack.name not in present]
        urgent = databases.packs_of_jobs(shelf) if missing else set()
        missing = [pack._replace(is_urgent=pack.name in urgent) for pack in missing]
        return sorted(missing, key=lambda pack: not pack.is_urgent)

    def write_pack_part(self, offset: int, data: bytes) -> None:
        """Add to the one pack that is on its way. The offset 0 begins a new one."""
        draft = make_private(self._store_drafts()) / "pack"
        draft.touch(0o600)
        with draft.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)

    def install_pack(self, pack: Pack) -> None:
        draft = self._store_drafts() / "pack"
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        with self._folder.held_still():
            draft.rename(self._make_packs_folder() / pack.name)

    def install_store(self, draft: Draft | None, asked_at: float) -> None:
        """Put the Store's database in place, if it is new, and say what the packs now lack."""
        shelf = draft.path if draft else self.shelf
        needed = databases.packs_of(shelf)
        present = set(os.listdir(self._make_packs_folder()))
        lacks = databases.what_needs(shelf, [pack for pack in needed if pack.name not in present])
        with self._folder.held_still():
            if self.info is None or not shelf.exists():  # The journal has pushed it out.
                return
            # Packs come and go all the time, so this is always there. It costs a Store one look.
            layout.lacks_packs_marker(self._copy).touch(0o600)
            sync_folder(self._packs)
            if draft:
                # A second name means that it was kept already, along with a newer journal.
                is_only_here = self.info.has_store and _has_one_name(self.shelf)
                if is_only_here and databases.is_an_older_store(draft.path, than=self.shelf):
                    self._keep_this_copy()
                both = dict.fromkeys([*self.info.lacks, *lacks])
                self._describe(self.info._replace(lacks=tuple(both)))
                self._install(draft)
            self._set_freshness(self.freshness._replace(store_at=asked_at))
            self._describe(self.info._replace(has_store=True, lacks=tuple(lacks)))
            for name in present - {pack.name for pack in needed}:
                (self._packs / name).unlink()

    def confirm_store(self, asked_at: float) -> None:
        """Record that the head's Store was still like the copy's at that time."""
        with self._folder.held_still():
            if self.info and self.info.has_store:
                self._set_freshness(self.freshness._replace(store_at=asked_at))
                self._describe(self.info)

    # What both parts share.

    def _install(self, draft: Draft) -> None:
        draft.install()
        self._digests[draft.target] = (_identity(draft.target), draft.offered.digest)

    def _describe(self, info: CopyInfo) -> None:
        """Write `copy.json`, with a phrase for a Store that is much older than the journal."""
        lacks = [phrase for phrase in info.lacks if not phrase.startswith(_LATE_STORE)]
        journal_at = self.freshness.journal_at
        store_at = self.freshness.store_at
        if info.has_store and journal_at and store_at and journal_at - store_at > STALE_AFTER_S:
            lacks.append(f"{_LATE_STORE}last {format_duration(journal_at - store_at)}")
        info = info._replace(lacks=tuple(lacks))
        if info != self.info or not (self._folder.copy / layout.INFO_FILE).exists():
            layout.write_info(self._folder.copy, info)
            self.info = info

    def _set_freshness(self, freshness: Freshness) -> None:
        write_record(self._folder.freshness, freshness)
        self.freshness = freshness

    def _digest_of(self, path: Path) -> bytes | None:
        """Return a file's digest. The file is read only if it has changed since the last time."""
        try:
            identity = _identity(path)
            known = self._digests.get(path)
            if known is None or known[0] != identity:
                with path.open("rb") as file:
                    digest = segments.digest(segments.segment_digests(file.fileno()))
                known = self._digests[path] = (identity, digest)
        except FileNotFoundError:
            return None
        return known[1]

    def _draft_path(self, file: OfferedFile) -> Path:
        return self._folder.drafts / file.name

    def _store_drafts(self) -> Path:
        return self._folder.drafts / self.shelf.parent.name

    def _make_packs_folder(self) -> Path:
        make_private(self.shelf.parent)
        return make_private(self._packs)

    def _short_bytes(self, growth_bytes: int, margin: tuple[float, int]) -> int:
        """Return how much more would have to be free, for the copy to grow by that much."""
        if not growth_bytes:
            return 0
        for folder in (self._folder.path, self._folder.copy, self._folder.drafts):
            make_private(folder)
        disk = shutil.disk_usage(self._folder.path)
        share, most_bytes = margin
        return max(growth_bytes + min(int(share * disk.total), most_bytes) - disk.free, 0)

    def _list_kept(self) -> list[Path]:
        return sorted(self._folder.kept.glob("*"))


def _identity(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns


def _has_one_name(path: Path) -> bool:
    return path.exists() and path.stat().st_nlink == 1


def _link_or_copy(source: str, target: str) -> None:
    layout.link_or_copy(Path(source), Path(target))


def _freeable_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            stat = path.stat()
            total += stat.st_blocks * 512 if stat.st_nlink == 1 else 0
    return total


def _no_room(what: str, short_bytes: int) -> str:
    return (
        f"the standby's disk has no room for {what}.\n"
        f"Free at least {format_size(short_bytes)} there."
    )
