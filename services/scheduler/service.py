"""The Scheduler as a process: its core, its journal and its port."""

import gc
from collections.abc import Sequence

from gpubus.bus.port import Port
from gpubus.home.clock_log import ClockLog
from gpubus.home.machine import now_s
from gpubus.home.network import Credentials, credentials
from gpubus.home.settings import SchedulerSettings, parse_document
from gpubus.messages.asking import CancelJobs
from gpubus.messages.files import Prune
from gpubus.messages.frames import Frame, JobDone
from gpubus.messages.members import Roster
from gpubus.model.effects import Core, Effects, LinkUp, warning
from gpubus.runtime.database import CannotWrite, has_room
from gpubus.runtime.deleted_database import serve_until_stopped
from gpubus.runtime.process import Process
from gpubus.runtime.reserve import RESERVE_BYTES, Reserve
from gpubus.runtime.shell import Shell
from gpubus.runtime.wall_clock import OnWallClock, has_jumped
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.services.scheduler.disk_full import FullDiskCore
from gpubus.services.scheduler.journal.changes import Change
from gpubus.services.scheduler.journal.future_dates import without_future_dates
from gpubus.services.scheduler.journal.sqlite import Journal
from gpubus.services.scheduler.recovery.evidence_files import EvidenceFiles
from gpubus.services.scheduler.state import audit

RETRY_EVERY_S = 1.0


class _Journalled:
    """A core that commits what the scheduler decides.

    If a commit fails, memory is ahead of the disk. So the scheduler is loaded again from the
    journal, and only answers questions until there is room. A job of the head's own host may be
    what has filled the disk, so the reserve is spent on ending jobs and on pruning them.
    """

    def __init__(
        self, process: Process, settings: SchedulerSettings, settings_text: str, mine: Credentials
    ) -> None:
        self.journal = Journal(process.home.journal)
        self.evidence = EvidenceFiles(process.home, mine.keys)
        self._folder = process.home.journal.parent
        self._settings = settings
        self._network = mine.network
        self._settings_seen = audit.settings_in(
            parse_document(settings_text, process.home.settings)
        )
        self.clock_log = ClockLog(process.home.clock_log("scheduler"))
        self._core: Core = self._load(now_s())
        self._retry_at_s = 0.0
        self._reserve = Reserve(process.home.journal)
        self._refill_at_s = 0.0

    def _load(self, now_s: float) -> SchedulerCore:
        """Return a core as the journal has it, but with the head's own members as they are now."""
        recovered = without_future_dates(self.journal.recover(), now_s)
        stored = recovered.roster
        roster = stored.with_founders(self._network.everyone(), self._network.buses)
        self._unsaved = self._changes_to_settings(roster, now_s)
        if stored.version and roster != stored:
            roster = roster._replace(version=stored.version + 1)
            self._unsaved.append(roster)
        config = self._settings.config()
        recovered = recovered._replace(roster=roster)
        surroundings = self.evidence.read()
        return SchedulerCore(config, recovered, self.journal, now_s, surroundings, self.clock_log)

    def _changes_to_settings(self, roster: Roster, now_s: float) -> list[Change]:
        before, after = self.journal.settings_seen(), self._settings_seen
        if before is None:
            return [after]
        entries = audit.of_settings(roster, before, after, now_s)
        return [*entries, after] if entries else []

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        if has_jumped(events):
            self._core = self._load(now_s)
            self._refill_at_s = now_s
            events = [LinkUp(self._settings.vlan), *events[1:]]
        if now_s >= self._refill_at_s:
            self._refill_at_s = now_s + RETRY_EVERY_S
            self._reserve.refill()
        if isinstance(self._core, FullDiskCore):
            may_retry = now_s >= self._retry_at_s and has_room(self._folder)
            if not may_retry and not self._uses_reserve_for(events):
                return self._core.step(events, now_s)  # The shell steps it every second anyway.
            self._core = self._load(now_s)
            events = [LinkUp(self._settings.vlan), *events]
        effects = self._core.step(events, now_s)
        try:
            if changes := [*self._unsaved, *effects.persist]:
                self.journal.commit(changes)
            assert isinstance(self._core, SchedulerCore)
            self.evidence.on_committed(self._core.recovery.witnessed(), self._core.state.roster)
        except CannotWrite as error:
            self._core = FullDiskCore(self._load(now_s), str(error))
            self._retry_at_s = now_s + RETRY_EVERY_S
            effects = self.step(events, now_s)
            effects.notes.append(warning("disk_full", detail=str(error)))
        self._unsaved = []
        effects.persist = []
        return effects

    def _uses_reserve_for(self, events: Sequence[object]) -> bool:
        """Give up a piece if the events deserve it. Half is kept for commands that make room."""
        kinds = {type(event.body) for event in events if isinstance(event, Frame)}
        has_plenty = self._reserve.size_bytes() > RESERVE_BYTES / 2
        is_deserved = CancelJobs in kinds or Prune in kinds or (JobDone in kinds and has_plenty)
        return is_deserved and self._reserve.give_up_a_piece()


async def serve(process: Process, settings: SchedulerSettings, settings_text: str) -> None:
    # A long queue is many objects and no garbage, which the collector would walk again and again.
    gc.set_threshold(20_000, 20, 50)
    mine = credentials(process.home, process.name)
    core = _Journalled(process, settings, settings_text, mine)
    port = Port(mine)
    shell = Shell(
        OnWallClock(core, core.clock_log),
        [port],
        note=process.note,
        after_step=lambda: process.announce(port),
    )
    await serve_until_stopped(process, shell, core.journal.connection, process.home.journal)
    core.journal.close()
    core.evidence.close()
