"""The GPUHost as a process: its core, its ledger, its GPUs and its workshops."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import AsyncIterator
from math import inf

import gpubus
from gpubus.bus.port import Port
from gpubus.home import addresses
from gpubus.home.machine import as_uptime, boot_id, machine_id, now_s
from gpubus.home.network import credentials, has_joined
from gpubus.home.paths import Home, make_private
from gpubus.home.settings import HostSettings
from gpubus.messages.frames import CheckPaths, LeaseGrant
from gpubus.messages.hosts import Inventory
from gpubus.messages.limits import LEVEL
from gpubus.model.effects import Send
from gpubus.model.errors import GpubusError
from gpubus.model.timing import WORK_SHARE
from gpubus.runtime.database import has_room
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell
from gpubus.services.host import capacity, leases
from gpubus.services.host.accounts.places import Places
from gpubus.services.host.closing import ClosingServer, Wish, Workload
from gpubus.services.host.core import HostCore
from gpubus.services.host.devices import Devices
from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.registry import live_keepers
from gpubus.services.host.ledger import Ledger
from gpubus.services.host.sightings import Sightings
from gpubus.services.host.survey import Tenants
from gpubus.services.host.watch import Tolerance
from gpubus.services.host.workshop import warmth
from gpubus.services.host.workshop.facts import Facts
from gpubus.services.host.workshop.family import Family
from gpubus.services.host.workshop.orders import SYNTHETIC_ARGV, synthetic_env
from gpubus.services.host.workshop.pool import Pool
from gpubus.services.host.workshop.shop import Upward

SAMPLE_EVERY_S = 1.0
LOCATE_EVERY_S = 15.0  # A laptop's address changes.
METERS_SETTLE_S = 2.0  # After a job ends, a card's utilization still shows it for a while.
WARM_KEEPERS = 16
CANCEL_WITHIN_S = 2.0  # honcho kills whatever is left after 5.


class HostDaemon:
    """It can serve more than once, as when a scenario stops its host and starts it again."""

    def __init__(self, home: Home, settings: HostSettings, work_share: float = WORK_SHARE) -> None:
        self._settings = settings
        folder = make_private(make_private(home.hosts) / settings.name)
        self._ledger = ledger = Ledger(folder / "ledger.db")
        if ledger.settle_at(f"{machine_id()}:{folder.resolve()}"):
            shutil.rmtree(folder / "keepers", ignore_errors=True)  # They are the original's.
        self._devices = Devices(
            settings, folder, has_jobs=bool(ledger.leases()), may_emulate=not has_joined(home)
        )
        mine = credentials(home, settings.name)
        self._facts = Facts(
            settings.name,
            ledger.id,
            machine_id(),
            self._devices.gpus,
            settings.log_limit,
            work_share,
            (settings.gang_ports[0], settings.gang_ports[-1]),
            settings.cache_limit,
            None if settings.keep_fetched == inf else settings.keep_fetched,
            None if settings.keep_logs == inf else settings.keep_logs,
            cpus=settings.cpus or capacity.usable_cpus(),
            cpu_jobs=settings.cpu_jobs,
            bus=mine.network.bus(settings.vlan).as_text(),
        )
        self._pool = Pool(folder, Family())
        self._preloaded = False

    async def preload_synthetic_jobs(self) -> None:
        recipe = warmth.recipe(SYNTHETIC_ARGV[0], synthetic_env(), b"/")
        if not await self._pool.preload(recipe):
            raise GpubusError(
                "a scenario's jobs need torch, and this Python cannot import it.\n"
                'Install it in your clone of gpubus with: pip install ".[torch]"'
            )
        for link in [await self._pool.take(recipe) for _ in self._facts.gpus[:WARM_KEEPERS]]:
            self._pool.give_back(link, recipe)
        self._preloaded = True

    async def serve(self, process: Process) -> None:
        async with self._serving(process):
            locating = asyncio.create_task(self._keep_locating())
            while not await process.stops_within(SAMPLE_EVERY_S):
                self._places.tidy()
                self._look_at_the_disk()
                if self._devices.real:
                    self._shell.post(await self._sample())
            locating.cancel()

    async def cancel_jobs(self, process: Process) -> None:
        """Serves just long enough to end every job."""
        if any(lease.outcome is None for lease in self._ledger.leases()):
            async with self._serving(process):
                self._on_wish("cancel")
                if not await self._all_ended():  # Out of time for grace: their orphans are swept.
                    processes.send(self._core.keepers.values(), signal.SIGKILL)
                    await self._all_ended()

    async def close(self) -> None:
        await self._pool.close()
        self._ledger.close()

    @contextlib.asynccontextmanager
    async def _serving(self, process: Process) -> AsyncIterator[None]:
        settings, ledger, mine = (
            self._settings,
            self._ledger,
            credentials(process.home, process.name),
        )
        self._bus = addresses.parse_address(mine.network.bus(settings.vlan).endpoint)
        inventory = Inventory(
            machine_id(),
            boot_id(),
            ledger.id,
            settings.vlan,
            self._facts.gpus,
            settings.cpu_jobs,
            settings.beacon,
            await asyncio.to_thread(self._locate),
            os.getuid(),
            LEVEL,
            self._facts.cpus,
            settings.memory or capacity.usable_memory_bytes(),
            lines_up=True,
            version=gpubus.__version__,
        )
        tolerance = Tolerance(
            settings.cuda_context, settings.stop_overuse_after, settings.warn_idle_after
        )
        self._core = HostCore(
            settings.name, inventory, ledger.spent(), ledger.leases(), self._place_of, tolerance
        )
        if self._devices.notice:
            process.log.warning("no_gpu", notice=self._devices.notice)
        if not self._preloaded:
            self._pool.give_back(await self._pool.take(None), None)
        first_sample, self._port = await self._sample(), Port(mine)
        self._shell: Shell = Shell(
            self._core,
            [self._port],
            note=process.note,
            persist=ledger.commit,
            act=self._act,
            after_step=lambda: self._announce(process),
        )
        upward = Upward(self._shell.post, self._send)
        self._places: Places = Places(mine.network.user, settings, self._facts, self._pool, upward)
        self._sightings, closing = (
            Sightings(self._send),
            ClosingServer(self._on_wish, self._workload),
        )
        self._disk_full = False
        self._look_at_the_disk()
        self._shell.post(first_sample)
        self._shell.post(self._places.away())
        process.presence.offer(await closing.start(), self._devices.in_words())
        yield
        closing.close()
        self._places.close()
        self._shell.close()

    def _place_of(self, grant: LeaseGrant) -> str:
        return self._places.place_of(grant)

    def _act(self, action: leases.Action) -> None:
        if isinstance(action, CheckPaths):
            self._sightings.check(action.paths)
        elif isinstance(action, leases.Renew):
            self._places.act(action._replace(until_s=as_uptime(action.until_s)))
        else:
            self._places.act(action)

    def _send(self, send: Send) -> None:
        if not self._shell.closed:
            self._port.send(send)
            self._shell.wake()  # A send can swallow the signal that frames have come.

    def _announce(self, process: Process) -> None:
        process.announce(self._port, waits=self._core.unregistered, notice=self._devices.notice)

    def _on_wish(self, wish: Wish) -> None:
        self._shell.post(leases.Closing(wish != "look", cancel=wish == "cancel"))

    def _workload(self) -> Workload:
        jobs = sorted({lease.job_id for lease in self._core.running.values()})
        unsent = len(self._core.unreported) + self._places.uncopied()
        return Workload(tuple(jobs), unsent, self._core.spent.highest)

    def _look_at_the_disk(self) -> None:
        if self._disk_full == has_room(self._pool.folder):
            self._disk_full = not self._disk_full
            self._shell.post(leases.DiskSampled(self._disk_full))

    def _locate(self) -> str:
        return self._settings.address or addresses.towards(self._bus) or addresses.LOOPBACK

    async def _keep_locating(self) -> None:
        while not self._bus.is_loopback():
            await asyncio.sleep(LOCATE_EVERY_S)
            self._shell.post(leases.Located(await asyncio.to_thread(self._locate)))

    async def _sample(self) -> leases.GpusSampled:
        core, since_s = self._core, now_s() - METERS_SETTLE_S
        started = set(core.keepers)  # The sample of a later one may show its forerunner.
        shared = {
            gpu for each in core.running.values() if each.gpu_memory_bytes for gpu in each.gpus
        }
        samples = (
            await asyncio.to_thread(self._devices.sample, shared) if self._devices.real else {}
        )
        just_left = {gpu for gpu, held_s in core.last_held_s.items() if held_s > since_s}
        tenants = Tenants(core.running.values(), self._keepers(), just_left)
        use, footprints = self._devices.judge(samples, tenants)
        return leases.GpusSampled(use, tuple(e for e in footprints if e.number in started))

    def _keepers(self) -> dict[int, leases.LeaseRecord]:
        """With those that the core has yet to hear of, as after a restart."""
        running, known = self._core.running, self._core.keepers
        unheard = {lease.job_id: lease for lease in running.values() if lease.number not in known}
        ours = live_keepers(str(self._pool.folder)) if unheard else []
        return (
            {pid: unheard[job_id] for pid, job_id in ours if job_id and job_id in unheard}
            | {lease.keeper: lease for lease in running.values() if lease.keeper}
            | {pid: running[number] for number, pid in known.items()}
        )

    async def _all_ended(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_WITHIN_S):
                await asyncio.sleep(0)
                while self._core.running:
                    await asyncio.sleep(0.01)
        return not self._core.running
