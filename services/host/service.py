"""The GPUHost as a process: its core, its ledger, its GPUs and its keepers."""

import asyncio
import contextlib
import signal

from gpubus.bus.port import Port
from gpubus.home.machine import boot_id, machine_id, now_s
from gpubus.home.network import credentials
from gpubus.home.paths import Home, make_private
from gpubus.home.settings import HostSettings
from gpubus.messages.hosts import Inventory
from gpubus.model.effects import Send
from gpubus.model.errors import GpubusError
from gpubus.model.timing import WORK_SHARE
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell
from gpubus.services.host import leases, warmth
from gpubus.services.host.core import HostCore
from gpubus.services.host.devices import Devices
from gpubus.services.host.keeper import processes
from gpubus.services.host.ledger import Ledger
from gpubus.services.host.logserver import LogServer
from gpubus.services.host.orders import SYNTHETIC_ARGV, Orders, synthetic_env
from gpubus.services.host.pool import Pool
from gpubus.services.host.runs import Runs

SAMPLE_EVERY_S = 1.0
METERS_SETTLE_S = 2.0  # After a job ends, a card's utilization still shows it for a while.
WARM_KEEPERS = 16
CANCEL_WITHIN_S = 2.0  # honcho kills whatever is left after 5.


class HostDaemon:
    """It can serve more than once, as when a scenario stops its host and starts it again."""

    def __init__(self, home: Home, settings: HostSettings, work_share: float = WORK_SHARE) -> None:
        self._name = settings.name
        folder = make_private(make_private(home.hosts) / settings.name)
        self._ledger = ledger = Ledger(folder / "ledger.db")
        self._devices = Devices(settings, folder, has_jobs=bool(ledger.leases()))
        gpus = self._devices.gpus
        self._inventory = Inventory(
            machine_id(),
            boot_id(),
            ledger.id,
            settings.vlan,
            gpus,
            settings.cpu_jobs,
            settings.beacon,
        )
        self._pool = Pool(folder)
        orders = Orders(folder, settings.name, ledger.id, gpus, settings.log_limit, work_share)
        self._runs = Runs(self._pool, orders, lambda event: self._shell.post(event))
        self._logs = LogServer(folder, self._send)
        self._preloaded = False

    async def preload_synthetic_jobs(self) -> None:
        recipe = warmth.recipe(SYNTHETIC_ARGV[0], synthetic_env(), b"/")
        if not await self._pool.preload(recipe):
            raise GpubusError(
                "a scenario's jobs need torch, and this Python cannot import it.\n"
                'Install it in your clone of gpubus with: pip install ".[torch]"'
            )
        for link in [await self._pool.take(recipe) for _ in self._inventory.gpus[:WARM_KEEPERS]]:
            self._pool.give_back(link, recipe)
        self._preloaded = True

    async def cancel_jobs(self, process: Process) -> None:
        """Serves just long enough to end every job. `process` must be stopping."""
        if any(lease.outcome is None for lease in self._ledger.leases()):
            await self.serve(process, cancel_on_exit=True)

    async def serve(self, process: Process, *, cancel_on_exit: bool = False) -> None:
        self._process, ledger = process, self._ledger
        self._core = HostCore(self._name, self._inventory, ledger.spent(), ledger.leases())
        if self._devices.notice:
            process.log.warning("no_gpu", notice=self._devices.notice)
        if not self._preloaded:
            self._pool.give_back(await self._pool.take(None), None)
        first_sample = await self._sample()
        self._port = Port(credentials(process.home, process.name))
        self._shell: Shell = Shell(
            self._core,
            [self._port],
            note=process.note,
            persist=self._ledger.commit,
            act=self._act,
            after_step=self._announce,
        )
        self._shell.post(first_sample)
        while not await process.stops_within(SAMPLE_EVERY_S):
            self._pool.tidy()
            if self._devices.real:
                self._shell.post(await self._sample())
        if cancel_on_exit:
            await self._cancel_everything()
        self._runs.let_go()
        self._logs.close()
        self._shell.close()

    async def close(self) -> None:
        await self._pool.close()
        self._ledger.close()

    def _act(self, action: leases.Action) -> None:
        match action:
            case leases.StartJob():
                self._runs.start(action)
            case leases.StopJob(lease):
                self._runs.stop(lease)
            case leases.AdoptJob():
                self._runs.adopt(action)
            case leases.ServeLog(request):
                self._logs.serve(request)

    def _send(self, send: Send) -> None:
        self._port.send(send)
        self._shell.wake()  # A send can swallow the signal that frames have come.

    def _announce(self) -> None:
        if self._core.registered:
            self._process.presence.reach("ready", self._devices.notice)

    async def _sample(self) -> leases.GpusSampled:
        since_s = now_s() - METERS_SETTLE_S
        samples = await asyncio.to_thread(self._devices.sample) if self._devices.real else {}
        keepers: dict[int, list[int]] = {
            gpu: [] for gpu, held_s in self._core.last_held_s.items() if held_s > since_s
        }
        for lease in self._core.running.values():
            keeper = self._runs.keeper_of(lease)
            keepers.update({gpu: [keeper] if keeper else [] for gpu in lease.gpus})
        return leases.GpusSampled(self._devices.judge(samples, keepers))

    async def _cancel_everything(self) -> None:
        self._shell.post(leases.CancelEverything())
        if not await self._all_ended():  # Out of time for grace: their orphans are swept.
            keepers = map(self._runs.keeper_of, self._core.running.values())
            processes.send([keeper for keeper in keepers if keeper], signal.SIGKILL)
            await self._all_ended()

    async def _all_ended(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_WITHIN_S):
                await asyncio.sleep(0)
                while self._core.running:
                    await asyncio.sleep(0.01)
        return not self._core.running
