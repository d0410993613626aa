"""Sees each lease through its keeper, from the launch until none of the job's processes is left.

Whether a job runs is settled by the `claim` file in its lease's folder, which can be made only
once. A keeper makes the claim before it starts the job. To cancel a job that has not started, or to
settle one after a restart, the workshop makes an empty claim, and then no keeper can start the job.

A keeper reports on its socket to the workshop that launched the job. A later workshop has no such
socket, and reads the same facts from the lease's folder.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from gpubus.home.folders import remove_tree
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.outcomes import Outcome, Start
from gpubus.messages.records import from_plain, to_plain
from gpubus.model.errors import GpubusError
from gpubus.services.host.account_names import account_name
from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.folder import uptime_s
from gpubus.services.host.keeper.logfiles import segments, size_of
from gpubus.services.host.keeper.protocol import AMEND_SIGNAL, CANCEL_SIGNAL, LaunchSpec
from gpubus.services.host.records import (
    REBOOTED,
    UNCLAIMED,
    AdoptJob,
    JobExited,
    JobStarted,
    LeaseRecord,
    StartJob,
)
from gpubus.services.host.workshop import start_faults
from gpubus.services.host.workshop.files.layers import Hopeless
from gpubus.services.host.workshop.files.layout import Layout
from gpubus.services.host.workshop.launch.builds import NotBuilt
from gpubus.services.host.workshop.launch.containers.folders import (
    container_folder_in,
    remove_container_folder,
)
from gpubus.services.host.workshop.launch.packages.own_copy import own_environment_in
from gpubus.services.host.workshop.processes import warm
from gpubus.services.host.workshop.processes.keepers import KeeperLink, KeeperPool
from gpubus.services.host.workshop.processes.orphans import kill_orphans
from gpubus.services.host.workshop.processes.unlinked_logs import UnlinkedLogs

POLL_S = 0.05  # How often the folder of a keeper with no socket is read.
TEMPLATE_PATIENCE_S = 180.0  # Importing torch from a slow NFS server can take minutes.
LOST_CLAIM = {"is_lost": True}  # It stands in for a claim that may have been lost with the ledger.
_RECORDS_LOST = Outcome(
    cause="fault", detail="its host lost its records, so nobody knows whether or how it ran"
)
_UNREADABLE = Outcome(
    cause="fault",
    detail="its keeper died, and its host cannot read the folder that says whether it ran",
)


class _Ending(NamedTuple):
    outcome: Outcome
    age_s: float = 0.0  # How long ago the job ended.


class Declined(Exception):
    """No keeper has claimed the job, so another may be asked."""


class JobSupervisor:
    """Runs a task for each lease, which posts `JobStarted` if the job starts, and `JobExited`.

    `prepare` returns a lease's launch once the job may start, and `token_of` the mark that the
    job's processes carry.
    """

    def __init__(
        self,
        *,
        pool: KeeperPool,
        layout: Layout,
        prepare: Callable[[LeaseRecord, LeaseGrant], Awaitable[LaunchSpec]],
        token_of: Callable[[LeaseRecord], str],
        post: Callable[[JobStarted | JobExited], None],
    ) -> None:
        self._pool = pool
        self._layout = layout
        self._prepare = prepare
        self._token_of = token_of
        self._post = post
        self._tasks: dict[int, asyncio.Task[None]] = {}  # By lease number, as are the claims.
        self._claims: dict[int, dict[str, Any]] = {}  # Kept in case a job's folder is deleted.
        self._called_off: set[int] = set()  # The leases that `stop` has kept from starting.

    def take_on(self, action: StartJob | AdoptJob) -> None:
        lease = action.lease
        if isinstance(action, AdoptJob):
            self._track(lease, partial(self._adopt, lease, action.rebooted))
            if lease.amended and not action.rebooted:  # The last daemon may not have got to it.
                self.amend(lease)
            return
        self._layout.make_folder(lease)
        self._track(lease, partial(self._run, lease, action.grant))

    def stop(self, lease: LeaseRecord) -> None:
        """Cancel the job, started or not. If that fails, the scheduler will ask again."""
        task = self._tasks.get(lease.number)
        if task is None or task.done():  # The lease's keeper may have another job by now.
            return
        with contextlib.suppress(OSError):
            if not self._claim_of(lease) and self._layout.folder(lease).claim({}):
                self._called_off.add(lease.number)
                task.cancel()
        if keeper := self.keeper_of(lease):
            processes.send([keeper], CANCEL_SIGNAL)

    def amend(self, lease: LeaseRecord, notice: str = "") -> None:
        """Put the lease's new limits and the notice in its folder, and signal its keeper.

        A keeper that has yet to claim the job reads the limits when it does.
        """
        folder = self._layout.folder(lease)
        with contextlib.suppress(OSError):
            if lease.amended:
                folder.write_limits(lease.time_s, lease.grace_s)
            if notice:
                folder.add_notice(notice)
            if keeper := self.keeper_of(lease):
                processes.send([keeper], AMEND_SIGNAL)

    def tell(self, lease: LeaseRecord, notice: str) -> int | None:
        """Put a line in the job's stderr. If the job has ended, return the log's new size."""
        if lease.number in self._tasks and self.keeper_of(lease):
            self.amend(lease, notice)
            return None
        folder = self._layout.folder(lease).path
        with contextlib.suppress(OSError):
            return _append_to_stderr(folder, f"gpubus: {notice}\n".encode())
        return None

    def keeper_of(self, lease: LeaseRecord) -> int | None:
        """Return the pid of the keeper that has claimed the lease, if that keeper is alive."""
        try:
            claim = self._claim_of(lease)
        except PermissionError:
            return None
        alive = "pid" in claim and processes.is_alive(claim["pid"], claim["born"])
        return claim["pid"] if alive else None

    def close(self) -> None:
        """Stop following the jobs, and report no ends. The next workshop adopts the jobs."""
        tasks = self._tasks
        self._tasks = {}
        for task in tasks.values():
            task.cancel()

    def _claim_of(self, lease: LeaseRecord) -> dict[str, Any]:
        return self._claims.get(lease.number) or self._layout.folder(lease).read_claim() or {}

    def _track(self, lease: LeaseRecord, run: Callable[[], Awaitable[_Ending]]) -> None:
        """Await `run` in the lease's own task, and post the lease's end exactly once."""

        container = container_folder_in(self._layout.folder(lease).path)

        def end(ending: _Ending) -> None:
            self._claims.pop(lease.number, None)
            self._called_off.discard(lease.number)
            if self._tasks.pop(lease.number, None):
                exited = JobExited(number=lease.number, outcome=ending.outcome, age_s=ending.age_s)
                self._post(exited)

        async def run_and_end() -> None:
            ending = await run()
            own_copy = own_environment_in(self._layout.folder(lease).path)
            if os.access(own_copy, os.F_OK):
                await asyncio.to_thread(remove_tree, own_copy)
            if os.access(container, os.F_OK):
                await asyncio.to_thread(remove_container_folder, container)
            # `on_done` runs later. From here, a short job's start and end share a step of the core.
            end(ending)

        def on_done(task: "asyncio.Task[None]") -> None:
            if not task.cancelled():
                task.result()  # An exception in the task ends the service.
            elif lease.number in self._called_off:
                remove_container_folder(container)  # It is small, as nothing has run.
                end(_Ending(Outcome(cause="cancelled")))
            # A service that crashes cancels all its tasks. Their jobs go on, and are adopted.

        self._tasks[lease.number] = asyncio.create_task(run_and_end())
        self._tasks[lease.number].add_done_callback(on_done)

    async def _run(self, lease: LeaseRecord, grant: LeaseGrant) -> _Ending:
        try:
            launch = await self._prepare(lease, grant)
        except NotBuilt as lack:
            return self._end_without_keeper(lease, lack.outcome)
        except (GpubusError, OSError) as error:
            return self._fail_to_start(lease, grant, error)
        try:
            return await self._launch(lease, grant, launch)
        except start_faults.HostFault as error:
            return self._fail_to_start(lease, grant, error)

    async def _launch(self, lease: LeaseRecord, grant: LeaseGrant, launch: LaunchSpec) -> _Ending:
        """Run the job: warm if it asks for that and can be, and otherwise cold.

        This raises HostFault only if no keeper has run the job's command, and none will.
        """
        if grant.spec.warm and not launch.why_cold:
            try:
                return await self._run_warm(lease, launch)
            except (warm.MustStartCold, Declined) as why:
                launch = launch._replace(why_cold=str(why))
        with contextlib.suppress(Declined):  # An idle keeper can die just as it is picked.
            return await self._run_in_keeper(lease, launch, recipe=None)
        try:
            return await self._run_in_keeper(lease, launch, recipe=None)
        except Declined as why:
            raise start_faults.HostFault(str(why)) from None

    async def _run_warm(self, lease: LeaseRecord, launch: LaunchSpec) -> _Ending:
        launch = warm.warm_launch(launch)
        recipe = warm.recipe_for(launch)
        return await self._run_in_keeper(lease, recipe.without_own_variables(launch), recipe)

    async def _run_in_keeper(
        self, lease: LeaseRecord, launch: LaunchSpec, recipe: warm.Recipe | None
    ) -> _Ending:
        """Give the job to one keeper and wait for its end, or raise `Declined`."""
        try:
            link = await self._pool.take(recipe)
        except OSError as error:
            raise Declined(f"no keeper could be started: {error.strerror}") from None
        keeper_is_idle = False
        try:
            link.send(launch)
            message = await self._first_message(link, recipe)
            has_started = "started" in message
            if has_started:
                self._on_claimed(lease, message["started"], age_s=0)
                message = await link.receive()
            # The message is empty if the keeper has died.
            keeper_is_idle = bool(message) and not message.get("is_leaving")
        finally:
            if keeper_is_idle:
                self._pool.give_back(link, recipe)
            else:
                link.close()
        never_answered = not message and not has_started
        if recipe and (message.get("for_good") or never_answered):
            self._pool.retire(recipe)
        if "ended" in message:
            outcome = _outcome_from(message["ended"])
            if outcome.is_hosts_fault:
                raise start_faults.HostFault(outcome.detail)
            return _Ending(outcome)
        try:
            is_claimed = has_started or self._layout.folder(lease).read_claim() is not None
        except OSError:
            if "declined" not in message:
                await kill_orphans(self._pool.children, None, 0.0, self._token_of(lease))
                return _Ending(_UNREADABLE)
            is_claimed = False
        if not is_claimed:
            raise Declined(message.get("declined", "its keeper died before it began"))
        return await self._follow_by_folder(lease, seen_s=uptime_s())

    async def _first_message(self, link: KeeperLink, recipe: warm.Recipe | None) -> dict[str, Any]:
        """Return the keeper's answer to a launch. A template that takes too long is killed."""
        if recipe is None:
            return await link.receive()
        try:
            return await asyncio.wait_for(link.receive(), TEMPLATE_PATIENCE_S)
        except TimeoutError:
            self._pool.kill(recipe)
            return {}

    def _on_claimed(self, lease: LeaseRecord, claim: dict[str, Any], age_s: float) -> None:
        self._claims[lease.number] = claim
        start = from_plain(Start, claim["start"])
        self._post(JobStarted(number=lease.number, start=start, age_s=age_s, keeper=claim["pid"]))

    async def _adopt(self, lease: LeaseRecord, rebooted: bool) -> _Ending:
        """Find out what became of a lease that an earlier workshop took on."""
        folder = self._layout.folder(lease)
        if rebooted:  # A claim is not fsynced, so its absence proves nothing now.
            if fields := folder.read_outcome():
                return _Ending(_outcome_from(fields))
            return self._end_without_keeper(lease, REBOOTED)
        try:
            os.makedirs(folder.path, mode=0o700, exist_ok=True)
            folder.claim({})  # If no keeper has the job yet, none ever will.
        except OSError as error:
            if folder.read_claim() is None:
                detail = f"its host cannot write in {folder.path}: {error.strerror}"
                return _Ending(Outcome(cause="fault", detail=detail))
        return await self._follow_by_folder(lease)

    async def _follow_by_folder(self, lease: LeaseRecord, seen_s: float | None = None) -> _Ending:
        """Wait for the end of a claimed lease, with no socket to its keeper.

        `seen_s` is the uptime at which the keeper was last known to be alive, if it has been seen
        since it made its claim.
        """
        folder = self._layout.folder(lease)
        claim = self._claim_of(lease)
        if claim.get("is_lost"):
            await kill_orphans(self._pool.children, None, 0.0, self._token_of(lease))
            return self._end_without_keeper(lease, _RECORDS_LOST)
        if "pid" not in claim:
            return self._end_without_keeper(lease, UNCLAIMED)
        self._on_claimed(lease, claim, age_s=uptime_s() - claim["at_s"])
        seen_s = claim["at_s"] if seen_s is None else max(seen_s, claim["at_s"])
        with contextlib.closing(UnlinkedLogs(claim["pid"], folder.path)) as unlinked_logs:
            while self.keeper_of(lease) and not folder.read_outcome():
                seen_s = uptime_s()
                unlinked_logs.copy_what_is_new()
                await asyncio.sleep(POLL_S)
            unlinked_logs.copy_what_is_new()
        if fields := folder.read_outcome():
            return _Ending(_outcome_from(fields), age_s=uptime_s() - fields["at_s"])
        await kill_orphans(self._pool.children, claim["pid"], seen_s, self._token_of(lease))
        outcome = Outcome(
            cause="fault",
            detail="its keeper was killed, and so were all its processes",
            start=from_plain(Start, claim["start"]),
            run_s=uptime_s() - claim["at_s"],
        )
        return self._end_without_keeper(lease, outcome)

    def _fail_to_start(
        self, lease: LeaseRecord, grant: LeaseGrant, error: GpubusError | OSError
    ) -> _Ending:
        outcome = start_faults.outcome_of(error, grant)
        outcome = outcome._replace(is_hopeless=isinstance(error, Hopeless))
        return self._end_without_keeper(lease, outcome)

    def _end_without_keeper(self, lease: LeaseRecord, outcome: Outcome) -> _Ending:
        """Write the outcome in the lease's folder, as a keeper would. That closes the logs."""
        folder = self._layout.folder(lease)
        with contextlib.suppress(OSError):
            outcome = outcome._replace(
                stdout_bytes=size_of(folder.path, "stdout"),
                stderr_bytes=size_of(folder.path, "stderr"),
            )
            folder.write_outcome({**to_plain(outcome), "at_s": uptime_s()})
        return _Ending(outcome)


def _append_to_stderr(folder: str, line: bytes) -> int:
    """Add a line to a log that no keeper is writing any more, and return the log's size."""
    found = segments(folder, "stderr")
    start, path = (found[-1].start, found[-1].path) if found else (0, f"{folder}/stderr.0")
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        size = os.fstat(fd).st_size
        if size and os.pread(fd, 1, size - 1) != b"\n":
            line = b"\n" + line
        return start + size + os.write(fd, line)
    finally:
        os.close(fd)


def _outcome_from(fields: dict[str, Any]) -> Outcome:
    """Return a keeper's outcome, with advice if the job's folder was closed to this account."""
    outcome = from_plain(Outcome, fields)
    if fields.get("cwd_denied"):
        advice = f"as the account {account_name()}; with --snapshot it would not need to"
        return outcome._replace(detail=f"{outcome.detail}, {advice}")
    return outcome
