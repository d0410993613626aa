"""Measures what it costs a preemptible job to be stopped and started again.

A **restart** costs the time that the job takes to save and exit, the time from its next grant to
its first step, and the time to repeat the steps that it had not saved. On another host, a snapshot
job's folder must be copied as well.

Each job's record keeps its own last restart, so the measurements need no table in the journal. A
job that has had none is judged by its family of commands. If that has had none either, the cost is
a cautious guess, from the job's own start-up and from the restarts of other commands.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from copy import copy
from statistics import median

from gpubus.messages.jobs import Job, Restart
from gpubus.messages.limits import MAX_DURATION_S
from gpubus.messages.outcomes import Metrics, Outputs
from gpubus.messages.records import MAX_NATURAL
from gpubus.model.command_keys import command_keys
from gpubus.services.scheduler.capacity.files_key import BYTES_FOR_A_FILE, SMALL_BYTES

LEAST_GUESS_S = 2.0
START_UPS_IN_A_RESTART = 2  # A job that resumes must load its checkpoint too.
STARTING_OVER_PART = 0.9  # A job that repeats this much of its steps has not resumed.
# The step at which a job resumed is worked back from a later report. That report may be some
# seconds old, and the pace until then may have been uneven, by this part of the time.
REPORT_AGE_S = 5.0
UNEVEN_PART = 0.25
CHECKPOINT_PART = 0.25  # Of its peak GPU memory, a job is guessed to save so much.
COPY_OVERHEAD_S = 2.0
UNMEASURED_COPY_BYTES_PER_S = 25e6  # To the Store, and from there to the new host.
RECENT_KEPT = 9
MOST_FAMILIES = 5000


class RestartCosts:
    """Remembers the last restart of each family of commands, and the cluster's recent ones."""

    def __init__(self, unmeasured_start_s: float) -> None:
        self._unmeasured_start_s = unmeasured_start_s
        self._by_family: OrderedDict[bytes, Restart] = OrderedDict()
        self._recent_s: deque[float] = deque(maxlen=RECENT_KEPT)
        self._recent_copy_rates: deque[float] = deque(maxlen=RECENT_KEPT)  # In bytes a second.
        self._start_ups_s: dict[int, float] = {}  # By running job: from its grant to a first step.
        self._newly_timed: dict[int, None] = {}

    def carry_on_from(self, other: "RestartCosts") -> None:
        """Copy what another has measured, for a forecast."""
        vars(self).update({name: copy(value) for name, value in vars(other).items()})

    # Measuring.

    def learn(self, job: Job) -> None:
        """Take in the last restart in the job's record, if it has had one."""
        if (restart := job.restart) is None:
            return
        family = command_keys(job.user, job.spec).family
        before = self._by_family.pop(family, restart)
        knows_less = restart.start_s is None and before.start_s is not None
        self._by_family[family] = before if knows_less else restart
        if len(self._by_family) > MOST_FAMILIES:
            self._by_family.popitem(last=False)
        if restart.start_s is not None:
            self._recent_s.append(restart.stop_s + restart.start_s)
        if restart.copy_s and restart.folder_bytes > SMALL_BYTES:
            bytes_per_s = restart.folder_bytes / restart.copy_s
            if bytes_per_s not in self._recent_copy_rates:  # A restart is learnt in two halves.
                self._recent_copy_rates.append(bytes_per_s)

    def on_progress(self, job: Job, metrics: Metrics, now_s: float) -> Restart | None:
        """Note a running job's report. Return its restart if the report completes the measure."""
        if metrics.first_step_s is None or job.started_at is None or not job.spec.preemptible:
            return None
        set_up_s = job.started_at - (job.granted_at or job.started_at)
        if job.id not in self._start_ups_s:
            self._newly_timed[job.id] = None
        start_s = self._start_ups_s[job.id] = _within_reason(set_up_s + metrics.first_step_s)
        restart = job.restart
        if restart is None or restart.start_s is not None or restart.attempt + 1 != job.attempts:
            return None
        restart = restart._replace(start_s=start_s)
        if job.metrics is None:  # The record has those of the attempt that was stopped.
            return restart
        stepping_s = max(now_s - job.started_at - metrics.first_step_s, 0.0)
        return _with_lost_steps(restart, job.metrics, metrics, stepping_s)

    def on_attempt_over(self, job: Job) -> None:
        self._start_ups_s.pop(job.id, None)
        self._newly_timed.pop(job.id, None)

    def take_newly_timed(self) -> Iterable[int]:
        """Return the running jobs that have reported their start-ups since the last call."""
        job_ids = self._newly_timed
        self._newly_timed = {}
        return job_ids

    # Estimating.

    def cost_s(self, job: Job, now_s: float) -> float:
        """Return the time that a running job would lose by a restart in the folder that it has."""
        known = self._known(job)
        if known is None or known.start_s is None:
            return self._guess_s(job, known)
        lost_s = known.lost_s
        if known.starts_over and job.started_at is not None:
            lost_s = job.earlier_s + max(now_s - job.started_at, 0.0)
        return known.stop_s + known.start_s + lost_s

    def copy_s(self, job: Job) -> float:
        """Return how much more a restart costs on another host, to which the folder must go."""
        if not job.spec.snapshot:
            return 0.0
        rates = self._recent_copy_rates
        bytes_per_s = median(rates) if rates else UNMEASURED_COPY_BYTES_PER_S
        return COPY_OVERHEAD_S + self._folder_bytes(job) / bytes_per_s

    def _known(self, job: Job) -> Restart | None:
        if job.restart and job.restart.start_s is not None:
            return job.restart
        return self._by_family.get(command_keys(job.user, job.spec).family) or job.restart

    def _guess_s(self, job: Job, known: Restart | None) -> float:
        """Guess the cost for a job whose start after a stop has not been measured."""
        if (start_up_s := self._start_ups_s.get(job.id)) is None:
            start_s = self._unmeasured_start_s
        else:
            start_s = max(START_UPS_IN_A_RESTART * start_up_s, LEAST_GUESS_S)
        stop_s = known.stop_s if known else min(start_s, job.spec.grace_s)
        return max(stop_s + start_s, median(self._recent_s) if self._recent_s else 0.0)

    def _folder_bytes(self, job: Job) -> int:
        """Return the likely size of what the job has written. Its host counts that at each stop."""
        sizes = [each.copy.size_bytes for each in job.checkpoints[:1]]
        if known := job.restart or self._known(job):
            sizes.append(known.folder_bytes)
        peak_bytes = job.usage.peak_gpu_memory_bytes if job.usage else None
        return max(sizes, default=int(CHECKPOINT_PART * (peak_bytes or 0)))


