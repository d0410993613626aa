"""Keeps the standby's copy fresh, by pulling from the Store whatever has changed.

Two loops run side by side, each with its own thread for the disk. One refreshes the journal and the
keys at a steady beat. The other brings the Store's files, and pauses whenever the first has
something on its way. It asks for the Store's database only just after the journal, for two reasons:
the database then has the snapshots of the journal's jobs, and if the head was rolled back, the
newer copy has been kept by then.
"""

import asyncio
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from typing import TypeVar, get_args

from gpubus.bus.calls import Caller, call
from gpubus.bus.transfer import LONGEST_RESEND_S, Window, fill_a_frame, pipeline
from gpubus.home.machine import now_s
from gpubus.messages.files import CHUNK_BYTES
from gpubus.messages.frames import Body
from gpubus.messages.members import STORE
from gpubus.messages.standby import (
    AskCopy,
    AskDigests,
    ChangedPages,
    CopyOffer,
    PackPart,
    Part,
    ReadPack,
    SegmentDigests,
)
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.runtime import segments
from gpubus.runtime.driver import Driver
from gpubus.services.host.standby import databases
from gpubus.services.host.standby.copy_on_disk import CopyOnDisk, NoRoom
from gpubus.services.host.standby.databases import Pack
from gpubus.services.host.standby.drafts import Draft

T = TypeVar("T")
Request = TypeVar("Request", bound=Body)

# A copy ages for this long, and then while the next is on its way. The sum must be under a minute.
REFRESH_EVERY_S = 20.0
RETRY_AFTER_S = 2.0
WINDOWS_IN_A_BATCH = 4  # A batch is in memory until its thread has written it.
FEW_PAGES = 4
STORE_REST = 10  # A large Store's database is not asked for until this many times its last cost.


