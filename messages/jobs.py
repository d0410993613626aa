"""A job as the scheduler knows it, and its leases.

A field added later must have a default.
"""

from typing import Literal

from gpubus.messages.copies import Checkpoint, FolderCopy
from gpubus.messages.outcomes import Metrics, Outcome, Outputs, Start, Usage
from gpubus.messages.records import Finite, Natural, Record
from gpubus.messages.specs import JobSpec, Ranges

State = Literal["queued", "running", "unknown", "succeeded", "failed", "cancelled", "lost"]
FINAL_STATES: frozenset[State] = frozenset({"succeeded", "failed", "cancelled", "lost"})

TIME_LIMIT_CODE = 124
CANCELLED_CODE = 143  # 128 + SIGTERM.

Stream = Literal["stdout", "stderr"]
# Why a job is stopped: to make room for a job that outranks it, to let a short job through, or to
# go on on faster GPUs.
PreemptionCause = Literal["room", "pause", "move"]
SecondsByModel = tuple[tuple[str, Finite], ...]  # Time on each model of GPU, the latest last.


class Lease(Record, frozen=True, kw_only=True):
    """The right to run one job, once, on some of a host's GPUs."""

    host: str
    vlan: Natural
    number: Natural  # Counted per host, and never reused.
    gpus: tuple[Natural, ...]
    gpu_memory_bytes: Natural = 0  # This field and the next two are as in the job's spec.
    cpus: Finite = 0.0
    memory_bytes: Natural = 0
    after: Natural = 0  # While it is granted ahead: the lease before it on the same GPUs.
    patience_s: Finite = 0.0  # How long its host lets it wait for that lease to end.
    is_rendezvous: bool = False  # It runs an elastic gang's rendezvous, and reserves nothing.
    is_build: bool = False  # It builds the job's environment, and never runs the job's command.


class Build(Record, frozen=True, kw_only=True):
    """A lease that builds an environment while the jobs that need it wait in the queue."""

    job_id: Natural  # The job that it was granted for, among whose logs its own is filed.
    host: str
    number: Natural
    attempt: Natural  # The attempt that it comes before, of the job whose record has it.
    environment: str = ""  # The host's name for what it builds, if the host has given that.


class Meeting(Record, frozen=True, kw_only=True):
    """Where a gang's ranks find each other: on the host of rank 0."""

    address: str
    port: Natural = 0  # 0 until that host has picked one.
    go: bool = False  # Every rank is ready, and has reached that port.

    def is_later_than(self, other: "Meeting") -> bool:
        """Return whether this is newer news. A meeting gets its port first, and then its `go`."""
        return (self.address, self.port, self.go) > (other.address, other.port, other.go)


class Departure(Record, frozen=True, kw_only=True):
    """A rank that did not succeed, and that its elastic gang went on without."""

    rank: Natural
    outcome: Outcome
    at: Finite
    was_oldest: bool  # No older rank was left, so it may have been the leader.


class Elastic(Record, frozen=True, kw_only=True):
    """How an elastic gang stands in this attempt."""

    rendezvous: Lease  # A companion with no GPU, on the host of rank 0. It is not a rank.
    has_rendezvous: bool = True  # False once that lease has ended.
    out: tuple[Natural, ...] = ()  # The ranks that it goes on without: lost, or given back.
    succeeded: Natural = 0  # How many ranks have succeeded.
    losses: Natural = 0
    last_loss: str | None = None
    grow_at: Finite = 0.0
    unused_gpu_s: Finite = 0.0  # How much less GPU time it has had than at its present size.
    finishers: tuple[Natural, ...] = ()  # As in an Outcome. Empty until a rank has reported them.
    departures: tuple[Departure, ...] = ()

    def is_finishing(self) -> bool:
        """Return whether the training is known to be over, so that the gang keeps its size."""
        return bool(self.succeeded or self.finishers)


class Doubt(Record, frozen=True, kw_only=True):
    """Why a job may have run in a history that a rollback has lost. While it waits, it is held."""

    unreached: tuple[str, ...] = ()  # The hosts that could have run it, and have yet to say.
    why: str | None = None  # A doubt that no host's answer can end.
    was_held: bool = False  # A user has held it too.


class Restart(Record, frozen=True, kw_only=True):
    """What it cost a preempted job to stop, and to get going again."""

    attempt: Natural  # The attempt that was stopped.
    stop_s: Finite  # From the order to stop until the job's exit.
    folder_bytes: Natural = 0  # What a snapshot job had written by then.
    copy_s: Finite | None = None  # In a move: how long the folder took to reach the new host.
    start_s: Finite | None = None  # From the next grant to a first step. None until one is seen.
    lost_s: Finite = 0.0  # The time that it had spent on steps which it then did again.
    starts_over: bool = False  # In this restart or an earlier one, it evidently did not resume.


