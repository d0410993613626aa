"""How a lease started, what it used and how it ended. A field added later must have a default."""

from typing import Literal

from gpubus.messages.records import Finite, Measured, Natural, Record


class Start(Record, frozen=True, kw_only=True):
    """How a job's process was started."""

    warm: bool = False
    why_cold: str | None = None  # Set when a warm start was asked for and not given.
    account: str | None = None
    warning: str | None = None  # Its code was edited while it waited.
    confined: bool = False  # Landlock keeps it from the account's files and from other users' work.
    free_port: Natural | None = None  # What it got for `--port 0`. Not given for a gang's ranks.


class Work(Record, frozen=True, kw_only=True):
    """What a synthetic job reports. Its budget travels with it, so the receiver can judge too."""

    training_budget_s: Finite
    compute_s: Finite  # From its start until its computing was done, start-up included.
    startup_s: Finite


class Outputs(Record, frozen=True, kw_only=True):
    """What a job made or changed in its snapshot."""

    files: Natural
    size_bytes: Natural


class Usage(Record, frozen=True, kw_only=True):
    """What a job has been seen to do with its GPUs and its host's memory. None is unknown."""

    peak_gpu_memory_bytes: Natural | None = None  # On any one of them.
    mean_utilization: Finite | None = None  # From 0 to 1.
    warning: str | None = None  # It took what is not its own, or left its GPU idle.
    peak_memory_bytes: Natural | None = None  # Of all one rank's processes together.

    def merged(self, other: "Usage | None") -> "Usage":
        """Combine two ranks' usage. A gang is described by the rank that used the most memory."""
        if other is None:
            return self
        fuller = max(self, other, key=Usage._gpu_weight)
        peaks = [each.peak_memory_bytes for each in (self, other) if each.peak_memory_bytes]
        return fuller._replace(
            warning=self.warning or other.warning, peak_memory_bytes=max(peaks, default=None)
        )

    def _gpu_weight(self) -> tuple[int, bool]:
        return self.peak_gpu_memory_bytes or 0, self.mean_utilization is not None


class Metrics(Record, frozen=True, kw_only=True):
    """The last of each number that a job has written to the file in `GPUBUS_METRICS`.

    If the job writes no step there, its host fills in the rest from the job's log. `step` and
    `total` are then given only if they are known to be those of the whole job.
    """

    values: tuple[tuple[str, Measured], ...] = ()  # By name.
    step: Finite | None = None
    total: Finite | None = None
    left_s: Finite | None = None  # How long the remaining steps will take, at the recent pace.
    steps_per_s: Finite | None = None  # The mean pace of this attempt, start-up left out.
    first_step_s: Finite | None = None  # The time that this attempt lost to start-up and warm-up.
    is_from_log: bool = False  # The job has written nothing to `GPUBUS_METRICS`.


class Outcome(Record, frozen=True, kw_only=True):
    """How a lease ended.

    The cause `returned` means that the job provably never started. The cause `fenced` is for a job
    with failover: it is known to be dead, through no fault of its own.
    """

    cause: Literal["exited", "cancelled", "time_limit", "fault", "returned", "fenced"]
    exit_code: Natural | None = None
    signal: str | None = None
    detail: str | None = None
    start: Start | None = None
    run_s: Finite | None = None
    stdout_bytes: Natural = 0
    stderr_bytes: Natural = 0
    work: Work | None = None
    outputs: Outputs | None = None
    unseen: bool = False  # Concluded from afar, so its sizes and outputs are not known.
    usage: Usage | None = None
    # From a rank of an elastic gang: the ranks that saw the training to its end, the leader first.
    finishers: tuple[Natural, ...] = ()
    metrics: Metrics | None = None
    is_hopeless: bool = False  # Another attempt would fail in the same way, as when inputs clash.
    checkpoint_problem: str | None = None  # Why what it last saved has not been copied.
    # With the cause `returned`: the job could not start, and its host is to blame.
    is_hosts_fault: bool = False
    lacks_environment: str = ""  # With the cause `returned`: the name of what must be built first.
    # From a keeper to its host: as the job failed, the kernel killed a process for want of memory.
    # That process was the job's own, or may have been anybody's.
    oom_kill: Literal["own", "nearby"] | None = None
    took_too_much_memory: bool = False  # That is why it failed, so its host is not to blame.

    def is_success(self) -> bool:
        return self.cause == "exited" and self.exit_code == 0
