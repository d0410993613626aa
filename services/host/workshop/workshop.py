"""A workshop carries out the host core's actions for one Unix account, and gives back events.

The core decides which leases run, and never touches a process or a file. A workshop does all the
touching, and decides nothing about leases. The two speak only in the actions and events of
`records.py`, so a workshop works alike inside the daemon and inside a runner, which is another
process under another account.

A job goes through the workshop's three packages in turn:

1. `launch/` turns the grant into a `LaunchSpec`. It unpacks the snapshot, builds the environment,
   and waits for the job's gang and term.
2. `processes/` gives that spec to a keeper, and follows the job until no process of it is left.
3. `files/` serves the job's logs and outputs, copies its logs, checkpoints and folder to the Store,
   and at last prunes them all.

While the job runs, `memory/` measures it, `progress/` follows its metrics and its pace, and
`streams/` connects its owner to its sockets.

A workshop can be closed or killed at any moment. Keepers outlive it, and each lease's folder holds
all that the next workshop needs in order to adopt the job.
"""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import NamedTuple

from gpubus.bus.calls import Caller
from gpubus.home.folders import remove_tree
from gpubus.messages.copies import KeepFolders
from gpubus.messages.frames import LeaseGrant, Refused
from gpubus.messages.outcomes import Outcome, Start
from gpubus.messages.streams import ToHost
from gpubus.model.effects import Send
from gpubus.runtime.driver import Driver
from gpubus.runtime.shell import Shell
from gpubus.services.host import records
from gpubus.services.host.account_names import account_name
from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.folder import uptime_s
from gpubus.services.host.keeper.logfiles import size_of
from gpubus.services.host.keeper.protocol import CANCEL_SIGNAL, LaunchSpec
from gpubus.services.host.keeper.supervise import TERM_OVER
from gpubus.services.host.records import JobExited, JobProgressed, JobStarted, LeaseRecord
from gpubus.services.host.workshop import self_check
from gpubus.services.host.workshop.facts import REF_BITS, HostFacts
from gpubus.services.host.workshop.files import put_away
from gpubus.services.host.workshop.files.checkpoints.copier import Surroundings
from gpubus.services.host.workshop.files.checkpoints.copiers import Copiers
from gpubus.services.host.workshop.files.copies.from_disk import StoreLink
from gpubus.services.host.workshop.files.copies.requests import CopyServer
from gpubus.services.host.workshop.files.data.sets import DataSets
from gpubus.services.host.workshop.files.downloads import Downloads
from gpubus.services.host.workshop.files.file_server import FileServer, Request
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.files.log_upload import Log, LogUploader
from gpubus.services.host.workshop.files.prune import Pruner
from gpubus.services.host.workshop.files.tasks import Tasks
from gpubus.services.host.workshop.files.workspace import Workspace
from gpubus.services.host.workshop.launch import environments
from gpubus.services.host.workshop.launch.job_folder import FolderBuilder
from gpubus.services.host.workshop.launch.job_ports import JobPorts
from gpubus.services.host.workshop.launch.launch_specs import LaunchSpecBuilder
from gpubus.services.host.workshop.launch.packages.bytecode import BytecodeCompiler
from gpubus.services.host.workshop.launch.prepare import Preparer
from gpubus.services.host.workshop.memory.sampler import MemorySampler
from gpubus.services.host.workshop.processes.finishers import read_finishers
from gpubus.services.host.workshop.processes.keepers import KeeperPool
from gpubus.services.host.workshop.processes.supervise import JobSupervisor
from gpubus.services.host.workshop.progress.follower import FollowedJob, ProgressFollower
from gpubus.services.host.workshop.streams.server import StreamServer
from gpubus.services.host.workshop.streams.targets import Targets

TIDY_EVERY_S = 1.0
EXPIRE_EVERY_S = 600.0
FENCE_EVERY_S = 0.25


class HostLink(NamedTuple):
    """A workshop's way to its host."""

    post: Callable[[object], None]  # Gives an event to the host's core.
    send: Callable[[Send], None]  # Sends a frame from the host's port.