class Puller:
    """`on_news` is called whenever the copy, a problem or the progress has changed."""

    def __init__(
        self, copy: CopyOnDisk, caller: Caller, driver: Driver, on_news: Callable[[], None]
    ) -> None:
        self.copy = copy
        self.problems: dict[Part, str] = {}
        self.is_refreshing_store = False
        self.received_bytes = 0
        self.awaited_bytes: Counter[Part] = Counter()
        self._caller = caller
        self._driver = driver
        self._on_news = on_news
        self._threads = {part: ThreadPoolExecutor(1) for part in get_args(Part)}
        self._windows = {part: Window() for part in get_args(Part)}
        self._link_is_free = asyncio.Event()  # The journal has nothing on its way.
        self._link_is_free.set()
        self._journal_is_fresh = asyncio.Event()
        self._hurry = asyncio.Event()  # The Store's loop has more to do, and awaits the journal.
        self._ask_store_at_s = -inf
        self._missing: list[Pack] | None = None  # The packs still to come, once that is known.

    async def run(self) -> None:
        await asyncio.gather(self._keep_journal_fresh(), self._keep_store_fresh())

    def close(self) -> None:
        """Wait for the disk's work in hand. `run` must have been cancelled."""
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)

    async def _keep_journal_fresh(self) -> None:
        pause_s = RETRY_AFTER_S
        while True:
            began_s = now_s()
            self._hurry.clear()
            if await self._attempt("journal", self.refresh_journal()):
                self._journal_is_fresh.set()
                pause_s = RETRY_AFTER_S
                due_s = began_s + REFRESH_EVERY_S
            else:
                due_s = now_s() + pause_s
                pause_s = min(2 * pause_s, REFRESH_EVERY_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), max(due_s - now_s(), RETRY_AFTER_S))

    async def _keep_store_fresh(self) -> None:
        while True:
            self._journal_is_fresh.clear()
            await self._journal_is_fresh.wait()
            self.is_refreshing_store = True
            has_worked = await self._attempt("store", self.refresh_store())
            self.is_refreshing_store = False
            if has_worked and self._missing:
                self._hurry.set()

    async def _attempt(self, part: Part, refresh: Awaitable[None]) -> bool:
        """Return whether the refresh worked. If it did not, keep the reason for the next report."""
        try:
            await refresh
            self.problems.pop(part, None)
        except Unreachable as error:
            self.problems[part] = f"{error}\nRun `gpubus status` on the head."
        except GpubusError as error:
            self.problems[part] = str(error)
        except (OSError, zlib.error) as error:
            self.problems[part] = f"the standby cannot write its copy: {error}.\nCheck its disk."
        self._on_news()
        return part not in self.problems

    async def refresh_journal(self) -> None:
        asked_at = now_s()
        offer = await self._ask_for("journal")
        drafts = await self._on_disk("journal", self.copy.drafts_for, offer)
        self._link_is_free.clear()
        try:
            await self._on_disk("journal", self.copy.make_room_for_journal, drafts)
            for draft in drafts:
                await self._fill("journal", draft)
        finally:
            self._link_is_free.set()
            self.awaited_bytes["journal"] = 0
        await self._on_disk("journal", self.copy.install_journal, offer, drafts, asked_at)

    async def refresh_store(self) -> None:
        """Bring the Store's database if it has changed, and packs for the length of one beat.

        A new database goes in as soon as the jobs' own files are here, before any data set's.
        """
        copy = self.copy
        # What is missing is known only if the last refresh came to its end.
        missing = self._missing if copy.has_store() else None
        self._missing = None
        asked_at = copy.freshness.store_at
        draft = None
        if asked_at is None or not copy.has_store() or now_s() >= self._ask_store_at_s:
            asked_at = now_s()
            draft = await self._draft_of_shelf()
        until_s = now_s() + REFRESH_EVERY_S
        if draft or missing is None:
            shelf = draft.path if draft else copy.shelf
            missing = await self._on_disk("store", copy.missing_packs, shelf)
            with suppress(NoRoom):
                await self._fetch_packs(missing, until_s, only_urgent=True)
            await self._on_disk("store", copy.install_store, draft, asked_at)
        else:
            await self._on_disk("store", copy.confirm_store, asked_at)
        count_before = len(missing)
        no_room = None
        try:
            await self._fetch_packs(missing, until_s, only_urgent=False)
        except NoRoom as error:
            no_room = error
        if len(missing) < count_before:
            await self._on_disk("store", copy.install_store, None, asked_at)
        self._missing = missing
        if no_room:
            raise no_room

    async def _draft_of_shelf(self) -> Draft | None:
        """Return a whole draft of the Store's database, or None if the copy has it already."""
        began_s = now_s()
        offer = await self._ask_for("store")
        self._ask_store_at_s = began_s + STORE_REST * (now_s() - began_s)
        drafts = await self._on_disk("store", self.copy.drafts_for, offer)
        if not drafts:
            return None
        (draft,) = drafts
        await self._on_disk("store", lambda: self.copy.check_room_for_store(draft.growth_bytes()))
        await self._fill("store", draft)
        await self._on_disk("store", databases.check_is_sound, draft.path, "Store")
        return draft

    async def _fetch_packs(self, missing: list[Pack], until_s: float, *, only_urgent: bool) -> None:
        """Fetch packs in order until that time, and take each out of `missing`."""
        done = 0
        self.awaited_bytes["store"] = sum(pack.size_bytes for pack in missing)
        try:
            for pack in missing:
                if now_s() >= until_s or (only_urgent and not pack.is_urgent):
                    break
                await self._on_disk("store", self.copy.check_room_for_store, pack.size_bytes)
                await self._fetch_pack(pack)
                done += 1
        finally:
            del missing[:done]
            self.awaited_bytes["store"] = sum(pack.size_bytes for pack in missing)

    async def _fetch_pack(self, pack: Pack) -> None:
        """Fetch a pack, unless the head no longer has all of it."""
        window = self._windows["store"]
        offset = 0
        while offset < pack.size_bytes:
            offsets = range(offset, pack.size_bytes, CHUNK_BYTES)[: _batch_size(window)]
            requests = [ReadPack(name=pack.name, offset=each) for each in offsets]
            answers = await self._ask_all("store", requests, PackPart, window)
            data = b"".join(answer.data for _, answer in answers)
            if len(data) != min(len(offsets) * CHUNK_BYTES, pack.size_bytes - offset):
                return
            await self._on_disk("store", self.copy.write_pack_part, offset, data)
            offset += len(data)
            self._count("store", len(data))
        await self._on_disk("store", self.copy.install_pack, pack)

    async def _fill(self, part: Part, draft: Draft) -> None:
        """Make a draft equal to the file that was offered, and sync it."""
        count = segments.segment_count(draft.offered.size_bytes)
        firsts = range(0, count, segments.DIGESTS_IN_A_FRAME)
        asks = [AskDigests(file=draft.offered, first=first) for first in firsts]
        answers = await self._ask_all(part, asks, SegmentDigests, Window())
        digests = b"".join(answer.digests for _, answer in answers)
        needed = await self._on_disk(part, draft.begin, digests)
        self.awaited_bytes[part] = len(needed) * segments.SEGMENT_BYTES
        if needed and draft.target.exists():
            needed = await self._patch(part, draft, needed, FEW_PAGES)
        if await self._patch(part, draft, needed, None):
            raise GpubusError(f"a part of {draft.offered.name} arrived damaged.")
        await self._on_disk(part, draft.sync)

    async def _patch(
        self, part: Part, draft: Draft, numbers: list[int], most_pages: int | None
    ) -> list[int]:
        """Ask for these segments' pages, and return the segments that need more of them.

        A busy database changes a page or two in each of many segments. Such small answers have a
        window of their own, which opens far wider than a window of whole segments safely could.
        """
        window = self._windows[part] if most_pages is None else Window()
        unfinished = []
        done = 0
        while batch := numbers[done : done + _batch_size(window)]:
            done += len(batch)
            requests = await self._on_disk(part, draft.requests, batch, most_pages)
            changes = await self._ask_all(part, requests, ChangedPages, window)
            left = await self._on_disk(part, draft.patch, changes)
            unfinished += left
            self._count(part, (len(batch) - len(left)) * segments.SEGMENT_BYTES)
        return unfinished

    async def _ask_for(self, part: Part) -> CopyOffer:
        request = AskCopy(part=part)
        return await self._driver.run(
            call(self._caller, STORE, request, CopyOffer, longest_pause_s=LONGEST_RESEND_S)
        )

    async def _ask_all(
        self, part: Part, requests: Sequence[Request], expected: type[T], window: Window
    ) -> list[tuple[Request, T]]:
        is_for_bulk = window is self._windows[part]
        if part == "store":
            await self._link_is_free.wait()
        answers: list[tuple[Request, T]] = []
        await self._driver.run(
            pipeline(
                self._caller,
                STORE,
                requests,
                expected,
                lambda request, answer: answers.append((request, answer)),
                window=window,
                is_bulk=lambda _, answer: _is_bulk(answer) or not is_for_bulk,
            )
        )
        return answers

    def _count(self, part: Part, size_bytes: int) -> None:
        self.received_bytes += size_bytes
        self.awaited_bytes[part] = max(self.awaited_bytes[part] - size_bytes, 0)
        self._on_news()

    async def _on_disk(self, part: Part, work: Callable[..., T], *arguments: object) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads[part], work, *arguments)


def _batch_size(window: Window) -> int:
    return WINDOWS_IN_A_BATCH * int(window.size)


def _is_bulk(answer: object) -> bool:
    if isinstance(answer, ChangedPages):
        return fill_a_frame([answer.deflated])
    return isinstance(answer, PackPart) and fill_a_frame([answer.data])