class Pause(Record, frozen=True, kw_only=True):
    """A stop of a long job, which lets a short one through."""

    attempt: Natural  # The attempt that was stopped.
    for_id: Natural
    at: Finite
    ends_at: Finite  # From then on the job is the first in the queue.


class Move(Record, frozen=True, kw_only=True):
    """A preemptible job's move to GPUs of a faster model."""

    attempt: Natural  # The attempt that is stopped for it.
    at: Finite  # When it was decided.
    from_model: str  # If its old GPUs are of several models, the slowest for it.
    other_old_models: tuple[str, ...] = ()
    to_model: str
    speedup: Finite  # This field and the next two are what was expected at that time.
    saved_s: Finite
    cost_s: Finite
    bookings: tuple[Lease, ...] = ()  # While it is under way: each rank's new GPUs, numbered 0.
    stopped_at: Finite | None = None  # When the job had exited.
    failure: str | None = None  # Why the job did not get the new GPUs, or could not use them.
    has_crashed: bool = False  # The job got them, and failed there as it started.

    def in_words(self) -> str:
        old, new = (model or "an unknown model" for model in (self.from_model, self.to_model))
        return f"from {old} to {new}, which is about {self.speedup:.1f} times as fast for it"


class Job(Record, frozen=True, kw_only=True):
    """All that the scheduler knows of a job. Instants are Unix times on its clock."""

    id: Natural
    user: str
    spec: JobSpec
    submitted_at: Finite
    state: State = "queued"
    reason: str | None = None
    attempts: Natural = 0
    leases: tuple[Lease, ...] = ()  # In the order of their ranks.
    cancelled_by: str | None = None
    granted_at: Finite | None = None
    started_at: Finite | None = None
    finished_at: Finite | None = None
    start: Start | None = None
    outcome: Outcome | None = None
    rerun_of: Natural | None = None
    done_on: tuple[Natural, ...] = ()  # The ranks that have ended while others run.
    earlier: tuple[tuple[Lease, ...], ...] = ()  # The leases of the attempts before this one.
    term_s: Finite | None = None  # With failover: how long its leases last without a renewal.
    meeting: Meeting | None = None
    blamed: Natural = 0  # The rank whose outcome is the job's `outcome`.
    outputs: Outputs | None = None
    fetched: bool = False
    sweep: Natural | None = None  # The id of the first of the jobs that it was submitted with.
    own_vlan: Natural | None = None  # The VLAN that it was submitted on.
    gpu_count: Finite | None = None  # Once granted: its GPUs, a shared one counting as a fraction.
    held: bool = False
    usage: Usage | None = None
    preempted_for: Natural | None = None  # It is stopped for that job. In a move, that is itself.
    preemptions: Natural = 0  # Of every cause.
    failures: Natural = 0  # How many of the attempts before this one failed.
    earlier_s: Finite = 0.0  # How long the earlier attempts ran.
    setback: str | None = None  # How the attempt before this one ended.
    resumed: tuple[Natural, ...] = ()  # The attempts that went on in the folder of the one before.
    elastic: Elastic | None = None
    core_hosts: tuple[str, ...] = ()  # Of an elastic gang's oldest ranks, when it last stopped.
    metrics: Metrics | None = None  # A running job's are given in listings.
    checkpoints: tuple[Checkpoint, ...] = ()  # The last two generations, the newest first.
    moved: tuple[Natural, ...] = ()  # The attempts that went on in a copy of the folder before.
    # The Store's copies of its last folder on each host, for as long as a job needs them.
    copies: tuple[FolderCopy, ...] = ()
    keeps_folder: bool = False  # This attempt's hosts leave its folder whole, for a retry.
    unbegun: tuple[Natural, ...] = ()  # Earlier attempts that ended before their command started.
    fenced: tuple[Natural, ...] = ()  # Earlier attempts that were fenced.
    checkpoint_stands_in: bool = False  # Its folder is gone, so `resumes` takes its checkpoint.
    metrics_rank: Natural | None = None  # The rank of this attempt that `metrics` came from.
    # The job that submitted it comes last, after that job's parent and so on, up to a limit.
    ancestors: tuple[Natural, ...] = ()
    doubt: Doubt | None = None
    # It was adopted from a host after a rollback, and no host keeps a job's environment.
    lacks_environment: bool = False
    gpu_models: tuple[str, ...] = ()  # Those of this attempt's GPUs, the slowest for it first.
    why_these_gpus: str | None = None  # Given if the cluster has more than one model.
    earlier_s_on: SecondsByModel = ()  # `earlier_s`, by each attempt's slowest model.
    preemption_cause: PreemptionCause = "room"  # This field and the next go with `preempted_for`.
    preempted_at: Finite | None = None
    pauses: Natural = 0  # How many of its preemptions were pauses.
    pause: Pause | None = None  # Its last.
    restart: Restart | None = None  # Its last.
    move: Move | None = None  # The one that is under way.
    moves: tuple[Move, ...] = ()  # The earlier ones for which it was stopped, the oldest first.
    environment_key: bytes = b""  # See the scheduler's capacity/environment_key.py.
    # Those granted for it, and the one that failed it. A listing adds the others that it awaits.
    builds: tuple[Build, ...] = ()
    # These two are never stored, and are given in listings.
    expected_start_at: Finite | None = None
    blocked: bool = False  # One more host would not start it.

    def parent(self) -> int | None:
        """Return the id of the job that submitted this one, if a job did."""
        return self.ancestors[-1] if self.ancestors else None

    def open_leases(self) -> list[Lease]:
        """Return the leases that have not ended, with an elastic gang's rendezvous."""
        if self.elastic and self.elastic.has_rendezvous:
            return [*self.open_ranks(), self.elastic.rendezvous]
        return self.open_ranks()

    def open_ranks(self) -> list[Lease]:
        """Return the ranks' leases that have not ended."""
        if not self.done_on:
            return [*self.leases]
        return [lease for rank, lease in enumerate(self.leases) if rank not in self.done_on]

    def members(self) -> list[Lease]:
        """Return the ranks' leases, less those that an elastic gang went on without."""
        out = {*self.elastic.out} if self.elastic else ()
        return [lease for rank, lease in enumerate(self.leases) if rank not in out]

    def staying(self) -> list[Lease]:
        """Return the ranks' leases that have not ended, and that the gang has not let go."""
        gone = {*self.done_on, *(self.elastic.out if self.elastic else ())}
        return [lease for rank, lease in enumerate(self.leases) if rank not in gone]

    def founders(self) -> list[Lease]:
        """Return the leases that start all or none. An elastic gang's other ranks join later."""
        ranks = list(self.leases[: self.spec.nodes])
        return [*ranks, self.elastic.rendezvous] if self.elastic else ranks

    def resumes_on(self) -> tuple[str, ...]:
        """Return the hosts that have the folder in which the next attempt goes on, if it does."""
        if self.attempts + 1 not in self.resumed:
            return ()
        return tuple(dict.fromkeys(self.earlier_hosts()))

    def earlier_hosts(self) -> tuple[str, ...]:
        """Return each rank's host in the attempt that the job goes on from."""
        leases = self.leases_of(self.copies[0].last_attempt) if self.copies else self.earlier[-1]
        return self.core_hosts or tuple(lease.host for lease in leases)

    def can_move(self) -> bool:
        """Return whether the Store has all the files that the next attempt goes on from."""
        if self.attempts + 1 in self.moved:
            return True
        return bool(self.copies) and len(self.copies) == len(self.resumes_on())

    def is_tied(self) -> bool:
        """Return whether the next attempt goes on in a folder that only its old hosts have."""
        return self.attempts + 1 in self.resumed and not self.can_move()

    def must_end(self, lease: Lease) -> bool:
        """Return whether a lease should be stopped.

        A rendezvous never should: it outlasts the ranks, which need it to stop in good order.
        """
        if self.elastic is None:
            return self.must_stop()
        return not lease.is_rendezvous and (self.must_stop() or lease not in self.staying())

    def leases_of(self, attempt: int) -> tuple[Lease, ...]:
        return self.earlier[attempt - 1] if 0 < attempt <= len(self.earlier) else self.leases

    def with_builds(self, builds: list[Build]) -> "Job":
        """Return a waiting job with these among the builds that come before its next attempt."""
        known = {(each.host, each.number) for each in self.builds}
        new = [
            each._replace(attempt=self.attempts + 1)
            for each in builds
            if (each.host, each.number) not in known
        ]
        return self._replace(builds=(*self.builds, *new))

    def was_tried(self) -> bool:
        """Return whether an ended job has had an attempt, or has failed as it was being built."""
        return bool(self.attempts or (self.builds and self.state == "failed"))

    def gpus_held(self) -> float:
        return self.spec.total_gpus() if self.gpu_count is None else self.gpu_count

    def mean_gpus(self, until_s: float) -> float:
        """Return the mean number of GPUs in the last attempt. Only an elastic gang's varies."""
        if not self.elastic or until_s <= (since_s := self.granted_at or until_s):
            return self.gpus_held()
        return self.gpus_held() - self.elastic.unused_gpu_s / (until_s - since_s)

    def attempt_s(self, now_s: float) -> float:
        """Return how long this attempt has run, which is 0 until its start is known."""
        return 0.0 if self.started_at is None else max(now_s - self.started_at, 0.0)

    def seconds_by_model(self, last_attempt_s: float) -> SecondsByModel:
        """Return how long the job has run on each model, if this attempt took `last_attempt_s`."""
        model = self.gpu_models[0] if self.gpu_models else ""
        if not self.earlier_s_on:  # A record of release 0.3 has only `earlier_s`.
            return ((model, last_attempt_s + self.earlier_s),)
        seconds_on = dict(self.earlier_s_on)
        seconds_on[model] = seconds_on.pop(model, 0.0) + last_attempt_s
        return tuple(seconds_on.items())

    def folder_of(self, attempt: int) -> int:
        """Return the attempt that made the copy of the snapshot in which `attempt` works."""
        while attempt in self.resumed:
            attempt -= 1
        return attempt

    def knows_its_files(self) -> bool:
        """Return whether `outcome` and `outputs` tell of all that the last attempt wrote."""
        departures = self.elastic.departures if self.elastic else ()
        return (
            self.state in FINAL_STATES
            and self.state != "lost"
            and not (self.outcome and self.outcome.unseen)
            and not any(each.outcome.unseen for each in departures)
        )

    def has_unfetched_outputs(self) -> bool:
        may_have_some = self.outputs or self.earlier or not self.knows_its_files()
        return bool(self.spec.snapshot and may_have_some and not self.fetched)

    def exit_code(self) -> int | None:
        """Return the code for a command to exit with, or None if it is not known.

        It is never 0 unless the job succeeded, even if it answered SIGTERM with a clean exit.
        """
        if self.outcome is None or self.outcome.exit_code is None:
            return None
        if self.outcome.cause == "time_limit":
            return TIME_LIMIT_CODE
        if self.outcome.exit_code == 0 and self.state != "succeeded":
            return CANCELLED_CODE
        return self.outcome.exit_code

    def warning(self) -> str | None:
        warnings = [each.warning for each in (self.start, self.usage) if each and each.warning]
        if self.outcome and (problem := self.outcome.checkpoint_problem):
            warnings.append(f"its last checkpoint was not copied: {problem}")
        return "; ".join(warnings) or None

    def culprit(self) -> str:
        """Return the words that name a gang's failed rank, to go before its outcome."""
        return f"rank {self.blamed} on {self.leases[self.blamed].host}: " if self.spec.gang else ""

    def is_gathering(self) -> bool:
        """Return whether this is a gang that has its leases, but whose ranks may not start yet."""
        return self.meeting is not None and not self.meeting.go

    def is_behind(self) -> bool:
        """Return whether the job was granted ahead, and its GPUs are still another job's."""
        return bool(self.leases and self.leases[0].after)

    def why_preempted(self) -> str:
        """Return the words for a job that has `preempted_for` set."""
        match self.preemption_cause:
            case "move":
                return f"moving {self.move.in_words()}" if self.move else "its move was given up"
            case "pause":
                return f"paused for job {self.preempted_for}"
        return f"preempted for job {self.preempted_for}"

    def paused_until(self) -> float | None:
        """Return when its pause ends, or None if the job is not waiting because it was paused."""
        if self.pause and self.state == "queued" and self.pause.attempt == self.attempts:
            return self.pause.ends_at
        return None

    def move_into(self, attempt: int) -> Move | None:
        """Return the job's last move, if that was what led to this attempt."""
        return self.moves[-1] if self.moves and self.moves[-1].attempt + 1 == attempt else None

    def starts_over(self) -> bool:
        """Return whether the job was seen to begin its steps again from 0 after a preemption."""
        return self.restart is not None and self.restart.starts_over

    def must_stop(self) -> bool:
        """Return whether the job was cancelled or preempted, or has failed on one of its ranks."""
        has_failed = self.outcome and not self.outcome.is_success()
        return bool(self.cancelled_by or self.preempted_for or has_failed)


class Selection(Record, frozen=True, kw_only=True):
    """Which jobs a request means. Every condition that is set must hold."""

    ranges: Ranges = ()
    name: str | None = None
    user: str | None = None
    unfinished: bool = False
    sweep: Natural | None = None
    # Only this job's descendants, and the job itself if `ranges` name it. The scheduler sets this.
    under: Natural | None = None

    def matches(self, job: Job) -> bool:
        return (
            self.name in (None, job.spec.name)
            and self.user in (None, job.user)
            and self.sweep in (None, job.sweep)
            and not (self.unfinished and job.state in FINAL_STATES)
            and (not self.ranges or any(low <= job.id <= high for low, high in self.ranges))
            and (self.under is None or self._is_under(job))
        )

    def _is_under(self, job: Job) -> bool:
        return self.under in job.ancestors or (job.id == self.under and bool(self.ranges))