class Workshop:
    """Runs jobs under this process's account, in the folder of its pool of keepers."""

    def __init__(self, facts: HostFacts, pool: KeeperPool, host_link: HostLink) -> None:
        self.running: dict[int, LeaseRecord] = {}  # By number, until the lease's end is posted.
        self._facts = facts
        self._pool = pool
        self._host_link = host_link
        self._account = account_name()
        self._layout = Layout(pool.folder)
        self._builder = LaunchSpecBuilder(self._layout, facts)

        # Calls to the Store have a shell of their own, which sends through the host's port.
        caller = Caller(inf, facts.slot << REF_BITS)
        driver = Driver(lambda: self._shell.wake())
        self._shell: Shell = Shell(
            caller, [], note=lambda *notes: None, send=host_link.send, after_step=driver.after_step
        )
        link = StoreLink(caller, driver, self._shell.wake)
        self._data_sets = DataSets(
            self._layout.data_sets(), caller, driver, self._data_roots_in_use
        )
        downloads = Downloads(self._layout, link, self._data_sets)
        self._compiler = BytecodeCompiler(pool.children)
        self._preparer = Preparer(
            compiler=self._compiler,
            layout=self._layout,
            facts=facts,
            builder=self._builder,
            login=environments.LoginEnvironment(pool.children, pool.folder),
            folders=FolderBuilder(self._layout, downloads, facts.name),
            children=pool.children,
            post=host_link.post,
        )
        self._ports = JobPorts(self._layout, facts.name)
        self._memory = MemorySampler(host_link.post)
        self._supervisor = JobSupervisor(
            pool=pool,
            layout=self._layout,
            prepare=self._prepare,
            token_of=self._builder.token,
            post=self._on_job_event,
        )
        self._uploader = LogUploader(pool.folder, caller, driver)
        self._copy_server = CopyServer(self._layout, link, downloads, facts.name, self._is_in_use)
        self._copiers = Copiers(
            Surroundings(
                layout=self._layout,
                link=link,
                host=facts.name,
                keepers_of=self._keepers_of_attempt,
                report=self._on_checkpoint_problem,
            )
        )
        self._follower = ProgressFollower(
            lambda number, metrics: self._on_progress(number, metrics=metrics)
        )
        self._pruner = Pruner(
            self._layout,
            facts,
            self.running.values(),
            data_sets=self._data_sets,
            busy_workspaces=self._busy_workspaces,
            held=lambda: downloads.held() | self._copy_server.staged_copies(),
        )
        self._file_server = FileServer(
            pool.folder,
            self._copy_server,
            self._pruner,
            is_in_use=self._is_in_use,
            send=host_link.send,
        )
        self._targets = Targets(self._layout, self._ports, self._supervisor.keeper_of)
        self._streams = StreamServer(facts, self.running, self._targets.connect, host_link.send)
        self._progress: dict[int, JobProgressed] = {}  # What was last posted, by lease number.
        self._fenced: set[int] = set()  # The leases whose stuck keepers have been killed.
        self._ending: set[int] = set()  # The ended leases whose outputs are being counted.
        self._tasks = Tasks()
        self._tasks.start("progress", self._follower.run())
        self._tasks.start("memory", self._memory.run())
        self._tasks.start("tidy", self._keep_tidy())
        self._tasks.start("expire", self._keep_expiring())
        strays = (pid for pid, born in facts.stray_keepers if processes.is_alive(pid, born))
        processes.send(strays, CANCEL_SIGNAL)  # A host without root cannot signal a runner's.

    def transfers(self) -> int:
        """Return how many ended jobs' logs and checkpoints, copies and downloads are on the way."""
        return self._uploader.backlog + self._copiers.backlog + self._copy_server.transfers()

    def close(self) -> None:
        """Stop working. The jobs go on, and the next workshop in this folder adopts them."""
        self._supervisor.close()
        self._memory.close()
        self._uploader.close()
        self._copiers.close()
        self._copy_server.close()
        self._file_server.close()
        self._streams.close()
        self._shell.close()
        for lease in self.running.values():
            self._preparer.release(lease)
            self._ports.release(lease)
        self._compiler.close()
        self._tasks.cancel_all()

    def act(self, action: records.Work) -> None:
        match action:
            case records.StartJob(lease=lease) | records.AdoptJob(lease=lease):
                self.running[lease.number] = lease
                self._preparer.expect(lease)
                self._memory.expect(action)
                if isinstance(action, records.AdoptJob):  # After a reboot, no start is posted.
                    self._follow(lease).on_adopted()
                    self._ports.adopt(lease)
                if lease.folder:
                    self._copy_server.on_workspace_taken(self._layout.workspace(lease))
                self._supervisor.take_on(action)
                if lease.term_s:
                    self._tasks.start(("fence", lease.number), self._fence_if_stuck(lease))
            case records.StopJob(lease=lease):
                self._supervisor.stop(lease)
            case records.AmendJob(lease=lease, notice=notice) if lease.number in self.running:
                self.running[lease.number] = lease
                self._supervisor.amend(lease, notice)
            case records.SetOomScore(lease=lease, oom_score=oom_score):
                self._memory.set_score(lease.number, oom_score)
            case records.UpdateGate():
                self._preparer.steer(action)
            case records.RenewTerm(lease=lease, until_s=until_s):
                with contextlib.suppress(OSError):  # The term then runs out, which is safe.
                    self._layout.folder(lease).write_term(until_s)
            case records.ServeFrame(request=frame):
                if isinstance(frame.body, Request):
                    self._file_server.serve(frame, frame.body)
                elif isinstance(frame.body, ToHost):
                    self._streams.serve(frame, frame.body)
                elif isinstance(frame.body, Refused) and self._streams.has_tunnel(frame.ref):
                    self._streams.on_refused(frame.ref, frame.body)
                else:  # The Store or the scheduler has answered one of this workshop's calls.
                    self._shell.post(frame)

    def keep_folders(self, keep: KeepFolders) -> None:
        self._pruner.needed = keep.job_ids

    async def _prepare(self, lease: LeaseRecord, grant: LeaseGrant) -> LaunchSpec:
        launch = await self._preparer.prepare(lease, self._ports.reserve(lease, grant))
        return self._memory.complete_launch(lease.number, launch)

    def _on_job_event(self, event: JobStarted | JobExited) -> None:
        lease = self.running[event.number]
        log = Log(lease.user, lease.job_id, lease.number)
        if isinstance(event, JobStarted):
            self._memory.on_started(event)
            if not lease.synthetic:
                self._uploader.follow(log)
                self._follow(lease).on_started(event.age_s)
                self._copiers.on_started(lease)
            self._host_link.post(event._replace(start=self._complete_start(lease, event.start)))
            return
        outcome = self._complete_outcome(lease, self._memory.finish(lease, event.outcome))
        event = event._replace(outcome=outcome)
        self._fenced.discard(lease.number)
        self._preparer.release(lease)
        self._ports.release(lease)
        has_output = bool(outcome.stdout_bytes or outcome.stderr_bytes or lease.gang)
        self._uploader.finish(log, has_output=has_output and not lease.synthetic)
        followed = self._follower.release(lease.number, outcome)
        if lease.has_snapshot or followed:
            self._copiers.on_rank_ended(lease, event)
            self._tasks.start(("end", lease.number), self._end_slowly(lease, event, followed))
        else:
            self._post_end(lease, event)

    def _follow(self, lease: LeaseRecord) -> FollowedJob:
        return self._follower.follow(lease.number, self._layout.folder(lease).path)

    def _complete_start(self, lease: LeaseRecord, start: Start) -> Start:
        return start._replace(
            account=self._account,
            warning=self._preparer.warning_for(lease),
            free_port=None if lease.gang else self._ports.free_port_of(lease),
        )

    def _complete_outcome(self, lease: LeaseRecord, outcome: Outcome) -> Outcome:
        """Add to a keeper's outcome what the workshop knows, and what the lease's folder says."""
        folder = self._layout.folder(lease)
        if outcome.start:
            outcome = outcome._replace(start=self._complete_start(lease, outcome.start))
        if lease.synthetic:
            outcome = self._builder.with_reported_work(lease, outcome)
        if lease.gang:
            outcome = outcome._replace(finishers=read_finishers(folder.path))
        if outcome.cause == "exited" and outcome.exit_code and not outcome.detail:
            outcome = outcome._replace(detail=self._why_it_failed(lease, outcome.exit_code))
        if outcome.cause == "fault" and lease.number in self._fenced:
            outcome = outcome._replace(cause="fenced", detail=TERM_OVER)
        return outcome

    def _why_it_failed(self, lease: LeaseRecord, exit_code: int) -> str | None:
        """Return what the host can add to an exit code. On a full disk, the log may not say."""
        why = environments.failure_in(self._layout.folder(lease).path)
        if not self_check.is_full(self._layout.top):
            return why
        return (
            f"{why or f'exited with code {exit_code}'} while the disk of {self._facts.name} was "
            "full; `gpubus prune` frees what ended jobs have left there"
        )

    async def _end_slowly(
        self, lease: LeaseRecord, event: JobExited, followed: FollowedJob | None
    ) -> None:
        """Read the job's last metrics and put its workspace away, and post its end meanwhile."""
        if followed:
            last = await asyncio.to_thread(followed.read_last, event.outcome)
            event = event._replace(outcome=event.outcome._replace(metrics=last))
        workspace = self._layout.workspace(lease)
        self._ending.add(lease.number)
        for data in lease.data:
            self._data_sets.note_user(data, lease.user)
        # A gang's ranks on one host share a workspace, and the last to end reports its outputs.
        if not lease.has_snapshot or self._is_shared(workspace, lease):
            self._post_end(lease, event)
            return
        async with self._layout.lock_of(workspace):
            await self._put_away(workspace, lease, event)
        for data in lease.data:
            await self._data_sets.check(data)

    async def _put_away(self, workspace: Workspace, lease: LeaseRecord, event: JobExited) -> None:
        """Count the job's outputs, post its end, and free what its workspace no longer needs.

        The caller holds the workspace's lock, for which a next attempt in this folder waits.
        """
        fate = await asyncio.to_thread(put_away.decide, workspace, lease, event.outcome)
        problem, copy_is_made = await self._copiers.on_attempt_ended(lease, event.age_s)
        is_reused = self._is_in_use(workspace)  # A gang that never started may be back by now.
        outcome = event.outcome._replace(outputs=fate.outputs, checkpoint_problem=problem)
        if problem:
            with contextlib.suppress(OSError):
                size = size_of(self._layout.folder(lease).path, "stderr")
                outcome = outcome._replace(stderr_bytes=max(outcome.stderr_bytes, size))
        has_run = event.outcome.start is not None
        if fate.kind == "removed" and has_run and not is_reused and workspace.exists():
            self._layout.note_nothing_written(lease)
        self._post_end(lease, event._replace(outcome=outcome))
        await copy_is_made.wait()
        if is_reused:
            return
        if fate.kind == "trimmed":
            await asyncio.to_thread(put_away.trim, workspace, lease, fate.survey)
        elif fate.kind == "removed":
            with contextlib.suppress(OSError):
                await asyncio.to_thread(remove_tree, str(workspace.discard()))

    def _post_end(self, lease: LeaseRecord, event: JobExited) -> None:
        del self.running[lease.number]
        self._streams.on_lease_ended(lease)
        self._ending.discard(lease.number)
        self._progress.pop(lease.number, None)
        self._host_link.post(event)

    def _is_shared(self, workspace: Workspace, lease: LeaseRecord) -> bool:
        """Return whether another rank of the lease's attempt is still using the workspace."""
        return any(each.attempt == lease.attempt for each in self._leases_in(workspace))

    def _is_in_use(self, workspace: Workspace) -> bool:
        return bool(self._leases_in(workspace))

    def _leases_in(self, workspace: Workspace) -> list[LeaseRecord]:
        return [
            lease
            for lease in self.running.values()
            if lease.has_snapshot
            and lease.number not in self._ending
            and self._layout.workspace(lease).path == workspace.path
        ]

    def _keepers_of_attempt(self, lease: LeaseRecord) -> list[int]:
        leases = self._leases_in(self._layout.workspace(lease))
        return [keeper for each in leases if (keeper := self._supervisor.keeper_of(each))]

    def _busy_workspaces(self) -> set[Path]:
        finishing = {self._layout.workspace(each).path for each in self._copiers.finishing_leases()}
        return finishing | self._copy_server.workspaces_being_copied()

    def _data_roots_in_use(self) -> set[bytes]:
        roots = {data.root for lease in self.running.values() for data in lease.data}
        return roots | self._copy_server.staged_data_roots()

    def _on_progress(self, number: int, **news: object) -> None:
        before = self._progress.get(number, JobProgressed(number=number))
        after = before._replace(**news)
        if number in self.running and after != before:
            self._progress[number] = after
            self._host_link.post(after)

    def _on_checkpoint_problem(self, lease: LeaseRecord, problem: str | None, tell: bool) -> None:
        self._on_progress(lease.number, checkpoint_problem=problem)
        if tell:
            notice = f"the checkpoint was not copied: {problem}."
            if self._supervisor.tell(self.running.get(lease.number, lease), notice):
                self._uploader.finish(Log(lease.user, lease.job_id, lease.number), has_output=True)

    async def _fence_if_stuck(self, lease: LeaseRecord) -> None:
        """Kill a keeper that has not ended its job by the end of the job's term and grace."""
        folder = self._layout.folder(lease)
        while lease.number in self.running:
            overdue = uptime_s() > folder.read_term() + lease.grace_s + 2 * FENCE_EVERY_S
            if overdue and (keeper := self._supervisor.keeper_of(lease)):
                self._fenced.add(lease.number)
                processes.send([keeper], signal.SIGKILL)
            await asyncio.sleep(FENCE_EVERY_S)

    async def _keep_tidy(self) -> None:
        while True:
            self._layout.clock_log.observe(time.time())
            await asyncio.sleep(TIDY_EVERY_S)
            self._pool.tidy()
            self._memory.tidy()
            self._copy_server.tidy()

    async def _keep_expiring(self) -> None:
        periods_s = (EXPIRE_EVERY_S, self._facts.keep_fetched_s, self._facts.keep_logs_s)
        every_s = min(period_s for period_s in periods_s if period_s is not None)
        while True:
            await asyncio.sleep(max(every_s, 1))
            await self._pruner.expire()
