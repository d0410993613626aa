"""A host's role as the standby: it holds the roster, reports, and has its copy kept fresh.

The scheduler's orders are carried out one at a time, so a copy is never deleted while a roster is
being written. The role lasts across restarts, since the roster on the disk names this host.
"""

import asyncio
import shutil
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from math import inf
from typing import Any

from gpubus.bus.calls import Caller
from gpubus.home.files import sync_folder, write_record
from gpubus.home.machine import now_s
from gpubus.home.standby import StandbyFolder
from gpubus.messages.frames import Body, Frame, RollCall
from gpubus.messages.joining import RosterHeld
from gpubus.messages.members import SCHEDULER, BusAddress, Roster, Standby
from gpubus.messages.standby import CopyDeleted, DeleteCopy, StandbyReport
from gpubus.model.effects import Effects, LinkUp, Send, first_ref
from gpubus.model.errors import GpubusError, InputError
from gpubus.runtime.driver import Driver
from gpubus.runtime.head_copy.layout import INFO_FILE
from gpubus.runtime.process import Process
from gpubus.services.host.standby.bus_addresses import pick_buses
from gpubus.services.host.standby.copy_on_disk import CopyOnDisk
from gpubus.services.host.standby.hook import is_an_order
from gpubus.services.host.standby.puller import Puller

REPORT_EVERY_S = 10.0
REPORT_AT_MOST_EVERY_S = 0.1
LOCATE_EVERY_S = 30.0  # A machine's address may change.
PATIENCE_S = 120.0  # The head copies a whole database before it answers.
FIRST_OWN_REF = 2**61  # The host's other requests to the Store have lower numbers.


