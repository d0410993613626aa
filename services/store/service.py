"""The Store as a process: its core, its shelf and its port."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from gpubus.bus.port import Port
from gpubus.home.clock_log import ClockLog
from gpubus.home.machine import now_s
from gpubus.home.network import credentials
from gpubus.home.settings import StoreSettings
from gpubus.messages.files import GetChunks, PutLog
from gpubus.messages.frames import Frame, Refused
from gpubus.model.ages import Ages
from gpubus.model.effects import Effects, answer, warning
from gpubus.runtime.database import FOR_BLOBS, CannotWrite, open_database
from gpubus.runtime.deleted_database import serve_until_stopped
from gpubus.runtime.head_copy.layout import lacks_packs_marker, packs_folder
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell
from gpubus.runtime.wall_clock import OnWallClock, has_jumped
from gpubus.services.store.changes import Quotas
from gpubus.services.store.core import StoreCore
from gpubus.services.store.missing_packs import forget_missing_packs
from gpubus.services.store.packs import Packs
from gpubus.services.store.shelf import MIGRATIONS, SqliteShelf
from gpubus.services.store.standby_server import StandbyServer

LEAVE_FREE_BYTES = 256 * 2**20  # For the journal, which shares its disk.


class _CommittingCore:
    """A StoreCore whose every step is committed.

    If the disk refuses a commit, the core is replaced by a new one, and the batch's requests are
    refused, as is any prune that is under way. A host's logs and downloads get no answer, so the
    host sends those again.
    """

    def __init__(self, quotas: Quotas, shelf: SqliteShelf, ages: Ages) -> None:
        self._quotas = quotas
        self._shelf = shelf
        self._ages = ages
        self._core = StoreCore(quotas, shelf, now_s(), ages)

    def step(self, events: Sequence[object], now_s: float) -> Effects:
        if has_jumped(events):
            self._core = StoreCore(self._quotas, self._shelf, now_s, self._ages)
        prunes = self._core.unanswered_prunes()
        effects = self._core.step(events, now_s)
        try:
            self._shelf.commit(effects.persist)
        except CannotWrite as error:
            self._core = StoreCore(self._quotas, self._shelf, now_s, self._ages)
            effects = Effects(notes=[warning("disk_full", detail=str(error))])
            message = f"the Store cannot write to its disk: {error}\nFree some space there."
            for frame in (*prunes, *events):
                if isinstance(frame, Frame) and frame.ref and _takes_a_refusal(frame):
                    effects += answer(frame, Refused(message=message))
        effects.persist = []
        return effects


def _takes_a_refusal(frame: Frame) -> bool:
    return not isinstance(frame.body, PutLog | GetChunks)


async def serve(process: Process, settings: StoreSettings) -> None:
    path = process.home.shelf
    quotas = Quotas(
        quota_bytes=settings.quota,
        snapshot_bytes=settings.snapshot_limit,
        keep_snapshots_s=settings.keep_snapshots,
        log_bytes=settings.log_limit,
        log_quota_bytes=settings.log_quota,
        keep_logs_s=settings.keep_logs,
    )
    with closing(open_database(path, MIGRATIONS, FOR_BLOBS)) as db:
        packs = Packs(packs_folder(process.home))
        if (notice := lacks_packs_marker(process.home)).exists():
            if count := forget_missing_packs(db, packs_folder(process.home)):
                process.log.warning("snapshots_lost", count=count)
            notice.unlink()
        shelf = SqliteShelf(db, partial(_room_bytes, path.parent), packs)
        port = Port(credentials(process.home, process.name))
        clock_log = ClockLog(process.home.clock_log("store"))
        store = OnWallClock(_CommittingCore(quotas, shelf, clock_log), clock_log)
        core = StandbyServer(store, process.home, port.vlan, wake=lambda: shell.wake())
        shell: Shell = Shell(
            core, [port], note=process.note, after_step=lambda: process.announce(port)
        )
        with closing(core):
            await serve_until_stopped(process, shell, db, path)


def _room_bytes(path: Path) -> int:
    disk = shutil.disk_usage(path)
    return max(disk.free - min(LEAVE_FREE_BYTES, disk.total // 10), 0)
