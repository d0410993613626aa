"""Answers the standby's requests for its copy of the head, beside the Store's own work.

The copy has every key of the head, so it goes only to the host that the roster names. The Store
holds no roster, and reads the one that its bus keeps in the same home.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import get_args

from gpubus.home.files import read_record
from gpubus.home.paths import Home
from gpubus.messages.files import CHUNK_BYTES
from gpubus.messages.frames import Body, Frame, Refused
from gpubus.messages.members import Roster, bus_name
from gpubus.messages.standby import (
    AskCopy,
    AskDigests,
    AskSegment,
    ForTheStore,
    PackPart,
    Part,
    ReadPack,
)
from gpubus.model.effects import Core, Effects, Send, answer
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.runtime.head_copy.layout import packs_folder
from gpubus.services.store.head_offers import HeadOffer

MOST_WAITING = 256  # Requests beyond these are dropped, and sent again.
TIDY_EVERY_S = 60.0
_KINDS = frozenset(get_args(ForTheStore))
_PARTS: tuple[Part, ...] = get_args(Part)


class StandbyServer:
    """A core that takes the standby's requests, and passes every other event to the Store's core.

    Each part has its own thread, so a large Store never delays the journal.
    """

    def __init__(self, core: Core, home: Home, vlan: int, wake: Callable[[], None]) -> None:
        self._core = core
        self._home = home
        self._roster_file = home.roster(bus_name(vlan))
        self._wake = wake
        self._offers = {part: HeadOffer(home, part) for part in _PARTS}
        self._threads = {part: ThreadPoolExecutor(1) for part in _PARTS}
        self._waiting: set[tuple[str, int]] = set()  # Each request's sender and reference.
        self._answers: list[Send] = []
        self._roster_seen: tuple[int, int] | None = None  # The file's inode and time.
        self._standby: str | None = None
        self._tidy_at_s: float | None = None  # None until a standby has asked for something.

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        requests = [e for e in events if isinstance(e, Frame) and type(e.body) in _KINDS]
        if requests:
            events = [e for e in events if not (isinstance(e, Frame) and type(e.body) in _KINDS)]
        effects = self._core.step(events, now_s)
        for request in requests:
            effects += self._on_request(request, now_s)
        effects.send += self._answers
        self._answers = []
        if self._tidy_at_s is not None and now_s >= self._tidy_at_s:
            self._tidy_at_s = now_s + TIDY_EVERY_S
            for part, offer in self._offers.items():
                self._threads[part].submit(offer.release_if_unread, now_s)
        return effects

    def close(self) -> None:
        for part, thread in self._threads.items():
            thread.shutdown(cancel_futures=True)
            self._offers[part].release()

    def _on_request(self, frame: Frame, now_s: float) -> Effects:
        if frame.role != "host" or frame.src != self._name_of_standby():
            message = (
                f"the head does not know {frame.src} as its standby.\n"
                "`gpubus standby` shows which host is."
            )
            return answer(frame, Refused(message=message))
        key = (frame.src, frame.ref)
        if key not in self._waiting and len(self._waiting) < MOST_WAITING:
            self._waiting.add(key)
            self._tidy_at_s = self._tidy_at_s or now_s + TIDY_EVERY_S
            part, work = self._work_for(frame, now_s)
            loop = asyncio.get_running_loop()
            done = loop.run_in_executor(self._threads[part], _answer_or_refusal, work)
            done.add_done_callback(partial(self._on_done, frame))
        return Effects()

    def _work_for(self, frame: Frame, now_s: float) -> tuple[Part, Callable[[], Body]]:
        """Return the function that answers a request, and the part in whose thread it must run."""
        match request := frame.body:
            case AskCopy(part=part):
                return part, partial(self._offers[part].offer, frame.ref, now_s)
            case AskDigests(file=file):
                part = self._part_of(file.name)
                return part, partial(self._offers[part].digests, request, now_s)
            case AskSegment(file=file):
                part = self._part_of(file.name)
                return part, partial(self._offers[part].segment, request, now_s)
        assert isinstance(request, ReadPack)
        return "store", partial(self._read_pack, request)

    def _on_done(self, request: Frame, done: asyncio.Future[Body]) -> None:
        self._waiting.discard((request.src, request.ref))
        if not done.cancelled():
            self._answers.append(Send(request.src, done.result(), request.ref))
            self._wake()

    def _part_of(self, name: str) -> Part:
        return "store" if self._home.state / name == self._home.shelf else "journal"

    def _read_pack(self, request: ReadPack) -> PackPart:
        if not (request.name.isascii() and request.name.isalnum()):
            raise GpubusError("that is not the name of a pack.")
        try:
            with (packs_folder(self._home) / request.name).open("rb") as file:
                file.seek(request.offset)
                return PackPart(data=file.read(CHUNK_BYTES))
        except FileNotFoundError:
            return PackPart(data=b"")

    def _name_of_standby(self) -> str | None:
        try:
            stat = self._roster_file.stat()
            if (seen := (stat.st_ino, stat.st_mtime_ns)) != self._roster_seen:
                standby = read_record(self._roster_file, Roster).standby
                self._standby = standby.host if standby else None
                self._roster_seen = seen
        except (OSError, GpubusError):
            return None
        return self._standby


def _answer_or_refusal(work: Callable[[], Body]) -> Body:
    try:
        return work()
    except Unreachable as error:
        return Refused(message=str(error), blame="link")
    except GpubusError as error:
        return Refused(message=str(error))
    except OSError as error:
        message = f"the head cannot copy its files: {error}.\nRun `gpubus doctor` on the head."
        return Refused(message=message)
