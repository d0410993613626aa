"""The host's side of its connection to a runner.

A runner belongs to another account, so the host trusts it only about that runner's own jobs, and
sends on the bus for it only what a workshop has reason to send.

A runner of release 0.3 would ignore a job's sources, data sets, image and other newer options, and
start it without them. So whatever needs those is held until the runner has given its level, and is
then either sent or refused.
"""

import os
import socket
import time
from collections.abc import Callable
from typing import Any

from gpubus.messages import files, levels
from gpubus.messages.calls import Relayed
from gpubus.messages.copies import (
    CommitCheckpoint,
    CopyFolder,
    DropOlderCheckpoint,
    FolderCopied,
    KeepFolders,
    Stage,
    Staged,
)
from gpubus.messages.frames import Ack, Frame, LeaseGrant, LogChunk, Refused
from gpubus.messages.members import SCHEDULER, STORE, member_of
from gpubus.messages.outcomes import Outcome
from gpubus.messages.streams import Ending, Packet, TunnelClosed, TunnelOpened
from gpubus.model.effects import Send
from gpubus.model.software import needs_of
from gpubus.services.host import records
from gpubus.services.host.accounts.protocol import Connection, RunnerState
from gpubus.services.host.records import (
    JobExited,
    JobProgressed,
    JobStarted,
    LeaseRecord,
    RankReady,
)
from gpubus.services.host.workshop.facts import REF_BITS, HostFacts
from gpubus.services.host.workshop.progress.metrics_file import is_within_limits
from gpubus.services.host.workshop.workshop import HostLink

# How long a runner may be away before a job of its that is no longer alive is given up.
GIVE_UP_AFTER_S = 600.0
GIVE_UP_REBOOTED_AFTER_S = 30.0
GIVE_UP_CANCELLED_AFTER_S = 10.0
STARTS_TRIED = 3
_DIES_AT_START = "its account's runner dies as it starts: see runners.log in its host's folder"
_ANSWERS = (Ack, Refused, LogChunk, files.OutputList, files.OutputChunk, files.Pruned, Relayed)
_CALLS_TO_THE_STORE = (
    files.GetChunks,
    files.PutLog,
    files.AskRoom,
    files.FindMissing,
    files.PutChunks,
    files.Seal,
)
REMEMBERED_STAGES = 10_000
LONGEST_PROBLEM_CHARS = 1000
_TOO_OLD = (
    "the runner of {user} on {host} is older than release {release}, and lacks what this job "
    "needs. Upgrade gpubus there, and run `gpubus restart`"
)
_GONE = "its runner stopped and did not come back, so nobody saw how it ended"