class StandbyRole:
    """A core beside the host's own, with the tasks that do its work on the disk."""

    def __init__(
        self, process: Process, wake: Callable[[], None], locate: Callable[[], str]
    ) -> None:
        self._name = process.name
        self._log = process.log
        self._folder = StandbyFolder.of(process.home)
        self._wake = wake
        self._locate = locate
        self._caller = Caller(PATIENCE_S, FIRST_OWN_REF + first_ref(now_s()))
        self._driver = Driver(wake)
        self._orders: asyncio.Queue[Frame] = asyncio.Queue(maxsize=8)  # The rest are sent again.
        self._outbox: list[Send] = []
        self._roster: Roster | None = None  # None while this host is not the standby.
        self._roster_problem: str | None = None
        self._buses: tuple[BusAddress, ...] = ()
        self._address_problem: str | None = None
        self._puller: Puller | None = None
        self._pulling: asyncio.Task[None] | None = None
        self._logged_problems: set[str] = set()
        self._reported_s = self._report_at_s = -inf
        self._obeying = _started(self._obey())

    def takes(self, event: object) -> bool:
        """Return whether the event is the standby's alone, and not for the host's core."""
        if not isinstance(event, Frame) or event.dst not in (self._name, ""):
            return False
        is_an_answer = event.ref >= FIRST_OWN_REF and event.role in ("store", "bus", "router")
        return is_an_answer or is_an_order(event)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        for_caller = []
        for event in events:
            if isinstance(event, LinkUp) or _is_a_roll_call(event):
                self._report_at_s = now_s
                for_caller.append(event)
            elif isinstance(event, Frame) and self.takes(event):
                if not is_an_order(event):
                    for_caller.append(event)
                elif not self._orders.full():
                    self._orders.put_nowait(event)
        calls = self._caller.step(for_caller, now_s)
        self._driver.after_step()
        effects = Effects(send=[*self._outbox, *calls.send], wake_at_s=calls.wake_at_s)
        self._outbox = []
        if self._roster and self._roster.standby:
            if now_s >= self._report_at_s:
                effects.send.append(Send(SCHEDULER, self._report(self._roster.standby, now_s)))
                self._reported_s = now_s
                self._report_at_s = now_s + REPORT_EVERY_S
            effects.wake_at_s = min(effects.wake_at_s, self._report_at_s)
        return effects

    def close(self) -> None:
        self._obeying.cancel()
        if puller := self._cancel_pulling():
            puller.close()

    async def _obey(self) -> None:
        roster = await asyncio.to_thread(self._stored_roster)
        if roster and self._names_me(roster):
            await self._follow(roster)
        while True:
            try:
                async with asyncio.timeout(LOCATE_EVERY_S):
                    order = await self._orders.get()
            except TimeoutError:
                if self._roster:
                    await self._follow(self._roster)
                continue
            if isinstance(order.body, Roster) and self._names_me(order.body):
                await self._on_roster(order.body)
            elif isinstance(order.body, DeleteCopy):
                await self._on_delete(order.body)

    async def _on_roster(self, roster: Roster) -> None:
        """Put the roster on the disk before saying that it is held. A newer one is sent back."""
        held = self._roster
        if held and held.version >= roster.version and held != roster:
            self._send(RosterHeld(version=held.version, roster=held))
            return
        try:
            await asyncio.to_thread(write_record, self._folder.roster, roster)
            self._roster_problem = None
            self._send(RosterHeld(version=roster.version))
        except OSError as error:
            self._roster_problem = (
                f"the standby cannot write {self._folder.roster}: {error.strerror}.\n"
                "Check its disk."
            )
        if held is None:
            self._log.info("standby_began")
        await self._follow(roster)

    async def _follow(self, roster: Roster) -> None:
        """Pick addresses for the roster's buses, and begin to pull once the roster has some."""
        standby = roster.standby
        assert standby
        try:
            self._buses = await asyncio.to_thread(self._pick_buses, roster, standby)
            self._address_problem = None
        except InputError as error:
            self._buses = ()
            self._address_problem = str(error)
        is_new = roster != self._roster
        self._roster = roster
        if standby.buses and self._puller is None:
            copy = await asyncio.to_thread(CopyOnDisk, self._folder)
            self._puller = Puller(copy, self._caller, self._driver, self._on_news)
            self._pulling = _started(self._puller.run())
        if is_new:
            self._on_news()

    def _pick_buses(self, roster: Roster, standby: Standby) -> tuple[BusAddress, ...]:
        return pick_buses(roster, standby.listen, self._buses or standby.buses, self._locate())

    async def _on_delete(self, order: DeleteCopy) -> None:
        # Another host of this home may have become the standby since, in the same folder.
        roster = await asyncio.to_thread(self._stored_roster) or self._roster
        is_in_use = bool(roster and roster.standby and roster.standby.since > order.ended)
        if roster and is_in_use and self._names_me(roster):
            return
        self._roster = None
        self._buses = ()
        if puller := self._cancel_pulling():
            await asyncio.to_thread(puller.close)
        try:
            if not is_in_use and self._folder.path.exists():
                await asyncio.to_thread(self._delete_folder)
                self._log.info("standby_ended")
        except OSError as error:
            self._log.warning("standby_not_deleted", detail=str(error))
            return
        self._send(CopyDeleted())

    def _delete_folder(self) -> None:
        """Delete everything. The roster goes last, so that a restart half way finishes the job."""
        folder = self._folder
        with folder.held_still():
            (folder.copy / INFO_FILE).unlink(missing_ok=True)
            for path in (folder.copy, folder.drafts, folder.kept):
                with suppress(FileNotFoundError):
                    shutil.rmtree(path)
            shutil.rmtree(folder.path)
        sync_folder(folder.path.parent)

    def _cancel_pulling(self) -> Puller | None:
        if self._pulling:
            self._pulling.cancel()
        puller = self._puller
        self._puller = self._pulling = None
        return puller

    def _stored_roster(self) -> Roster | None:
        try:
            return self._folder.read_roster()
        except GpubusError as error:  # The scheduler sends it again, when no report comes.
            self._log.warning("standby_problem", detail=str(error))
            return None

    def _names_me(self, roster: Roster) -> bool:
        return roster.standby is not None and roster.standby.host == self._name

    def _report(self, standby: Standby, now_s: float) -> StandbyReport:
        report = StandbyReport(
            since=standby.since,
            listen=standby.listen,
            buses=self._buses,
            address_problem=self._address_problem,
            problem=self._roster_problem,
        )
        if (puller := self._puller) is None:
            return report
        info = puller.copy.info
        freshness = puller.copy.freshness
        return report._replace(
            problem=puller.problems.get("journal") or self._roster_problem,
            store_problem=puller.problems.get("store"),
            age_s=_age_s(freshness.journal_at, now_s) if info else None,
            store_age_s=_age_s(freshness.store_at, now_s) if info and info.has_store else None,
            lacks=info.lacks if info else (),
            received_bytes=puller.received_bytes,
            awaited_bytes=puller.awaited_bytes.total(),
            is_refreshing_store=puller.is_refreshing_store,
            kept=tuple(map(str, puller.copy.kept)),
        )

    def _on_news(self) -> None:
        problems = set(self._puller.problems.values()) if self._puller else set()
        facts = {problem.partition("\n")[0] for problem in problems}
        for fact in facts - self._logged_problems:
            self._log.warning("standby_problem", detail=fact)
        self._logged_problems = facts
        self._report_at_s = min(self._report_at_s, self._reported_s + REPORT_AT_MOST_EVERY_S)
        self._wake()

    def _send(self, body: Body) -> None:
        self._outbox.append(Send(SCHEDULER, body))
        self._wake()


def _started(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task whose unexpected exception ends the service, as any other would."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.result())
    return task


def _is_a_roll_call(event: object) -> bool:
    return isinstance(event, Frame) and isinstance(event.body, RollCall)


def _age_s(instant: float | None, now_s: float) -> float | None:
    return None if instant is None else max(now_s - instant, 0.0)