def measure_stop(job: Job, at_s: float) -> Restart:
    """Return the first half of a restart, for a preempted job whose last lease ended at `at_s`."""
    outputs = job.outputs or Outputs(files=0, size_bytes=0)
    return Restart(
        attempt=job.attempts,
        stop_s=_within_reason(at_s - (job.preempted_at or at_s)),
        folder_bytes=min(outputs.size_bytes + outputs.files * BYTES_FOR_A_FILE, MAX_NATURAL),
        starts_over=job.starts_over() or _has_saved_nothing(job),
    )


def _has_saved_nothing(job: Job) -> bool:
    """Whether a job whose steps cannot tell was killed by SIGTERM with no file written.

    Only a snapshot job's files are counted, and with --outputs only some of them.
    """
    reports_steps = job.metrics is not None and job.metrics.step is not None
    was_killed = job.outcome is not None and job.outcome.signal == "SIGTERM"
    are_files_counted = bool(job.spec.snapshot) and not job.spec.outputs
    return was_killed and are_files_counted and not job.outputs and not reports_steps


def _with_lost_steps(
    restart: Restart, at_stop: Metrics, now: Metrics, stepping_s: float
) -> Restart:
    """Return the restart with the steps that the job repeats.

    `now` is its first report since the restart, which came `stepping_s` after its first step.
    """
    if not at_stop.step or at_stop.step < 0 or now.step is None:
        return restart
    new_pace = max(now.steps_per_s or 0.0, 0.0)
    resumed_at_step = max(now.step - new_pace * stepping_s, 0.0)
    lost_steps = at_stop.step - resumed_at_step
    if at_stop.total and now.total:  # Some jobs count only the steps that are left, from 0.
        lost_steps -= max(at_stop.total - now.total, 0.0)
    # A job that is already past its last step may only seem to have repeated a few.
    doubtful_steps = new_pace * (REPORT_AGE_S + UNEVEN_PART * stepping_s)
    if lost_steps <= 0 or (now.step >= at_stop.step and lost_steps <= doubtful_steps):
        return restart
    pace = at_stop.steps_per_s or 0.0
    return restart._replace(
        lost_s=_within_reason(lost_steps / pace) if pace > 0 else 0.0,
        starts_over=restart.starts_over or lost_steps >= STARTING_OVER_PART * at_stop.step,
    )


def _within_reason(duration_s: float) -> float:
    """Return the duration within bounds, since a job may report any numbers."""
    return min(max(duration_s, 0.0), MAX_DURATION_S)