class RemoteWorkshop:
    """Stands in for the workshop in a runner, whether or not that runner is connected.

    It remembers the runner's leases, so that each runner that connects can adopt them. `on_change`
    is called when a runner comes, goes or changes its state.
    """

    def __init__(
        self, facts: HostFacts, host_link: HostLink, on_change: Callable[[], None]
    ) -> None:
        self.users: set[str] = set()  # The runner may call the Store in these users' names.
        self.slot: int | None = None  # The `HostFacts.slot` of the latest runner to connect.
        self.state = RunnerState()
        self.running: dict[int, LeaseRecord] = {}
        self._facts = facts
        self._host_link = host_link
        self._on_change = on_change
        self._connection: Connection | None = None
        self._away_since_s = time.monotonic()
        self._rebooted: set[int] = set()
        self._cancelled: set[int] = set()
        self._keeper_pids: dict[int, int] = {}
        self._keep: KeepFolders | None = None
        self._data_owners: set[str] = set()  # Those whose data sets its users' jobs have named.
        self._stage_keys: dict[bytes, None] = {}  # Of the latest Stages that it was sent.
        self._knows_level = False
        self._held: dict[int, list[records.Work]] = {}  # By lease, until the level is known.
        self._silent_starts = 0  # How many runners in a row have never reported a state.

    def is_attached(self) -> bool:
        return self._connection is not None

    def attach(self, runner_socket: socket.socket) -> None:
        """Take a new runner in place of any other, and have it adopt the running leases."""
        self.close()
        self.slot = new_slot()
        self.state = RunnerState()
        self._silent_starts += 1
        self._connection = Connection(runner_socket, self._on_message, self._on_end)
        self._connection.send(self._facts._replace(slot=self.slot))
        self._knows_level = False
        self._held = {}  # These jobs never started, and adopting them will prove that.
        if self._keep:
            self._connection.send(self._keep)
        for number, lease in self.running.items():
            self._connection.send(records.AdoptJob(lease=lease, rebooted=number in self._rebooted))
        self._on_change()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def keep_folders(self, keep: KeepFolders) -> None:
        self._keep = keep
        if self._connection:
            self._connection.send(keep)

    def serve_the_scheduler(self, frame: Frame, request: CopyFolder | Stage) -> None:
        """Pass on the request if the runner can carry it out. The scheduler repeats it."""
        if not self._knows_level:
            return
        if not self._can_move_files():
            answer = failure_of(request, self._why_too_old(request.user))
            self._host_link.send(Send(frame.src, answer, frame.ref))
            return
        if isinstance(request, Stage):
            self._data_owners.update(data.owner for data in request.data)
            self._stage_keys.pop(request.key, None)
            self._stage_keys[request.key] = None
            if len(self._stage_keys) > REMEMBERED_STAGES:
                del self._stage_keys[next(iter(self._stage_keys))]
        self._send(records.ServeFrame(frame))

    def open_tunnel(self, request: Frame, user: str) -> None:
        """Pass on the request if the runner can serve a tunnel. The client repeats it."""
        runner = f"the runner of {user} on {self._facts.name}"
        if not self._connection:
            message = f"{runner} is not running.\nStart it there: gpubus up"
            ending = Ending(cause="lost", message=message)
        elif self._knows_level and not levels.STREAMS.is_known_at(self.state.level):
            message = (
                f"{runner} is older than release {levels.STREAMS.release}, and cannot connect you "
                "to a job.\nUpgrade gpubus there, and run `gpubus restart`; jobs keep running."
            )
            ending = Ending(cause="denied", message=message)
        else:
            if self._knows_level:
                self._send(records.ServeFrame(request))
            return
        self._host_link.send(Send(request.src, TunnelClosed(ending=ending), request.ref))

    def act(self, action: records.Work) -> None:
        match action:
            case records.StartJob(lease=lease) | records.AdoptJob(lease=lease):
                self.users.add(lease.user)
                self._data_owners.update(data.owner for data in lease.data)
                self.running[lease.number] = lease
                if isinstance(action, records.AdoptJob) and action.rebooted:
                    self._rebooted.add(lease.number)
            case records.AmendJob(lease=lease) if lease.number in self.running:
                self.running[lease.number] = lease  # For the next runner, if this one is away.
            case records.StopJob(lease=lease) if lease.number in self.running:
                self._cancelled.add(lease.number)
        if isinstance(action, records.StartJob) and _needs_a_new_runner(action.grant):
            self._held[action.lease.number] = []
        if not isinstance(action, records.ServeFrame) and action.lease.number in self._held:
            self._held[action.lease.number].append(action)
            self._release_held()
        else:
            self._send(action)

    def _send(self, action: records.Work) -> None:
        if self._connection:
            self._connection.send(
                action.request if isinstance(action, records.ServeFrame) else action
            )

    def _release_held(self) -> None:
        """Once the runner's level is known, send it the jobs that were held, or fail them."""
        if not self._knows_level:
            return
        held, self._held = self._held, {}
        for number, actions in held.items():
            if self._can_move_files():
                for action in actions:
                    self._send(action)
            else:
                detail = f"it could not start: {self._why_too_old(self.running[number].user)}"
                outcome = Outcome(cause="fault", detail=detail)
                self._on_message(JobExited(number=number, outcome=outcome))

    def _can_move_files(self) -> bool:
        return levels.MOVING_FILES.is_known_at(self.state.level)

    def _why_too_old(self, user: str) -> str:
        release = levels.MOVING_FILES.release
        return _TOO_OLD.format(user=user, host=self._facts.name, release=release)

    def give_up_dead_jobs(self) -> None:
        """End the leases of an absent runner whose jobs are dead, so that their GPUs are freed.

        Only the runner can read how a job ended, so these outcomes are marked as unseen.
        """
        if self._connection:
            return
        for number, lease in list(self.running.items()):
            if outcome := self._likely_outcome(lease, time.monotonic() - self._away_since_s):
                self._on_message(JobExited(number=number, outcome=outcome._replace(unseen=True)))

    def _likely_outcome(self, lease: LeaseRecord, away_s: float) -> Outcome | None:
        """Return the outcome to give the lease, or None while waiting for its runner is better."""
        keeper = self._keeper_pids.get(lease.number, lease.keeper)
        if lease.number in self._rebooted:
            return records.REBOOTED if away_s > GIVE_UP_REBOOTED_AFTER_S else None
        if keeper and _process_exists(keeper):
            return None
        if self._silent_starts >= STARTS_TRIED:
            return Outcome(cause="fault", detail=_DIES_AT_START)
        if lease.number in self._cancelled and away_s > GIVE_UP_CANCELLED_AFTER_S:
            return Outcome(cause="cancelled")
        if lease.term_s and away_s > lease.term_s + lease.grace_s:
            return Outcome(cause="fenced", detail="its runner stopped")
        return Outcome(cause="fault", detail=_GONE) if away_s > GIVE_UP_AFTER_S else None

    def _on_end(self) -> None:
        self._connection = None
        self._knows_level = False
        self._away_since_s = time.monotonic()
        self.state = RunnerState()
        self._on_change()

    def _on_message(self, message: Any) -> None:
        match message:
            case JobExited(number=number) if number in self.running:
                del self.running[number]
                self._rebooted.discard(number)
                self._cancelled.discard(number)
                self._keeper_pids.pop(number, None)
                self._held.pop(number, None)
                self._host_link.post(message)
            case JobProgressed(number=number) if number in self.running and _fits_a_beacon(message):
                self._host_link.post(message)
            case records.MemorySampled(jobs=jobs):
                own_jobs = tuple(job for job in jobs if job.number in self.running)
                self._host_link.post(records.MemorySampled(jobs=own_jobs))
            case JobStarted(number=number) | RankReady(number=number) if number in self.running:
                if isinstance(message, JobStarted):
                    self._keeper_pids[number] = message.keeper
                self._host_link.post(message)
            case RunnerState():
                self.state = message
                self._silent_starts = 0
                self._knows_level = True
                self._release_held()
                self._on_change()
            case Frame(dst=dst, body=body, ref=ref) if self._may_send(message):
                self._host_link.send(Send(dst, body, ref))

    def _may_send(self, frame: Frame) -> bool:
        """Return whether the frame is a call for one of the runner's users, or is an answer."""
        body = frame.body
        is_its_own_call = frame.ref >> REF_BITS == self.slot
        if isinstance(body, _CALLS_TO_THE_STORE):
            reads_data = isinstance(body, files.GetChunks) and body.user in self._data_owners
            may_name_user = body.user in self.users or reads_data
            return frame.dst == STORE and is_its_own_call and may_name_user
        if isinstance(body, CommitCheckpoint | DropOlderCheckpoint):
            return frame.dst == SCHEDULER and is_its_own_call and body.user in self.users
        if isinstance(body, FolderCopied):
            return frame.dst == SCHEDULER and body.request.user in self.users
        if isinstance(body, Staged):
            return frame.dst == SCHEDULER and body.key in self._stage_keys
        is_for_a_client = "/" in frame.dst
        if isinstance(body, TunnelOpened | Packet | TunnelClosed):
            return is_for_a_client and member_of(frame.dst) in self.users
        return is_for_a_client and isinstance(body, _ANSWERS)


def failure_of(request: CopyFolder | Stage, error: str) -> FolderCopied | Staged:
    if isinstance(request, CopyFolder):
        return FolderCopied(request=request, error=error)
    return Staged(key=request.key, error=error)


def _needs_a_new_runner(grant: LeaseGrant) -> bool:
    """Return whether the job would run wrongly in a runner that knows only of snapshots."""
    spec = grant.spec
    has_options = spec.subfolder or spec.data or spec.outputs or spec.checkpoint
    return bool(grant.sources or has_options or needs_of(spec))


def _fits_a_beacon(progress: JobProgressed) -> bool:
    """Return whether the news is small. A beacon that grew too large could not be sent."""
    if len(progress.checkpoint_problem or "") > LONGEST_PROBLEM_CHARS:
        return False
    return progress.metrics is None or is_within_limits(progress.metrics)


def new_slot() -> int:
    """Return a random `HostFacts.slot`, so that no answer to an earlier workshop matches."""
    return int.from_bytes(os.urandom(3)) % 2**21 + 1


def _process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True
