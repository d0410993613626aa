"""The GPUHost as a process: the shell that joins its core to its ledger, GPUs and workshops."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import AsyncIterator, Collection
from math import inf
from pathlib import Path
from typing import NamedTuple

import gpubus
from gpubus.bus.port import Port
from gpubus.home import addresses
from gpubus.home.clock_log import ClockLog
from gpubus.home.epoch_file import read_head_epoch
from gpubus.home.machine import as_uptime, boot_id, machine_id, network_id, now_s
from gpubus.home.network import credentials, has_joined
from gpubus.home.paths import Home, make_private
from gpubus.home.settings import HostSettings
from gpubus.messages.frames import CheckPaths, Frame, LeaseGrant
from gpubus.messages.hosts import Inventory
from gpubus.messages.levels import LEVEL, LEVEL_OF_0_3
from gpubus.messages.outcomes import Outcome
from gpubus.model.effects import Send
from gpubus.model.errors import GpubusError
from gpubus.model.timing import WORK_SHARE
from gpubus.runtime.process import Process
from gpubus.runtime.shell import Shell
from gpubus.services.host import machine_limits, records
from gpubus.services.host.accounts.needed_folders import NeededFolders
from gpubus.services.host.accounts.routing import Workshops
from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.core import HostCore
from gpubus.services.host.cpu_times import cpu_times_s
from gpubus.services.host.gpus.attribution import HostJobs
from gpubus.services.host.gpus.devices import Devices
from gpubus.services.host.gpus.monitor import Tolerance
from gpubus.services.host.gpus.nvml_process import NvmlProcess
from gpubus.services.host.job_gateway import JobGateway
from gpubus.services.host.keeper import cgroups, processes
from gpubus.services.host.keeper.registry import live_keepers
from gpubus.services.host.ledger_loss.guard import GuardedLedger
from gpubus.services.host.ledger_loss.strays import StrayJobs
from gpubus.services.host.path_checks import PathChecker
from gpubus.services.host.shutdown_socket import Command, ShutdownServer, Workload
from gpubus.services.host.standby.hook import StandbyHook
from gpubus.services.host.tools import find_tools
from gpubus.services.host.workshop import self_check
from gpubus.services.host.workshop.facts import HostFacts
from gpubus.services.host.workshop.launch.launch_specs import SYNTHETIC_ARGV, synthetic_env
from gpubus.services.host.workshop.processes import warm
from gpubus.services.host.workshop.processes.keepers import KeeperPool
from gpubus.services.host.workshop.workshop import HostLink

SAMPLE_EVERY_S = 1.0
SEARCH_EVERY_S = 2.0  # How often a host with no real GPU looks for a driver.
FIND_TOOLS_EVERY_S = 5.0
LOCATE_EVERY_S = 15.0  # A laptop's address changes.
ERASE_EVERY_S = 3600.0
METERS_SETTLE_S = 2.0  # After a job ends, a GPU's utilization still shows it for a while.
MOST_PRELOADED_KEEPERS = 16
CANCEL_WITHIN_S = 2.0  # Twice this must be under the 5 s after which honcho kills what is left.


class _Failure(NamedTuple):
    """A job's failure, which is kept from the core until the job's GPUs have been sampled."""

    exited: records.JobExited
    heard_s: float


class HostDaemon:
    """A host's long-lived parts, from which it builds a new core and workshops each time it serves.

    A daemon can serve more than once, as when a scenario stops its host and starts it again. It
    also serves afresh whenever its GPUs or its tools change, or the head moves. The core, the
    workshops and the runners of any release then take up the news as after a restart, and running
    jobs go on.
    """

    def __init__(self, home: Home, settings: HostSettings, work_share: float = WORK_SHARE) -> None:
        self._settings = settings
        folder = make_private(make_private(home.hosts) / settings.name)
        own_credentials = credentials(home, settings.name)
        network = own_credentials.network
        self._guard = GuardedLedger(
            folder,
            host_key=own_credentials.keys.public,
            cluster=network.cluster_id(),
            accounts_dir=Path(settings.accounts_dir),
        )
        self._ledger = self._guard.ledger
        self._clock_log = ClockLog(folder / "ledger-clock.json")
        self._clock_log.observe(now_s())
        self._strays = StrayJobs(self._guard.strays, now_s())
        children = ChildProcesses()
        self._pool = KeeperPool(folder, children)
        self._devices = Devices(
            settings,
            folder,
            NvmlProcess(on_start=children.add),  # An unknown child is killed as a job's orphan.
            has_jobs=bool(self._ledger.leases() or self._guard.strays),
            # A member that becomes the head must not begin to make up GPUs.
            may_emulate=not (has_joined(home) or read_head_epoch(home).predecessors),
        )
        self._gateway = JobGateway(
            host=settings.name,
            vlan=settings.vlan,
            keys=own_credentials.keys,
            ledger=self._ledger.first_id,
            running_lease=lambda number: self._core.leases.running.get(number),
            carry=self._carry,
        )
        self._facts = HostFacts(
            name=settings.name,
            ledger=self._ledger.first_id,
            machine=machine_id(),
            gpus=(),  # These are filled in each time that the daemon serves.
            log_limit_bytes=settings.log_limit,
            work_share=work_share,
            gang_ports=(settings.gang_ports[0], settings.gang_ports[-1]),
            cache_limit_bytes=settings.cache_limit,
            keep_fetched_s=None if settings.keep_fetched == inf else settings.keep_fetched,
            keep_logs_s=None if settings.keep_logs == inf else settings.keep_logs,
            cpus=settings.cpus or machine_limits.usable_cpus(),
            cpu_jobs=settings.cpu_jobs,
            bus=network.bus(settings.vlan).as_text(),
            gateway=self._gateway.address,
            stray_keepers=self._strays.keepers,
            cluster=network.cluster_id(),
        )
        self._needed = NeededFolders(folder)
        self._job_folders = [folder]
        if os.getuid() == 0:  # Other accounts' jobs may be on another disk.
            self._job_folders.append(Path(settings.accounts_dir))
        self._offered_memory_bytes = settings.memory or machine_limits.usable_memory_bytes()
        self._preloaded = False
        self._logged_notice: str | None = None
        self._failures: list[_Failure] = []
        self._has_failures = asyncio.Event()
        self._is_sampling = False

    async def preload_synthetic_jobs(self) -> None:
        """Import torch, and fork a warm keeper for each GPU, so that a scenario starts on time."""
        await self._devices.look()
        recipe = warm.recipe(SYNTHETIC_ARGV[0], synthetic_env(), b"/")
        if not await self._pool.preload(recipe):
            raise GpubusError(
                "a scenario's jobs need torch, and this Python cannot import it.\n"
                'Install it in your clone of gpubus with: pip install ".[torch]"'
            )
        count = min(len(self._devices.gpus), MOST_PRELOADED_KEEPERS)
        links = [await self._pool.take(recipe) for _ in range(count)]
        for link in links:
            self._pool.give_back(link, recipe)
        self._preloaded = True

    async def serve(self, process: Process) -> None:
        await process.unless_stopped(self._devices.look())
        while not process.stopping.is_set():
            async with self._serving(process):
                await process.unless_stopped(self._serve_until_a_change(process))

    async def cancel_jobs(self, process: Process) -> None:
        """Serve just long enough to end every job."""
        if self._strays.keepers or any(lease.outcome is None for lease in self._ledger.leases()):
            async with self._serving(process):
                self._on_shutdown_command("cancel")
                if not await self._wait_for_jobs_to_end():
                    # No time is left for grace. A workshop kills the job of a keeper that dies.
                    keepers = [job.keeper_pid for job in self._core.leases.started.values()]
                    processes.send(keepers, signal.SIGKILL)
                    await self._wait_for_jobs_to_end()

    async def close(self) -> None:
        self._devices.close()
        await self._pool.close()
        self._guard.close()

    @contextlib.asynccontextmanager
    async def _serving(self, process: Process) -> AsyncIterator[None]:
        """Run a new core, with its port and its workshops, for the length of the block."""
        settings = self._settings
        own_credentials = credentials(process.home, process.name)
        bus = own_credentials.network.bus(settings.vlan)
        self._bus = addresses.parse_address(bus.endpoint)
        self._facts = self._facts.with_gpus(self._devices.gpus)._replace(
            bus=bus.as_text(), tools=await self._find_tools()
        )
        self._core = await self._new_core()
        self._log_notice(process)
        if not self._preloaded:  # Start an idle keeper, so that the first job need not wait.
            self._pool.give_back(await self._pool.take(None), None)
        self._port = Port(own_credentials)
        self._failures = []
        standby = StandbyHook(self._core, process, lambda: self._shell.wake(), self._locate)
        self._shell: Shell = Shell(
            standby,
            [self._port],
            note=process.note,
            persist=self._guard.commit,
            act=self._act,
            after_step=lambda: self._announce(process),
        )
        self._workshops: Workshops = Workshops(
            admin=own_credentials.network.user,
            settings=settings,
            facts=self._facts,
            pool=self._pool,
            needed=self._needed,
            home=process.home,
            host_link=HostLink(self._on_workshop_event, self._send),
        )
        self._path_checker = PathChecker(self._send)
        shutdown_server = ShutdownServer(self._on_shutdown_command, self._workload)
        self._last_check = records.SelfChecked()
        self._check_room()
        self._report_lost_ledger(process)
        self._shell.post(self._attribute_gpus(started=(), asked_s=now_s()))
        self._shell.post(self._workshops.away())
        self._workshops.tell_of_trust()
        process.presence.offer(await shutdown_server.start(), self._devices.in_words())
        self._gateway.open()
        yield
        self._gateway.close()
        shutdown_server.close()
        self._workshops.close()
        self._shell.close()
        standby.close()

    async def _new_core(self) -> HostCore:
        settings = self._settings
        ledger = self._ledger
        inventory = Inventory(
            machine=machine_id(),
            boot=boot_id(),
            ledger=ledger.id,
            first_ledger="" if ledger.first_id == ledger.id else ledger.first_id,
            vlan=settings.vlan,
            gpus=self._devices.gpus,
            cpu_jobs=settings.cpu_jobs,
            beacon_s=settings.beacon,
            address=await asyncio.to_thread(self._locate),
            uid=os.getuid(),
            level=LEVEL_OF_0_3,
            full_level=LEVEL,
            cpus=self._facts.cpus,
            memory_bytes=self._offered_memory_bytes,
            lines_up=True,  # It takes leases that are granted ahead.
            version=gpubus.__version__,
            has_cgroups=cgroups.delegated_tree() is not None,
            tools=tuple(tool for tool, _ in self._facts.tools),
            network=network_id(),
        )
        return HostCore(
            settings.name,
            inventory,
            ledger.spent(),
            ledger.leases(),
            place_of=self._place_of,
            tolerance=Tolerance(
                context_bytes=settings.cuda_context,
                overuse_s=settings.stop_overuse_after,
                idle_s=settings.warn_idle_after,
            ),
            keep_version=self._needed.latest.version,
            archive=self._guard,
            ages=self._clock_log,
        )

    def _place_of(self, grant: LeaseGrant) -> str:
        return self._workshops.place_of(grant)

    def _act(self, action: records.Action | records.DeliverToJob) -> None:
        if isinstance(action, records.StartJob):
            self._start_job(action)
        elif isinstance(action, records.DeliverToJob):
            self._gateway.deliver(action.frame)
        elif isinstance(action, CheckPaths):
            self._path_checker.check(action.paths)
        elif isinstance(action, records.RenewTerm):  # A keeper's clock is the machine's uptime.
            self._workshops.act(action._replace(until_s=as_uptime(action.until_s)))
        else:
            self._workshops.act(action)

    def _start_job(self, start: records.StartJob) -> None:
        """Give the job to its workshop, unless the host's installation has just been removed.

        An idle keeper would still take the job, whose missing `python` would seem its own fault.
        """
        number = start.lease.number
        if problem := self_check.problem_with_installation():
            self._check_itself()
            outcome = Outcome(cause="returned", detail=problem, is_hosts_fault=True)
            self._shell.post(records.JobExited(number=number, outcome=outcome))
        else:
            grant = start.grant._replace(job_key=self._gateway.secret_of(number))
            self._workshops.act(start._replace(grant=grant))

    def _send(self, send: Send) -> None:
        if not self._shell.closed:
            self._port.send(send)
            if self._port.readable():  # A send can swallow the signal that frames have come.
                self._shell.wake()

    def _carry(self, frame: Frame) -> None:
        """Send a job's frame to the bus."""
        if not self._shell.closed:
            self._port.carry([frame])
            self._shell.wake()

    def _announce(self, process: Process) -> None:
        process.announce(self._port, waits=self._core.unregistered, notice=self._devices.notice)

    def _on_shutdown_command(self, command: Command) -> None:
        self._shell.post(records.Closing(closing=command != "look", cancel=command == "cancel"))

    def _workload(self) -> Workload:
        jobs = sorted({lease.job_id for lease in self._core.leases.running.values()})
        unsent = self._core.unacknowledged_ends() + self._workshops.transfers()
        return Workload(jobs=tuple(jobs), unsent=unsent, taken=self._core.spent.highest)

    def _check_room(self) -> None:
        """Tell the core how much disk and memory are free, and whether jobs can start."""
        memory_room = machine_limits.memory_room()
        self._shell.post(memory_room)
        # The host's setting or its Slurm job may give it less than any cgroup enforces.
        memory_bytes = min(memory_room.available_bytes, self._offered_memory_bytes)
        others = filter(os.path.isdir, self._job_folders[1:])
        disk_bytes = min(shutil.disk_usage(each).free for each in (self._pool.folder, *others))
        self._shell.post(records.RoomSampled(disk_bytes, memory_bytes))
        self._ledger.reserve.refill()
        self._check_itself()

    def _check_itself(self) -> None:
        """Look for what would keep every job from starting, and tell the core of any change."""
        folder = self._pool.folder
        is_full = any(map(self_check.is_full, self._job_folders))
        is_ledgers_full = is_full and self_check.is_full(folder)
        check = records.SelfChecked(
            is_disk_full=is_full,
            can_record=not is_ledgers_full or self._ledger.reserve.size_bytes() > 0,
            problem=self_check.problem_with(folder),
        )
        if check != self._last_check:
            self._last_check = check
            self._shell.post(check)

    def _report_lost_ledger(self, process: Process) -> None:
        """Log what has happened to the ledger, and tell the core of the jobs that it lacks."""
        if notes := self._guard.take_notes():
            process.note(*notes)
        self._shell.post(records.StraysSampled(self._strays.stop(now_s())))

    def _locate(self) -> str:
        """Return the address at which other hosts can reach this one. The look-up may block."""
        return self._settings.address or addresses.towards(self._bus) or addresses.LOOPBACK

    async def _keep_locating(self) -> None:
        while True:
            await asyncio.sleep(LOCATE_EVERY_S)
            if not self._bus.is_loopback():
                self._shell.post(records.Located(await asyncio.to_thread(self._locate)))

    async def _until_the_head_moves(self, process: Process) -> None:
        """Return once the home has a new address for the bus, which training jobs must be given."""
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            bus = self._port.bus
            if self._port.linked and bus.as_text() != self._facts.bus:
                saved = credentials(process.home, process.name).network.bus(bus.vlan)
                if saved.endpoint == bus.endpoint:
                    return

    async def _find_tools(self) -> tuple[tuple[str, str], ...]:
        tools = await asyncio.to_thread(find_tools, self._settings.tool_folders, self._devices.gpus)
        return tuple(tools.items())

    async def _until_the_tools_change(self) -> None:
        while True:
            await asyncio.sleep(FIND_TOOLS_EVERY_S)
            if await self._find_tools() != self._facts.tools:
                return

    async def _serve_until_a_change(self, process: Process) -> None:
        work = (
            self._keep_tidy(process),
            self._keep_erasing_commands(),
            self._keep_locating(),
            self._keep_sampling_gpus(process),
            self._keep_sampling_cpus(),
            self._until_the_head_moves(process),
            self._until_the_tools_change(),
        )
        tasks = [asyncio.create_task(each) for each in work]
        self._is_sampling = True
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()  # An exception in a task ends the service.
        finally:
            self._is_sampling = False
            for task in tasks:
                task.cancel()

    async def _keep_tidy(self, process: Process) -> None:
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            self._workshops.tidy()
            self._gateway.tidy()
            self._guard.tidy(now_s(), self._clock_log)
            self._report_lost_ledger(process)
            self._check_room()

    async def _keep_erasing_commands(self) -> None:
        """Keep an ended job's command in the history no longer than its logs are kept."""
        keep_s = self._settings.keep_logs
        while True:
            await asyncio.sleep(min(max(keep_s, SAMPLE_EVERY_S), ERASE_EVERY_S))
            if keep_s < inf:
                ended_before_s = self._clock_log.expiry_cutoff(keep_s, now_s())
                self._guard.commit([records.CommandsErased(None, ended_before_s)])

    def _on_workshop_event(self, event: object) -> None:
        """Pass an event to the core. A job's failure first waits for a sample of its GPUs.

        So a GPU that has just broken is blocked before it is free. It then costs one job, and not
        all the jobs that could fail on it before the next regular sample. For the
        same reason, the host checks itself before the core hears of a failure.
        """
        if isinstance(event, records.JobExited) and not event.outcome.is_success():
            self._check_itself()
        if isinstance(event, records.MemorySampled):  # The core weighs the two together.
            self._shell.post(machine_limits.memory_room())
        if isinstance(event, records.JobExited) and self._may_be_a_gpus_fault(event):
            self._failures.append(_Failure(event, now_s()))
            self._has_failures.set()
        else:
            self._shell.post(event)

    def _may_be_a_gpus_fault(self, exited: records.JobExited) -> bool:
        has_failed = exited.outcome.cause == "exited" and not exited.outcome.is_success()
        if not (has_failed and self._devices.real and self._is_sampling):
            return False
        return bool(self._core.leases.running[exited.number].gpus)

    async def _keep_sampling_gpus(self, process: Process) -> None:
        """Sample the GPUs, and return when the list of them is no longer the one being served."""
        served = self._devices.gpus
        while self._devices.gpus == served:
            pause_s = SAMPLE_EVERY_S if self._devices.real else SEARCH_EVERY_S
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._has_failures.wait()
            self._has_failures.clear()
            failures, self._failures = self._failures, []
            await self._sample(ended={failure.exited.number for failure in failures})
            self._post_failures(failures)
            self._log_notice(process)
        process.log.info("gpus_changed", gpus=self._devices.in_words())
        self._post_failures(self._failures)
        await asyncio.sleep(0)  # Let the core take in the failures before it is replaced.

    async def _keep_sampling_cpus(self) -> None:
        leases = self._core.leases
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            keepers = {
                number: job.keeper_pid
                for number, job in leases.started.items()
                if leases.running[number].idle_limit_s
            }
            if keepers:
                self._shell.post(records.CpusSampled(await asyncio.to_thread(cpu_times_s, keepers)))

    def _post_failures(self, failures: list[_Failure]) -> None:
        for failure in failures:
            age_s = failure.exited.age_s + now_s() - failure.heard_s
            self._shell.post(failure.exited._replace(age_s=age_s))

    async def _sample(self, ended: Collection[int]) -> None:
        """Look at the GPUs, and tell the core. `ended` are leases whose ends it has yet to hear."""
        # A job that starts during the look is left out: the sample may show the job before it.
        started = self._core.leases.started.keys() - ended
        sharers = (lease for lease in self._core.leases.running.values() if lease.gpu_memory_bytes)
        asked_s = now_s()
        await self._devices.look(shared={gpu for lease in sharers for gpu in lease.gpus})
        if self._devices.real:
            self._shell.post(self._attribute_gpus(started, asked_s))

    def _attribute_gpus(self, started: Collection[int], asked_s: float) -> records.GpusSampled:
        """Return the GPUs' use as of the last look, with the footprints of the `started` leases."""
        if not self._devices.real:
            return records.GpusSampled(use=())
        leases = self._core.leases
        since_s = asked_s - METERS_SETTLE_S
        just_left = {gpu for gpu, held_s in leases.last_held_s.items() if held_s > since_s}
        jobs = HostJobs(leases.running.values(), self._leases_by_keeper(), just_left)
        sampled = self._devices.attribute(jobs)
        footprints = tuple(each for each in sampled.footprints if each.number in started)
        return sampled._replace(footprints=footprints)

    def _log_notice(self, process: Process) -> None:
        notice = self._devices.notice
        if notice == self._logged_notice:
            return
        self._logged_notice = notice
        if notice:
            process.log.warning("no_gpu", notice=notice)
        else:
            process.log.info("gpus_in_order")

    def _leases_by_keeper(self) -> dict[int, records.LeaseRecord]:
        """Return the running leases by their keepers' pids.

        After a restart the core has yet to hear of some keepers. Those are found in the keepers'
        registry or, for a runner's job, in the lease's record.
        """
        running = self._core.leases.running
        started = self._core.leases.started
        by_keeper = {}
        unheard = {lease.job_id: lease for lease in running.values() if lease.number not in started}
        if unheard:
            for keeper in live_keepers(str(self._pool.folder)):
                if keeper.job_id and keeper.job_id in unheard:
                    by_keeper[keeper.pid] = unheard[keeper.job_id]
        by_keeper |= {lease.keeper: lease for lease in running.values() if lease.keeper}
        by_keeper |= {job.keeper_pid: running[number] for number, job in started.items()}
        return by_keeper

    async def _wait_for_jobs_to_end(self) -> bool:
        """Return whether every job has ended within `CANCEL_WITHIN_S`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_WITHIN_S):
                await asyncio.sleep(0)
                while self._core.leases.running:
                    await asyncio.sleep(0.01)
        return not self._core.leases.running
