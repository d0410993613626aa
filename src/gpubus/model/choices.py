"""What a scheduler can be told to do: its policies by name, and its settings as a core has them."""

from math import inf
from typing import NamedTuple

# The first of each is the default.
QUEUE_ORDERS = ("auto", "fifo", "sjf", "backfill", "fair")
PLACEMENTS = ("pack", "least-loaded", "round-robin", "first-fit", "best-fit")

# The defaults that SchedulerConfig shares with `[scheduler]` in gpubus.toml.
DEFAULT_WEIGHT = 1.0
DEFAULT_KEEP_JOBS_S = inf
DEFAULT_FAILOVER_TERM_S = 30.0
DEFAULT_HALF_LIFE_S = 7 * 86400.0


class Allowance(NamedTuple):
    """What one user is entitled to."""

    weight: float = DEFAULT_WEIGHT
    max_gpus: float = inf
    max_queued: float = inf
    max_priority: float = inf
    max_cpu_jobs: float = inf
    own_limits: tuple[str, ...] = ()  # The names of those that the user's own table sets.


class PauseLimits(NamedTuple):
    """How often and for how long a job may be paused. Only a simulation changes these."""

    most_pauses: int = 50
    runs_per_restart: float = 10.0  # An attempt first runs for so many times a restart's cost.
    longest_pause_s: float = 12 * 3600.0
    pause_per_run: float = 10.0  # A pause is at most so many times as long as the job has run.
    most_waited_s: float = 3 * 86400.0  # A pause is over once all the job's waits add up to this.


class MoveTimes(NamedTuple):
    """The durations that govern moves to faster GPUs. The fault simulation shortens them."""

    least_run_s: float = 10.0  # Before a move, for a job that reports no total.
    unmeasured_start_s: float = 60.0  # What a job that reports no steps is taken to need.
    copy_patience_s: float = 60.0  # How long a copy may take, besides the time for its size.
    rest_after_failure_s: float = 600.0


class SchedulerConfig(NamedTuple):
    """The scheduler's settings, as `SchedulerSettings.policy` makes them from gpubus.toml.

    A replay or a benchmark builds one directly. For those, the time limit on a gang's start, the
    preference for a job's own VLAN and granting ahead are all off unless they are asked for.
    """

    queue: str
    placement: str
    max_queued: int
    silent_after_s: float
    lost_after_s: float
    keep_env_s: float
    keep_jobs_s: float = DEFAULT_KEEP_JOBS_S
    failover_term_s: float = DEFAULT_FAILOVER_TERM_S
    gang_start_s: float = inf
    gang_vlans: tuple[tuple[int, ...], ...] = ()
    shared_paths: tuple[bytes, ...] = ()
    allowances: tuple[tuple[str, Allowance], ...] = ()  # By user.
    allowance: Allowance = Allowance()  # Of everyone else.
    half_life_s: float = DEFAULT_HALF_LIFE_S
    prefer_own_vlan: bool = False
    owned_vlans: tuple[int, ...] = ()
    grant_ahead_s: float = 0.0
    pause_long_jobs: bool = False  # Only the order `auto` can.
    pause_limits: PauseLimits = PauseLimits()
    move_jobs: bool = True
    move_times: MoveTimes = MoveTimes()
    interactive_idle_limit_s: float | None = None  # For a notebook or a shell that gives none.
    gpu_speeds: tuple[tuple[str, float], ...] = ()  # The admin's, by some words of a model's name.
